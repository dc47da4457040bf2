"""The vision models of transformers, as encoders of patches."""

import inspect
import warnings
from pathlib import Path
from typing import Any

import torch
import transformers
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from timm.models import adapt_input_conv
from torch import Tensor, nn

from snugfit.errors import InputError
from snugfit.slides.study.models.architecture import Architecture
from snugfit.slides.study.models.sources import ModelSource, explained

_USUAL_SIZE = 224


def create(
    source: ModelSource, weights: str | None, channels: int, patch_size: int | None
) -> tuple[nn.Module, Architecture]:
    if weights not in (None, "none"):
        raise InputError(
            f"--weights is for timm. Put {weights} in a folder, and give it as --model."
        )
    options: dict[str, Any] = {"revision": source.revision, "trust_remote_code": False}
    with explained(source.name):
        config = transformers.AutoConfig.from_pretrained(source.location, **options)
        config = getattr(config, "vision_config", config)  # of a model like CLIP
        if not hasattr(config, "num_channels"):
            raise InputError(f"--model {source.name}: that is not a model of images")
        mean, std, size = _preprocessing(source, config, options)
        fields = {k: v for k, v in config.to_dict().items() if not k.startswith("_")}
        fields |= {"num_channels": channels}
        patch = [patch_size] * 2 if patch_size else size
        name = fields.pop("model_type")
        architecture = Architecture("transformers", name, fields, mean, std, patch)
        if weights == "none":
            return build(architecture), architecture
        encoder, loading = transformers.AutoModel.from_pretrained(
            source.location, config=config, dtype=torch.float32, output_loading_info=True, **options
        )
        state = _without_pooler(encoder).state_dict()
        if missing := sorted(state.keys() & loading["missing_keys"]):
            raise InputError(f"--model {source.name}: its weights lack {missing[0]}")
        if channels != config.num_channels:
            for key, own in (encoder := build(architecture)).state_dict().items():
                if own.shape != state[key].shape:
                    state[key] = adapt_input_conv(channels, state[key])
            encoder.load_state_dict(state)
    return encoder, architecture


def build(architecture: Architecture) -> nn.Module:
    config = transformers.AutoConfig.for_model(architecture.name, **architecture.arguments)
    options = {"dtype": torch.float32, "trust_remote_code": False}
    return _without_pooler(transformers.AutoModel.from_config(config, **options))


def embed(encoder: Any, patches: Tensor) -> Tensor:
    """Returns a vector for each patch: the class token, or else what the model pools."""
    resizes = "interpolate_pos_encoding" in inspect.signature(type(encoder).forward).parameters
    output = encoder(patches, **({"interpolate_pos_encoding": True} if resizes else {}))
    pooled = getattr(output, "pooler_output", None)
    found: Tensor = output.last_hidden_state[:, 0] if pooled is None else pooled.flatten(1)
    return found


def _without_pooler(encoder: Any) -> nn.Module:
    """Removes a dense layer after the class token. Most checkpoints have no weights for it."""
    if hasattr(getattr(encoder, "pooler", None), "dense"):
        encoder.pooler = None
    return encoder  # type: ignore[no-any-return]


def _preprocessing(
    source: ModelSource, config: Any, options: dict[str, Any]
) -> tuple[list[float], list[float], list[int]]:
    """Returns the mean and the deviation for colours from 0 to 1, and the size of a patch."""
    folder, side = Path(source.location), getattr(config, "image_size", None) or _USUAL_SIZE
    if folder.is_dir() and not any(folder.glob("*processor_config.json")):
        warnings.warn(
            f"{folder} has no preprocessor_config.json, so colours are normalised as for ImageNet",
            stacklevel=1,
        )
        return [*IMAGENET_DEFAULT_MEAN], [*IMAGENET_DEFAULT_STD], [side] * 2
    found = transformers.AutoImageProcessor.from_pretrained(source.location, **options).to_dict()
    size = found.get("crop_size" if found.get("do_center_crop") else "size") or {}
    height, width = (
        size.get(it) or size.get("shortest_edge") or side for it in ("height", "width")
    )
    top = 255 * (found["rescale_factor"] if found.get("do_rescale") else 1)
    given = (found["image_mean"], found["image_std"]) if found.get("do_normalize") else (0, 1)
    mean, std = ((torch.tensor(it, dtype=torch.float64).expand(3) / top).tolist() for it in given)
    return mean, std, [height, width]
