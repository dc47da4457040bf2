"""Makes a loop of a group of ops, with the fewest tiles that fit a workspace."""

from collections import Counter
from collections.abc import Callable, Mapping, Set
from functools import partial
from itertools import pairwise
from math import ceil, prod
from typing import NamedTuple

from snugfit.graph.loops import Cut, Loop, Sink
from snugfit.planner.tiling.context import TilingContext
from snugfit.planner.tiling.pricing import estimate

_TOLERABLE = 1.1  # strips read and write in one piece, so they stay unless they cost this much more
_WIDE = 2.0  # times the other edges, for a tile's innermost one
_MOST_TRIES = 8
_LEAST_GROWTH, _MOST_GROWTH = 1.5, 8  # of the number of tiles, from one try to the next
Grid = tuple[int, ...]


class PricedLoop(NamedTuple):
    loop: Loop
    price: float  # seconds, with transfers, and with a penalty if it does not fit
    waste: float  # of that, what it would save with unlimited memory
    workspace: int


class _Direction(NamedTuple):
    number: int
    size: int
    haloed: bool
    is_folded: bool = False  # with the next one, into a single axis


class GridSearch:
    def __init__(self, context: TilingContext) -> None:
        self._context = context
        self.steepness = 3  # the power of its excess by which a loop that does not fit is priced
        self.effort = 0  # calls that were priced

    def may_stream(self, buffer: int) -> bool:
        context = self._context
        is_free = context.is_large(buffer) and buffer not in context.loaded_whole
        is_likely = context.tiers and is_free and not context.prefers_memory
        return bool(context.flow.graph.buffers[buffer].tier or is_likely)

    def fit(self, ops: Set[int], stored: Mapping[int, tuple[int, ...]], room: int) -> PricedLoop:
        """Returns the loop with the fewest tiles that fits `room`. `stored` has the ops whose
        results outlive it, and those results."""
        directions = self._directions(ops, stored)
        best = self._fit(ops, stored, room, directions)
        specs, used = map(self._context.specs.get, stored), {it.number for it in directions}
        outer = next((it.outer for it in specs if it and it.outer), None)
        if not outer or outer.direction in used or self._context.flow.ranks > 1:
            return best
        # Each part of it repeats the work that does not depend on it, such as making a mask.
        ideal, parts, first = (
            best.price - best.waste,
            1,
            _Direction(outer.direction, outer.size, False),
        )
        while best.price > _TOLERABLE * ideal and parts < outer.size:
            parts = _evenly(outer.size, min(2 * parts, outer.size))
            finer = self._fit(ops, stored, room, [first, *directions], parts)
            if finer.price >= best.price and best.workspace <= room:
                break
            best = min(best, finer, key=lambda priced: priced.price)
        return best._replace(waste=best.price - ideal)

    def _fit(
        self,
        ops: Set[int],
        stored: Mapping[int, tuple[int, ...]],
        room: int,
        directions: list[_Direction],
        parts: int = 0,
    ) -> PricedLoop:
        """With `parts`, the first direction is cut into just so many."""
        sinks = tuple(self._sink(op, buffers, directions) for op, buffers in stored.items())
        uncut = Loop(self._in_order(ops, sinks), sinks, (1,) * len(directions))
        if parts:

            def grid_of(tiles: int) -> Grid:
                return parts, *_strips(directions[1:], ceil(tiles / parts))

            first = self._priced(uncut._replace(grid=grid_of(1)), room)
            return self._shrunk(first, room, grid_of)
        first = self._priced(uncut, room)
        ideal = first.price - first.waste
        strips, blocks = (self._for_ranks(cut, directions) for cut in (_strips, _blocks))
        if (ranks := self._context.flow.ranks) > 1 and directions:
            first = self._priced(uncut._replace(grid=strips(ranks)), room)
        best = self._shrunk(first, room, strips)
        if best.price > _TOLERABLE * ideal and sum(d.haloed for d in directions) > 1:
            squares = self._shrunk(first, room, blocks)
            if self._context.is_paging:
                squares = self._shrunk_by_sides(squares, room, blocks)
            best = squares if squares.price * _TOLERABLE < best.price else best
        return best._replace(waste=best.price - ideal)

    def _for_ranks(
        self, cut: Callable[[list[_Direction], int], Grid], directions: list[_Direction]
    ) -> Callable[[int], Grid]:
        ranks = self._context.flow.ranks
        if ranks == 1:
            return partial(cut, directions)
        return lambda tiles: _shared_evenly(directions, cut(directions, tiles), tiles, ranks)

    def _shrunk(self, last: PricedLoop, room: int, grid_of: Callable[[int], Grid]) -> PricedLoop:
        """Workspace is about `fixed + shared / tiles`; each try corrects those two."""
        best, fixed = last, 0.0
        for _ in range(_MOST_TRIES):
            tiles = last.loop.tiles
            if last.workspace <= room:
                return last
            shared = (last.workspace - fixed) * tiles
            if fixed >= room and shared / tiles < fixed / 4:
                break
            wanted = ceil(shared / max(0.98 * (room - fixed), fixed / 8, 1))
            grid = grid_of(max(wanted, tiles + 1))
            if prod(grid) <= tiles:
                break
            tried = self._priced(last.loop._replace(grid=grid), room)
            saved = (last.workspace - tried.workspace) / (1 / tiles - 1 / prod(grid))
            fixed = max(0.0, min(tried.workspace - saved / prod(grid), 0.9 * tried.workspace))
            best, last = min(best, tried, key=lambda priced: priced.price), tried
        return last if last.workspace <= room else best

    def _shrunk_by_sides(
        self, last: PricedLoop, room: int, grid_of: Callable[[int], Grid]
    ) -> PricedLoop:
        """A product of two large operands reads a strip of each for a tile. So its workspace falls
        only with the root of the tiles, which `_shrunk` takes for a part that is fixed."""
        for _ in range(_MOST_TRIES):
            if last.workspace <= room:
                break
            factor = min(max((last.workspace / room) ** 2, _LEAST_GROWTH), _MOST_GROWTH)
            tried = self._priced(
                last.loop._replace(grid=grid_of(ceil(last.loop.tiles * factor))), room
            )
            if tried.price >= last.price:
                break
            last = tried
        return last

    def _priced(self, loop: Loop, room: int) -> PricedLoop:
        context = self._context
        found = estimate(context, loop, self.may_stream)
        self.effort += found.calls
        read = sum(nbytes for buffer, nbytes in found.read.items() if self.may_stream(buffer))
        written = sum(context.size[buffer] for sink in loop.sinks for buffer in sink.buffers)
        price = found.seconds + read * context.read_price + written * context.write_price
        # A tile that is too wide for the device's kernels is shrunk like one that is too large.
        workspace = max(found.workspace, 2 * room * found.widest // context.device.most_elements)
        workspace += self._pages_of(loop) if context.is_paging else 0
        workspace += found.staging if workspace <= room else 0  # otherwise it is cut anyway
        penalty = price * (max(1.0, workspace / room) ** self.steepness - 1)
        return PricedLoop(loop, price + penalty, penalty, workspace)

    def _pages_of(self, loop: Loop) -> int:
        """Returns the weights that it needs in memory, and the gradients that it sums there."""
        context = self._context
        whole = context.loaded_whole.intersection(
            b for op in loop.ops for b in context.ops[op].reads
        )
        whole.update(buffer for sink in loop.sinks if sink.merges for buffer in sink.buffers)
        return sum(context.size[buffer] for buffer in whole)

    def _directions(self, ops: Set[int], sinks: Mapping[int, object]) -> list[_Direction]:
        """Returns the directions that cut most of the group's bytes, outermost first."""
        specs = {op: self._context.specs[op] for op in ops if op in self._context.specs}
        covered: Counter[int] = Counter()
        for spec in specs.values():
            covered.update(dict.fromkeys(spec.directions, spec.nbytes))
        sizes: dict[int, int] = {}
        for op in sorted(specs.keys() & sinks, key=lambda op: (-specs[op].nbytes, op)):
            for tile_axis in specs[op].tile_axes:
                if 2 * covered[tile_axis.direction] >= max(covered.values()):
                    sizes[tile_axis.direction] = min(
                        tile_axis.size, sizes.get(tile_axis.direction, 2**62)
                    )
        haloed = {direction for spec in specs.values() for direction in spec.haloed}
        pairs = (pair for spec in specs.values() for pair in pairwise(spec.tile_axes))
        folds = {(one.direction, other.direction) for one, other in pairs if one.axis == other.axis}
        return [
            _Direction(number, sizes[number], number in haloed, (number, following) in folds)
            for number, following in pairwise([*sizes, -1])
        ]

    def _sink(self, op: int, buffers: tuple[int, ...], directions: list[_Direction]) -> Sink:
        dimensions = {direction.number: at for at, direction in enumerate(directions)}
        spec = self._context.specs.get(op)
        axes = dict.fromkeys(filter(None, (*spec.tile_axes, spec.outer)) if spec else ())
        cuts = tuple(
            Cut(tile_axis.axis, dimensions[tile_axis.direction], tile_axis.unit)
            for tile_axis in axes
            if tile_axis.direction in dimensions
        )
        return Sink(op, buffers, cuts, bool(spec and spec.merges))

    def _in_order(self, ops: Set[int], sinks: tuple[Sink, ...]) -> tuple[int, ...]:
        """Orders each op as late as it can be, and gates first: zero gates skip the rest."""
        context = self._context
        order: dict[int, None] = {}
        stack = [(sink.op, False) for sink in reversed(sinks)]
        while stack:
            op, is_ready = stack.pop()
            if is_ready:
                order[op] = None
            elif op not in order:
                access, operands = context.flow.access[op], context.flow.operands[op]
                assert access
                gates = [operands[at] for gate in access.gates for at in gate]
                writers = (context.writer.get(b, -1) for b in reversed((*gates, *operands)))
                stack += [(op, True), *((writer, False) for writer in writers if writer in ops)]
        return tuple(order)


def _strips(directions: list[_Direction], tiles: int) -> Grid:
    grid = []
    for direction in directions:
        grid.append(_evenly(direction.size, tiles))
        tiles = ceil(tiles / grid[-1])
    return tuple(grid)


def _blocks(directions: list[_Direction], tiles: int) -> Grid:
    """Directions with no halo are free to cut. The others get tiles that are nearly square."""
    for at, (outer, inner) in enumerate(pairwise(directions)):
        # A tile across the end of a sample would read both samples whole, so these get strips.
        if outer.is_folded and outer.haloed and inner.haloed:
            both = inner._replace(size=outer.size * inner.size)
            counts = _blocks([*directions[:at], both, *directions[at + 2 :]], tiles)
            return *counts[:at], *_strips([outer, inner], counts[at]), *counts[at + 1 :]
    grid = [1] * len(directions)
    rest = [at for at, direction in enumerate(directions) if direction.haloed]
    for at in range(rest[0]):
        grid[at] = _evenly(directions[at].size, tiles)
        tiles = ceil(tiles / grid[at])
    stretch = _WIDE
    while rest:
        edge = _edge([directions[at].size for at in rest], tiles * stretch)
        size = directions[at := rest.pop()].size
        wanted = round(size / (edge * stretch)) if rest else tiles
        grid[at], stretch = _evenly(size, max(1, min(wanted, tiles))), 1.0
        tiles = ceil(tiles / grid[at])
    return tuple(grid)


def _edge(sizes: list[int], tiles: float) -> float:
    """Returns the edge of so many cubes. They span a direction whole that is shorter than that."""
    *others, shortest = sizes = sorted(sizes, reverse=True)
    edge: float = (prod(sizes) / tiles) ** (1 / len(sizes))
    return _edge(others, tiles) if others and shortest < edge else edge


def _shared_evenly(directions: list[_Direction], grid: Grid, tiles: int, ranks: int) -> Grid:
    """Rounds up one count, so that each rank gets as much. The outermost one is best: then ranks
    own the same strips in every loop."""
    long = [at for at, it in enumerate(directions) if it.size % ranks == 0 or it.size > 3 * ranks]
    at = long[0] if long else max(range(len(grid)), key=lambda at: directions[at].size)
    counts = [1 if tiles <= ranks else n for n in grid]
    if counts[at] % ranks and prod(counts[:at]) % ranks:
        counts[at] = min(directions[at].size, ceil(counts[at] / ranks) * ranks)
    return tuple(counts)


def _evenly(size: int, count: int) -> int:
    """Returns a count of at least `count` parts, if `size` has as many, none twice another."""
    return ceil(size / max(1, size // count)) if size < 8 * count else count
