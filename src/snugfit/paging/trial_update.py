"""Finds out, before an update starts, whether all of it has a plan.

An optimizer that reads its data, as Adafactor does, is planned and run a stretch at a time, so the
last weight might be refused when the first have been updated. So it first steps a copy of itself on
made-up pages, which are like its largest weights.
"""

import weakref
from collections.abc import Hashable
from functools import partial

import torch
from torch import Tensor
from torch.optim import Optimizer

from snugfit.capture import paged
from snugfit.errors import BudgetError
from snugfit.paging import twin_optimizer
from snugfit.paging.updates import Updates

_ROOMY = 32  # with room for so many of a weight, no op of its update lacks any
_passed: "weakref.WeakKeyDictionary[Optimizer, Hashable]" = weakref.WeakKeyDictionary()


def refuse_before_writing(optimizer: Optimizer, updates: Updates, budget: int) -> None:
    """Raises the `BudgetError` that the optimizer's step would raise half way."""
    while isinstance(inner := vars(optimizer).get("optimizer"), Optimizer):
        optimizer = inner  # of accelerate's wrapper
    key = budget, *(len(group["params"]) for group in optimizer.param_groups)
    if _passed.get(optimizer) == key:
        return
    for group in optimizer.param_groups:
        for weight in _largest(group["params"], budget):
            twin = twin_optimizer.with_groups(optimizer, [{**group, "params": [weight]}])
            if twin_optimizer.needs_data(twin, weight.device):
                _try(twin, updates)
    _passed[optimizer] = key


def _largest(weights: list[Tensor], budget: int) -> set[Tensor]:
    """Returns the trained pages with the most bytes and with the longest axis, unless small."""
    trained = (it for it in weights if it.requires_grad and paged.owner_of(it))
    if not (large := [it for it in trained if _ROOMY * it.nbytes > budget]):
        return set()
    return {
        max(large, key=lambda it: it.nbytes),
        max(large, key=lambda it: (max(it.shape), it.nbytes)),
    }


def _try(twin: Optimizer, updates: Updates) -> None:
    (weight,) = twin.param_groups[0]["params"]
    with torch.no_grad():
        made_up = torch.full_like(weight, 1).requires_grad_()
        made_up.grad = torch.full_like(weight, 1)
    twin.param_groups[0]["params"] = [made_up]
    devices = [] if weight.is_cpu else [weight.device]
    try:
        with torch.random.fork_rng(devices, device_type=weight.device.type):
            updates.step(twin, partial(twin_optimizer.step, twin))
    except BudgetError as error:
        error.__notes__ = ["Nothing has been updated."]
        raise
    except Exception:
        return  # it does not work on made-up data, or as a copy
