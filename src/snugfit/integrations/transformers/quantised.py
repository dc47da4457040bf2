"""Loads quantised layers a weight at a time, from files that are quantised or not.

Until they are filled, their weights are plain parameters on the meta device.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from snugfit.capture.quantised import is_packed, parts_of
from snugfit.checkpoint.buffers import put
from snugfit.checkpoint.quantised import Quantised, replace_weights, split
from snugfit.checkpoint.streaming import Stored, page_weights, session_of
from snugfit.errors import InputError, UnsupportedError
from snugfit.integrations.transformers.matching import match
from snugfit.integrations.transformers.recipes import Evaluation, Recipe

_AT_ONCE = 1 / 4  # of the budget is quantised before it is paged, which takes a search for aliases


def refuse_unknown_method(config: Any) -> None:
    fields = config if isinstance(config, dict) else vars(config) if config else {}
    method = fields.get("quant_method", "an unknown method")
    method = getattr(method, "value", method)
    is_bitsandbytes = fields.get("load_in_4bit") or fields.get("load_in_8bit")
    if fields and not (is_bitsandbytes or method in ("bitsandbytes", "torchao")):
        raise UnsupportedError(
            f"quantised weights ({method}) cannot be paged. Use the model in full precision, or "
            "quantised by bitsandbytes or torchao; or, if they fit, load them with transformers' "
            "own from_pretrained, and call snugfit.fit."
        )


class QuantisedLayers:
    def __init__(self, model: Any, quantiser: Any) -> None:
        self._model, self._quantiser = model, quantiser
        self._blanks = {name: it for name, it in model.named_parameters() if is_packed(type(it))}
        self._stored: dict[str, Quantised] = {}
        self._to_quantise: dict[str, Recipe] = {}

    def match(self, stored: Mapping[str, Stored], config: Any) -> tuple[dict[str, Recipe], Any]:
        """Does what `matching.match` does, and keeps the weights that are to be quantised."""
        model, is_stored = self._model, self._quantiser.pre_quantized
        names = (
            []
            if is_stored
            else [name for name, _ in model.named_parameters(remove_duplicate=False)]
        )
        names = [name for name in names if self._quantiser.param_needs_quantization(model, name)]
        for name in self._blanks:
            self._put_plain(name, config.dtype)
        # transformers renames the keys, so it is shown a plain tensor in place of each weight.
        rest, weights = split(stored)
        for target, source in model.all_tied_weights_keys.items():
            if target in weights and source in weights and weights[target].equals(weights[source]):
                del weights[target]
        if bare := [key for key in rest if key in self._blanks and is_stored]:
            raise _lacking(bare[0], config)
        shown = {
            key: next(iter(weight.parts.values()))._replace(shape=weight.shape, dtype=config.dtype)
            for key, weight in weights.items()
        }
        mapping = [it for it in config.weight_mapping or () if not _deserialises(it)]
        plain = dataclasses.replace(config, hf_quantizer=None, weight_mapping=mapping)
        recipes, info = match(model, rest | shown, plain)
        self._to_quantise = {name: recipes.pop(name) for name in names if name in recipes}
        self._keep_stored(recipes, {place: weights[key] for key, place in shown.items()})
        for name, blank in self._blanks.items():
            if not (
                name in self._to_quantise
                or (name in self._stored and self._stored[name].suits(blank))
            ):
                raise _lacking(name, config)
        return recipes, info

    @property
    def has_weights(self) -> bool:
        return bool(self._stored or self._to_quantise)

    def fill(self) -> None:
        """Gives the fitted model its quantised weights."""
        model, session = self._model, session_of(self._model)
        for name, blank in self._blanks.items():
            put(model, name, blank)
        replace_weights(model, self._stored)
        evaluation, unpaged = Evaluation(self._to_quantise.values()), 0
        for name, recipe in self._to_quantise.items():
            if model.get_parameter(name).is_meta:  # or it is tied to an earlier one
                # A GPU's kernels may round otherwise than a CPU's.
                self._quantise(name, evaluation.value(recipe).to(session.device))
                unpaged += sum(part.nbytes for part in parts_of([model.get_parameter(name)]))
            if unpaged > _AT_ONCE * session.planning.capacity:
                page_weights(model)
                unpaged = 0
        if unpaged:
            page_weights(model)

    def _keep_stored(self, recipes: dict[str, Recipe], weights: Mapping[Stored, Quantised]) -> None:
        for name, recipe in [*recipes.items()]:
            if isinstance(recipe.source, Stored) and recipe.source in weights:
                self._stored[name] = weights[recipe.source]
                del recipes[name]
            elif not weights.keys().isdisjoint(recipe.stored()):
                raise UnsupportedError(
                    f"transformers converts {name} as it loads, which snugfit cannot do to a "
                    "weight that is stored quantised. Load the model in full precision, with a "
                    "quantization_config."
                )

    def _put_plain(self, name: str, dtype: torch.dtype) -> None:
        layer = self._model.get_submodule(name.rpartition(".")[0])
        # GPT-2's layers store their weights transposed, until they are quantised.
        is_as_it_is = self._quantiser.pre_quantized or issubclass(layer.source_cls, nn.Linear)
        shape = self._blanks[name].shape[:: 1 if is_as_it_is else -1]
        weight = torch.empty(shape, dtype=dtype, device="meta")
        put(self._model, name, nn.Parameter(weight, requires_grad=False))

    def _quantise(self, name: str, weight: torch.Tensor) -> None:
        """Runs transformers' own step, which returns the new weights or puts them in place."""
        model, blank = self._model, self._model.get_parameter(name)
        tied = [
            other for other, it in model.named_parameters(remove_duplicate=False) if it is blank
        ]
        with torch.no_grad():
            made = self._quantiser.get_quantize_ops().convert(
                {name: [weight]}, model=model, full_layer_name=name, missing_keys=set()
            )
        for other, tensor in made.items():
            is_parameter = isinstance(tensor, nn.Parameter)
            put(model, other, tensor if is_parameter else nn.Parameter(tensor, blank.requires_grad))
        for other in tied:
            if other not in made:
                put(model, other, model.get_parameter(name))


def _lacking(name: str, config: Any) -> InputError:
    where = config.pretrained_model_name_or_path
    return InputError(f"{where} lacks the quantised weight {name}, or its scales")


def _deserialises(conversion: Any) -> bool:
    operations = getattr(conversion, "operations", ())
    return any(type(operation).__name__.endswith("Deserialize") for operation in operations)
