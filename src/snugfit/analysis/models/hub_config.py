"""Finds and checks the config.json of a model, which is all that is read of it."""

import json
import os
import warnings
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from snugfit.analysis.inputs import dtype_name, parse_dtype
from snugfit.analysis.models.failures import cause, library
from snugfit.analysis.models.paths import expanded
from snugfit.errors import InputError

_NAME = "config.json"
_MOST_BYTES = 2**26
_MOST_LAYERS = 4096
_LAYERS = {
    "num_hidden_layers",
    "n_layer",
    "n_layers",
    "num_layers",
    "encoder_layers",
    "decoder_layers",
}
_SIZES = {
    *("hidden_size", "n_embd", "d_model", "intermediate_size", "vocab_size"),
    *("num_attention_heads", "num_key_value_heads", "n_head", "num_heads"),
}
# Any other may be fetched from the hub, as even flash_attention_2 is.
_BUILT_IN = {"attn": ("eager", "sdpa"), "experts": ("eager", "grouped_mm", "batched_mm")}
# These would read weights, or make the plain step another one.
_IGNORED = {"checkpoint_path", "use_pretrained_backbone", "gradient_checkpointing"}


def read_config(name: str) -> tuple[str, dict[str, Any]]:
    """Returns what to call the config's file in messages, and its fields."""
    local = _local(name)
    path, file = local or _downloaded(name), str(local or f"{name}/{_NAME}")
    if path.stat().st_size > _MOST_BYTES:
        raise InputError(f"{file} is too large to be a {_NAME}")
    try:
        fields = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise InputError(f"{file} is not JSON: {cause(error)}") from None
    if not isinstance(fields, dict):
        raise InputError(f"{file} holds a {type(fields).__name__}; expected an object of fields")
    if "model_type" not in fields and "pretrained_cfg" in fields:
        fields["model_type"] = "timm_wrapper"
    _check(file, fields)
    stated = fields.get("quantization_config")
    is_known = isinstance(stated, dict) and (
        stated.get("load_in_4bit") or stated.get("load_in_8bit")
    )
    if not is_known and fields.pop("quantization_config", None):
        warnings.warn(
            f"{file}: quantization_config is ignored, and weights count in full", stacklevel=2
        )
    return file, _tamed(file, fields)


def _local(name: str) -> Path | None:
    """Returns None if it can only be the name of a repository."""
    if not name:
        raise InputError("hf: needs a name or a folder, as in hf:openai-community/gpt2")
    path = expanded(name)
    if path.is_file():
        return path
    if path.is_dir():
        if not (path / _NAME).is_file():
            raise InputError(f"hf:{name}: there is no {path / _NAME}")
        return path / _NAME
    if name.startswith((".", "~")) or path.is_absolute() or len(path.parts) > 2:
        raise InputError(f"hf:{name}: there is no such folder.{_near_folders(path)}")
    return None


def _downloaded(name: str) -> Path:
    hub = library("huggingface_hub", f"hf:{name}")
    try:
        return Path(hub.hf_hub_download(name, _NAME))
    except Exception as error:  # from the hub, its client or the network
        first = error.__cause__ or error
        status = getattr(getattr(first, "response", None), "status_code", None)
        reason = cause(first)[:200]
        if status in (401, 403, 404):
            reason = f"HTTP {status}; a gated or private model needs `hf auth login`"
        cached = (entry.name for entry in _folders(Path(hub.constants.HF_HUB_CACHE)))
        known = [entry.removeprefix("models--").replace("--", "/") for entry in cached]
        near = " or ".join(f"hf:{n}" for n in get_close_matches(name, known, 2, 0.8) if n != name)
        guess = f" Did you mean {near}?" if near else _near_folders(Path(name))
        raise InputError(
            f"hf:{name}: there is no such folder, and the hub gave no {_NAME} ({reason}).{guess}"
        ) from None


def _near_folders(path: Path) -> str:
    near = get_close_matches(path.name, [folder.name for folder in _folders(path.parent)], 1)
    return f" Did you mean hf:{path.with_name(near[0])}?" if near else ""


def _folders(parent: Path) -> list[Path]:
    can_list = parent.is_dir() and os.access(parent, os.R_OK)
    return [entry for entry in parent.iterdir() if entry.is_dir()] if can_list else []


def _check(file: str, fields: dict[str, Any]) -> None:
    """Refuses what transformers would take, and then fail on elsewhere, or never finish with."""

    def refuse(key: str, expected: str) -> InputError:
        return InputError(f"{file}: {key} is {json.dumps(fields[key])[:60]}; expected {expected}")

    for key, value in fields.items():
        if value is None:
            continue
        is_number = isinstance(value, int | float | str)
        if key in _SIZES and is_number and not (type(value) is int and 0 < value < 2**31):
            raise refuse(key, "a whole number above 0")
        if key in _LAYERS and is_number and not (type(value) is int and 0 <= value <= _MOST_LAYERS):
            raise refuse(key, f"a whole number up to {_MOST_LAYERS}")
        if key == "architectures" and not (
            isinstance(value, list) and all(isinstance(item, str) for item in value)
        ):
            raise refuse(key, 'a list of classes, such as ["LlamaForCausalLM"]')
        if key in ("dtype", "torch_dtype"):
            try:
                dtype = parse_dtype("float32" if value == "auto" else value)
            except InputError:
                dtype = None
            if not (dtype and dtype.is_floating_point):
                raise refuse(key, '"float32", "bfloat16" or "float16"')
            fields[key] = dtype_name(dtype)


def _tamed(file: str, fields: dict[str, Any]) -> dict[str, Any]:
    """Removes what would fetch code, at any depth, or skip a layer in some steps."""
    kept: dict[str, Any] = {}
    for key, value in fields.items():
        part, marker, _ = key.lstrip("_").partition("_implementation")
        if marker and part in _BUILT_IN and value not in _BUILT_IN[part]:
            if value and not isinstance(value, bool):
                warnings.warn(
                    f"{file}: {key}={value!r} is ignored; this plan uses torch's kernels",
                    stacklevel=2,
                )
        elif key.endswith("layerdrop"):
            kept[key] = 0.0
        elif key not in _IGNORED:
            kept[key] = _tamed(file, value) if isinstance(value, dict) else value
    return kept
