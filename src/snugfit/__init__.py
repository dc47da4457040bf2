"""Train an unmodified PyTorch model inside a hard memory budget."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from snugfit.errors import BudgetError, BudgetWarning
from snugfit.regions import RegionSource

if TYPE_CHECKING:
    from snugfit.analysis.api import devices, plan
    from snugfit.analysis.ops import ops
    from snugfit.api import budget, fit, profile, register_rule, release, report, write
    from snugfit.checkpoint import load, save
    from snugfit.reports import Analysis
    from snugfit.runner import Runner

__all__ = [
    "Analysis",
    "BudgetError",
    "BudgetWarning",
    "RegionSource",
    "Runner",
    "budget",
    "devices",
    "fit",
    "load",
    "ops",
    "plan",
    "profile",
    "register_rule",
    "release",
    "report",
    "save",
    "write",
]

_HOMES = {
    "Analysis": "reports",
    "Runner": "runner",
    "devices": "analysis.api",
    "load": "checkpoint",
    "ops": "analysis.ops",
    "plan": "analysis.api",
    "save": "checkpoint",
}


def __getattr__(name: str) -> Any:
    # Lazy, so that importing the planner does not import torch.
    if name in ("slides", "distributed"):
        return import_module(f"snugfit.{name}")
    if name in __all__:
        return getattr(import_module(f"snugfit.{_HOMES.get(name, 'api')}"), name)
    raise AttributeError(f"module 'snugfit' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
