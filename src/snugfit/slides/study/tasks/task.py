"""All the labels that one model predicts."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import asdict, dataclass
from itertools import accumulate, pairwise
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from snugfit.errors import InputError
from snugfit.slides.study.settings import RunSettings
from snugfit.slides.study.sheets.rows import Row, folded
from snugfit.slides.study.tasks.categories import Classes, Grades
from snugfit.slides.study.tasks.quantities import Measurement, Survival
from snugfit.slides.study.tasks.target import Array, Target

_KINDS: dict[str, Any] = {kind.KIND: kind for kind in (Classes, Grades, Measurement, Survival)}


@dataclass(frozen=True)
class Task:
    """The targets of a model. Its truth has the columns of each in turn, and its outputs have the
    scores of each and then the offsets of each."""

    targets: tuple[Target, ...]

    @classmethod
    def of(cls, settings: RunSettings, rows: Sequence[Row]) -> Self:
        """Returns the task that a sheet sets. No scale is taken from the test set."""
        seen = [row for row in rows if row.split != "test"]
        if settings.task == "survival":
            return cls((Survival.of(settings.columns, seen),))
        if settings.task == "regression":
            return cls(tuple(Measurement.of(name, seen) for name in settings.columns))
        cells = [[row.labels[at] for row in rows] for at in range(len(settings.columns))]
        names = {folded(cell) for column in cells for cell in column}
        if settings.positive and folded(settings.positive) not in names:
            raise InputError(f"--positive {settings.positive}: no slide has that class")
        pairs = zip(settings.columns, cells, strict=True)
        return cls(tuple(_KINDS[settings.task].of(*pair, settings) for pair in pairs))

    @classmethod
    def from_json(cls, targets: Sequence[dict[str, Any]]) -> Self:
        def target(kind: str, **fields: Any) -> Target:
            given = {name: tuple(v) if isinstance(v, list) else v for name, v in fields.items()}
            return _KINDS[kind](**given)  # type: ignore[no-any-return]

        return cls(tuple(target(**fields) for fields in targets))

    def to_json(self) -> list[dict[str, Any]]:
        return [{"kind": target.KIND, **asdict(target)} for target in self.targets]

    @property
    def scores(self) -> int:
        return sum(target.scores for target in self.targets)

    @property
    def offsets(self) -> int:
        return sum(target.offsets for target in self.targets)

    @property
    def columns(self) -> list[str]:
        return [name for target in self.targets for name in target.columns]

    def truth(self, rows: Sequence[Row], problems: list[str]) -> Array:
        parts = [
            target.truth(rows, [row.labels[at] for row in rows], problems)
            for at, target in enumerate(self.targets)
        ]
        return np.concatenate(parts, 1)

    def truths(self, truth: Any) -> Iterator[tuple[Target, Any]]:
        """Yields each target with its columns of the truth."""
        places = _places([len(target.columns) for target in self.targets])
        return ((it, truth[..., at]) for it, at in zip(self.targets, places, strict=True))

    def outputs(self, outputs: Any) -> list[Any]:
        """Returns each target's part of the outputs, which are a tensor or an array."""
        sizes = [it.scores for it in self.targets] + [it.offsets for it in self.targets]
        parts = [outputs[..., place] for place in _places(sizes)]
        join: Any = torch.cat if isinstance(outputs, Tensor) else np.concatenate
        return [join(parts[at :: len(self.targets)], -1) for at in range(len(self.targets))]

    def predictions(self, outputs: Array) -> list[Array]:
        pairs = zip(self.targets, self.outputs(outputs.astype(np.float64)), strict=True)
        return [target.prediction(part) for target, part in pairs]

    def weighted(self, truth: Array) -> Tensor:
        """Returns what `loss` takes: the truth, and then a weight for each target.

        The weight of a missing label is zero, and each target counts alike however many it has.
        """
        weights = np.zeros((len(truth), len(self.targets)))
        for column, (target, own) in zip(weights.T, self.truths(truth), strict=True):
            if (known := ~np.isnan(own[:, 0])).any():
                column[known] = target.weights(own[known]) / known.mean() / len(self.targets)
        return torch.from_numpy(np.concatenate([np.nan_to_num(truth), weights], 1))

    def loss(self, outputs: Tensor, weighted: Tensor) -> Tensor:
        """Returns the mean loss of the rows."""
        weighted = weighted.to(outputs.dtype)
        weights = weighted[:, -len(self.targets) :].T
        parts = zip(self.truths(weighted), self.outputs(outputs), weights, strict=True)
        return torch.stack([it.loss(own, y) * w for (it, y), own, w in parts]).sum(0).mean()

    def headline(self, outputs: Tensor, weighted: Tensor) -> float:
        """Returns the figure that chooses the best epoch: the mean of the targets' own."""
        table, found = weighted.numpy(), []
        predictions, weights = self.predictions(outputs.numpy()), table[:, -len(self.targets) :].T
        for (target, truth), own, weight in zip(
            self.truths(table), predictions, weights, strict=True
        ):
            known = np.where(weight[:, None] > 0, truth, np.nan)
            found.append(target.record(list(map(str, range(len(own)))), known, own).headline())
        defined = [figure for figure in found if figure is not None]
        return float(np.mean(defined)) if defined else np.nan

    def strata(self, truth: Array) -> list[list[Hashable]]:
        found: list[list[Hashable]] = [[] for _ in truth]
        for target, own in self.truths(truth):
            known = np.flatnonzero(~np.isnan(own[:, 0]))
            for at, stratum in zip(
                known, target.strata(own[known]) if len(known) else (), strict=True
            ):
                found[at].append((target.name, stratum))
        return [strata or [None] for strata in found]

    def find(self, label: str | None) -> tuple[int, str | None]:
        """Returns the target and the class that `CLASS`, `COLUMN` or `COLUMN=CLASS` names."""
        choices: dict[str, tuple[int, str | None]] = {}
        for at, target in enumerate(self.targets):
            prefix = f"{target.name}=" * (len(self.targets) > 1)
            choices[target.name] = at, None
            for name in target.classes if isinstance(target, Classes) else ():
                choices[prefix + name] = at, name
        found = {folded(name): it for name, it in choices.items()}
        if label and folded(label) not in found:
            raise InputError(f"--label {label}: this run has {', '.join(map(repr, choices))}")
        return found[folded(label)] if label else (0, None)

    def describe(self, truth: Array) -> Iterator[str]:
        for target, own in self.truths(truth):
            missing = int(np.isnan(own[:, 0]).sum())
            told = [target.describe(own)] * (missing < len(own)) + [f"{missing} missing"] * bool(
                missing
            )
            yield f"{target.name}: {'; '.join(told)}"

    def lacks(self, truth: Array, sets: dict[str, list[int]]) -> Iterator[str]:
        """Yields what the splits lack. Of several labels, a rare one need only be in training."""
        for name, members in sets.items():
            is_training = "train" in name
            if "fold" in name and not members:
                yield f"{name} is empty. Give fewer --folds."
            elif is_training or len(self.targets) == 1:
                for target, own in self.truths(truth[members]):
                    if lack := target.lacks(own, is_training):
                        yield f"{name} {lack}{f', in {target.name!r}' * (len(self.targets) > 1)}"


def _places(sizes: Sequence[int]) -> list[slice]:
    return [slice(*ends) for ends in pairwise([0, *accumulate(sizes)])]
