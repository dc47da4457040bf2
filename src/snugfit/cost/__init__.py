"""Device descriptions, op costs and the simulator."""

from snugfit.cost.device import Device, Tier
from snugfit.cost.simulator import Outcome, simulate

__all__ = ["Device", "Outcome", "Tier", "simulate"]
