"""Divides each stage into loops. A deep loop stores little but has wide halos, so a stage is
split at its cheapest cut for as long as that pays."""

from collections.abc import Callable, Iterator, Mapping, Set
from itertools import accumulate
from math import inf

from snugfit.graph import Kind
from snugfit.graph.loops import Loop
from snugfit.planner.tiling.context import TilingContext
from snugfit.planner.tiling.grids import GridSearch, PricedLoop
from snugfit.planner.tiling.stages import StagePartition

# In grains. The least plan leaves slack for what the user computes from a stand-in.
_LEAST_ROOM, _MODEST_ROOM = 4, 8
# Beside edges in memory, a loop gets most of what is spare, and at least a part of what is free.
_OF_THE_SPARE, _LEAST_SHARE = 0.85, 16


class LoopFusion:
    """A *position* is an index into `line`: the ops that are not recomputed, stage by stage."""

    def __init__(self, context: TilingContext, grids: GridSearch, recomputed: Set[int]) -> None:
        self._context, self._grids = context, grids
        staging = StagePartition(context, recomputed)
        self._stages, self.subgraphs = staging.stages, staging.subgraphs
        self._line = [op for stage in self._stages for op in stage]
        self._last_read = {
            buffer: at for at, op in enumerate(self._line) for buffer in self.subgraphs[op].sources
        }
        self._stage_of = {op: at for at, stage in enumerate(self._stages) for op in stage}
        self._held = self._held_for_later_stages(context.is_large)
        made = (context.returned.intersection(context.ops[op].writes) for op in self._line[::-1])
        sizes = (sum(context.size[b] for b in some if b in context.writer) for some in made)
        # By position: the bytes of the results, such as gradients, that are made from there on.
        self._to_come = [*accumulate(sizes, initial=0)][::-1]

    @property
    def work(self) -> int:
        """The ops that it runs, if no two share what they recompute."""
        return sum(len(self.subgraphs[op].ops) for op in self._line)

    @property
    def most_held(self) -> int:
        return max(self._held, default=0)

    @property
    def most_streamed(self) -> int:
        """The room that the tiers need at least, if all that can be streamed is."""
        return max(self._held_for_later_stages(self._context.is_streamable), default=0)

    def loops(
        self, free: int, share: float, storable: int, borrows: bool = False
    ) -> Iterator[Loop | int]:
        """Yields loops, and ops that run whole. A loop gets a `share` of the memory that is
        `free`, or with no share, a modest room. If it `borrows`, the memory of results that are
        made after it counts as free."""
        self._free, self._share, self._storable, self._borrows = free, share, storable, borrows
        start = 0
        for stage in self._stages:
            if self._context.flow.access[stage[0]]:
                yield from (priced.loop for priced in self._divided(start, start + len(stage)))
            else:
                yield from stage
            start += len(stage)

    def _held_for_later_stages(self, counts: Callable[[int], bool]) -> list[int]:
        context, change = self._context, [0] * (len(self._line) + 1)
        ends = [
            end
            for stage, end in zip(self._stages, accumulate(map(len, self._stages)), strict=True)
            for _ in stage
        ]
        born = {b: at for at, op in enumerate(self._line) for b in context.ops[op].writes}
        for buffer, last in self._last_read.items():
            first = born.get(buffer) if buffer in context.writer else None
            has_a_copy = first is None and context.flow.graph.buffers[buffer].kind is Kind.PAGED
            if counts(buffer) and not has_a_copy and (first is None or last >= ends[first]):
                change[first or 0] += context.size[buffer]
                change[last + 1] -= context.size[buffer]
        return list(accumulate(change))

    def _divided(self, start: int, stop: int) -> list[PricedLoop]:
        together = self._loop(start, stop)
        if together is None:
            return []
        price, cut = self._cheapest_cut(start, stop)
        if price >= together.waste:
            return [together]
        apart = self._divided(start, cut) + self._divided(cut, stop)
        return apart if sum(part.price for part in apart) < together.price else [together]

    def _loop(self, start: int, stop: int) -> PricedLoop | None:
        context, roots = self._context, self._line[start:stop]
        stored = {}
        for op in roots:
            made = (buffer for buffer in context.ops[op].writes if buffer in context.writer)
            if kept := tuple(b for b in made if self._last_read.get(b, -1) >= stop):
                stored[op] = kept
        if not stored:
            return None
        ops = frozenset().union(*(self.subgraphs[op].ops for op in roots))
        free = self._free + self._to_come[stop] * self._borrows
        least = (_LEAST_ROOM if self._share else _MODEST_ROOM) * context.grain
        if context.tiers and not context.prefers_memory:
            return self._grids.fit(ops, stored, max(int(free * self._share), least))
        sources = frozenset().union(*(self.subgraphs[op].sources for op in roots))
        edges = {b for b in sources if context.writer.get(b) not in ops}.union(*stored.values())
        if context.prefers_memory:
            return self._beside(ops, stored, edges, max(least, free // _LEAST_SHARE))
        passing = (b for b in edges if context.is_large(b) and self._is_passing(b))
        free -= max(self._held[start:stop]) + sum(context.size[b] for b in passing)
        return self._grids.fit(ops, stored, max(int(free * self._share), least))

    def _beside(
        self, ops: Set[int], stored: Mapping[int, tuple[int, ...]], edges: Set[int], least: int
    ) -> PricedLoop:
        """Returns a loop that fits beside its `edges`, or else pays for streaming the excess."""
        context, buffers = self._context, self._context.flow.graph.buffers
        spare = self._free - sum(buffers[b].nbytes for b in edges if buffers[b].kind.movable)
        room = max(least, min(int(self._free * self._share), int(spare * _OF_THE_SPARE)))
        found, tier = self._grids.fit(ops, stored, room), context.tiers[0]
        moving = max(0, found.workspace - spare) * (1 / tier.write_rate + 1 / tier.read_rate)
        return found._replace(price=found.price + moving, waste=found.waste + moving)

    def _is_passing(self, buffer: int) -> bool:
        """Returns whether it is made and used up within one stage."""
        made_in = self._stage_of.get(self._context.writer.get(buffer, -1))
        return made_in == self._stage_of[self._line[self._last_read[buffer]]]

    def _cheapest_cut(self, start: int, stop: int) -> tuple[float, int]:
        """Returns the price and the place of the best cut, which stores what crosses it, and
        recomputes on both sides what both need."""
        context, roots = self._context, self._line[start:stop]
        first: dict[int, int] = {}
        last: dict[int, int] = {}
        read: dict[int, int] = {}
        for at, op in enumerate(roots):
            for needed in self.subgraphs[op].ops:
                first.setdefault(needed, at)
                last[needed] = at
            read.update(dict.fromkeys(self.subgraphs[op].sources, at))
        prices, oversized = [0.0] * (len(roots) + 1), [0] * (len(roots) + 1)
        for op, at in first.items():
            prices[at + 1] += context.seconds[op]
            prices[last[op] + 1] -= context.seconds[op]
        for at, op in enumerate(roots):
            for buffer in read.keys() & context.ops[op].writes:
                is_new = self._last_read[buffer] < stop
                price = context.size[buffer] * (context.read_price + is_new * context.write_price)
                for end, sign in (at, 1), (read[buffer], -1):
                    prices[end + 1] += sign * price
                    oversized[end + 1] += sign * (context.size[buffer] > self._storable)
        totals = zip(accumulate(prices), accumulate(oversized), strict=True)
        cuts = [
            (price, at) for at, (price, bad) in enumerate(totals) if 0 < at < len(roots) and not bad
        ]

        def merit(cut: tuple[float, int]) -> float:
            imbalance = abs(2 * cut[1] / len(roots) - 1)
            return (cut[0] + 1e-6) * (1 + 3 * imbalance**2)

        price, at = min(cuts, key=merit, default=(inf, 0))
        return price, start + at
