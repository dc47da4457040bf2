"""A stage is a run of tasks that go through their rows together. What only they need is never
whole: a few of its rows are held in a ring."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from math import gcd
from typing import NamedTuple

from snugfit.embedded.kernel import Read
from snugfit.embedded.lowering import Task, Work, aligned
from snugfit.embedded.network import Tensor
from snugfit.embedded.schedule.rhythm import Beat, Pace, least_lead, least_wait, rows_held
from snugfit.graph.access import Range
from snugfit.planner.placement import Block

MOST_ROWS = 2**16  # of a tensor that streams
MOST_TASKS = 48  # of a stage
_MOST_ROUNDS = 2**18


class Edge(NamedTuple):
    """The rows that go from one task of a stage to a later one. Tasks are named by their
    position."""

    tensor: Tensor
    maker: int
    reader: int
    read: Read


class Ring(NamedTuple):
    maker: int
    rows: int
    last_reader: int | None  # None if its rows outlive the round that made them


class Overlay(NamedTuple):
    """A result that starts `lead` bytes before an operand, and overwrites it as that is used up."""

    old: Tensor
    new: Tensor
    lead: int

    @property
    def nbytes(self) -> int:
        return aligned(max(self.lead + self.old.nbytes, self.new.nbytes))

    @property
    def saving(self) -> int:
        return aligned(self.old.nbytes) + aligned(self.new.nbytes) - self.nbytes


@dataclass(frozen=True, eq=False)
class Stage:
    start: int  # its first task, among all
    tasks: tuple[Task, ...]
    beats: tuple[Beat, ...] = ()  # none if its one task is called once, for all rows
    rings: Mapping[Tensor, Ring] = field(default_factory=dict)
    # With strips, its loop runs once for each. These are each task's columns in each strip.
    strips: tuple[tuple[Range, ...], ...] = ()
    overlay: Overlay | None = None

    @property
    def stop(self) -> int:
        return self.start + len(self.tasks)

    def columns(self, at: int) -> tuple[Range, ...]:
        return self.strips[at] if self.strips else ((0, self.tasks[at].kernel.domain[1]),)

    def repeats(self, at: int) -> float:
        """Returns how often a task computes each pixel, on average: the halos of strips overlap."""
        widths = sum(right - left for left, right in self.columns(at))
        return widths / self.tasks[at].kernel.domain[1]

    def recomputes(self, at: int) -> bool:
        strips = sorted((left, right) for left, right in self.columns(at) if left < right)
        return any(later[0] < earlier[1] for earlier, later in pairwise(strips))

    def row_bytes(self, tensor: Tensor) -> int:
        """Returns the bytes of one row of a ring buffer."""
        maker = self.rings[tensor].maker
        rows, columns = self.tasks[maker].kernel.domain
        width = max(right - left for left, right in self.columns(maker))
        return tensor.nbytes // (rows * columns) * width

    @cached_property
    def lasting(self) -> dict[Tensor | int, int]:
        """The bytes that it holds throughout: rings by their tensor, and totals by their task."""
        rings = ((t, ring) for t, ring in self.rings.items() if ring.last_reader is None)
        found: dict[Tensor | int, int] = {t: ring.rows * self.row_bytes(t) for t, ring in rings}
        for at, task in enumerate(self.tasks):
            if task.gathers and task.kernel.totals:
                found[at] = task.kernel.totals.nbytes
        return {key: aligned(nbytes) for key, nbytes in found.items()}

    @cached_property
    def fleeting(self) -> dict[Tensor | int, Block]:
        """What lives for a part of a round: rows by their tensor, and scratch by its task."""
        found: dict[Tensor | int, Block] = {
            tensor: Block(ring.maker, ring.last_reader + 1, aligned(self.row_bytes(tensor)))
            for tensor, ring in self.rings.items()
            if ring.last_reader is not None
        }
        for at, task in enumerate(self.tasks):
            if task.kernel.scratch:
                found[at] = Block(at, at + 1, aligned(task.kernel.scratch))
        return found


def connect(tasks: Sequence[Task]) -> Iterator[tuple[tuple[Task, ...], tuple[Edge, ...]]]:
    """Yields ever longer runs from the first task, for as long as rows can stream among them."""
    joined: tuple[Task, ...] = ()
    edges: tuple[Edge, ...] = ()
    makers: dict[Tensor, int] = {}
    for at, task in enumerate(tasks):
        if task.kernel.totals and task.reads[0] in makers:
            task = task.gathering()
        pairs = zip(task.reads, task.kernel.reads, strict=True)
        new = [Edge(t, makers[t], at, read) for t, read in pairs if t in makers]
        changes_state = any(tensor.is_state for tensor in task.writes)
        is_too_long = task.kernel.domain[0] > MOST_ROWS
        if changes_state or is_too_long or not all(_streams(e, joined[e.maker]) for e in new):
            return
        joined, edges = (*joined, task), (*edges, *new)
        makers.update(dict.fromkeys(task.writes, at))
        yield joined, edges


def _streams(edge: Edge, maker: Task) -> bool:
    is_alike = edge.read.grid[0] == maker.kernel.domain[0] > 1
    return is_alike and edge.read.rows is not None and not maker.gathers


def timings(
    tasks: Sequence[Task], edges: Sequence[Edge], periods: Sequence[int]
) -> Iterator[tuple[Beat, ...]]:
    """Yields the beats with each task as early as it can be, and as late. Where two branches meet,
    the first has the shorter one hold its results, and the second its operands."""
    unit = gcd(*periods)
    beats = [Beat(t.kernel.domain[0], p // unit) for t, p in zip(tasks, periods, strict=True)]
    if max(beat.end for beat in beats) > _MOST_ROUNDS:
        return
    waits = [least_wait(e.read.rows, beats[e.maker], beats[e.reader]) for e in edges]
    early: dict[int, int] = {}
    for edge, wait in zip(edges, waits, strict=True):
        ready = early.get(edge.maker, 0) + wait
        early[edge.reader] = max(ready, early.get(edge.reader, ready))
    late: dict[int, int] = {}
    for edge, wait in zip(edges[::-1], waits[::-1], strict=True):
        due = late.get(edge.reader, early[edge.reader]) - wait
        late[edge.maker] = min(due, late.get(edge.maker, due))
    both = (tuple(it.get(at, 0) for at in range(len(tasks))) for it in (early, early | late))
    for delays in dict.fromkeys(both):
        first = min(delays)
        yield tuple(Beat(b.rows, b.period, d - first) for b, d in zip(beats, delays, strict=True))


def streamed(
    work: Work, start: int, tasks: tuple[Task, ...], edges: Sequence[Edge], beats: tuple[Beat, ...]
) -> Stage:
    rings = {
        tensor: Ring(at, 1, at)
        for at, task in enumerate(tasks)
        for tensor in task.writes
        if work.lives[tensor][1] < start + len(tasks) and not task.gathers
    }
    for tensor, maker, reader, read in edges:
        if ring := rings.get(tensor):
            clock = beats[maker]
            rows, lasts_on = rows_held(read.rows, clock.after(clock), beats[reader].after(clock))
            is_lasting = lasts_on or ring.last_reader is None
            rings[tensor] = Ring(maker, max(rows, ring.rows), None if is_lasting else reader)
    return Stage(start, tasks, beats, rings)


def strips_of(stage: Stage, edges: Sequence[Edge], count: int) -> tuple[tuple[Range, ...], ...]:
    """Tasks that have whole results share their columns out, and the others make what is asked."""
    asked: list[list[Range]] = []
    for task in stage.tasks:
        is_sink = any(tensor not in stage.rings for tensor in task.writes)
        width = task.kernel.domain[1] * is_sink
        asked.append([(width * k // count, width * (k + 1) // count) for k in range(count)])
    for _, maker, reader, read in reversed(edges):
        width = stage.tasks[maker].kernel.domain[1]
        span = read.columns if read.grid[1] == width else None
        for k, part in enumerate(asked[reader]):
            if part[0] < part[1]:
                needed = span.of(part, width) if span else (0, width)
                asked[maker][k] = _hull(asked[maker][k], needed)
    return tuple(map(tuple, asked))


def _hull(*ranges: Range) -> Range:
    starts, stops = zip(*([it for it in ranges if it[0] < it[1]] or [(0, 0)]), strict=True)
    return min(starts), max(stops)


def best_overlay(work: Work, stage: Stage) -> Overlay | None:
    """Returns the pair that saves most, of an operand that the stage uses up and a result that is
    whole."""
    used_up = (
        tensor
        for tensor in dict.fromkeys(t for task in stage.tasks for t in task.reads)
        if work.room_for(tensor)
        and work.lives[tensor][0] < stage.start
        and work.lives[tensor][1] < stage.stop
    )
    results = [
        (at, tensor)
        for at, task in enumerate(stage.tasks)
        for tensor in task.writes
        if tensor not in stage.rings and work.room_for(tensor) and not tensor.is_state
    ]
    overlays = (
        Overlay(old, new, aligned(max(_leads(stage, old, new, writer))))
        for old in used_up
        for writer, new in results
    )
    return max((it for it in overlays if it.saving > 0), key=lambda it: it.saving, default=None)


def _leads(stage: Stage, old: Tensor, new: Tensor, writer: int) -> Iterator[int]:
    """Yields the lead that each read of `old` asks for."""
    yield 0
    if stage.tasks[writer].gathers:
        return
    beats = stage.beats or (Beat(1),)
    writing = Pace(beats[writer], new.nbytes // beats[writer].rows)
    for at, task in enumerate(stage.tasks):
        for tensor, read in zip(task.reads, task.kernel.reads, strict=True):
            if tensor is not old:
                continue
            if at == writer and read.itemwise and new is task.writes[0]:
                yield new.nbytes - old.nbytes
            else:
                span, size = (read.rows, read.grid[0]) if stage.beats else (None, 1)
                reading = Pace(beats[at], old.nbytes // size)
                yield least_lead(span, size, reading, writing, at < writer)
