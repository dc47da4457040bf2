"""Runs a tile loop: reads the next tile while this one computes, and skips what is exactly zero."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from snugfit.backends import backend_for
from snugfit.graph.access import Box, Dataflow, volume, whole
from snugfit.graph.loops import Call, Loop, Piece
from snugfit.runtime.compiled import (
    Compiler,
    Index,
    Instruction,
    TileProgram,
    compile_tile,
    pieces_of,
)
from snugfit.runtime.device_inspector import DeviceInspector
from snugfit.runtime.edges import Dense, Edge
from snugfit.runtime.inspector import Inspector
from snugfit.runtime.loop_context import Around, LiveTiles, LoopContext, TileOp, Tiles
from snugfit.runtime.merging import merge_into
from snugfit.runtime.repeats import Repeating, computed, crop, dense


class _Prefetched(NamedTuple):
    """A tile whose reads are under way."""

    program: TileProgram
    reads: list[Piece]
    zero: set[Piece]
    skipped: set[int]  # positions among its instructions


class LoopRunner:
    def __init__(
        self,
        flow: Dataflow,
        loop: Loop,
        ops: Mapping[int, TileOp],
        edges: Mapping[int, Edge],
        around: Around,
        compiled: Compiler | None = None,
    ) -> None:
        """Runs each call within `around`. With no `compiled`, it compiles each tile afresh."""
        self._context = context = LoopContext(flow, loop, ops, edges, around)
        self._compiled = compiled or partial(compile_tile, flow, loop)
        devices = {ops[op].sum_type(0)[1] for op in loop.ops}
        accelerator = next((it for it in devices if not backend_for(it).shares_ram), None)
        self._inspector = (
            DeviceInspector(context, accelerator) if accelerator else Inspector(context)
        )
        self._totals = {sink.op: self._totals_for(sink.op) for sink in loop.sinks if sink.merges}
        self._watched = {
            op
            for op, notes in context.notes.items()
            if op not in self._totals and any(summary.is_watched for summary in notes.results)
        }
        self._merged: dict[tuple[int, Box], int] = {}  # the work in a box of a total, by buffer
        self._waits: dict[object, Callable[[], Any]] = {}
        self._met_zeros = False
        self.took_shortcuts = False  # for zeros or for repeats, which other data may not have

    def _indices(self) -> Iterator[Index]:
        return self._context.loop.indices()

    def _totals_for(self, op: int) -> list[Dense]:
        results, tile_op = self._context.access[op].results, self._context.ops[op]
        return [Dense(result.shape, *tile_op.sum_type(at)) for at, result in enumerate(results)]

    def run(self) -> None:
        upcoming = map(self._prefetch, map(self._compiled, self._indices()))
        try:
            self._inspector.prepare(map(self._compiled, self._indices()))
            current = next(upcoming, None)
            while current:
                tiles, following = self._arrived(current), next(upcoming, None)
                self._compute(current, tiles)
                current = following
            self._finish()
        except BaseException:
            # No transfer may go on into memory that has been freed.
            edges = self._context.edges.values()
            for wait in *self._waits.values(), *(edge.flush for edge in edges):
                with suppress(Exception):
                    wait()
            raise
        for notes in self._context.notes.values():
            if notes.misses:
                notes.misses.add_run(self._met_zeros)

    def run_tile(self, index: Index) -> None:
        """Runs one tile alone, to time it."""
        work = self._prefetch(self._compiled(index))
        self._compute(work, self._arrived(work))

    def _prefetch(self, program: TileProgram) -> _Prefetched:
        zero, reads = self._inspector.known_zeros(program), program.reads
        skipped = self._inspector.skipped(program, zero)
        busy = [it.call for at, it in enumerate(program.instructions) if at not in skipped]
        if zero:
            asked = {piece for call in busy for piece in pieces_of(call)} - zero
            reads = [piece for piece in reads if piece in asked]
        for piece in reads:
            self._waits[piece] = self._context.edges[piece.buffer].fetch(piece.box)
        for call in busy:
            if not call.inputs and (wait := self._context.ops[call.op].ahead(call.tile)):
                self._waits[id(call)] = wait
        return _Prefetched(program, reads, zero, skipped)

    def _arrived(self, work: _Prefetched) -> LiveTiles:
        return dict.fromkeys(work.zero) | {piece: self._waits.pop(piece)() for piece in work.reads}

    def _compute(self, work: _Prefetched, tiles: LiveTiles) -> None:
        (program, reads, zero, skipped), inspector = work, self._inspector
        inspector.begin_tile()
        if found := [p for p in reads if p in program.gates and inspector.is_zero(tiles[p])]:
            zero.update(found)
            skipped = inspector.skipped(program, zero)
        for number, instruction in enumerate(program.instructions):
            call = instruction.call
            if number in skipped:
                results: Tiles = [None] * len(call.outputs)
                self.took_shortcuts = True
                if not call.inputs:  # its read may have been started
                    self._waits.pop(id(call), tuple)()
            else:
                results = self._results(instruction, tiles)
                self.took_shortcuts |= isinstance(results[0], Repeating)
                if call.op in self._watched:
                    self._check(call, results)
                if inspector.seeks_zeros and (
                    found := self._zeros_among(instruction, results, zero)
                ):
                    zero.update(found)
                    skipped = inspector.skipped(program, zero)
            if instruction.stored:
                self._store(instruction, results)
            for at in instruction.kept:
                tiles[call.outputs[at]] = results[at]
            del results
            for piece in instruction.freed:
                tiles.pop(piece, None)
        self._met_zeros |= not zero.isdisjoint(program.gates)

    def _results(self, instruction: Instruction, tiles: LiveTiles) -> Tiles:
        context, call = self._context, instruction.call
        if not call.inputs and (wait := self._waits.pop(id(call), None)):
            device = context.ops[call.op].sum_type(0)[1]
            with context.around(call):
                return [self._inspector.arrived(tile, device) for tile in wait()]
        operands = self._inspector.folded(call, context.operands(instruction, tiles))
        if Repeating not in map(type, operands):
            return context.compute(call, call.tile, operands)  # type: ignore[arg-type]
        compute = partial(context.compute, call)
        return computed(compute, context.access[call.op], call.tile, operands)

    def _zeros_among(
        self, instruction: Instruction, results: Tiles, zero: set[Piece]
    ) -> list[Piece]:
        call, inspector = instruction.call, self._inspector
        # What a gated op makes from tiles that are not zero is hardly ever zero.
        is_gated = self._context.access[call.op].gates
        if not instruction.gates or (is_gated and not inspector.zero_gates(call, zero)):
            return []
        return [call.outputs[at] for at in instruction.gates if inspector.is_zero(results[at])]

    def _check(self, call: Call, results: Tiles) -> None:
        summaries = self._context.notes[call.op].results
        for summary, piece, tile in zip(summaries, call.outputs, results, strict=True):
            if summary.is_watched and tile is not None:
                summary.check(piece.box, tile.core if isinstance(tile, Repeating) else tile)

    def _store(self, instruction: Instruction, results: Tiles) -> None:
        context, call = self._context, instruction.call
        boxes = [box for box, _ in instruction.stored]
        parts = [
            None if tile is None else dense(crop(tile, owned))
            for tile, (_, owned) in zip(results, instruction.stored, strict=True)
        ]
        if call.op in self._totals:
            assert call.owned is not None
            return self._merge(call.op, boxes, parts, volume(call.owned))
        for at, piece in enumerate(call.outputs):
            if piece.buffer in context.sinks[call.op].buffers:
                context.edges[piece.buffer].write(boxes[at], parts[at])
                if not isinstance(results[at], Tensor):
                    summary = context.notes[call.op].results[at]
                    (summary.zeros if parts[at] is None else summary.repeats).add(boxes[at])
        return None

    def _merge(
        self, op: int, boxes: Sequence[Box], parts: Sequence[Tensor | None], work: int
    ) -> None:
        """Merges the partial results of so much `work`, in elements of the op's domain."""
        totals, later, before = [], [], 0
        for buffer, total, box, part in zip(
            self._context.flow.graph.ops[op].writes, self._totals[op], boxes, parts, strict=True
        ):
            before = self._merged.get((buffer, box), 0)
            self._merged[buffer, box] = before + work
            if not before:
                total.write(box, part)
            elif part is not None:
                totals.append(total.at(box))
                later.append(part)
        if totals:
            merge_into(self._context.ops[op], totals, later, work / (before + work))

    def _finish(self) -> None:
        context = self._context
        while self._totals:
            op, totals = self._totals.popitem()
            for buffer in context.flow.graph.ops[op].writes:
                total = totals.pop(0).tensor
                if buffer in context.sinks[op].buffers and total is not None:
                    context.edges[buffer].write(whole(total.shape), total)
        for edge in context.edges.values():
            edge.flush()
