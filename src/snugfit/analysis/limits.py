"""How far a model can go: time against budget, and the largest input that fits."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from math import gcd

import torch
from torch import Tensor

from snugfit.analysis.analyst import Analyst
from snugfit.analysis.dry_run import Job
from snugfit.capture.synthetic_inputs import dense_like
from snugfit.capture.tensors import Layout, map_tensors, tensors_in
from snugfit.errors import BudgetError, InputError
from snugfit.reports import Analysis, Largest, Point

_POINTS = 8
_LAST_TRIED = 2**20
_COARSEST = 32  # sides are multiples of this if the given one is, since strides need that
_CONTEXT_SLACK = 1 / 16  # each try of a long context takes a plan of its own, and many seconds
_ROOMY = 1.1  # times the plain peak: with the margins, a budget in which nothing moves


def sweep(analyst: Analyst, job: Job, asked: Analysis, margin: int) -> tuple[Point, ...]:
    """Plans for budgets from the least to one that the plain step fits, or the whole device."""
    least = analyst.analysis(job, "min")
    most = int(_ROOMY * asked.plain_peak) + margin
    if asked.hardware.virtual:
        most = min(most, asked.hardware.memory)
    found = {least.budget: least, asked.budget: asked}
    for step in range(1, _POINTS if most > least.budget else 0):
        budget = int(least.budget * (most / least.budget) ** (step / (_POINTS - 1)))
        try:
            found[budget] = analyst.analysis(job, budget)
        except BudgetError:  # near the least, which counts on gradients that are not there yet
            continue
    return tuple(
        Point(budget, it.planned_peak, it.seconds, it.bytes_offloaded, it.ops_recomputed, it.tiles)
        for budget, it in sorted(found.items())
    )


def largest(analyst: Analyst, job: Job, what: str) -> tuple[Job, Largest]:
    """Bisects for the job with the largest input that fits. If none does, returns the given one."""
    if analyst.budget == "min":
        raise InputError('the largest input needs a budget, and "min" is none')
    first = next(tensors_in((job.args, job.kwargs)), None)
    if first is None or first.dim() < 1 + (what != "batch"):
        raise InputError(f"the largest {what} needs an input tensor that has one; a shape will do")
    axes = {"batch": (0,), "context": (1,)}.get(what) or _sides(analyst, job, first)
    given = max(first.shape[axis] for axis in axes)
    for unit in dict.fromkeys((gcd(given, _COARSEST) if len(axes) > 1 else 1, 1)):
        found = _search(analyst, job, what, axes, given, unit)
        if found.size:
            return _resized(job, axes, given, found.size), found
    return _resized(job, axes, given, 1) if what == "batch" else job, found


def _search(
    analyst: Analyst, job: Job, what: str, axes: tuple[int, ...], given: int, unit: int
) -> Largest:
    positions = getattr(getattr(job.model, "config", None), "max_position_embeddings", None)
    is_text = axes == (1,) and isinstance(positions, int)
    last = (positions if is_text and positions else _LAST_TRIED) // unit
    limit = {last + 1: "the model's positions" if is_text else "the search"}

    def holds(fits: Callable[[Job], bool], units: int) -> bool:
        try:
            return fits(_resized(job, axes, given, units * unit))
        except Exception as error:
            if units * unit == given:
                raise
            cause = str(error).strip().partition("\n")[0]
            limit[units] = f"the model: {cause[:200]}"
            return False

    start = min(given // unit, last)
    slack = _CONTEXT_SLACK if what == "context" else 0
    plain, _ = _greatest(partial(holds, analyst.fits_plainly), start, last, slack)
    best, failed = _greatest(partial(holds, analyst.fits), max(start, plain), last, slack)
    return Largest(what, best * unit, plain * unit, limit.get(failed, "memory"))


def _greatest(holds: Callable[[int], bool], start: int, last: int, slack: float) -> tuple[int, int]:
    """Returns the greatest number up to `last` for which it `holds`, or 0 if there is none, and the
    least for which it does not. They are apart by 1, or by up to a share `slack` of the first."""
    low, high, tried = 0, last + 1, max(1, start)
    while high - low > (1 if high > last else max(1, slack * low)):
        low, high = (tried, high) if holds(tried) else (low, tried)
        tried = min(4 * low, last) if high > last else (low + high) // 2
    return low, high


def _sides(analyst: Analyst, job: Job, first: Tensor) -> tuple[int, ...]:
    """Of three axes, the last is a signal's length or a token's width: the model tells which."""
    if first.dim() != 3:
        return tuple(range(min(2, first.dim() - 1), first.dim()))
    try:
        analyst.fits_plainly(_resized(job, (1,), first.shape[1], first.shape[1] + 1))
    except Exception:
        return (2,)
    return (1,)


def _resized(job: Job, axes: tuple[int, ...], given: int, size: int) -> Job:
    """In other inputs, such as labels and masks, the axes of the same sizes grow too."""
    first = next(tensors_in((job.args, job.kwargs)))
    sizes = {first.shape[axis] for axis in axes}

    @cache  # one tensor may be passed twice
    def resized(tensor: Tensor) -> Tensor:
        shape = list(tensor.shape)
        is_alike = axes == (0,) or tensor.dim() == first.dim()
        has_batch = shape[:1] == [first.shape[0]]
        for axis in axes[: tensor.dim()] if is_alike else range(has_batch, tensor.dim()):
            if shape[axis] in sizes:
                shape[axis] = max(1, shape[axis] * size // given)
        if shape == list(tensor.shape):
            return tensor
        layout = dense_like(Layout.of(tensor), shape)
        meta = torch.empty_strided(shape, layout.stride, dtype=tensor.dtype, device="meta")
        return meta.requires_grad_(tensor.requires_grad)

    args, kwargs = map_tensors(resized, (job.args, job.kwargs))
    return replace(job, args=args, kwargs=kwargs)
