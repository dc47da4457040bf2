"""Runs one op of a plan, a kernel or a loop, on the values that it stands for, and measures it."""

from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, ClassVar

from snugfit._torch.tensors import storage_of
from snugfit.capture import interrupts
from snugfit.capture.dataflow import TiledProgram
from snugfit.capture.kernel import Kernel
from snugfit.capture.tensors import Layout
from snugfit.capture.tile_kernel import TileKernel
from snugfit.capture.values import Value
from snugfit.engine.costs import Costs, Work
from snugfit.engine.memory_tracker import MemoryTracker
from snugfit.engine.page_store import PageStore
from snugfit.engine.peaks import MeasuredPeaks
from snugfit.graph import Kind
from snugfit.graph.loops import Call, Loop
from snugfit.planner.tiling import Tiling
from snugfit.runtime.blocks import Blocks
from snugfit.runtime.compiled import Compiler, LoopCache
from snugfit.runtime.edges import Dense, Edge
from snugfit.runtime.loops import LoopRunner
from snugfit.runtime.machine import Machine
from snugfit.units import MiB

_CACHE_BYTES = 64 * MiB  # of host memory, for compiled tiles
_CACHE_SHARE = 256  # where that counts in the budget, one part in so many: an eighth of the margin


class OpRunner:
    blocks: ClassVar[type[Blocks]] = Blocks

    def __init__(
        self, machine: Machine, costs: Costs, tracker: MemoryTracker, page_store: PageStore
    ) -> None:
        self._machine, self._costs = machine, costs
        self._tracker, self._page_store = tracker, page_store
        self._compiled = LoopCache()
        self.growths = MeasuredPeaks()

    def run(self, kernel: Kernel) -> None:
        prediction = kernel.prediction
        self._tracker.stats.count(recomputed=kernel.done)
        if kernel.done or not self._costs.wants(prediction.key):
            kernel.run()
            return
        estimates = prediction.flops, prediction.traffic, prediction.workspace
        self._costs.begin(Work(prediction.key, kernel.operator.name, *estimates), _made(kernel))
        kernel.run()
        self._costs.end(_made(kernel))

    def run_tiled(self, tiled: TiledProgram, tiling: Tiling, index: int) -> None:
        item, allocator = tiling.items[index], self._machine.allocator
        allocator.watch_loop()
        if isinstance(item, Loop):
            is_typical = self._run_loop(tiled, tiling, index, item)
        else:
            self.complete(tiled, tiling.plan.graph.ops[index].reads)
            self.run(tiled.program.kernels[item])
            is_typical = True
        is_typical &= not allocator.is_contended
        if is_typical and (growth := allocator.peak_of_loop()) is not None:
            self.growths.note(index, growth)

    def complete(self, tiled: TiledProgram, buffers: Iterable[int]) -> None:
        """Gathers buffers that are about to be read whole. One process has nothing to gather."""

    def _run_loop(self, tiled: TiledProgram, tiling: Tiling, index: int, loop: Loop) -> bool:
        """Returns whether it did all of its work."""
        graph, values = tiling.plan.graph, tiled.program.activations
        op, stats = graph.ops[index], self._tracker.stats
        stats.count(recomputed=op.replays, tiles=op.tiles)
        stats.lower_exactness(tiled.exactness(loop.ops))
        edges = {b: self._source(values[b]) for b in op.reads if b in values}
        edges |= {b: self._target(tiling, b, values[b]) for b in op.writes}
        runner = self._run_tiles(tiled, tiling, loop, edges)
        stats.count(offloaded=sum(_keep(values[b], edges[b]) for b in op.writes))
        return not runner.took_shortcuts

    def _run_tiles(
        self, tiled: TiledProgram, tiling: Tiling, loop: Loop, edges: Mapping[int, Edge]
    ) -> LoopRunner:
        routines: Any = tiled.program.kernels
        around, compiled = partial(self._around, tiled), self._compiler(tiled, tiling, loop)
        runner = LoopRunner(tiled.flow, loop, routines, edges, around, compiled)
        runner.run()
        return runner

    def _compiler(self, tiled: TiledProgram, tiling: Tiling, loop: Loop) -> Compiler:
        limit = _CACHE_BYTES
        if self._machine.backend.shares_ram:
            limit = min(limit, tiling.plan.planned_peak // _CACHE_SHARE)
        return self._compiled.compiler(tiled.flow, loop, self._costs.step, limit)

    def _target(self, tiling: Tiling, buffer: int, value: Value) -> Edge:
        layout, is_page = value.layout, value.kind is Kind.PAGED
        kind = tuple(layout.shape), layout.dtype, layout.device
        if tier := tiling.plan.graph.buffers[buffer].tier:
            read = None if is_page else tiling.reads.get(buffer)
            return self.blocks(tier, self._machine.backings[tier], *kind, read)
        return Dense(*kind, layout.stride if is_page or buffer in tiling.needed_whole else None)

    def _source(self, value: Value) -> Edge:
        if value.blocks is not None:
            return value.blocks  # type: ignore[no-any-return]
        if value.storage is None:
            return self._page_store.in_blocks(value)
        return Dense.of((value.relaid or value.actual or value.layout).on(value.storage))

    def _around(self, tiled: TiledProgram, call: Call) -> AbstractContextManager[None]:
        interrupts.deliver()
        self._machine.allocator.before_op(0)
        kernel = tiled.program.kernels[call.op]
        assert isinstance(kernel, TileKernel)
        return self._costs.watching(kernel, call.tile, tiled.flow.graph.ops[call.op].workspace)


def _made(kernel: Kernel) -> int:
    """Returns the bytes that a kernel leaves behind: as predicted, until it has run."""
    results = sum(value.nbytes for value in kernel.results if value)
    return results + sum(change.old.nbytes for change in kernel.changes if change.snapshot)


def _keep(value: Value, edge: Edge) -> int:
    """Returns the bytes that went to a slower tier."""
    value.actual = value.relaid = None
    if isinstance(edge, Blocks):
        value.blocks = edge
        return edge.nbytes
    assert isinstance(edge, Dense)
    assert edge.tensor is not None
    value.storage, layout = storage_of(edge.tensor), Layout.of(edge.tensor)
    value.relaid = None if layout.same_addresses(value.layout) else layout
    return 0
