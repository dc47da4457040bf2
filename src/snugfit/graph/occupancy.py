"""What is in each tier of memory at each step of a plan."""

from collections import Counter
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from snugfit.graph.graph import Graph, Site
from snugfit.graph.lifetimes import uses
from snugfit.graph.steps import Discard, Free, Load, Run, Step, Store

MEMORY = "memory"  # the tier that ops compute in, and that a budget is for
WORKSPACE = "workspace"


class LiveRange(NamedTuple):
    """Bytes that are held from the start of step `start` to the start of step `end`."""

    tier: str
    start: int
    end: int
    nbytes: int
    kind: str  # a buffer's, or "workspace"
    site: Site
    buffer: int | None = None


class Peak(NamedTuple):
    tier: str
    nbytes: int
    step: int
    tensors: list[LiveRange]  # the largest first

    def by(self, key: str) -> dict[str, int]:
        """Bytes by "kind", "module" or "source", the most first."""
        if key not in ("kind", *Site._fields):
            raise ValueError(f'{key!r} is not one of "kind", "module" and "source"')
        totals: Counter[str] = Counter()
        for tensor in self.tensors:
            totals[getattr(tensor if key == "kind" else tensor.site, key)] += tensor.nbytes
        return dict(totals.most_common())


def eager_steps(graph: Graph) -> tuple[Step, ...]:
    """Returns plain PyTorch's steps: each op once, and each buffer freed after its last use."""
    order = graph.pending
    read_at, steps = uses(graph, order), list[Step]()
    for position, index in enumerate(order):
        op = graph.ops[index]
        reused = {graph.buffers[buffer].overwrites for buffer in op.writes}
        steps.append(Run(index))
        for buffer in dict.fromkeys((*op.reads, *op.writes)):
            is_kept = graph.buffers[buffer].kind.lasting or buffer in reused
            if not is_kept and max(read_at[buffer], default=position) == position:
                steps.append(Free(buffer))
    return tuple(steps)


def live_ranges(graph: Graph, steps: Sequence[Step]) -> list[LiveRange]:
    found: list[LiveRange] = []
    held: dict[tuple[int, bool], tuple[str, int]] = {}  # buffer, is a copy: tier, since

    def close(buffer: int, is_copy: bool, end: int) -> None:
        if (entry := held.pop((buffer, is_copy), None)) is not None:
            it = graph.buffers[buffer]
            nbytes = it.streamed if it.tier else it.nbytes
            found.append(LiveRange(*entry, end, nbytes, it.kind.label, it.site, buffer))

    def place(buffer: int, start: int) -> None:
        held[buffer, False] = graph.buffers[buffer].tier or MEMORY, start

    for buffer in graph.resident:
        place(buffer, 0)
    held.update({(buffer, True): (tier, 0) for buffer, tier in graph.stored})
    for at, step in enumerate(steps):
        match step:
            case Run(index):
                op, scratch = graph.ops[index], graph.ops[index].workspace
                for buffer in op.writes:
                    if (old := graph.buffers[buffer].overwrites) is not None:
                        close(old, False, at)
                    if (buffer, False) in held:  # a replay makes it again, and drops it
                        scratch += graph.buffers[buffer].nbytes
                    else:
                        place(buffer, at)
                found.append(LiveRange(MEMORY, at, at + 1, scratch, WORKSPACE, op.site))
            case Free(buffer) | Discard(buffer):
                close(buffer, isinstance(step, Discard), at)
            case Store(_, tier, buffers):
                held.update({(buffer, True): (tier, at) for buffer in buffers})
            case Load(_, _, buffers):
                for buffer in buffers:
                    place(buffer, at)
    for buffer, is_copy in list(held):
        close(buffer, is_copy, len(steps))
    return [
        live_range
        for live_range in found
        if live_range.nbytes and live_range.end > live_range.start
    ]


def levels(held: Sequence[LiveRange], steps: int) -> dict[str, list[int]]:
    """Returns, for each tier, its bytes during each step. Memory comes first."""
    changes = {MEMORY: [0] * (steps + 1)}
    for live_range in held:
        if live_range.tier not in changes:
            changes[live_range.tier] = [0] * (steps + 1)
        changes[live_range.tier][live_range.start] += live_range.nbytes
        changes[live_range.tier][live_range.end] -= live_range.nbytes
    return {tier: list(accumulate(change[:-1])) for tier, change in changes.items()}


def peaks(graph: Graph, steps: Sequence[Step]) -> dict[str, Peak]:
    held, found = live_ranges(graph, steps), {}
    for tier, level in levels(held, len(steps)).items():
        at = max(range(len(level)), key=level.__getitem__, default=0)
        alive = [t for t in held if t.tier == tier and t.start <= at < t.end]
        alive.sort(key=lambda live_range: -live_range.nbytes)
        found[tier] = Peak(tier, max(level, default=0), at, alive)
    return found
