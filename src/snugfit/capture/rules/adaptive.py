"""Adaptive max pooling, which is a reduction for each of a few cells."""

from collections.abc import Sequence
from itertools import product
from math import inf, prod
from typing import Any

import torch
from torch import Tensor

from snugfit.capture.rules.boxes import empty_channels_last, localised, rebased, within
from snugfit.capture.rules.lowering import Lowering, WholeError
from snugfit.capture.rules.reductions import keep_pooled
from snugfit.capture.rules.table import rule
from snugfit.graph.access import Tile, extents, overlap, volume

_MOST_CELLS = 256  # they are taken one by one
_MAXIMUM = f"a maximum over tiles, for up to {_MOST_CELLS} cells"


def _cells(cut: Lowering, pooled: Sequence[int]) -> tuple[int, list[int | None]]:
    lead = len(pooled) - (3 if "3d" in cut.name else 2)
    if prod(pooled[lead:]) > _MOST_CELLS:
        raise WholeError
    return lead, [axis if axis < lead else None for axis in range(len(pooled))]


@rule("adaptive_max_pool2d adaptive_max_pool3d", _MAXIMUM)
def adaptive_max(cut: Lowering) -> None:
    shape, pooled, again = cut.args.self.layout.shape, cut.result.layout.shape, cut.again()
    lead, kept = _cells(cut, pooled)

    def compute(tile: Tile, part: Tensor) -> tuple[Tensor, Tensor]:
        values = part.new_full((*part.shape[:lead], *pooled[lead:]), -inf)
        indices = torch.full_like(values, prod(shape[lead:]), dtype=torch.int64)
        for cell in product(*map(range, pooled[lead:])):
            sizes = zip(cell, shape[lead:], pooled[lead:], strict=True)
            window = (*tile.box[:lead], *((i * n // m, -(-(i + 1) * n // m)) for i, n, m in sizes))
            if volume(common := overlap(window, tile.box)):
                value, at = again(tile, within(part, common, tile.box), output_size=[1] * len(cell))
                there: Any = (..., *cell)
                values[there] = value.view(part.shape[:lead])
                indices[there] = rebased(at, common[lead:], shape[lead:]).view(part.shape[:lead])
        return values, indices

    operands, results = [(cut.args.self, range(len(shape)))], [(r, kept) for r in cut.results]
    cut.tile(compute, shape, operands, results, merge=keep_pooled)


@rule("adaptive_max_pool2d_backward adaptive_max_pool3d_backward", _MAXIMUM)
def adaptive_max_backward(cut: Lowering) -> None:
    layout, gradient = cut.result.layout, cut.args.grad_output
    lead, kept = _cells(cut, gradient.layout.shape)

    def compute(tile: Tile, part: Tensor, indices: Tensor) -> Tensor:
        shape = extents(tile.box)
        result = empty_channels_last(part, shape) if lead == 2 else part.new_empty(shape)
        inside, flat = torch.ones_like(indices, dtype=torch.bool), indices
        for size, (start, stop) in zip(layout.shape[: lead - 1 : -1], tile.box[::-1], strict=False):
            inside &= (flat % size >= start) & (flat % size < stop)
            flat = flat // size
        # What belongs to other tiles adds a zero to the first element.
        local = localised(indices, tile.box[lead:], layout.shape[lead:]).mul_(inside)
        lines = result.zero_().view(*part.shape[:lead], -1)
        lines.scatter_add_(lead, local.flatten(lead), part.where(inside, 0).flatten(lead))
        return result

    operands = [(gradient, kept), (cut.args.indices, kept)]
    cut.tile(compute, layout.shape, operands, [(cut.result, range(len(kept)))], copies=0)
