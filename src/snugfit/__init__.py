"""Train an unmodified PyTorch model inside a hard memory budget."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from snugfit.errors import BudgetError, BudgetWarning
from snugfit.regions import RegionSource

if TYPE_CHECKING:
    from snugfit.training.api import fit, plan, register_rule, release, report, write
    from snugfit.training.runner import Runner

__all__ = [
    "BudgetError",
    "BudgetWarning",
    "RegionSource",
    "Runner",
    "fit",
    "plan",
    "register_rule",
    "release",
    "report",
    "write",
]


def __getattr__(name: str) -> Any:
    # Lazy, so that importing the planner does not import torch.
    if name == "slides":
        return import_module("snugfit.slides")
    if name in __all__:
        module = "runner" if name == "Runner" else "api"
        return getattr(import_module(f"snugfit.training.{module}"), name)
    raise AttributeError(f"module 'snugfit' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
