"""What decides a run's result, with the defaults."""

from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, NamedTuple

from snugfit.errors import InputError
from snugfit.slides.augmentation import USUAL


class Reading(NamedTuple):
    """How slides are read. Each is the option of the same name."""

    mpp: float | None = None
    slide_mpp: float | None = None
    override_mpp: float | None = None
    bits: int | None = None
    channels: tuple[str, ...] | None = None
    mask: str = ""  # by default, the tissue or as in training


@dataclass(frozen=True)
class SlideSettings:
    """The settings that every kind of run reads its slides by."""

    mpp: float | None = None
    slide_mpp: float | None = None
    override_mpp: float | None = None
    bits: int | None = None
    channels: tuple[str, ...] | None = None
    mask: str = "tissue"

    @property
    def reading(self) -> Reading:
        return Reading(*(getattr(self, name) for name in Reading._fields))


@dataclass(frozen=True)
class RunSettings(SlideSettings):
    """The settings of a run. Each is the command's option of the same name."""

    model: str = "resnet18.a1_in1k"
    weights: str | None = None  # a file, or "none". By default, the pretrained ones.
    patch_size: int | None = None
    features: str | None = None  # a folder
    start: str | None = None  # --from
    lora: int | None = None  # its rank
    task: str = "classification"
    label: tuple[str, ...] = ("label",)
    time: str = "time"
    event: str = "event"
    order: tuple[str, ...] = ()
    positive: str | None = None
    bag: str = "slide"
    patient_column: str | None = None  # or "none". By default, one with a usual name.
    site_column: str | None = None
    different_patients: bool = False
    epochs: int = 10
    lr: float = 2e-5
    accumulate: int = 4
    patience: int | None = None
    precision: str = "float32"
    freeze: tuple[str, ...] = ()
    pool: str = "avg"
    norm: str = "frozen"
    augment: tuple[str, ...] = USUAL
    folds: int = 1
    seed: int = 0

    @property
    def columns(self) -> tuple[str, ...]:
        """The sheet's columns of labels."""
        return (self.time, self.event) if self.task == "survival" else self.label


NAMES = tuple(field.name for field in fields(RunSettings))
_FOR_FEATURES = {"pool": "attention", "lr": 5e-4, "augment": ()}
_LORA_LR = 2e-4
_OF_AN_ENCODER = "weights", "lora", "freeze", "augment", "norm", "patch_size"
_OF_A_TASK = {"order": "ordinal", "positive": "classification", "time": "survival"}


def option(name: str) -> str:
    return "--from" if name == "start" else f"--{name.replace('_', '-')}"


def new_settings(given: dict[str, Any], inherited: dict[str, Any], ranks: int) -> RunSettings:
    """Returns the settings of a new run. `inherited` are those of its features or of `--from`."""
    usual: dict[str, Any] = {"accumulate": max(RunSettings.accumulate, ranks)}
    if given.get("features"):
        usual |= _FOR_FEATURES
        if unused := [name for name in _OF_AN_ENCODER if given.get(name)]:
            raise InputError(
                f"{option(unused[0])} has no effect with --features, where no encoder runs. To "
                "train the encoder, go on from this run with --from."
            )
    if given.get("lora"):
        usual["lr"] = _LORA_LR
    if given.get("task") == "survival":
        usual["bag"] = "patient"
    settings = RunSettings(**usual | inherited | given)
    for name, task in (_OF_A_TASK | {"event": "survival"}).items():
        if name in given and settings.task != task:
            raise InputError(f"{option(name)} is for --task {task}")
    if "label" in given and settings.task == "survival":
        raise InputError("--task survival reads the columns of --time and --event, and no --label")
    if len({*settings.columns}) < len(settings.columns):
        raise InputError(f"a column is named twice, in {', '.join(settings.columns)}")
    if not (settings.epochs or settings.start):
        raise InputError("--epochs 0 is only for a run that starts --from another")
    return settings


def settings_from_json(given: dict[str, Any]) -> RunSettings:
    found: Any = {name: tuple(it) if isinstance(it, list) else it for name, it in given.items()}
    return RunSettings(**found)


def check_unchanged(before: object, given: dict[str, Any], folder: Path) -> None:
    """Raises if an option that the user gave is not the one that a folder was begun with."""
    for name, value in given.items():
        if value != (earlier := getattr(before, name)):
            raise InputError(
                f"{folder} was begun with {option(name)} {typed(earlier)}, and cannot go on with "
                f"{typed(value)}. Leave the option out, or choose another --output."
            )


def typed(value: object) -> str:
    return ",".join(value) or "none" if isinstance(value, tuple) else str(value)
