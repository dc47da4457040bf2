"""What scoring returns."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, is_dataclass
from math import floor, log10
from typing import Any

from numpy.typing import NDArray

Array = NDArray[Any]
_FOR_CHARTS = {"for_charts": True}


@dataclass(frozen=True)
class Estimate:
    """A figure and its 95% interval. `note` says why either is missing."""

    value: float | None = None
    low: float | None = None
    high: float | None = None
    note: str = ""

    def __str__(self) -> str:
        if self.value is None:
            return f"not defined: {self.note}"
        return f"{self.format(self.value)} ({self.interval or f'no interval: {self.note}'})"

    @property
    def interval(self) -> str:
        if self.low is None or self.high is None:
            return ""
        return f"{self.format(self.low)} to {self.format(self.high)}"

    def format(self, number: float) -> str:
        """Rounds to three decimals, or fewer for a large figure, or to as many as keep the ends
        of the interval apart."""
        places = max(0, 3 - floor(log10(max(1, abs(self.value or 0)))))
        if self.low is not None and self.high is not None:
            places = max(places, -floor(log10((self.high - self.low) / 2)))
        return f"{number:z.{places}f}"


@dataclass(frozen=True)
class Difference(Estimate):
    """One model's figure, `first`, less another's on the same rows."""

    p_value: float | None = None
    first: float | None = None
    second: float | None = None


@dataclass(frozen=True)
class Curve:
    """Points, and for some curves a 95% interval of each."""

    x: Array
    y: Array
    low: Array | None = None
    high: Array | None = None


@dataclass(frozen=True)
class RiskGroup:
    survival: Curve  # Kaplan-Meier's steps, from time 0
    time: Array
    event: Array


@dataclass(frozen=True)
class Scores:
    kind: str  # classification, grading, regression, survival or segmentation
    rows: int  # that have a label
    patients: int
    unlabelled: int
    figures: dict[str, Estimate]
    per_class: dict[str, dict[str, Estimate]] = field(default_factory=dict)
    counts: dict[str, int] = field(default_factory=dict)  # rows of each class, or with an event
    thresholds: dict[str, float] = field(default_factory=dict)
    positive: str | None = None  # of two classes
    classes: list[str] = field(default_factory=list)
    confusion: list[list[int]] | None = None  # true by predicted
    confusion_at_threshold: list[list[int]] | None = None
    log_rank_p: float | None = None
    roc: dict[str, Curve] = field(default_factory=dict, metadata=_FOR_CHARTS)
    precision_recall: dict[str, Curve] = field(default_factory=dict, metadata=_FOR_CHARTS)
    calibration: dict[str, Curve] = field(default_factory=dict, metadata=_FOR_CHARTS)
    risk_groups: dict[str, RiskGroup] = field(default_factory=dict, metadata=_FOR_CHARTS)
    scatter: Curve | None = field(default=None, metadata=_FOR_CHARTS)  # truth and prediction
    row_dice: dict[str, Array] = field(default_factory=dict, metadata=_FOR_CHARTS)


def as_json(item: Any) -> Any:
    """Returns records as plain dicts and lists, less their curves and the parts that they lack."""
    if is_dataclass(item):
        parts = {it.name: getattr(item, it.name) for it in fields(item) if not it.metadata}
        if isinstance(item, Scores):
            parts = {name: part for name, part in parts.items() if part not in (None, {}, [])}
        return as_json(parts)
    if isinstance(item, Mapping):
        return {name: as_json(part) for name, part in item.items()}
    return [*map(as_json, item)] if isinstance(item, list | tuple) else item
