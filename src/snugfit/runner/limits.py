"""Resolves and restores the limits that a plan depends on, which a resumed run has to keep."""

import warnings
from dataclasses import replace
from typing import Any

import torch

from snugfit.engine.options import Options
from snugfit.engine.planning import planning_for
from snugfit.errors import ExactnessWarning

_NAMES = "budget", "host_budget", "disk_budget"


def resolved(options: Options, device: torch.device, already_taken: int) -> Options:
    """Returns the options with numbers in place of "auto", and of the tiers' defaults."""
    machine = options.open_machine(device)
    try:
        budget = planning_for(options, machine, already_taken).limit
        room = {tier.name: tier.capacity for tier in machine.describe(0).tiers}
    finally:
        machine.close()
    host, disk = options.host_budget, options.disk_budget
    return replace(
        options,
        budget=budget or "min",
        host_budget=room.get("host", 0) if host is None else host,
        disk_budget=room.get("disk", 0) if disk is None else disk,
        repeatable=True,
    )


def limits_of(options: Options) -> dict[str, Any]:
    return {name: getattr(options, name) for name in _NAMES}


def resumed(options: Options, before: dict[str, Any], now: dict[str, Any]) -> Options:
    """Returns the options, with those that were left open as they were `before`. Warns if one has
    changed, or anything in `now`."""
    given = {name: v for name, v in limits_of(options).items() if v not in (None, "auto")}
    if changed := [
        f"{name} was {before[name]} and is {value}"
        for name, value in (given | now).items()
        if before[name] != value
    ]:
        warnings.warn(
            f"{'; '.join(changed)}. The run goes on, but may round differently from an unbroken "
            "one.",
            ExactnessWarning,
            stacklevel=4,
        )
    if before["ranks"] != now["ranks"]:  # each gets another share of its machine
        return options
    return replace(options, **{name: before[name] for name in _NAMES} | given)
