"""Matrix products. Linear layers, `matmul` and `einsum` are made of these."""

from typing import Any

import torch
from torch import Tensor

from snugfit.capture.rules.lowering import EITHER, Lowering, WholeError, trailing
from snugfit.capture.rules.table import rule
from snugfit.graph.access import Tile

_ALIGNMENT = 16  # bytes, of the rows of a grouped product's operands


@rule("mm bmm addmm baddbmm", "by rows, columns or batch, or summed along the inner axis")
def product(cut: Lowering) -> None:
    *bias, left, right = cut.refs
    shape, again = tuple(cut.result.layout.shape), cut.again()
    *batch, rows, columns, inner = range(len(shape) + 1)

    def compute(tile: Tile, *parts: Tensor) -> Any:
        if bias and tile.box[inner][0]:  # the first tile of the sum has added it
            return torch.matmul(*parts[1:]).mul_(cut.args.alpha)
        return again(tile, *parts)

    operands: list[Any] = [(ref, trailing(ref, shape)) for ref in bias]
    operands += [(left, [*batch, rows, inner]), (right, [*batch, inner, columns])]
    cut.tile(
        *(compute, (*shape, left.layout.shape[-1]), operands, [(cut.result, range(len(shape)))]),
        gates=() if bias else EITHER,
        flops=cut.kernel.prediction.flops,
        workspace=cut.kernel.prediction.workspace,
        copies=0,
        uniform=[*batch, rows],
    )


@rule("_grouped_mm", "by the rows that its groups share out, or summed along those")
def grouped_product(cut: Lowering) -> None:
    """A mixture of experts' product with a stack of matrices, or the gradient of that stack."""
    left, right, ends, again = cut.args.self, cut.args.mat2, cut.args.offs, cut.again()
    if not ends or cut.args.bias or len(left.layout.shape) != 2:
        raise WholeError
    is_summed = len(right.layout.shape) == 2
    width, rows = left.layout.shape[:: 1 if is_summed else -1]
    if any(n * left.layout.dtype.itemsize % _ALIGNMENT for n in (width, right.layout.shape[-1])):
        raise WholeError

    def compute(tile: Tile, part: Tensor, other: Tensor, offsets: Tensor) -> Any:
        ((start, stop),) = tile.box
        if is_summed:
            part, other = _with_dense_rows(part.mT).mT, _with_dense_rows(other)
        else:
            part = _with_dense_rows(part)
        return again(tile, part, other, (offsets - start).clamp_(0, stop - start))

    axes: Any = ([None, 0], [0, None]) if is_summed else ([0, None], [None] * 3)
    cut.tile(
        *(compute, [rows], [*zip((left, right), axes, strict=True), (ends, [None])]),
        [(cut.result, [None] * 3 if is_summed else [0, None])],
        flops=cut.kernel.prediction.flops,
    )


def _with_dense_rows(matrix: Tensor) -> Tensor:
    """Unlike `contiguous`, this also sets the stride of a single row."""
    if matrix.stride() == (matrix.shape[1], 1):
        return matrix
    return matrix.new_empty(matrix.shape).copy_(matrix)


@rule("bitsandbytes::gemm_4bit", "by rows or batch")
def quantised_product(cut: Lowering) -> None:
    (source, *weights), shape = cut.refs, tuple(cut.result.layout.shape)
    rows, prediction = range(len(shape) - 1), cut.kernel.prediction
    operands: list[Any] = [(source, [*rows, None])]
    operands += [(ref, [None] * len(ref.layout.shape)) for ref in weights]
    cut.tile(
        *(cut.again(), shape, operands, [(cut.result, range(len(shape)))]),
        whole=[len(rows)],
        flops=prediction.flops,
        overhead=prediction.workspace - source.layout.nbytes,  # each tile unpacks the weight
    )
