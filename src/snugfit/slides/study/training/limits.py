"""The budget and the caps that all ranks of a run get, also when it is resumed."""

from typing import Any

from torch import nn

from snugfit.runner import Runner


def resumed_hardware(
    limits: dict[str, Any], had_ranks: int, ranks: int, hardware: dict[str, Any]
) -> dict[str, Any]:
    """Returns a Runner's arguments for a run that had `limits`. What the user chose goes first."""
    if ranks != had_ranks:  # more than before may have to share a machine
        with Runner(nn.Identity(), **hardware) as runner:
            limits = least([limits, runner.limits])
    return limits | {name: it for name, it in hardware.items() if it not in (None, "auto")}


def least(limits: list[dict[str, Any]]) -> dict[str, Any]:
    def size(limit: int | str) -> int:
        return 0 if isinstance(limit, str) else limit  # "min"

    return {name: min((each[name] for each in limits), key=size) for name in limits[0]}
