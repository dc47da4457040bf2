"""Chooses the pages that stay in memory from call to call, so that one plan can be repeated."""

from collections.abc import Callable
from dataclasses import replace

from snugfit.engine.warm.recording import Recording
from snugfit.graph import Free, Graph, Kind, Load
from snugfit.planner import Plan

_FOR_PREFETCHING = 1 / 8  # of the capacity, which the resident pages leave free
_ROUNDS = 3


def steady_plan(
    recording: Recording, capacity: int, plan_for: Callable[[Graph], Plan | None]
) -> tuple[Recording, Plan | None]:
    """Returns a plan that, as far as can be found, ends with the pages that it starts with."""
    resident, plan = _first_choice(recording, capacity), None
    for _ in range(_ROUNDS):
        graph, pages = recording.graph, {page.buffer for page in recording.pages}
        others = (buffer for buffer in graph.resident if buffer not in pages)
        recording = replace(
            recording,
            graph=graph._replace(resident=(*others, *sorted(resident))),
            pages=tuple(it._replace(is_resident=it.buffer in resident) for it in recording.pages),
        )
        plan = plan_for(recording.graph)
        if not plan or resident <= (kept := _at_the_end(plan) | _uncopied(recording)):
            break
        resident &= kept
    return recording, plan


def room_for_loads(recording: Recording, capacity: int) -> float:
    """Returns the bytes that have to be left for the pages that come and go."""
    sizes = (recording.graph.buffers[page.buffer].nbytes for page in recording.pages)
    return max(*sizes, _FOR_PREFETCHING * capacity)


def _uncopied(recording: Recording) -> set[int]:
    return {page.buffer for page in recording.pages if not page.tier}


def _first_choice(recording: Recording, capacity: int) -> set[int]:
    """A plan evicts the pages that it has done with, so it is the last ones that it keeps."""
    graph, chosen = recording.graph, _uncopied(recording)
    pages = {page.buffer for page in recording.pages}
    lasting = (it.nbytes for it in graph.buffers if it.kind.lasting and it.kind is not Kind.PAGED)
    reserved = (it.nbytes for it in graph.buffers if it.kind is Kind.RESERVE)
    room = capacity - sum(lasting) - sum(reserved) - room_for_loads(recording, capacity)
    room -= sum(graph.buffers[page].nbytes for page in chosen)
    for buffer in (buffer for op in reversed(graph.ops) for buffer in op.reads):
        if buffer in pages and buffer not in chosen and graph.buffers[buffer].nbytes <= room:
            chosen.add(buffer)
            room -= graph.buffers[buffer].nbytes
    return chosen


def _at_the_end(plan: Plan) -> set[int]:
    resident = set(plan.graph.resident)
    for step in plan.steps:
        if isinstance(step, Free):
            resident.discard(step.buffer)
        elif isinstance(step, Load):
            resident.update(step.buffers)
    return resident
