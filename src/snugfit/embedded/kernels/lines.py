"""Strided walks over tensors, as nests of loops that stream. Copies and broadcasts are both."""

from collections.abc import Sequence
from itertools import zip_longest
from math import prod
from typing import NamedTuple

from snugfit.embedded.kernel import WHOLE, Grid, Kernel, Read, Struct, grid_axes, grid_of
from snugfit.embedded.kernels.checks import require
from snugfit.embedded.network import Array, Tensor
from snugfit.graph.access import Shape, Span

MOST_LOOPS = 5  # SF_MOST_LOOPS


class AxisStep(NamedTuple):
    """One step along an axis of a result is `step` along this axis of an operand."""

    axis: int
    step: int = 1


class Walk(NamedTuple):
    """How a tensor is passed through while a box of a result is made."""

    tensor: Tensor
    start: Shape  # the index of its first item
    moves: tuple[AxisStep | None, ...]  # for each axis of the result; None where it stays in place

    @staticmethod
    def straight(tensor: Tensor, start: Sequence[int] | None = None) -> "Walk":
        axes = range(len(tensor.shape))
        return Walk(tensor, tuple(start or [0 for _ in axes]), tuple(map(AxisStep, axes)))

    @staticmethod
    def broadcast(tensor: Tensor, rank: int) -> "Walk":
        moves = [AxisStep(axis) if size > 1 else None for axis, size in enumerate(tensor.shape)]
        return Walk(tensor, (0,) * len(moves), (*[None] * (rank - len(moves)), *moves))

    def starting(self, axis: int, index: int) -> "Walk":
        return self._replace(start=(*self.start[:axis], index, *self.start[axis + 1 :]))

    def offset(self, first_axis: int = 0) -> int:
        """Returns the byte offset of the walk's start, along this axis and the later ones."""
        axes = range(first_axis, len(self.start))
        return sum(self.start[axis] * _stride(self.tensor, axis) for axis in axes)

    def step(self, along: int) -> int:
        """Returns the stride in bytes, for an axis of the result."""
        move = self.moves[along]
        return move.step * _stride(self.tensor, move.axis) if move else 0


class StridedLoop(NamedTuple):
    turns: int
    steps: tuple[int, ...]  # of each walk, in bytes


def broadcast_shape(*shapes: Shape) -> Shape:
    axes = [set(it) - {1} for it in zip_longest(*map(reversed, shapes), fillvalue=1)]
    require(
        all(len(sizes) <= 1 for sizes in axes),
        f"the shapes {' and '.join(map(str, shapes))} of its inputs do not broadcast",
    )
    return tuple(map(prod, reversed(axes)))


def map_lines(
    function: str,
    a: Walk,
    b: Walk,
    y: Tensor,
    params: Array | Struct | None = None,
    *,
    itemwise: bool = True,
) -> Kernel:
    """Returns a kernel that makes `y` with `function`, an `sf_line_maker`."""
    require(y.size, "its output is empty")
    axes = shared_axes([y])
    nest, tracks = nest_of(y.shape, Walk.straight(y), [a, b], axes)
    constants: dict[str, Array | Struct] = {"a": tracks[0][1], "b": tracks[1][1], "nest": nest}
    argument = "NULL" if params is None else "$params"

    def may_share(x: Tensor) -> bool:
        return itemwise and (x.size, x.itemsize) == (y.size, y.itemsize)

    return Kernel(
        f"sf_each_line($in0, $a, $in1, $b, $out0, $nest, $part, {function}, {argument});",
        tuple(read._replace(itemwise=may_share(read.tensor)) for read, _ in tracks),
        (y,),
        domain_of(y, axes),
        constants if params is None else constants | {"params": params},
        flops=y.size,
    )


def shared_axes(results: Sequence[Tensor]) -> list[int]:
    """Returns the axes of the rows and then of the columns, as far as all results have
    them alike."""
    found: list[int] = []
    grids = ([(axis, it.shape[axis]) for axis in grid_axes(it)] for it in results)
    for alike in zip(*grids, strict=False):
        if len(set(alike)) > 1:
            break
        found.append(alike[0][0])
    return found


def domain_of(result: Tensor, axes: Sequence[int]) -> Grid:
    rows, columns = _pair([result.shape[axis] for axis in axes], 1)
    return rows, columns


