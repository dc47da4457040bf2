"""Inductor's compiled regions: the module that it generates for each, and its Triton kernels."""

from collections.abc import Callable, Iterator
from functools import partial
from types import FunctionType, MethodType
from typing import Any

import torch._dynamo  # the next import fails in a cycle unless this comes first
from torch._inductor.output_code import CompiledFxGraph
from torch.autograd.function import _SingleLevelFunction

REGION_CALL = CompiledFxGraph, "__call__"
FUNCTION_CALL = _SingleLevelFunction, "apply"  # which `autograd.Function.apply` goes on to
ALIGNMENT = 16  # bytes; kernels take an input to start at a multiple of this
_DEEPEST = 6  # wrappers around a module's entry point

raw_stream: Callable[[int], int] = lambda index: torch._C._cuda_getCurrentRawStream(index)  # noqa: E731


def apply_of(function: Any) -> Any:
    """Returns what `FUNCTION_CALL` is without a patch."""
    return super(_SingleLevelFunction, function).apply


def is_compiled(function: Any) -> bool:
    """Returns whether an autograd function stands for a compiled region."""
    return hasattr(function, "_aot_id")


def is_compiled_node(node: Any) -> bool:
    """Returns whether an autograd node is the backward pass of a compiled region."""
    return is_compiled(getattr(node, "_forward_cls", None))


def namespace_of(region: Any) -> dict[str, Any] | None:
    """Returns the globals of a region's generated module, if that is written in Python."""
    for function in _functions_in(region.current_callable, _DEEPEST):
        if function.__name__ == "call" and "extern_kernels" in function.__globals__:
            return function.__globals__
    return None


def _functions_in(item: Any, depth: int) -> Iterator[FunctionType]:
    """Yields a callable's function and those that it wraps, for alignment or for CUDA graphs."""
    parts: list[Any] = []
    if isinstance(item, FunctionType):
        yield item
        parts = [cell.cell_contents for cell in item.__closure__ or () if _is_filled(cell)]
    elif isinstance(item, MethodType):
        parts = [item.__func__]
    elif isinstance(item, partial):
        parts = [item.func, *item.args]
    for part in parts if depth else ():
        yield from _functions_in(part, depth - 1)


def _is_filled(cell: Any) -> bool:
    return bool(cell != type(cell)())


def triton_parameters(kernel: Any) -> list[str]:
    """Returns the names of the arguments that the module passes to a Triton kernel."""
    signature = kernel.triton_meta["signature"]
    return [name for name, kind in signature.items() if kind != "constexpr"]


def is_generated(kernel: Any) -> bool:
    """Returns whether Inductor wrote a Triton kernel, whose arguments are then named by use."""
    return kernel.heuristic_type.name not in ("USER_AUTOTUNE", "FIXED", "TEMPLATE")


def will_autotune(kernel: Any) -> bool:
    return len(kernel.launchers) != 1 or bool(kernel.inductor_meta.get("coordinate_descent_tuning"))
