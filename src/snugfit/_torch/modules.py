"""The private tables of modules and optimizers."""

from collections.abc import Callable
from operator import attrgetter
from typing import Any

from torch import nn
from torch.optim import optimizer
from torch.utils import _foreach_utils

CALL_CODE = nn.Module._call_impl.__code__  # runs once for each call of any module
APPLY = "_apply"  # the method that `to` and `cuda` call

parameter_table: Callable[[nn.Module], dict[str, Any]] = attrgetter("_parameters")
buffer_table: Callable[[nn.Module], dict[str, Any]] = attrgetter("_buffers")
child_table: Callable[[nn.Module], dict[str, Any]] = attrgetter("_modules")
forward_hook_tables = attrgetter("_forward_hooks", "_forward_pre_hooks")

# The classes of tensors for which optimizers and clipping use their `foreach` kernels.
FOREACH_TYPES_OF_OPTIMIZERS: list[Any] = optimizer._foreach_supported_types
FOREACH_TYPES_OF_CLIPPING: list[Any] = _foreach_utils._foreach_supported_types


def convert_tensors(module: nn.Module, convert: Callable[[Any], Any]) -> None:
    module._apply(convert)
