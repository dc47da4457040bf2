"""Makes single calls of a loop: finds the tiles of their operands, and runs their code."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Protocol

import torch
from torch import Tensor

from snugfit.graph.access import Access, Dataflow, Tile, extents
from snugfit.graph.loops import Call, Loop, Piece
from snugfit.runtime.compiled import Instruction
from snugfit.runtime.edges import Edge, viewed
from snugfit.runtime.repeats import Part, crop, dense
from snugfit.runtime.summaries import HasNotes, Notes, Summary

Tiles = Sequence[Part | None]
LiveTiles = dict[Piece, Part | None]
Around = Callable[[Call], AbstractContextManager[None]]


class TileOp(HasNotes, Protocol):
    """The code of an op with an access rule."""

    def compute(self, tile: Tile, operands: list[Tensor]) -> Sequence[Tensor]: ...

    def ahead(self, tile: Tile) -> Callable[[], Sequence[Tensor]] | None:
        """Starts to read the tile in the background, into the host's memory, if it is an input."""

    @property
    def is_input(self) -> bool:
        """Whether the op reads its tiles from outside, and computes nothing."""

    def merge(self, totals: list[Tensor], parts: list[Tensor], share: float) -> None:
        """Merges partial results into totals, of whose work they are then this `share`."""

    def operand(self, position: int) -> Tensor:
        """Returns all of an operand that is in memory in one piece."""

    def zeros(self, position: int, shape: tuple[int, ...]) -> Tensor: ...

    def sum_type(self, position: int) -> tuple[torch.dtype, torch.device]:
        """Returns the type and the device in which the parts of a result are merged."""

    def result_order(self, position: int) -> list[int]:
        """Returns the axes of a result, from the outermost in memory."""

    @property
    def adds_up(self) -> bool:
        """Whether the op's partial results are merged by addition."""


class LoopContext:
    """The ops, tensors and summaries of one run of a loop."""

    def __init__(
        self,
        flow: Dataflow,
        loop: Loop,
        ops: Mapping[int, TileOp],
        edges: Mapping[int, Edge],
        around: Around,
    ) -> None:
        self.flow, self.loop, self.ops, self.edges = flow, loop, ops, edges
        self.around, self.sinks = around, {sink.op: sink for sink in loop.sinks}
        self.access: dict[int, Access] = {op: flow.access[op] for op in loop.ops}  # type: ignore[misc]
        self.notes = {op: ops[op].notes or _blank(self.access[op]) for op in loop.ops}
        self.made = {buffer for op in loop.ops for buffer in flow.graph.ops[op].writes}
        # Of the buffers that it reads, if loops have made them.
        self.summaries = {
            buffer: summary
            for op, notes in self.notes.items()
            for buffer, summary in zip(flow.operands[op], notes.operands, strict=True)
            if summary
        }
        self._wholes: dict[tuple[int, int], Tensor] = {}

    def whole(self, op: int, position: int) -> Tensor:
        """Returns all of an operand that is in memory in one piece."""
        if (key := (op, position)) not in self._wholes:
            self._wholes[key] = self.ops[op].operand(position)
        return self._wholes[key]

    def operands(self, instruction: Instruction, tiles: LiveTiles) -> list[Part]:
        return [self.operand(instruction, at, tiles) for at in range(len(instruction.crops))]

    def operand(self, instruction: Instruction, position: int, tiles: LiveTiles) -> Part:
        call, where = instruction.call, instruction.crops[position]
        operand, used = self.access[call.op].operands[position], call.inputs[position]
        if operand.base is None:
            return crop(self.whole(call.op, position), where)
        if used is None or (tile := tiles[used[0]]) is None:
            return self.ops[call.op].zeros(position, extents(call.tile.boxes[position]))
        if operand.view is None:
            return tile if where is None else crop(tile, where)
        return viewed(dense(crop(tile, where)), used[1], operand, call.tile.boxes[position])

    def compute(self, call: Call, tile: Tile, operands: list[Tensor]) -> Sequence[Tensor]:
        with self.around(call if tile is call.tile else call._replace(tile=tile)):
            return self.ops[call.op].compute(tile, operands)


def _blank(access: Access) -> Notes:
    return Notes([Summary() for _ in access.results], [None] * len(access.operands))
