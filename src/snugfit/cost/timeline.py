"""What each queue does during a step, and when."""

from collections.abc import Sequence
from enum import StrEnum
from typing import NamedTuple

from snugfit.cost.device import Device
from snugfit.cost.simulator import Simulation
from snugfit.graph import Graph, Load, Run, Step, Store, Wait

COMPUTE = "compute"


class Activity(StrEnum):
    RUN = "run"
    RECOMPUTE = "recompute"
    STALL = "stall"  # compute waits for a transfer
    STORE = "store"
    LOAD = "load"


class Span(NamedTuple):
    queue: str  # "compute", "to disk", "from host" and so on
    activity: Activity
    start: float  # seconds
    end: float
    op: int | None = None
    buffers: tuple[int, ...] = ()  # those that are moved, or waited for


def queue_of(tier: str, writing: bool) -> str:
    return f"{'to' if writing else 'from'} {tier}"


def timeline(
    graph: Graph, steps: Sequence[Step], outcome: Simulation, device: Device
) -> list[Span]:
    ran = set(range(graph.done))
    moving: dict[int, tuple[int, ...]] = {}
    spans = []
    for step, start, end in zip(steps, outcome.clock, outcome.clock[1:], strict=False):
        if isinstance(step, Run):
            op = graph.ops[step.op]
            is_replay = step.op in ran or (op.replays and not op.members)
            activity = Activity.RECOMPUTE if is_replay else Activity.RUN
            ran.add(step.op)
            spans.append(Span(COMPUTE, activity, start, end, step.op))
            spans += _streams(graph, step.op, device, start, end)
        elif isinstance(step, Wait) and end > start:
            spans.append(Span(COMPUTE, Activity.STALL, start, end, None, moving[step.transfer]))
        elif isinstance(step, Store | Load):
            moving[step.transfer], writing = step.buffers, isinstance(step, Store)
            kind = queue_of(step.tier, writing), Activity.STORE if writing else Activity.LOAD
            spans.append(Span(*kind, *outcome.transfers[step.transfer], None, step.buffers))
    return spans


def _streams(graph: Graph, index: int, device: Device, start: float, end: float) -> list[Span]:
    """A loop moves its tiles all along; these show for how long that keeps each queue busy."""
    op, spans = graph.ops[index], []
    for tier in device.tiers:
        ways = (True, op.writes, tier.write_rate), (False, op.reads, tier.read_rate)
        for writing, touched, rate in ways:
            if buffers := tuple(b for b in touched if graph.buffers[b].tier == tier.name):
                busy = sum(graph.buffers[b].streamed for b in buffers) / rate
                kind = queue_of(tier.name, writing), Activity.STORE if writing else Activity.LOAD
                spans.append(Span(*kind, start, min(end, start + busy), index, buffers))
    return spans
