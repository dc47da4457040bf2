"""Labels that are one of several: classes, and grades that have an order."""

import re
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
import torch
import torch.nn.functional as F
from scipy.special import expit, log_softmax, logsumexp
from torch import Tensor

from snugfit.errors import InputError
from snugfit.slides import metrics
from snugfit.slides.study.settings import RunSettings
from snugfit.slides.study.sheets.rows import Row, folded
from snugfit.slides.study.tasks.target import Array, Target

_NEGATIVE = re.compile(
    r"-|0|no|neg(ative)?|false|normal|benign|healthy|control|absent|wild.?type|wt|mss|low|other|"
    r"(no|non|not)\W.*"
)
_NUMBER = re.compile(r"(?:^-)?\d+(?:[.,]\d+)?")
_ROMAN = "i", "ii", "iii", "iv", "v"


@dataclass(frozen=True)
class Categories(Target):
    classes: tuple[str, ...]

    @property
    def meaning(self) -> Hashable:
        return super().meaning, tuple(map(folded, self.classes))

    def truth(self, rows: Sequence[Row], cells: Sequence[str], problems: list[str]) -> Array:
        indices = {folded(name): float(at) for at, name in enumerate(self.classes)}
        for row, cell in zip(rows, cells, strict=True):
            if cell and folded(cell) not in indices:
                problems.append(
                    f"row {row.number}: its {self.name} is {cell!r}, which training never saw. The "
                    f"classes are {', '.join(map(repr, self.classes))}."
                )
        return np.array([indices.get(folded(cell), np.nan) for cell in cells]).reshape(-1, 1)

    def header(self, is_alone: bool) -> list[str]:
        if is_alone:
            return ["label", *(f"p_{name}" for name in self.classes)]
        return [f"predicted_{self.name}", *(f"p_{self.name}_{name}" for name in self.classes)]

    def cells(self, prediction: Array) -> list[Any]:
        return [self.classes[int(self.chosen(prediction))], *np.exp(prediction).tolist()]

    def chosen(self, predictions: Array) -> Array:
        return np.asarray(predictions.argmax(-1))

    def mean(self, predictions: Array) -> Array:
        return np.asarray(logsumexp(predictions, 0) - np.log(len(predictions)))

    def strata(self, truth: Array) -> list[Hashable]:
        return list(truth[:, 0].tolist())

    def shown(self, truth: Array) -> dict[str, str | float | None]:
        return {self.name: None if np.isnan(truth[0]) else self.classes[int(truth[0])]}

    def describe(self, truth: Array) -> str:
        return ", ".join(f"{(truth == at).sum()} {name!r}" for at, name in enumerate(self.classes))

    def lacks(self, truth: Array, is_training: bool) -> str | None:
        present = [name for at, name in enumerate(self.classes) if at in truth]
        if len(present) == 1:
            return f"has only one class, {present[0]!r}"
        if is_training and (absent := [name for name in self.classes if name not in present]):
            return f"has no slide of {', '.join(map(repr, absent))}"
        return None

    def _indices(self, truth: Array) -> Array:
        return np.nan_to_num(truth[:, 0], nan=-1).astype(int)


