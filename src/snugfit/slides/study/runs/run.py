"""The record of a run."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from snugfit.errors import InputError
from snugfit.files import write_text
from snugfit.slides.study.settings import RunSettings

OLDEST_VERSION, VERSION = 2, 3
RECORD = "run.json"


@dataclass(frozen=True)
class StudyRun:
    folder: Path
    settings: RunSettings
    classes: list[str]
    mpp: float | None
    limits: dict[str, Any]  # the budget and the tiers' caps, in bytes
    slides: list[dict[str, Any]]  # the rows of the sheet, and what they were found to be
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

    def save(self) -> None:
        record = {"version": VERSION, **asdict(self)}
        del record["folder"]
        write_text(self.folder / RECORD, json.dumps(record, indent=1, ensure_ascii=False))


def is_run(folder: Path) -> bool:
    return (folder / RECORD).is_file()


def open_run(folder: Path) -> StudyRun:
    if not is_run(folder):
        raise InputError(f"{folder} is not a run: it has no {RECORD}")
    try:
        record = json.loads((folder / RECORD).read_bytes())
        if OLDEST_VERSION <= (version := record.pop("version")) <= VERSION:
            given = record.pop("settings").items()
            settings: Any = {name: tuple(v) if isinstance(v, list) else v for name, v in given}
            if version < 3:
                record["first_version"] = version
                if settings["mask"] == "tissue":  # its model has only seen masks by these rules
                    settings["mask"] = "stained"
            return StudyRun(folder, RunSettings(**settings), **record)
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise InputError(f"{folder / RECORD} is damaged, or is not snugfit's: {error!r}") from None
    remedy = "Upgrade snugfit." if version > VERSION else "Train it again, in another folder."
    raise InputError(
        f"{folder} is a run of version {version}, and this snugfit reads versions "
        f"{OLDEST_VERSION} to {VERSION}. {remedy}"
    )
