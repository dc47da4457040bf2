"""A run of the model with every address known. The C is written from this, and it is proved."""

from collections.abc import Iterator
from typing import NamedTuple

from snugfit.embedded.kernel import WHOLE, Grid
from snugfit.embedded.lowering import Task, Work
from snugfit.embedded.network import Tensor
from snugfit.embedded.schedule.arena import Arena
from snugfit.embedded.schedule.outline import Outline, Scene, Spot
from snugfit.embedded.schedule.rhythm import Beat
from snugfit.embedded.schedule.stage import Stage
from snugfit.embedded.schedule.streams import TURN
from snugfit.graph.access import Range


class View(NamedTuple):
    """A tensor as one kernel sees it: `sf_in` and `sf_out` in C."""

    tensor: Tensor
    offset: int | None  # in the arena; None in flash, and in the caller's buffers
    held: int  # rows
    row_bytes: int
    pixel_bytes: int
    columns: tuple[Range, ...] = ()  # of a ring in strips, those that it holds in each


class Call(NamedTuple):
    number: int  # of its task
    task: Task
    beat: Beat | None  # None if it is made once, for all rows
    columns: tuple[Range, ...]  # in each strip
    reads: tuple[View, ...]
    writes: tuple[View, ...]
    scratch: int | None  # offsets
    totals: int | None


class Loop(NamedTuple):
    calls: tuple[Call, ...]

    @property
    def strips(self) -> int:
        return len(self.calls[0].columns)

    @property
    def rounds(self) -> int:
        return max(call.beat.end if call.beat else 1 for call in self.calls)


class Move(NamedTuple):
    source: int
    target: int
    nbytes: int


class Port(NamedTuple):
    """An input, an output or state."""

    tensor: Tensor
    offset: int | None  # None in the caller's buffer
    rows: int = 0  # if it crosses to the caller row by row

    @property
    def row_bytes(self) -> int:
        return self.tensor.nbytes // self.rows


class Routine(NamedTuple):
    arena_bytes: int
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    states: tuple[Port, ...]
    steps: tuple[Move | Loop, ...]
    turn: Port | None = None  # with a streamed input, the word that tells which row is next
    regions: tuple[int, ...] = ()  # if the arena is split, the bytes of each; offsets run through

    @property
    def calls(self) -> list[Call]:
        return [call for step in self.steps if isinstance(step, Loop) for call in step.calls]


def routine_of(work: Work, outline: Outline, arena: Arena) -> Routine:
    def address(spot: Spot) -> int:
        return arena.offsets[spot.buffer] + spot.offset

    def port(tensor: Tensor, spot: Spot) -> Port:
        offset = address(spot) if work.room_for(tensor) else None
        return Port(tensor, offset, work.streamed.get(tensor, 0))

    def view(scene: Scene, stage: Stage, tensor: Tensor, grid: Grid) -> View:
        offset = address(scene.tensors[tensor]) if work.room_for(tensor) else None
        row_bytes = tensor.nbytes // grid[0]
        if ring := stage.rings.get(tensor):
            sizes = stage.row_bytes(tensor), row_bytes // grid[1]
            return View(tensor, offset, ring.rows, *sizes, stage.columns(ring.maker))
        return View(tensor, offset, grid[0], row_bytes, row_bytes // grid[1])

    def calls(scene: Scene, stage: Stage) -> Iterator[Call]:
        for at, task in enumerate(stage.tasks):
            operands = zip(task.reads, task.kernel.reads, strict=True)
            grid = WHOLE if task.gathers else task.kernel.domain
            yield Call(
                stage.start + at,
                task,
                stage.beats[at] if stage.beats else None,
                stage.columns(at),
                tuple(view(scene, stage, tensor, read.grid) for tensor, read in operands),
                tuple(view(scene, stage, tensor, grid) for tensor in task.writes),
                *(address(it[at]) if at in it else None for it in (scene.scratch, scene.totals)),
            )

    steps: list[Move | Loop] = []
    for scene in outline.scenes:
        if it := scene.handover:
            move = Move(address(it.source), address(it.target), it.nbytes)
            if steps and isinstance(last := steps[-1], Move) and last.target == move.source:
                move = move._replace(source=last.source)
                steps.pop()
            steps += [move] if move.source != move.target else []
        if scene.stage:
            steps.append(Loop(tuple(calls(scene, scene.stage))))
    states = {tensor: port(tensor, outline.before[tensor]) for tensor in work.states}
    turn = states.pop(TURN, None)
    return Routine(
        arena.nbytes,
        tuple(port(tensor, outline.before[tensor]) for tensor in work.inputs),
        tuple(port(tensor, outline.after[tensor]) for tensor in work.outputs),
        tuple(states.values()),
        tuple(steps),
        turn,
        arena.regions,
    )
