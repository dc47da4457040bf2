"""A weight, a gradient or optimizer state that may be in any tier, as the user sees it.

It is a placeholder whose slot stays on a tape from step to step. While its owner works it is a
plain tensor again, so that the model's code and torch's own take their usual paths.
"""

import sys
from collections import OrderedDict
from collections.abc import Callable, Iterable
from copy import deepcopy
from functools import partial
from multiprocessing.reduction import ForkingPickler
from typing import Any, Protocol

import torch
from torch import Tensor, UntypedStorage
from torch.multiprocessing.reductions import reduce_tensor
from torch.nn import Parameter

from snugfit._torch import profiling
from snugfit._torch.dispatch import no_dispatch_modes, no_subclass_function, no_torch_function
from snugfit._torch.modes import is_recording
from snugfit._torch.modules import FOREACH_TYPES_OF_CLIPPING, FOREACH_TYPES_OF_OPTIMIZERS
from snugfit._torch.tensors import (
    METADATA_METHODS,
    TYPED_STORAGE,
    rebuild_parameter,
    storage_key,
    storage_of,
    tree_leaves,
    version_of,
)
from snugfit.capture import aliases, barriers, lists, pickling, stand_in
from snugfit.capture.quantised import is_packed
from snugfit.capture.tensors import Layout, is_ordinary, map_tensors

_OWNER = "_snugfit_pager"
_NEED_NO_DATA = {
    *("__get__", "__set__", "__delete__", "__len__", "__hash__", "size", "dim", "numel", "stride"),
    *("nelement", "ndimension", "element_size", "storage_offset", "is_contiguous", "dim_order"),
    *("is_floating_point", "is_complex", "is_conj", "is_neg", "is_inference"),
    *("requires_grad_", "register_hook", "register_post_accumulate_grad_hook", "retain_grad"),
    *("view_as", "expand_as"),
    *("detach", "detach_", *METADATA_METHODS, "get_device"),
}
_READ_A_COPY = {"tolist", "numpy", "__array__", "__repr__", "__format__", "is_shared", "is_pinned"}
# Whoever has the address may read it at any time, so these last until the model's next call.
_NEED_MEMORY = {*barriers.READERS, "storage", TYPED_STORAGE, "share_memory_"} - _READ_A_COPY
_IN_NUMPY = {torch.float16, torch.float32, torch.float64, torch.complex64, torch.complex128} | {
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
}
_MAKE_STATE = {"zeros_like", "full_like"}  # as Adagrad does, before `fit` has seen it


class Owner(Protocol):
    def run(self, function: Callable[[], Any], builds_graph: bool, makes_pages: bool) -> Any:
        """Runs a function of its pages, within the budget."""

    def track(self, tensor: Tensor) -> bool:
        """Marks a tensor that is a view of one of this owner's pages. Returns whether it is."""

    def take(self, *tensors: Tensor) -> None:
        """Pages real tensors on one storage, if they are worth that."""

    def share(self, tensor: Tensor, export: Callable[[], Any]) -> Any:
        """Materializes a tensor, and returns the array on its memory that `export` makes."""

    def read(self, tensor: Tensor) -> UntypedStorage:
        """Returns a copy of the tensor's whole page."""

    def make_real(self, tensor: Tensor) -> None: ...

    def tier_of(self, tensor: Tensor) -> str | None:
        """Returns the tier in which the tensor's page has a copy, if any."""


def owner_of(tensor: Any) -> Owner | None:
    return tensor.__dict__.get(_OWNER) if isinstance(tensor, Tensor) else None


def can_be_paged(tensor: Tensor) -> bool:
    is_known = (kind := type(tensor)) in _MARKED or kind in _PLAIN
    return (is_known or _allow_if_quantised(kind)) and is_ordinary(tensor)


def _allow_if_quantised(kind: type[Tensor]) -> bool:
    if is_quantised := is_packed(kind):
        members = {
            "__module__": kind.__module__,
            # These two wrap a page's memory in a new object, and call nothing that would tell.
            "__new__": lambda _, *args, **kwargs: _tracked(kind(*args, **kwargs), args),
            "to": lambda *args, **kwargs: _tracked(kind.to(*args, **kwargs), args),
            "__reduce_ex__": PagedParameter.__reduce_ex__,
        }
        allow(kind, type(kind.__name__, (Paged, kind), members))  # peft knows it by that name
    return is_quantised


