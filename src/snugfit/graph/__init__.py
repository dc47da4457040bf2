"""Ops, buffers, lifetimes and the steps of a plan: plain frozen data."""

from snugfit.graph.graph import Buffer, Graph, Kind, Op, Phase, Site
from snugfit.graph.steps import Discard, Free, Load, Run, Step, Store, Wait

__all__ = [
    "Buffer",
    "Discard",
    "Free",
    "Graph",
    "Kind",
    "Load",
    "Op",
    "Phase",
    "Run",
    "Site",
    "Step",
    "Store",
    "Wait",
]
