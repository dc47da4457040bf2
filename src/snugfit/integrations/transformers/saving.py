"""A `save_pretrained` that writes paged weights piece by piece, and atomically."""

import copy
import functools
import inspect
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any
from unittest import mock

from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion
from transformers.utils.hub import convert_file_size_to_int

from snugfit.capture.quantised import is_wrapper, parts_of
from snugfit.checkpoint.folders import write_folder
from snugfit.checkpoint.quantised import can_be_saved, flattened
from snugfit.checkpoint.streaming import has_pages, page_of
from snugfit.errors import InputError, UnsupportedError
from snugfit.integrations.transformers.recipes import Evaluation, Recipe

_SIGNATURE = inspect.signature(PreTrainedModel.save_pretrained)


def stream_saves(model: nn.Module) -> None:
    for part in model.modules():
        if isinstance(part, PreTrainedModel) and not isinstance(part.save_pretrained, _Save):
            vars(part)["save_pretrained"] = _Save(part, part.save_pretrained)


class _Save:
    def __init__(self, model: Any, plain: Callable[..., None]) -> None:
        self._model, self._plain = model, plain
        functools.update_wrapper(self, plain, updated=())

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        model = self._model
        quantiser = getattr(model, "hf_quantizer", None)
        # An adapter is saved alone.
        if model._hf_peft_config_loaded or not (has_pages(model) and _is_known(model, quantiser)):
            return self._plain(*args, **kwargs)
        call = _SIGNATURE.bind(model, *args, **kwargs)
        call.apply_defaults()
        given = call.arguments
        if given["push_to_hub"]:
            raise UnsupportedError("push_to_hub=True is not for paged weights; call push_to_hub()")
        if (folder := Path(given["save_directory"])).is_file():
            raise InputError(f"{folder} is a file, and save_pretrained needs a folder")
        if not given["is_main_process"]:
            return None
        state = model.state_dict() if given["state_dict"] is None else given["state_dict"]
        tensors, metadata = flattened(_kept(model, state))
        recipes: Any = {name: Recipe.of(tensor) for name, tensor in tensors.items()}
        if given["save_original_format"]:
            recipes = revert_weight_conversion(model, recipes)
        return write_folder(
            folder,
            recipes,
            functools.partial(self._describe, quantiser),
            shard_bytes=convert_file_size_to_int(given["max_shard_size"]),
            variant=given["variant"],
            pieces=Evaluation(recipes.values()).pieces,
            metadata=metadata,
        )

    def _describe(self, quantiser: Any, folder: Path) -> None:
        """Saves all but the weights, which a quantiser would fetch for itself."""
        patch = mock.patch.object(quantiser, "get_state_dict_and_metadata", return_value=({}, {}))
        with patch if quantiser else nullcontext():
            self._plain(folder, state_dict={})

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Save":
        return _Save(copy.deepcopy(self._model, memo), copy.deepcopy(self._plain, memo))

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles as the plain method, so that a pickled model loads where there is no snugfit."""
        return functools.partial, (self._plain,)


def _is_known(model: nn.Module, quantiser: Any) -> bool:
    """Returns whether snugfit knows the format in which the model's weights are saved."""
    methods = "bitsandbytes", "torchao"
    is_other = quantiser and quantiser.quantization_config.quant_method not in methods
    return not is_other and all(map(can_be_saved, filter(is_wrapper, model.parameters())))


def _kept(model: Any, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Returns the state without the weights that transformers ties to others when it loads them."""

    def place(tensor: Tensor) -> object:
        tensor = parts_of([tensor])[0]
        return page_of(tensor), tensor.storage_offset(), tensor.shape, tensor.stride()

    dropped = set(model._keys_to_ignore_on_save or ())
    for target, source in model.all_tied_weights_keys.items():
        if target in state and source in state and place(state[target]) == place(state[source]):
            dropped.add(target)
    return {name: tensor for name, tensor in state.items() if name not in dropped}
