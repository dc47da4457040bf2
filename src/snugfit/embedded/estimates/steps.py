"""Counts the turns of all loops in a run, stage by stage."""

import re

from snugfit.embedded.estimates import filters, items, windows
from snugfit.embedded.estimates.tally import COUNTINGS, Statement, Tally
from snugfit.embedded.schedule.routine import Call, Loop, Move, Routine

__all__ = ["filters", "items", "turns_of", "windows"]  # the others register their countings

# A call that is a whole statement. Its arguments have at most one level of brackets.
_STATEMENT = re.compile(r"(?:^|; )\s*(\w+)\(((?:[^()]|\([^()]*\))*)\);", re.MULTILINE)
_COMMA = re.compile(r",\s*(?![^()]*\))")


def turns_of(routine: Routine, *, has_helium: bool) -> list[Tally]:
    """Returns a tally for each stage. A move belongs to the stage before it, or else the first."""
    stages = [Tally() for step in routine.steps if isinstance(step, Loop)] or [Tally()]
    stages[0]["run", "call"], at = 1, -1
    for step in routine.steps:
        if isinstance(step, Move):
            is_backward = 0 < step.target - step.source < step.nbytes
            way = "backward byte" if is_backward else "aligned word"
            stages[max(at, 0)]["memmove", way] += step.nbytes // (1 if is_backward else 4)
            continue
        tally = stages[at := at + 1]
        rounds = step.rounds * step.strips if step.calls[0].beat else 0
        tally["run", "round"] += rounds
        for call in step.calls:
            if beat := call.beat:
                conditions = (beat.delay > 0) + (beat.end < step.rounds) + (beat.period > 1)
                tally["run", "condition"] += rounds * conditions
            _count(call, has_helium, tally)
    return stages


def _count(call: Call, has_helium: bool, tally: Tally) -> None:
    kernel = call.task.kernel
    code = [kernel.code]
    if call.task.gathers and kernel.totals:
        code += [kernel.totals.start, kernel.totals.finish]
    found = [it for text in code for it in _STATEMENT.findall(text)]
    for function, arguments in found or [(call.task.layer.op, "")]:
        statement = Statement(function, _COMMA.split(arguments), call, has_helium, tally)
        COUNTINGS.get(function, items.plainly)(statement)
    views = len(call.reads) + len(call.writes)
    statement.add("layer", statement.calls, call=1, view=views, argument=kernel.code.count(","))
