"""The scope of `with snugfit.budget(...)`: one budget for all PyTorch in a thread."""

import weakref
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from snugfit._torch import autograd, settings
from snugfit._torch.dispatch import no_torch_function
from snugfit._torch.modules import parameter_table, set_parameter_table
from snugfit.backends import KINDS, backend_for, supported
from snugfit.capture.operators import tensors_among
from snugfit.capture.paged_parts import any_paged
from snugfit.capture.tensors import tensors_in
from snugfit.engine.memory_tracker import StepStats
from snugfit.engine.options import Options, device_of
from snugfit.fitting import active, block_patches
from snugfit.fitting.active import Args, Function, Kwargs
from snugfit.fitting.calls import Callee
from snugfit.fitting.fitted import Fitting, fitting_of, move_unpaged, refuse_if_too_large, target_of
from snugfit.fitting.optimizer_hooks import AnyOptimizer, step_within
from snugfit.fitting.session import Session
from snugfit.reports import Report


class Budget:
    """A context manager in which all of a thread's PyTorch shares one budget."""

    def __init__(
        self, options: Options, models: Sequence[nn.Module], device: torch.device | None
    ) -> None:
        self._options, self._models, self._device = options, models, device
        self._block: Block | None = None
        self._stack: ExitStack | None = None
        self._report: Report | None = None

    def __enter__(self) -> Self:
        if self._stack:
            raise RuntimeError("this budget has been entered already; call snugfit.budget again")
        with ExitStack() as stack:
            if isinstance(outer := active.thread.block, Block):
                self._block = outer
                stack.enter_context(outer.nested(self._options, self._models))
            else:
                self._block = Block(self._options, self._device)
                stack.enter_context(self._block.entered(self._models))
            stack.callback(self._keep_report)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *error: Any) -> None:
        stack, self._stack = self._stack, None
        assert stack
        stack.__exit__(*error)

    def _keep_report(self) -> None:
        block, self._block = self._block, None
        assert block
        self._report = block.report()

    def report(self) -> Report:
        if not (found := self._block.report() if self._block else self._report):
            raise RuntimeError("this budget has not been entered; use `with snugfit.budget(...)`")
        return found


