"""Matrix products. Linear layers, `matmul` and `einsum` are made of these."""

from typing import Any

import torch
from torch import Tensor

from snugfit.capture.rules.lowering import EITHER, Lowering, trailing
from snugfit.capture.rules.table import rule
from snugfit.graph.access import Tile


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
