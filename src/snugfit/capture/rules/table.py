"""Finds a kernel's rule, and applies it."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch

from snugfit._torch.dispatch import OpOverload, schema_of
from snugfit.capture.kernel import Kernel
from snugfit.capture.operators import leaves
from snugfit.capture.rules.lowering import Lowering, WholeError
from snugfit.capture.rules.templates import from_template
from snugfit.capture.values import Ref
from snugfit.graph.access import bulk

Lower = Callable[[Lowering], None]


class Rule(NamedTuple):
    lower: Lower
    summary: str  # for the docs
    is_cached: bool = False  # its parts hold no state, and follow from layouts and numbers alone
    takes_empty: bool = False  # it expects operands with no elements


POINTWISE = "every op that torch tags as pointwise"
LISTS = "_foreach_"
RULES: dict[str, Rule] = {}  # by op name; an op in place goes by the name of its plain form


def rule(
    names: str, summary: str, is_cached: bool = True, takes_empty: bool = False
) -> Callable[[Lower], Lower]:
    def register(lower: Lower) -> Lower:
        RULES.update(dict.fromkeys(names.split(), Rule(lower, summary, is_cached, takes_empty)))
        return lower

    return register


def rule_for(op: Any) -> Rule | None:
    if not isinstance(op, OpOverload):
        return getattr(op, "rule", None)
    if op.namespace != "aten":
        return RULES.get(schema_of(op).name)
    name = op.overloadpacket.__name__
    if name.startswith(LISTS):
        return RULES[LISTS]
    found = RULES.get(name) or RULES.get(name.removesuffix("_"))
    return found or (RULES[POINTWISE] if torch.Tag.pointwise in op.tags else None)


def lowered(kernel: Kernel, grain: int) -> list[Kernel]:
    """Kernels that do the same, and can be tiled. One that is small or has no rule is itself."""
    if kernel.parts is None:
        kernel.parts = []
        if (found := rule_for(kernel.op)) and _is_worth_cutting(kernel, found, grain):
            lower = partial(_applied, found, grain)
            is_cached = found.is_cached and kernel.generator is None
            kernel.parts = (
                from_template(kernel, lower, (found, grain)) if is_cached else lower(kernel)
            )
    return kernel.parts or [kernel]


def _applied(found: Rule, grain: int, kernel: Kernel) -> list[Kernel]:
    try:
        cut = Lowering(kernel, grain)
        found.lower(cut)
        return cut.finished()
    except WholeError:
        return []


def _is_worth_cutting(kernel: Kernel, found: Rule, grain: int) -> bool:
    arguments = leaves([kernel.args, *kernel.kwargs.values()])
    sizes = [item.layout.nbytes for item in arguments if isinstance(item, Ref)]
    if 0 in sizes and not found.takes_empty:
        return False
    sizes += [value.nbytes for value in kernel.results if value]
    # A small view of a large tensor counts, or all of that would be needed in memory.
    sizes += [value.nbytes for value in kernel.reads if not value.external]
    return bulk(sizes, kernel.prediction.workspace) > grain
