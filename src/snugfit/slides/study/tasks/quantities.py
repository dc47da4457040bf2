"""Labels that are numbers: a measurement, or the time to an event."""

import re
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
from torch import Tensor

from snugfit.slides import metrics
from snugfit.slides.study.sheets.numbers import read_numbers
from snugfit.slides.study.sheets.rows import Row, folded, is_blank
from snugfit.slides.study.tasks.target import Array, Target

_INTERVALS, _EVENTS_IN_EACH = 8, 10  # of the baseline hazard
_LARGEST_LOG_HAZARD = 30.0
_FLAGS = {
    **dict.fromkeys(["1", "yes", "y", "true"], 1.0),
    **dict.fromkeys(["0", "no", "n", "false"], 0.0),
}
_EVENTS = {
    **dict.fromkeys(["event", "dead", "died", "death", "deceased"], 1.0),
    **dict.fromkeys(["censored", "alive", "living"], 0.0),
}


@dataclass(frozen=True)
class Measurement(Target):
    centre: float = 0.0  # the model predicts it in standard deviations
    spread: float = 1.0
    KIND: ClassVar = "regression"
    LOSS: ClassVar = "squared error"
    HEADLINE: ClassVar = "r2"

    @classmethod
    def of(cls, name: str, rows: Sequence[Row]) -> Self:
        values = cls((name,)).truth(rows, (), [])
        if not len(values := values[~np.isnan(values)]):
            return cls((name,))
        return cls((name,), float(values.mean()), float(values.std()) or 1.0)

    def truth(self, rows: Sequence[Row], cells: Sequence[str], problems: list[str]) -> Array:
        return np.array(read_numbers(rows, self.name, problems)).reshape(-1, 1)

    def loss(self, outputs: Tensor, truth: Tensor) -> Tensor:
        return (outputs - (truth - self.centre) / self.spread).square()[:, 0]

    def prediction(self, outputs: Array) -> Array:
        return outputs * self.spread + self.centre

    def record(self, patients: Sequence[str], truth: Array, predictions: Array) -> Any:
        return metrics.Regression(patients, truth[:, 0], predictions[:, 0])

    def header(self, is_alone: bool) -> list[str]:
        return [f"predicted_{self.name}"]

    def describe(self, truth: Array) -> str:
        return f"from {np.nanmin(truth):.4g} to {np.nanmax(truth):.4g}"

    def lacks(self, truth: Array, is_training: bool) -> str | None:
        values = np.unique(truth[~np.isnan(truth)])
        return "has no two values that differ" if len(values) < 2 and is_training else None


@dataclass(frozen=True)
class Survival(Target):
    """Proportional hazards, with a baseline that is constant between `edges`.

    Cox's partial likelihood compares the patients of a batch, and a batch here is one patient. This
    full likelihood needs no others.
    """

    edges: tuple[float, ...] = ()
    unit: float = 1.0  # of time: the mean follow-up for each event, so that hazards are near 1
    KIND: ClassVar = "survival"
    LOSS: ClassVar = "proportional hazards, with a baseline that is piecewise constant"
    HEADLINE: ClassVar = "c_index"
    PRIOR: ClassVar = 1.0

    @classmethod
    def of(cls, columns: tuple[str, ...], rows: Sequence[Row]) -> Self:
        truth = cls(columns).truth(rows, (), [])
        if not len(times := truth[truth[:, 1] == 1, 0]):
            return cls(columns)
        count = int(np.clip(len(times) // _EVENTS_IN_EACH, 1, _INTERVALS))
        edges = np.unique(np.quantile(times, np.arange(1, count) / count))
        edges = edges[(edges > 0) & (edges < times.max())]
        return cls(columns, tuple(edges.tolist()), float(np.nansum(truth[:, 0]) / len(times)) or 1)

    @property
    def name(self) -> str:
        return "survival"

    @property
    def offsets(self) -> int:
        return len(self.edges) + 1

    def truth(self, rows: Sequence[Row], cells: Sequence[str], problems: list[str]) -> Array:
        time, event = self.columns
        found = np.full((len(rows), 2), np.nan)
        for at, length in enumerate(read_numbers(rows, time, problems)):
            row = rows[at]
            flag, blanks = self._event(row.others[event]), [is_blank(it) for it in row.labels]
            if length < 0:
                problems.append(f"row {row.number}: its {time} is {length:g}, which is negative")
            if blanks[0] != blanks[1]:
                problems.append(f"row {row.number} has no {time if blanks[0] else event}")
            elif flag is None and not blanks[1]:
                problems.append(
                    f"row {row.number}: its {event} is {row.others[event]!r}, and not 1 or 0, yes "
                    "or no, or dead or alive"
                )
            elif length >= 0:
                found[at] = length, flag
        return found

    def _event(self, cell: str) -> float | None:
        word = re.sub(r"^[01]:", "", folded(cell))  # cBioPortal writes 1:DECEASED
        if word in _FLAGS and "censor" in folded(self.columns[1]):
            return 1 - _FLAGS[word]
        return (_FLAGS | _EVENTS).get(word)

    def loss(self, outputs: Tensor, truth: Tensor) -> Tensor:
        time, event = truth[:, :1], truth[:, 1]
        starts, ends = truth.new_tensor([[0, *self.edges], [*self.edges, np.inf]])
        exposure = (time.minimum(ends) - starts).clamp(min=0) / self.unit
        log_hazards = outputs[:, :1] + outputs[:, 1:]
        at_its_time = log_hazards.gather(1, (time > ends).sum(1, keepdim=True))[:, 0]
        hazards = log_hazards.clamp(max=_LARGEST_LOG_HAZARD).exp()
        expected: Tensor = (hazards * exposure).sum(1)
        return expected - event * at_its_time

    def prediction(self, outputs: Array) -> Array:
        return np.asarray(outputs[..., :1] + outputs[..., 1:].mean(-1, keepdims=True))

    def record(self, patients: Sequence[str], truth: Array, predictions: Array) -> Any:
        return metrics.Survival(patients, truth[:, 0], truth[:, 1] == 1, predictions[:, 0])

    def header(self, is_alone: bool) -> list[str]:
        return ["risk"]

    def strata(self, truth: Array) -> list[Hashable]:
        is_late = truth[:, 0] > np.median(truth[:, 0])
        return list(zip(is_late.tolist(), truth[:, 1].tolist(), strict=True))

    def shown(self, truth: Array) -> dict[str, str | float | None]:
        outcome = {1.0: "event", 0.0: "censored"}.get(float(truth[1]))
        return super().shown(truth) | {self.columns[1]: outcome}

    def describe(self, truth: Array) -> str:
        return f"{(truth[:, 1] == 1).sum()} with an event, {(truth[:, 1] == 0).sum()} censored"

    def lacks(self, truth: Array, is_training: bool) -> str | None:
        return "has no event" if (is_training or len(truth)) and 1 not in truth[:, 1] else None

    def evidence(self, outputs: Array, label: str | None) -> tuple[str, Array]:
        return "higher risk", super().evidence(outputs, label)[1]
