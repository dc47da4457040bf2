"""A `save_pretrained` that writes paged weights piece by piece, and atomically."""

import copy
import functools
import inspect
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion
from transformers.utils.hub import convert_file_size_to_int

from snugfit.checkpoint.folders import write_folder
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
        # An adapter is saved alone, and quantised weights have a format of their own.
        is_special = model._hf_peft_config_loaded or getattr(model, "hf_quantizer", None)
        if is_special or not has_pages(model):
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
        recipes: Any = {name: Recipe.of(tensor) for name, tensor in _kept(model, state).items()}
        if given["save_original_format"]:
            recipes = revert_weight_conversion(model, recipes)
        return write_folder(
            folder,
            recipes,
            lambda scratch: self._plain(scratch, state_dict={}),  # all but the weights
            shard_bytes=convert_file_size_to_int(given["max_shard_size"]),
            variant=given["variant"],
            pieces=Evaluation(recipes.values()).pieces,
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Save":
        return _Save(copy.deepcopy(self._model, memo), copy.deepcopy(self._plain, memo))

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles as the plain method, so that a pickled model loads where there is no snugfit."""
        return functools.partial, (self._plain,)


def _kept(model: Any, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Returns the state without the weights that transformers ties to others when it loads them."""

    def place(tensor: Tensor) -> object:
        return page_of(tensor), tensor.storage_offset(), tensor.shape, tensor.stride()

    dropped = set(model._keys_to_ignore_on_save or ())
    for target, source in model.all_tied_weights_keys.items():
        if target in state and source in state and place(state[target]) == place(state[source]):
            dropped.add(target)
    return {name: tensor for name, tensor in state.items() if name not in dropped}
