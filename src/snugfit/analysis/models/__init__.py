"""From the name of a model to a module with no weights, and to the arguments of its call."""

import os
import re
from importlib.util import find_spec
from pathlib import Path

from torch import nn

from snugfit.analysis.models.exported import load_exported
from snugfit.analysis.models.factories import load_factory
from snugfit.analysis.models.hub import load_hub
from snugfit.analysis.models.kinds import subject_of
from snugfit.analysis.models.paths import expanded
from snugfit.analysis.models.subject import Subject
from snugfit.analysis.models.timm_models import load_timm, near_timm_names
from snugfit.errors import InputError

__all__ = ["Subject", "load", "subject_for", "subject_of"]

_FORMS = "timm:NAME, hf:NAME_OR_FOLDER, package.module:function, file.py:function or FILE.pt2"
_WEIGHTS = {".pt", ".pth", ".bin", ".ckpt", ".safetensors", ".npz", ".gguf"}


def load(spec: str | os.PathLike[str]) -> Subject:
    """Builds the named model. No weights are allocated, read or downloaded."""
    text = os.fspath(spec).strip()
    scheme, colon, name = text.partition(":")
    if colon and scheme.lower() == "timm":
        return load_timm(name.strip())
    if colon and scheme.lower() in ("hf", "hf-hub", "hf_hub"):
        return load_hub(name.strip())
    if text.lower().endswith(".pt2"):
        return load_exported(expanded(text))
    if text.lower().endswith((".tflite", ".lite")):
        raise InputError(
            f"{text[:200]} is a model for a microcontroller. For that, call `plan` or `ops` of "
            "snugfit.integrations.tflite, which need no torch."
        )
    place, colon, attribute = text.rpartition(":")
    if place and not re.search(r"[/\\]", attribute):
        return load_factory(place, attribute)
    raise InputError(f"{text[:200]!r} does not name a model. {_guess(text)}Expected {_FORMS}.")


def subject_for(model: nn.Module | str | os.PathLike[str]) -> Subject:
    if isinstance(model, nn.Module):
        return subject_of(model)
    if isinstance(model, str | os.PathLike):
        return load(model)
    raise TypeError(f"model must be an nn.Module, or one of {_FORMS}; not {type(model).__name__}")


def _guess(text: str) -> str:
    path = Path(text)
    if path.suffix == ".py":
        return f"Add the function or the class that makes it: {text}:NAME. "
    if path.suffix in _WEIGHTS:
        return "That is a file of weights, and a plan needs the model's code. "
    if page := re.match(r"https?://(?:huggingface|hf)\.co/([\w.-]+(?:/[\w.-]+)?)", text):
        return f"Did you mean hf:{page[1]}? "
    if path.name == "config.json" or (path / "config.json").is_file():
        return f"Did you mean hf:{text}? "
    near = near_timm_names(text) if text and find_spec("timm") else []
    guesses = [f"timm:{name}" for name in near]
    if text not in near and not path.is_file() and re.fullmatch(r"[\w.-]+(/[\w.-]+)?", text):
        guesses.append(f"hf:{text}")
    return f"Did you mean {' or '.join(guesses)}? " if guesses else ""
