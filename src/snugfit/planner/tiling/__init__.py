"""Passes that rewrite a dataflow into a graph of loops over tiles, and plan that graph."""

from snugfit.planner.tiling.search import Tiling, least_disk, least_tiling, tile_within

__all__ = ["Tiling", "least_disk", "least_tiling", "tile_within"]
