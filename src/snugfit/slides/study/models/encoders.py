"""timm's models, as encoders."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import timm
import torch
from torch import Tensor, nn

from snugfit.errors import InputError


def create_encoder(name: str, weights: str | None) -> nn.Module:
    """Builds a timm model with no classifier. `weights` is a file, "none", or None for timm's
    own."""
    options: dict[str, Any] = {"pretrained": weights != "none", "num_classes": 0}
    if ":" not in name and not timm.is_model(name):
        raise InputError(f"--model {name}: timm has no such model")
    if weights not in (None, "none"):
        if not Path(weights).is_file():
            raise InputError(f"--weights {weights}: there is no such file")
        options["pretrained_cfg_overlay"] = {
            "file": weights,
            "custom_load": weights.endswith(".npz"),
        }
    try:
        return timm.create_model(name, **options)
    except Exception as error:  # from the hub's client, a file's reader or the model
        cause = " ".join(str(error).split())[:300]
        if weights is None:
            raise InputError(
                f"--model {name}: its pretrained weights could not be had ({cause}). Give a file "
                "with --weights."
            ) from None
        raise InputError(f"--model {name} cannot take --weights {weights}: {cause}") from None


def patch_size(encoder: Any) -> tuple[int, int] | None:
    """Returns the size of patch that an encoder takes, or None if it turns an image of any size
    into a map of features."""
    config = encoder.pretrained_cfg
    _, height, width = config["input_size"]
    if config.get("fixed_input_size"):
        return height, width
    with torch.no_grad():
        features = encoder.eval().forward_features(torch.zeros(1, 3, 64, 96))
    is_map = features.dim() == 4 and features.shape[1] == encoder.num_features
    return None if is_map else (height, width)


def freeze(encoder: nn.Module, patterns: Sequence[str]) -> None:
    """Stops training the parameters that match. A pattern names parameters, or a module that holds
    them."""
    for pattern in patterns:
        named = encoder.named_parameters()
        found = [p for n, p in named if fnmatchcase(n, pattern) or fnmatchcase(n, f"{pattern}.*")]
        if not found:
            parts = dict.fromkeys(name.partition(".")[0] for name, _ in encoder.named_parameters())
            raise InputError(
                f"--freeze {pattern} matches nothing. The parts are {', '.join(parts)}."
            )
        for parameter in found:
            parameter.requires_grad_(False)


def with_head(name: str, encoder: nn.Module, weight: Tensor, bias: Tensor) -> dict[str, Tensor]:
    """Returns the state of `timm.create_model(name, num_classes=len(bias))`."""
    with torch.random.fork_rng(devices=[]):
        plain = timm.create_model(name, num_classes=len(bias), device="meta").state_dict()
    state = dict(encoder.state_dict())
    for key in plain.keys() - state.keys():
        state[key] = (bias if plain[key].dim() == 1 else weight).reshape(plain[key].shape)
    return {key: state[key] for key in plain}
