"""Remembers which calls fit as they are."""

import math
from collections.abc import Hashable
from typing import NamedTuple

from snugfit.capture.signature import Signature

_MOST_KINDS, _MOST_SHAPES = 64, 8


class Fit(NamedTuple):
    """A step that was seen to fit."""

    standing: int  # bytes that do not depend on the sizes
    transient: int
    calls: int  # how many calls, all held at once, that includes


class Experience:
    def __init__(self) -> None:
        self._fits: dict[Hashable, dict[tuple[int, ...], Fit]] = {}

    def expect(self, signature: Signature) -> Fit | None:
        """For new sizes it is an upper estimate: memory may grow with their square."""
        seen = self._fits.get(signature.kind, {})
        if signature.sizes in seen:
            return seen[signature.sizes]
        estimates = []
        for sizes, fit in seen.items():
            ratios = {
                max(1, new / max(1, old)) for new, old in zip(signature.sizes, sizes, strict=True)
            }
            estimates.append(fit._replace(transient=int(fit.transient * math.prod(ratios) ** 2)))
        return min(estimates, key=lambda fit: fit.transient, default=None)

    def remember(self, signature: Signature, fit: Fit) -> None:
        seen = self._fits.setdefault(signature.kind, {})
        seen[signature.sizes] = fit
        if len(seen) > _MOST_SHAPES:
            del seen[min(seen, key=lambda sizes: seen[sizes].transient)]
        if len(self._fits) > _MOST_KINDS:
            del self._fits[next(iter(self._fits))]

    def forget(self) -> None:
        self._fits.clear()
