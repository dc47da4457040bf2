"""Passes from a graph and a budget to a `Plan`, and the checker that proves it."""

from snugfit.planner.checker import PlanError, check
from snugfit.planner.headroom import with_headroom
from snugfit.planner.plan import Plan
from snugfit.planner.search import bottleneck, least_plan, plan_within

__all__ = [
    "Plan",
    "PlanError",
    "bottleneck",
    "check",
    "least_plan",
    "plan_within",
    "with_headroom",
]
