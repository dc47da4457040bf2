"""Turns the exception of a model into a message for the person who named it."""

import contextlib
import os
import re
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from traceback import walk_tb
from typing import Any

import torch
from torch import Tensor, nn

from snugfit.analysis.inputs import Input
from snugfit.errors import InputError
from snugfit.graph import Site

_NOT_THE_MODELS = (
    f"{Path(torch.__file__).parent}{os.sep}",
    f"{Path(__file__).parents[3]}{os.sep}",
    f"{Path(re.__file__).parents[1] / 'importlib'}{os.sep}",
    contextlib.__file__,
    "<",  # generated and frozen code
)
_ABOUT_INDICES = re.compile(r"indices.*(long|int)|expected.*\b(long|int64)\b", re.IGNORECASE)


def library(name: str, needed_for: str) -> Any:
    try:
        return import_module(name)
    except ModuleNotFoundError as error:
        raise InputError(
            f"{needed_for} needs {error.name}, which is missing. Run: pip install {name}"
        ) from None


def cause(error: BaseException) -> str:
    """Returns the error's message on one line."""
    text = " ".join(str(error).split()).removesuffix(".")[:400]
    is_telling = text and isinstance(error, RuntimeError | ValueError | AssertionError)
    return text if is_telling else f"{type(error).__name__}: {text}".removesuffix(": ")


def source_of(error: BaseException) -> str:
    """Returns the last line of the model's own code that ran, in brackets, or nothing."""
    return f" ({line})" if (line := _own_line(error)) else ""


def failed_site(error: BaseException, model: nn.Module) -> Site:
    return Site(_failed_layer(error, model)[0], _own_line(error))


def _own_line(error: BaseException) -> str:
    places = [(frame.f_code.co_filename, line) for frame, line in walk_tb(error.__traceback__)]
    own = [f"{file}:{line}" for file, line in places if not file.startswith(_NOT_THE_MODELS)]
    return own[-1] if own else ""


def explain_call(
    error: BaseException,
    name: str,
    model: nn.Module,
    inputs: Sequence[Input],
    defaults: Sequence[Input],
) -> InputError:
    path, layer, got = _failed_layer(error, model)
    where = f"layer {path!r}, a {type(layer).__name__}" if path else "its own forward"
    given = _options(inputs or defaults) or "The input"
    lines = [
        f"{given} does not suit {name}: {cause(error)}.",
        f"That is in {where}{source_of(error)}",
    ]
    lines[-1] += f", which got {' and '.join(map(str, got))}." if got else "."
    if (expected := _expected(layer)) and "type" not in str(error):
        lines[-1] += f" It expects {expected}."
    floats = [item for item in inputs if not item.dtype or item.dtype.is_floating_point]
    if floats and _ABOUT_INDICES.search(str(error)):
        typed = floats[0]._replace(dtype=torch.int64)
        lines.append(f"If an input holds indices, add :int64 to its shape, as in --input {typed}")
    elif "more than 1 value per channel" in str(error):
        lines.append("To train, that layer needs a batch of 2 or more.")
    elif inputs and defaults and tuple(inputs) != tuple(defaults):
        lines.append(f"The model states {_options(defaults)}, where the first size is the batch.")
    return InputError("\n".join(lines))


def _options(inputs: Sequence[Input]) -> str:
    return " ".join(f"--input {item}" for item in inputs)


def _failed_layer(error: BaseException, model: nn.Module) -> tuple[str, nn.Module, list[Input]]:
    """Returns the innermost module that was being called, its path, and what it was given."""
    paths = {id(module): path for path, module in model.named_modules()}
    path, layer = "", model
    args: Sequence[Any] = ()
    for frame, _ in walk_tb(error.__traceback__):
        owner = frame.f_locals.get("self")
        if isinstance(owner, nn.Module) and owner is not layer and id(owner) in paths:
            path, layer, args = paths[id(owner)], owner, frame.f_locals.get("args", ())
    return path, layer, [Input(tuple(t.shape), t.dtype) for t in args if isinstance(t, Tensor)]


def _expected(layer: nn.Module) -> str | None:
    if isinstance(layer, nn.Conv1d | nn.Conv2d | nn.Conv3d):
        sides = {1: "length", 2: "height x width", 3: "depth x height x width"}
        return f"batch x {layer.in_channels} x {sides[len(layer.kernel_size)]}"
    if isinstance(layer, nn.Linear):
        return f"a last size of {layer.in_features}"
    if isinstance(layer, nn.LayerNorm | nn.RMSNorm):
        return f"a shape that ends in {Input(tuple(layer.normalized_shape))}"
    return None