def can_be_filled(tensor: Tensor) -> bool:
    return can_be_paged(tensor) or (type(tensor) in _MARKED and tensor.is_meta)


def allow(plain: type[Tensor], marked: type[Tensor]) -> None:
    """Lets tensors of another class be paged."""
    _MARKED[plain], _PLAIN[marked] = marked, plain


def mark(tensor: Tensor, owner: Owner) -> None:
    if marked := _MARKED.get(type(tensor)):
        tensor.__class__ = marked
    vars(tensor)[_OWNER] = owner


def unmark(tensor: Tensor | None) -> None:
    if plain := _PLAIN.get(type(tensor)):
        tensor.__class__ = plain


def change_class(tensor: Tensor, kind: type[Tensor]) -> None:
    """Gives a tensor, which may be paged, another class that can be."""
    is_marked, tensor.__class__ = type(tensor) in _PLAIN, kind
    if can_be_paged(tensor) and is_marked:
        tensor.__class__ = _MARKED[kind]


def plain_class(tensor: Tensor) -> type[Tensor]:
    return _PLAIN.get(type(tensor), type(tensor))  # type: ignore[no-any-return]


def disown(tensor: Tensor) -> None:
    unmark(tensor)
    vars(tensor).pop(_OWNER, None)


def real_copy(tensor: Tensor) -> Tensor:
    with no_torch_function(), no_dispatch_modes():
        return Layout.of(tensor).on(vars(tensor)[_OWNER].read(tensor))


