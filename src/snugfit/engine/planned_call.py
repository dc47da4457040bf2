"""One call of a model under a plan: it follows a trace, or else is recorded, planned and run."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import filterfalse
from typing import Any, NamedTuple

import torch
from torch import Tensor

from snugfit._torch import autograd, profiling
from snugfit._torch.dispatch import no_torch_function
from snugfit._torch.modes import count_modes
from snugfit._torch.tensors import storage_key
from snugfit.capture.backward_inference import Node
from snugfit.capture.call import infer_backward, record, recording, results_with_graphs
from snugfit.capture.derivatives import Derivative
from snugfit.capture.model_state import ModelState
from snugfit.capture.op_log import OpLog
from snugfit.capture.program import PlanRequest
from snugfit.capture.recorder import Recorder
from snugfit.capture.rollback import Rollback
from snugfit.capture.sharing import possibly_shared
from snugfit.capture.signature import Signature
from snugfit.capture.sources import is_source, resident_bytes
from snugfit.capture.stand_in import Owner
from snugfit.capture.tape import SyncPoint
from snugfit.capture.tensors import is_ordinary, tensors_in
from snugfit.engine import archiving, outputs
from snugfit.engine.driver import Driver, PlanMode
from snugfit.engine.footprint import Footprint
from snugfit.engine.phases import Phases
from snugfit.engine.plan_cache import CallKey
from snugfit.engine.protocols import Paging
from snugfit.engine.references import References
from snugfit.engine.speculator import Speculator
from snugfit.engine.step_cache import Recorded
from snugfit.engine.transaction import Transaction
from snugfit.engine.warm.recording import Memory, Recording, Transcriber, obstacle
from snugfit.engine.warm.step import WarmStep
from snugfit.errors import BudgetError, SourceError, SpillError

Nodes = list[tuple[Node, Derivative]]


class Scope(NamedTuple):
    """What all calls under one budget share."""

    driver: Driver
    footprint: Footprint
    phases: Phases
    paging: Paging
    owner: Owner  # of stand-ins
    agree: Callable[[], None]  # tells the other ranks that a call fits, and raises their errors

    def flush(
        self, sync_point: SyncPoint, unseen: str | None = None, must_run: bool = False
    ) -> None:
        """Plans what is on the tape, and runs it up to the sync point."""
        request, tape = PlanRequest(sync_point), self.driver.tape
        if tape.archive.movable and not self.driver.start(request, PlanMode.WHOLE):
            tape.restore()
        while not self.driver.start(request, PlanMode.FORCED if must_run else PlanMode.ANY):
            if tape.archive:
                tape.restore()
            elif not self.driver.free_memory(False):
                raise self.driver.refusal(request, unseen)
        self.driver.run_to(sync_point)


class Request(NamedTuple):
    """What kind of call is to be planned."""

    model: ModelState
    signature: Signature | None = None
    unseen: str | None = None  # why more of the step may follow
    must_run: bool = False  # it is never refused
    is_tensor_code: bool = False  # and no call of a module
    differentiates: bool = False  # it is a backward pass that builds a graph
    is_sharded: bool = False  # FSDP frees its weights, so it follows no trace and no cached plan


class PlannedCall:
    def __init__(self, scope: Scope, request: Request) -> None:
        self._scope, self._driver, self._phases = scope, scope.driver, scope.phases
        self._tape, self._steps = scope.driver.tape, scope.phases.steps
        self._request, self._model, self._signature = request, request.model, request.signature
        self._unseen, self._must_run = request.unseen, request.must_run
        self._speculator, self._has_branched = Speculator(scope.driver, None), False
        self._before = 0  # the bytes that are taken as it begins, or that the optimizer will take
        self._input_bytes = 0
        self._recorder: Recorder | None = None
        self._results: list[weakref.ref[Tensor]] = []  # a backward pass may start from these
        self.counters: list[tuple[int, str]] = []  # attributes that the call has counted up

    def run(self, function: Callable[[], Any]) -> Any:
        """Records a function as a part of the call, which has to be `opened`."""
        assert self._recorder
        # A checkpointed region has to see the same saves when it runs again.
        is_checkpointed = self._request.is_tensor_code and autograd.is_checkpointing()
        saver = None if is_checkpointed else self._phases.saver
        if self._request.is_tensor_code and autograd.is_in_function():
            self._recorder.origins.include(autograd.next_sequence() - 1)
        result = record(function, self._recorder, saver, self._phases.warm)
        self._results += map(weakref.ref, tensors_in(result))
        return result

    def add_inputs(self, tensors: list[Tensor]) -> None:
        """Counts and guards the operands of a function that is about to `run`."""
        tape = self._tape
        with no_torch_function():
            keys = {storage_key(it): it for it in tensors if is_ordinary(it)}
            new = [it for key, it in keys.items() if key not in tape.held and tape.is_ready(it)]
            tape.note_aliases(tape.aliased | possibly_shared(self._model, new, tape.slots))
            tape.hold_inputs(it for it in new if storage_key(it) not in tape.weights)

    @contextmanager
    def opened(self, inputs: Sequence[Any]) -> Iterator[None]:
        """Spans the call, which is planned and run at its end. Enter it in the phase `WORKING`."""
        driver, tape, steps = self._driver, self._tape, self._steps
        given = list(filterfalse(is_source, inputs))
        may_archive = not (self._must_run or self._request.differentiates)
        if len(steps.calls) >= archiving.PLANNED_TOGETHER and may_archive:
            archiving.archive_earlier_calls(driver, len(steps.calls), given)
        tape.note_aliases(possibly_shared(self._model, given, tape.slots))
        if not self._must_run:
            tape.drop_void_snapshots()
        rollback = Rollback(self._model, tape.device)
        self._scope.paging.on_adoption(rollback.note_data)
        if driver.machine.backend.shares_ram:
            steps.reserve_for_sources(sum(map(resident_bytes, inputs)))
        self._phases.eager.hand_over()
        driver.reserve(self._phases.eager.held + steps.for_sources)
        if tape.is_paging:  # gradients that the user has dropped may still be in memory
            tape.prune()
        held = set(tape.held)
        with Transaction(driver, *given, rollback=rollback) as transaction:
            self._input_bytes = sum(it.nbytes for key, it in tape.held.items() if key not in held)
            with self._scope.footprint.knowing(self._model):
                driver.open_tracker()
            standing = driver.persistent.present + driver.persistent.state_to_come
            self._before = driver.tracker.counted + driver.persistent.state_to_come
            memory, unplanned = self._memory(), driver.unplanned
            recorder, log = self._new_recorder(memory)
            self._recorder, warm, nodes = recorder, self._phases.warm, []
            try:
                with recording(recorder, self._phases.saver, log):
                    yield
            except BaseException as error:
                self._phases.leave_trace("an exception")
                if _is_users(error) and self._salvage():
                    transaction.commit()
                raise
            finally:
                self._recorder = None
            traced: Recording | str | None = None
            live = tape.live_elsewhere()
            if warm := self._phases.warm:
                graph = self._end_warm(warm)
            else:
                nodes = self._deliver(recorder)
                graph, live = nodes[-1][1] if nodes else None, min(live, driver.planned_beside)
                if log and memory:  # its plan may have had to free some of what was there
                    state = memory.state - unplanned + driver.planned_beside
                    memory = memory._replace(state=state, loss=driver.headroom.loss)
                    traced = self._recording(log, nodes, recorder, memory)
                self._phases.backward.attach(nodes)
            transaction.commit()
        # A new counter changes the signature, so the next call is recorded, and finds it.
        self.counters = [] if warm else rollback.counters()
        # A call that began warm has not had its references counted.
        signature = None if recorder.began_warm else self._signature
        node = weakref.ref(graph) if graph else None
        runs_python = bool(recorder.origins.foreign) or any(it.runs_python for _, it in nodes)
        facts = self._has_branched, node, traced, self._request.differentiates, runs_python
        steps.calls.append(
            Recorded(signature, standing, live, *facts, self._request.is_tensor_code)
        )

    def _memory(self) -> Memory | None:
        """Returns None unless the call is all of its step so far, as a warm one has to be."""
        driver, tape = self._driver, self._tape
        is_first = not (self._steps.calls or tape.kernels or tape.saves or driver.reserved)
        is_first &= not tape.update
        is_observed = driver.log or profiling.is_on() or count_modes()
        if not (self._signature and is_first) or is_observed or self._request.is_sharded:
            return None
        persistent = driver.persistent
        weights = sum(persistent.weights.values())
        state = persistent.state + persistent.state_to_come + driver.unplanned
        stand_ins = (slot.value for slot in tape.slots.values() if not slot.is_page)
        state += sum(it.nbytes for it in stand_ins if it.storage is not None and not it.external)
        inputs = sum(held.nbytes for held in tape.held.values())
        workspace = persistent.optimizer_workspace or 0
        return Memory(weights, state, workspace, inputs, tape.lingering(), driver.headroom.loss)

    def _new_recorder(self, memory: Memory | None) -> tuple[Recorder, OpLog | None]:
        tape, traces, signature = self._tape, self._steps.traces, self._signature
        trace = traces.find(signature, memory) if signature and memory else None
        # References tell whether the call could run eagerly.
        could_be_eager = bool(signature) and not (trace or tape.is_paging)
        enough = (self._driver.planning.capacity + 1 - self._before) * could_be_eager
        self._sites = References(*self._model.roots, tape=tape, enough=enough)
        recorder = partial(Recorder, tape, self._sites, self._flush)
        if trace:
            weights = self._model.parameters
            return self._phases.follow(trace, weights, lambda it: recorder(it.pack, warm=it)), None
        log = OpLog() if signature and memory and traces.wants(signature) else None
        self._speculator = Speculator(self._driver, self._key())
        return recorder(self._phases.saver.pack, log=log, speculator=self._speculator), log

    def _key(self) -> CallKey | None:
        earlier, signature = (
            min(len(self._steps.calls), archiving.PLANNED_TOGETHER),
            self._signature,
        )
        if self._must_run or self._request.is_tensor_code or self._request.is_sharded:
            return None
        if not signature:
            return CallKey((torch.is_grad_enabled(), earlier), 0, ())
        return CallKey((signature.kind, earlier), 0, signature.sizes)

    def _flush(self, sync_point: SyncPoint) -> None:
        self._has_branched |= sync_point.branches
        if self._speculator.confirm(PlanRequest(sync_point)):
            self._driver.run_to(sync_point)
        else:
            self._speculator.squash(f"it needs data for {sync_point.name}")
            self._scope.paging.take_back()
            if not self._driver.flush_without_plan(sync_point):
                why = "the model looks at its data there, so " * sync_point.branches
                why += "later layers have not been seen"
                self._scope.flush(sync_point, why, self._must_run)
        self._speculator.pass_sync_point()
        self._driver.progress.erase()

    def _salvage(self) -> bool:
        """Gives what came before the model's own exception its effect, as in plain PyTorch."""
        try:
            kept = tuple(slot for slot in self._tape.visible() if not slot.deferred)
            self._scope.flush(SyncPoint("an exception", materialize=kept))
            self._driver.stop()
        except Exception:
            return False  # the user's exception is the one to report
        return True

    def _end_warm(self, warm: WarmStep) -> object:
        try:
            self._scope.agree()
        except BaseException:
            self._phases.leave_trace("another rank has failed")
            raise
        graph = warm.await_backward()
        self._phases.end_warm_call()
        return graph

    def _deliver(self, recorder: Recorder) -> Nodes:
        driver, saver = self._driver, self._phases.saver
        self._tape.catch_up()
        self._scope.paging.take_back()
        roots = results_with_graphs([ref() for ref in self._results], self._tape)
        nodes = infer_backward(saver, roots, recorder.origins)
        del roots
        driver.tracker.stats.note_peaks(referenced=self._before + self._sites.most())
        branches = "the model branches on its data, and other data may need more"
        unseen = branches if self._has_branched else self._unseen
        # The next op may drop this one's result, and the backward pass will be recorded anyway.
        is_one_op = self._request.is_tensor_code and self._must_run
        expected = [] if is_one_op else self._tape.expected()
        call = outputs.Call(nodes, expected, unseen, self._must_run, bool(self._unseen))
        self._scope.paging.claim_all()  # the call may have given a weight new data
        call = call._replace(
            speculator=self._speculator, is_tensor_code=self._request.is_tensor_code
        )
        if len(self._phases.eager):  # what they saved would fill all room for the next inputs
            call = call._replace(spare=self._input_bytes)
        outputs.deliver(driver, saver, call, self._scope.owner, self._scope.agree)
        return nodes

    def _recording(
        self, log: OpLog, nodes: Nodes, recorder: Recorder, memory: Memory
    ) -> Recording | str:
        """Returns the call for later ones to follow, or why they cannot."""
        program, executor = self._driver.program, self._driver.executor
        assert self._signature
        if self._driver.is_tiling or not (program and executor):
            return "it is tiled"
        if why := obstacle(log, self._tape, program, nodes):
            return why
        transcriber = Transcriber(log, self._tape, program, recorder.origins.first)
        return transcriber.recording(nodes, executor.plan, self._signature.sizes, memory)


def _is_users(error: BaseException) -> bool:
    is_ours = isinstance(error, BudgetError | SpillError | SourceError)
    return isinstance(error, Exception) and not is_ours
