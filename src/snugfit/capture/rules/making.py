"""Ops that make a tensor from its shape alone, so that masks are made block by block."""

import torch
from torch import Tensor

from snugfit.capture.rules.lowering import Lowering, WholeError
from snugfit.capture.rules.table import rule
from snugfit.capture.tensors import Layout
from snugfit.graph.access import Box, Tile, extents


def empty_tile(layout: Layout, box: Box) -> Tensor:
    order = sorted(range(len(box)), key=lambda axis: -layout.stride[axis])
    return torch.empty_permuted(extents(box), order, dtype=layout.dtype, device=layout.device)


@rule(
    """empty empty_strided empty_like new_empty new_empty_strided zeros zeros_like new_zeros zero
    ones ones_like new_ones full full_like new_full""",
    "made tile by tile",
)
def constant(cut: Lowering) -> None:
    layout = cut.result.layout
    value = cut.get("fill_value", int("ones" in cut.name))
    results = [(cut.result, range(len(layout.shape)))]
    cut.tile(lambda tile: empty_tile(layout, tile.box).fill_(value), layout.shape, [], results)


@rule("arange", "made tile by tile")
def arange(cut: Lowering) -> None:
    layout, start, step = cut.result.layout, cut.get("start", 0), cut.get("step", 1)
    if not (isinstance(start, int) and isinstance(step, int)):
        raise WholeError

    def compute(tile: Tile) -> Tensor:
        return torch.arange(*tile.box[0], device=layout.device).mul_(step).add_(start)

    cut.tile(compute, layout.shape, [], [(cut.result, [0])], workspace=8 * layout.numel)
