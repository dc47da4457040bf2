"""Cuts the tasks into stages. Each stage's peak is known by itself, so the best cut is a shortest
path: by the highest peak on it for the least arena, and by the sum of costs for the fastest."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import inf
from typing import NamedTuple

from snugfit.embedded.lowering import Task, Work, aligned
from snugfit.embedded.schedule.rhythm import periods
from snugfit.embedded.schedule.stage import (
    MOST_TASKS,
    Edge,
    Stage,
    best_overlay,
    connect,
    streamed,
    strips_of,
    timings,
)
from snugfit.embedded.schedule.streams import crosses, first_stages, keeps_streaming
from snugfit.planner.placement import peak_load

CALL_FLOPS = 100  # an estimate of what it takes to call a kernel, in the time of its arithmetic
NO_WAY = 2**62  # more bytes than any budget
_LENGTHS = range(2, MOST_TASKS + 1)
_STRIPS = 2, 3, 4, 6, 8, 16, 32


class Option(NamedTuple):
    stage: Stage
    peak: int  # bytes, if placing them leaves no holes
    cost: float  # an estimate, in FLOPs


def options(work: Work, in_place: bool, streams: bool) -> list[Option]:
    """Returns the stages worth choosing from that make whole rows."""

    def variants(stage: Stage) -> list[Option]:
        option = _priced(work, stage)
        return [option, *_overlaid(work, option)] if in_place else [option]

    found = [it for at, task in enumerate(work.tasks) for it in variants(Stage(at, (task,)))]
    steps = periods(work.tasks)
    if in_place:  # by rows, a task can overwrite an operand that it does not read item by item
        for start in range(len(work.tasks)):
            for stages, _ in _chains(work, start, steps, lengths=range(1, 2)):
                found += variants(stages[0])
    found += [it for stage in first_stages(work, steps) for it in variants(stage)]
    found = [option for option in found if keeps_streaming(work, option.stage)]
    ceiling = least_peak(work, found)
    for start in range(len(work.tasks)) if streams else ():
        room = ceiling - work.held[start]
        for stages, _ in _chains(work, start, steps):
            if all(sum(stage.lasting.values()) > room for stage in stages):
                break  # a longer chain has these rings and more
            allowed = (stage for stage in stages if keeps_streaming(work, stage))
            found += [option for stage in allowed for option in variants(stage)]
    return found


def options_in_strips(work: Work, ceiling: int, *, recompute: bool) -> Iterator[Option]:
    """Stages under the ceiling that go through their columns in strips. Their rings are narrower,
    but any halos are computed twice, and nothing can be overwritten before the last strip."""
    steps, floor = periods(work.tasks), work.held[0]
    for start in range(len(work.tasks)):
        if work.held[start] >= ceiling:
            continue
        for stages, edges in _chains(work, start, steps):
            if any(crosses(work, task) for task in stages[0].tasks):
                break  # the caller gives and takes whole rows, once
            if not recompute and not _cuts_cleanly(stages[0], edges):
                break
            if _whole_bytes(work, stages[0]) >= ceiling:
                continue
            if (to_beat := min(ceiling, *(_priced(work, it).peak for it in stages))) <= floor:
                continue
            width = max(task.kernel.domain[1] for task in stages[0].tasks)
            for count in sorted({min(count, width) for count in _STRIPS}, reverse=True):
                strips = strips_of(stages[0], edges, count)
                each = (_priced(work, replace(stage, strips=strips)) for stage in stages)
                if not (lower := [option for option in each if option.peak < to_beat]):
                    break  # fewer strips are wider
                if recompute or not any(map(lower[0].stage.recomputes, range(len(strips)))):
                    yield from lower


def _cuts_cleanly(stage: Stage, edges: Sequence[Edge]) -> bool:
    """Returns whether strips would have no halos, and leave float sums in their order."""
    has_halos = any(edge.read.columns and edge.read.columns.has_halo for edge in edges)
    sums_floats = any(task.gathers and task.reads[0].dtype == "float32" for task in stage.tasks)
    return not (has_halos or sums_floats)


def _chains(
    work: Work, start: int, steps: Sequence[int], lengths: range = _LENGTHS
) -> Iterator[tuple[list[Stage], Sequence[Edge]]]:
    """Yields, for ever longer runs of tasks, the stages that could run them by rows."""
    for tasks, edges in connect(work.tasks[start : start + lengths[-1]]):
        if len(tasks) in lengths and _is_knit(work, start, tasks):
            each = timings(tasks, edges, steps[start : start + len(tasks)])
            if stages := [streamed(work, start, tasks, edges, beats) for beats in each]:
                yield stages, edges


def _is_knit(work: Work, start: int, tasks: Sequence[Task]) -> bool:
    """Returns whether a tensor that it uses up crosses each cut. If not, its two parts do as
    well."""
    reach = start
    for at, task in enumerate(tasks, start):
        if reach < at:
            return False
        lasts = (work.lives[it][1] for it in (*task.reads, *task.writes) if it in work.lives)
        reach = max([reach, *(last for last in lasts if last < start + len(tasks))])
    return True


def least_peak(work: Work, among: Sequence[Option]) -> int:
    """Returns the least peak of any sequence of these stages, or `NO_WAY` if there is none."""
    best = {0: work.held[0]}
    for stage, peak, _ in sorted(among, key=lambda option: option.stage.start):
        highest = max(peak, best.get(stage.start, NO_WAY))
        best[stage.stop] = min(highest, best.get(stage.stop, highest))
    return best.get(len(work.tasks), NO_WAY)


def fastest(work: Work, among: Sequence[Option], limit: int) -> list[Option]:
    """Returns the fastest sequence of stages within `limit`, which is at least the least peak."""
    costs, last = {0: 0.0}, dict[int, Option]()
    for option in sorted(among, key=lambda option: option.stage.start):
        start, stop = option.stage.start, option.stage.stop
        cost = costs.get(start, inf) + option.cost
        if option.peak <= limit and cost < costs.get(stop, inf):
            costs[stop], last[stop] = cost, option
    path, stop = [], len(work.tasks)
    while stop:
        path.append(last[stop])
        stop = last[stop].stage.start
    return path[::-1]


def flops_of(stage: Stage) -> int:
    """Returns a stage's FLOPs, with halos and with an estimate for its calls and its stores."""
    total = 0.0
    for at, task in enumerate(stage.tasks):
        calls = stage.beats[at].rows * len(stage.columns(at)) if stage.beats else 1
        once = task.kernel.flops + sum(tensor.nbytes for tensor in task.writes)
        total += once * stage.repeats(at) + calls * CALL_FLOPS
    return round(total)


def _whole_bytes(work: Work, stage: Stage) -> int:
    made = (tensor for task in stage.tasks for tensor in task.writes if not tensor.is_state)
    return work.held[stage.start] + sum(work.room_for(it) for it in made if it not in stage.rings)


def _priced(work: Work, stage: Stage) -> Option:
    own = sum(stage.lasting.values()) + peak_load(list(stage.fleeting.values()))
    return Option(stage, _whole_bytes(work, stage) + own, flops_of(stage))


def _overlaid(work: Work, option: Option) -> list[Option]:
    if not (overlay := best_overlay(work, option.stage)):
        return []
    # Its operand may have to be moved up first, and its result out of the way afterwards.
    is_exact = overlay.nbytes == aligned(overlay.old.nbytes) == aligned(overlay.new.nbytes)
    moved = 1 if is_exact else overlay.old.nbytes + overlay.new.nbytes
    stage = replace(option.stage, overlay=overlay)
    return [Option(stage, option.peak - overlay.saving, option.cost + moved)]
