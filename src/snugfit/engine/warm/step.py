"""One warm step. The C++ runs its ops, and asks this for transfers and for random state."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, UntypedStorage

from snugfit._torch import autograd, settings
from snugfit._torch.dispatch import no_torch_function
from snugfit._torch.engine_proxy import Pass, Reach, Wrapper
from snugfit._torch.tensors import key_of, storage_of
from snugfit.capture import aliases, interrupts, randomness
from snugfit.capture.backward_inference import Node
from snugfit.capture.guards import Guard
from snugfit.capture.model_state import gradients_of
from snugfit.capture.operators import Treatment, describe
from snugfit.capture.prediction import Prediction
from snugfit.capture.regions import region_of
from snugfit.capture.saving import Saver
from snugfit.capture.tape import SMALL
from snugfit.capture.tensors import Layout, bytes_by_storage, tensors_in
from snugfit.capture.values import Value
from snugfit.engine.driver import Driver
from snugfit.engine.warm import extension
from snugfit.engine.warm.recording import RecordedOp
from snugfit.engine.warm.trace import Trace
from snugfit.graph import Kind, Load, Store, Wait
from snugfit.runtime.executor import Cell, Executor

_TREATMENTS = {Treatment.METADATA: 1, Treatment.COMPOSITE: 2}  # as native/warm.cpp numbers them


class Owner(Protocol):
    def leave_trace(self, why: str, node: Node = None, gradients: Sequence[Any] = ()) -> None:
        """Hands the step over to the recorder. `node` is about to run, if in a backward pass."""

    def end_warm_step(self, trained: bool) -> None:
        """Ends a step whose backward pass is over, or whose graph has been dropped."""


class _Run(NamedTuple):
    """A kernel's run, as `WorkspaceLimits` sees it."""

    prediction: Prediction
    done: bool = False


