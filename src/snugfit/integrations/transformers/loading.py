"""`from_pretrained`: transformers' own, with the step that reads the weights replaced."""

import inspect
import os
import threading
from pathlib import Path
from typing import Any
from unittest import mock

import transformers
from transformers import AutoConfig, PreTrainedModel

from snugfit.analysis.models.hub import class_for
from snugfit.api import fit
from snugfit.checkpoint.shards import find_tensors, listed, tensors_in
from snugfit.engine.options import Budget, Size, read_options
from snugfit.errors import BudgetError, InputError, UnsupportedError
from snugfit.fitting import active
from snugfit.integrations.transformers.matching import fill_from_recipes, load_weights, match
from snugfit.integrations.transformers.quantised import QuantisedLayers, refuse_unknown_method
from snugfit.integrations.transformers.recipes import Recipe
from snugfit.integrations.transformers.saving import stream_saves
from snugfit.units import format_bytes

_OF_FIT = inspect.signature(fit).parameters.keys()
_OF_OPTIONS = inspect.signature(read_options).parameters.keys()
_OF_HUB = ("cache_dir", "force_download", "local_files_only", "revision", "subfolder", "token")
_PLACING = ("device_map", "max_memory", "offload_folder", "distributed_config", "tp_plan")
_REFUSED = {
    **dict.fromkeys(_PLACING, "places the weights itself"),
    **dict.fromkeys(("state_dict", "gguf_file"), "reads only safetensors files"),
    "output_loading_info": "returns only the model",
}
_PATCHING = threading.RLock()


@active.outside()
def from_pretrained(
    name: str | os.PathLike[str], budget: Size = "auto", *, model_class: Any = None, **options: Any
) -> Any:
    """Returns a pretrained model that is fitted to `budget`, and whose weights stay in their files.

    Args:
        name: a model on the hub, or a folder.
        model_class: such as `AutoModelForSequenceClassification` or `LlamaForCausalLM`. By
            default, the one that the config names.
        options: those of `snugfit.fit`, and those of transformers' `from_pretrained`, such as
            `dtype`, `revision` and `num_labels`.
    """
    fit_options = {key: options.pop(key) for key in [*options] if key in _OF_FIT}
    checked = {key: value for key, value in fit_options.items() if key in _OF_OPTIONS}
    limit = read_options(budget, **checked).budget  # before a download, which may take hours
    _refuse_options(options)
    if model_class is not None and not hasattr(model_class, "from_pretrained"):
        raise TypeError(f"model_class={model_class!r}: give a class, such as AutoModelForCausalLM")
    where = _located(name, options)
    reader = _Reader(limit)
    try:
        found = model_class or _named_class(where, options)
        with _PATCHING, mock.patch.object(PreTrainedModel, "_load_pretrained_model", reader):
            # Kernels from the hub would be chosen for the meta device.
            defaults = {"use_safetensors": True, "use_kernels": False}
            model = found.from_pretrained(where, **defaults | options)
    except OSError as error:
        if error.errno:
            raise
        raise InputError(str(error)) from error  # transformers' way to say "not found"
    if model is not reader.model:
        raise UnsupportedError(f"{type(model).__name__} loads its weights in a way of its own")
    fill_from_recipes(fit(model, budget, **fit_options), reader.recipes)
    if reader.quantised:
        reader.quantised.fill()
    stream_saves(model)
    return model


class _Reader:
    """Stands in for `PreTrainedModel._load_pretrained_model`, for one model."""

    def __init__(self, budget: Budget) -> None:
        self._budget, self._thread = budget, threading.current_thread()
        self.model: Any = None
        self.recipes: dict[str, Recipe] = {}
        self.quantised: QuantisedLayers | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        is_ours = self.model is None and threading.current_thread() is self._thread
        return (self._read if is_ours else load_weights)(*args, **kwargs)

    def _read(self, model: Any, _: object, files: list[str], config: Any) -> tuple[Any, None]:
        refuse_unknown_method(getattr(model.config, "quantization_config", None))
        self.model = model
        stored = tensors_in(Path(file).absolute() for file in files)
        if config.hf_quantizer:
            self.quantised = QuantisedLayers(model, config.hf_quantizer)
            self.recipes, info = self.quantised.match(stored, config)
        else:
            self.recipes, info = match(model, stored, config)
        what = f"{config.pretrained_model_name_or_path} has no weights for"
        if not (self.recipes or (self.quantised and self.quantised.has_weights)):
            raise InputError(f"{what} {type(model).__name__}: it has {listed(stored)}")
        new = sorted(info.missing_and_mismatched() - model.all_tied_weights_keys.keys())
        needed = sum(model.get_parameter_or_buffer(name).nbytes for name in new)
        if isinstance(self._budget, int) and needed > self._budget:
            raise BudgetError(
                f"{what} {listed(new)}. New weights are made in memory, and these take "
                f"{format_bytes(needed)}. Check model_class, or raise the budget.",
                needed,
                lower_bound=True,
            )
        return info, None


def _located(name: str | os.PathLike[str], options: dict[str, Any]) -> str:
    """Returns the name or folder to load from. A folder is checked now, since transformers would
    trip over a bad shard with no name."""
    path = Path(name).expanduser()
    if not path.exists():
        if isinstance(name, str) and not name.startswith((".", "~")) and not path.is_absolute():
            return name
        raise InputError(f"there is no folder {path}")
    if not path.is_dir():
        raise InputError(f"{path} is a file. Give its folder, or use snugfit.load(model, file).")
    folder = path / options.get("subfolder", "")
    if (folder / "adapter_config.json").exists():
        raise InputError(
            f"{folder} holds an adapter. Load its base model, and then use "
            "peft.PeftModel.from_pretrained(model, folder)."
        )
    if "config" not in options and not (folder / "config.json").exists():
        raise InputError(f"{folder} has no config.json. Build the model, and use snugfit.load.")
    if not options.get("variant"):
        find_tensors(folder)
    return str(path)


def _named_class(where: str, options: dict[str, Any]) -> Any:
    config = options.get("config") or where
    if isinstance(config, str | os.PathLike):
        hub = {key: options[key] for key in _OF_HUB if key in options}
        try:
            config = AutoConfig.from_pretrained(config, trust_remote_code=False, **hub)
        except ValueError as error:
            raise InputError(
                f"{error}\nFor a model with code of its own, also give snugfit a model_class, "
                "such as AutoModelForCausalLM."
            ) from error
    refuse_unknown_method(getattr(config, "quantization_config", None))
    file = f"{where}/config.json"
    return class_for(transformers, file, {"architectures": config.architectures}, config)


def _refuse_options(options: dict[str, Any]) -> None:
    refuse_unknown_method(options.get("quantization_config"))
    for key, why in _REFUSED.items():
        if options.get(key):
            raise UnsupportedError(f"{key} cannot be used here, since snugfit {why}")
