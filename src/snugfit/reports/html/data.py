"""All that the page's scripts draw, as data for JSON. Times are seconds, and sizes are bytes."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import Any

from snugfit.cost import Device, simulate
from snugfit.graph import Graph, Run, Site, Step
from snugfit.graph.occupancy import MEMORY, LiveRange, Peak, eager_steps, levels, live_ranges
from snugfit.reports.html.addresses import addresses_for
from snugfit.reports.html.text import group_numbers
from snugfit.reports.priced_plan import Point, PricedPlan
from snugfit.terminal import printable

Json = dict[str, Any]


def page_data(analysis: PricedPlan) -> Json:
    sites, speeds = _Sites(), analysis.hardware.speeds
    planned = _Schedule(analysis.graph, analysis.steps, speeds, sites)
    plain = _Schedule(analysis.plain, eager_steps(analysis.plain), speeds, sites)
    spans = (
        (printable(s.queue), s.activity, _tidy(s.start), _tidy(s.end), s.op, s.buffers)
        for s in analysis.timeline
    )
    return {
        "budget": analysis.budget,
        "firmware": analysis.firmware and {"hasBudget": analysis.firmware.has_budget},
        "statedPeaks": {"planned": analysis.planned_peak, "plain": analysis.plain_peak},
        "stepSeconds": analysis.step_seconds,
        "arena": analysis.planned_peak if analysis.offsets else None,
        "plainSeconds": analysis.plain_step_seconds,
        "planned": {
            **planned.common(analysis.peaks.values()),
            "blocks": planned.blocks(analysis.offsets),
            "spans": _table("queue activity start end op tensors", spans),
        },
        "plain": {**plain.common([analysis.at_plain_peak]), "edges": plain.edges()},
        "sweep": _table(" ".join(Point._fields), analysis.sweep),
        "sites": _table("module source", (tuple(map(printable, s)) for s in sites.numbers)),
    }


class _Sites:
    """Numbers the sites, since thousands of rows share a few of them."""

    def __init__(self) -> None:
        self.numbers: dict[Site, int] = {}

    def __call__(self, site: Site) -> int:
        return self.numbers.setdefault(site, len(self.numbers))


class _Schedule:
    """One way to run the step: the plan's, or plain PyTorch's."""

    def __init__(self, graph: Graph, steps: Sequence[Step], device: Device, sites: _Sites) -> None:
        self.graph, self.steps, self.device, self.sites = graph, steps, device, sites
        self.clock = [_tidy(time) for time in simulate(graph, steps, device).clock]
        self.held = live_ranges(graph, steps)
        self.in_memory = [live_range for live_range in self.held if live_range.tier == MEMORY]
        self.makers = {b: index for index, op in enumerate(graph.ops) for b in op.writes}

    def common(self, peaks: Iterable[Peak]) -> Json:
        peaks = list(peaks)
        return {
            "seconds": self.clock[-1],
            "ops": self._ops(),
            "tensors": self._tensors(),
            "curves": self._curves({peak.step for peak in peaks}),
            "peaks": [self._peak(peak) for peak in peaks],
        }

    def blocks(self, offsets: Sequence[int]) -> Json:
        """Returns each buffer's address and lifetime. A plan with offsets has them for its
        workspaces too, which are buffers."""
        held = [t for t in self.in_memory if t.buffer is not None] if offsets else self.in_memory
        if offsets:
            addresses = [offsets[t.buffer] for t in held if t.buffer is not None]
        else:
            addresses = addresses_for(held, self.graph.buffers)
        rows = (
            (*self._holder(t), self.clock[t.start], self.clock[t.end], address)
            for t, address in zip(held, addresses, strict=True)
        )
        return _table("tensor op bytes start end address", rows)

    def edges(self) -> Json:
        rows = (
            (self.makers[buffer], index, buffer)
            for index, op in enumerate(self.graph.ops)
            for buffer in dict.fromkeys(op.reads)
            if buffer in self.makers
        )
        return _table("from to tensor", rows)

    def _ops(self) -> Json:
        groups = group_numbers(self.graph)
        rows = (
            (
                *(printable(op.name), self.sites(op.site), op.phase, op.flops, op.traffic),
                *(op.workspace, _tidy(self.device.seconds(op)), op.tiles, op.replays),
                groups.get(index, 0),
                [(printable(name), self.sites(site)) for name, site in op.members],
            )
            for index, op in enumerate(self.graph.ops)
        )
        columns = "name site phase flops traffic workspace seconds tiles replays group members"
        return _table(columns, rows)

    def _tensors(self) -> Json:
        # A weight has no maker, but the op that first reads it tells which one it is.
        backwards = reversed(list(enumerate(self.graph.ops)))
        readers = {b: index for index, op in backwards for b in op.reads}
        rows = (
            (
                b.kind.label,
                b.streamed or b.nbytes,
                self.sites(b.site),
                self.makers.get(i),
                readers.get(i),
            )
            for i, b in enumerate(self.graph.buffers)
        )
        return _table("kind bytes site maker reader", rows)

    def _curves(self, peak_steps: set[int]) -> Json:
        """Returns the bytes held from each time to the next. Of steps that take no time, only a
        peak is kept."""
        count, clock = len(self.steps), self.clock
        shown = [at for at in range(count) if clock[at + 1] > clock[at] or at in peak_steps]
        changes: dict[str, Counter[int]] = {t.kind: Counter() for t in self.in_memory}
        for live_range in self.in_memory:
            changes[live_range.kind][live_range.start] += live_range.nbytes
            changes[live_range.kind][live_range.end] -= live_range.nbytes
        kinds = {k: list(accumulate(c[at] for at in range(count))) for k, c in changes.items()}
        tiers = levels(self.held, count)
        total = tiers.pop(MEMORY)
        return {
            "times": [clock[at] for at in shown],
            "total": [total[at] for at in shown],
            "kinds": [(kind, [level[at] for at in shown]) for kind, level in kinds.items()],
            "tiers": [(printable(t), [level[at] for at in shown]) for t, level in tiers.items()],
        }

    def _peak(self, peak: Peak) -> Json:
        return {
            "tier": printable(peak.tier),
            "bytes": peak.nbytes,
            "time": self.clock[peak.step],
            "op": self._op_near(peak.step),
            "holders": _table("tensor op bytes", map(self._holder, peak.tensors)),
        }

    def _holder(self, live_range: LiveRange) -> tuple[int | None, int | None, int]:
        """Returns a live range's tensor, the op whose workspace it is instead, and its size."""
        op = self._op_near(live_range.start) if live_range.buffer is None else None
        return live_range.buffer, op, live_range.nbytes

    def _op_near(self, at: int) -> int | None:
        """Returns the op of this step, or else of the next one that runs any."""
        later = (self.steps[index] for index in range(at, len(self.steps)))
        return next((step.op for step in later if isinstance(step, Run)), None)


def _table(columns: str, rows: Iterable[Sequence[object]]) -> Json:
    """Returns columns and rows, which take half the room of a list of objects."""
    return {"columns": columns.split(), "rows": list(rows)}


def _tidy(seconds: float) -> float:
    """Rounds to enough digits to tell microseconds apart in a step of hours."""
    return float(f"{seconds:.11g}")
