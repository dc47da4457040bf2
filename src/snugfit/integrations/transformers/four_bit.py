"""Loads bitsandbytes' 4-bit layers a weight at a time, from files that are quantised or not.

Until they are filled, their weights are plain parameters of packed bytes.
"""

import dataclasses
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from snugfit.capture import paged
from snugfit.capture.quantised import is_4bit
from snugfit.checkpoint.buffers import put
from snugfit.checkpoint.reading import read_whole
from snugfit.checkpoint.streaming import Stored
from snugfit.errors import InputError
from snugfit.integrations.transformers.matching import match
from snugfit.integrations.transformers.recipes import Recipe


class FourBitLayers:
    def __init__(self, model: Any) -> None:
        self._model, modules = model, model.named_modules()
        layers = ((name, it) for name, it in modules if is_4bit(type(getattr(it, "weight", None))))
        self._layers: dict[str, Any] = {f"{name}.weight": layer for name, layer in layers}
        self._blanks = {name: layer.weight for name, layer in self._layers.items()}
        self._scales: dict[str, dict[str, Stored]] = {}  # of weights that are stored quantised
        self._states: dict[str, Any] = {}
        self._device = torch.device("cpu")

    def match(self, stored: Mapping[str, Stored], config: Any) -> tuple[dict[str, Recipe], Any]:
        """Does what `matching.match` does. `config` has transformers' quantiser."""
        is_packed, scales = config.hf_quantizer.pre_quantized, dict[Stored, dict[str, Stored]]()
        for key, place in stored.items() if is_packed else ():
            layer, found, part = key.rpartition(".weight.")
            if found and (weight := stored.get(f"{layer}.weight")):
                scales.setdefault(weight, {})[part] = place
        taken = {place for parts in scales.values() for place in parts.values()}
        for name, blank in self._blanks.items():
            self._put(
                name, _packed_like(blank) if is_packed else self._unpacked(name, config.dtype)
            )
        mapping = [it for it in config.weight_mapping or () if not _deserialises(it)]
        plain = dataclasses.replace(config, hf_quantizer=None, weight_mapping=mapping)
        weights = {key: place for key, place in stored.items() if place not in taken}
        recipes, info = match(self._model, weights, plain)
        for name, blank in self._blanks.items():
            if name not in recipes or (is_packed and recipes[name].source not in scales):
                where = config.pretrained_model_name_or_path
                raise InputError(f"{where} lacks the 4-bit weight {name}, or its scales")
            if is_packed:
                self._scales[name] = scales[recipes[name].source]  # type: ignore[index]
            else:
                recipes[name] = recipes[name].then(partial(self._pack, name), _packed_like(blank))
                self._put(name, _packed_like(blank))
        return recipes, info

    def quantise_on(self, device: torch.device) -> None:
        """A GPU's kernels may round otherwise than a CPU's."""
        self._device = device

    def finish(self) -> None:
        """Makes the filled weights bitsandbytes' own."""
        from bitsandbytes.functional import QuantState

        for name, layer in self._layers.items():
            if (state := self._states.get(name)) is None:
                scales = {part: read_whole(place) for part, place in self._scales[name].items()}
                state = QuantState.from_dict(scales, self._device)
            paged.change_class(layer.weight, type(self._blanks[name]))
            vars(layer.weight).update(
                vars(self._blanks[name]),
                quant_state=state,
                blocksize=state.blocksize,
                compress_statistics=state.nested,
                quant_type=state.quant_type,
                bnb_quantized=True,
            )
            layer.quant_state = state

    def _put(self, name: str, tensor: Tensor) -> None:
        weight: Any = nn.Parameter(tensor, requires_grad=False)
        weight._is_hf_initialized = True
        put(self._model, name, weight)

    def _is_transposed(self, name: str) -> bool:
        """GPT-2's layers store their weights that way."""
        return not issubclass(self._layers[name].source_cls, nn.Linear)

    def _unpacked(self, name: str, dtype: torch.dtype) -> Tensor:
        shape = self._blanks[name].shape[:: -1 if self._is_transposed(name) else 1]
        return torch.empty(shape, dtype=dtype, device="meta")

    def _pack(self, name: str, weight: Tensor) -> Tensor:
        blank, weight = self._blanks[name], weight.T if self._is_transposed(name) else weight
        options = vars(blank) | {"module": None}
        packed = type(blank)(weight, requires_grad=False, **options).to(self._device)
        self._states[name] = packed.quant_state
        return packed.data.cpu()  # type: ignore[no-any-return]


def _packed_like(blank: Any) -> Tensor:
    nbytes, dtype = (blank.numel() + 1) // 2, blank.quant_storage
    return torch.empty(-(-nbytes // dtype.itemsize), 1, dtype=dtype, device="meta")


def _deserialises(conversion: Any) -> bool:
    operations = getattr(conversion, "operations", ())
    return any(type(operation).__name__ == "Bnb4bitDeserialize" for operation in operations)
