"""The dispatcher: operators, their schemas and kernels, and the guards that bypass its layers."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from operator import attrgetter
from typing import Any

import torch
from torch import _C
from torch._C import DispatchKey
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode

__all__ = ["DispatchKey", "FakeTensor", "FakeTensorMode", "OpOverload"]

Guard = Callable[[], AbstractContextManager[Any]]

Args = tuple[Any, ...]
Kwargs = dict[str, Any]
Autocast = tuple[tuple[str, torch.dtype], ...]  # the device types on which it is on, and its types

_Untyped: Any = _C
_AUTOCAST_KEYS = {"cpu": DispatchKey.AutocastCPU, "cuda": DispatchKey.AutocastCUDA}
_UNCHANGED = nullcontext()

no_dispatch_modes: Guard = _C._DisableTorchDispatch
no_torch_function: Guard = _Untyped.DisableTorchFunction
no_subclass_function: Guard = _Untyped.DisableTorchFunctionSubclass
with_torch_function: Guard = _Untyped._EnableTorchFunction
no_autocast: Guard = _C._DisableAutocast
callers_state: Guard = _Untyped._RestorePythonTLSSnapshot  # as it was outside a dispatch mode
excluding: Callable[[DispatchKey, bool], Any] = _C._SetExcludeDispatchKeyGuard

schema_of: Callable[[Any], Any] = attrgetter("_schema")
overload_name: Callable[[Any], str] = attrgetter("_overloadname")
overload_names: Callable[[Any], list[str]] = attrgetter("_overload_names")
all_op_names: Callable[[], list[str]] = _C._dispatch_get_all_op_names
is_registered: Callable[[str], bool] = _C._dispatch_has_kernel
has_kernel_for: Callable[[str, Any], bool] = _C._dispatch_has_kernel_for_dispatch_key
scoped_library = torch.library._scoped_library
functions: Any = _C._VariableFunctions  # those of the namespace `torch`, whatever is patched there
layer_functions: Any = torch._VF  # the namespace through which torch's own layers call them


def schema_if_any(op: Any) -> Any:
    return getattr(op, "_schema", None)


def named_arguments(op: Any, args: Args, kwargs: Kwargs) -> Kwargs:
    """Returns all arguments of a call by name, defaults included, in the order of its schema."""
    named = {it.name: it.default_value for it in schema_of(op).arguments}
    return named | dict(zip(named, args, strict=False)) | kwargs


def overload_of(op: Any) -> Any:
    """Returns the operator behind what `torch.library.custom_op` returns, or else `op`."""
    return getattr(op, "_opoverload", op)


def call_kernel(op: Any, key: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Calls the C++ kernel that an operator has for one dispatch key."""
    return op._op_dk(key, *args, **kwargs)


def autocast_inside(op: Any) -> Autocast:
    """Returns the autocast that plain PyTorch would run a custom op's kernel under.

    Call it in a dispatch mode, which itself runs with autocast off. An op that has a rule for
    autocast has been cast already.
    """
    if op.namespace == "aten" or not isinstance(op, OpOverload):
        return ()
    with callers_state():
        on = [kind for kind in _AUTOCAST_KEYS if torch.is_autocast_enabled(kind)]
    uncast = (kind for kind in on if not has_kernel_for(op.name(), _AUTOCAST_KEYS[kind]))
    return tuple((kind, torch.get_autocast_dtype(kind)) for kind in uncast)


def autocasting(autocast: Autocast) -> AbstractContextManager[Any]:
    """Turns autocast on at once, until the context that it returns ends."""
    if not autocast:
        return _UNCHANGED
    stack = ExitStack()
    for kind, dtype in autocast:
        stack.enter_context(torch.autocast(kind, dtype, cache_enabled=False))
    return stack
