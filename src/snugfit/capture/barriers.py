"""Makes a recording catch up before Python reads memory or random state without an op."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any, Protocol

import torch
from torch import Tensor

# The conversions to numbers are here because `torch.tensor([t])` calls them with modes off.
READERS = (
    *("tolist", "numpy", "data_ptr", "const_data_ptr", "untyped_storage", "apply_", "map_"),
    *("__dlpack__", "__repr__", "__float__", "__int__", "__index__", "__complex__"),
)


class Listener(Protocol):
    def awaits(self, tensor: Tensor) -> bool: ...
    def before_reading(self, tensor: Tensor) -> None: ...
    def before_random_state(self) -> None: ...


class _Thread(threading.local):
    listeners: tuple[Listener, ...] = ()  # several if one backward pass runs through two models


_thread = _Thread()
_lock = threading.Lock()
_restore: list[Callable[[], None]] = []
_users = 0


def recording() -> bool:
    return bool(_thread.listeners)


def read(tensor: Tensor) -> None:
    """Call this before reading a tensor's memory without an op."""
    for listener in _thread.listeners:
        listener.before_reading(tensor)


def read_elsewhere(tensor: Tensor, reader: Listener) -> None:
    """Call this before recording an op on what may be another recording's placeholder."""
    for listener in _thread.listeners:
        if listener is not reader and listener.awaits(tensor):
            listener.before_reading(tensor)


@contextmanager
def guarded(listener: Listener) -> Iterator[None]:
    """A `TorchFunctionMode` would do this without patching, but it makes torch's own layers
    leave their fused paths, and so changes results."""
    global _users
    with _lock:
        _users += 1
        if _users == 1:
            _install()
    _thread.listeners += (listener,)
    try:
        yield
    finally:
        _thread.listeners = _thread.listeners[:-1]
        with _lock:
            _users -= 1
            while _restore and not _users:
                _restore.pop()()


def _install() -> None:
    for name in READERS:
        if hasattr(Tensor, name):
            _replace(Tensor, name, _guarded_method(getattr(Tensor, name)))
    _replace(torch.random, "default_generator", _GuardedGenerator(torch.default_generator))
    if generators := torch.cuda.default_generators:
        _replace(torch.cuda, "default_generators", tuple(map(_GuardedGenerator, generators)))


def _replace(owner: Any, name: str, new: Any) -> None:
    old = vars(owner).get(name)
    setattr(owner, name, new)
    _restore.append(lambda: delattr(owner, name) if old is None else setattr(owner, name, old))


def _guarded_method(method: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(method)
    def guard(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        read(tensor)
        return method(tensor, *args, **kwargs)

    return guard


class _GuardedGenerator:
    def __init__(self, generator: torch.Generator) -> None:
        self.unguarded = generator

    def __getattr__(self, name: str) -> Any:
        for listener in _thread.listeners:
            listener.before_random_state()
        return getattr(self.unguarded, name)
