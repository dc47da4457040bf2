"""Compiles each tile of a loop into a flat list of instructions, and caches those between steps."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from snugfit.graph.access import Box, Dataflow, whole
from snugfit.graph.loops import Call, Loop, Piece, round_of
from snugfit.runtime.edges import Crop, crop_of

Index = tuple[int, ...]  # of a tile in its loop's grid
# Generous sizes for the Python objects of an instruction: its own, and those for one axis of a box.
_INSTRUCTION_BYTES, _AXIS_BYTES = 1024, 160


class Instruction(NamedTuple):
    """A call of an op on a tile, with all that can be worked out before there is data."""

    call: Call
    crops: tuple[Crop | None, ...]  # of each operand, from its piece or from the whole tensor
    kept: tuple[int, ...]  # the results that later calls read
    gates: tuple[int, ...]  # the results whose zeros could let a later call be skipped
    freed: tuple[Piece, ...]  # the pieces that no later call reads
    stored: tuple[tuple[Box, Crop | None], ...]  # for a sink, the box that it owns of each result


class TileProgram(NamedTuple):
    """The work of one tile: the pieces to read from the loop's inputs, and the calls on them."""

    reads: list[Piece]
    instructions: list[Instruction]
    gates: frozenset[Piece]  # the pieces whose zeros could make the result of a call zero

    @property
    def nbytes(self) -> int:
        """A high estimate of the host memory that this program takes."""
        calls = [instruction.call for instruction in self.instructions]
        boxes = [box for call in calls for box in (call.tile.box, *call.tile.boxes)]
        boxes += [piece.box for call in calls for piece in call.outputs]
        return _INSTRUCTION_BYTES * (len(calls) + 1) + _AXIS_BYTES * sum(map(len, boxes))


Compiler = Callable[[Index], TileProgram]


def compile_tile(flow: Dataflow, loop: Loop, index: Index) -> TileProgram:
    reads, calls = round_of(flow, loop, index)
    instructions, read_later, gates = [], set[Piece](), set[Piece]()
    for call in reversed(calls):
        access = flow.access[call.op]
        assert access
        crops = [
            crop_of(used[1], used[0].box) if used else crop_of(box, whole(operand.shape))
            for operand, box, used in zip(
                access.operands, call.tile.boxes, call.inputs, strict=True
            )
        ]
        kept = [at for at, piece in enumerate(call.outputs) if piece in read_later]
        tested = [at for at in kept if call.outputs[at] in gates]
        freed = [piece for piece in pieces_of(call) if piece not in read_later]
        stored = []
        if call.owned is not None:
            for result, piece in zip(access.results, call.outputs, strict=True):
                box = result.made(call.owned)
                stored.append(
                    (piece.box, None) if box == piece.box else (box, crop_of(box, piece.box))
                )
        read_later.update(freed)
        gates.update(used[0] for gate in access.gates for at in gate if (used := call.inputs[at]))
        instructions.append(
            Instruction(call, (*crops,), (*kept,), (*tested,), (*freed,), (*stored,))
        )
    return TileProgram(reads, instructions[::-1], frozenset(gates))


def pieces_of(call: Call) -> list[Piece]:
    """Returns the pieces that a call reads."""
    return [used[0] for used in call.inputs if used]


@dataclass(frozen=True, slots=True)
class _LoopKey:
    loop: Loop
    # Of each op: its rule and its buffers. They are slow to hash, and quick to compare.
    ops: tuple[Hashable, ...] = field(hash=False)


@dataclass(slots=True)
class _CachedLoop:
    step: int  # the last one that ran it
    nbytes: int = 0
    tiles: dict[Index, TileProgram] = field(default_factory=dict)


class LoopCache:
    """Keeps compiled tiles in bounded memory. A tile that finds no room is compiled at each use.

    Every step runs its loops in the same order, so evicting the least recently used would drop each
    loop just before it is needed. A loop stays if this step or the last one has run it.
    """

    def __init__(self) -> None:
        self._loops: OrderedDict[_LoopKey, _CachedLoop] = OrderedDict()
        self.nbytes = 0

    def compiler(self, flow: Dataflow, loop: Loop, step: int, limit: int) -> Compiler:
        """Returns a function that compiles a tile, and caches it if that stays within `limit`."""
        ops = flow.graph.ops
        rules = [(flow.access[op], flow.operands[op], ops[op].writes) for op in loop.ops]
        key = _LoopKey(loop, tuple(rules))
        if cached := self._loops.pop(key, None):
            self._loops[key] = cached
        entry = cached or _CachedLoop(step)
        entry.step, has_room = step, True

        def compiled(index: Index) -> TileProgram:
            nonlocal has_room
            if program := entry.tiles.get(index):
                return program
            program = compile_tile(flow, loop, index)
            if not has_room:
                return program
            nbytes = program.nbytes + (0 if entry.tiles else _INSTRUCTION_BYTES * len(loop.ops))
            if has_room := self._make_room(limit - nbytes, step):
                if not entry.tiles:
                    self._loops[key] = entry
                entry.tiles[index] = program
                entry.nbytes += nbytes
                self.nbytes += nbytes
            return program

        return compiled

    def _make_room(self, limit: int, step: int) -> bool:
        while self.nbytes > limit and self._loops:
            if next(iter(self._loops.values())).step >= step - 1:
                break
            self.nbytes -= self._loops.popitem(last=False)[1].nbytes
        return self.nbytes <= limit
