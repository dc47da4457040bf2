"""Inputs that the caller pushes row by row, and outputs that leave in the same way.

Each becomes a task that moves one row across, so it is planned and proved like any other. A stage
that takes pushed rows has to hold every task that reads them, or the input would have to be whole.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from snugfit.embedded.kernel import Kernel, Read, grid_of
from snugfit.embedded.lowering import Task, Work
from snugfit.embedded.network import Layer, Tensor
from snugfit.embedded.schedule.rhythm import periods, rows_held
from snugfit.embedded.schedule.stage import (
    MOST_ROWS,
    MOST_TASKS,
    Stage,
    connect,
    streamed,
    timings,
)
from snugfit.errors import UnsupportedError
from snugfit.terminal import printable

TURN = Tensor("next row", (), "uint32", initial=np.zeros((), np.uint32))


def with_streamed_input(work: Work) -> Work:
    """Streams the largest input that is read, together with any others that have as many rows and
    can be streamed beside it."""
    used = [it for it in dict.fromkeys(work.inputs) if _readers(work.tasks, [it])]
    if not used:
        raise UnsupportedError("no layer reads an input, so there is none to stream")
    largest, *others = sorted(used, key=lambda it: -it.nbytes)
    chosen, rows = [largest], _rows_read(work, largest)
    found = _with_pushes(work, chosen, rows)
    if obstacle := _obstacle(found):
        raise UnsupportedError(
            printable(f"the input {largest.name!r} cannot be streamed: {obstacle}")
        )
    for tensor in (it for it in others if _rows_read(work, it) == rows):
        if not _obstacle(tried := _with_pushes(work, [*chosen, tensor], rows)):
            chosen, found = [*chosen, tensor], tried
    return found


def with_streamed_outputs(work: Work) -> Work:
    """Hands each output that has rows to the caller's function, each row as soon as it is made."""
    tasks, outputs, crossing = list(work.tasks), list(work.outputs), dict(work.streamed)
    for number, tensor in enumerate(work.outputs):
        at = next((at for at, task in enumerate(tasks) if tensor in task.writes), -1)
        made = tasks[at].kernel.domain[0] if at >= 0 else 1
        if 1 < (rows := made if made > 1 else grid_of(tensor)[0]) <= MOST_ROWS:
            outputs[number] = outer = replace(tensor)
            crossing[outer] = rows
            code = (
                "for (int32_t row = $part->top; row < $part->bottom; ++row) {\n"
                f"  $receive($context, {number}, row, sf_read($in0, row, 0));\n}}"
            )
            kernel = Kernel(code, (Read.pointwise(tensor, (rows, 1)),), (outer,), (rows, 1))
            tasks.insert(at + 1, _task("OUTPUT", kernel))
    if crossing == work.streamed:
        raise UnsupportedError(f"no output has from 2 to {MOST_ROWS:,} rows, so none can stream")
    return replace(work, tasks=tuple(tasks), outputs=tuple(outputs), streamed=crossing)


def crosses(work: Work, task: Task) -> bool:
    """Returns whether a task takes rows from the caller, or gives rows to it."""
    return any(tensor in work.streamed for tensor in (*task.reads, *task.writes))


def keeps_streaming(work: Work, stage: Stage) -> bool:
    """Returns whether no input that is pushed would be whole in this stage."""
    return all(
        tensor in stage.rings and stage.rings[tensor].rows < task.kernel.domain[0]
        for task in stage.tasks
        if TURN in task.reads
        for tensor in task.writes
    )


def first_stages(work: Work, steps: Sequence[int]) -> list[Stage]:
    """Returns the shortest stages that take the pushed rows, and hold all that read them."""
    for start in _readers(work.tasks, [TURN]):
        stop = _readers(work.tasks, work.tasks[start].writes)[-1] + 1
        for tasks, edges in connect(work.tasks[start:stop][:MOST_TASKS]):
            if start + len(tasks) == stop:
                each = timings(tasks, edges, steps[start:stop])
                return [streamed(work, start, tasks, edges, beats) for beats in each]
    return []


def _readers(tasks: Sequence[Task], tensors: Iterable[Tensor]) -> list[int]:
    wanted = set(tensors)
    return [at for at, task in enumerate(tasks) if wanted.intersection(task.reads)]


def _rows_read(work: Work, tensor: Tensor) -> int:
    """Returns the rows that its first reader sees, since a reshape may have come before."""
    task = work.tasks[_readers(work.tasks, [tensor])[0]]
    if task.kernel.totals and task.reads[0] is tensor:
        task = task.gathering()
    return task.kernel.reads[task.reads.index(tensor)].grid[0]


