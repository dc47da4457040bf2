"""Finds the zero and the repeating tiles of a loop on an accelerator, with one wait for it.

A first pass over the tiles runs only cheap ops, and leaves flags on the device. Those are read all
at once, and the loop then runs with no further look at its tiles.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator

import torch
from torch import Tensor

from snugfit.graph import Kind
from snugfit.graph.access import Box, volume, whole
from snugfit.graph.loops import Call, Piece
from snugfit.runtime.compiled import Instruction, TileProgram, pieces_of
from snugfit.runtime.edges import Dense
from snugfit.runtime.inspector import FiniteCheck, Inspector
from snugfit.runtime.loop_context import LiveTiles, LoopContext
from snugfit.runtime.repeats import (
    Part,
    Repeating,
    dense,
    differs,
    folded_by,
    probed_periods,
    uniform_axes,
    uploaded,
)

_LOOSE = 64  # flags, each of which takes a block of the allocator until they are stacked
_Comparison = tuple[int, int, Box, int, int]  # an op, its operand, the box, an axis and a period


class Flags:
    """Booleans on a device, by key."""

    def __init__(self) -> None:
        self._keys: list[Hashable] = []
        self._loose: list[Tensor] = []
        self._stacked: list[Tensor] = []

    def add(self, key: Hashable, flag: Tensor) -> None:
        self._keys.append(key)
        self._loose.append(flag)
        if len(self._loose) == _LOOSE:
            self._stack()

    def read(self) -> dict[Hashable, bool]:
        """Waits for the device, if there are any."""
        if not self._keys:
            return {}
        self._stack()
        return dict(zip(self._keys, self._stacked[0].tolist(), strict=True))

    def _stack(self) -> None:
        if self._loose:
            self._stacked, self._loose = [torch.cat([*self._stacked, torch.stack(self._loose)])], []


class DeviceInspector(Inspector):
    def __init__(self, context: LoopContext, device: torch.device) -> None:
        super().__init__(context)
        self._device, self._flags = device, Flags()
        self.seeks_zeros = False  # `prepare` has found them all
        self._varies: dict[Hashable, bool] = {}  # for a piece: whether it is anything but zero
        self._sources: set[int] = set()  # buffers whose pieces are tested for zeros
        self._periodic: dict[int, list[int]] = {}  # by op, the operands that are tested for repeats
        self._comparisons: list[_Comparison] = []

    def prepare(self, programs: Iterable[TileProgram]) -> None:
        context = self._context
        gated = [op for op, notes in context.notes.items() if notes.misses]
        misses = (context.notes[op].misses for op in gated)
        if self._zeros or any(it and it.expects_hits for it in misses):
            self._sources = self._sources_of_zeros(gated)
        self._periodic = self._operands_that_may_repeat()
        for program in programs if self._sources or self._periodic else ():
            self._probe(program)
        checks = dict.fromkeys(self._checks(gated) if self._sources else ())
        for check in checks:
            if (flag := self._flag(check)) is not None:
                self._add(check, flag)
        self._varies = self._flags.read()
        self._finite = {check: self._varies.pop(check, False) for check in checks}
        hits = {key[0] for key in self._comparisons if not self._varies[key]}
        for op in self._periodic:
            if counter := context.notes[op].repeat_misses:
                counter.add_run(op in hits)

    def known_zeros(self, program: TileProgram) -> set[Piece]:
        zero = super().known_zeros(program)
        if self._sources:
            zero.update([piece for piece in program.gates if not self._varies.get(piece, True)])
        return zero

    def folded(self, call: Call, operands: list[Part]) -> list[Part]:
        if not self._context.access[call.op].uniform or (
            call.op not in self._periodic and not any(map(_is_expanded, operands))
        ):
            return operands
        return [self._folded(call, at, operand) for at, operand in enumerate(operands)]

    def arrived(self, tile: Tensor, device: torch.device) -> Part:
        return uploaded(tile, device)

    def _answer(self, check: FiniteCheck) -> bool:
        return self._finite.get(check, False)

    def _folded(self, call: Call, position: int, part: Part) -> Part:
        is_probed = position in self._periodic.get(call.op, ())
        if isinstance(part, Repeating) or not (is_probed or _is_expanded(part)):
            return part
        periods, where = dict[int, int](), (call.op, position, call.tile.boxes[position])
        for axis in uniform_axes(self._context.access[call.op], position):
            for period in probed_periods(part.shape[axis]):
                if not (part.stride(axis) and self._varies.get((*where, axis, period), True)):
                    periods.setdefault(axis, period)
        return folded_by(part, periods)

    def _sources_of_zeros(self, gated: list[int]) -> set[int]:
        """Returns the gates of the backward pass that are read, or that cheap ops make."""
        context, flow = self._context, self._context.flow
        activations = {b for op in flow.graph.ops[: flow.graph.done] for b in op.writes}
        # A streamed gradient is read twice only if some of its tiles were skipped.
        unskipped = (b for b, summary in context.summaries.items() if not summary.zeros)
        streamed = {b for b in unskipped if not isinstance(context.edges.get(b), Dense)}
        costly, passing = streamed - activations - context.made, set[int]()
        for op, access in context.access.items():
            described = flow.graph.ops[op]
            if described.flops or context.ops[op].is_input or costly & {*described.reads}:
                costly.update(described.writes)
            if len(access.gates) == 1:  # it is zero where its gate is, and hardly ever elsewhere
                passing.update(described.writes)
        gates = {
            flow.operands[op][at]
            for op in gated
            for gate in context.access[op].gates
            for at in gate
            if context.access[op].operands[at].base is not None
        }
        pages = (b for b in gates if flow.graph.buffers[b].kind is Kind.PAGED)
        return gates.difference(costly, passing, activations, pages)

    def _operands_that_may_repeat(self) -> dict[int, list[int]]:
        """Returns, by op, the operands that are inputs or have repeated in an earlier loop."""
        context, flow = self._context, self._context.flow
        found: dict[int, list[int]] = defaultdict(list)
        for op, access in context.access.items():
            for at, buffer in enumerate(flow.operands[op]):
                summary = context.summaries.get(buffer)
                may = summary.repeats if summary else flow.graph.buffers[buffer].kind is Kind.INPUT
                if may and buffer not in context.made and uniform_axes(access, at):
                    found[op].append(at)
        return found if found and any(op.flops for op in flow.graph.ops) else {}

    def _checks(self, gated: list[int]) -> Iterator[FiniteCheck]:
        context = self._context
        for op in gated:
            access = context.access[op]
            for at in (at for gate in access.gates for at in context.ops[op].must_be_finite(gate)):
                base, summary = access.operands[at].base, context.notes[op].operands[at]
                yield FiniteCheck(op, at, by_summary=True)
                if not (base and summary and summary.checked.covers(whole(base))):
                    yield FiniteCheck(op, at, by_summary=False)

    def _probe(self, program: TileProgram) -> None:
        context, zero = self._context, Inspector.known_zeros(self, program)
        tested = {piece for piece in program.gates - zero if piece.buffer in self._sources}
        needed, asked = list[Instruction](), set(tested)
        for instruction in reversed(program.instructions):
            if not asked.isdisjoint(instruction.call.outputs):
                needed.append(instruction)
                asked.update(pieces_of(instruction.call))
        compared = list(self._compared(program))
        asked.update(used[0] for it, at in compared if (used := it.call.inputs[at]))
        tiles: LiveTiles = dict.fromkeys(zero)
        for piece in asked.intersection(program.reads) - zero:
            # One at a time, so that no error leaves a transfer under way.
            tiles[piece] = context.edges[piece.buffer].fetch(piece.box)()
        for instruction, at in compared:
            self._compare(instruction, at, tiles)
        users = Counter(piece for instruction in needed for piece in pieces_of(instruction.call))
        tiles = self._tested(tiles, tested, users)
        for instruction in reversed(needed):
            call = instruction.call
            results = context.compute(
                call, call.tile, [*map(dense, context.operands(instruction, tiles))]
            )
            tiles |= self._tested(dict(zip(call.outputs, results, strict=True)), tested, users)
            del results
            users.subtract(pieces_of(call))
            for piece in (piece for piece in pieces_of(call) if not users[piece]):
                tiles.pop(piece, None)

    def _tested(self, tiles: LiveTiles, tested: set[Piece], users: dict[Piece, int]) -> LiveTiles:
        """Tests tiles for zeros, and returns those that are still needed."""
        for piece, tile in tiles.items():
            if piece in tested and tile is not None:
                self._add(piece, dense(tile).any())
        return {piece: tile for piece, tile in tiles.items() if piece in users}

    def _compared(self, program: TileProgram) -> Iterator[tuple[Instruction, int]]:
        for instruction in program.instructions:
            call = instruction.call
            for at in self._periodic.get(call.op, ()):
                summary, used = self._context.notes[call.op].operands[at], call.inputs[at]
                may_repeat = not (summary and used) or summary.repeats.overlaps(used[1])
                # A comparison takes a byte an element, for which the call must have room.
                access = self._context.access[call.op]
                room = access.made(call.tile) + access.scratch(call.tile, 0)
                if may_repeat and volume(call.tile.boxes[at]) <= room:
                    yield instruction, at

    def _compare(self, instruction: Instruction, position: int, tiles: LiveTiles) -> None:
        call, tile = instruction.call, dense(self._context.operand(instruction, position, tiles))
        axes = [a for a in uniform_axes(self._context.access[call.op], position) if tile.stride(a)]
        tests = [(axis, period) for axis in axes for period in probed_periods(tile.shape[axis])]
        misses = self._context.notes[call.op].repeat_misses
        if misses and not misses.expects_hits:  # one test is enough to see that background is back
            tests = sorted(tests, key=lambda test: -tile.shape[test[0]])[:1]
        for axis, period in tests:
            key = call.op, position, call.tile.boxes[position], axis, period
            self._comparisons.append(key)
            self._add(key, differs(tile, axis, period))

    def _add(self, key: Hashable, flag: Tensor) -> None:
        self._flags.add(key, flag.to(self._device))  # an operand may be a scalar on the host


def _is_expanded(part: Part) -> bool:
    return type(part) is not Repeating and 0 in part.stride()  # type: ignore[union-attr]
