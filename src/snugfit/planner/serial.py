"""Plans as versioned JSON. docs/plans.md describes the format."""

import json
from dataclasses import asdict, replace
from typing import Any, get_args

from snugfit.graph import Buffer, Graph, Kind, Op, Phase, Site, Step
from snugfit.planner.checker import check
from snugfit.planner.plan import Plan

FORMAT, VERSION = "snugfit plan", 2
_STEPS = {step.__name__.lower(): step for step in get_args(Step)}


def to_json(plan: Plan) -> str:
    graph = plan.graph._asdict()
    graph["buffers"] = [buffer._asdict() for buffer in plan.graph.buffers]
    graph["ops"] = [op._asdict() for op in plan.graph.ops]
    steps = [{"do": type(step).__name__.lower(), **asdict(step)} for step in plan.steps]
    head = {"format": FORMAT, "version": VERSION}
    totals = {"planned_peak": plan.planned_peak, "seconds": plan.seconds}
    totals["plain_peak"] = plan.plain_peak
    return json.dumps({**head, **totals, "graph": graph, "steps": steps})


def from_json(text: str | bytes) -> Plan:
    """Raises a `ValueError` for anything but a whole plan that the checker proves."""
    data = json.loads(text)
    if not isinstance(data, dict) or data.get("format") != FORMAT:
        raise ValueError(f'not a plan: expected an object with "format": "{FORMAT}"')
    if data.get("version") not in range(1, VERSION + 1):  # later fields have defaults
        raise ValueError(
            f"this plan has format version {data.get('version')!r}, and this snugfit reads "
            f"versions up to {VERSION}; upgrade snugfit"
        )
    try:
        graph = _fields(data["graph"])
        graph["buffers"] = tuple(Buffer(**_fields(buffer)) for buffer in graph["buffers"])
        graph["ops"] = tuple(Op(**_fields(op)) for op in graph["ops"])
        steps = tuple(_STEPS[step.pop("do")](**_fields(step)) for step in data["steps"])
        plan = Plan(Graph(**graph), steps, data["planned_peak"], float(data["seconds"]))
        if data.get("plain_peak", plan.plain_peak) != plan.plain_peak:
            plan = replace(plan, untiled_peak=int(data["plain_peak"]))
        check(plan, plan.planned_peak)
    except (LookupError, TypeError, AttributeError) as error:
        raise ValueError(f"this plan is damaged: {error!r}") from error
    return plan


def _fields(record: dict[str, Any]) -> dict[str, Any]:
    readers: dict[str, Any] = {"kind": Kind, "phase": Phase, "site": Site._make}
    return {key: readers.get(key, _frozen)(value) for key, value in record.items()}


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list) else value
