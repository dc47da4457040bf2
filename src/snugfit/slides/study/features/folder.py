"""A folder of features: a file for each slide, and the encoder that made them."""

import json
import zlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from snugfit.errors import InputError
from snugfit.files import write_text
from snugfit.slides.study.features.files import VERSION, FeatureKind
from snugfit.slides.study.models.architecture import Architecture
from snugfit.slides.study.settings import RunSettings, settings_from_json
from snugfit.slides.study.sheets.rows import Row, folded

RECORD, ENCODER = "features.json", "encoder.safetensors"
OPTIONS = (
    *("model", "weights", "patch_size", "precision"),
    *("mpp", "slide_mpp", "override_mpp", "bits", "channels", "mask"),
)


@dataclass(frozen=True)
class FeatureFolder:
    """What `snugfit slides features` records of its work."""

    path: Path
    settings: RunSettings  # of which the `OPTIONS` count
    architecture: Architecture
    kind: FeatureKind
    channels: list[str]

    def save(self) -> None:
        record = {
            "version": VERSION,
            "settings": {name: getattr(self.settings, name) for name in OPTIONS},
            "architecture": asdict(self.architecture),
            "kind": self.kind._asdict(),
            "channels": self.channels,
        }
        write_text(self.path / RECORD, json.dumps(record, indent=1, ensure_ascii=False))


def open_features(path: Path) -> FeatureFolder | None:
    """Returns the record of a folder, or None if it has none, as those of other programs."""
    if not (path / RECORD).is_file():
        return None
    try:
        record = json.loads((path / RECORD).read_bytes())
        if (version := record["version"]) == VERSION:
            parts = Architecture(**record["architecture"]), FeatureKind(**record["kind"])
            settings = settings_from_json(record["settings"])
            return FeatureFolder(path, settings, *parts, record["channels"])
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise InputError(f"{path / RECORD} is damaged, or is not snugfit's: {error!r}") from None
    raise InputError(f"{path} has features of version {version}. Upgrade snugfit.")


def new_paths(folder: Path, rows: Sequence[Row]) -> list[Path]:
    """Returns the file to write for each slide. It has the slide's name, with a checksum of its
    path if another slide has that name too."""
    counts = Counter(folded(_name(row)) for row in rows)
    found = []
    for row in rows:
        plain, long = (folder / f"{name}.h5" for name in (_name(row), _long_name(row)))
        found.append(long if counts[folded(_name(row))] > 1 or long.exists() else plain)
    return found


def candidates(row: Row) -> list[str]:
    """Returns the paths within a folder that a slide's features may have, likeliest first. CLAM's
    sheets name a slide with no suffix, and its files are in `h5_files`."""
    whole = Path(row.slide).name
    names = [_long_name(row), _name(row)] if row.scene else [_long_name(row), whole, _name(row)]
    return [f"{inner}{name}.h5" for inner in ("", "h5_files/") for name in names]


def _name(row: Row) -> str:
    return Path(row.slide).stem + (f"-scene-{row.scene}" if row.scene else "")


def _long_name(row: Row) -> str:
    return f"{_name(row)}-{zlib.crc32(folded(row.slide).encode()):08x}"


def preview_of(file: Path) -> Path:
    """Returns the path of the mask's preview, for a file of features."""
    return file.parent / "masks" / f"{file.stem}.png"
