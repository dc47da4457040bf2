"""Embeddings, and searches in sorted rows. A table that is paged may be cut too, by its rows."""

from typing import Any

import torch
from torch import Tensor

from snugfit.capture.rules.lowering import FIRST, Lowering, WholeError
from snugfit.capture.rules.table import rule
from snugfit.capture.values import Ref
from snugfit.graph import Kind
from snugfit.graph.access import Tile


@rule("embedding", "by indices, or by the rows of a paged table")
def embedding(cut: Lowering) -> None:
    indices, table, again = cut.args.indices, cut.args.weight, cut.again()
    rows, count = len(indices.layout.shape), table.layout.shape[0]

    def compute(tile: Tile, part: Tensor, asked: Tensor) -> Any:
        start, stop = tile.box[rows]
        if stop - start == count:
            return again(tile, part, asked)
        local = (asked - start).clamp_(0, stop - start - 1)
        if not start:  # an index that is out of range stays so, for the kernel to refuse
            local = local.where((asked >= 0) & (asked < count), asked)
        return again(tile, part, local).masked_fill_((local != asked - start)[..., None], 0)

    operands: Any = [(table, [rows, None]), (indices, range(rows))]
    cut.tile(
        *(compute, (*indices.layout.shape, count), operands, [(cut.result, [*range(rows), None])]),
        **_rows(rows, table.value.kind is Kind.PAGED),
    )


@rule("embedding_dense_backward", "summed over indices, or by the rows of a paged table")
def embedding_gradient(cut: Lowering) -> None:
    indices, gradient, again = cut.args.indices, cut.args.grad_output, cut.again()
    rows, count, padding = len(indices.layout.shape), cut.args.num_weights, cut.args.padding_idx
    sums = not cut.args.scale_grad_by_freq and gradient.layout.nbytes >= 4 * cut.result.nbytes
    if not (sums or cut.kernel.paging):
        raise WholeError

    def compute(tile: Tile, part: Tensor, asked: Tensor) -> Any:
        start, stop = tile.box[rows]
        if (size := stop - start) == count:
            return again(tile, part, asked)
        # What belongs to other tiles goes to one extra row, as padding.
        is_mine = (asked >= start) & (asked < stop) & (asked != padding)
        local = torch.where(is_mine, asked - start, size)
        return again(tile, part, local, num_weights=size + 1, padding_idx=size)[:size]

    operands: Any = [(gradient, [*range(rows), None]), (indices, range(rows))]
    cut.tile(
        *(compute, (*indices.layout.shape, count), operands, [(cut.result, [rows, None])]),
        gates=FIRST,
        **_rows(rows, cut.kernel.paging, whole=() if sums else range(rows)),
    )


@rule("bucketize searchsorted", "by the values that are sought, in whole sorted rows")
def search(cut: Lowering) -> None:
    domain, again, sought = cut.result.layout.shape, cut.again(), cut.args.self
    if not isinstance(sought, Ref):
        raise WholeError

    def compute(tile: Tile, *parts: Tensor) -> Any:
        return again(tile, *(part.contiguous() for part in parts))  # or the kernel would warn

    everywhere = range(len(domain))
    operands: Any = [
        (ref, everywhere if name == "self" else [*range(len(ref.layout.shape) - 1), None])
        for name, ref in vars(cut.args).items()
        if isinstance(ref, Ref)
    ]
    cut.tile(compute, domain, operands, [(cut.result, everywhere)])


def _rows(axis: int, is_paged: bool, whole: Any = ()) -> dict[str, Any]:
    return {"whole": whole, "spare": (axis,)} if is_paged else {"whole": [*whole, axis]}
