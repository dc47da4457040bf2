"""An analysis as a plan file with one more object in it. docs/plans.md describes the format."""

import json
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from snugfit.cost import Chip, Device, Hardware, Tier
from snugfit.cost.reading import blaming, read_text
from snugfit.cost.records import field_names, field_shapes, fields_to_data, required_fields
from snugfit.errors import InputError
from snugfit.graph import Graph, Load, Run, Store
from snugfit.graph.lifetimes import plain_peak
from snugfit.planner import Plan, check, serial
from snugfit.reports.priced_plan import UNKNOWN, PricedPlan
from snugfit.units import MiB

if TYPE_CHECKING:
    from snugfit.cost.schema import Checker

NO_GRAPH = Graph((), ())  # the plain graph of a tiled plan that was saved without one

_OWN_FIELDS = tuple(name for name in field_names(PricedPlan) if name not in field_names(Plan))
_INSTANT = 1e30  # bytes a second
# Only its ratio matters: it shares a step's time out among the ops that have none.
_YARDSTICK = Device(flop_rate=1e11, memory_rate=1e10, launch=5e-5)


def to_json(analysis: PricedPlan) -> str:
    own = fields_to_data(analysis, _OWN_FIELDS)
    return json.dumps({**serial.to_document(analysis), serial.ANALYSIS: own})


def read_fields(path: Path) -> dict[str, Any]:
    """Returns the fields of a `PricedPlan`. An `InputError` names the file and the field."""
    with blaming(path):
        document = serial.parse(read_text(path, "a plan", 512 * MiB))
        plan = serial.from_document(document)
        if serial.ANALYSIS not in document:
            return vars(_of_bare_plan(plan, path.stem))
        own = _checker()(document[serial.ANALYSIS], serial.ANALYSIS)
        analysis = PricedPlan(**_fields_of(plan), **own)
        serial.check_indices(analysis.plain, "analysis.plain")
        # A microcontroller reads its flash where it is, so only a transfer needs a tier there.
        used = _tiers_moved_to(plan) if analysis.firmware else _tiers_used(plan)
        if lacking := used - {tier.name for tier in analysis.hardware.speeds.tiers}:
            raise InputError(
                f"analysis.hardware.speeds.tiers lacks {min(lacking)!r}: "
                "expected every tier that the plan uses"
            )
        return vars(analysis)


@cache
def _checker() -> "Checker":
    from snugfit.cost.schema import Checker, table

    shapes = field_shapes(PricedPlan)
    return Checker(table({name: shapes[name] for name in _OWN_FIELDS}, required_fields(PricedPlan)))


def _fields_of(plan: Plan) -> dict[str, Any]:
    return {name: getattr(plan, name) for name in field_names(Plan)}


def _tiers_moved_to(plan: Plan) -> set[str]:
    return {step.tier for step in plan.steps if isinstance(step, Store | Load)}


def _tiers_used(plan: Plan) -> set[str]:
    return _tiers_moved_to(plan) | {buffer.tier for buffer in plan.graph.buffers if buffer.tier}


def _of_bare_plan(plan: Plan, name: str) -> PricedPlan:
    """Prices a plan whose file has only a step's time, and no device, model or budget."""
    graph, used = _with_shares_of_time(plan), check(plan, plan.planned_peak)
    tiers = tuple(Tier(it, used.get(it, 0), _INSTANT, _INSTANT) for it in sorted(_tiers_used(plan)))
    hardware = Hardware(
        name=UNKNOWN,
        description="a stand-in: the file names no device, and op times are shares of its total",
        chip=Chip.CPU,
        memory=plan.planned_peak,
        speeds=replace(_YARDSTICK, tiers=tiers),
    )
    is_tiled = plan.tiles > 1 or plan.plain_peak != plain_peak(plan.graph)
    return PricedPlan(
        **_fields_of(replace(plan, graph=graph)),
        model=name,
        inputs=(),
        hardware=hardware,
        budget=plan.planned_peak,
        plain=NO_GRAPH if is_tiled else graph,
    )


def _with_shares_of_time(plan: Plan) -> Graph:
    """Returns the graph with op times scaled so that they add up to the step's."""
    weights = [_YARDSTICK.seconds(op) for op in plan.graph.ops]
    runs = [step.op for step in plan.steps if isinstance(step, Run)]
    if sum(weights[op] for op in runs) < 1 / _INSTANT:
        weights = [1.0] * len(weights)
    total = sum(weights[op] for op in runs) or 1.0
    timed = zip(plan.graph.ops, weights, strict=True)
    ops = tuple(op._replace(seconds=plan.seconds * weight / total) for op, weight in timed)
    return plan.graph._replace(ops=ops)
