"""Ops that move blocks of pixels to the channels or to the batch, and back."""

from collections.abc import Iterator
from itertools import product
from math import prod

from snugfit.embedded.kernel import Kernel, Read
from snugfit.embedded.kernels.checks import (
    common_type,
    integers,
    operands,
    require,
    require_shape,
    result,
)
from snugfit.embedded.kernels.joining import zeros_of
from snugfit.embedded.kernels.lines import AxisStep, Walk
from snugfit.embedded.kernels.pieces import MOST_PIECES, Piece, register_pieces
from snugfit.embedded.kernels.table import register_kernel
from snugfit.embedded.network import Layer, Tensor
from snugfit.graph.access import Span


@register_kernel("SPACE_TO_DEPTH", "DEPTH_TO_SPACE")
def fold_pixels(layer: Layer) -> Kernel:
    (x,), y, side = operands(layer, 1), result(layer), layer.options.get("block_size", 0)
    common_type(x, y, among=(y.dtype,))
    require(len(x.shape) == len(y.shape) == 4 and y.size, "it needs images with 4 axes")
    require(side > 0, f"its block_size is {side}")
    deepens = layer.op == "SPACE_TO_DEPTH"
    wide, (batch, height, width, depth) = (x, y.shape) if deepens else (y, x.shape)
    fits = wide.shape == (batch, height * side, width * side, depth / side**2)
    require(fits, f"blocks of {side} cannot make {y.layout} from {x.layout}")
    span = Span(0, side, high=side - 1) if deepens else Span(0, per=side)
    grid, domain = ((batch * it.shape[1], it.shape[2]) for it in (x, y))
    code = f"sf_{layer.op.lower()}($in0, $out0, $part, {side});"
    read = Read(x, grid, span, span._replace(axis=1))
    return Kernel(code, (read,), (y,), domain, flops=batch * height * width * side)


@register_pieces("SPACE_TO_BATCH_ND")
def space_to_batch(layer: Layer) -> list[Piece]:
    x, y = operands(layer, 3)[0], result(layer)
    return [*[zeros_of(y)] * (y.size > x.size), *_phases(layer, x, y)]


@register_pieces("BATCH_TO_SPACE_ND")
def batch_to_space(layer: Layer) -> list[Piece]:
    phases = _phases(layer, result(layer), operands(layer, 3)[0])
    return [Piece(target, source, counts) for source, target, counts in phases]


def _phases(layer: Layer, spread: Tensor, batched: Tensor) -> Iterator[Piece]:
    """Yields, for each place in a block, the copy of the pixels at that place to their batch."""
    _, given, margins = operands(layer, 3)
    block, widths = integers(given, "block shape"), integers(margins, "paddings or crops")
    rank, count = len(spread.shape), len(block)
    require(count < rank and len(widths) == 2 * count, "its block shape does not fit its tensors")
    require(min(block, default=1) > 0 <= min(widths, default=0), "it has a negative size")
    require(prod(block) <= MOST_PIECES, f"its blocks have more than {MOST_PIECES} pixels")
    (batch, *sizes), rest = spread.shape[: count + 1], spread.shape[count + 1 :]
    axes = list(zip(sizes, block, widths[::2], widths[1::2], strict=True))
    blocks = [divmod(before + size + after, step) for size, step, before, after in axes]
    require(not any(left for _, left in blocks), "its blocks do not divide its image")
    require_shape(batched, (batch * prod(block), *(n for n, _ in blocks), *rest), "batch")

    for number, place in enumerate(product(*map(range, block))):
        source, target, counts = Walk.straight(spread), Walk.straight(batched), [*spread.shape]
        target, moves = target.starting(0, number * batch), list(source.moves)
        for axis, (at, (size, step, before, _)) in enumerate(zip(place, axes, strict=True), 1):
            taken = range((at - before) % step, size, step)
            source = source.starting(axis, taken.start)
            target = target.starting(axis, (taken.start + before) // step)
            moves[axis], counts[axis] = AxisStep(axis, step), len(taken)
        yield Piece(source._replace(moves=tuple(moves)), target, tuple(counts))
