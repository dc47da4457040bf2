"""Finds how much memory a function of torch's takes, by calling it on placeholders."""

import math
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from snugfit._torch import profiling
from snugfit._torch.dispatch import Args, Kwargs, OpOverload, no_dispatch_modes, no_torch_function
from snugfit._torch.modes import ThreadMode, without_modes
from snugfit._torch.tensors import storage_key, storage_of, storage_users
from snugfit.capture.operators import Treatment, decompose, describe, leaves, tensors_among
from snugfit.capture.prediction import Argument, Fresh, Predictor
from snugfit.capture.tensors import Layout, has_data, is_ordinary
from snugfit.units import KiB

_CACHED = 4096  # calls
_COPIED = 64 * KiB  # the most that is copied of an operand whose values may set a size
_NEAR = 64  # a call takes at most this many times what one with sizes within a factor of two does
# Their results can be far larger than their operands, by how much the data says.
_SIZED_BY_DATA = {"_local_scalar_dense", "repeat_interleave", "bincount"}
_SCALARS = frozenset((bool, str, type(None), type(...), torch.dtype, torch.device))
_SCALARS |= {torch.layout, torch.memory_format}


class Cost(NamedTuple):
    peak: int
    made: int  # all results and temporaries, any of which autograd may save


class _DependsOnDataError(Exception):
    pass


class DryCalls(ThreadMode):
    def __init__(self, device: torch.device, predictor: Predictor) -> None:
        super().__init__()
        self._device, self._predict = device, predictor.predict
        self._known: OrderedDict[Hashable, Cost] = OrderedDict()
        self._made: dict[int, UntypedStorage] = {}
        self._peak, self._has_values = 0, False

    def bound(self, function: Callable[..., Any], args: Args, kwargs: Kwargs) -> Cost | None:
        """Returns at once a loose upper bound, if a call of about these sizes has been seen."""
        near = self._known.get(self._key(function, args, kwargs, _magnitude))
        return near and Cost(_NEAR * near.peak, _NEAR * near.made)

    def cost(self, function: Callable[..., Any] | None, args: Args, kwargs: Kwargs) -> Cost:
        """Returns the bytes that a call takes on the device. It changes no operand. With no
        `function`, as for one that is not torch's and must not run twice, that is a guess."""
        if not function:
            return self._guess(args, kwargs)
        key = self._key(function, args, kwargs, _exact)
        if not (cost := self._known.get(key)):
            try:
                cost = self._call(function, args, kwargs, has_values=False)
            except _DependsOnDataError:
                return self._with_values(function, args, kwargs)
            except Exception:  # the real call raises that too, or has an op with no prediction
                cost = self._guess(args, kwargs)
            self._known[key] = self._known[self._key(function, args, kwargs, _magnitude)] = cost
            while len(self._known) > _CACHED:
                self._known.popitem(last=False)
        return cost

    def _key(self, function: Any, args: Args, kwargs: Kwargs, size: Callable[[Any], Any]) -> Any:
        def described(item: Any) -> Any:
            kind = type(item)
            if kind is int or kind is float:
                return kind, size(item)
            if kind in _SCALARS:
                return item
            if isinstance(item, Tensor):
                if not is_ordinary(item):
                    return kind, item.device, size(item.numel())
                return item.dtype, item.device, item.is_contiguous(), *map(size, item.shape)
            if kind is slice:
                item = item.start, item.stop, item.step
            if isinstance(item, list | tuple):
                return tuple(map(described, item))
            return kind, *map(size, getattr(item, "shape", ()))

        kind = self._device.type
        cast = torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind)
        with no_torch_function():
            return function, size, cast, *kwargs, *map(described, (*args, *kwargs.values()))

    def _with_values(self, function: Callable[..., Any], args: Args, kwargs: Kwargs) -> Cost:
        try:
            return self._call(function, args, kwargs, has_values=True)
        except Exception:
            return self._guess(args, kwargs)

    def _guess(self, args: Args, kwargs: Kwargs) -> Cost:
        """Assumes two copies of each operand, and indices for each element of the smallest."""
        with no_torch_function():
            here = [it for it in tensors_among(args, kwargs) if it.device == self._device]
            dense = [it for it in here if it.layout is torch.strided]
            indices = min((8 * it.numel() * it.dim() for it in dense), default=0)
            nbytes = indices + 2 * sum(it.numel() * it.itemsize for it in dense)
        return Cost(nbytes, nbytes)

    def _call(self, function: Any, args: Args, kwargs: Kwargs, has_values: bool) -> Cost:
        def twin(item: Any) -> Any:
            if type(item) in (list, tuple):
                return type(item)(map(twin, item))
            if not isinstance(item, Tensor):
                return item
            if not is_ordinary(item):
                raise NotImplementedError
            layout = Layout.of(item)
            if has_values and layout.nbytes <= _COPIED and has_data(storage_of(item)):
                return item.detach().clone()
            return layout.placeholder(layout.span)

        self._made, self._peak, self._has_values = {}, 0, has_values
        try:
            with without_modes(), no_torch_function(), torch.no_grad(), profiling.hidden():
                twins, keywords = twin(args), {name: twin(it) for name, it in kwargs.items()}
                with self:
                    function(*twins, **keywords)
            return Cost(self._peak, sum(storage.nbytes() for storage in self._made.values()))
        finally:
            self._made = {}

    def __torch_dispatch__(
        self, op: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        kwargs = kwargs or {}
        operator = describe(op, self._device.type) if isinstance(op, OpOverload) else None
        if not operator or operator.treatment is Treatment.OPAQUE:
            raise NotImplementedError
        if operator.treatment is Treatment.METADATA:
            return op(*args, **kwargs)
        if operator.treatment is Treatment.COMPOSITE:
            with self:
                return decompose(op, args, kwargs)
        tensors, prediction = tensors_among(args, kwargs), self._predict(op, args, kwargs)
        is_small = not prediction or all(it.nbytes <= _COPIED for it in prediction.fresh)
        is_real = self._has_values and all(has_data(storage_of(it)) for it in tensors)
        if is_real and is_small and not operator.random:
            return self._counted(op(*args, **kwargs), tensors, 0)
        if not prediction:
            raise _DependsOnDataError if operator.name in _SIZED_BY_DATA else NotImplementedError
        with no_dispatch_modes():
            results = [_result(it, tensors) for it in prediction.results]
        return self._counted(prediction.nested(results), tensors, prediction.workspace)

    def _counted(self, returned: Any, operands: list[Tensor], workspace: int) -> Any:
        given = set(map(storage_key, operands))
        for item in leaves(returned):
            is_here = isinstance(item, Tensor) and item.device == self._device
            if is_here and storage_key(item) not in given:
                self._made[storage_key(item)] = storage_of(item)
        live = sum(it.nbytes() for key, it in self._made.items() if storage_users(key) > 1)
        self._peak = max(self._peak, live + workspace)
        return returned


def _result(result: Fresh | Argument | None, operands: list[Tensor]) -> Tensor | None:
    if isinstance(result, Fresh):
        return result.layout.placeholder(result.nbytes)
    return operands[result.position] if isinstance(result, Argument) else None


def _exact(number: float) -> float:
    return number


def _magnitude(number: float) -> int:
    return math.frexp(number)[1] if number else -(2**11)
