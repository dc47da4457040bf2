"""The record of a run: its `run.json`, or the same in an exported file."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from snugfit.errors import InputError
from snugfit.files import write_text
from snugfit.runner.tensor_files import TensorFile
from snugfit.slides.study.cohorts.leaks import Record
from snugfit.slides.study.cohorts.opening import Trained
from snugfit.slides.study.features.files import FeatureKind
from snugfit.slides.study.models.architecture import Architecture
from snugfit.slides.study.settings import RunSettings, settings_from_json
from snugfit.slides.study.tasks.categories import Categories, Classes
from snugfit.slides.study.tasks.task import Task

OLDEST_VERSION, VERSION = 2, 4
RECORD = "run.json"
EXPORT_KEY = "snugfit.slides.run"  # in the metadata of an exported file

Thresholds = dict[str, dict[str, dict[str, float]]]  # by label, by "slides" or "patients", by class


@dataclass(frozen=True)
class StudyRun:
    folder: Path  # or an exported file
    settings: RunSettings
    task: Task
    mpp: float | None
    slides: list[Record]  # the rows of the sheet, and what they were found to be
    architecture: Architecture | None = None  # unknown for the features of other programs
    features: FeatureKind | None = None  # if it was trained on those
    channels: list[str] | None = None
    inherited: list[Record] = field(default_factory=list)  # that the runs before it had seen
    thresholds: Thresholds | None = None  # once it is finished
    limits: dict[str, Any] = field(default_factory=dict)  # the budget and the tiers' caps, in bytes
    ranks: int = 1  # that `limits` were found for
    first_version: int = VERSION  # that it was begun in

    @property
    def model_folders(self) -> list[Path]:
        folds = range(1, self.settings.folds + 1)
        return [self.folder / f"fold-{n}" for n in folds] if len(folds) > 1 else [self.folder]

    @property
    def is_migrated(self) -> bool:
        """Whether it was begun before scales, scenes and depths were checked and recorded."""
        return self.first_version < 3

    @property
    def is_export(self) -> bool:
        return self.folder.is_file()

    @property
    def by_patient(self) -> bool:
        return self.settings.bag == "patient"

    @property
    def seen(self) -> list[Record]:
        """The slides that its weights, its best epoch or its thresholds depend on."""
        return [it for it in (*self.slides, *self.inherited) if it["split"] != "test"]

    def trained(self) -> Trained:
        return Trained(self.settings.reading._replace(mpp=self.mpp), self.channels, self.slides)

    def to_json(self) -> str:
        first = self.task.targets[0]
        record = {
            "version": VERSION,
            "settings": asdict(self.settings),
            "classes": first.classes if isinstance(first, Categories) else [],
            "targets": self.task.to_json(),
            "architecture": self.architecture and asdict(self.architecture),
            "features": self.features and self.features._asdict(),
            **{name: getattr(self, name) for name in _PLAIN},
        }
        return json.dumps(record, indent=1, ensure_ascii=False)

    def save(self) -> None:
        write_text(self.folder / RECORD, self.to_json())


_PLAIN = "mpp", "channels", "thresholds", "limits", "ranks", "first_version", "slides", "inherited"


def is_run(folder: Path) -> bool:
    return (folder / RECORD).is_file()


def open_run(path: Path) -> StudyRun:
    """Opens a run's folder, or a file from `snugfit slides export`."""
    metadata = TensorFile(path).metadata() if path.is_file() else {}
    if "snugfit.slides.segmentation" in metadata or (path / "segmentation.json").is_file():
        raise InputError(f"{path} is a segmentation run. Use `snugfit slides segment`.")
    if path.is_file():
        if not (text := metadata.get(EXPORT_KEY)):
            raise InputError(f"{path} is not from `snugfit slides export`. Give the run's folder.")
        return _parsed(path, text, path)
    if not is_run(path):
        raise InputError(f"{path} is not a run: it has no {RECORD}")
    return _parsed(path, (path / RECORD).read_bytes(), path / RECORD)


def _parsed(path: Path, text: str | bytes, source: Path) -> StudyRun:
    try:
        record = json.loads(text)
        if OLDEST_VERSION <= (version := record["version"]) <= VERSION:
            record = record if version == VERSION else _migrated(record)
            return StudyRun(
                path,
                settings_from_json(record["settings"]),
                Task.from_json(record["targets"]),
                architecture=(fields := record.get("architecture")) and Architecture(**fields),
                features=(fields := record.get("features")) and FeatureKind(**fields),
                **{name: record[name] for name in _PLAIN if name in record},
            )
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise InputError(f"{source} is damaged, or is not snugfit's: {error!r}") from None
    remedy = "Upgrade snugfit." if version > VERSION else "Train it again, in another folder."
    raise InputError(
        f"{path} is a run of version {version}, and this snugfit reads versions "
        f"{OLDEST_VERSION} to {VERSION}. {remedy}"
    )


def _migrated(record: dict[str, Any]) -> dict[str, Any]:
    """Returns the record of a run that could only have one label, with classes."""
    record.setdefault("first_version", record["version"])
    if record["version"] < 3 and record["settings"]["mask"] == "tissue":
        record["settings"]["mask"] = "stained"  # its model has only seen masks by these rules
    for slide in record["slides"]:
        slide["labels"] = [slide.pop("label")]
    target = Classes.of("label", record["classes"], RunSettings())
    return record | {"targets": Task((target,)).to_json()}
