"""The record of a segmentation run: its `segmentation.json`, or the same in an exported file."""

import json
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from torch import Tensor

from snugfit.checkpoint.writing import write_tensors
from snugfit.errors import InputError
from snugfit.files import write_text
from snugfit.runner.checkpoints import Checkpoint
from snugfit.runner.tensor_files import TensorFile
from snugfit.slides.augmentation import USUAL
from snugfit.slides.segmentation.network import Segmenter
from snugfit.slides.study.cohorts.leaks import Record, anonymous
from snugfit.slides.study.cohorts.opening import Trained
from snugfit.slides.study.models.architecture import Architecture
from snugfit.slides.study.models.encoders import build_encoder
from snugfit.slides.study.runs.loading import best_checkpoint
from snugfit.slides.study.settings import SlideSettings
from snugfit.slides.study.tensor_files import read_tensors

VERSION = 1
RECORD = "segmentation.json"
_EXPORT_KEY = "snugfit.slides.segmentation"  # in the metadata of an exported file


@dataclass(frozen=True)
class Settings(SlideSettings):
    """What decides a run's result. Each is the command's option of the same name."""

    model: str = "resnet18.a1_in1k"
    weights: str | None = None  # a file, or "none". By default, the pretrained ones.
    stride: int = 16
    rename: tuple[str, ...] = ()
    unannotated: str = "background"
    patient_column: str | None = None
    region: int | str = 2048  # or "whole"
    epochs: int = 10
    lr: float = 3e-3
    accumulate: int = 1
    patience: int | None = None
    precision: str = "float32"
    freeze: tuple[str, ...] = ()
    augment: tuple[str, ...] = USUAL
    seed: int = 0


@dataclass(frozen=True)
class SegmentationRun:
    path: Path  # of its folder, or of an exported file
    settings: Settings
    architecture: Architecture
    classes: list[str]  # the first is the background
    mpp: float | None
    channels: list[str]
    slides: list[Record]
    limits: dict[str, Any] = field(default_factory=dict)  # the budget and the tiers' caps, in bytes
    ranks: int = 1  # that `limits` were found for

    @property
    def seen(self) -> list[Record]:
        """The slides that its weights or its best epoch depend on."""
        return [it for it in self.slides if it["split"] != "test"]

    def trained(self) -> Trained:
        return Trained(self.settings.reading._replace(mpp=self.mpp), self.channels, self.slides)

    def new_model(self, encoder: Any = None) -> Segmenter:
        """Returns its network, with random weights unless it is given an encoder."""
        about = self.architecture
        encoder = build_encoder(about).module if encoder is None else encoder
        return Segmenter(encoder, about.mean, about.std, len(self.classes), self.settings.stride)

    def best_model(self) -> Segmenter:
        model = self.new_model()
        model.load_state_dict(self._best_state())
        return model.eval()

    def save(self) -> None:
        write_text(self.path / RECORD, self._as_json())

    def export(self, path: Path) -> None:
        """Writes it as one file, which holds no patient's ID, no slide's name and no path."""
        weights = "none" if self.settings.weights == "none" else None
        settings = replace(self.settings, model=self.architecture.name, weights=weights)
        shared = replace(self, settings=settings, slides=anonymous(self.slides), limits={})
        write_tensors(path, self._best_state(), {_EXPORT_KEY: shared._as_json()})

    def _best_state(self) -> dict[str, Tensor]:
        if self.path.is_file():
            return read_tensors(self.path)
        return Checkpoint(best_checkpoint(self.path))["model"]  # type: ignore[no-any-return]

    def _as_json(self) -> str:
        record = {"version": VERSION, **asdict(self)}
        del record["path"]
        return json.dumps(record, indent=1, ensure_ascii=False)


def settings_among(options: dict[str, Any]) -> dict[str, Any]:
    """Returns those of a command's or a file's values that are settings, and are given."""
    given = {it.name: options.get(it.name) for it in fields(Settings)}
    return {k: tuple(v) if isinstance(v, list) else v for k, v in given.items() if v is not None}


def is_run(folder: Path) -> bool:
    return (folder / RECORD).is_file()


def open_run(path: Path) -> SegmentationRun:
    """Opens a run's folder, or a file from `snugfit slides segment export`."""
    text: str | bytes | None = None
    if path.is_file():
        text = TensorFile(path).metadata().get(_EXPORT_KEY)
    elif is_run(path):
        text = (path / RECORD).read_bytes()
    if text is None:
        raise InputError(f"{path} is neither a folder with a {RECORD} nor the export of one")
    try:
        record = json.loads(text)
        if (version := record.pop("version")) == VERSION:
            settings = Settings(**settings_among(record.pop("settings")))
            return SegmentationRun(
                path, settings, Architecture(**record.pop("architecture")), **record
            )
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise InputError(f"the record of {path} is damaged: {error!r}") from None
    raise InputError(
        f"{path} is a segmentation run of version {version}, and this snugfit reads version "
        f"{VERSION}. Upgrade snugfit."
    )
