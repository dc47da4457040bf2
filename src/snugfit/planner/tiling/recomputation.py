"""Chooses the tensors that are never stored: each loop that needs one recomputes its tile."""

from collections import defaultdict
from itertools import accumulate
from typing import NamedTuple

from snugfit.planner.tiling.context import TilingContext
from snugfit.planner.tiling.stages import StagePartition, Subgraph, subgraph_of

_MOST_USES = 3  # beyond this many loops, some tensor in between will be kept


class RecomputePolicy(NamedTuple):
    byte_price: float = 0.0  # seconds worth spending not to hold a byte for a later stage
    narrow: bool = False  # also charge for what is live beside it, which favours clean cuts


class RecomputeSelector:
    def __init__(self, context: TilingContext) -> None:
        self._context = context
        staged = StagePartition(context, frozenset()).stages
        self._stage = {op: number for number, ops in enumerate(staged) for op in ops}
        self._only_for_later = self._find_only_for_later()
        self._optional = {op for op in context.order if self._is_optional(op)}
        self._uses: dict[int, set[int]] = defaultdict(set)  # the other stages that would read it
        self._lasting: set[int] = set()  # ops that a later stage may have to start from
        for op in reversed(context.order):
            self._find_uses(op)
        self._beside = self._live_bytes()
        self._read_in: dict[int, set[int]] = {}  # by buffer, the stages that read it
        # Policies agree on most ops. By an op, and what is recomputed for each of its operands:
        self._priced: dict[tuple[int | Subgraph | None, ...], tuple[Subgraph, float]] = {}

    def recomputed(self, policy: RecomputePolicy, storable: int) -> frozenset[int]:
        """Returns the ops to recompute. No tensor of over `storable` bytes has room anywhere."""
        context = self._context
        chosen: dict[int, Subgraph] = {}
        for op in context.order:
            if op not in self._optional:
                continue
            (subgraph, again), uses = self._recomputing(op, chosen), max(1, len(self._uses[op]))
            nbytes = sum(context.size[b] for b in context.ops[op].writes if context.readers[b])
            keep = nbytes * (context.write_price + uses * context.read_price)
            if op in self._lasting:
                keep += policy.byte_price * (
                    max(nbytes, self._beside[op]) if policy.narrow else nbytes
                )
            is_oversized = nbytes > storable and op in self._lasting
            was_dropped = op < context.flow.graph.done and not context.prefers_memory
            if again < keep or is_oversized or was_dropped or op in self._only_for_later:
                chosen[op] = subgraph
        return frozenset(chosen)

    def _recomputing(self, op: int, chosen: dict[int, Subgraph]) -> tuple[Subgraph, float]:
        """Returns what would run again for `op`, and the seconds of that in all its uses."""
        context = self._context
        key = op, *(chosen.get(context.writer.get(b, -1)) for b in context.ops[op].reads)
        if key not in self._priced:
            subgraph = subgraph_of(context, op, chosen)
            again = max(1, len(self._uses[op])) * sum(context.seconds[o] for o in subgraph.ops)
            self._priced[key] = subgraph, again + self._read_for(op, subgraph) * context.read_price
        return self._priced[key]

    def _read_for(self, op: int, subgraph: Subgraph) -> int:
        """Returns the bytes that its users read only to recompute it. The gradient of a
        normalisation reads its input anyway, so its output can be had there for nothing but
        arithmetic."""
        context, uses, total = self._context, self._uses[op], 0
        for buffer in filter(context.is_large, subgraph.sources):
            if buffer not in self._read_in:
                self._read_in[buffer] = {self._stage[op] for op in context.readers[buffer]}
            total += context.size[buffer] * (len(uses - self._read_in[buffer]) if uses else 1)
        return total

    def _is_optional(self, op: int) -> bool:
        context = self._context
        writes = [buffer for buffer in context.ops[op].writes if buffer in context.writer]
        if op in self._only_for_later:
            return True
        fused = all((b, o) not in context.unfused for b in writes for o in context.readers[b])
        spec = context.specs.get(op)
        return bool(spec and not spec.merges and context.ops[op].replayable and fused)

    def _find_only_for_later(self) -> set[int]:
        """Returns the ops that have run, and whose results only a later plan will read."""
        context, found, is_later = self._context, set(), False
        for op in reversed(context.order):  # they come just before the first op that needs them
            if op >= context.flow.graph.done:
                is_later = context.is_later(op)
            elif is_later:
                found.add(op)
        return found

    def _find_uses(self, op: int) -> None:
        context, uses = self._context, self._uses[op]
        for reader in (o for buffer in context.ops[op].writes for o in context.readers[buffer]):
            uses.add(self._stage[reader])
            if reader in self._optional and not context.ops[reader].flops:
                uses |= self._uses[reader]
            if reader in self._optional and reader in self._lasting:
                self._lasting.add(op)
        uses.discard(self._stage[op])
        if uses:
            self._lasting.add(op)
        self._uses[op] = set(sorted(uses)[:_MOST_USES])

    def _live_bytes(self) -> dict[int, int]:
        """Returns, after each op, the bytes that later ops of its own stage read."""
        context = self._context
        position = {op: at for at, op in enumerate(context.order)}
        change = [0] * (len(position) + 1)
        for buffer, op in context.writer.items():
            near = [o for o in context.readers[buffer] if self._stage[o] == self._stage[op]]
            if near and context.is_large(buffer):
                change[position[op]] += context.size[buffer]
                change[position[near[-1]]] -= context.size[buffer]
        return dict(zip(context.order, accumulate(change), strict=False))
