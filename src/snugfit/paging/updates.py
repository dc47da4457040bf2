"""Records and runs work on pages outside a model's call: an optimizer's step, or one op."""

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

from torch.optim import Optimizer

from snugfit import system
from snugfit._torch.modes import is_recording
from snugfit.capture import lists, paged
from snugfit.capture.deferred_update import Chain, split_off
from snugfit.capture.program import PlanRequest
from snugfit.capture.row_updates import RowRecorder
from snugfit.capture.saving import Saver
from snugfit.capture.sites import Sites
from snugfit.capture.tape import SMALL, SyncPoint
from snugfit.capture.tensors import tensors_in
from snugfit.capture.values import Value
from snugfit.engine.driver import Driver, PlanMode
from snugfit.engine.transaction import Transaction
from snugfit.graph import Kind
from snugfit.paging.pager import Pager

Working = Callable[[bool], AbstractContextManager[None]]
_CHAINS_AT_ONCE = 2  # a larger one would leave no room for anything to overlap with it


def around_closure(
    around: Callable[[Callable[[], Any]], Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Returns the arguments of an optimizer's step, with `around` to call its closure, if any."""
    if args and callable(args[0]):
        return (functools.partial(around, args[0]), *args[1:]), kwargs
    if callable(kwargs.get("closure")):
        return args, kwargs | {"closure": functools.partial(around, kwargs["closure"])}
    return args, kwargs


def _counters(state: Any) -> dict[str, int]:
    """Returns the integers in a weight's state, since some optimizers count steps in Python."""
    return {k: n for k, n in state.items() if type(n) is int} if isinstance(state, dict) else {}


class Updates:
    def __init__(
        self,
        driver: Driver,
        saver: Saver,
        pager: Pager,
        working: Working,
        may_defer: Callable[[], bool] = lambda: False,
    ) -> None:
        """`working` is told whether the work belongs to a step, and counts towards its budget.
        `may_defer` says whether the next forward pass is likely to have room for an update."""
        self._may_defer = may_defer
        self._driver, self._saver, self._pager, self._working = driver, saver, pager, working
        self._tape = driver.tape
        self._has_written = self._has_failed = False

    def run(self, function: Callable[[], Any], makes_pages: bool) -> Any:
        """Runs a function of pages. Its operands and results are the user's, outside the budget."""
        with self._recording(None):
            result = function()
            for tensor in tensors_in(result) if makes_pages else ():
                self._pager.registration.claim(tensor)
            return result

    def step(
        self, optimizer: Optimizer, step: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
        """Runs an optimizer's step. A closure is user code, so it runs between two recordings."""
        if is_recording():  # from a hook in a backward pass
            return step(*args, **kwargs)
        stack = ExitStack()

        def record() -> None:
            weights = (weight for group in optimizer.param_groups for weight in group["params"])
            # With the weights of another fitted model, each op goes to its own owner.
            if self._pager.is_on and {*map(paged.owner_of, weights)} <= {None, self._pager.pages}:
                stack.enter_context(self._recording(optimizer))

        def unrecorded(closure: Callable[[], Any]) -> Any:
            stack.close()
            loss = closure()
            record()
            return loss

        args, kwargs = around_closure(unrecorded, args, kwargs)
        with stack:
            record()
            return step(*args, **kwargs)

    @contextmanager
    def _recording(self, optimizer: Optimizer | None) -> Iterator[None]:
        """Records an update. If user code raises, earlier ops take effect, as in plain PyTorch."""
        raised: list[BaseException] = []
        with self._working(bool(optimizer)), self._undone_on_error(optimizer):
            name = type(optimizer).__name__ if optimizer else None
            flush, saver = functools.partial(self._flush, name), self._saver
            recorder = RowRecorder(
                self._driver.planning.capacity, self._tape, Sites(), flush, saver.pack
            )
            with saver.while_recording(), recorder.recording(), recorder:
                try:
                    yield
                except BaseException as error:
                    if self._has_failed:
                        raise
                    raised.append(error)
            self._finish(name)
        if raised:
            raise raised.pop()

    def _finish(self, optimizer: str | None) -> None:
        tape = self._tape
        # What outlasts a step is state, even if a wrapped optimizer keeps it.
        for slot in tape.visible() if optimizer else ():
            for tensor in () if slot.deferred else slot.placeholders():
                self._pager.registration.claim(tensor)
        results = tuple(slot for slot in tape.visible() if not slot.deferred)
        if results or tape.pending():
            end = SyncPoint("the end of the update", materialize=results)
            self._run_pending(optimizer, end, may_defer=bool(optimizer) and self._may_defer())

    @contextmanager
    def _undone_on_error(self, optimizer: Optimizer | None) -> Iterator[None]:
        """Rolls back as much as it can of an update that could not be planned or run."""
        driver, tape, state = self._driver, self._tape, optimizer.state if optimizer else {}
        if optimizer:
            self._pager.review(trains=True)
        counters = {weight: _counters(table) for weight, table in state.items() if table}
        self._has_written = self._has_failed = False
        try:
            with tape.holding_no_more(), Transaction(driver) as transaction:
                yield
                driver.stop()
                transaction.commit()
        except BaseException as error:
            if optimizer and self._has_written:
                error.add_note("Some parameters may have been updated, and others not.")
            for weight in state.keys() - counters.keys():
                del state[weight]  # it may never have been computed
            for weight, numbers in () if self._has_written else counters.items():
                state[weight].update(numbers) if numbers else None
            raise
        finally:
            driver.planning.grant(0)

    def _flush(self, optimizer: str | None, sync_point: SyncPoint) -> None:
        try:
            self._run_pending(optimizer, sync_point)
        except BaseException:
            self._has_failed = True
            raise

    def _run_pending(
        self, optimizer: str | None, sync_point: SyncPoint, may_defer: bool = False
    ) -> None:
        driver, tape, pending = self._driver, self._tape, self._tape.pending()
        if optimizer:
            self._pager.registration.claim_all()
        for kernel in pending:
            kernel.replayable = False  # what it starts from is about to change
            for change in (change for change in kernel.changes if change.snapshot):
                change.snapshot, change.old.gone = False, True
        done = tape.kernels[: len(tape.kernels) - len(pending)]
        tape.replace_kernels(done + lists.in_chains(pending))
        tape.prune()
        inputs = {v for kernel in pending for v in kernel.reads if v.kind is Kind.INPUT}
        driver.open_tracker()
        if not driver.flush_without_plan(sync_point):
            chains = self._split_off() if may_defer else []
            if not (chains and driver.flush_without_plan(sync_point)):
                if not driver.start(PlanRequest(sync_point), PlanMode.WHOLE):
                    self._plan_otherwise(optimizer, sync_point, inputs)
                self._has_written = True
                driver.run_to(sync_point)
            tape.update.add(chains)
        self._has_written = True
        for value in inputs:
            if value.nbytes > SMALL and value.storage is not None:
                system.let_go(value.storage)

    def _split_off(self) -> list[Chain]:
        """Takes the kernels off the tape that can wait for the next forward pass."""
        driver, tape = self._driver, self._tape
        if tape.saves or tape.is_tiled or any(kernel.done for kernel in tape.kernels):
            return []
        room = (driver.planning.capacity - driver.off_tape()) // _CHAINS_AT_ONCE
        chains = split_off(tape.kernels, [*tape.pages(), *tape.visible()], room)
        deferred = {kernel for chain in chains for kernel in chain.kernels}
        tape.replace_kernels(kernel for kernel in tape.kernels if kernel not in deferred)
        return chains

    def _plan_otherwise(
        self, optimizer: str | None, sync_point: SyncPoint, inputs: set[Value]
    ) -> None:
        driver, pending, request = self._driver, self._tape.pending(), PlanRequest(sync_point)
        if not optimizer:
            self._pager.registration.adopt_all()  # the user may have made some real meanwhile
            theirs = inputs.union(slot.value for slot in sync_point.materialize if not slot.is_page)
            driver.planning.grant(sum(value.nbytes for value in theirs))
            driver.open_tracker()
        if optimizer:
            driver.free_memory(False)  # of the tensors that the program keeps
        if driver.start(request, PlanMode.WHOLE) or driver.start(request, PlanMode.TILED):
            return
        if optimizer or any(c.old.kind is Kind.PAGED for kernel in pending for c in kernel.changes):
            error = driver.refusal(request, None)
            name = f"{optimizer}.step" if optimizer else pending[0].operator.name
            error.args = (f"{name} cannot be done piece by piece. {error}",)
            raise error
        driver.start(request, PlanMode.FORCED_WHOLE)  # the user has asked to see all of it
