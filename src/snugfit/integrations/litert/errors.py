"""How far a converted model is from its module, and from the truth."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from snugfit.embedded.network import Array
from snugfit.errors import InputError
from snugfit.reports.columns import aligned


class Error(NamedTuple):
    """The error of one output, over all test samples."""

    rms: float  # of its differences from PyTorch's output
    largest: float  # of those
    on_targets: float | None  # the share of wrong classes, or else the RMS of the differences


class Targets:
    """What the first output should be: classes if they are integers, and else its values."""

    def __init__(self, targets: Array, outputs: Array, class_axis: int) -> None:
        self.are_classes, self.axis = targets.dtype.kind != "f", class_axis
        shape = outputs.argmax(class_axis).shape if self.are_classes else outputs.shape
        if [n for n in targets.shape if n != 1] != [n for n in shape if n != 1]:
            kind = "integers, so they are classes" if self.are_classes else "floats"
            raise InputError(
                f"the targets have the shape {targets.shape}. They are {kind}, and "
                f"{len(outputs)} samples with outputs of {outputs.shape[1:]} need {shape}"
            )
        classes = outputs.shape[class_axis]
        if self.are_classes and not 0 <= targets.min() <= targets.max() < classes:
            raise InputError(
                f"the targets have classes from {targets.min()} to {targets.max()}, and the module "
                f"scores {classes}. If they are values, give them as floats"
            )
        self.values = targets.reshape(shape)

    def error_of(self, outputs: Array) -> float:
        if self.are_classes:
            return float((outputs.argmax(self.axis) != self.values).mean())
        return _rms(outputs - self.values)


def errors_of(
    outputs: Sequence[Array], pytorch: Sequence[Array], targets: Targets | None
) -> tuple[Error, ...]:
    found = []
    for at, (ours, theirs) in enumerate(zip(outputs, pytorch, strict=True)):
        values = ours.reshape(theirs.shape).astype(np.float64)
        differences = values - theirs
        on_targets = targets.error_of(values) if targets and not at else None
        found.append(Error(_rms(differences), float(abs(differences).max()), on_targets))
    return tuple(found)


def table(
    errors: Mapping[str, Sequence[Error]], pytorch: Sequence[Array], targets: Targets | None
) -> list[str]:
    """Returns a column for each model."""
    rows = [("", *errors)]
    for at, each in enumerate(zip(*errors.values(), strict=True)):
        if targets and not at:
            title, spec = ("wrong classes", ".2%") if targets.are_classes else ("RMS error", ".4g")
            rows.append((title, *(format(it.on_targets, spec) for it in each)))
        rows.append((f"output {at}, of RMS {_rms(pytorch[at]):.3g}", *[""] * len(each)))
        rows.append(("  RMS difference from PyTorch", *(f"{it.rms:.3g}" for it in each)))
        rows.append(("  largest difference", *(f"{it.largest:.3g}" for it in each)))
    return aligned(rows, right=range(1, len(errors) + 1))


def _rms(values: Array) -> float:
    return float(np.sqrt(np.square(values, dtype=np.float64).mean()))
