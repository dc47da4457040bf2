"""The flash and the instructions that a program takes on a core, with no compiler at hand.

Both are sums of counts times costs. The counts are of the pieces of its C, and of the turns that
their loops take. The costs are in a table for each core, which `benchmarks/firmware_costs.py`
fits to what gcc and qemu give.
"""

import json
from collections.abc import Mapping
from functools import cache
from importlib.resources import files
from typing import NamedTuple

from snugfit.cost.hardware import Core
from snugfit.embedded.c.source import Source
from snugfit.embedded.estimates.code import constant_bytes, library_pieces, pieces_of
from snugfit.embedded.estimates.steps import turns_of
from snugfit.embedded.estimates.tally import Tally
from snugfit.embedded.schedule.routine import Routine

__all__ = ["Estimate", "estimate"]

_GUESSED = {"call": 40.0, "item": 8.0, "flop": 3.0}  # for a function that no table knows


class Estimate(NamedTuple):
    flash_bytes: int  # of the model's own object file: code and constants, and no C library
    instructions: tuple[int, ...]  # of each stage, in one run


def estimate(routine: Routine, core: Core) -> Estimate:
    costs, source = costs_on(core), Source("net", routine)
    own = dict.fromkeys(call.task.kernel.definitions for call in routine.calls)
    code = [*own, *("\n".join(lines) for lines in source.functions)]
    pieces = sum(map(pieces_of, code), library_pieces("\n".join(code)))
    flash = constant_bytes(source) + _priced(pieces, costs)
    stages = turns_of(routine, has_helium=core is Core.M55)
    return Estimate(flash, tuple(_priced(it, costs) for it in stages))


@cache
def costs_on(core: Core) -> Mapping[str, Mapping[str, float]]:
    """Returns the costs of each function, by what is counted."""
    costs: dict[str, dict[str, float]] = json.loads((files(__name__) / f"{core}.json").read_bytes())
    return costs


def _priced(tally: Tally, costs: Mapping[str, Mapping[str, float]]) -> int:
    terms = (n * costs.get(name, _GUESSED).get(what, 0) for (name, what), n in tally.items())
    return round(sum(terms))
