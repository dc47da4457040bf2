"""Ops that make a tensor from its shape alone, so that masks are made block by block."""

import torch
from torch import Tensor

from snugfit.capture.rules.lowering import Lowering, WholeError
from snugfit.capture.rules.table import rule
from snugfit.capture.tile_kernel import empty_tile
from snugfit.graph.access import Tile, extents


@rule(
    """empty empty_strided empty_like new_empty new_empty_strided zeros zeros_like new_zeros zero
    ones ones_like new_ones full full_like new_full""",
    "made tile by tile",
)
def constant(cut: Lowering) -> None:
    layout = cut.result.layout
    value = cut.get("fill_value", int("ones" in cut.name))

    def compute(tile: Tile) -> Tensor:
        return empty_tile(layout, extents(tile.box)).fill_(value)

    cut.tile(compute, layout.shape, [], [(cut.result, range(len(layout.shape)))])


@rule("arange", "made tile by tile")
def arange(cut: Lowering) -> None:
    layout, start, step = cut.result.layout, cut.get("start", 0), cut.get("step", 1)
    if not (isinstance(start, int) and isinstance(step, int)):
        raise WholeError

    def compute(tile: Tile) -> Tensor:
        return torch.arange(*tile.box[0], device=layout.device).mul_(step).add_(start)

    cut.tile(compute, layout.shape, [], [(cut.result, [0])], workspace=8 * layout.numel)
