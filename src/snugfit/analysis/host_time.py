"""Estimates the time that snugfit's own work on the host adds to a warm step."""

from itertools import accumulate
from operator import sub

from snugfit.cost import Hardware, simulate
from snugfit.graph import Load, Phase, Run, Store
from snugfit.planner import Plan

# The host's measured times for each op of a step, as multiples of `Hardware.record_seconds`.
_TRACED = 0.085  # to issue it along a trace; half of that is PyTorch's own
_RECORDED = 0.5, 0.5  # to record its forward and its backward pass, and run them by a cached plan
_TILED = 1.2, 0.75  # to record those passes, lower them and match their cached plans
_TILE_CALL = _TRANSFER = 0.33  # to issue one kernel of a tiled plan, or one transfer


def host_seconds(
    plan: Plan, ops: int, hardware: Hardware, is_tiled: bool, can_trace: bool
) -> float:
    """Returns the seconds to add to the plan's own, for a step that has `ops` ops in PyTorch."""
    if is_tiled:
        return _when_recorded(plan, ops, hardware, *_TILED, _TILE_CALL)
    order = list(dict.fromkeys(step.op for step in plan.steps if isinstance(step, Run)))
    if can_trace and order == sorted(order):
        return _when_traced(plan, ops, hardware)
    return _when_recorded(plan, ops, hardware, *_RECORDED, 0.0)


def _when_traced(plan: Plan, ops: int, hardware: Hardware) -> float:
    """Ops are issued at once, so an accelerator waits only until the host is ahead of it."""
    unit = hardware.record_seconds
    if not hardware.speeds.asynchronous:
        return unit * ops * _TRACED / 2
    shares = {Run: _TRACED, Store: _TRANSFER, Load: _TRANSFER}
    issued = accumulate(unit * shares.get(type(step), 0.0) for step in plan.steps)
    return max([0.0, *map(sub, issued, simulate(plan.graph, plan.steps, hardware.speeds).clock)])


def _when_recorded(
    plan: Plan, ops: int, hardware: Hardware, forward: float, backward: float, call: float
) -> float:
    """An accelerator runs the forward pass while it and the backward pass are recorded."""
    unit, graph = hardware.record_seconds, plan.graph
    has_backward = any(op.phase is Phase.BACKWARD for op in graph.ops)
    recording = unit * ops * (forward + backward * has_backward)
    if not hardware.speeds.asynchronous:
        return recording
    clock, calls = simulate(graph, plan.steps, hardware.speeds).clock, 0
    returned = clock[-1]
    for step, now in zip(plan.steps, clock, strict=False):
        if isinstance(step, Run):
            if (op := graph.ops[step.op]).phase is Phase.RETURN:
                returned = now
                break
            calls += op.tiles * max(1, len(op.members))
    idle = max(0.0, returned - call * unit * calls)  # of the host, had it only to issue kernels
    return max(0.0, recording - idle)
