"""TorchDynamo: which frames it may compile, and the moments at which it does."""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache, wraps
from types import CodeType, FunctionType
from typing import Any, TypeVar

import torch._dynamo
from torch._C._dynamo.eval_frame import set_code_exec_strategy, set_eval_frame
from torch._dynamo import trace_rules
from torch._dynamo.callback import CompilationCallbackHandler
from torch._dynamo.external_utils import wrap_inline
from torch._dynamo.types import FrameAction, FrameExecStrategy

Function = Callable[..., Any]
Marked = TypeVar("Marked", bound=Function)

COMPILING = CompilationCallbackHandler, "install_callbacks"  # spans each compilation
is_tracing = torch.compiler.is_dynamo_compiling

_passing: set[CodeType] = set()


def passes_through(function: Marked) -> Marked:
    """Marks a wrapper around the user's code. It is never the root of a graph, but that code is."""
    _passing.add(function.__code__)
    set_code_exec_strategy(
        function.__code__, FrameExecStrategy(FrameAction.SKIP, FrameAction.DEFAULT)
    )
    return function


def ends_graph(function: Marked) -> Marked:
    """Marks a function that `passes_through`, and that cannot be traced into a caller's graph."""
    vars(function).update(
        _torchdynamo_disable=True,
        _torchdynamo_disable_msg="A fitted model plans its own calls. To make one graph of it, "
        "compile it first, and then fit the result.",
    )
    return passes_through(function)


@ends_graph
def around(wrapper: Function, owner: Any, function: Function, *args: Any) -> Any:
    """Calls `wrapper(owner, function, *args)`. Of all that, only `function` may be compiled."""
    if (callback := set_eval_frame(None)) is None:
        return wrapper(owner, function, *args)
    try:
        return wrapper(owner, _compiled_by(callback, function), *args)
    finally:
        set_eval_frame(callback)


def _compiled_by(callback: Any, function: Function) -> Function:
    # As in `torch.compile`, one of torch's own layers needs a frame to be traced from.
    is_skipped = getattr(function, "__name__", "") == "forward" and trace_rules.check(function)
    root = wrap_inline(function) if is_skipped else function

    @passes_through
    def run(*args: Any, **kwargs: Any) -> Any:
        outer = set_eval_frame(callback)
        try:
            return root(*args, **kwargs)
        finally:
            set_eval_frame(outer)

    return run


def compiling_in(context: Callable[[], AbstractContextManager[Any]], plain: Function) -> Function:
    """Returns a replacement for `COMPILING` that enters `context` too."""

    @contextmanager
    @wraps(plain)
    def install(*args: Any, **kwargs: Any) -> Iterator[None]:
        with context(), plain(*args, **kwargs):
            yield

    return install


@cache
def never_compile(*packages: str) -> None:
    """Keeps Dynamo out of these packages' functions, and out of all that they call.

    Between two graphs it would compile any hook or mode that torch calls. Unlike with
    `torch.compiler.disable`, a call costs nothing more.
    """
    strategy = FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP)
    for name, module in list(sys.modules.items()):
        if name.startswith(packages):
            for code in {*_code_in(module, getattr(module, "__file__", ""))} - _passing:
                set_code_exec_strategy(code, strategy)


def _code_in(item: Any, file: str) -> Iterator[CodeType]:
    parts: list[Any] = []
    if type(item) is CodeType and item.co_filename == file:
        yield item
        parts = list(item.co_consts)
    elif type(item) is FunctionType:
        parts = [item.__code__, inspect.unwrap(item).__code__ if _wraps_function(item) else None]
    elif type(item) is property:
        parts = [item.fget]
    elif type(item) in (classmethod, staticmethod):
        parts = [item.__func__]
    elif _file_of(item) == file:
        parts = list(vars(item).values())
    for part in parts:
        yield from _code_in(part, file)


def _wraps_function(function: FunctionType) -> bool:
    return type(inspect.unwrap(function)) is FunctionType


def _file_of(item: Any) -> str | None:
    module = sys.modules.get(item.__module__) if inspect.isclass(item) else item
    return getattr(module, "__file__", None) if inspect.ismodule(module) else None
