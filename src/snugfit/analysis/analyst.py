"""Turns a job into an `Analysis`."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

from torch import Tensor

from snugfit.analysis.cluster import AFTER_THE_PASS, Replicas, arrivals
from snugfit.analysis.dry_run import Job, Recording, is_lazy, recorded
from snugfit.analysis.host_time import host_seconds
from snugfit.analysis.paged_step import UPDATE
from snugfit.analysis.pricing import Pricer
from snugfit.analysis.stopwatch import Stopwatch
from snugfit.analysis.target import Target
from snugfit.capture.sources import is_source
from snugfit.capture.tensors import tensors_in
from snugfit.engine.options import Options
from snugfit.engine.peaks import with_rounding
from snugfit.engine.planning import Limit, Planning, planning_for, planning_within
from snugfit.errors import BudgetError
from snugfit.garbage_collector import fewer_collections
from snugfit.graph.lifetimes import plain_peak
from snugfit.graph.occupancy import eager_steps
from snugfit.planner import Plan
from snugfit.reports import Analysis
from snugfit.units import format_bytes


class Analyst:
    def __init__(
        self,
        name: str,
        target: Target,
        options: Options,
        stopwatch: Stopwatch | None = None,
        already_taken: int = 0,
    ) -> None:
        self._name, self._options, self._stopwatch = name, options, stopwatch
        self._machine, self._hardware = target
        self.budget: Limit = planning_for(options, self._machine, already_taken).limit or "min"

    def analysis(self, job: Job, budget: Limit | None = None) -> Analysis:
        planning, replicas = self._planning(budget or self.budget), self._replicas(job)
        with (
            replicas.counting_ids() if replicas else nullcontext(),
            self._recorded(job, planning) as recording,
            fewer_collections(),
        ):
            return self._analysis(job, recording, replicas)

    def _analysis(self, job: Job, recording: Recording, replicas: Replicas | None) -> Analysis:
        driver, planning, speeds = (
            recording.driver,
            recording.driver.planning,
            self._hardware.speeds,
        )
        pricer = Pricer(self._hardware, job.update.traffic if job.update else 0, self._stopwatch)
        if self._stopwatch or self._hardware.virtual:
            driver.costs.assume(pricer.costs(driver.whole(recording.request)))
        eager = pricer.eager(whole := driver.whole(recording.request), recording.last_seen)
        guessed = sum(node.formula.is_guessed for node in recording.call.expected)
        plain, plainly, planned = with_rounding(plain_peak(eager)), AFTER_THE_PASS, AFTER_THE_PASS
        with self._explaining(plain):
            plan = self._planned(recording, pricer)
            is_tiled, is_paged = bool(driver.tiling), recording.pager.is_on
            if replicas:
                plainly = arrivals(whole, recording.weights, eager, eager_steps(eager), speeds)
            if replicas and driver.program and not is_tiled:  # loops end all sums at once
                planned = arrivals(
                    driver.program, recording.weights, plan.graph, plan.steps, speeds
                )
            if is_paged:
                plan = recording.pager.finish(plan, recording.saver, recording.results, pricer)
        ops = len(eager.ops) + sum(op.name == UPDATE for op in plan.graph.ops)
        can_trace = not (guessed or (is_paged and job.training))
        python = host_seconds(plan, ops, self._hardware, is_tiled, can_trace)
        if plan.is_plain and not is_paged and plain <= planning.budget:
            seconds = sum(map(speeds.seconds, eager.ops))
            plan, python = Plan(eager, eager_steps(eager), plain_peak(eager), seconds), 0.0
            planned = plainly
        added, exchange = replicas.exchange(planned, plainly) if replicas else (0.0, None)
        return Analysis(
            *(plan.graph, plan.steps, with_rounding(plan.planned_peak, planning.budget)),
            seconds=plan.seconds + python + added,
            untiled_peak=plain,
            model=self._name,
            inputs=_described(job, planning),
            hardware=self._hardware,
            budget=planning.budget,
            plain=pricer.with_page_faults(eager),
            measured=self._stopwatch is not None,
            guessed=guessed,
            untimed=len(pricer.untimed),
            recording_seconds=python,
            exchange_seconds=added,
            exchange=exchange,
        )

    @contextmanager
    def _explaining(self, plain_peak: int) -> Iterator[None]:
        """Adds to a refusal what only a prediction knows."""
        try:
            yield
        except BudgetError as error:
            error.plain_peak, hardware = plain_peak, self._hardware
            tiers = {tier.name for tier in hardware.speeds.tiers}
            if hardware.virtual and "disk" not in tiers and "disk_budget" in str(error):
                way = "as host_budget" if "host" in tiers else "as a tier in a device file"
                error.args = (f"{error}\n{hardware.name} has no disk: give that room {way}.",)
            if error.needed > hardware.memory:
                has = f"{hardware.name} has only {format_bytes(hardware.memory)} in all."
                error.args = (f"{error}\n{has}",)
            raise

    def _planned(self, recording: Recording, pricer: Pricer) -> Plan:
        """As in `fit`, the first plan is from estimates, and an untiled one is then tuned."""
        driver, measured = recording.driver, recording.driver.costs.measured
        if self._stopwatch:
            driver.costs.assume({})
        recording.plan()
        if driver.tiling or not self._stopwatch:
            return pricer.planned(driver)
        assert driver.executor
        first = driver.executor.plan
        driver.costs.assume(measured)
        recording.plan()
        tuned = pricer.planned(driver)
        if driver.tiling or first.is_plain:
            return tuned
        return replace(tuned, planned_peak=max(tuned.planned_peak, first.planned_peak))

    def fits(self, job: Job) -> bool:
        with self._recorded(job, self._planning(self.budget)) as recording:
            return recording.has_plan()

    def fits_plainly(self, job: Job) -> bool:
        planning = self._planning(self.budget)
        with self._recorded(job, planning) as recording:
            return self._plain_peak(recording) <= planning.capacity

    def _plain_peak(self, recording: Recording) -> int:
        program = recording.driver.whole(recording.request)
        eager = Pricer(self._hardware, 0, None).eager(program, recording.last_seen)
        return with_rounding(plain_peak(eager))

    def _planning(self, budget: Limit) -> Planning:
        return planning_within(budget, self._options, self._machine)

    def _replicas(self, job: Job) -> Replicas | None:
        trains = job.training and any(weight.requires_grad for weight in job.model.parameters())
        return Replicas(job, self._hardware) if trains and self._hardware.cluster else None

    def _recorded(self, job: Job, planning: Planning) -> AbstractContextManager[Recording]:
        if replicas := self._replicas(job):
            job = replace(job, for_ranks=replicas.held)
        return recorded(job, self._machine, planning)


def _described(job: Job, planning: Planning) -> tuple[str, ...]:
    def text(name: str, item: Any) -> str:
        converts = isinstance(item, Tensor) and item.is_floating_point()
        dtype = str((converts and job.dtype) or item.dtype).removeprefix("torch.")
        lazily = ", read lazily" if is_lazy(item, planning) else ""
        return f"{name}{'x'.join(map(str, item.shape)) or '()'} {dtype}{lazily}"

    named = [*(("", item) for item in job.args), *((f"{k}=", v) for k, v in job.kwargs.items())]
    return tuple(
        text(name, one) for name, it in named for one in ([it] if is_source(it) else tensors_in(it))
    )
