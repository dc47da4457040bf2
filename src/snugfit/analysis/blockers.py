"""Finds the ops of a step, and those that keep it from being tiled or recomputed."""

from collections import Counter, defaultdict
from dataclasses import replace
from typing import Any

from torch import nn
from torch.autograd.function import BackwardCFunction

from snugfit.analysis.dry_run import Job, Recording, recorded
from snugfit.analysis.known_ops import by_name, row_of
from snugfit.analysis.models.failures import cause, failed_site
from snugfit.capture import survey
from snugfit.capture.backward_trace import trace_backward
from snugfit.capture.kernel import Kernel, describe_site
from snugfit.capture.operators import leaves
from snugfit.capture.rules.table import lowered, rule_for
from snugfit.capture.sites import Sites
from snugfit.capture.values import Ref
from snugfit.engine.planning import Planning
from snugfit.engine.tiler import GRAIN
from snugfit.errors import UnsupportedError
from snugfit.graph import Site
from snugfit.reports.ops import Blocker, OpTable, Reason
from snugfit.runtime.machine import Machine

_TILING, _RECOMPUTATION, _PREDICTION = "tiling", "recomputation", "prediction"
_BLOCKS = {
    Reason.NO_RULE: (_TILING,),
    Reason.DECLINED: (_TILING,),
    Reason.HIDDEN_STATE: (_RECOMPUTATION,),
    Reason.OPAQUE: (_TILING, _RECOMPUTATION, _PREDICTION),
    Reason.DATA: (_TILING, _PREDICTION),
    Reason.CUSTOM_FUNCTION: (_TILING,),
    Reason.UNSEEN_BACKWARD: (_TILING,),
    Reason.NO_KERNEL: ("running",),
}


def ops_of(job: Job, machine: Machine, planning: Planning, runs_on: str | None) -> OpTable:
    """`runs_on` is the kind of device whose kernels the ops need, if torch has any for it."""
    surveyed, stats = _Surveyed(job.model, machine.device.type), _Tally(runs_on)
    with recorded(replace(job, model=surveyed), machine, planning) as recording:
        for kernel in recording.tape.kernels:
            if kernel.operator.name != "empty_strided" or not surveyed.is_made_up(kernel):
                stats.add_kernel(kernel)
        stats.add_backward(recording)
    for op, site, nbytes, is_opaque in surveyed.survey.obstacles:
        stats.add(survey.name_of(op), op)
        stats.block(survey.name_of(op), Reason.OPAQUE if is_opaque else Reason.DATA, site, nbytes)
    notes = []
    if surveyed.survey.guesses:
        notes.append("The ops after a branch on data are those for a value of 1, or true.")
    if error := surveyed.survey.stop:
        site = failed_site(error, surveyed)
        if isinstance(error, UnsupportedError) and site not in stats.sites:
            stats.block("a read from Python", Reason.DATA, site, 0)
        why = "it needs real data" if isinstance(error, UnsupportedError) else cause(error)
        notes.append(f"The ops after {describe_site(_unwrapped(site))} were not seen: {why}.")
    return replace(stats.table(), complete=not error, notes=tuple(notes))


class _Surveyed(nn.Module):
    """Ends the call where it cannot go on without data, so that its ops up to there are kept."""

    def __init__(self, model: nn.Module, device_type: str) -> None:
        super().__init__()
        self.model = model
        self.survey = survey.Survey(Sites(self, outer=False), device_type)

    def is_made_up(self, kernel: Kernel) -> bool:
        return any(kernel.site == obstacle.site for obstacle in self.survey.obstacles)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        try:
            with self.survey:
                return self.model(*args, **kwargs)
        except Exception as error:
            if not (isinstance(error, UnsupportedError) or self.survey.guesses):
                raise
            self.survey.stop = error
        return None


class _Tally:
    def __init__(self, runs_on: str | None) -> None:
        self._runs_on = runs_on
        self._overloads: dict[str, set[Any]] = defaultdict(set)
        self._calls = Counter[tuple[str, bool]]()
        self._blocked: dict[tuple[str, Reason, Site], list[int]] = defaultdict(list)

    @property
    def sites(self) -> set[Site]:
        return {site for _, _, site in self._blocked}

    def add(self, name: str, op: Any, backward: bool = False) -> None:
        self._overloads[name].add(op)
        self._calls[name, backward] += 1

    def block(self, name: str, reason: Reason, site: Site, nbytes: int) -> None:
        self._blocked[name, reason, site].append(nbytes)

    def add_kernel(self, kernel: Kernel) -> None:
        op = kernel.op
        if not survey.is_operator(op):  # a read of a region source
            return
        name, values = survey.name_of(op), {*kernel.reads, *kernel.writes}
        self.add(name, op, kernel.backward)
        found = {
            Reason.NO_RULE: not rule_for(op),
            Reason.DECLINED: rule_for(op) and _is_declined(kernel),
            Reason.HIDDEN_STATE: not (kernel.replayable or kernel.backward),
            Reason.NO_KERNEL: self._runs_on and self._runs_on not in survey.devices_of(op),
        }
        for reason in filter(found.get, found):
            self.block(name, reason, kernel.site, sum(value.nbytes for value in values))

    def add_backward(self, recording: Recording) -> None:
        nodes = dict(recording.call.nodes)
        for kernel in trace_backward(recording.saver, nodes, ()).kernels:
            # The others stand for gradients that come from outside, and for the nodes below.
            if kernel.parts is None and kernel.operator.name != "empty":
                self.add_kernel(kernel)
        for node, derivative in nodes.items():
            if derivative.formula.is_guessed:
                is_custom = isinstance(node, BackwardCFunction)
                reason = Reason.CUSTOM_FUNCTION if is_custom else Reason.UNSEEN_BACKWARD
                self.add(derivative.name, None, backward=True)
                self.block(derivative.name, reason, derivative.site, derivative.formula.traffic)

    def table(self) -> OpTable:
        rows = (
            row_of(name, self._overloads[name])._replace(
                forward=self._calls[name, False], backward=self._calls[name, True]
            )
            for name in sorted(self._overloads, key=by_name)
        )
        blockers = (
            Blocker(name, _BLOCKS[reason], reason, *_unwrapped(site), max(sizes), len(sizes))
            for (name, reason, site), sizes in self._blocked.items()
        )
        return OpTable(ops=tuple(rows), blockers=tuple(sorted(blockers, key=lambda b: -b.bytes)))


def _is_declined(kernel: Kernel) -> bool:
    """A small call stays whole too, and blocks nothing."""
    sizes = [item.layout.nbytes for item in leaves(kernel.args) if isinstance(item, Ref)]
    sizes += [value.nbytes for value in kernel.writes]
    return max(sizes, default=0) > GRAIN and lowered(kernel, GRAIN) == [kernel]


def _unwrapped(site: Site) -> Site:
    """Its path in the model, from that in `_Surveyed`."""
    return site._replace(module=site.module.partition(".")[2])
