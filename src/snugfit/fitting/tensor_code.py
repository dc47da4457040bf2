"""Runs the functions of torch's that a program calls outside any model, within a budget.

One that has room runs at once, and what it leaves behind is counted. From the first that has none,
functions are recorded as one call, which is planned and run when Python next needs data, calls a
model or starts a backward pass. So the ops of a large loss share their tile loops.
"""

import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn import Parameter

from snugfit._torch import autograd
from snugfit._torch.dispatch import no_torch_function
from snugfit._torch.engine_proxy import Wrapper
from snugfit._torch.tensors import base_of, storage_key, storage_of
from snugfit.capture import barriers, paged, stand_in, tracked
from snugfit.capture.dry_call import Cost, DryCalls
from snugfit.capture.live_tensors import NEGLIGIBLE
from snugfit.capture.operators import leaves, tensors_among
from snugfit.capture.tensors import is_ordinary, tensors_in
from snugfit.engine.planned_call import PlannedCall, Scope
from snugfit.engine.room import Room
from snugfit.errors import BudgetError, SourceError, SpillError
from snugfit.fitting.active import Args, Function, Kwargs
from snugfit.units import KiB

_NEED_NO_DATA = {
    *("size", "dim", "numel", "nelement", "ndimension", "stride", "element_size", "get_device"),
    *("storage_offset", "is_contiguous", "is_floating_point", "is_complex", "is_inference"),
    *("requires_grad_", "retain_grad", "register_hook", "register_post_accumulate_grad_hook"),
    *("__len__", "__hash__", "__dir__", "__delete__", "_set_grad_enabled", "device", "__get__"),
}
_VIEWS = {"T", "mT", "H", "mH", "data", "real", "imag"}  # the properties that are ops
_NEED_DATA = {
    *barriers.READERS,
    *("item", "__bool__", "__format__", "__array__", "__contains__", "equal", "allclose"),
    *("__deepcopy__", "__reduce_ex__", "__setstate__", "storage", "share_memory_", "pin_memory"),
    "__cuda_array_interface__",
}
_TAKE_PYTHON_DATA = {"tensor", "as_tensor", "asarray", "new_tensor"}
_PASSES = {"backward", "grad"}
_LONGEST_CALL = 4096  # kernels; a tape's memory and the time to plan it grow with them
_LENT = 16 * KiB  # the least of a result that is worth evicting once only autograd holds it
_LENT_SHARE = 32  # of the capacity, for the result of a model


class Owner(Protocol):
    def recording_tensor_code(self, must_run: bool) -> AbstractContextManager[PlannedCall]: ...
    def idle(self) -> AbstractContextManager[None]: ...


