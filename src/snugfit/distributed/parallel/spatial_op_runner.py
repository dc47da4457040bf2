"""Runs this rank's part of each op of a plan that all ranks run."""

from collections import OrderedDict
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple

from snugfit.capture.dataflow import TiledProgram
from snugfit.capture.sources import WRITE
from snugfit.capture.values import Value
from snugfit.distributed.parallel.exchange import SharedBlocks
from snugfit.distributed.parallel.spatial_loops import SpatialLoopRunner
from snugfit.distributed.parallel.spatial_planning import SpatialPlanning
from snugfit.engine.op_runner import OpRunner
from snugfit.graph import Kind
from snugfit.graph.access import Dataflow, whole
from snugfit.graph.loops import Loop
from snugfit.graph.shares import Needs, Shares, needs_of, shares_of, tiles_of
from snugfit.planner.tiling import Tiling
from snugfit.runtime.edges import Dense, Edge
from snugfit.runtime.loops import LoopRunner

_REMEMBERED = 4096  # loops


class _Division(NamedTuple):
    loop: Loop
    needs: list[Needs]  # of each rank
    shares: dict[int, Shares] | None  # None if every rank runs every tile


class SpatialOpRunner(OpRunner):
    """Runs this rank's tiles of each loop, and exchanges the boxes that others need.

    An op that is not a loop runs on every rank. A tensor between loops keeps its whole size on
    each, and holds only that rank's boxes and what was last sent to it.
    """

    blocks = SharedBlocks

    def __init__(self, sharing: SpatialPlanning, *args: Any) -> None:
        super().__init__(*args)
        self._sharing, self._ranks = sharing, sharing.ranks
        self._divisions: OrderedDict[int, _Division] = OrderedDict()

    def complete(self, tiled: TiledProgram, buffers: Iterable[int]) -> None:
        self._fetch(tiled, buffers, None)

    def _fetch(
        self, tiled: TiledProgram, buffers: Iterable[int], needs: list[Needs] | None
    ) -> None:
        values = tiled.program.activations
        shared = {b: values[b] for b in sorted(buffers) if b in values and values[b].shares}
        self._sharing.fetch(shared, {b: self._source(it) for b, it in shared.items()}, needs)

    def _run_tiles(
        self, tiled: TiledProgram, tiling: Tiling, loop: Loop, edges: Mapping[int, Edge]
    ) -> LoopRunner:
        flow, values, division = tiled.flow, tiled.program.activations, self._division(tiled, loop)
        made = {buffer for sink in loop.sinks for buffer in sink.buffers}
        in_one_piece = {*_taken_whole(flow, loop)}
        self._fetch(tiled, in_one_piece, None)
        self._fetch(tiled, edges.keys() - made - in_one_piece, division.needs)
        for buffer in made:
            values[buffer].shares = None
        if division.shares is None:
            return super()._run_tiles(tiled, tiling, loop, edges)
        around, compiled = partial(self._around, tiled), self._compiler(tiled, tiling, loop)
        runner = SpatialLoopRunner(
            self._ranks, flow, loop, tiled.program.kernels, edges, around, compiled
        )
        runner.run()
        for buffer, shares in division.shares.items():
            values[buffer].shares = shares
            self._leave_room(values[buffer], edges[buffer])
        # A copy in a slower tier could miss what is sent later, so this is the time to be whole.
        due = {b: values[b] for b in sorted(division.shares) if b in tiling.needed_whole}
        self._sharing.fetch(due, edges, None)
        for value in due.values():
            value.shares = None
        return runner

    def _leave_room(self, value: Value, edge: Edge) -> None:
        if isinstance(edge, Dense):
            edge.at(whole(value.layout.shape))  # this rank may have had no tile
            return
        for box, rank in value.shares:
            if rank != self._ranks.rank:
                edge.write(box, None)

    def _division(self, tiled: TiledProgram, loop: Loop) -> _Division:
        """Returns how the ranks share a loop, cached by identity: a reused plan is one object."""
        flow, ranks = tiled.flow, self._ranks.size
        if id(loop) not in self._divisions:
            if _is_replicated(flow, loop):
                found = _Division(loop, [needs_of(flow, loop, loop.indices())] * ranks, None)
            else:
                needs = [needs_of(flow, loop, tiles_of(loop, at, ranks)) for at in range(ranks)]
                found = _Division(loop, needs, shares_of(flow, loop, ranks))
            self._divisions[id(loop)] = found
            if len(self._divisions) > _REMEMBERED:
                self._divisions.popitem(last=False)
        return self._divisions[id(loop)]


def _is_replicated(flow: Dataflow, loop: Loop) -> bool:
    """Returns whether every rank has to run every tile of a loop.

    Each rank has pages of its own, and may have an array of its own to write to.
    """
    graph = flow.graph
    unmerged = (buffer for sink in loop.sinks if not sink.merges for buffer in sink.buffers)
    return (
        1 in (loop.tiles, flow.ranks)
        or any(graph.buffers[buffer].kind is Kind.PAGED for buffer in unmerged)
        or any(graph.ops[op].name == WRITE for op in loop.ops)
    )


def _taken_whole(flow: Dataflow, loop: Loop) -> Iterable[int]:
    for op in loop.ops:
        access = flow.access[op]
        assert access
        pairs = zip(access.operands, flow.operands[op], strict=True)
        yield from (buffer for operand, buffer in pairs if operand.base is None)
