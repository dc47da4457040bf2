"""Proves a routine by playing it on an arena of labels. Shares no logic with the scheduler.

Each byte of each tensor has a label of its own. A call has to find the right labels wherever its
access rule lets it read, and leaves those of its results.
"""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable
from itertools import accumulate, count, product
from typing import NamedTuple

import numpy as np

from snugfit.embedded.kernel import WHOLE
from snugfit.embedded.network import Tensor
from snugfit.embedded.schedule.routine import Call, Loop, Move, Port, Routine, View
from snugfit.graph.access import Access, Box, Shape, whole
from snugfit.planner import PlanError

_APART = 2**32  # the first labels of two tensors


class _LabelledBytes(NamedTuple):
    """A run of bytes whose labels count up from `label`."""

    start: int
    stop: int
    label: int


def prove(routine: Routine) -> None:
    """Raises `PlanError` unless every read finds its value, and every output ends up whole."""
    _check_regions(routine)
    streamed = [port for port in (*routine.inputs, *routine.outputs) if port.rows]
    machine = _Interpreter(routine.arena_bytes, [port.tensor for port in streamed])
    states = *routine.states, *filter(None, [routine.turn])
    for port in (*routine.inputs, *states):
        machine.arena.put(machine.whole(port))
    for step in routine.steps:
        if isinstance(step, Move):
            machine.arena.move(step)
        else:
            machine.run(step)
    for port in (*routine.outputs, *states):
        if not machine.arena.has(machine.whole(port)):
            raise PlanError(f"{port.tensor.name!r} is not whole at the end")
    for port in streamed:
        if machine.crossed[port.tensor] != [*range(port.rows)]:
            raise PlanError(f"the rows of {port.tensor.name!r} do not cross once each, in order")


def _check_regions(routine: Routine) -> None:
    """C reaches all of a buffer from the region that it starts in, so none may cross a border."""
    ports = *routine.inputs, *routine.outputs, *routine.states, *filter(None, [routine.turn])
    extents = [(port.offset, port.tensor.nbytes) for port in ports]
    for move in (step for step in routine.steps if isinstance(step, Move)):
        extents += (move.source, move.nbytes), (move.target, move.nbytes)
    for call in routine.calls:
        kernel = call.task.kernel
        extents += [(it.offset, it.held * it.row_bytes) for it in (*call.reads, *call.writes)]
        extents.append((call.scratch, kernel.scratch))
        extents.append((call.totals, kernel.totals.nbytes if kernel.totals else 0))
    for border, (start, nbytes) in product(accumulate(routine.regions), extents):
        if start is not None and start < border < start + nbytes:
            raise PlanError(f"the bytes from {start} to {start + nbytes} are not in one region")


class _Arena:
    """The label of each byte of the arena, as stretches in each of which a label is the address
    plus one number."""

    def __init__(self, nbytes: int) -> None:
        self.nbytes, self.starts, self.shifts = nbytes, [0], [-_APART]

    def put(self, runs: Iterable[_LabelledBytes]) -> None:
        for start, stop, label in runs:
            if not 0 <= start < stop <= self.nbytes:
                raise PlanError(f"the bytes from {start} to {stop} are not inside the arena")
            first, last = bisect_left(self.starts, start), bisect_right(self.starts, stop)
            self.shifts[first:last] = label - start, self.shifts[last - 1]
            self.starts[first:last] = start, stop

    def has(self, runs: Iterable[_LabelledBytes]) -> bool:
        return all(
            start >= 0 and self._shifts(start, stop) == {label - start}
            for start, stop, label in runs
        )

    def move(self, move: Move) -> None:
        shift, *others = self._shifts(move.source, move.source + move.nbytes)
        if others:
            raise PlanError(f"{move} does not move one whole tensor")
        self.put([_LabelledBytes(move.target, move.target + move.nbytes, move.source + shift)])

    def _shifts(self, start: int, stop: int) -> set[int]:
        return set(
            self.shifts[bisect_right(self.starts, start) - 1 : bisect_left(self.starts, stop)]
        )


