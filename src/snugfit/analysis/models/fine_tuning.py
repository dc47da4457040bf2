"""Quantises a model of transformers and gives it LoRA adapters, as a fine-tuning script would."""

import copy
import warnings
from functools import cache
from typing import Any

import torch
from torch import nn

from snugfit.analysis.models.failures import cause, library
from snugfit.analysis.models.subject import Subject
from snugfit.analysis.models.tasks import Transformer
from snugfit.capture.quantised import is_4bit, is_packed, is_wrapper
from snugfit.capture.weightless import meta_copy
from snugfit.errors import InputError

QUANTIZATIONS = "nf4", "fp4", "int8"
_MOST_RANK = 2**16


def prepared(subject: Subject, quantization: Any, lora: Any, dtype: torch.dtype | None) -> Subject:
    """Returns a subject on a copy of the model, or the same one if nothing is to change. A model
    whose config says that bitsandbytes has quantised it is quantised so."""
    module: Any = subject.module
    is_quantised = any(is_packed(type(it)) or is_wrapper(it) for it in module.parameters())
    if quantization is None and isinstance(subject, Transformer) and not is_quantised:
        quantization = _stated(subject)
    if quantization is None and lora is None:
        return subject
    if not isinstance(subject, Transformer):
        raise InputError(
            f"lora and quantization are for models of transformers, which {subject.name} is not. "
            "Plan a module that has its adapters, or its quantised layers, already."
        )
    if is_quantised:
        raise InputError(
            f"{subject.name} is quantised already. Plan it as it is, with any adapters in it; or "
            "give its name, with quantization and lora."
        )
    module, notes = meta_copy(module), []
    module = nn.Module.to(module, dtype) if dtype else module
    if quantization is not None:
        notes.append(_quantise(module, _quantization_config(quantization, module.dtype)))
    if lora is not None:
        module = _adapted(module, config := _lora_config(lora))
        notes.append(f"LoRA of rank {config.r}")
    return Transformer(f"{subject.name} ({', '.join(notes)})", module)


def _stated(subject: Transformer) -> Any:
    stated = getattr(subject.module.config, "quantization_config", None)
    if not isinstance(stated, dict):  # a model that transformers has loaded has an object there
        return None
    if not (stated.get("load_in_4bit") or stated.get("load_in_8bit")):
        return None
    library("bitsandbytes", f"{subject.name}, which is quantised,")
    try:
        return library("transformers", subject.name).BitsAndBytesConfig.from_dict(stated)
    except Exception as error:
        raise InputError(f"{subject.name} has a bad quantization_config: {cause(error)}") from error


def _quantization_config(given: Any, dtype: torch.dtype) -> Any:
    import transformers

    if isinstance(given, transformers.BitsAndBytesConfig | transformers.TorchAoConfig):
        return given
    if not isinstance(given, str) or (name := given.strip().lower()) not in QUANTIZATIONS:
        raise InputError(
            f"quantization={str(given)[:60]!r}: expected {', '.join(QUANTIZATIONS)}, or in "
            "Python a BitsAndBytesConfig or a TorchAoConfig"
        )
    library("bitsandbytes", f"quantization={name}")
    if name == "int8":
        return transformers.BitsAndBytesConfig(load_in_8bit=True)
    return transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type=name,
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=dtype,
    )


def _quantise(model: Any, config: Any) -> str:
    """Quantises meta weights, with transformers' choice of layers. Returns the method's name."""
    from transformers.quantizers import AutoHfQuantizer

    quantiser, dtype = (
        AutoHfQuantizer.from_config(copy.deepcopy(config), pre_quantized=False),
        model.dtype,
    )
    quantiser.validate_environment(device_map=None)
    quantiser.preprocess_model(model, dtype=dtype, device_map=None)
    for name, weight in [*model.named_parameters()]:
        if is_packed(type(weight)):
            _pack(model.get_submodule(name.rpartition(".")[0]), dtype)
        elif quantiser.param_needs_quantization(model, name):
            quantiser.get_quantize_ops().convert(
                {name: [weight.detach()]}, model=model, full_layer_name=name, missing_keys=set()
            )
    model.tie_weights()
    model.hf_quantizer = quantiser
    quantiser.postprocess_model(model)
    if config.quant_method == "torchao":
        return type(config.quant_type).__name__.removesuffix("Config")
    return "int8" if config.load_in_8bit else str(config.bnb_4bit_quant_type)


def _pack(layer: Any, dtype: torch.dtype) -> None:
    """Does what moving a layer to a device does, which bitsandbytes leaves out for `meta`."""
    from bitsandbytes import functional

    weight, floats = layer.weight, layer.weight.data.as_subclass(torch.Tensor).to(dtype)
    if layer.bias is not None:
        layer.bias.data = layer.bias.data.to(dtype)
    if is_4bit(type(weight)):
        names = "blocksize", "quant_type", "quant_storage"
        settings = {name: getattr(weight, name) for name in names}
        weight.data, weight.quant_state = functional.quantize_4bit(floats, **settings)
        layer.quant_state, weight.bnb_quantized = (state := weight.quant_state), True
        if weight.compress_statistics:  # bitsandbytes would leave its one table on `meta` for good
            state.nested, state.offset, table = True, state.absmax.mean(), _dynamic_table()
            state.absmax, state.state2 = functional.quantize_blockwise(
                state.absmax, table, blocksize=256
            )
    elif not weight.has_fp16_weights:
        weight.data, weight.SCB, _ = functional.int8_vectorwise_quant(floats.half())
        weight.CB = weight.data


@cache
def _dynamic_table() -> torch.Tensor:
    from bitsandbytes.functional import create_dynamic_map

    return create_dynamic_map()  # type: ignore[no-any-return]


def _lora_config(given: Any) -> Any:
    peft = library("peft", "lora")
    if isinstance(given, peft.LoraConfig):
        return copy.deepcopy(given)
    if type(given) is not int or not 0 < given <= _MOST_RANK:
        raise InputError(
            f"lora={str(given)[:60]}: expected a rank from 1 to {_MOST_RANK}, such as 16, or in "
            "Python a peft.LoraConfig"
        )
    return peft.LoraConfig(r=given, target_modules="all-linear")


def _adapted(model: Any, config: Any) -> nn.Module:
    import peft

    config.init_lora_weights = True  # the other ways read the weights, and make the same shapes
    try:
        with torch.device("meta"), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "fan_in_fan_out")
            return peft.get_peft_model(model, config).get_base_model()  # type: ignore[no-any-return]
    except ValueError as error:
        raise InputError(f"lora does not suit {type(model).__name__}: {cause(error)}") from error
