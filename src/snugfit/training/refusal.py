"""Says why a budget cannot be met, and what would work."""

from collections.abc import Iterable

from snugfit.capture.kernel import describe_site
from snugfit.cost import Device
from snugfit.errors import BudgetError
from snugfit.graph import Buffer, Graph, Kind
from snugfit.planner import bottleneck, least_plan
from snugfit.training.planning import Planning
from snugfit.units import format_bytes


def refusal(
    graphs: Iterable[Graph], device: Device, planning: Planning, unseen: str | None
) -> BudgetError:
    """`graphs` are readings of one step. `unseen` says why more of it may follow."""
    readings = [variant for graph in graphs for variant in {graph, _accumulating(graph)}]
    plans = (least_plan(graph, device, planning.methods, effort=0) for graph in readings)
    worst = max(plans, key=lambda plan: plan.planned_peak)
    needed = max(planning.budget_for(worst.planned_peak), planning.budget + 1)
    graph = worst.graph
    op = graph.ops[bottleneck(graph)]
    own = op.workspace + sum(
        graph.buffers[b].nbytes
        for b in {*op.reads, *op.writes}
        if not graph.buffers[b].kind.lasting
    )
    lasting = sum(buffer.nbytes for buffer in graph.buffers if buffer.kind.lasting)

    remedies = [f"raise the budget to {format_bytes(needed)}", "use a smaller batch or input"]
    if missing := [name for name in ("offload", "recompute") if name not in planning.methods]:
        remedies.append(f"add {' and '.join(map(repr, missing))} to methods")
    elif sum(tier.capacity for tier in device.tiers) < worst.plain_peak - worst.planned_peak:
        remedies.append("allow more room to offload to (disk_budget, spill_dir, host_budget)")
    message = (
        f"A budget of {format_bytes(planning.budget)} is too small: this step needs "
        f"{'at least ' if unseen else ''}{format_bytes(needed)} ({needed} bytes).\n"
        f"Memory peaks at {op.name} in {describe_site(op.site)}, which works on "
        f"{format_bytes(own)}. Weights, gradients, optimizer state, inputs and outputs take up to "
        f"{format_bytes(lasting)}.\nTo go on, {', or '.join(remedies)}."
    )
    if unseen:
        message += f"\nThat figure is a lower bound: {unseen}."
    return BudgetError(message, needed, lower_bound=bool(unseen))


def _accumulating(graph: Graph) -> Graph:
    """The same step when gradients are there from its start, as they may be in the next one."""
    fresh = {b for b in graph.buffers if b.kind is Kind.WEIGHT_GRADIENT}
    if not fresh:
        return graph
    kept = Buffer(sum(b.nbytes for b in graph.buffers if b in fresh), Kind.STATE)
    buffers = (b._replace(kind=Kind.GRADIENT) if b in fresh else b for b in graph.buffers)
    return graph._replace(buffers=(*buffers, kept), resident=(*graph.resident, len(graph.buffers)))
