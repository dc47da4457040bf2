"""What each kind of label has to define."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from snugfit.slides.study.sheets.rows import Row, folded

Array = NDArray[Any]

_QUANTILES = 4  # that numbers are stratified by


@dataclass(frozen=True)
class Target(ABC):
    """One label that a model predicts. Its arrays have a row for each slide or bag.

    The *truth* has a number for each of its columns, or NaN. The model's *outputs* are its scores
    and then its offsets. A *prediction* is what those mean: log-probabilities, or one number.
    """

    columns: tuple[str, ...]
    KIND: ClassVar[str]
    LOSS: ClassVar[str]  # in words, for a methods section
    HEADLINE: ClassVar[str]  # the figure that chooses the best epoch
    PRIOR: ClassVar = 10.0  # the variance of a score, before any slide has been seen

    @property
    def name(self) -> str:
        return self.columns[0]

    @property
    def meaning(self) -> Hashable:
        """What two runs must have alike, for their predictions to be compared."""
        return self.KIND, tuple(map(folded, self.columns))

    @property
    def scores(self) -> int:
        """How many of its outputs depend on the slide."""
        return 1

    @property
    def offsets(self) -> int:
        """How many of its outputs are learnt, and the same for all slides."""
        return 0

    @abstractmethod
    def truth(self, rows: Sequence[Row], cells: Sequence[str], problems: list[str]) -> Array:
        """Reads its columns. `cells` are those of the first, with one spelling for each label."""

    @abstractmethod
    def loss(self, outputs: Tensor, truth: Tensor) -> Tensor:
        """Returns the loss of each row. The truth has no NaN."""

    @abstractmethod
    def prediction(self, outputs: Array) -> Array: ...

    @abstractmethod
    def record(self, patients: Sequence[str], truth: Array, predictions: Array) -> Any:
        """Returns the record of `snugfit.slides.metrics` that scores the predictions."""

    @abstractmethod
    def header(self, is_alone: bool) -> list[str]:
        """Returns the names of its columns in a sheet of predictions."""

    @abstractmethod
    def describe(self, truth: Array) -> str: ...

    @abstractmethod
    def lacks(self, truth: Array, is_training: bool) -> str | None:
        """Returns what a split with these labels lacks, if anything."""

    def cells(self, prediction: Array) -> list[Any]:
        """Returns one prediction, for the columns of `header`."""
        return [float(prediction[0])]

    def mean(self, predictions: Array) -> Array:
        """Returns the mean prediction, over the first axis."""
        return np.asarray(predictions.mean(0))

    def weights(self, truth: Array) -> Array:
        """Returns the weight of each row in the loss. The truth has no NaN."""
        return np.ones(len(truth))

    def strata(self, truth: Array) -> list[Hashable]:
        """Returns what the splits should have in equal shares. The truth has no NaN."""
        edges = np.quantile(truth[:, 0], np.arange(1, _QUANTILES) / _QUANTILES)
        return list(np.searchsorted(edges, truth[:, 0]).tolist())

    def shown(self, truth: Array) -> dict[str, str | float | None]:
        """Returns one row's truth, by column."""
        pairs = zip(self.columns, truth.tolist(), strict=True)
        return {name: None if np.isnan(value) else value for name, value in pairs}

    def evidence(self, outputs: Array, label: str | None) -> tuple[str, Array]:
        """Returns what a heat map shows, and how much the outputs of each position speak for it."""
        return f"higher {self.name}", outputs[..., 0]