def loops_of(counts: Shape, walks: Sequence[Walk], first_axis: int = 0) -> list[StridedLoop]:
    """Returns the fewest loops over this axis of a box and the later ones, innermost first."""
    loops: list[StridedLoop] = []
    for axis in reversed(range(first_axis, len(counts))):
        if counts[axis] > 1:
            _wrap(loops, StridedLoop(counts[axis], tuple(walk.step(axis) for walk in walks)))
    return loops


def nest_of(
    counts: Shape, target: Walk, sources: Sequence[Walk], axes: Sequence[int]
) -> tuple[Struct, list[tuple[Read, Struct]]]:
    """Returns the `sf_nest` for a box of a result that is cut along `axes`, and an `sf_track` for
    each source."""
    walks, run = [target, *sources], target.tensor.itemsize
    within_pixel = axes[-1] + 1 if axes else 0
    loops = loops_of(counts, walks, within_pixel)
    if len(axes) == 2 and counts[axes[1]] > 1:
        _wrap(loops, StridedLoop(1, tuple(walk.step(axes[1]) for walk in walks)))
    if len(sources) == 1 and len(loops) > 1 and set(loops[0].steps) == {run}:
        run *= loops.pop(0).turns  # a copy takes the bytes that follow one another as one item
    loops = loops or [StridedLoop(1, (run,) * len(walks))]
    require(len(loops) <= MOST_LOOPS, f"it needs more than {MOST_LOOPS} nested loops for a row")

    unused = [0] * (MOST_LOOPS - len(loops))
    steps = [[*it, *unused] for it in zip(*(loop.steps for loop in loops), strict=True)]
    top, left = _pair([target.start[axis] for axis in axes], 0)
    height, width = _pair([counts[axis] for axis in axes], 1)
    nest = Struct(
        "sf_nest",
        {
            "top": top,
            "bottom": top + height,
            "left": left,
            "right": left + width,
            "offset": target.offset(within_pixel),
            "run": run,
            "depth": len(loops),
            "counts": [*(loop.turns for loop in loops), *unused],
            "steps": steps[0],
        },
    )
    pairs = zip(sources, steps[1:], strict=True)
    return nest, [_track(source, own, target, axes) for source, own in pairs]


def _track(
    source: Walk, steps: list[int], target: Walk, axes: Sequence[int]
) -> tuple[Read, Struct]:
    """Returns a source's `Read` and `sf_track`. Its rows stream if they advance with the result's,
    and then so may its columns."""
    spans: list[Span] = []
    own_axes = grid_axes(source.tensor)
    for axis, own in zip(axes, own_axes, strict=False):
        move = source.moves[axis]
        if not move or move.axis != own or move.step < 1:
            break
        shift = source.start[own] - target.start[axis] * move.step
        spans.append(Span(len(spans), move.step, low=shift, high=shift))
    streamed = own_axes[: len(spans)]
    row, column = _pair([source.start[axis] for axis in streamed], 0)
    row_step, column_step = _pair([span.step for span in spans], 0)
    row_bytes, column_bytes = _pair(
        [0 if at < len(spans) else source.step(axis) for at, axis in enumerate(axes)], 0
    )
    fields: dict[str, int | list[int]] = {
        "row": row,
        "column": column,
        "offset": source.offset(streamed[-1] + 1 if streamed else 0),
        "row_step": row_step,
        "row_bytes": row_bytes,
        "column_step": column_step,
        "column_bytes": column_bytes,
        "steps": steps,
    }
    rows, columns = [*spans, None, None][:2]
    read = Read(source.tensor, grid_of(source.tensor) if spans else WHOLE, rows, columns)
    return read, Struct("sf_track", fields)


def _wrap(loops: list[StridedLoop], outer: StridedLoop) -> None:
    """Adds a loop around the others, or lengthens the last if this only carries it on."""
    if loops and outer.steps == tuple(step * loops[-1].turns for step in loops[-1].steps):
        loops[-1] = StridedLoop(loops[-1].turns * outer.turns, loops[-1].steps)
    else:
        loops.append(outer)


def _stride(tensor: Tensor, axis: int) -> int:
    return prod(tensor.shape[axis + 1 :]) * tensor.itemsize


def _pair(values: Sequence[int], missing: int) -> list[int]:
    """Pads values to two: one for rows, and one for columns."""
    return [*values, missing, missing][:2]