class TensorCode:
    def __init__(self, scope: Scope, owner: Owner) -> None:
        self._driver, self._tape, self._owner = scope.driver, scope.driver.tape, owner
        self._stand_ins, self._phases = scope.owner, scope.phases
        self.room = Room(scope.driver, scope.phases, scope.footprint)
        self._dry_calls = DryCalls(self._tape.device, self._tape.predictor)
        self._open: ExitStack | None = None
        self._call: PlannedCall | None = None
        self._made: list[weakref.ref[Tensor]] = []  # by the open call
        # Inputs that take a gradient. Those of weights are counted with the weights.
        self._leaves: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()

    @staticmethod
    def needs_no_data(function: Function) -> bool:
        return name_of(function) in _NEED_NO_DATA

    def run(self, function: Function, args: Args, kwargs: Kwargs, must_run: bool = False) -> Any:
        """Runs or records a function. One that `must_run` is never refused, and never left open."""
        # A method of a model may release it, or move it to another device.
        if (name := name_of(function)) in _NEED_NO_DATA or self._phases.steps.is_released:
            return function(*args, **kwargs)
        tensors, call = tensors_among(args, kwargs), partial(function, *args, **kwargs)
        module = getattr(function, "__module__", None) or "torch"
        if name == "__set__":
            self.make_real(tensors[1:])
            return call()
        if name in _PASSES and module.startswith("torch"):
            return self._backward(call, tensors)
        if name in _TAKE_PYTHON_DATA and not isinstance(args[-1] if args else None, Tensor):
            made = [result := call()]
            with no_torch_function():  # one on an array's memory may be a whole data set
                self._tape.live.add(
                    it for it in made if is_ordinary(it) and not self._is_shared(it)
                )
            return result
        if name in _NEED_DATA or module.startswith("torch.distributed"):
            self.flush()
            result = call()
            self._tape.live.add(_tensors(result), tensors)
            return result
        with tracked.unmarked(tensors):
            return self._run_op(function, args, kwargs, tensors, must_run, module)

    def _run_op(
        self,
        function: Function,
        args: Args,
        kwargs: Kwargs,
        tensors: list[Tensor],
        must_run: bool,
        module: str,
    ) -> Any:
        call = partial(function, *args, **kwargs)
        with no_torch_function():
            trained = [it for it in tensors if it.requires_grad] if torch.is_grad_enabled() else []
            self.note_leaves(trained)
            gradients = sum(it.numel() * it.itemsize for it in trained)
        owners = {owner for it in tensors if (owner := stand_in.owner_of(it) or paged.owner_of(it))}
        is_paged = bool(owners) and any(map(paged.owner_of, tensors))
        # What a checkpointed region will do in the backward pass is planned only if it is recorded.
        is_lazy = self._call or autograd.may_be_replayed() or self._stand_ins in owners
        is_lazy = is_lazy or (is_paged and bool(trained))
        if not (is_lazy or owners):
            bound = self._dry_calls.bound(function, args, kwargs)
            if bound and self.room.is_spare(_need(bound, gradients)):
                return self._run_eagerly(call, tensors, bound, bool(trained))
        is_torch = module.partition(".")[0] == "torch"
        cost = self._dry_calls.cost(function if is_torch else None, args, kwargs)
        need = _need(cost, gradients)
        has_weights = any(map(is_weight, trained))
        if not is_lazy and self.room.has(
            need, cost.made * bool(trained), has_weights, self._owner.idle
        ):
            self.room.take(need, cost.made * bool(trained), is_short=False)
            if is_paged:  # its pages have a plan of their own, which measures it
                return self._run_eagerly(call, tensors, cost, bool(trained))
            with self.room.measuring(cost.peak):
                return self._run_eagerly(call, tensors, cost, bool(trained))
        self.room.take(need, cost.made * bool(trained), is_short=bool(trained))
        return self.record(call, tensors, must_run)

    def _run_eagerly(
        self, call: Callable[[], Any], tensors: list[Tensor], cost: Cost, builds_graph: bool
    ) -> Any:
        first = autograd.next_sequence()
        result = call()
        if cost.made > NEGLIGIBLE:
            made = _tensors(result)
            self._tape.live.add(made + _saved_by(made, first) if builds_graph else made, tensors)
        return result

    def record(self, call: Callable[[], Any], tensors: list[Tensor], must_run: bool = False) -> Any:
        """Adds any function of these tensors to the open call, or to a new one."""
        if not self._call:
            stack = ExitStack()
            self._call = stack.enter_context(self._owner.recording_tensor_code(must_run))
            self._open = stack
        try:
            self._call.add_inputs(tensors)
            result = self._call.run(call)
        except (BudgetError, SpillError, SourceError) as error:
            self._close(error)
            raise
        except BaseException:
            if must_run:
                self._close()
            raise
        with no_torch_function():
            for tensor in filter(is_ordinary, tensors_in(result)):
                if not self._tape.is_ready(tensor):
                    self._tape.track(tensor)
                    self._made.append(weakref.ref(tensor))
            # The program's next line may write to an operand through numpy.
            is_due = any(is_ordinary(it) and self._is_shared(it) for it in tensors)
        is_due = is_due or len(self._tape.kernels) > _LONGEST_CALL
        if must_run or (is_due and not autograd.may_be_replayed()):
            self.flush()
        return result

    def _is_shared(self, tensor: Tensor) -> bool:
        is_input = self._tape.is_ready(tensor) and not self._tape.is_weight(tensor)
        return is_input and not storage_of(tensor).resizable()

    def flush(self) -> None:
        if self._call:
            self._close()

    def _close(self, error: BaseException | None = None) -> None:
        stack, made, self._open, self._call, self._made = self._open, self._made, None, None, []
        assert stack
        if error:
            stack.__exit__(type(error), error, error.__traceback__)
        else:
            stack.close()
            self.keep([tensor for ref in made if (tensor := ref()) is not None], [], _LENT)

    def keep(self, results: list[Tensor], inputs: list[Tensor], lent: int | None = None) -> None:
        """Counts the results of a call. Those of `lent` bytes or more that take a gradient become
        activations again once the program drops them."""
        tape, least = self._tape, lent or self._driver.planning.capacity // _LENT_SHARE
        with no_torch_function():
            real = [it for it in results if not (stand_in.owner_of(it) or paged.owner_of(it))]
            tape.live.add(real, inputs)
            for tensor in real if tape.saves else ():
                is_new = (
                    tensor.grad_fn and tape.is_live(tensor) and storage_key(tensor) in tape.held
                )
                if is_new and storage_of(tensor).nbytes() >= least:
                    tape.lend(storage_of(tensor))

    def make_real(self, tensors: list[Tensor]) -> None:
        """Gives tensors their data, before they go where no op is seen."""
        with no_torch_function():
            is_awaited = any(is_ordinary(it) and not self._tape.is_ready(it) for it in tensors)
        if is_awaited:
            self.flush()
        for tensor in tensors:
            if owner := stand_in.owner_of(tensor):
                owner.make_real(tensor)

    def note_leaves(self, tensors: list[Tensor]) -> None:
        for tensor in tensors:
            if tensor.requires_grad and tensor.is_leaf and not isinstance(tensor, Parameter):
                self._leaves[id(tensor)] = tensor

    def _backward(self, call: Callable[[], Any], tensors: list[Tensor]) -> Any:
        self.flush()
        if self._tape.is_paging and not (self._tape.derivatives() or len(self._phases.eager)):
            # Weights that eager ops have saved may have become pages since.
            self._driver.wrappers.add(wrapper := Wrapper(self._driver.record_pass))
            with no_torch_function():
                for node in filter(None, {tensor.grad_fn for tensor in tensors}):
                    wrapper.mark(node)
        with self.room.backward_pass():
            result = call()
        with no_torch_function():
            gradients = [it.grad for it in list(self._leaves.values()) if it.is_leaf]
        self.keep([it for it in gradients if it is not None] + _tensors(result), [])
        return result


