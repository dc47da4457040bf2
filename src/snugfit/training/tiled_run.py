"""Joins a loop of a plan to the kernels and the values that it stands for."""

from collections.abc import Mapping
from typing import Any

from snugfit.capture.dataflow import TiledProgram
from snugfit.capture.tensors import Layout, storage_of
from snugfit.capture.values import Value
from snugfit.graph.loops import Loop
from snugfit.planner.tiling import Tiling
from snugfit.runtime.blocks import Blocks
from snugfit.runtime.edges import Dense, Edge
from snugfit.runtime.loops import Around, LoopRunner
from snugfit.runtime.transfers import Backing


def run_loop(
    tiled: TiledProgram,
    tiling: Tiling,
    index: int,
    backings: Mapping[str, Backing],
    around: Around,
) -> int:
    """Returns the bytes that it wrote to slower tiers."""
    graph, loop, values = tiling.plan.graph, tiling.items[index], tiled.program.activations
    assert isinstance(loop, Loop)
    op = graph.ops[index]
    edges: dict[int, Edge] = {b: _source(values[b]) for b in op.reads if b in values}
    for buffer in op.writes:
        layout, tier = values[buffer].layout, graph.buffers[buffer].tier
        kind = tuple(layout.shape), layout.dtype, layout.device
        if tier:
            edges[buffer] = Blocks(tier, backings[tier], *kind, tiling.reads.get(buffer))
        else:
            edges[buffer] = Dense(*kind, layout.stride if buffer in tiling.needed_whole else None)
    routines: Any = tiled.program.kernels
    LoopRunner(tiled.flow, loop, routines, edges, around).run()
    return sum(_keep(values[buffer], edges[buffer]) for buffer in op.writes)


def _source(value: Value) -> Edge:
    if value.blocks is not None:
        return value.blocks  # type: ignore[no-any-return]
    assert value.storage is not None
    return Dense.of((value.relaid or value.actual or value.layout).on(value.storage))


def _keep(value: Value, edge: Edge) -> int:
    value.actual = value.relaid = None
    if isinstance(edge, Blocks):
        value.blocks = edge
        return edge.nbytes
    assert isinstance(edge, Dense)
    assert edge.tensor is not None
    value.storage, layout = storage_of(edge.tensor), Layout.of(edge.tensor)
    value.relaid = None if layout.same_addresses(value.layout) else layout
    return 0
