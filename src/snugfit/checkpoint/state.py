"""The tensors of a model that a file holds."""

import re
from collections.abc import Mapping

from torch import Tensor, nn

from snugfit.capture.paged import owner_of
from snugfit.capture.quantised import is_packed
from snugfit.checkpoint.quantised import can_be_saved
from snugfit.errors import UnsupportedError

_SCALE = re.compile(r"\b(weight\.(quant_state\.)?\w+|SCB|weight_format)$")


def state_of(model: nn.Module) -> dict[str, Tensor]:
    """Returns the very parameters and buffers, so tied ones are one object under several names."""
    state = model.state_dict(keep_vars=True)
    for name, item in state.items():
        _check(name, item)
    return state


def scales_in(state: Mapping[str, Tensor]) -> dict[str, str]:
    """Returns the keys that bitsandbytes adds to a state for a weight, each with the weight's."""
    packed = {name for name, tensor in state.items() if is_packed(type(tensor))}
    weights = {name: _SCALE.sub("weight", name) for name in state if name not in packed}
    return {name: weight for name, weight in weights.items() if weight in packed}


def ties_in(state: Mapping[str, Tensor]) -> list[list[str]]:
    """Returns the names of each tensor."""
    names: dict[int, list[str]] = {}
    for name, tensor in state.items():
        names.setdefault(id(tensor), []).append(name)
    return [*names.values()]


def _check(name: str, item: object) -> None:
    kind, library = type(item).__name__, type(item).__module__.partition(".")[0]
    if not isinstance(item, Tensor):
        what = f"a {kind}"
    elif item.is_quantized:
        what = f"quantised ({library}'s {kind})"
    elif hasattr(item, "__tensor_flatten__") and not (owner_of(item) or can_be_saved(item)):
        what = f"{library}'s {kind}"
    elif nn.parameter.is_lazy(item):
        what = "of a lazy module that has not run yet"
    else:
        return
    raise UnsupportedError(
        f"{name} is {what}, which has no format in safetensors. Use the model's "
        "state_dict and load_state_dict."
    )