class WarmStep:
    def __init__(
        self, trace: Trace, weights: list[Tensor], driver: Driver, saver: Saver, owner: Owner
    ) -> None:
        self.trace, self._driver, self._owner = trace, driver, owner
        tape, plan, allocator = driver.tape, trace.plan, driver.machine.allocator
        hooks = saver.pack, saver.unpack, interrupts.waiting, allocator.fragmentation_test()
        self.native = extension.load().Step(trace.native, tape.device, self, *hooks)
        self.native.classify(
            tape.weights, tape.held, (*tape.aliased, *tape.exposed, *aliases.addressed)
        )
        self.pack, self.unpack = self.native.pack, self.native.unpack
        self.is_following, self.has_returned = True, False
        self._weights, self._unplanned = weights, driver.unplanned
        self._but_gradients = driver.persistent.present
        if trace.recording.nodes:
            self._but_gradients -= self._gradient_bytes()
        self._outputs: list[Tensor] = []
        self.cells: dict[int, Value] = {}  # the pages, and the activations that have been stored
        self.draws: dict[int, randomness.Draw] = {}  # by op
        self.stored_copies: dict[int, Value] = {}  # by guard
        self._lacking: list[int] = []  # the guards that have no copy in memory
        self._moving: dict[int, tuple[int, ...]] = {}  # the buffers of each transfer under way
        self._add_pages()
        self.executor = Executor(
            plan,
            self.cells,
            driver.machine.backings,
            self._unexpected,
            self.make_room,
            _allocate_all,
        )
        plain = trace.plain_peak + driver.persistent.pages_to_come
        drops_outputs = trace.recording.saved_outputs is not None
        driver.tracker.stats.expect(plain, plan.planned_peak, drops_outputs)
        allocator.expect(plan.planned_peak, capped=True)
        if allocator.can_refuse:
            kernels: Any = [_Run(op.kernel.prediction) for op in trace.recording.ops if op.kernel]
            driver.workspaces.begin(plan, kernels, trace.capacity)

    def _add_pages(self) -> None:
        """Leaves those in memory that the plan starts with. Mostly, the last call has done that."""
        slots, pages = self._driver.tape.slots, self.trace.recording.pages
        self.cells |= {page.buffer: slots[page.key].value for page in pages}
        self.native.add_pages([page[:2] for page in pages])
        for page in pages:
            if not page.is_resident:
                self.cells[page.buffer].storage = None
        for buffer in (page.buffer for page in pages if page.is_resident):
            if (value := self.cells[buffer]).storage is None:
                value.storage = self._driver.page_store.read_part(value, 0, value.nbytes)
            self.native.put(buffer, key_of(value.storage))
            if value.copy and buffer in self.trace.moved_pages:  # so that the C++ can free it
                value.storage = None

    @staticmethod
    def _unexpected(op: int) -> None:
        raise AssertionError(f"the executor was only to move buffers, and has reached op {op}")

    # For the recorder, which stands by during the forward pass

    @contextmanager
    def following(self) -> Iterator[None]:
        """Enter this with the recorder as the only dispatch mode."""
        self.native.enter()
        try:
            with self._driver.learning_from_refusals():
                yield
        except BaseException:
            self.deoptimize("an exception")
            raise
        finally:
            self.native.leave()

    def before_reading(self, tensor: Tensor, may_write: bool) -> None:
        if not self.native.is_busy and (may_write or self.native.owns(tensor)):
            self.deoptimize("Python looks at a tensor's memory")

    def finish(self, result: Any) -> None:
        """Ends the forward pass, or else leaves the trace."""
        returned = list(tensors_in(result))
        found = self.native.finish(returned)
        if isinstance(found, str):
            return self.deoptimize(found)
        self.has_returned, self._outputs = True, found + returned
        with no_torch_function():
            for storage in map(storage_of, found):
                self._driver.tape.hold(storage, Kind.OUTPUT, storage.nbytes())
        return None

    # Between the passes

    def await_backward(self) -> Wrapper | None:
        """Returns something that lives as long as the graph."""
        outputs, self._outputs = self._outputs, []
        if not self.trace.recording.nodes:
            return None
        wrapper = Wrapper(self._run_pass, hides_graph=True)
        self._driver.wrappers.add(wrapper)
        for node in filter(None, {tensor.grad_fn for tensor in outputs}):
            if autograd.sequence_of(node) >= self.native.first_sequence:
                wrapper.mark(node)
        if last := self.native.last_node():  # what runs after it may be the user's own
            last.register_hook(_closing(self._driver.tracker.close))
        return wrapper

    def pause(self, room: Callable[[], int]) -> None:
        """Guards what replays will read, and copies it as far as there is `room`."""
        tape = self._driver.tape
        self._lacking = self.native.pause(room())
        guards, unsaved = {}, set()
        for number in self.native.worth_storing(self._lacking, tape.guards.CHEAP_TO_STORE):
            tensor = self.native.guarded(number)
            layout, storage = Layout.of(tensor), storage_of(tensor)
            value = Value(storage.nbytes(), Kind.INPUT, layout)
            guards[number] = Guard(value, region_of(layout), storage, is_shared=False)
            unsaved |= {value} if self.native.is_unsaved_input(number) else set()
        tape.guards.store_some(list(guards.values()), unsaved)
        self.stored_copies = {number: it.copy for number, it in guards.items() if it.copy}

    @property
    def lacks_copies(self) -> bool:
        return len(self._lacking) > len(self.stored_copies)

    def before_change(self, storages: dict[int, int]) -> None:
        """Call this when an optimizer is about to change these storages."""
        lacking = (self.native.guarded(it) for it in self._lacking if it not in self.stored_copies)
        if any(key_of(storage_of(tensor)) in storages for tensor in lacking):
            self.deoptimize("an optimizer steps before the backward pass")

    def in_memory(self) -> int:
        """Returns the bytes that it holds on the device, which the tape does not count."""
        return int(self.native.in_memory())

    def _gradient_bytes(self) -> int:
        """Returns the bytes of the gradients, which the user may drop between the two passes."""
        with no_torch_function():
            gradients = gradients_of(self._weights)
        return sum(bytes_by_storage(gradients, self._driver.tape.device).values())

    def _run_pass(self, run: Pass, reach: Reach) -> Any:
        if reach.creates_graph:
            return self._driver.record_pass(run, reach)
        try:
            with self._driver.learning_from_refusals():
                return run()
        except BaseException:
            self._driver.tracker.close()
            self.native.is_in_pass = False
            if not self.native.saves:
                self.all_released()
            raise

    def _end(self) -> None:
        self.native.is_in_pass = False
        if self.is_following:
            self._owner.end_warm_step(trained=True)

    def stop(self) -> None:
        """Ends the plan where it is. Its log can then be exported, until it is closed."""
        self.is_following = False
        self.native.stop()
        self.executor.stop()
        for buffer in self.trace.moved_pages:
            if (data := self.native.take(buffer)) is not None:
                self.cells[buffer].storage = storage_of(data)
        self._driver.tracker.stats.count(self.executor.bytes_stored, self.native.replays)

    def close(self) -> None:
        self.native.close()
        self._weights, self._outputs, self._lacking = [], [], []
        for table in self.cells, self.draws, self.stored_copies:
            table.clear()

    # For the C++

    def deoptimize(self, why: str, node: Node = None, gradients: Sequence[Any] = ()) -> None:
        if self.is_following:
            self._owner.leave_trace(why, node, gradients)

    def treatment_of(self, name: str, overload: str) -> int:
        namespace, _, packet = name.partition("::")
        op = getattr(getattr(getattr(torch.ops, namespace), packet), overload or "default")
        return _TREATMENTS.get(describe(op, self._driver.tape.device.type).treatment, 0)

    def transfer(self, at: int) -> None:
        """Carries out a step of the plan that concerns a slower tier."""
        step, native, cells = self.trace.plan.steps[at], self.native, self.cells
        with no_torch_function():  # the C++ has turned modes and autocast off
            if isinstance(step, Store | Load):
                self._moving[step.transfer] = step.buffers
            for buffer in step.buffers if isinstance(step, Store) else ():
                storage = storage_of(data := native.take(buffer))
                if buffer not in cells:
                    cells[buffer] = Value(storage.nbytes(), Kind.ACTIVATION, Layout.of(data))
                cells[buffer].storage = storage
            self.executor.execute(at)
            for buffer in self._moving.pop(step.transfer) if isinstance(step, Wait) else ():
                native.put(buffer, key_of((cell := cells[buffer]).storage))  # type: ignore[arg-type]
                cell.storage = None

    def run(self, index: int, is_replay: bool) -> None:
        """Has the C++ run an op under the settings, random state and limit that it needs."""
        op, is_limited = self.trace.recording.ops[index], self._driver.machine.allocator.can_refuse
        assert op.kernel
        if not (is_replay or is_limited):
            return self._draw(index, op, is_replay)
        limited: Any = _Run(op.kernel.prediction, is_replay)
        with (
            settings.applied(op.kernel.settings) if is_replay else nullcontext(),
            self._driver.workspaces.applied(limited) if is_limited else nullcontext(),
        ):
            return self._draw(index, op, is_replay)

    def _draw(self, index: int, op: RecordedOp, is_replay: bool) -> None:
        run, generator = self.native.run_pending, op.kernel and op.kernel.generator
        if not generator:
            run(None)
        elif is_replay:
            randomness.run_again(op.op, run, generator, self.draws[index])
        else:
            is_repeatable = not op.changes or len(op.operands) == 1
            _, self.draws[index] = randomness.first_run(op.op, run, generator, is_repeatable)

    def make_room(self, nbytes: int) -> None:
        allocator = self._driver.machine.allocator
        if allocator.is_fragmented(nbytes):
            busy = {buffer for buffers in self._moving.values() for buffer in buffers}
            buffers = enumerate(self.trace.plan.graph.buffers)
            movable = (b for b, it in buffers if it.kind is Kind.ACTIVATION and b not in busy)
            with settings.bare():
                found = (data for data in map(self.native.take, movable) if data is not None)
                allocator.compact(map(storage_of, found))

    def begin_backward(self, arriving: int) -> str:
        """Returns why the plan does not serve this pass, if so."""
        driver, allowed = self._driver, self.trace.recording.saved_outputs
        if allowed is not None:
            outputs = (it for it in driver.tape.held.values() if it.kind is Kind.OUTPUT)
            large = (it.nbytes for it in outputs if it.nbytes > SMALL and not it.storage.expired())
            if sum(large) > allowed:
                return "the program keeps an output that it used to drop"
        if driver.has_outgrown(self._unplanned):
            return "the program keeps more of what it has computed from the outputs"
        self.stored_copies, self._lacking = {}, []
        autograd.after_this_pass(self._end)
        counted = self._but_gradients + self._gradient_bytes() + driver.tape.in_memory() + arriving
        counted += self.in_memory() + self.executor.bytes_loading + driver.tape.live_elsewhere()
        driver.tracker.open(counted, driver.planning.budget)
        return ""

    def all_released(self) -> None:
        if self.is_following and self.has_returned:
            self._owner.end_warm_step(trained=False)


def _allocate_all(cells: list[Cell]) -> list[UntypedStorage]:
    """Allocates a load's storages with one call, since it may have dozens."""
    return list(extension.load().allocate_all([cell.nbytes for cell in cells], cells[0].device))


def _closing(close: Callable[[], None]) -> Callable[..., None]:
    return lambda *_: close()
