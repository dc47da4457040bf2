"""bitsandbytes' 4-bit weights: parameters of packed bytes, with their scales as attributes."""

from collections.abc import Iterable

from torch import Tensor
from torch.nn import Parameter


def is_4bit(kind: type) -> bool:
    return kind.__name__ == "Params4bit" and kind.__module__.startswith("bitsandbytes.")


def scales_of(parameters: Iterable[Tensor]) -> list[Tensor]:
    """Returns the tensors that belong to these weights, and that no module lists."""
    subclassed = (weight for weight in parameters if type(weight) is not Parameter)
    states = [state for weight in subclassed if (state := vars(weight).get("quant_state"))]
    states += [inner for state in states if (inner := getattr(state, "state2", None))]
    return [item for state in states for item in vars(state).values() if isinstance(item, Tensor)]
