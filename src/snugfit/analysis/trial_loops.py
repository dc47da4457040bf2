"""Measures a loop of a plan by running a few of its tiles, on made-up data."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

from torch import Tensor

from snugfit.analysis.stopwatch import Stopwatch
from snugfit.capture.dataflow import TiledProgram
from snugfit.capture.sources import reads_a_source
from snugfit.capture.synthetic_inputs import dense_like, synthetic_tensor
from snugfit.capture.tensors import Layout
from snugfit.capture.tile_kernel import TileKernel
from snugfit.graph.access import Box, Tile, extents
from snugfit.graph.loops import Call, Loop, round_of
from snugfit.planner.tiling import Tiling, Trial, typical_tile
from snugfit.runtime.loop_context import Around
from snugfit.runtime.loops import LoopRunner


def trials(tiled: TiledProgram, tiling: Tiling, stopwatch: Stopwatch) -> dict[int, Trial]:
    """Returns a trial of each loop, by op of the plan."""
    found, buffers = {}, tiling.plan.graph.buffers
    for index, (op, loop) in enumerate(zip(tiling.plan.graph.ops, tiling.items, strict=True)):
        if isinstance(loop, Loop):
            streamed = {b: bool(buffers[b].tier) for b in (*op.reads, *op.writes)}
            kernels = (tiled.kernels[member].prediction for member in loop.ops)
            tiles = [call.tile for call in round_of(tiled.flow, loop, typical_tile(loop)).calls]
            what = [(k.call, k.part) for k in kernels], tiles, [*streamed.values()]
            if result := stopwatch.once(what, partial(_tried, tiled, loop, streamed, stopwatch)):
                scratch = dict(zip(loop.ops, result[1], strict=False))
                found[index] = Trial(result[0] * loop.tiles, scratch)
    return found


def _tried(
    tiled: TiledProgram, loop: Loop, streamed: dict[int, bool], stopwatch: Stopwatch
) -> tuple[float, list[int]]:
    """Returns the seconds of a typical tile, and each op's scratch there and at the borders."""
    allocator, values, scratch = stopwatch.allocator, tiled.program.activations, Counter[int]()

    @contextmanager
    def weighing(call: Call) -> Iterator[None]:
        allocator.watch_op()
        yield
        excess = allocator.peak_of_op() - routines[call.op].access.made(call.tile)
        scratch[call.op] = max(scratch[call.op], excess)

    def one_tile(index: tuple[int, ...], around: Around) -> Callable[[], None]:
        edges = {b: _Edge(values[b].layout, streamed[b]) for b in streamed if b in values}
        return partial(LoopRunner(tiled.flow, loop, routines, edges, around).run_tile, index)

    routines: Any = {op: _Routine(tiled.kernels[op]) for op in loop.ops}  # type: ignore[arg-type]
    first, last = (0,) * len(loop.grid), tuple(count - 1 for count in loop.grid)
    for index in {first, last} - {typical_tile(loop)} if allocator.is_exact else ():
        one_tile(index, weighing)()
    run = one_tile(typical_tile(loop), weighing if allocator.is_exact else lambda _: nullcontext())
    run()
    return stopwatch.seconds(run), [scratch[op] for op in loop.ops] * allocator.is_exact


class _Edge:
    def __init__(self, layout: Layout, is_streamed: bool) -> None:
        self._layout, self._is_streamed = layout, is_streamed
        self._tiles: dict[Box, Tensor] = {}

    def fetch(self, box: Box) -> Callable[[], Tensor]:
        if box not in self._tiles:
            self._tiles[box] = synthetic_tensor(dense_like(self._layout, extents(box)))
        return partial(self._tiles.__getitem__, box)

    def write(self, box: Box, tile: Tensor | None) -> None:
        if tile is not None and not self._is_streamed:
            tile.clone()

    def flush(self) -> None:
        pass


class _Routine:
    def __init__(self, kernel: TileKernel) -> None:
        self._kernel = kernel

    def __getattr__(self, name: str) -> Any:
        return getattr(self._kernel, name)

    def operand(self, position: int) -> Tensor:
        return synthetic_tensor(self._kernel.args[position].layout._replace(offset=0))

    def ahead(self, tile: Tile) -> Callable[[], Sequence[Tensor]] | None:
        if not reads_a_source(self._kernel):
            return None
        layout = dense_like(self._kernel.writes[0].layout, extents(tile.box))
        return lambda: [synthetic_tensor(layout)]
