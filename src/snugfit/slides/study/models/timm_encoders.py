"""timm's models, as encoders."""

from pathlib import Path
from typing import Any

import timm
import torch
from torch import Tensor, nn

from snugfit.errors import InputError
from snugfit.slides.study.models.architecture import Architecture
from snugfit.slides.study.models.sources import ModelSource, explained


def timm_model(source: ModelSource, weights: str | None, **options: Any) -> Any:
    """Returns `timm.create_model` of a source. `weights` is a file, "none", or None for the
    source's own."""
    advice = " Give a file of its weights with --weights." * (weights is None)
    if weights not in (None, "none"):
        if not Path(weights).is_file():
            raise InputError(f"--weights {weights}: there is no such file")
        overlay = {"file": weights, "custom_load": weights.endswith(".npz"), "source": ""}
        options["pretrained_cfg_overlay"], advice = overlay, f" Is {weights} of that model?"
    with explained(source.name, advice):
        arguments = _resolved(source.arguments | options)
        return timm.create_model(source.location, weights != "none", **arguments)


def create(
    source: ModelSource, weights: str | None, channels: int, patch_size: int | None
) -> tuple[nn.Module, Architecture]:
    options: dict[str, Any] = {"in_chans": channels} if channels != 3 else {}
    if patch_size:
        with torch.device("meta"):
            is_fixed = timm_model(source, "none").pretrained_cfg.get("fixed_input_size")
        options |= {"img_size": patch_size} if is_fixed else {}
    encoder = timm_model(source, weights, num_classes=0, **options)
    config = encoder.pretrained_cfg
    size = [patch_size] * 2 if patch_size else list(config["input_size"][1:])
    arguments = (source.config.get("model_args") or {}) | source.arguments | options
    arguments.pop("num_classes", None)
    if config.get("fixed_input_size"):
        arguments["img_size"] = size
    name = config["architecture"] if source.config else source.location
    colours = list(config["mean"]), list(config["std"])
    return encoder, Architecture("timm", name, arguments, *colours, size)


def build(architecture: Architecture, classes: int = 0) -> nn.Module:
    arguments = _resolved(architecture.arguments)
    return timm.create_model(architecture.name, num_classes=classes, **arguments)


def embed(encoder: Any, patches: Tensor) -> Tensor:
    """Returns a vector for each patch. Of a model that does not pool its tokens, as Virchow, that
    is the class token beside the mean of the patch tokens."""
    found: Tensor = encoder(patches)
    if found.dim() != 3:
        return found
    return torch.cat([found[:, 0], found[:, encoder.num_prefix_tokens :].mean(1)], 1)


def with_head(
    architecture: Architecture, state: dict[str, Tensor], weight: Tensor, bias: Tensor
) -> dict[str, Tensor] | None:
    """Returns the state of timm's model with a classifier, or None if that has another shape."""
    with torch.random.fork_rng(devices=[]), torch.device("meta"):
        plain = build(architecture, len(bias)).state_dict()
    added = {key: bias if plain[key].dim() == 1 else weight for key in plain.keys() - state.keys()}
    if any(tensor.numel() != plain[key].numel() for key, tensor in added.items()):
        return None
    return {
        key: added[key].reshape(plain[key].shape) if key in added else state[key] for key in plain
    }


def _resolved(arguments: dict[str, Any]) -> dict[str, Any]:
    """Returns arguments with a class in place of its name, which JSON cannot hold."""
    layer = arguments.get("mlp_layer")
    return arguments | ({"mlp_layer": getattr(timm.layers, layer)} if layer else {})


def makes_a_map(encoder: Any, channels: int) -> bool:
    """Returns whether it turns an image of any size into a map of features."""
    if encoder.pretrained_cfg.get("fixed_input_size") or hasattr(encoder, "num_prefix_tokens"):
        return False
    with torch.no_grad():
        features = encoder.eval().forward_features(torch.zeros(1, channels, 64, 96))
    return bool(features.dim() == 4 and features.shape[1] == encoder.num_features)
