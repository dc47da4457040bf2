"""Quantised weights in files, where each is several tensors, in its own library's format."""

import json
from collections.abc import Container, Mapping
from enum import Enum
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from snugfit.capture import paged
from snugfit.capture.paged_parts import watch_wrappers
from snugfit.capture.quantised import is_4bit, is_8bit, is_wrapper, named_parts, with_parts
from snugfit.checkpoint.buffers import put
from snugfit.checkpoint.reading import hold_the_same, read_header, read_whole
from snugfit.checkpoint.streaming import Stored, fill, session_of
from snugfit.errors import InputError

_PACKED = ""  # the name of the part that bitsandbytes stores under the weight's own key
_STATE = ".quant_state.bitsandbytes__"
_NAMES = "tensor_names"  # in torchao's metadata
_ANY = "layer.weight"  # torchao's functions need a name with a dot


class Format(Enum):
    FOUR_BIT = "bitsandbytes' 4 bits"
    EIGHT_BIT = "bitsandbytes' 8 bits"
    TORCHAO = "torchao's format"


class Quantised(NamedTuple):
    """A quantised weight in files."""

    format: Format
    shape: tuple[int, ...]  # of the weight that it stands for
    parts: dict[str, Stored]
    description: str = ""  # torchao's, of the class and its settings

    def equals(self, other: "Quantised") -> bool:
        is_alike = (self.description, self.parts.keys()) == (other.description, other.parts.keys())
        return is_alike and all(hold_the_same(it, other.parts[k]) for k, it in self.parts.items())

    def suits(self, weight: Tensor) -> bool:
        """Returns whether it can replace a weight. bitsandbytes' formats need its own layers."""
        if is_4bit(type(weight)):
            return self.format is Format.FOUR_BIT
        if is_8bit(type(weight)):
            return self.format is Format.EIGHT_BIT and not vars(weight)["has_fp16_weights"]
        return self.format is Format.TORCHAO


def shape_of(weight: Tensor) -> tuple[int, ...]:
    """Returns the shape of a weight, or of the one that it has packed."""
    state = vars(weight).get("quant_state")
    return tuple(state.shape if state else weight.shape)


def can_be_saved(wrapper: Tensor) -> bool:
    if not type(wrapper).__module__.startswith("torchao."):
        return False
    from torchao.prototype.safetensors.safetensors_utils import ALLOWED_TENSORS_SUBCLASSES

    return type(wrapper).__name__ in ALLOWED_TENSORS_SUBCLASSES


