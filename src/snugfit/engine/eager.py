"""The eager fast path: a call that is known to fit runs as plain PyTorch, and is only measured."""

import threading
import weakref
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from snugfit._torch import autograd
from snugfit._torch.autograd import sequence_of
from snugfit._torch.dispatch import no_torch_function
from snugfit._torch.engine_proxy import Pass, Reach, Wrapper
from snugfit._torch.modes import is_recording
from snugfit._torch.tensors import storage_key
from snugfit.capture.saving import Saver
from snugfit.capture.tensors import is_ordinary, tensors_in
from snugfit.engine.driver import Driver
from snugfit.engine.eager_saves import EagerSaves
from snugfit.engine.step_cache import Fit

_FIXED = 4  # one part of the capacity in so many may be held by calls that cannot be evicted


class _Call:
    """What a call holds for its backward pass. It lives as long as the call's autograd nodes."""

    def __init__(self, counted: int, held: int, has_upstream: bool) -> None:
        self.counted, self.held, self.has_upstream = counted, held, has_upstream
        self.saves: EagerSaves | None = None
        self.outputs: set[int] = set()  # by storage


class EagerCalls:
    def __init__(self, driver: Driver, saver: Saver, ended: Callable[[], None]) -> None:
        self._driver, self._saver, self._ended = driver, saver, ended
        self._calls: weakref.WeakSet[_Call] = weakref.WeakSet()
        self._pass: int | None = None
        self.running_on: int | None = None  # the thread of the call that is under way

    def __len__(self) -> int:
        return len(self._calls)

    @property
    def is_in_backward(self) -> bool:
        return self._pass is not None

    @property
    def held(self) -> int:
        """The bytes of what the calls hold, except outputs that count as live tensors."""
        live = self._driver.tape.live.entries
        outputs = (live.get(key) for call in self._calls for key in call.outputs & live.keys())
        counted = sum(entry.nbytes for entry in outputs if entry)
        return max(0, sum(call.held for call in self._calls) - counted)

    def peak(self, fit: Fit) -> int:
        tape = self._driver.tape
        earlier = sorted(call.held for call in self._calls)[fit.calls - 1 :]
        others = sum(earlier) + tape.live_elsewhere() + (tape.in_memory() if tape.slots else 0)
        return fit.standing + fit.transient + others

    def admits(self, fit: Fit) -> bool:
        """Returns whether a call fits, and leaves more calls than were seen a way to fit too."""
        capacity = self._driver.planning.capacity
        is_expected = len(self._calls) < fit.calls or not self._is_heavy(fit)
        return self.peak(fit) <= capacity and (is_expected or self._can_evict(fit))

    def _is_heavy(self, fit: Fit) -> bool:
        room = self._driver.planning.capacity - fit.standing
        return torch.is_grad_enabled() and _FIXED * (self.held + fit.transient) > room

    def _can_evict(self, fit: Fit) -> bool:
        # With hooks, the backward method of a function would not get the objects that it saved.
        has_hooks = fit.runs_python or autograd.pack_hook() or autograd.is_transforming()
        return bool(self._driver.machine.backings) and not has_hooks

    def hand_over(self) -> None:
        """Lets plans move what the calls have saved."""
        for call in self._calls:
            call.held = max(0, call.held - call.saves.put_on_tape()) if call.saves else call.held

    def call(self, fit: Fit, function: Callable[[], Any], inputs: list[Tensor]) -> Any:
        driver = self._driver
        with no_torch_function():
            given = (it for it in inputs if not driver.tape.is_live(it))
            counted = fit.standing + sum(tensor.numel() * tensor.itemsize for tensor in given)
            has_upstream = any(tensor.grad_fn for tensor in inputs)
        saves = EagerSaves(self._saver) if self._is_heavy(fit) and self._can_evict(fit) else None
        before, first_sequence = driver.machine.allocator.live(), autograd.next_sequence()
        self._measure(counted)
        try:
            self.running_on = threading.get_ident()
            with saved_tensors_hooks(saves.pack, saves.unpack) if saves else nullcontext():
                result = function()
        finally:
            self.running_on = None
            driver.tracker.close()
        outputs = list(tensors_in(result))
        with no_torch_function():
            nodes = {tensor.grad_fn for tensor in outputs} - {None}
        if nodes:
            held = max(0, driver.machine.allocator.live() - before)
            call = _Call(counted, min(held, fit.transient or held), has_upstream)
            with no_torch_function():
                call.saves, call.outputs = saves, {*map(storage_key, filter(is_ordinary, outputs))}
            self._calls.add(call)
            wrapper = Wrapper(partial(self._run_pass, fit, first_sequence), hides_graph=True)
            driver.wrappers.add(wrapper)
            for node in filter(None, nodes):
                node.register_prehook(partial(self._before, call))
                if sequence_of(node) >= first_sequence:
                    wrapper.mark(node)
        return result

    def _measure(self, counted: int) -> None:
        driver = self._driver
        counted += self.held + driver.tape.live_elsewhere()
        counted += driver.tape.in_memory() if driver.tape.saves else 0
        driver.tracker.open(counted, driver.planning.budget)

    def _run_pass(self, fit: Fit, first_sequence: int, run: Pass, reach: Reach) -> Any:
        """Runs a backward pass. Nodes from before the call run last, outside its budget."""
        if reach.creates_graph and not autograd.is_transforming():
            if self.running_on or is_recording():
                return run()
            if fit.differentiates:
                return self.call(fit, run, [])
            return self._driver.record_pass(run, reach)
        if self._driver.tape.is_paging and not self._driver.tape.derivatives():
            self._calls.clear()
            return self._driver.record_pass(run, reach)  # weights that it saved have become pages
        tracker = self._driver.tracker
        earlier = (node for node in reach.other_nodes if sequence_of(node) < first_sequence)
        following = max(earlier, key=lambda node: sequence_of(node), default=None)
        hook = following and following.register_prehook(lambda _: tracker.close())
        try:
            return run()
        except BaseException:
            self._pass = None
            tracker.close()
            raise
        finally:
            if hook:
                hook.remove()

    def _before(self, call: _Call, _: Any) -> None:
        if torch.is_grad_enabled() and not autograd.is_transforming():
            return  # the pass builds a graph, and this one stays
        if self._pass != autograd.current_pass() and not self._saver.recording:
            self._pass = autograd.current_pass()
            autograd.after_this_pass(self._end)
            # With nodes upstream, the allocator could not tell their memory from the model's.
            if not call.has_upstream:
                self._measure(call.counted)
        self._calls.discard(call)

    def _end(self) -> None:
        self._pass = None
        self._ended()
