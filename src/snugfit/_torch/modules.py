"""The private tables of modules and optimizers."""

import sys
from collections.abc import Callable, Iterator
from functools import partial
from operator import attrgetter
from typing import Any

from torch import nn
from torch.optim import optimizer
from torch.utils import _foreach_utils

CALL_CODE = nn.Module._call_impl.__code__  # runs once for each call of any module
APPLY = "_apply"  # the method that `to` and `cuda` call
CALL = "_call_impl"  # the method that runs a module's hooks and its `forward`
# An attribute that `__call__` calls in place of that. Copies and pickles leave it out.
CALL_OVERRIDE = "_compiled_call_impl"

_HOOKED_STEP = optimizer.Optimizer.profile_hook_step(print).__code__

parameter_table: Callable[[nn.Module], dict[str, Any]] = attrgetter("_parameters")
buffer_table: Callable[[nn.Module], dict[str, Any]] = attrgetter("_buffers")
child_table: Callable[[nn.Module], dict[str, Any]] = attrgetter("_modules")
forward_hook_tables = attrgetter("_forward_hooks", "_forward_pre_hooks")

# The classes of tensors for which optimizers and clipping use their `foreach` kernels.
FOREACH_TYPES_OF_OPTIMIZERS: list[Any] = optimizer._foreach_supported_types
FOREACH_TYPES_OF_CLIPPING: list[Any] = _foreach_utils._foreach_supported_types


def set_parameter_table(module: nn.Module, table: Any) -> None:
    vars(module)["_parameters"] = table


def convert_tensors(module: nn.Module, convert: Callable[[Any], Any]) -> None:
    module._apply(convert)


def around_this_step(optimizer: optimizer.Optimizer, around: Callable[..., Any]) -> None:
    """Has `around(step, *args, **kwargs)` run the step whose pre-hook calls this.

    No hook learns of a step that raises, so a pair of hooks could not stand for a context.
    """
    frame: Any = sys._getframe(1)
    while frame and frame.f_code is not _HOOKED_STEP:
        frame = frame.f_back
    steps = (vars(kind).get("step") for kind in type(optimizer).__mro__)
    cells = (cell for step in steps for cell in _cells_of_hooked(step))
    inner = frame and frame.f_locals["func"]
    if not (cell := next((it for it in cells if it.cell_contents is inner), None)):
        return

    def once(stepping: object, *args: Any, **kwargs: Any) -> Any:
        if stepping is not optimizer:  # another thread's, of the same class
            return inner(stepping, *args, **kwargs)
        cell.cell_contents = inner
        return around(partial(inner, stepping), *args, **kwargs)

    cell.cell_contents = once


def _cells_of_hooked(step: Any) -> Iterator[Any]:
    """Yields the cell in which torch's wrapper for hooks keeps the function that it wraps."""
    while step:
        if getattr(step, "__code__", None) is _HOOKED_STEP:
            yield step.__closure__[_HOOKED_STEP.co_freevars.index("func")]
        step = getattr(step, "__wrapped__", None)