class _Interpreter:
    def __init__(self, nbytes: int, streamed: Iterable[Tensor]) -> None:
        self.arena = _Arena(nbytes)
        # The rows that have come from the caller, or gone there.
        self.crossed: dict[Tensor, list[int]] = {tensor: [] for tensor in streamed}
        # For tensors, for the totals of a task by its number, and for scratch.
        self.labels: dict[Tensor | int | None, int] = defaultdict(count(_APART, _APART).__next__)

    def whole(self, port: Port) -> list[_LabelledBytes]:
        nbytes = port.tensor.nbytes
        return self._runs(View(port.tensor, port.offset, 1, nbytes, nbytes), WHOLE, whole(WHOLE), 0)

    def run(self, loop: Loop) -> None:
        gathering = [call for call in loop.calls if call.task.gathers]
        added = {call.number: np.zeros(call.task.kernel.domain, np.int8) for call in gathering}
        self.arena.put(map(self._totals, gathering))
        turns = [(call, call.task.kernel.access) for call in loop.calls]
        for strip, now, (call, access) in product(range(loop.strips), range(loop.rounds), turns):
            rows, columns = (0, access.domain[0]), call.columns[strip]
            if call.beat:
                y, rest = divmod(now - call.beat.delay, call.beat.period)
                if rest or not 0 <= y < call.beat.rows:
                    continue
                rows = y, y + 1
            if columns[0] < columns[1] and (
                fault := self._call(call, access, (rows, columns), strip)
            ):
                raise PlanError(f"task {call.number}, at {rows, columns}, {fault}")
            if call.task.gathers:
                added[call.number][slice(*rows), slice(*columns)] += 1
        for call in gathering:
            if (added[call.number] != 1).any():
                raise PlanError(f"task {call.number} does not add up each pixel just once")
            for view in call.writes:
                self.arena.put(self._runs(view, WHOLE, whole(WHOLE), 0))
            if not self.arena.has([self._totals(call)]):
                raise PlanError(f"task {call.number} has lost its totals")

    def _call(self, call: Call, access: Access, part: Box, strip: int) -> str | None:
        """Runs a call on one part, and returns what goes wrong, if anything."""
        arena, kernel = self.arena, call.task.kernel
        pairs = zip(call.reads, access.operands, strict=True)
        reads = [self._runs(view, it.shape, it.needed(part), strip) for view, it in pairs]
        results = () if call.task.gathers else call.writes
        writes = [self._runs(view, access.domain, part, strip) for view in results]
        if not all(map(arena.has, reads)):
            return "does not find what it reads"
        (top, bottom), _ = part
        if bottom - top > 1 and any(view.tensor in self.crossed for view in call.reads):
            return "reads more than the row that was pushed"
        for view in (*call.reads, *results):
            if view.tensor in self.crossed:
                self.crossed[view.tensor] += range(top, bottom)
        if call.scratch is not None:
            scratch = [
                _LabelledBytes(call.scratch, call.scratch + kernel.scratch, self.labels[None])
            ]
            arena.put(scratch)
        else:
            scratch = []
        for runs in writes[1:]:
            arena.put(runs)
        # An operand that is read item by item has to last only until the first result is written.
        lasting = [
            runs
            for read, runs in zip(kernel.reads, reads, strict=True)
            if not (read.itemwise and writes and arena.has(runs) and _trails(writes[0], runs))
        ]
        arena.put(writes[0] if writes else ())
        if not all(map(arena.has, lasting)):
            return "overwrites what it reads"
        return None if all(map(arena.has, [scratch, *writes])) else "overwrites what it writes"

    def _runs(self, view: View, grid: Shape, box: Box, strip: int) -> list[_LabelledBytes]:
        """Returns the bytes of a box, at the addresses that C works out."""
        (top, bottom), (left, right) = box
        if view.offset is None or left == right:
            return []
        first = view.columns[strip][0] if view.columns else 0
        origin = view.offset + (left - first) * view.pixel_bytes
        label = self.labels[view.tensor] + left * view.pixel_bytes
        nbytes, full_row = (right - left) * view.pixel_bytes, view.tensor.nbytes // grid[0]
        is_gapless, runs, y = nbytes == full_row == view.row_bytes, [], top
        while y < bottom:
            rows = min(bottom - y, view.held - y % view.held) if is_gapless else 1
            start = origin + y % view.held * view.row_bytes
            runs.append(_LabelledBytes(start, start + rows * nbytes, label + y * full_row))
            y += rows
        return runs

    def _totals(self, call: Call) -> _LabelledBytes:
        assert call.totals is not None
        assert call.task.kernel.totals
        stop = call.totals + call.task.kernel.totals.nbytes
        return _LabelledBytes(call.totals, stop, self.labels[call.number])


def _trails(written: list[_LabelledBytes], read: list[_LabelledBytes]) -> bool:
    """Returns whether no item that is written ends after the one that it is made from."""
    if not len(written) == len(read) == 1:
        return False
    return written[0].start <= read[0].start and written[0].stop <= read[0].stop
