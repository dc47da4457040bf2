"""Passes from a graph and a budget to a `Plan`, and the checker that proves it."""

from snugfit.planner.checker import PlanError, check
from snugfit.planner.plan import Plan
from snugfit.planner.search import METHODS, bottleneck, least_plan, plan_within

__all__ = ["METHODS", "Plan", "PlanError", "bottleneck", "check", "least_plan", "plan_within"]
