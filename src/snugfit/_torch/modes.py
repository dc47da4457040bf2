"""The stacks of dispatch modes and function modes, and the recorders of each thread."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

from torch._C import (
    _len_torch_dispatch_stack,
    _len_torch_function_stack,
    _pop_torch_function_stack,
    _push_on_torch_function_stack,
)
from torch.utils._python_dispatch import TorchDispatchMode, _pop_mode, _push_mode


class _Thread(threading.local):
    recorders: tuple[Any, ...] = ()  # several if one backward pass runs through two models


thread = _Thread()


def is_recording() -> bool:
    return bool(thread.recorders)


def count_modes() -> int:
    """Returns how many dispatch modes are on in this thread."""
    return _len_torch_dispatch_stack()


@contextmanager
def without_modes() -> Iterator[None]:
    """Turns this thread's dispatch modes off. Unlike with `no_dispatch_modes`, new ones work."""
    modes = [_pop_mode() for _ in range(count_modes())]
    try:
        yield
    finally:
        for mode in reversed(modes):
            _push_mode(mode)


def _take_function_modes() -> list[Any]:
    return [_pop_torch_function_stack() for _ in range(_len_torch_function_stack())][::-1]


def add_function_mode(mode: object, position: int | None = None) -> None:
    """Puts a function mode on this thread's stack, by default at the top."""
    modes = _take_function_modes()
    modes.insert(len(modes) if position is None else position, mode)
    for each in modes:
        _push_on_torch_function_stack(each)


def remove_function_mode(mode: object) -> int | None:
    """Takes a function mode from anywhere on this thread's stack. Returns its position, if any."""
    modes = _take_function_modes()
    for each in modes:
        if each is not mode:
            _push_on_torch_function_stack(each)
    return next((at for at, each in enumerate(modes) if each is mode), None)


class ThreadMode(TorchDispatchMode):
    """A dispatch mode that changes nothing outside its own thread.

    torch's also saves and restores flags of the whole process. Two threads that overlap leave those
    set for good, and `torch.compile` then skips every function.
    """

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # the wrapper is slow, and `never_compile` does its job

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # or `torch.compile` would run nothing compiled under it

    def __enter__(self) -> Self:
        _push_mode(self)
        return self

    def __exit__(self, *_: Any) -> None:
        _pop_mode()


def let_compiled_code_take(base: type) -> None:
    """Lets compiled code take tensors of these classes. The dispatch mode under which it first runs
    would refuse any subclass, though they have no `__torch_dispatch__`."""
    import torch._dynamo  # noqa: F401  the next import fails in a cycle unless this comes first
    from torch._functorch._aot_autograd import runtime_wrappers

    class Types(tuple[type, ...]):
        def __contains__(self, kind: Any) -> bool:
            return issubclass(kind, base) or super().__contains__(kind)

    if known := vars(runtime_wrappers).get("HANDLED_TYPES"):  # older torch has no such mode
        vars(runtime_wrappers)["HANDLED_TYPES"] = Types(known)
