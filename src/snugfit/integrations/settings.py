"""What a callback is given, and what it logs."""

import dataclasses
import inspect
import weakref
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from snugfit.api import fit
from snugfit.engine.options import Size, read_options
from snugfit.fitting.fitted import Fitting, fitting_of

_FROM_THE_FRAMEWORK = ("model", "device", "optimizer", "criterion")


class Settings:
    """A callback's arguments for `fit`, checked before any data is loaded."""

    def __init__(self, budget: Size, options: dict[str, Any]) -> None:
        known = inspect.signature(fit).parameters
        known_here = [name for name in known if name not in _FROM_THE_FRAMEWORK]
        for name in options:
            if name in _FROM_THE_FRAMEWORK:
                raise TypeError(f"FitCallback takes no {name}: it uses the framework's own")
            if name not in known:
                raise TypeError(f"FitCallback takes no {name}, only {', '.join(known_here)}")
        read_options(budget, **options)
        self._budget, self._options = budget, options
        self._fittings: weakref.WeakSet[Fitting] = weakref.WeakSet()

    def __reduce__(self) -> tuple[Any, ...]:
        return Settings, (self._budget, self._options)

    def fit(
        self,
        model: nn.Module,
        optimizer: Optimizer | None = None,
        criterion: nn.Module | None = None,
        device: torch.device | None = None,
    ) -> None:
        given: dict[str, Any] = {"device": device, "optimizer": optimizer, "criterion": criterion}
        fit(model, self._budget, **given, **self._options)
        self._fittings.add(fitting_of(model))  # type: ignore[arg-type]

    def has_fitted(self, model: nn.Module) -> bool:
        return fitting_of(model) in self._fittings


def figures(model: nn.Module) -> dict[str, float]:
    """Returns the last training step's report as a log's entries, or none before that step."""
    fitting = fitting_of(model)
    report = fitting.current.steps.report if fitting and fitting.current else None
    fields = dataclasses.asdict(report) if report else {}
    return {f"snugfit/{n}": float(value) for n, value in fields.items() if n != "exactness"}
