"""Plans what is on the tape, and runs that plan as far as it is asked to."""

import warnings
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from enum import Enum, auto
from itertools import zip_longest
from typing import Any, NamedTuple
from weakref import WeakSet

from torch import OutOfMemoryError

from snugfit._torch import settings
from snugfit._torch.engine_proxy import Pass, Reach, Wrapper
from snugfit._torch.patches import temporarily
from snugfit.capture import experts, interrupts
from snugfit.capture.dataflow import AT_ONCE, TiledProgram
from snugfit.capture.program import ExtraMemory, PlanRequest, Program
from snugfit.capture.tape import SyncPoint, Tape
from snugfit.engine.choice import (
    Choice,
    PlanInputs,
    choose_least_untiled,
    choose_tiled,
    choose_untiled,
    tiles_take_less,
)
from snugfit.engine.costs import WARM, Costs
from snugfit.engine.footprint import PersistentMemory
from snugfit.engine.memory_tracker import MemoryTracker, StepStats
from snugfit.engine.op_runner import OpRunner
from snugfit.engine.page_store import PageStore
from snugfit.engine.plan_cache import CallKey, PlanCache
from snugfit.engine.plan_log import PlanLog
from snugfit.engine.planning import Planning
from snugfit.engine.profiler import StepLog
from snugfit.engine.progress import Progress
from snugfit.engine.protocols import SharedPlanning
from snugfit.engine.refusal import LeastTiling, refusal
from snugfit.engine.resident_bytes import ResidentBytes
from snugfit.engine.tiler import Tiler, Timings
from snugfit.engine.unplanned import growth_in_order
from snugfit.engine.workspaces import WorkspaceLimits
from snugfit.errors import BudgetError, BudgetWarning
from snugfit.garbage_collector import fewer_collections
from snugfit.graph import Phase
from snugfit.planner.tiling import Tiling
from snugfit.runtime.executor import Executor
from snugfit.runtime.log import LoggedExecutor
from snugfit.runtime.machine import Machine
from snugfit.units import MiB, format_bytes

_ARCHIVE_STEPS = 32  # in the capacity


class Headroom(NamedTuple):
    """The bytes that plans leave free for the program's tensor code, so that it can run eagerly."""

    loss: int = 0  # between the two passes
    kept: int = 0  # throughout


class PlanMode(Enum):
    """How a plan may be made."""

    WHOLE = auto()
    TILED = auto()
    ANY = auto()
    FORCED = auto()  # over the budget, if it must be
    FORCED_WHOLE = auto()


_UNTILED = PlanMode.WHOLE, PlanMode.FORCED_WHOLE
_FORCED = PlanMode.FORCED, PlanMode.FORCED_WHOLE


