"""Turns what `plan` and `ops` are given into a job."""

import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from snugfit.analysis import models
from snugfit.analysis.dry_run import Job
from snugfit.analysis.inputs import Input, parse_dtype, parse_input
from snugfit.analysis.models.fine_tuning import prepared
from snugfit.capture.sources import is_source
from snugfit.errors import BudgetError, InputError, UnsupportedError

ModelOrName = nn.Module | str | os.PathLike[str]


@contextmanager
def requested(
    model: ModelOrName,
    args: Any,
    kwargs: dict[str, Any] | None,
    dtype: torch.dtype | str | None,
    inference: bool,
    quantization: Any = None,
    lora: Any = None,
) -> Iterator[tuple[str, Job]]:
    """Yields the model's name and a job. Given shapes, the model's errors are put down to them."""
    kind, subject = None if dtype is None else _floating(dtype), models.subject_for(model)
    _refuse_mistakes(subject.module, args)
    subject = prepared(subject, quantization, lora, kind)
    with ExitStack() as stack:
        if (shapes := _shapes(args, is_named=not isinstance(model, nn.Module))) is None:
            args = (args,) if isinstance(args, Tensor) or is_source(args) else tuple(args)
        else:
            args, named = subject.call(shapes, dtype=kind, training=not inference)
            kwargs = named | (kwargs or {})
            stack.enter_context(_explained(subject, shapes))
        if inference:
            stack.enter_context(_evaluating(subject.module))
        training = torch.is_grad_enabled() and not inference
        yield subject.name, Job(subject.module, args, kwargs or {}, kind, training=training)


def _refuse_mistakes(model: nn.Module, args: Any) -> None:
    if isinstance(args, Mapping):
        raise TypeError("args is a dict. Pass keywords as kwargs, or one dict as args=(batch,).")
    if isinstance(args, np.ndarray) and not is_source(args):
        raise TypeError("args is a numpy array. Pass torch.from_numpy(args).")
    if isinstance(model, nn.DataParallel | torch.jit.ScriptModule):
        raise UnsupportedError(
            f"snugfit cannot plan a {type(model).__name__}. Pass the module in it."
        )
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if nn.parameter.is_lazy(tensor):
            raise UnsupportedError(f"{name!r} is lazy, and has no size yet. Call the model once.")


def _floating(dtype: torch.dtype | str) -> torch.dtype:
    if not (found := parse_dtype(dtype)).is_floating_point:
        raise InputError(f"dtype {dtype}: expected a floating type, such as float32 or bfloat16")
    return found


def _shapes(args: Any, is_named: bool) -> list[Input] | None:
    """Returns the shapes in `args`, or None if those are the arguments themselves."""
    if isinstance(args, torch.Size | tuple | list) and args and all(type(n) is int for n in args):
        args = "x".join(map(str, args))
    items = [args] if isinstance(args, str | Input) else args
    if not isinstance(items, list | tuple) or not (items or is_named):
        return None
    if not all(isinstance(item, str | Input) for item in items):
        return None
    return [item if isinstance(item, Input) else parse_input(item) for item in items]


@contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    try:
        for module in modes:
            module.training = False
        yield
    finally:
        for module, mode in modes.items():
            module.training = mode


@contextmanager
def _explained(subject: models.Subject, shapes: list[Input]) -> Iterator[None]:
    try:
        yield
    except (BudgetError, InputError, UnsupportedError, OSError, Warning):
        raise
    except Exception as error:
        raise subject.explain(error, shapes) from error
