"""Passes that rewrite a dataflow into a graph of loops over tiles, and plan that graph."""

from snugfit.planner.tiling.pricing import typical_tile
from snugfit.planner.tiling.repricing import Trial, repriced
from snugfit.planner.tiling.search import (
    Tiling,
    least_disk,
    least_in_memory,
    least_tiling,
    may_beat,
    tile_within,
)

__all__ = [
    "Tiling",
    "Trial",
    "least_disk",
    "least_in_memory",
    "least_tiling",
    "may_beat",
    "repriced",
    "tile_within",
    "typical_tile",
]
