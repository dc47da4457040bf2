"""Makes modules that have no memory behind their weights."""

import copy
from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from snugfit.capture.quantised import is_packed, is_wrapper

Built = TypeVar("Built")
_SERIES = {torch.linspace, torch.logspace, torch.arange, torch.tensor, torch.as_tensor}


def built_on_meta(build: Callable[[], Built]) -> Built:
    try:
        with torch.device("meta"), _StayOnMeta():
            return build()
    except (RuntimeError, TypeError) as error:
        if "meta" not in str(error).lower():
            raise
    # Constructors do read their own numbers, as in `torch.linspace(0, rate, depth).tolist()`.
    with torch.device("meta"), _StayOnMeta(), _RealSeries():
        return build()


def settled(module: nn.Module) -> nn.Module:
    """Returns the module with every tensor on the meta device, as a parameter or a buffer."""
    if not all(tensor.is_meta for tensor in _tensors(module)):
        module = meta_copy(module)
    for part in module.modules():
        for name, tensor in _loose(part):
            if not tensor.requires_grad:  # else its own hook makes it anew, like `weight_norm`
                delattr(part, name)
                part.register_buffer(name, tensor, persistent=False)
    return module


def meta_copy(module: nn.Module) -> nn.Module:
    return copy.deepcopy(module, {id(tensor): _on_meta(tensor) for tensor in _tensors(module)})


def _on_meta(tensor: Tensor) -> Tensor:
    if is_wrapper(tensor) or is_packed(type(tensor)):  # a constructor may draw numbers for it
        dtype = tensor.dtype if tensor.is_floating_point() else None
        empty = torch.empty(tensor.shape, dtype=dtype, device="meta")
    else:
        empty = torch.empty_like(tensor, device="meta")
    if isinstance(tensor, nn.Parameter):
        return nn.Parameter(empty, tensor.requires_grad)
    return empty.requires_grad_(tensor.requires_grad)


def _tensors(module: nn.Module) -> Iterator[Tensor]:
    loose = (tensor for part in module.modules() for _, tensor in _loose(part))
    return chain(module.parameters(), module.buffers(), loose)


def _loose(module: nn.Module) -> list[tuple[str, Tensor]]:
    return [(name, item) for name, item in vars(module).items() if isinstance(item, Tensor)]


class _StayOnMeta(TorchFunctionMode):
    """Keeps tensors on the meta device, since model builders often end with `.to(device)`."""

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in (Tensor.cuda, Tensor.cpu) and args[0].is_meta:
            return args[0]
        if func is Tensor.to and args[0].is_meta:
            if len(args) > 1 and isinstance(args[1], str | int | torch.device):
                args = (args[0], "meta", *args[2:])
            kwargs = {name: item for name, item in kwargs.items() if name != "device"}
        return func(*args, **kwargs)


class _RealSeries(TorchFunctionMode):
    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _SERIES and kwargs.get("device") is None:
            kwargs = kwargs | {"device": "cpu"}
        return func(*args, **kwargs)
