"""Turns a schedule into steps: starts transfers early enough to hide, and groups small ones."""

from dataclasses import dataclass
from enum import IntEnum
from operator import itemgetter

import numpy as np
from numpy.typing import NDArray

from snugfit.cost import Tier
from snugfit.graph import Discard, Free, Load, Phase, Run, Step, Store, Wait
from snugfit.planner.problem import Problem
from snugfit.planner.sweep import ResidentRange, Schedule

# A transfer is small, and a group is full, at this many times what latency costs in bytes.
_SMALL, _FULL = 4, 16


class _StepOrder(IntEnum):
    """The order of steps within one slot."""

    FREE = 0
    STORE = 1
    EVICT = 2
    LOAD = 3
    ARRIVE = 4
    RUN = 5


@dataclass
class _Transfer:
    tier: Tier
    buffers: list[int]
    nbytes: int
    start: int  # slots
    due: int


def lower(problem: Problem, schedule: Schedule) -> tuple[tuple[Step, ...], int]:
    """Returns the steps, and their peak. Prefetches may fill memory up to the schedule's budget."""
    used = _memory_by_run(problem, schedule)
    stores = _grouped(_stores(problem, schedule.intervals), may_delay=True)
    loads = _grouped(_prefetches(problem, schedule, used), may_delay=False)

    timed: list[tuple[int, _StepOrder, Step]] = []
    timed += [(slot, _StepOrder.RUN, Run(op)) for slot, op in enumerate(schedule.runs)]
    timed += [(slot, _StepOrder.FREE, Discard(buffer)) for slot, buffer in schedule.discards]
    for number, it in enumerate(stores):
        timed.append((it.start, _StepOrder.STORE, Store(number, it.tier.name, (*it.buffers,))))
        timed.append((it.due, _StepOrder.EVICT, Wait(number)))
    for number, it in enumerate(loads, len(stores)):
        timed.append((it.start, _StepOrder.LOAD, Load(number, it.tier.name, (*it.buffers,))))
        timed.append((it.due, _StepOrder.ARRIVE, Wait(number)))
    for interval in schedule.intervals:
        if not (interval.overwritten or interval.outlives_plan):
            order = _StepOrder.EVICT if interval.stored_to else _StepOrder.FREE
            timed.append((interval.end, order, Free(interval.buffer)))
    timed.sort(key=itemgetter(0, 1))
    at_start = sum(problem.size[buffer] for buffer in problem.graph.resident)
    return tuple(step for _, _, step in timed), max(at_start, int(used.max(initial=0)))


def _memory_by_run(problem: Problem, schedule: Schedule) -> NDArray[np.int64]:
    count = len(schedule.runs)
    change = [0] * (count + 1)
    for interval in schedule.intervals:
        change[interval.start] += problem.size[interval.buffer]
        end = count if interval.outlives_plan else interval.end
        change[end] -= problem.size[interval.buffer]
    transient = [
        problem.graph.ops[op].workspace + schedule.duplicates.get(run, 0)
        for run, op in enumerate(schedule.runs)
    ]
    return np.cumsum(change[:count], dtype=np.int64) + np.array(transient, dtype=np.int64)


def _stores(problem: Problem, intervals: list[ResidentRange]) -> list[_Transfer]:
    """Returns stores that start once their buffers exist, and end when the room is needed."""
    stores = [
        _Transfer(it.stored_to, [it.buffer], problem.size[it.buffer], it.valid_from, it.end)
        for it in intervals
        if it.stored_to
    ]
    return sorted(stores, key=lambda store: (store.start, store.due))


def _prefetches(problem: Problem, schedule: Schedule, used: NDArray[np.int64]) -> list[_Transfer]:
    """Returns loads that start as early as there is room, in order. Adds them to `used`."""
    # Nothing is fetched while the user has control, or for a plan that is not made yet.
    phases = [problem.graph.ops[op].phase for op in schedule.runs]
    pauses, firm = (
        [slot for slot, phase in enumerate(phases, 1) if phase == wanted]
        for wanted in (Phase.RETURN, Phase.BACKWARD)
    )
    fences = sorted(pauses + firm[-1:], reverse=True)

    loads, earliest = [], 0
    gone_from: dict[int, int] = {}
    for interval in schedule.intervals:
        if tier := interval.loaded_from:
            nbytes = problem.size[interval.buffer]
            while fences and fences[-1] <= interval.start:
                earliest = max(earliest, fences.pop())
            start = max(earliest, gone_from.get(interval.buffer, 0))
            full = np.flatnonzero(used[start : interval.start] > schedule.budget - nbytes)
            earliest = start = start + (int(full[-1]) + 1 if len(full) else 0)
            used[start : interval.start] += nbytes
            loads.append(_Transfer(tier, [interval.buffer], nbytes, start, interval.start))
        gone_from[interval.buffer] = interval.end
    return loads


def _grouped(transfers: list[_Transfer], may_delay: bool) -> list[_Transfer]:
    """Merges small transfers, given by start. A store can wait for others until it is due; a load
    only for half of its lead, and not past the start of another load."""
    result: list[_Transfer] = []
    open_groups: dict[str, _Transfer] = {}
    latest = 0  # at which the last transfer may start
    for transfer in transfers:
        tier = transfer.tier
        latency_bytes = tier.latency and tier.latency * tier.write_rate
        if transfer.nbytes < _SMALL * latency_bytes:
            group = open_groups.get(tier.name)
            waits = min(latest, group.due) if group and group is result[-1] else 0
            if (
                group
                and group.nbytes < _FULL * latency_bytes
                and transfer.start <= (group.due if may_delay else max(group.start, waits))
            ):
                group.buffers += transfer.buffers
                group.nbytes += transfer.nbytes
                group.start, group.due = transfer.start, min(group.due, transfer.due)
                continue
            open_groups[tier.name] = transfer
        result.append(transfer)
        latest = (transfer.start + transfer.due) // 2
    return result
