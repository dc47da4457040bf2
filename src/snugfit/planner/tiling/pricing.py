"""What a loop costs in time and memory, from a dry run of a few of its tiles."""

from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from math import ceil
from typing import NamedTuple

from snugfit.graph import Buffer
from snugfit.graph.access import Shape
from snugfit.graph.loops import WHOLE_READ_PARTS, Loop
from snugfit.planner.tiling.context import TilingContext
from snugfit.planner.tiling.tile_costs import TileCost
from snugfit.units import GiB

# Measured seconds of the host: for one op on one tile, one streamed read or write, and one loop.
_CALL, _TRANSFER, _LOOP = 1e-4, 1e-4, 3.3e-4
# A block of a volume lies in many short pieces. These seconds for each streamed byte were measured.
_GATHERING, _VOLUME = 1.2 / GiB, 5  # and the axes of a batch of volumes
_UNSEEN_TILES = 1.05  # workspace is priced on a sample of the tiles
_SPOTS: list[Callable[[int], int]] = [
    *(lambda n: 0, lambda n: 1, lambda n: 2),
    *(lambda n: n // 3, lambda n: n // 2 + 1, lambda n: n - 1),
]


class Estimate(NamedTuple):
    seconds: float  # of compute
    workspace: int
    read: dict[int, int]  # by buffer, the bytes that all tiles together read
    calls: int  # of one tile
    widest: int  # the most elements in a tensor that a kernel sees
    flops: int
    traffic: int
    gathering: float  # of its seconds, those that put streamed tiles together
    staging: int  # what a loop of one tile takes to do that; a thorough `workspace` includes it


def estimate(
    context: TilingContext,
    loop: Loop,
    is_streamed: Callable[[int], bool],
    thorough: bool = False,
    scratch: Mapping[int, int] | None = None,
) -> Estimate:
    """Returns what a loop costs: by default, from a middle tile, which has a halo on every side.

    `scratch` has, by op, the most that one of its tiles was measured to take beside its results.
    """
    costs, middle, tiles = context.tile_costs, typical_tile(loop), loop.tiles
    buffers, tile = costs.patterns.of(loop).buffers, costs.of(loop, middle, scratch or {})
    edges = (*tile.reads, *tile.writes)
    streamed = {edge.place for edge in edges if is_streamed(buffers[edge.place])}
    moved = [edge.nbytes for edge in edges if edge.place in streamed]
    read, staging = dict[int, int](), 0
    for place, nbytes, _, _ in tile.reads:
        read[buffers[place]] = read.get(buffers[place], 0) + nbytes * tiles
        if tiles == 1 and place in streamed:
            staging += nbytes // (WHOLE_READ_PARTS if nbytes == context.size[buffers[place]] else 1)

    workspace = _workspace(tile, streamed, tiles)
    if thorough:
        spots = {tuple(min(n - 1, at(n)) for n in loop.grid) for at in _SPOTS} - {middle}
        streamed = {place for place, buffer in enumerate(buffers) if is_streamed(buffer)}
        for index in sorted(spots):
            other = costs.of(loop, index, scratch or {})
            workspace = max(workspace, _workspace(other, streamed, tiles))
            if other.is_regular and not any(index):
                break
        has_unseen_tiles = tiles > len(spots) + 1 and not scratch
        workspace = ceil((workspace + staging) * (_UNSEEN_TILES if has_unseen_tiles else 1))

    is_in_pieces = sum(n > 1 for n in loop.grid) > 1 and tile.axes >= _VOLUME
    gathering = _GATHERING * sum(moved) * tiles * is_in_pieces
    seconds, host = tile.seconds * tiles + gathering, _CALL * len(tile.levels) * tiles
    if context.device.asynchronous:  # the host issues one tile while the device computes another
        seconds = max(seconds, host + _TRANSFER * len(moved) * tiles + _LOOP)
    else:
        seconds += host
    totals = tile.flops * tiles, tile.traffic * tiles, gathering, staging
    return Estimate(seconds, workspace, read, len(tile.levels), tile.widest, *totals)


def _workspace(tile: TileCost, streamed: Set[int], tiles: int) -> int:
    """Returns the peak of a tile, with the next one's reads and the last one's writes in flight."""
    levels, in_flight = list(tile.levels), tile.accumulators
    for place, nbytes, _, last_use in tile.reads:
        if place in streamed:
            levels[: last_use + 1] = [level + nbytes for level in levels[: last_use + 1]]
            in_flight += nbytes * (tiles > 1)
    in_flight += sum(edge.nbytes for edge in tile.writes if edge.place in streamed)
    return max(levels, default=0) + in_flight


def loop_seconds(
    context: TilingContext, loop: Loop, found: Estimate, buffers: Sequence[Buffer]
) -> float:
    """Returns a loop's seconds, with transfers that overlap all but its first and last tile."""
    seconds, longest, latencies = found.seconds, 0.0, 0.0
    writes = [buffer for sink in loop.sinks for buffer in sink.buffers]
    for tier in context.device.tiers:
        loads = [n for buffer, n in found.read.items() if buffers[buffer].tier == tier.name]
        stores = [context.size[b] for b in writes if buffers[b].tier == tier.name]
        latencies += tier.latency * (len(loads) + len(stores)) * loop.tiles
        read, written = sum(loads), sum(stores)
        moving = read / tier.read_rate + written / tier.write_rate
        seconds += (read + written) * tier.drag + moving / loop.tiles
        longest = max(longest, moving)
    # On a CPU, starting a transfer holds up both its queue and the cores that compute.
    return max(seconds, longest) + latencies * (not context.device.asynchronous)


def narrowest_reads(context: TilingContext, loops: Iterable[Loop]) -> dict[int, Shape]:
    """Returns, by buffer, the least extents of the boxes that loops typically read."""
    found: dict[int, Shape] = {}
    for loop in loops:
        buffers = context.tile_costs.patterns.of(loop).buffers
        reads = context.tile_costs.of(loop, typical_tile(loop), {}).reads
        largest = {buffers[it.place]: it.shape for it in sorted(reads, key=lambda it: it.nbytes)}
        for buffer, shape in largest.items():
            found[buffer] = tuple(map(min, shape, found.get(buffer, shape)))
    return found


def typical_tile(loop: Loop) -> tuple[int, ...]:
    """A sink that is not cut along a dimension of the grid is made in its first tiles."""
    cut = [{cut.dimension for cut in sink.cuts} for sink in loop.sinks]
    return tuple(n // 2 * all(d in some for some in cut) for d, n in enumerate(loop.grid))