@dataclass(frozen=True)
class Classes(Categories):
    positive: int = 1  # of two classes, the one that sensitivity is of
    KIND: ClassVar = "classification"
    LOSS: ClassVar = (
        "cross-entropy that weighs all classes alike, so probabilities are for classes that are "
        "equally common"
    )
    HEADLINE: ClassVar = "auc"

    @classmethod
    def of(cls, name: str, cells: Sequence[str], settings: RunSettings) -> Self:
        classes = sorted({*cells} - {""}, key=folded)
        names = list(map(folded, classes))
        if settings.positive and folded(settings.positive) in names:
            return cls((name,), tuple(classes), names.index(folded(settings.positive)))
        is_negative = [bool(_NEGATIVE.fullmatch(name)) for name in names]
        return cls((name,), tuple(classes), int(is_negative != [False, True]))

    @property
    def meaning(self) -> Hashable:
        return super().meaning, self.positive

    @property
    def scores(self) -> int:
        return len(self.classes)

    def loss(self, outputs: Tensor, truth: Tensor) -> Tensor:
        return F.cross_entropy(outputs, truth[:, 0].long(), reduction="none")

    def weights(self, truth: Array) -> Array:
        _, which, counts = np.unique(truth[:, 0], return_inverse=True, return_counts=True)
        return np.asarray(len(truth) / (len(counts) * counts[which]))

    def prediction(self, outputs: Array) -> Array:
        return np.asarray(log_softmax(outputs, axis=-1))

    def record(self, patients: Sequence[str], truth: Array, predictions: Array) -> Any:
        indices = self._indices(truth)
        return metrics.Classification(patients, indices, predictions, self.classes, self.positive)

    def describe(self, truth: Array) -> str:
        told = super().describe(truth)
        return f"{told} ({self.classes[self.positive]!r} is positive)" if self.scores == 2 else told

    def evidence(self, outputs: Array, label: str | None) -> tuple[str, Array]:
        at = self.classes.index(label) if label else self.positive
        return self.classes[at], metrics.log_odds(outputs)[..., at]


@dataclass(frozen=True)
class Grades(Categories):
    """Cumulative logits that share one score (CORAL; Cao et al., 2020)."""

    KIND: ClassVar = "ordinal"
    LOSS: ClassVar = "cumulative logits that share one score (CORAL)"
    HEADLINE: ClassVar = "kappa"

    @classmethod
    def of(cls, name: str, cells: Sequence[str], settings: RunSettings) -> Self:
        grades = sorted({*cells} - {""})
        order = [folded(grade) for grade in settings.order]
        if unlisted := [grade for grade in grades if order and folded(grade) not in order]:
            raise InputError(f"--order does not list {', '.join(map(repr, unlisted))}, of {name!r}")
        ranks = [order.index(folded(grade)) for grade in grades] if order else _ranks(grades)
        if ranks is None:
            raise InputError(
                f"the order of {', '.join(map(repr, grades[:10]))} in {name!r} is not clear. List "
                "them in --order, lowest first."
            )
        return cls((name,), tuple(grade for _, grade in sorted(zip(ranks, grades, strict=True))))

    @property
    def offsets(self) -> int:
        return len(self.classes) - 1

    def loss(self, outputs: Tensor, truth: Tensor) -> Tensor:
        is_above = truth > torch.arange(self.offsets, device=truth.device)
        logits = outputs[:, :1] + outputs[:, 1:]
        losses = F.binary_cross_entropy_with_logits(logits, is_above.to(logits), reduction="none")
        return losses.sum(1)

    def prediction(self, outputs: Array) -> Array:
        at_most = np.sort(expit(-outputs[..., :1] - outputs[..., 1:]), -1)
        return np.asarray(np.log(np.diff(at_most, prepend=0, append=1).clip(1e-300)))

    def chosen(self, predictions: Array) -> Array:
        """Returns the median grade, which has the least absolute error."""
        return np.asarray((np.exp(predictions).cumsum(-1)[..., :-1] < 0.5).sum(-1))

    def record(self, patients: Sequence[str], truth: Array, predictions: Array) -> Any:
        chosen = self.chosen(predictions)
        return metrics.Grading(patients, self._indices(truth), chosen, self.classes)


def _ranks(grades: Sequence[str]) -> list[Any] | None:
    """Returns the numbers of grades that differ in nothing else, such as `G1` or `stage II`."""
    numerals = {name: str(number) for number, name in enumerate(_ROMAN, 1)}
    names = [re.sub(r"\w+", lambda it: numerals.get(it[0], it[0]), folded(name)) for name in grades]
    numbers = [_NUMBER.findall(name) for name in names]
    if len({_NUMBER.sub("", name) for name in names}) > 1 or any(len(it) != 1 for it in numbers):
        return None
    return [float(number.replace(",", ".")) for (number,) in numbers]