class Driver:
    def __init__(
        self,
        machine: Machine,
        planning: Planning,
        persistent: Callable[[Container[int]], PersistentMemory],
    ) -> None:
        self.tape, self.machine, self.planning = Tape(machine.device), machine, planning
        self._count, self.tiler = persistent, Tiler(self.tape, planning, machine.backend.is_virtual)
        self.costs = Costs(machine, learns=not planning.repeatable)
        self.tracker, self.progress = MemoryTracker(machine.allocator, machine.device), Progress()
        self.page_store, self.workspaces = PageStore(self.tape, machine), WorkspaceLimits(machine)
        self._op_runner = OpRunner(machine, self.costs, self.tracker, self.page_store)
        # Makes room for a step that has no plan, as by paging. It is told whether to move only what
        # takes much of the budget, and returns whether it has done anything.
        self.free_memory: Callable[[bool], bool] = lambda _: False
        # Records, plans and runs a backward pass that no plan has expected.
        self.record_pass: Callable[[Pass, Reach], Any] = lambda run, _: run()
        self.persistent = PersistentMemory({}, 0, 0, None)
        self.reserved = 0  # bytes held by calls on the eager fast path, and by mapped files
        self.headroom = Headroom()
        self.eager_loss = 0  # bytes that the user's loss has taken between the passes, with no plan
        self.planned_beside = 0  # what `unplanned` was as the current plan began
        self._outgrown_by = 0
        self.growth = 0  # bytes that the calls of the last plan take in plain PyTorch
        self.has_fitted = False  # a step has been completed within this budget
        self.steps = 0  # that have been completed
        self.log: StepLog | None = None  # of a step that is profiled
        self.drops_outputs = False  # before its backward pass, the last step's user did
        self.program: Program | None = None
        self.executor: Executor | None = None
        self.tiling: tuple[TiledProgram, Tiling] | None = None
        self.sharing: SharedPlanning | None = None  # if other ranks run the same plans
        self.wrappers: WeakSet[Wrapper] = WeakSet()  # of its backward passes
        self._plan_log, self.plan_cache = PlanLog(), PlanCache()
        self._call: CallKey | None = None  # that is being recorded
        self._resident: ResidentBytes | None = None
        self._undo: Callable[[bool], None] | None = None  # of a plan that runs on speculation
        self._is_alone, self._refusals_learnt = False, 0

    def share_plans(self, sharing: SharedPlanning, op_runner: Callable[..., OpRunner]) -> None:
        """From now on, other ranks run the same plans, and `op_runner` runs this one's part."""
        self.sharing = sharing
        self.costs.stop_timing_tiles()
        self._op_runner = op_runner(self.machine, self.costs, self.tracker, self.page_store)

    def free_memory_with(self, free_memory: Callable[[bool], bool]) -> None:
        self.free_memory = free_memory

    def record_passes_with(self, record_pass: Callable[[Pass, Reach], Any]) -> None:
        self.record_pass = record_pass

    def reserve(self, nbytes: int) -> None:
        """Counts so many bytes from now on that no plan knows of."""
        self.reserved = nbytes

    def note_eager_loss(self, nbytes: int) -> None:
        self.eager_loss = nbytes

    def keep_free(self, headroom: Headroom) -> None:
        self.headroom = headroom

    def has_outgrown(self, unplanned: int) -> bool:
        """Returns whether more is taken besides a plan than the `unplanned` that it counted on."""
        if has_outgrown := self.unplanned > unplanned:
            self._outgrown_by = self.tape.live_elsewhere()
        return has_outgrown

    def take_outgrowth(self) -> int:
        """Returns the bytes of the live tensors that have outgrown a plan, and forgets them."""
        nbytes, self._outgrown_by = self._outgrown_by, 0
        return nbytes

    @property
    def unplanned(self) -> int:
        """The bytes that plans leave to others. It is rounded, so that steps share their plans."""
        live, unit = max(self.tape.live_elsewhere(), self.headroom.kept), self.planning.slack
        return self.reserved + (-(-live // unit) * unit if live > unit else 0)

    def start_log(self) -> None:
        self.log = self.log or StepLog(self.machine)

    def note_backward(self) -> None:
        """Learns, as a backward pass begins, whether the user keeps outputs until then."""
        self.drops_outputs = not self.tape.keeps_spare_outputs()

    def note_fitted(self) -> None:
        self.has_fitted = True

    def count_step(self) -> None:
        self.steps += 1
        self.machine.allocator.end_step()

    def end_step(self) -> StepStats:
        """Ends the step of all its parts but the tape, and returns its statistics."""
        if self.log:
            self.log.close()
            self.log = None
        self.costs.end_step()
        self.planning.end_step()
        self.progress.stop()
        self.tracker.stats.count(split=self.tape.take_split_regions())
        waited = sum(self.tape.waits)
        self.tape.waits.clear()
        return self.tracker.end_step(waited)

    def expect(self, call: CallKey | None) -> None:
        """Says which stretch of a call is being recorded, if any."""
        self._call = call

    def alone(self) -> AbstractContextManager[None]:
        """Plans without the other ranks, for work on weights that not every rank may do."""
        return temporarily(self, "_is_alone", True)

    @property
    def _shares(self) -> bool:
        return bool(self.sharing) and not self._is_alone

    @property
    def is_tiling(self) -> bool:
        return bool(self.tiling) or self.tape.is_tiled

    def count_persistent(self) -> None:
        self.persistent = self._count(self.tape.slots)
        self.tape.note_weights(self.persistent.weights)
        self.planning.note_overhead(self.machine.allocator.overhead(self.persistent.addresses))

    def open_tracker(self, extra: int = 0) -> None:
        self.make_room()
        self._open_tracker(extra)

    def reopen_tracker(self, extra: int) -> None:
        """Opens the tracker between two nodes, as a backward pass may after each of many calls."""
        if not (self.executor and self.program) or self.tape.is_paging:
            return self.open_tracker(extra)
        if not self._resident:
            self._resident = ResidentBytes(self.tape, self.executor, self.program.activations)
        self.count_persistent()
        counted = self.off_tape() + self._resident.count() + extra
        return self.tracker.open(counted, self.planning.budget, self.planning.limit is not None)

    def _open_tracker(self, extra: int = 0) -> None:
        ceiling = budget = self.planning.budget
        if self.tape.is_paging and self.machine.backend.shares_ram:
            # Pages fill all that they may, so the margin is left to the recording itself.
            ceiling -= (budget - self.planning.capacity) * 3 // 4
        self.tracker.open(self.in_memory() + extra, ceiling, capped=self.planning.limit is not None)

    def off_tape(self) -> int:
        """Returns the bytes in memory that the budget covers, and the tape does not count."""
        return self.persistent.present + self.reserved + self.tape.live_elsewhere()

    def in_memory(self) -> int:
        return self.off_tape() + self.tape.in_memory()

    def room(self) -> int:
        """Returns the bytes that a plan could fill besides what is in memory now."""
        return self._inputs(PlanRequest()).free - self.tape.in_memory() + self.tape.archive.nbytes

    def make_room(self, nbytes: int = 0) -> None:
        """Pages fill whatever room a plan leaves, and something new may need it."""
        self.count_persistent()
        if self.tape.is_paging:
            if not self.executor and self.tape.take_partial_read():
                # They would take the place of weights that every token needs.
                written = self.page_store.evict(pages=experts.read_in_parts(self.tape))
                self.tracker.stats.count(offloaded=written)
            needed = (
                self.in_memory() + self.tape.lingering() + self.persistent.state_to_come + nbytes
            )
            self.tracker.stats.count(
                offloaded=self.page_store.evict(needed - self.planning.capacity)
            )
            if nbytes:
                self.tracker.limit_idle_memory(max(nbytes, self.planning.budget - self.in_memory()))

    def start(self, request: PlanRequest, mode: PlanMode = PlanMode.ANY) -> bool:
        """Makes a new plan the current one. Returns False if there is none within the budget."""
        if self.tape.update:  # it shares no plan with tiles, and none that is over the budget
            if mode is not PlanMode.TILED and self._start(request, PlanMode.WHOLE):
                return True
            self.finish_update()
        return self._start(request, mode)

    def finish_update(self) -> None:
        """Runs what is left of a deferred update, and no other kernel."""
        self.stop()
        self.tape.catch_up()
        self.tape.prune()
        self.make_room()
        count = self.tape.put_update_first()
        inputs = self._inputs(PlanRequest(SyncPoint("the end of the update"), kernels=count), True)
        with self.progress.planning(), fewer_collections():
            if count == len(self.tape.kernels):
                choice = self.plan_cache.choose(choose_untiled, inputs, None)
            else:
                choice = choose_untiled(inputs)
            choice = choice or choose_least_untiled(inputs)
        self.begin(choice, choice.program.kernels[:count])
        try:
            self.advance(choice.program.sync_point)
        finally:
            self.stop()

    def _start(self, request: PlanRequest, mode: PlanMode) -> bool:
        self.stop()
        self.tape.prune()
        self.make_room()
        with self.progress.planning(), fewer_collections():
            choice = self._choose(request, mode)
        if choice:
            self._warn_of_bookkeeping(request, choice)
            self.commit(choice)
            self.begin(choice, choice.program.kernels)
        return bool(choice)

    def _choose(self, request: PlanRequest, mode: PlanMode) -> Choice | None:
        """Frees what each kind of plan needs freed, and asks for them in turn."""
        must_run, may_tile = mode in _FORCED, mode not in _UNTILED
        must_tile = self._has_tiles_to_share() or self.tape.is_tiled or self._is_too_wide()
        may_be_whole = not (mode is PlanMode.TILED or must_tile)
        inputs = self._inputs(request, must_run)

        def cached(choose: Callable[[PlanInputs], Choice | None]) -> Choice | None:
            if self.may_cache(is_tiled=choose is choose_tiled):
                return self.plan_cache.choose(choose, inputs, self._call)
            return choose(inputs)

        if may_be_whole and may_tile and self.planning.limit is None:
            self.evict_for_tiles()
            may_be_whole = not tiles_take_less(inputs)
        if may_be_whole:
            choice = cached(choose_untiled)
            if not choice and self.machine.forget_full_disk():
                choice = choose_untiled(inputs)
            if choice:
                return choice
        if may_tile:
            self.evict_for_tiles()
            if choice := cached(choose_tiled):
                return choose_tiled(inputs) if self._tune(choice) else choice
        return choose_least_untiled(inputs) if must_run and may_be_whole else None

    def may_cache(self, is_tiled: bool) -> bool:
        """Returns False where ranks choose together, or timings need the program itself."""
        return not (self.sharing or self.log or (is_tiled and self._is_tuning_due()))

    def _inputs(self, request: PlanRequest, must_run: bool = False) -> PlanInputs:
        if self.tape.pinned:
            request = replace(request, pinned=request.pinned | self.tape.pinned)
        persistent, lingering = self.persistent, self.tape.lingering()
        state = persistent.state + persistent.state_to_come + self.unplanned
        if archive := self.tape.archive:  # rounded up, so that several calls share a plan
            unit = max(1, self.planning.capacity // _ARCHIVE_STEPS * bool(self._call))
            state += -(-(archive.nbytes + archive.seeds) // unit) * unit
        extra = ExtraMemory(
            state, persistent.optimizer_workspace, lingering, self.drops_outputs, self.headroom.loss
        )
        planners = self.costs, self.planning, self.tiler, self.machine.backend.shares_ram
        sharing = self.sharing if self._shares else None
        return PlanInputs(self.tape, request, extra, *planners, must_run, self.has_fitted, sharing)

    def current_inputs(self, request: PlanRequest, recounts: bool = True) -> PlanInputs:
        """Returns what a plan for this request would be chosen by. It moves nothing."""
        self.tape.prune()
        if recounts:
            self.count_persistent()
        return self._inputs(request)

    def evict_for_tiles(self) -> None:
        """Evicts all pages, so that each step starts alike, and has one plan."""
        if "tile" in self.planning.methods:
            self.tracker.stats.count(offloaded=self.page_store.evict())

    def _is_tuning_due(self) -> bool:
        return self.costs.times_tiles and self.steps >= WARM and not self.tape.is_tiled

    def _tune(self, choice: Choice) -> bool:
        """Ends the timing of tiles once it is due. Returns whether plans now follow the timings."""
        assert choice.tiling
        if not self._is_tuning_due():
            return False
        self.costs.stop_timing_tiles()
        timings = self._timings(len(choice.program.activations))
        capacity, has_budget = self.planning.capacity, self.planning.limit is not None
        return has_budget and self.tiler.tune(choice.tiling[0], timings, capacity)

    def _warn_of_bookkeeping(self, request: PlanRequest, choice: Choice) -> None:
        """Warns if the step's records leave too little room. A refusal would not free them."""
        overhead, budget = self._inputs(request).bookkeeping(choice.program), self.planning.limit
        if overhead and budget and overhead + choice.plan.planned_peak > budget:
            warnings.warn(
                f"The records of this step's {len(choice.program.graph.ops)} ops take about "
                f"{format_bytes(overhead)}, so it may go over its {format_bytes(budget)}. "
                "Raise the budget by that much, or run fewer ops before each backward pass.",
                BudgetWarning,
                stacklevel=1,
            )

    def commit(self, choice: Choice) -> None:
        """Makes a plan's kernels the tape's, and its work final."""
        self._undo = None
        if choice.tiling:
            self.tiler.install(*choice.tiling)

    def begin(
        self, choice: Choice, kernels: Sequence[Any], undo: Callable[[bool], None] | None = None
    ) -> None:
        """Makes a plan the current one. `kernels` are those of its ops, or stand for them.

        If it stops before `commit`, `undo` is called with whether any of it has run.
        """
        self._undo, self.planned_beside = undo, self.unplanned
        (program, plan, plain, tiling), planning = choice, self.planning
        if tiling:
            plan = replace(plan, untiled_peak=plain)
        if self._call:
            self.growth = plain - planning.capacity + self._inputs(PlanRequest()).free
        if planning.limit is None:
            planning.rise_to(plan.planned_peak)
        self._plan_log.note(choice.plan, program.graph, planning.capacity)
        self.program, self.tiling = program, tiling
        hooks = self._run_op, self._before_allocating
        parts = plan, program.activations, self.machine.backings, *hooks
        self.executor = self._logged(LoggedExecutor(*parts)) if self.log else Executor(*parts)
        peak = plan.planned_peak
        if tiling:
            peak = self._op_runner.growths.begin(tiling[1], program.sync_point)
        self.tracker.stats.expect(
            plain + self.persistent.pages_to_come, peak, program.drops_outputs
        )
        if planning.limit is None and self.tracker.is_open:
            self._open_tracker()  # the budget may have risen
        if self.tracker.is_open:
            is_within = plan.planned_peak <= planning.ceiling
            self.machine.allocator.expect(plan.planned_peak, capped=is_within)
        if tiling:
            self.workspaces.end()
        else:
            self.workspaces.begin(plan, kernels, planning.capacity)

    def _logged(self, executor: LoggedExecutor) -> Executor:
        assert self.log
        plan, timings = executor.plan, self._timings(0)
        predict = timings.pricing(*self.tiling) if self.tiling else lambda: plan
        self.log.follow(executor, predict, timings.device, self.in_memory())
        return executor

    def _timings(self, buffers: int) -> Timings:
        return Timings(self.costs.seconds(), self.costs.device(buffers))

    def _is_too_wide(self) -> bool:
        return self.tiler.must_cut(self.machine.backend.most_elements)

    def _has_tiles_to_share(self) -> bool:
        if not (self.sharing and self._shares):
            return False
        self.tiler.refine(self.sharing.grain_for(self.tape.pending()))
        return self.tiler.has_work()

    def restore_calls(self) -> None:
        """Puts archived calls on the tape again, while the user has control."""
        self.stop()
        self.tape.resume()
        self.tape.restore()
        self.tape.pause(with_stand_ins=True)

    def whole(self, request: PlanRequest) -> Program:
        """Returns the step as plain PyTorch runs it."""
        return self.current_inputs(request).without_lingering().program()

    def unpaged(self, request: PlanRequest) -> TiledProgram | None:
        """Returns a first step in tiles, if its loops can be replayed until paging begins."""
        if self.has_fitted or self.tape.is_paging or not self.costs.device(0).asynchronous:
            return None
        return self._inputs(request).without_lingering().tiled()

    def refusal(
        self,
        request: PlanRequest,
        unseen: str | None,
        deferring: PlanRequest | None = None,
        unpaged: TiledProgram | None = None,
    ) -> BudgetError:
        """Returns why there is no plan. `deferring` has stand-ins for large outputs."""
        with self.progress.planning(), fewer_collections():
            inputs = self._inputs(request).without_lingering()
            # The budget that it names must also work for a model that is fitted afresh.
            programs = [inputs.program(measured) for measured in (True, False)]
            graphs = set() if self.tape.is_tiled else {program.graph for program in programs}
            device = inputs.device(programs[0])
            self.evict_for_tiles()
            tiled = (inputs := replace(inputs, request=deferring or request)).tiled()
            least = disk = None
            if tiled:
                its_device = inputs.device(tiled.program)
                least = self.tiler.least_of(tiled, its_device)
                disk = self.tiler.enough_disk(tiled, its_device)
            if least and tiled and tiled.flow.heavy and not self._shares:
                least = self._with_whole_pages(least, inputs)
            if least and unpaged and not self._shares:
                least = self.tiler.with_replays(least, unpaged, inputs.device(unpaged.program))
            return refusal(graphs, least, device, self.planning, unseen, bool(tiled), disk)

    def _with_whole_pages(self, least: LeastTiling, inputs: PlanInputs) -> LeastTiling:
        """Returns `least` with a lower peak, if a budget that streams no page can do with less."""
        roomy = AT_ONCE * max(slot.value.nbytes for slot in self.tape.pages())
        planning = self.planning.with_capacity(roomy)
        tiler = Tiler(self.tape, planning, self.machine.backend.is_virtual)
        if roomy >= least.peak or not (tiled := replace(inputs, tiler=tiler).tiled()):
            return least
        tiling = tiler.least(tiled, inputs.device(tiled.program))
        peak = tiling.plan.planned_peak + tiled.fresh_gradients if tiling else least.peak
        return least._replace(peak=min(least.peak, max(roomy, peak)))

    def advance(self, op: int) -> None:
        assert self.executor
        with settings.bare(), self.learning_from_refusals():
            self.executor.advance(op)
        self._before(op)

    def run_to(self, sync_point: SyncPoint) -> None:
        """Runs the current plan up to its sync point, and makes room for the gradients to come."""
        assert self.program
        self.advance(self.program.sync_point)
        if self.tiling:
            graph = self.tiling[1].plan.graph
            outputs = (graph.buffers[b] for b in graph.ops[self.program.sync_point].writes)
            with settings.bare():
                self._op_runner.complete(self.tiling[0], graph.ops[self.program.sync_point].reads)
            self._materialize(sync_point, [output.overwrites is None for output in outputs])
            for kernel in self.tape.kernels:  # or nothing has needed it yet
                kernel.done = True
            self.page_store.settle()
            return
        self._materialize(sync_point)
        if self.program.loss >= 0:
            self.advance(self.program.loss)

    def flush_without_plan(self, sync_point: SyncPoint) -> bool:
        """Runs the waiting kernels in order, if there is room for all that they make."""
        self.stop()
        self.tape.prune()
        if self._shares:  # each rank would decide this for itself
            return False
        pending = self.tape.pending()
        growth = growth_in_order(pending, sync_point, self.costs.measured)
        if growth is None or self._is_too_wide():
            return False
        growth += sum(it.value.nbytes for it in filter(self.tape.must_keep, sync_point.materialize))
        peak = self.in_memory() + self.tape.lingering() + self.persistent.state_to_come + growth
        if peak > self.planning.capacity:
            return False
        self.tracker.stats.expect(0, peak)
        self.machine.allocator.before_op(growth)
        with settings.bare(), self.learning_from_refusals():
            for kernel in pending:
                interrupts.deliver()
                with self.log.unplanned(kernel, self.costs) if self.log else nullcontext():
                    self._op_runner.run(kernel)
        self._materialize(sync_point)
        return True

    def _materialize(self, sync_point: SyncPoint, copied: Sequence[bool] = ()) -> None:
        with settings.bare():
            for slot, keep in zip_longest(sync_point.materialize, copied, fillvalue=False):
                self.tape.materialize(slot, keep)  # type: ignore[arg-type]

    def _before(self, index: int) -> None:
        assert self.executor
        interrupts.deliver()
        plan = self.executor.plan
        op = plan.graph.ops[index]
        self.progress.show(self.executor.cursor, len(plan.steps))
        made = sum(plan.graph.buffers[buffer].nbytes for buffer in op.writes)
        nbytes = op.workspace + made * (op.phase is not Phase.RETURN)
        self._before_allocating(nbytes)
        self.machine.allocator.before_op(nbytes)

    def _run_op(self, index: int) -> None:
        assert self.program
        self._before(index)
        if self.tiling:
            tiled, tiling = self.tiling
            with tiled.without_duplicates(tiling.items[index], tiling.plan.graph.ops[index].writes):
                self._op_runner.run_tiled(tiled, tiling, index)
        else:
            with self.workspaces.applied(kernel := self.program.kernels[index]):
                self._op_runner.run(kernel)

    def learn_from_excess(self) -> None:
        """If this step went over, and no op's measurement explains it, the next leaves room."""
        self.tracker.close()
        stats, planning = self.tracker.stats, self.planning
        if planning.limit is None or stats.measured_peak <= planning.limit:
            return
        is_explained = stats.planned_peak + self.costs.worst_error > planning.budget
        if planning.repeatable:
            # Rounded, since the last bytes of a peak depend on the timing of other threads.
            planning.leave_free(1 << (stats.measured_peak - planning.budget + MiB).bit_length())
        elif stats.tiles > 1:
            if not self.costs.correct_tiles():
                self.tiler.leave_free(stats.measured_peak - planning.capacity)
        elif stats.planned_peak and not (is_explained or stats.needed_no_plan):
            planning.back_off(stats.measured_peak - max(stats.planned_peak, planning.capacity))

    @contextmanager
    def learning_from_refusals(self) -> Iterator[None]:
        """If the allocator's cap ends this work, the next step is planned with more room."""
        allocator = self.machine.allocator
        before = allocator.refusals()
        try:
            yield
        except OutOfMemoryError:
            if allocator.refusals() > max(before, self._refusals_learnt) and not self.costs.fail():
                self.planning.back_off()
            self._refusals_learnt = allocator.refusals()
            raise

    def _before_allocating(self, nbytes: int) -> None:
        if self.executor and self.machine.allocator.is_fragmented(nbytes):
            with settings.bare():
                self.machine.allocator.compact(self.executor.movable())

    def stop(self) -> None:
        if self.executor:
            self.executor.stop()
            self.tracker.stats.count(offloaded=self.executor.bytes_stored)
        if undo := self._undo:
            self._undo = None
            undo(bool(self.executor and self.executor.cursor))
        if self.tiling:
            self.page_store.settle()
        self.program = self.executor = self.tiling = self._resident = None