def _task(op: str, kernel: Kernel) -> Task:
    reads = tuple(read.tensor for read in kernel.reads)
    return Task(Layer(op, reads, kernel.writes), kernel, reads, kernel.writes)


def _with_pushes(work: Work, inputs: Sequence[Tensor], rows: int) -> Work:
    outer = {tensor: replace(tensor) for tensor in inputs}
    lines = (
        f"memcpy(sf_write($out{at}, $part->top, 0), sf_read($in{at}, 0, 0), {it.nbytes // rows});"
        for at, it in enumerate(inputs)
    )
    reads = *(Read.pointwise(it, (rows, 1)) for it in outer.values()), Read(TURN)
    kernel = Kernel("\n".join(lines), reads, tuple(inputs), (rows, 1), is_list=True)
    before, after = _split(work.tasks, inputs)
    return replace(
        work,
        tasks=(*before, _task("INPUT", kernel), *after),
        inputs=tuple(outer.get(tensor, tensor) for tensor in work.inputs),
        streamed={**work.streamed, **dict.fromkeys(outer.values(), rows)},
    )


def _split(tasks: Sequence[Task], inputs: Sequence[Tensor]) -> tuple[list[Task], list[Task]]:
    """Returns the tasks to run before the first row is taken, and the others in an order that has
    the readers of the inputs as close together as they can be."""

    def touched(task: Task) -> set[Tensor]:  # state keeps the order of all that use it
        return {*task.writes, *(tensor for tensor in task.reads if tensor.is_state)}

    readers = set(_readers(tasks, inputs))
    needed, wanted = set[int](), set[Tensor]()
    for at, task in reversed([*enumerate(tasks)]):
        if at in readers or touched(task) & wanted:
            needed.add(at)
            wanted.update(task.reads, task.writes)
    before, among, derived = [], [], set(inputs)
    for task in (tasks[at] for at in sorted(needed)):
        if derived.isdisjoint((*task.reads, *task.writes)):
            before.append(task)
        else:
            among.append(task)
            derived |= touched(task)
    return before, [*among, *(task for at, task in enumerate(tasks) if at not in needed)]


def _readers_of_copies(
    tasks: Sequence[Task], inputs: Sequence[Tensor]
) -> Iterator[tuple[int, int]]:
    """Yields the maker and a reader of each tensor that is an input again, changed item by item and
    no smaller. If one of those has to be whole, streaming gains nothing."""
    copies = set(inputs)
    for at, task in enumerate(tasks):
        pairs = zip(task.reads, task.kernel.reads, strict=True)
        if any(
            t in copies and it.itemwise and t.nbytes <= task.writes[0].nbytes for t, it in pairs
        ):
            copies.add(task.writes[0])
            yield from ((at, reader) for reader in _readers(tasks, task.writes[:1]) if reader > at)


def _obstacle(work: Work) -> str | None:
    """Returns why the pushed inputs would have to be whole, if they would."""
    (start,) = _readers(work.tasks, [TURN])
    inputs, (rows, _) = work.tasks[start].writes, work.tasks[start].kernel.domain
    readers = _readers(work.tasks, inputs)

    def needs_it(at: int) -> str:
        layer = work.tasks[at].layer
        return f"{layer.op} at {layer.name.partition(';')[0]!r} needs it whole"

    if any(tensor in work.outputs for tensor in inputs):
        return "it is an output too, and that is not streamed"
    if rows > MOST_ROWS:
        return f"it has {rows:,} rows, and the limit is {MOST_ROWS:,}"
    if readers[-1] - start >= MOST_TASKS:
        return f"{needs_it(readers[-1])}, since a chain has at most {MOST_TASKS} layers"
    *_, (tasks, edges) = connect(work.tasks[start : readers[-1] + 1])
    if left_out := [at for at in readers if at >= start + len(tasks)]:
        return needs_it(left_out[0])
    for maker, reader in _readers_of_copies(work.tasks, inputs):
        if len([*connect([work.tasks[maker], work.tasks[reader]])]) < 2:
            return needs_it(reader)
    stages = first_stages(work, periods(work.tasks))
    if any(keeps_streaming(work, stage) for stage in stages):
        return None
    for stage in stages:
        for edge in (edge for edge in edges if edge.tensor in inputs):
            held, _ = rows_held(edge.read.rows, stage.beats[edge.maker], stage.beats[edge.reader])
            if held >= rows:
                return needs_it(start + edge.reader)
    return needs_it(readers[-1])