def is_weight(tensor: Tensor) -> bool:
    """Returns whether it is a parameter, or a view of one."""
    with no_torch_function():
        return isinstance(tensor, Parameter) or isinstance(base_of(tensor), Parameter)


def name_of(function: Any) -> str:
    """Returns a function's name. A property has its own only if it is an op or reads data."""
    if (name := getattr(function, "__name__", "")) != "__get__":
        return name
    own: str = getattr(function.__self__, "fget", function.__self__).__name__
    return own if own in _VIEWS or own in _NEED_DATA else name


def _need(cost: Cost, gradients: int) -> int:
    """Returns the bytes of a call, or if more, of its backward pass: what it has saved, the
    gradients of that, and those of its operands."""
    return cost.peak + (cost.made + gradients if gradients else 0)


def _tensors(result: Any) -> list[Tensor]:
    items = result if isinstance(result, tuple | list) else [result]
    return [item for item in leaves(list(items)) if isinstance(item, Tensor)]


def _saved_by(results: list[Tensor], first_sequence: int) -> list[Tensor]:
    """Returns what the autograd nodes from `first_sequence` on have saved."""
    with no_torch_function():
        stack: list[Any] = [result.grad_fn for result in results]
    seen, saved = {None}, []
    while stack:
        if (node := stack.pop()) not in seen and node.next_functions:
            seen.add(node)
            if autograd.sequence_of(node) >= first_sequence:
                saved += [it for it in autograd.packed_by(node) if isinstance(it, Tensor)]
                stack += [target for target, _ in node.next_functions]
    return saved
