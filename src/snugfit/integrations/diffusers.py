"""Loads a diffusers pipeline or model with its weights paged from their own files."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

try:
    import diffusers
except ModuleNotFoundError as error:
    error.add_note('Run: pip install diffusers "transformers>=5.0" "accelerate>=1.1"')
    raise

import torch
from diffusers.models import modeling_utils
from torch import nn
from transformers import PreTrainedModel

from snugfit.checkpoint.buffers import put
from snugfit.checkpoint.loading import load_tensors
from snugfit.checkpoint.shards import find_tensors, tensors_in
from snugfit.checkpoint.streaming import Stored
from snugfit.errors import InputError, UnsupportedError
from snugfit.fitting import active
from snugfit.integrations import transformers as paged_transformers

__all__ = ["from_pretrained"]

_PLACING = "device_map", "max_memory", "offload_folder", "parallel_config"
_REFUSED = {
    **dict.fromkeys(_PLACING, "snugfit places the weights itself"),
    "quantization_config": "quantised weights cannot be paged",
    "use_flashpack": "snugfit reads only safetensors files",
    "output_loading_info": "snugfit returns only the pipeline",
}
_PATCHING = threading.RLock()


@active.outside()
def from_pretrained(
    name: str | os.PathLike[str], *, pipeline_class: Any = None, **options: Any
) -> Any:
    """Returns a pretrained pipeline whose weights stay in their files until they are needed.

    Run it within `snugfit.budget(size, pipeline)`. Outside one, each model has the budget "auto".

    Args:
        name: a pipeline on the hub, or a folder.
        pipeline_class: such as `AutoPipelineForImage2Image`, or the class of one model, such as
            `AutoencoderKL`. By default, the one that `model_index.json` names.
        options: those of diffusers' `from_pretrained`, such as `torch_dtype` and `variant`.
    """
    for key, why in _REFUSED.items():
        if options.get(key):
            raise UnsupportedError(f"{key} cannot be used here, since {why}")
    kind: Any = pipeline_class or diffusers.DiffusionPipeline
    if not hasattr(kind, "from_pretrained"):
        raise TypeError(f"pipeline_class={kind!r}: give a class, such as StableDiffusionPipeline")
    fixed = {"use_safetensors": True, "low_cpu_mem_usage": True}
    try:
        with _paging_loaders():
            return kind.from_pretrained(os.path.expanduser(name), **options | fixed)  # noqa: PTH111
    except OSError as error:
        if error.errno:
            raise
        raise InputError(str(error)) from error  # diffusers' way to say "not found"


@contextmanager
def _paging_loaders() -> Iterator[None]:
    """Replaces, for this thread, the steps at which both libraries read a model's weights."""
    thread, is_inside = threading.current_thread(), False

    def instead(plain: Callable[..., Any], ours: Callable[..., Any]) -> Callable[..., Any]:
        def either(*args: Any, **kwargs: Any) -> Any:
            nonlocal is_inside
            if is_inside or threading.current_thread() is not thread:
                return plain(*args, **kwargs)
            try:
                is_inside = True
                return ours(*args, **kwargs)
            finally:
                is_inside = False

        return either

    methods = (
        (modeling_utils.ModelMixin, "_load_pretrained_model", _fill),
        (PreTrainedModel, "from_pretrained", _text_model),
    )
    with _PATCHING, ExitStack() as stack:
        for owner, name, ours in methods:
            method = classmethod(instead(vars(owner)[name].__func__, ours))
            stack.enter_context(mock.patch.object(owner, name, method))
        locate = instead(modeling_utils.load_state_dict, _locate)
        stack.enter_context(mock.patch.object(modeling_utils, "load_state_dict", locate))
        yield


def _locate(file: str, **_: Any) -> dict[str, Stored]:
    """Stands for a state dict, in which diffusers then renames the keys of older checkpoints."""
    return find_tensors(Path(file).absolute())


def _fill(
    _: type,
    model: nn.Module,
    located: dict[str, Stored] | None,
    files: list[str],
    where: object,
    *__: Any,
    dtype: torch.dtype | None = None,
    keep_in_fp32_modules: list[str] | None = None,
    hf_quantizer: object = None,
    **___: Any,
) -> tuple[Any, ...]:
    if hf_quantizer:
        raise UnsupportedError(f"{where} has quantised weights, which cannot be paged")
    stored = located or tensors_in(Path(file).absolute() for file in files)
    state = model.state_dict(keep_vars=True)
    for name, tensor in state.items():
        if dtype and tensor.is_floating_point():
            is_kept = not {*name.split(".")}.isdisjoint(keep_in_fp32_modules or ())
            if (wanted := torch.float32 if is_kept else dtype) != tensor.dtype:
                other = tensor.detach().to(wanted)
                is_weight = isinstance(tensor, nn.Parameter)
                put(model, name, nn.Parameter(other, tensor.requires_grad) if is_weight else other)
    # diffusers too passes over what the model has no use for.
    load_tensors(model, {name: it for name, it in stored.items() if name in state}, files[0])
    return model, [], [name for name in stored if name not in state], [], None, []


def _text_model(kind: type, folder: str, **options: Any) -> Any:
    given = {key: value for key, value in options.items() if value is not None}
    return paged_transformers.from_pretrained(folder, model_class=kind, **given)
