"""Ops that take parts of a tensor, or reorder its axes."""

from itertools import accumulate

from snugfit.embedded.kernels.checks import (
    axis_of,
    integers,
    one_axis,
    operands,
    require,
    require_shape,
    result,
)
from snugfit.embedded.kernels.lines import AxisStep, Walk
from snugfit.embedded.kernels.pieces import Piece, register_pieces
from snugfit.embedded.network import Layer, Tensor


@register_pieces("SPLIT")
def split(layer: Layer) -> list[Piece]:
    given_axis, x = operands(layer, 2)
    axis, count = one_axis(given_axis, x), len(layer.outputs)
    require(count, "it has no outputs")
    return _split(layer, x, axis, [x.shape[axis] // count] * count)


@register_pieces("SPLIT_V")
def split_by_sizes(layer: Layer) -> list[Piece]:
    x, given_sizes, given_axis = operands(layer, 3)
    axis, count = one_axis(given_axis, x), len(layer.outputs)
    require(
        count and given_sizes.size == count, f"it has {given_sizes.size} sizes for {count} outputs"
    )
    sizes = integers(given_sizes, "sizes", most=count)
    if -1 in sizes:
        sizes[sizes.index(-1)] = x.shape[axis] - sum(sizes) - 1
    return _split(layer, x, axis, sizes)


@register_pieces("UNPACK")
def unpack(layer: Layer) -> list[Piece]:
    (x,), count = operands(layer, 1), len(layer.outputs)
    axis = axis_of(layer.options.get("axis", 0), len(x.shape))
    require(count and count == x.shape[axis], f"it has {count} outputs for {x.shape[axis]} slices")
    for y in layer.outputs:
        require_shape(y, (*x.shape[:axis], *x.shape[axis + 1 :]))
    others = tuple(AxisStep(it) for it in range(len(x.shape)) if it != axis)
    walk = Walk.straight(x)._replace(moves=others)
    return [Piece.whole(walk.starting(axis, at), y) for at, y in enumerate(layer.outputs)]


@register_pieces("TRANSPOSE")
def transpose(layer: Layer) -> list[Piece]:
    (x, given), y = operands(layer, 2), result(layer)
    order = [axis_of(it, len(x.shape)) for it in integers(given, "order of axes")]
    require(sorted(order) == list(range(len(x.shape))), f"{order} is no order of its axes")
    require_shape(y, tuple(x.shape[axis] for axis in order))
    return [Piece.whole(Walk.straight(x)._replace(moves=tuple(map(AxisStep, order))), y)]


@register_pieces("REVERSE_V2")
def reverse(layer: Layer) -> list[Piece]:
    (x, given), y = operands(layer, 2), result(layer)
    require_shape(y, x.shape)
    axes = {axis_of(it, len(x.shape)) for it in integers(given, "axes")}
    start = tuple((size - 1) * (axis in axes) for axis, size in enumerate(x.shape))
    moves = tuple(AxisStep(axis, -1 if last else 1) for axis, last in enumerate(start))
    return [Piece.whole(Walk(x, start, moves), y)]


@register_pieces("SLICE")
def slice_by_sizes(layer: Layer) -> list[Piece]:
    (x, *given), y = operands(layer, 3), result(layer)
    starts, sizes = integers(given[0], "begin"), integers(given[1], "size")
    require(len(starts) == len(sizes) == len(x.shape), "it needs a begin and a size for each axis")
    room = [whole - start for whole, start in zip(x.shape, starts, strict=True)]
    sizes = [most if size == -1 else size for size, most in zip(sizes, room, strict=True)]
    fits = all(0 <= size <= most for size, most in zip(sizes, room, strict=True))
    require(fits and min(starts, default=0) >= 0, f"it reaches outside its input, {x.layout}")
    require_shape(y, tuple(sizes))
    return [Piece.whole(Walk.straight(x, starts), y)]


@register_pieces("STRIDED_SLICE")
def strided_slice(layer: Layer) -> list[Piece]:
    (x, *given), y = operands(layer, 4), result(layer)
    lists = [integers(*it) for it in zip(given, ("begin", "end", "strides"), strict=True)]
    count = len(lists[0])
    require(all(len(it) == count for it in lists), "its begin, end and strides differ in length")

    def marked(mask: str) -> set[int]:
        return {at for at in range(count) if layer.options.get(f"{mask}_mask", 0) >> at & 1}

    ellipses = marked("ellipsis")
    added = marked("new_axis") - ellipses
    unnamed = len(x.shape) - (count - len(ellipses) - len(added))
    require(len(ellipses) <= 1, "it has more than one ellipsis")
    require(unnamed >= 0, f"it slices more axes than {x.layout} has")

    starts: list[int] = []  # one for each axis of the input so far
    axes: list[tuple[AxisStep | None, int]] = []  # of the result, with their sizes

    def take(positions: range) -> None:
        axes.append(
            (AxisStep(len(starts), positions.step if len(positions) > 1 else 1), len(positions))
        )
        starts.append(positions.start)

    def take_whole(how_many: int) -> None:
        for size in x.shape[len(starts) :][:how_many]:
            take(range(size))

    for at, (begin, end, stride) in enumerate(zip(*lists, strict=True)):
        if at in ellipses:
            take_whole(unnamed)
        elif at in added:
            axes.append((None, 1))
        else:
            require(stride, "it has a stride of 0")
            whole = range(x.shape[len(starts)])
            first = None if at in marked("begin") else begin
            rest = whole[first::stride]
            if at in marked("shrink_axis"):
                require(rest, f"its index {begin} is outside an axis of {len(whole)}")
                starts.append(rest.start)
            else:
                end += rest.start if layer.options.get("offset") else 0
                take(rest if at in marked("end") else whole[first:end:stride])
    take_whole(len(x.shape))
    require_shape(y, tuple(size for _, size in axes))
    return [Piece.whole(Walk(x, tuple(starts), tuple(move for move, _ in axes)), y)]


def _split(layer: Layer, x: Tensor, axis: int, sizes: list[int]) -> list[Piece]:
    require(sum(sizes) == x.shape[axis], f"its parts do not add up to {x.shape[axis]}")
    for y, size in zip(layer.outputs, sizes, strict=True):
        require_shape(y, (*x.shape[:axis], size, *x.shape[axis + 1 :]))
    parts = zip(layer.outputs, accumulate(sizes, initial=0), strict=False)
    return [Piece.whole(Walk.straight(x).starting(axis, start), y) for y, start in parts]