def flattened(state: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Returns the tensors with torchao's replaced by their parts, and metadata for the file."""
    if not any(map(is_wrapper, state.values())):
        return dict(state), {}
    tensors, metadata = dict[str, Tensor](), {_NAMES: json.dumps([*state])}
    for name, tensor in state.items():
        if is_wrapper(tensor):
            tensors |= {_prefix(name) + part: it for part, it in named_parts(tensor).items()}
        else:
            tensors[name] = tensor
        metadata[name] = _description(tensor)
    return tensors, metadata


def split(
    stored: Mapping[str, Stored], plain: Container[str] = ()
) -> tuple[dict[str, Stored], dict[str, Quantised]]:
    """Returns the tensors of files that are not quantised, and the weights that the others are.
    The keys in `plain` are taken to be no part of one."""
    rest, found, metadata_of = dict(stored), {}, cache(lambda path: read_header(path).metadata)

    def taken(prefix: str) -> dict[str, Stored]:
        return {
            key.removeprefix(prefix): rest.pop(key) for key in [*rest] if key.startswith(prefix)
        }

    for key, place in stored.items():
        layer, dot, last = key.rpartition(".")
        if key not in rest or key in plain:
            continue
        if _STATE in key and (name := key.rpartition(_STATE)[0]) in rest:
            found[name] = _four_bit(name, {_PACKED: rest.pop(name), **taken(f"{name}.")})
        elif last == "SCB" and (name := f"{layer}{dot}weight") in rest:
            rest.pop(f"{name}_format", None)
            found[name] = _eight_bit(name, {_PACKED: rest.pop(name), last: rest.pop(key)})
        elif last.startswith("_") and _NAMES in (metadata := metadata_of(place.path)):
            names = (f"{layer}{dot}{last[1:at]}" for at in range(2, len(last)) if last[at] == "_")
            if name := next((it for it in names if it in metadata), ""):
                found[name] = _of_torchao(name, taken(_prefix(name)), metadata[name])
    return rest, found


def replace_weights(model: nn.Module, weights: Mapping[str, Quantised]) -> None:
    """Gives a model these weights, by name, with their large parts left in their files."""
    aliases: dict[Tensor, list[str]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        aliases.setdefault(parameter, []).append(name)
    blanks = {name: _blanks(weight) for name, weight in weights.items()}
    parts = {it: (name, part) for name in weights for part, it in blanks[name].items()}
    sources = {it: weights[name].parts[part] for it, (name, part) in parts.items()}
    fill(model, sources, {it: name for it, (name, _) in parts.items()})
    session = session_of(model)
    for name, weight in weights.items():
        old, layer = model.get_parameter(name), model.get_submodule(name.rpartition(".")[0])
        if weight.format is Format.TORCHAO:
            watch_wrappers([new := _wrapper(weight.description, blanks[name])], session.pager.pages)
            new = nn.Parameter(new, requires_grad=False)
        else:
            new = blanks[name][_PACKED]
            paged.change_class(new, paged.plain_class(old))
            vars(new).update(paged.attributes(old))
            complete = _add_4bit_scales if weight.format is Format.FOUR_BIT else _add_8bit_scales
            complete(layer, new, weight, session.device)
        for alias in aliases[old]:
            put(model, alias, new)


def _prefix(name: str) -> str:
    layer, dot, last = name.rpartition(".")
    return f"{layer}{dot}_{last}_"


def _description(tensor: Tensor) -> str:
    """Has torchao describe a tensor. It copies what it is given, so that has no data."""
    from torchao.prototype.safetensors.safetensors_support import flatten_tensor_state_dict

    blank = with_parts(tensor, lambda it: torch.empty(it.shape, dtype=it.dtype, device="meta"))
    return flatten_tensor_state_dict({_ANY: blank})[1][_ANY]  # type: ignore[no-any-return]


def _wrapper(description: str, parts: Mapping[str, Tensor]) -> Tensor:
    from torchao.prototype.safetensors.safetensors_support import unflatten_tensor_state_dict

    tensors = {_prefix(_ANY) + name: part for name, part in parts.items()}
    metadata = {_NAMES: json.dumps([_ANY]), _ANY: description}
    return unflatten_tensor_state_dict(tensors, metadata)[0][_ANY]  # type: ignore[no-any-return]


def _blanks(weight: Quantised) -> dict[str, Tensor]:
    """Returns meta tensors for the parts that may be paged."""
    found = {
        k: torch.empty(it.shape, dtype=it.dtype, device="meta") for k, it in weight.parts.items()
    }
    if weight.format is Format.TORCHAO:
        return found
    return {_PACKED: nn.Parameter(found[_PACKED], requires_grad=False)}


def _damaged(name: str, parts: Mapping[str, Stored]) -> InputError:
    path = next(iter(parts.values())).path
    return InputError(f"{path}: the parts of the quantised weight {name} are incomplete or damaged")


def _four_bit(name: str, parts: dict[str, Stored]) -> Quantised:
    try:
        state = next(place for part, place in parts.items() if _STATE in f".{part}")
        settings = json.loads(read_whole(state).numpy().tobytes())
        shape, count = tuple(settings["shape"]), torch.Size(settings["shape"]).numel()
        blocks = -(-count // settings["blocksize"])
    except (ValueError, TypeError, KeyError, ZeroDivisionError):
        raise _damaged(name, parts) from None
    tables = "absmax", "quant_map"
    needed = {*tables, *(f"nested_{it}" for it in tables if "nested_blocksize" in settings)}
    packed = parts[_PACKED]
    is_short = 2 * torch.Size(packed.shape).numel() * packed.dtype.itemsize < count
    if is_short or not needed <= parts.keys() or parts["absmax"].shape != (blocks,):
        raise _damaged(name, parts)
    return Quantised(Format.FOUR_BIT, shape, parts)


def _eight_bit(name: str, parts: dict[str, Stored]) -> Quantised:
    packed = parts[_PACKED]
    if packed.dtype is not torch.int8 or parts["SCB"].shape != packed.shape[:1]:
        raise _damaged(name, parts)
    return Quantised(Format.EIGHT_BIT, packed.shape, parts)


def _of_torchao(name: str, parts: dict[str, Stored], description: str) -> Quantised:
    weight = Quantised(Format.TORCHAO, (), parts, description)
    try:
        return weight._replace(shape=tuple(_wrapper(description, _blanks(weight)).shape))
    except ImportError:
        raise
    except Exception as error:
        raise _damaged(name, parts) from error


def _add_4bit_scales(layer: Any, new: Any, weight: Quantised, device: torch.device) -> None:
    from bitsandbytes.functional import QuantState

    scales = {part: read_whole(place) for part, place in weight.parts.items() if part != _PACKED}
    layer.quant_state = state = QuantState.from_dict(scales, device)
    vars(new).update(
        quant_state=state,
        blocksize=state.blocksize,
        compress_statistics=state.nested,
        quant_type=state.quant_type,
        quant_storage=new.dtype,
        bnb_quantized=True,
    )


def _add_8bit_scales(layer: Any, new: Any, weight: Quantised, device: torch.device) -> None:
    layer.state.reset_grads()  # it has the earlier weight, if it has been called
    vars(new).update(CB=new.data, SCB=read_whole(weight.parts["SCB"]).to(device))
