"""Says why a budget cannot be met, and what would work."""

from collections.abc import Iterable
from functools import partial
from typing import NamedTuple

from snugfit.capture.kernel import describe_site
from snugfit.cost import Device
from snugfit.engine.planning import Planning
from snugfit.errors import BudgetError
from snugfit.graph import Buffer, Graph, Kind, Op
from snugfit.planner import Plan, bottleneck, least_plan
from snugfit.units import MiB, format_bytes

LARGE = 4 * MiB  # of traffic; a rule would be no help to a smaller op
_SET_ASIDE = 64 * MiB  # of a host budget, for blocks and chunks that are partly used


class LeastTiling(NamedTuple):
    """The least that tiles can reach."""

    plan: Plan
    peak: int  # also in a step whose gradients are there from the start
    ruleless: frozenset[int]  # the ops of the plan that are large, and run whole


def refusal(
    graphs: Iterable[Graph],
    tiled: LeastTiling | None,
    device: Device,
    planning: Planning,
    unseen: str | None,
    can_tile: bool,
    disk: int | None = None,
) -> BudgetError:
    """Returns the error for a step that has no plan.

    `graphs` are its untiled readings, and `unseen` says why more of it may follow. If it
    `can_tile` and nothing is `tiled`, the tiers are too small for what its loops store.
    With a `disk` of that many bytes, the present budget would do.
    """
    readings = [variant for graph in graphs for variant in {graph, _accumulating(graph)}]
    ops = ((graph, op) for graph in readings for op in graph.ops[graph.done :])
    if tiled and any(_own_bytes(*pair) > tiled.peak for pair in ops):
        readings = []  # no untiled plan could do better
    plans = (least_plan(graph, device, planning.methods, effort=0) for graph in readings)
    worst = max(plans, key=lambda plan: plan.planned_peak, default=None)
    peak = worst.planned_peak if worst else None
    if tiled and (peak is None or tiled.peak < peak):
        worst, peak = tiled.plan, tiled.peak
    assert worst
    assert peak
    needed = max(planning.budget_for(peak), planning.budget + 1)
    graph = worst.graph
    op = graph.ops[bottleneck(graph)]
    lasting = sum(b.nbytes for b in graph.buffers if _stays(b))

    remedies = [f"raise the budget to {format_bytes(needed)}", "use a smaller batch or input"]
    if planning.asked:
        remedies[0] = f"free {format_bytes(needed - planning.budget)} more of the device"
    if missing := [m for m in ("offload", "recompute", "tile") if m not in planning.methods]:
        remedies.append(f"add {' and '.join(map(repr, missing))} to methods")
    if disk:
        remedies.append(f"allow {format_bytes(disk)} of disk (disk_budget={disk})")
        if host := next((tier for tier in device.tiers if tier.name == "host"), None):
            nbytes = host.capacity + disk + _SET_ASIDE
            remedies.append(f"{format_bytes(nbytes)} of host memory (host_budget={nbytes})")
    elif not (missing or tiled) and sum(t.capacity for t in device.tiers) < worst.plain_peak - peak:
        remedies.append("allow more room to offload to (disk_budget, spill_dir, host_budget)")
    message = (
        f"A budget of {format_bytes(planning.budget)} is too small: this step needs "
        f"{'at least ' if unseen else ''}{format_bytes(needed)} ({needed} bytes).\n"
        f"Memory peaks at {op.name} in {describe_site(op.site)}, which works on "
        f"{format_bytes(_own_bytes(graph, op))}. Weights, gradients, optimizer state, inputs and "
        f"outputs take up to {format_bytes(lasting)}.\nTo go on, {', or '.join(remedies)}."
    )
    if tiled and tiled.ruleless:
        loops = tiled.plan.graph
        largest = max(
            (loops.ops[at] for at in sorted(tiled.ruleless)), key=partial(_own_bytes, loops)
        )
        if bottleneck(loops) in tiled.ruleless or 2 * _own_bytes(loops, largest) > planning.budget:
            message += _no_rule(loops, largest)
    elif can_tile and not tiled:
        message += "\nTiles would need less memory, but more room to offload to."
    elif not tiled and "tile" in planning.methods and op.traffic > max(LARGE, planning.budget // 4):
        message += _no_rule(graph, op)
    if planning.asked:
        message += f"\nThe budget of {format_bytes(planning.asked)} was lowered to what was free."
    if unseen:
        message += f"\nThat figure is a lower bound: {unseen}."
    return BudgetError(message, needed, lower_bound=bool(unseen))


def _stays(buffer: Buffer) -> bool:
    return buffer.kind.lasting and not buffer.kind.movable


def _own_bytes(graph: Graph, op: Op) -> int:
    touched = (graph.buffers[buffer] for buffer in {*op.reads, *op.writes})
    return op.workspace + sum(buffer.nbytes for buffer in touched if not _stays(buffer))


def _no_rule(graph: Graph, op: Op) -> str:
    return (
        f"\n{op.name} in {describe_site(op.site)} has no access rule for this call, so it runs "
        f"whole, on {format_bytes(_own_bytes(graph, op))}. If each part of its result needs only "
        "a nearby part of its inputs, register a rule: "
        "snugfit.register_rule(op, halo={axis: reach})."
    )


def _accumulating(graph: Graph) -> Graph:
    """The same step when gradients are there from its start, as they may be in the next one."""
    fresh = {b for b in graph.buffers if b.kind is Kind.WEIGHT_GRADIENT}
    if not fresh:
        return graph
    kept = Buffer(sum(b.nbytes for b in graph.buffers if b in fresh), Kind.STATE)
    buffers = (b._replace(kind=Kind.GRADIENT) if b in fresh else b for b in graph.buffers)
    return graph._replace(buffers=(*buffers, kept), resident=(*graph.resident, len(graph.buffers)))
