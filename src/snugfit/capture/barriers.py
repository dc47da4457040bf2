"""Flushes a recording before Python reads memory or random state without an op.

The patches are installed while any thread records, and affect only the threads that do.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from enum import Enum, auto
from functools import lru_cache, wraps
from typing import Any, Protocol

import torch
import torch.utils.dlpack
from torch import Tensor

from snugfit._torch import autograd, profiling
from snugfit._torch.dispatch import layer_functions
from snugfit._torch.modes import is_recording, thread
from snugfit._torch.patches import Patches, SharedPatches
from snugfit._torch.tensors import has_storage, storage_of
from snugfit.capture import aliases, compiler_patches, cudnn_rnn


class Use(Enum):
    """What Python does with a tensor's memory."""

    READ = auto()
    ADDRESS = auto()  # passes its address to a kernel, which may read and write it
    ALIAS = auto()  # shares it with an array, which holds a tensor on it
    STORAGE = auto()  # takes its storage, whose lifetime cannot be followed


# The conversions to numbers are here because `torch.tensor([t])` calls them with modes off.
READERS = {
    **dict.fromkeys(("tolist", "__repr__", "__float__", "__int__", "__index__"), Use.READ),
    "__complex__": Use.READ,
    **dict.fromkeys(("data_ptr", "const_data_ptr", "apply_", "map_", "map2_"), Use.ADDRESS),
    **dict.fromkeys(("numpy", "__dlpack__"), Use.ALIAS),
    "untyped_storage": Use.STORAGE,
}
# Composite ops whose C++ reads integer tensors directly, before any dispatch mode sees them.
_READ_INTEGERS = (
    *((torch, "tensor_split"), (Tensor, "tensor_split"), (torch, "ctc_loss")),
    *((layer_functions, "_pad_packed_sequence"), (layer_functions, "_pack_padded_sequence")),
)
_WRAPPERS = 64  # of each kind, which are kept since each call of a model installs them
_GENERATOR_METHODS = (
    *("get_state", "set_state", "manual_seed", "seed", "get_offset", "set_offset", "philox_state"),
    *("clone_state", "graphsafe_get_state", "graphsafe_set_state", "__reduce__", "__setstate__"),
)


class Listener(Protocol):
    def awaits(self, tensor: Tensor) -> bool: ...
    def before_reading(self, tensor: Tensor, use: Use = Use.READ) -> None: ...
    def before_random_state(self, generator: torch.Generator) -> None: ...
    def track(self, tensor: Tensor) -> None: ...


def read(tensor: Tensor, use: Use = Use.READ) -> None:
    """Flushes what a tensor depends on. Call this before reading its memory without an op."""
    for listener in thread.recorders:
        listener.before_reading(tensor, use)


def read_elsewhere(tensor: Tensor, reader: Listener) -> None:
    """Flushes other recordings that a tensor depends on, before `reader` records an op on it."""
    for listener in thread.recorders:
        if listener is not reader and listener.awaits(tensor):
            listener.before_reading(tensor)


@contextmanager
def guarded(listener: Listener) -> Iterator[None]:
    """Patches torch to notify `listener`. A `TorchFunctionMode` would need no patches, but it makes
    torch's own layers leave their fused paths, and so changes results."""
    with _PATCHES, compiler_patches.PATCHES:
        thread.recorders += (listener,)
        try:
            yield
        finally:
            thread.recorders = thread.recorders[:-1]


def _install(patches: Patches) -> None:
    for name, use in READERS.items():
        if hasattr(Tensor, name):
            patches.replace(Tensor, name, _guarded_reader(getattr(Tensor, name), use))
    for module in torch, torch.utils.dlpack:
        patches.replace(module, "to_dlpack", _guarded_reader(module.to_dlpack, Use.ALIAS))
    for owner, name in _READ_INTEGERS:
        patches.replace(owner, name, _reading_integers(getattr(owner, name)))
    patches.replace(Tensor, "as_subclass", _tracked(Tensor.as_subclass))
    for owner, name, wrapper in cudnn_rnn.replacements():
        patches.replace(owner, name, wrapper)
    methods = {name: vars(torch.Generator).get(name) for name in _GENERATOR_METHODS}
    patches.replace_generator_methods({k: _guarded_state(it) for k, it in methods.items() if it})
    graph, name = torch.autograd.graph, "disable_saved_tensors_hooks"
    patches.replace(graph, name, _without_our_hooks(getattr(graph, name)))
    patches.report_dispatch_mode(is_recording)


_PATCHES = SharedPatches(_install)


@lru_cache(_WRAPPERS)
def _guarded_reader(method: Callable[..., Any], use: Use) -> Callable[..., Any]:
    @wraps(method)
    def guard(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not thread.recorders:
            return method(tensor, *args, **kwargs)
        for other in args:  # of `map_`
            if isinstance(other, Tensor):
                read(other)
        read(tensor, use)
        with profiling.shown():
            result = method(tensor, *args, **kwargs)
        if use is Use.ADDRESS and type(result) is int and has_storage(tensor):
            return aliases.Address(result, storage_of(tensor))
        return result

    return guard


@lru_cache(_WRAPPERS)
def _reading_integers(function: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(function)
    def guard(*args: Any, **kwargs: Any) -> Any:
        for item in (*args[1:], *kwargs.values()):
            if isinstance(item, Tensor) and item.dim() < 2 and not item.is_floating_point():
                read(item)
        return function(*args, **kwargs)

    return guard


@lru_cache(_WRAPPERS)
def _tracked(method: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a method that makes a new tensor object which no dispatch mode sees."""

    @wraps(method)
    def track(*args: Any, **kwargs: Any) -> Any:
        result = method(*args, **kwargs)
        for listener in thread.recorders:
            listener.track(result)
        return result

    return track


@lru_cache(_WRAPPERS)
def _guarded_state(method: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(method)
    def guard(generator: torch.Generator, *args: Any, **kwargs: Any) -> Any:
        for listener in thread.recorders:
            listener.before_random_state(generator)
        return method(generator, *args, **kwargs)

    return guard


@lru_cache(_WRAPPERS)
def _without_our_hooks(disable: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps the context in which `torch.func.grad` refuses saved-tensor hooks."""

    @contextmanager
    @wraps(disable)
    def guard(message: str) -> Iterator[None]:
        is_ours = thread.recorders and not autograd.is_checkpointing()
        with autograd.without_saved_tensor_hooks() if is_ours else nullcontext(), disable(message):
            yield

    return guard
