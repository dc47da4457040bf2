"""The scope that a thread is in, and the function mode that gives it the thread's tensor code.

A function mode lies above autograd, so a scope can record an op together with its derivative. It is
off during a call of a model, where torch's layers would leave their fused paths because of it.
"""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from snugfit._torch.modes import add_function_mode, remove_function_mode

Function = Callable[..., Any]
Args = tuple[Any, ...]
Kwargs = dict[str, Any]


class Scope(Protocol):
    def run(self, function: Function, args: Args, kwargs: Kwargs) -> Any:
        """Runs a function of torch's within the budget."""

    def flush(self) -> None:
        """Computes what `run` has only recorded."""


class Block(Protocol):
    """The scope of a `with` statement, whose budget holds in place of any model's own."""

    def call(self, module: nn.Module, function: Function, args: Args, kwargs: Kwargs) -> Any: ...
    def record(self, function: Function, args: Args, kwargs: Kwargs) -> Any: ...
    def move(self, module: nn.Module, convert: Function) -> None: ...
    def make_real(self, tensor: Tensor) -> None: ...
    def add_weights(self, weights: list[Tensor]) -> None: ...


class _Mode(TorchFunctionMode):
    def __init__(self, scope: Scope) -> None:
        self.scope = scope

    def __torch_function__(
        self, func: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        if torch.compiler.is_compiling() or thread.mode is not self:
            return func(*args, **kwargs or {})
        thread.mode = None  # torch has taken the mode off its stack for now
        try:
            return self.scope.run(func, args, kwargs or {})
        finally:
            thread.mode = self


class _Thread(threading.local):
    mode: _Mode | None = None  # while the program's own tensor code has control
    block: Block | None = None


thread = _Thread()


@contextmanager
def entered(scope: Scope) -> Iterator[None]:
    """Gives this thread's tensor code to `scope`."""
    with suspended():
        mode = thread.mode = _Mode(scope)
        add_function_mode(mode)
        try:
            yield
        finally:
            thread.mode = None
            remove_function_mode(mode)
            scope.flush()


@contextmanager
def suspended(flushes: bool = True) -> Iterator[Scope | None]:
    """Lets tensor code run as it is. Yields the scope that would have had it."""
    if not (mode := thread.mode):
        yield None
        return
    thread.mode, position = None, remove_function_mode(mode)
    try:
        if flushes:
            mode.scope.flush()
        yield mode.scope
    finally:
        thread.mode = mode
        if position is not None:
            add_function_mode(mode, position)


@contextmanager
def in_block(block: Block | None) -> Iterator[None]:
    outer, thread.block = thread.block, block
    try:
        yield
    finally:
        thread.block = outer


@contextmanager
def outside() -> Iterator[None]:
    """Leaves any scope, as data sets and snugfit's own functions do. It can be a decorator."""
    with suspended(), in_block(None):
        yield


def _flush() -> None:
    with suspended():
        pass


def _leave_for_good() -> None:
    if thread.mode:
        remove_function_mode(thread.mode)
    thread.mode = thread.block = None


if hasattr(os, "register_at_fork"):  # a data loader's worker is outside its parent's scope
    os.register_at_fork(before=_flush, after_in_child=_leave_for_good)
