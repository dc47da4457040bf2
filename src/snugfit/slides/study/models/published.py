"""What the model cards of pathology encoders say, and their `config.json` does not."""

from typing import Any

_SWIGLU = {"mlp_layer": "SwiGLUPacked", "act_layer": "silu"}
_LAYER_SCALE = {"init_values": 1e-5}
_TWENTY_TIMES = 0.5  # microns per pixel

# Arguments for timm, by the last part of a model's name, which a downloaded folder has too.
_ARGUMENTS: dict[str, dict[str, Any]] = {
    "uni": _LAYER_SCALE,
    "uni2-h": _SWIGLU
    | _LAYER_SCALE
    | {"img_size": 224, "patch_size": 14, "depth": 24, "num_heads": 24, "embed_dim": 1536}
    | {"mlp_ratio": 2 * 2.66667, "no_embed_class": True, "reg_tokens": 8},
    "virchow": _SWIGLU,
    "virchow2": _SWIGLU,
    "h-optimus-0": _LAYER_SCALE,
    "h-optimus-1": _LAYER_SCALE,
    "prov-gigapath": {},
    "phikon": {},
    "phikon-v2": {},
}


def published(name: str) -> tuple[dict[str, Any], float | None]:
    """Returns the arguments that timm needs for a model, and the scale that it was trained at."""
    arguments = _ARGUMENTS.get(name.casefold())
    return ({}, None) if arguments is None else (arguments, _TWENTY_TIMES)