class Paged(Tensor):
    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if stand_in.must_wait(types):
            return NotImplemented
        name, kwargs = func.__name__, kwargs or {}
        with no_subclass_function():
            if name == "__set__" and func.__self__.__name__ == "data":
                return _set_data(*args)
            if name == "__set__" and (owner := owner_of(args[0])) and isinstance(args[1], Tensor):
                func(*args)
                return owner.take(args[1])  # a gradient
            if name in _NEED_NO_DATA:
                with profiling.hidden():
                    return _tracked(func(*args, **kwargs), args)
            if name == "__array__":  # it calls `numpy`
                return _as_array(*args, **kwargs)
            if name == "numpy" and _can_be_shared(*args, **kwargs):
                return vars(args[0])[_OWNER].share(args[0], partial(_to_numpy, args[0]))
            if name in _READ_A_COPY:
                return _of_a_copy(func, *args, **kwargs)
            return _computed(func, args, kwargs)

    def __deepcopy__(self, memo: dict[Any, Any]) -> Any:
        """Returns a real tensor, which is the user's own."""
        copies = memo.setdefault(_OWNER, {})  # views of one page go on sharing memory
        with no_torch_function():
            if (key := storage_key(self)) not in copies:
                copies[key] = vars(self)[_OWNER].read(self)
            copy = Layout.of(self).on(copies[key]).requires_grad_(self.requires_grad)
        copy = Parameter(copy, self.requires_grad) if type(self) is PagedParameter else copy
        if is_packed(plain := plain_class(self)):
            copy.__class__ = plain
        memo[id(self)] = copy
        vars(copy).update(deepcopy(attributes(self), memo))
        return copy

    def __copy__(self) -> Any:
        return self.detach().requires_grad_(self.requires_grad)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickles the tensor so that it loads as a plain one."""
        with no_torch_function():
            return pickling.reduced(self, partial(vars(self)[_OWNER].read, self))


class PagedParameter(Paged, Parameter):
    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """Returns a plain `Parameter`, for libraries that call `type(weight)(...)`."""
        return Parameter(*args, **kwargs)

    def detach(self) -> Tensor:
        """Keeps the subclass when `Parameter(weight)` calls it, since that refuses any other."""
        view = super().detach()
        if sys._getframe(1).f_code is Parameter.__new__.__code__:
            view.__class__ = PagedParameter
        return view

    def __reduce_ex__(self, protocol: Any) -> Any:
        parts = self.data, self.requires_grad, OrderedDict[Any, Any](), attributes(self)
        return rebuild_parameter, parts


_MARKED: dict[type, type[Tensor]] = {Tensor: Paged, Parameter: PagedParameter}
_PLAIN: dict[type, Any] = {marked: plain for plain, marked in _MARKED.items()}
# Or torch would update and clip them with other kernels than plain tensors.
for _types in FOREACH_TYPES_OF_CLIPPING, FOREACH_TYPES_OF_OPTIMIZERS:
    _types.extend(_MARKED.values())


def _for_another_process(tensor: Tensor) -> Any:
    """Pickles a real copy of a paged tensor, for another process."""
    return reduce_tensor(deepcopy(tensor))


for _kind in _PLAIN:
    ForkingPickler.register(_kind, _for_another_process)


def attributes(tensor: Tensor) -> dict[str, Any]:
    """Returns the attributes that a tensor would have if it were not paged."""
    return {name: item for name, item in vars(tensor).items() if name != _OWNER}


def _tracked(result: Any, args: Iterable[Any]) -> Any:
    if isinstance(result, Tensor) and not owner_of(result):
        for owner in filter(None, map(owner_of, args)):
            owner.track(result)
    return result


def _set_data(tensor: Tensor, data: Tensor) -> None:
    owner = owner_of(data) or owner_of(tensor)
    if stand_ins := stand_in.owner_of(data):
        stand_ins.make_real(data)
    tensor.data = data
    disown(tensor)
    if owner and not owner.track(tensor):
        owner.take(*dict.fromkeys((tensor, data)))


def _can_be_shared(tensor: Tensor, force: bool = False) -> bool:
    """Returns whether `numpy()` of a plain tensor like it would return a view."""
    is_plain = tensor.is_cpu and not (tensor.is_conj() or tensor.is_neg())
    return is_plain and tensor.dtype in _IN_NUMPY and (force or not tensor.requires_grad)


def _to_numpy(tensor: Tensor) -> Any:
    return tensor.detach().numpy()


def _as_array(tensor: Tensor, dtype: Any = None) -> Any:
    array = Paged.__torch_function__(Tensor.numpy, (), (tensor,))
    return array if dtype is None else array.astype(dtype, copy=False)


def _of_a_copy(func: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    return func(real_copy(tensor).requires_grad_(tensor.requires_grad), *args, **kwargs)


def _computed(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    tensors = [item for item in tree_leaves((args, kwargs)) if isinstance(item, Tensor)]
    pages = {tensor: owner for tensor in tensors if (owner := owner_of(tensor))}
    if len({*pages.values()}) > 1 and lists.is_elementwise(func.__name__, args):
        return lists.one_by_one(partial(_computed, func), args, kwargs)
    builds_graph = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    is_raw = func.__name__ in _NEED_MEMORY
    runner = None if is_raw or is_recording() else next(iter(pages.values()), None)
    for tensor in tensors:
        if stand_ins := stand_in.owner_of(tensor):
            stand_ins.make_real(tensor)
    copies: dict[Tensor, Tensor] = {}
    for tensor, owner in pages.items():
        if owner is not runner and owner_of(tensor) and isinstance(tensor, Paged):
            if runner and not builds_graph:
                copies[tensor] = real_copy(tensor)
            else:
                owner.make_real(tensor)
    if not runner:
        result = func(*args, **kwargs)
        is_address = type(result) is int and func.__name__.endswith("data_ptr")
        return aliases.Address(result, storage_of(args[0])) if is_address else result
    if copies:
        args, kwargs = map_tensors(lambda tensor: copies.get(tensor, tensor), (args, kwargs))
    versions = [0 if copy.is_inference() else version_of(copy) for copy in copies.values()]
    result = runner.run(partial(func, *args, **kwargs), builds_graph, func.__name__ in _MAKE_STATE)
    for (tensor, copy), version in zip(copies.items(), versions, strict=True):
        if not copy.is_inference() and version_of(copy) != version:
            pages[tensor].run(partial(tensor.detach().copy_, copy), False, False)
    return result
