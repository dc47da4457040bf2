"""Leaves room around ops whose workspace is only a guess."""

from collections.abc import Mapping

from snugfit.graph import Graph
from snugfit.graph.lifetimes import live_bytes


def with_headroom(graph: Graph, wanted: Mapping[int, int], budget: int) -> Graph:
    """Adds `wanted` bytes to the workspace of some ops, but no more than half of what the budget
    could spare beside each: a plan that has to evict everything may not exist."""
    order = graph.pending
    ops = list(graph.ops)
    for index, least in zip(order, live_bytes(graph, order, evict_idle=True), strict=True):
        if (extra := min(wanted.get(index, 0), (budget - least) // 2)) > 0:
            ops[index] = ops[index]._replace(workspace=ops[index].workspace + extra)
    return graph._replace(ops=tuple(ops))
