"""Lets a callback move a Trainer's model, which may be larger than the device.

Trainer's constructor moves the model before it looks at any callback, so the only way to come
first is to wrap the method that does it. A Trainer without such a callback is not affected.
"""

import functools
import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from transformers import Trainer


def place_models_with(kind: Any) -> None:
    """Makes each Trainer first call `place(args, model, device)` on its callback of this class."""
    move = Trainer._move_model_to_device

    @functools.wraps(move)
    def placing(trainer: Trainer, model: nn.Module, device: torch.device) -> None:
        is_placed = getattr(model, "hf_device_map", None) is not None
        for given in () if is_placed else _callbacks_of(trainer):
            if isinstance(given, kind):
                given.place(trainer.args, model, device)
            elif isinstance(given, type) and issubclass(given, kind):
                given().place(trainer.args, model, device)
        move(trainer, model, device)

    Trainer._move_model_to_device = placing  # type: ignore[method-assign, assignment]


def calling_trainer() -> Trainer | None:
    """Finds the Trainer on the stack, since callbacks are not given theirs."""
    return next((variables["self"] for variables in _methods_of_trainers()), None)


def _callbacks_of(trainer: Trainer) -> list[Any]:
    if handler := getattr(trainer, "callback_handler", None):
        return [*handler.callbacks]
    given = (variables for variables in _methods_of_trainers() if "callbacks" in variables)
    return next(given, {}).get("callbacks") or []


def _methods_of_trainers() -> Iterator[dict[str, Any]]:
    """Yields the local variables of each Trainer method on the stack, from the innermost."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if isinstance(frame.f_locals.get("self"), Trainer):
            yield frame.f_locals
