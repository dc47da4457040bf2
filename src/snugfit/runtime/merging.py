"""Merges a tile's partial results into the totals of a reduction, which may have a wider type."""

from torch import Tensor

from snugfit.runtime.loop_context import TileOp

_SLICES = 32  # so that the wider copy of one slice fits in the margin that every plan leaves
_LEAST_SLICE = 4096  # elements


def merge_into(tile_op: TileOp, totals: list[Tensor], parts: list[Tensor], share: float) -> None:
    """Merges parts into totals, by slices where a plan has no room for a wider copy of a part."""
    if tile_op.adds_up and len(totals) > 1:  # they may differ in shape
        for total, part in zip(totals, parts, strict=True):
            merge_into(tile_op, [total], [part], share)
        return None
    first = totals[0]
    count = min(_SLICES, first.numel() // _LEAST_SLICE)
    needs_no_copy = tile_op.adds_up and not first.is_cpu  # a GPU's addition widens as it reads
    pairs = list(zip(totals, parts, strict=True))
    if count < 2 or needs_no_copy or all(part.dtype == total.dtype for total, part in pairs):
        return tile_op.merge(totals, parts, share)
    axis = max(range(first.dim()), key=first.size)
    slices = [
        zip(total.chunk(count, axis), part.chunk(count, axis), strict=True) for total, part in pairs
    ]
    for row in zip(*slices, strict=True):
        tile_op.merge([total for total, _ in row], [part for _, part in row], share)
    return None
