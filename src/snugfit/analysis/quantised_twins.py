"""Twins of bitsandbytes' weights, whose scales are attributes that no module lists."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn

from snugfit.capture import paged
from snugfit.capture.quantised import is_4bit, is_8bit, is_packed

Hollow = Callable[[Tensor], Tensor]


def add_scales(model: nn.Module, twins: Mapping[str, Tensor], hollow: Hollow) -> None:
    """Gives each such weight's twin its class, and twins of its scales."""
    for name, weight in model.named_parameters():
        if not is_packed(type(weight)):
            continue
        twin: Any = twins[name]
        twin.__class__ = paged.plain_class(weight)
        vars(twin).update(paged.attributes(weight))
        if is_4bit(type(weight)):
            twin.quant_state = _state(twin.quant_state, hollow)
        elif not twin.has_fp16_weights:
            layer: Any = model.get_submodule(name.rpartition(".")[0])
            scales = layer.state.SCB if twin.SCB is None else twin.SCB
            twin.CB, twin.SCB = (None, None) if scales is None else (twin.data, hollow(scales))


def views_in(twins: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Returns the other tensors on the weights' memory, through which 8-bit layers read them."""
    found = {f"{name}.CB": vars(it).get("CB") for name, it in twins.items() if is_8bit(type(it))}
    return {name: view for name, view in found.items() if view is not None}


def prepare_layers(model: nn.Module, is_virtual: bool) -> None:
    """Sets attributes of quantised layers for a call with no data. The caller restores them."""
    layer: Any
    for layer in model.modules():
        kind = type(dict(layer.named_parameters(recurse=False)).get("weight"))
        if is_4bit(kind) and is_virtual:
            layer.support_avx512bf16_for_cpu = False
        elif is_8bit(kind) and hasattr(layer, "state"):
            # It then dequantises its weight, and does not search its input for outliers.
            layer.state, layer.training = copy.copy(layer.state), True


def _state(state: Any, hollow: Hollow) -> Any:
    if state is None:
        return None
    twin = copy.copy(state)
    vars(twin).update({k: hollow(it) for k, it in vars(state).items() if isinstance(it, Tensor)})
    twin.state2 = _state(getattr(state, "state2", None), hollow)
    return twin
