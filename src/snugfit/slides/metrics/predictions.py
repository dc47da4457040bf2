"""What all kinds of prediction have in common."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike

from snugfit.slides.metrics import weighted
from snugfit.slides.metrics.bootstrap import Bootstrap, Metric
from snugfit.slides.metrics.records import Array, Estimate

Thresholds = Mapping[str, float]
Metrics = dict[str, Metric | str]  # a text says why the metric is not defined
Column = Any  # a list or an array with an entry for each row; the record keeps it as an array


@dataclass(frozen=True, eq=False)
class Predictions(ABC):
    """The truth and a model's output for one label. A row is a slide, or a patient."""

    patients: Column

    KIND: ClassVar[str]
    HEADLINE: ClassVar[str]  # the metric that chooses among epochs
    LABELS: ClassVar[dict[str, type]]  # the fields with the truth of each row, and their types
    OUTPUT: ClassVar[tuple[str, type]]  # and the one with the model's output

    def __post_init__(self) -> None:
        for name, kind in self._columns().items():
            object.__setattr__(self, name, np.asarray(getattr(self, name), kind))
            if (rows := len(getattr(self, name))) != len(self):
                raise ValueError(f"`{name}` has {rows} rows, and `patients` has {len(self)}")

    def __len__(self) -> int:
        return len(self.patients)

    def take(self, rows: ArrayLike) -> Self:
        """Returns the rows with those numbers, or those that a mask keeps."""
        rows = np.asarray(rows, None if np.size(rows) else int)
        return replace(self, **{name: getattr(self, name)[rows] for name in self._columns()})

    def per_patient(self) -> Self:
        """Pools the labelled slides of each patient, and leaves out one whose labels disagree."""
        known = self.take(self.is_labelled())
        _, first, owner = np.unique(known.patients, return_index=True, return_inverse=True)
        if not len(known):
            return known
        agrees = np.ones(len(first), bool)
        for name in self.LABELS:
            labels = getattr(known, name)
            agrees[owner[labels != labels[first][owner]]] = False
        pooled: Any = {self.OUTPUT[0]: self._pooled(getattr(known, self.OUTPUT[0]), owner)}
        return replace(known.take(first), **pooled).take(agrees)

    def headline(self) -> float | None:
        """Returns the value of `HEADLINE`, for which higher is better."""
        known = self.take(self.is_labelled())
        metric = known.why_unusable() or known.metrics({})[self.HEADLINE]
        return None if isinstance(metric, str) else metric.value

    def thresholds(self) -> dict[str, float]:
        """Chooses the thresholds on these rows, which must not be the ones to report on."""
        known = self.take(self.is_labelled())
        return {} if known.why_unusable() else known._choose_thresholds()

    def worst(self, count: int) -> list[int]:
        """Returns the numbers of up to so many rows that are wrong, from the most wrong."""
        rows = np.flatnonzero(self.is_labelled())
        if (known := self.take(rows)).why_unusable():
            return []
        errors = known._errors()
        order = np.argsort(-errors, kind="stable")[:count]
        return rows[order[errors[order] > 0]].tolist()  # type: ignore[no-any-return]

    def why_unusable(self) -> str:
        if not len(self):
            return "no labels"
        is_finite = np.isfinite(getattr(self, self.OUTPUT[0])).all()
        return "" if is_finite else "the model's output is not a finite number"

    @abstractmethod
    def is_labelled(self) -> Array: ...

    # The methods below are called only on usable rows that all have a label.

    @abstractmethod
    def metrics(self, thresholds: Thresholds) -> Metrics:
        """Returns the metrics that the bootstrap resamples, and that two models are compared by."""

    @abstractmethod
    def details(self, thresholds: Thresholds, bootstrap: Bootstrap) -> dict[str, Any]:
        """Returns the other fields of `Scores`. Its `per_class` holds `Metrics`."""

    def other_estimates(self, bootstrap: Bootstrap) -> dict[str, Estimate]:
        """Returns the figures whose intervals have a method of their own."""
        return {}

    @abstractmethod
    def _errors(self) -> Array:
        """Returns how wrong each row is. One that is right has zero or less."""

    def _choose_thresholds(self) -> dict[str, float]:
        return {}

    def _pooled(self, outputs: Array, group_of_row: Array) -> Array:
        sizes = np.bincount(group_of_row)
        return weighted.totals(group_of_row, len(sizes), outputs, 1 / sizes[group_of_row])

    def _columns(self) -> dict[str, type]:
        return {"patients": str, **self.LABELS, self.OUTPUT[0]: self.OUTPUT[1]}