class Block:
    def __init__(self, options: Options, device: torch.device | None) -> None:
        self._options, self._is_fixed, self._device = options, bool(device), device
        self._known: weakref.WeakSet[nn.Module] = weakref.WeakSet()  # all parts of joined models
        self._named: list[nn.Module] = []
        self._loose = _LooseWeights()
        self.session: Session

    @contextmanager
    def entered(self, models: Sequence[nn.Module]) -> Iterator[None]:
        places = [place for model in models if (place := device_of(model))]
        fastest = next((place for place in places if place.type != "cpu"), None)
        with active.suspended():
            self._open(self._device or supported(fastest or torch.get_default_device()), models)
            try:
                self._join_named(models)
                AnyOptimizer.add(self)
                with block_patches.installed(), active.in_block(self), active.entered(self):
                    yield
            finally:
                AnyOptimizer.remove(self)
                self._close()

    @contextmanager
    def nested(self, options: Options, models: Sequence[nn.Module]) -> Iterator[None]:
        """Lowers the budget for a while, if that of an inner block is lower."""
        with active.suspended():
            session, limit = self.session, options.budget
            session.end_tensor_code()
            with ExitStack() as stack:
                if isinstance(limit, int) and limit < (session.planning.limit or 0):
                    stack.enter_context(session.planning.lowered_to(limit))
                stack.enter_context(session.steps.apart())
                self._join_named(models)
                outer = stack.pop_all()
        try:
            yield
        finally:
            with active.suspended(), outer:
                session.end_tensor_code()

    def _open(self, device: torch.device, present: Sequence[nn.Module] = ()) -> None:
        """`present` are the models whose memory an automatic budget need not find free."""
        self._known.clear()
        self._loose = _LooseWeights()
        self.session = Session([self._loose, *present], (), device, self._options, covers_all=True)
        for model in present:
            self.session.footprint.remove_root(model)
        self.session.driver.tracker.limit_idle_memory(self.session.planning.budget)

    def _join_named(self, models: Sequence[nn.Module]) -> None:
        self._named += models
        for model in models:
            if self._is_fixed:
                self._move(model, self.session.device)
                move_unpaged(model, self.session.device)
            elif (device_of(model) or self.session.device) == self.session.device:
                self._join(model)
        self._review()

    def _join(self, module: nn.Module) -> None:
        self._known.update(module.modules())
        self.session.footprint.add_root(module, trains=False)
        for name in [str(id(weight)) for weight in module.parameters()]:
            parameter_table(self._loose).pop(name, None)

    def _review(self, is_moving: bool = False) -> None:
        """Pages what has to be paged, now that weights have joined."""
        session = self.session
        session.pager.forget_review()
        if not session.is_calling:
            if is_moving or session.pager.is_due():
                session.pager.begin(is_moving)
            session.driver.count_persistent()
        elif session.recording and not autograd.is_transforming():
            with settings.bare():
                session.pager.review(trains=False)
                session.driver.count_persistent()
                if session.driver.tracker.is_open:  # its allocator has not seen them come or go
                    session.driver.open_tracker()

    def _follow(self, device: torch.device | None) -> None:
        """Goes on on the first accelerator that the program uses, unless it was given a device."""
        is_free = not self._is_fixed and self.session.device.type == "cpu"
        if is_free and device and device.type != "cpu" and device.type in KINDS:
            self.flush()
            self._close()
            self._open(supported(device))

    # What the thread's hooks hand over

    def run(self, function: Function, args: Args, kwargs: Kwargs) -> Any:
        if self.session.tensor_code.needs_no_data(function):
            return function(*args, **kwargs)
        if weights := [it for it in tensors_among(args, kwargs) if isinstance(it, nn.Parameter)]:
            self.add_weights(weights)
        result = self.session.tensor_code.run(function, args, kwargs)
        if not self._is_fixed and isinstance(result, Tensor):
            with no_torch_function():
                device = result.device
            if device != self.session.device:
                self._follow(device)
                self.session.tensor_code.keep([result], [])
        return result

    def flush(self) -> None:
        self.session.tensor_code.flush()

    def record(self, function: Function, args: Args, kwargs: Kwargs) -> Any:
        """Records code that no function mode sees into."""
        inputs = list(tensors_in((args, kwargs)))
        return self.session.tensor_code.record(partial(function, *args, **kwargs), inputs)

    def make_real(self, tensor: Tensor) -> None:
        self.session.tensor_code.make_real([tensor])

    def add_weights(self, weights: Sequence[Tensor]) -> None:
        """Counts parameters from now on that may belong to no model."""
        session, table = self.session, parameter_table(self._loose)
        tape = session.driver.tape
        with no_torch_function():
            new = [it for it in weights if it.device == session.device and not tape.is_weight(it)]
        if new := [it for it in new if str(id(it)) not in table]:
            table.update({str(id(weight)): weight for weight in new})
            self._review()

    def call(self, module: nn.Module, function: Function, args: Args, kwargs: Kwargs) -> Any:
        is_known = module in self._known
        if is_known and not active.thread.mode:
            return function(*args, **kwargs)  # a part of another call, or of a backward pass
        is_outermost = bool(active.thread.mode)
        with active.suspended(flushes=False):
            is_model = _is_model(module)
            if is_model and not is_known:
                if is_outermost and not autograd.may_be_replayed():
                    self.flush()
                    self._follow(device_of(module))
                if (device_of(module) or self.session.device) == self.session.device:
                    self._join(module)
                    self._review()
                else:
                    is_model = False
            if is_model and is_outermost:
                return self._call(Callee(module, function, module), args, kwargs)
        return function(*args, **kwargs)

    def _call(self, callee: Callee, args: Args, kwargs: Kwargs) -> Any:
        session, inputs = self.session, list(tensors_in((args, kwargs)))
        if torch.is_grad_enabled():
            session.footprint.note_training(callee.module)
        if autograd.may_be_replayed():
            return self.record(callee.function, args, kwargs)
        self.flush()
        if autograd.is_exporting():
            return callee.function(*args, **kwargs)
        with no_torch_function():
            session.tensor_code.note_leaves(inputs)
        session.begin_step_if_idle()
        result = session.calls.call(callee, args, kwargs, inputs)
        session.tensor_code.keep(list(tensors_in(result)), inputs)
        return result

    def move(self, module: nn.Module, convert: Function) -> None:
        if not self.session.is_calling and (device := device_of(module)):
            target = target_of(convert, device)
            self._follow(target)
            if target == self.session.device:
                self._move(module, target)

    def _move(self, module: nn.Module, device: torch.device) -> None:
        self._join(module)
        self._review(is_moving=True)
        if not backend_for(device).shares_ram:
            refuse_if_too_large(module, device)

    def covers(self, optimizer: Optimizer) -> bool:
        return active.thread.block is self

    def step(self, optimizer: Optimizer, step: Function, *args: Any, **kwargs: Any) -> Any:
        if optimizer not in self.session.footprint.optimizers:
            with active.suspended():
                self.add_weights([it for group in optimizer.param_groups for it in group["params"]])
        return step_within(self.session, optimizer, step, *args, **kwargs)

    # The end

    def report(self) -> Report:
        with active.suspended():
            session = self.session
            session.end_tensor_code()
            session.driver.count_persistent()
            taken, stats = session.tensor_code.room.taken(), session.driver.tracker.stats
            budget = session.planning.budget
            so_far = stats.added_to(session.steps.total, budget)
            return StepStats(taken, taken, taken).added_to(so_far, budget)

    def _close(self) -> None:
        """Makes the weights plain again, or gives them back to their own models' budgets."""
        session, roots = self.session, self.session.footprint.roots
        try:
            session.materialize_stand_ins()
            for fitting in [it for root in roots for it in map(fitting_of, root.modules()) if it]:
                if any_paged(fitting.model.parameters()):
                    _hand_over(session, fitting)
            try:
                with session.idle():
                    session.pager.stop(with_others=False)
            except MemoryError:  # the device cannot hold them
                for root in roots:
                    if root is not self._loose and not fitting_of(root):
                        (fitting := Fitting(root, self._options)).install()
                        _hand_over(session, fitting)
        finally:
            session.release()


def _hand_over(session: Session, fitting: Fitting) -> None:
    """Gives a model's pages, with the state of its optimizers, to a budget of its own."""
    theirs = fitting.session()
    for optimizer in session.footprint.optimizers:
        if fitting.covers(optimizer):
            theirs.footprint.add_optimizer(optimizer)
    fitting.page(None)


def _is_model(module: nn.Module) -> bool:
    """Returns False for a wrapper, and for a module with no weights, which is just tensor code."""
    if isinstance(module, DistributedDataParallel) or autograd.uncompiled(module) is not module:
        return False
    return next(module.parameters(), None) is not None


class _LooseWeights(nn.Module):
    """The parameters that belong to no known model. It keeps none of them alive."""

    def __init__(self) -> None:
        super().__init__()
        set_parameter_table(self, weakref.WeakValueDictionary())
