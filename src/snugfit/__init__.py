"""Train an unmodified PyTorch model inside a hard memory budget."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from snugfit.errors import BudgetError, BudgetWarning
from snugfit.regions import RegionSource

if TYPE_CHECKING:
    from snugfit.training.api import fit, plan, register_rule, release, report, write

__all__ = [
    "BudgetError",
    "BudgetWarning",
    "RegionSource",
    "fit",
    "plan",
    "register_rule",
    "release",
    "report",
    "write",
]


def __getattr__(name: str) -> Any:
    # Lazy, so that importing the planner does not import torch.
    if name in __all__:
        return getattr(import_module("snugfit.training.api"), name)
    raise AttributeError(f"module 'snugfit' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
