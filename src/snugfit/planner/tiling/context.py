"""What every attempt to tile one dataflow shares."""

from collections import defaultdict
from copy import copy

from snugfit.cost import Device
from snugfit.graph import Kind, Phase
from snugfit.graph.access import Dataflow
from snugfit.planner.tiling.axes import choose_tile_specs
from snugfit.planner.tiling.tile_costs import TileCosts


class TilingContext:
    """Tensors of up to `grain` bytes are not worth cutting or streaming."""

    def __init__(self, flow: Dataflow, device: Device, grain: int) -> None:
        self.flow, self.device, self.grain = flow, device, grain
        graph = flow.graph
        self.ops = graph.ops
        self.size = [buffer.nbytes or buffer.streamed for buffer in graph.buffers]
        self.seconds = [device.estimate(op, op.flops, op.traffic) for op in graph.ops]
        present = {*graph.resident, *dict(graph.stored)}
        # Of the buffers that have yet to be made, or to be made again.
        self.writer = {
            b: index for index, op in enumerate(graph.ops) for b in op.writes if b not in present
        }
        returned = (b for op in graph.ops if op.phase is Phase.RETURN for b in op.reads)
        self.returned = {b for b in returned if graph.buffers[b].kind.movable}
        self.is_paging = any(buffer.kind is Kind.PAGED for buffer in graph.buffers)
        self.loaded_whole = {buffer for buffer, _ in graph.stored if self.is_paging}
        self.order = self._needed_ops()
        self.readers: dict[int, list[int]] = defaultdict(list)
        for op in self.order:
            for buffer in self.ops[op].reads:
                self.readers[buffer].append(op)
        self.specs = choose_tile_specs(flow, grain)
        self.unfused = self._unfused()
        self.needed_whole = self._needed_whole()
        self.tiers = [tier for tier in device.tiers if tier.capacity > grain]
        self.read_price, self.write_price = self._prices()
        self.prefers_memory = False  # tensors between loops are streamed only as a last resort
        self.tile_costs = TileCosts(flow, device)

    def in_memory(self, passes: float) -> "TilingContext":
        """Returns this context for plans that hold the tensors between loops in memory.

        To hold one costs as much as some `passes` over it.
        """
        other, price = copy(self), passes / self.device.memory_rate
        other.prefers_memory, other.read_price, other.write_price = True, price, 2 * price
        return other

    def is_large(self, buffer: int) -> bool:
        return self.size[buffer] > self.grain and self.flow.graph.buffers[buffer].kind.movable

    def is_streamable(self, buffer: int) -> bool:
        """Returns whether a loop makes it tile by tile, and only loops read it."""
        op = self.writer.get(buffer)
        if op is None or not self.flow.access[op] or buffer in self.needed_whole:
            return False
        return self.is_large(buffer) and not (op in self.specs and self.specs[op].merges)

    def is_later(self, op: int) -> bool:
        return self.ops[op].phase is Phase.LATER

    def _needed_ops(self) -> list[int]:
        """Returns the ops whose results are read. One that has run goes before its first reader."""
        done, needed = self.flow.graph.done, set()
        for op in reversed(range(len(self.ops))):
            if op in needed or (op >= done and self.flow.access[op] is None):
                needed.add(op)
                needed.update(self.writer[b] for b in self.ops[op].reads if b in self.writer)
        order, placed = [], set()
        for goal in sorted(op for op in needed if op >= done):
            again, stack = [], [goal]
            while stack:
                for buffer in self.ops[stack.pop()].reads:
                    if (op := self.writer.get(buffer, done)) < done and op not in placed:
                        placed.add(op)
                        again.append(op)
                        stack.append(op)
            order += [*sorted(again), goal]
        return order

    def _unfused(self) -> set[tuple[int, int]]:
        """Returns the pairs of a buffer and a reader that needs it complete, so not from its own
        loop."""
        pairs = set()
        for op in self.order:
            mine, access = self.specs.get(op), self.flow.access[op]
            if not (mine and access) or mine.is_alone or op in self.flow.exacting:
                pairs |= {(buffer, op) for buffer in self.ops[op].reads if not self.is_later(op)}
                continue
            operands = zip(access.operands, self.flow.operands[op], mine.follows, strict=True)
            for operand, buffer, follows in operands:
                theirs = self.specs.get(self.writer.get(buffer, -1))
                is_open = theirs and not (theirs.merges or theirs.is_alone)
                streams = theirs and is_open and follows & theirs.directions
                if not streams or operand.base is None:
                    pairs.add((buffer, op))
        return pairs

    def _needed_whole(self) -> frozenset[int]:
        """Returns the buffers that have to be in memory in one piece for some op."""
        found: set[int] = set()
        for op in self.order:
            if access := self.flow.access[op]:
                pairs = zip(access.operands, self.flow.operands[op], strict=True)
                found.update(buffer for operand, buffer in pairs if operand.base is None)
            elif not self.is_later(op):
                found.update(self.ops[op].reads)
        return frozenset(found)

    def _prices(self) -> tuple[float, float]:
        """Seconds to read and to write a byte of a tensor between loops."""
        if not self.tiers:
            return 0.0, 2 / self.device.memory_rate
        tier, exposure = self.tiers[0], 0.25  # the share of a transfer that compute waits for
        reading = tier.drag + exposure / tier.read_rate
        return reading, tier.drag + tier.wear + exposure / tier.write_rate
