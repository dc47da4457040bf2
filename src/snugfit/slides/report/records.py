"""What a report is written from. Any text in these records is shown as text."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from PIL import Image

from snugfit.slides.metrics import Difference, Scores


@dataclass(frozen=True)
class Member:
    """One slide of the cohort. The report counts the patients, and does not name them."""

    split: str
    patient: str
    values: Mapping[str, str | float | None] = field(default_factory=dict)  # by column


@dataclass(frozen=True)
class Result:
    label: str
    split: str
    unit: str  # slides or patients
    scores: Scores
    by: Mapping[str, Mapping[str, Scores]] = field(default_factory=dict)  # column, then value
    comparison: Mapping[str, Difference] | None = None
    other: str = ""  # the run that it is compared with
    caveat: str = ""


@dataclass(frozen=True)
class Series:
    """One line of a learning curve."""

    chart: str
    name: str
    epochs: Sequence[float]
    values: Sequence[float | None]
    best: float | None = None  # the epoch that was kept


@dataclass(frozen=True)
class Picture:
    title: str
    image: Image.Image | Path | None = None
    facts: Mapping[str, object] = field(default_factory=dict)


@dataclass(frozen=True)
class Report:
    title: str
    cohort: Sequence[Member] = ()
    results: Sequence[Result] = ()  # each label's first split makes the summary
    learning: Sequence[Series] = ()
    errors: Sequence[Picture] = ()  # from the worst
    masks: Sequence[Picture] = ()
    settings: Mapping[str, object] = field(default_factory=dict)
    notes: Sequence[str] = ()
    errors_caption: str = ""  # which slides the errors are from, and what their colours mean
