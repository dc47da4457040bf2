"""Quantised weights and state, as the ordinary tensors that they are made of.

bitsandbytes' are parameters of packed bytes, with their scales as attributes. torchao's are wrapper
subclasses, which have no memory of their own, and name their parts in `__tensor_flatten__`.
"""

from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor, nn

_PLAIN = frozenset((Tensor, nn.Parameter))


def is_4bit(kind: type) -> bool:
    return kind.__name__ == "Params4bit" and kind.__module__.startswith("bitsandbytes.")


def is_8bit(kind: type) -> bool:
    return kind.__name__ == "Int8Params" and kind.__module__.startswith("bitsandbytes.")


def is_packed(kind: type) -> bool:
    """Returns whether this is one of bitsandbytes' classes of weights."""
    return is_4bit(kind) or is_8bit(kind)


def is_wrapper(tensor: Tensor) -> bool:
    """Returns whether a tensor is made of others, which only it uses. A `DTensor`'s are also
    written by collectives."""
    kind = type(tensor)
    return (
        kind not in _PLAIN
        and hasattr(kind, "__tensor_flatten__")
        and kind.__torch_dispatch__ is not Tensor.__torch_dispatch__
        and not kind.__module__.startswith("torch.")
    )


def named_parts(wrapper: Any) -> dict[str, Tensor]:
    found = {name: getattr(wrapper, name) for name in wrapper.__tensor_flatten__()[0]}
    return {name: part for name, part in found.items() if isinstance(part, Tensor)}


def parts_of(tensors: Iterable[Tensor]) -> list[Tensor]:
    """Returns the tensors, with each wrapper replaced by the tensors inside it."""
    found = []
    for tensor in tensors:
        if type(tensor) not in _PLAIN and is_wrapper(tensor):
            found += parts_of(named_parts(tensor).values())
        else:
            found.append(tensor)
    return found


def with_parts(tensor: Any, convert: Callable[[Tensor], Tensor]) -> Tensor:
    """Returns a wrapper like this one around its converted parts, or a converted plain tensor."""
    if not is_wrapper(tensor):
        return convert(tensor)
    parts = {name: with_parts(part, convert) for name, part in named_parts(tensor).items()}
    context = tensor.__tensor_flatten__()[1]
    return type(tensor).__tensor_unflatten__(parts, context, tensor.shape, tensor.stride())  # type: ignore[no-any-return]


def scales_of(parameters: Iterable[Tensor], modules: Callable[[], list[nn.Module]]) -> list[Tensor]:
    """Returns the tensors that belong to bitsandbytes' weights, and that no module lists."""
    packed = [it for it in parameters if type(it) not in _PLAIN and is_packed(type(it))]
    states = [state for weight in packed if (state := vars(weight).get("quant_state"))]
    states += [inner for state in states if (inner := getattr(state, "state2", None))]
    found = [item for state in states for item in vars(state).values()]
    if len(states) < len(packed):  # an 8-bit layer takes its weight's scales in its first call
        holders = (*packed, *(vars(module).get("state") for module in modules()))
        found += [getattr(holder, "SCB", None) for holder in holders]
    return [item for item in found if isinstance(item, Tensor)]
