"""Remembers which calls fit without a plan, and so may take the eager fast path."""

import math
import weakref
from collections.abc import Hashable
from typing import NamedTuple

from snugfit.capture.signature import Signature
from snugfit.engine.warm.recording import Recording

_MOST_KINDS, _MOST_SHAPES = 64, 8
_ROOM_TO_BRANCH = 4  # a model that branches on data runs eagerly only in this many times its peak


class Recorded(NamedTuple):
    """One call of a step."""

    signature: Signature | None
    standing: int
    live: int  # the bytes that the scope's own tensors took as it began
    branched: bool
    node: "weakref.ref[object] | None"  # lives as long as its autograd graph
    recording: Recording | str | None = None  # for later calls to follow, or why they cannot
    differentiates: bool = False  # it is a backward pass that builds a graph
    runs_python: bool = False  # its backward pass does
    is_tensor_code: bool = False


class Fit(NamedTuple):
    """A step that was seen to fit."""

    standing: int  # bytes that do not depend on the sizes
    transient: int
    calls: int  # how many calls, all held at once, that includes
    differentiates: bool = False  # it includes a backward pass that builds a graph
    runs_python: bool = False  # its backward pass does


class StepCache:
    def __init__(self) -> None:
        self._fits: dict[Hashable, dict[tuple[int, ...], Fit]] = {}

    def expect(self, signature: Signature) -> Fit | None:
        """Returns a known call's memory. For new sizes it is a bound, quadratic in the size."""
        seen = self._fits.get(signature[:2], {})
        if signature.sizes in seen:
            return seen[signature.sizes]
        estimates = []
        for sizes, fit in seen.items():
            ratios = {
                max(1, new / max(1, old)) for new, old in zip(signature.sizes, sizes, strict=True)
            }
            estimates.append(fit._replace(transient=int(fit.transient * math.prod(ratios) ** 2)))
        return min(estimates, key=lambda fit: fit.transient, default=None)

    def learn(self, calls: list[Recorded], peak: int, capacity: int) -> None:
        """Remembers the calls of a step in which nothing was offloaded, recomputed or tiled."""
        held = max(1, sum(bool(call.node) for call in calls))
        differentiates = any(call.differentiates for call in calls)
        for call in calls:
            if call.signature and peak * (_ROOM_TO_BRANCH if call.branched else 1) <= capacity:
                transient = max(0, peak - call.standing - call.live)
                fit = Fit(call.standing, transient, held, differentiates, call.runs_python)
                self._remember(call.signature, fit)

    def _remember(self, signature: Signature, fit: Fit) -> None:
        seen = self._fits.setdefault(signature[:2], {})
        seen[signature.sizes] = fit
        if len(seen) > _MOST_SHAPES:
            del seen[min(seen, key=lambda sizes: seen[sizes].transient)]
        if len(self._fits) > _MOST_KINDS:
            del self._fits[next(iter(self._fits))]

    def forget(self) -> None:
        self._fits.clear()
