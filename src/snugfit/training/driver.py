"""Plans what is on the tape, and runs that plan as far as it is asked to."""

from collections.abc import Iterator
from dataclasses import replace

from snugfit.capture import interrupts, settings
from snugfit.capture.kernel import Kernel, changed_in_place
from snugfit.capture.program import Outlook, Program, Standing, build
from snugfit.capture.tape import Demand, Tape
from snugfit.errors import BudgetError
from snugfit.graph import Phase
from snugfit.graph.lifetimes import plain_peak
from snugfit.planner import Plan, with_headroom
from snugfit.runtime.executor import Executor
from snugfit.runtime.machine import Machine
from snugfit.training.costs import Costs, Work
from snugfit.training.footprint import Census, Footprint
from snugfit.training.gauge import Gauge
from snugfit.training.planning import Planning
from snugfit.training.progress import Progress
from snugfit.training.refusal import refusal

_LONG_TAPE = 200  # kernels; past this, a plan costs more than evicting a little too much


class Driver:
    def __init__(self, machine: Machine, planning: Planning, footprint: Footprint) -> None:
        self.tape, self.machine, self.planning = Tape(machine.device), machine, planning
        self._footprint = footprint
        self.costs, self.gauge, self.progress = Costs(machine), Gauge(machine.meter), Progress()
        self.census = Census({}, 0, 0, None)
        self.unplanned = 0  # bytes held by calls that were left alone
        self.has_fitted = False  # a step has been completed within this budget
        self.program: Program | None = None
        self.executor: Executor | None = None

    def _take_census(self) -> None:
        self.census = self._footprint.census()
        self.tape.weights = self.census.weights

    def open_gauge(self, extra: int = 0) -> None:
        self._take_census()
        self.gauge.open(self._in_memory() + extra, self.planning.budget)

    def _in_memory(self) -> int:
        return self.census.present + self.unplanned + self.tape.in_memory()

    def start(self, outlook: Outlook, must_run: bool = False) -> bool:
        """Makes a new plan the current one. False if there is none within the budget."""
        self.stop()
        self.tape.prune()
        self._take_census()
        for program, plan in self._attempts(outlook, must_run):
            if plan:
                self.program = program
                cells, backings = program.activations, self.machine.backings
                self.executor = Executor(plan, cells, backings, self._run_op)
                self.gauge.tally.expect(plain_peak(program.graph), plan.planned_peak)
                if self.planning.limit is None and self.gauge.is_open:
                    self.open_gauge()  # the budget may have risen
                return True
        return False

    def _attempts(self, outlook: Outlook, must_run: bool) -> Iterator[tuple[Program, Plan | None]]:
        """From the most comfortable reading of the budget to the most desperate."""
        planning, demand, lingering = self.planning, outlook.demand, self.tape.lingering()
        program = self._build(outlook, lingering)
        if program.lost:
            raise changed_in_place(next(iter(program.lost)).site)
        device = self.costs.device(len(program.activations))
        if demand and not outlook.backward and program.graph.done > _LONG_TAPE:
            # More demands are likely, and with room to spare they need no plan.
            spare = demand._replace(workspace=demand.workspace + planning.capacity // 4)
            roomy = self._build(replace(outlook, demand=spare), lingering)
            yield roomy, planning.within(roomy.graph, device, planning.capacity)
        doubts = self.costs.doubts(program.graph)
        if doubts and planning.limit and plain_peak(program.graph) > planning.capacity:
            wary = with_headroom(program.graph, doubts, planning.capacity)
            yield program, planning.within(wary, device, planning.capacity)
        yield program, planning.plan(program.graph, device)
        if lingering:  # it is the user who keeps those
            program = self._build(outlook)
            yield program, planning.plan(program.graph, device)
        if self.machine.forget_full_disk():
            device = self.costs.device(len(program.activations))
            yield program, planning.plan(program.graph, device)
        if self.has_fitted or must_run:  # a measurement has eaten into the margin
            yield program, planning.plan(program.graph, device, use_margin=True)
        if must_run:
            yield program, planning.least(program.graph, device)

    def _build(self, outlook: Outlook, lingering: int = 0, measured: bool = True) -> Program:
        census = self.census
        state = census.state + census.state_to_come + self.unplanned
        standing = Standing(state, census.optimizer_workspace, lingering)
        return build(self.tape, outlook, standing, self.costs.measured if measured else {})

    def refusal(self, outlook: Outlook, unseen: str | None) -> BudgetError:
        # The budget that it names must also work for a model that is fitted afresh.
        programs = [self._build(outlook, measured=measured) for measured in (True, False)]
        device = self.costs.device(len(programs[0].activations))
        return refusal({program.graph for program in programs}, device, self.planning, unseen)

    def advance(self, op: int) -> None:
        assert self.executor
        with settings.bare():
            self.executor.advance(op)
        self._before(op)

    def meet(self, demand: Demand) -> None:
        """Runs the current plan up to its demand, and makes room for the gradients to come."""
        assert self.program
        self.advance(self.program.demand)
        self._hand_over(demand)
        if self.program.loss >= 0:
            self.advance(self.program.loss)

    def meet_without_plan(self, demand: Demand) -> bool:
        """Runs the waiting kernels in order, if there is room for all that they make."""
        self.stop()
        self.tape.prune()
        pending = self.tape.pending()
        made = {value for kernel in pending for value in kernel.writes}
        wanted = [*demand.reads, *(slot.value for slot in demand.hand_over)]
        wanted += [value for kernel in pending for value in kernel.reads]
        if any(v.storage is None and not v.external and v not in made for v in wanted):
            return False
        growth = sum(value.nbytes for value in made)
        growth += sum(c.old.nbytes for kernel in pending for c in kernel.changes if c.snapshot)
        growth += max([demand.workspace, *map(self._workspace, pending)])
        peak = self._in_memory() + self.tape.lingering() + self.census.state_to_come + growth
        if peak > self.planning.capacity:
            return False
        self.gauge.tally.expect(0, peak)
        self.machine.meter.before_op(growth)
        with settings.bare():
            for kernel in pending:
                interrupts.deliver()
                self._run(kernel)
        self._hand_over(demand)
        return True

    def _workspace(self, kernel: Kernel) -> int:
        measurement = self.costs.measured.get(kernel.prediction.key)
        return max(kernel.prediction.workspace, (measurement and measurement.workspace) or 0)

    def _hand_over(self, demand: Demand) -> None:
        with settings.bare():
            for slot in demand.hand_over:
                self.tape.hand_over(slot)

    def _before(self, index: int) -> None:
        assert self.executor
        interrupts.deliver()
        plan = self.executor.plan
        op = plan.graph.ops[index]
        self.progress.show(self.executor.cursor, len(plan.steps))
        made = sum(plan.graph.buffers[buffer].nbytes for buffer in op.writes)
        self.machine.meter.before_op(op.workspace + made * (op.phase is not Phase.RETURN))

    def _run_op(self, index: int) -> None:
        assert self.program
        self._before(index)
        self._run(self.program.kernels[index])

    def _run(self, kernel: Kernel) -> None:
        prediction = kernel.prediction
        self.gauge.tally.ops_recomputed += kernel.done
        if kernel.done or not self.costs.wants(prediction.key):
            kernel.run()
            return
        self.costs.begin()
        kernel.run()
        results = sum(value.nbytes for value in kernel.results if value)
        results += sum(change.old.nbytes for change in kernel.changes if change.snapshot)
        estimates = prediction.flops, prediction.traffic, prediction.workspace
        self.costs.end(Work(prediction.key, kernel.operator.name, *estimates), results)

    def stop(self) -> None:
        if self.executor:
            self.executor.stop()
            self.gauge.tally.bytes_offloaded += self.executor.bytes_stored
        self.program = self.executor = None
