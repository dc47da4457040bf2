"""One slide's features in an HDF5 file: snugfit's own, CLAM's or TRIDENT's."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np
import torch
from numpy.typing import NDArray

from snugfit.errors import InputError
from snugfit.slides.formats import reading
from snugfit.slides.slide import is_same_scale
from snugfit.slides.study.models.patches import PatchFeatures
from snugfit.slides.study.writing import one_of_many
from snugfit.units import MiB

VERSION = 1

_MPP_AT_1X = 10.0  # by convention, 20x is half a micron per pixel
_AT_ONCE = 16 * MiB  # larger features are read piece by piece
_ENOUGH_PATCHES = 16  # for two of them to be neighbours
_SAME_MAGNIFICATION = 1.3  # scanners differ by less than this factor, and magnifications by 2


class FeatureKind(NamedTuple):
    """What made the features. A file need not say more than their width."""

    width: int
    encoder: str | None = None
    digest: str | None = None  # of the encoder
    patch: int | None = None  # pixels on a side
    mpp: float | None = None
    microns: float | None = None  # on a side of a patch, as its slide and its neighbours show

    def difference(self, other: "FeatureKind") -> str | None:
        """Returns how these differ from the `other` features, if that is known."""
        has_same_weights = self.digest and self.digest == other.digest
        if self.encoder != other.encoder and not has_same_weights:
            return f"from another encoder: {self.origin}, not {other.origin}"
        if self.width != other.width:
            return f"from another encoder: {self.width} numbers for each patch, not {other.width}"
        if self.patch and other.patch and self.patch != other.patch:
            return f"at another scale: patches of {self.patch} pixels, not {other.patch}"
        if self.digest != other.digest:
            return f"from another encoder: {self.origin}, with other weights or normalisation"
        is_stated = self.digest or (self.mpp and other.mpp)
        if is_stated and not is_same_scale(self.mpp or 0, other.mpp or 0):
            return f"at another scale: {self.scale}, not {other.scale}"
        mine, theirs = self.microns, other.microns
        if mine and theirs and max(mine / theirs, theirs / mine) > _SAME_MAGNIFICATION:
            return f"at another scale: patches of {mine:.0f} microns, not {theirs:.0f}"
        return None

    @property
    def scale(self) -> str:
        return f"{self.mpp:.3g} microns per pixel" if self.mpp else "no stated scale"

    @property
    def origin(self) -> str:
        return repr(self.encoder) if self.encoder else "an unnamed one"


@dataclass(frozen=True)
class FeatureFile:
    path: Path
    kind: FeatureKind
    patches: int
    side: float | None  # of a patch, in level-0 pixels
    slide_mpp: float | None  # of level 0, as it was taken to be
    digest: str  # of the features themselves
    slide_digests: list[str]

    @cached_property
    def kept(self) -> PatchFeatures:
        return self.read()

    def read(self) -> PatchFeatures:
        with _opened(self.path) as file:
            stored, coords = file["features"], _coords(file)
            is_small = stored.size * 4 <= _AT_ONCE
            features = torch.from_numpy(stored.astype("f4")[...]) if is_small else _Rows(self)
            coverage = file["coverage"][...] if self.kind.digest else np.ones(self.patches, "f4")
        return PatchFeatures(features, coverage, coords, self.side or _step(coords) or 1)


class _Rows:
    """A region source of a file's features."""

    dtype = torch.float32

    def __init__(self, file: FeatureFile) -> None:
        self._path, self.shape = file.path, (file.patches, file.kind.width)

    def read(self, box: tuple[slice, ...]) -> Any:
        with _opened(self._path) as file:
            return file["features"].astype("f4")[box]


def examine_file(path: Path) -> dict[str, Any]:
    """Reads and checks all of a file. Returns what `described` takes, as JSON."""
    with _opened(path) as file:
        if (version := file.attrs.get("snugfit_version", VERSION)) > VERSION:
            raise InputError(f"its features are of version {version}. Upgrade snugfit.")
        stored = file.get("features")
        if getattr(stored, "ndim", 0) != 2 or stored.dtype.kind != "f" or not stored.size:
            raise InputError("it has no dataset `features`, with a row of floats for each patch")
        digest, rows = hashlib.sha256(), max(1, _AT_ONCE // 4 // stored.shape[1])
        for start in range(0, len(stored), rows):
            if not np.isfinite(part := stored.astype("f4")[start : start + rows]).all():
                raise InputError("it has features that are not finite numbers")
            digest.update(part)
        coords = _coords(file)
        if len(coords) not in (0, len(stored)):
            raise InputError(f"it has {len(stored)} features, and {len(coords)} coordinates")
        attributes = {**stored.attrs, **(file["coords"].attrs if len(coords) else {})}
        found = {name: _plain(value) for name, value in attributes.items()}
        step = _step(coords) if len(coords) >= _ENOUGH_PATCHES else None
        return found | {"shape": stored.shape, "digest": digest.hexdigest(), "step": step}


def described(path: Path, found: dict[str, Any], slide_mpp: float | None) -> FeatureFile:
    """Returns the file that `examine_file` read. `slide_mpp` is its slide's, if that is at hand."""
    patches, width = found["shape"]
    power, patch = found.get("target_magnification"), found.get("patch_size")
    mpp = found.get("mpp") or (_MPP_AT_1X / power if power else None)
    side = found.get("patch_size_level0") or found["step"]
    microns = mpp * patch if mpp and patch else side * slide_mpp if side and slide_mpp else None
    kind = FeatureKind(
        width, found.get("encoder"), found.get("encoder_sha256"), patch, mpp, microns
    )
    digests = found.get("slide_sha256", "").split()
    return FeatureFile(path, kind, patches, side, found.get("level0_mpp"), found["digest"], digests)


def write_features(
    path: Path, found: PatchFeatures, kind: FeatureKind, slide_mpp: float | None, **about: str
) -> None:
    """Writes TRIDENT's datasets and attributes, of which CLAM's are a part, and the coverage. The
    file has no time and no path, so it depends only on its content."""
    scales = {"patch_size": kind.patch, "patch_size_level0": round(found.side), "overlap": 0}
    if kind.mpp and slide_mpp:
        scales |= {"mpp": kind.mpp, "target_magnification": _MPP_AT_1X / kind.mpp}  # type: ignore[dict-item]
        scales |= {"level0_mpp": slide_mpp, "level0_magnification": _MPP_AT_1X / slide_mpp}  # type: ignore[dict-item]
    about |= {"encoder": str(kind.encoder), "encoder_sha256": str(kind.digest)}
    datasets = [
        ("features", found.features.numpy(), about | {"name": path.stem}),
        ("coords", found.coords, scales | {"name": path.stem}),
        ("coverage", found.coverage, {}),
    ]
    with one_of_many(path) as partial, h5py.File(partial, "w", locking=False) as file:
        file.attrs["snugfit_version"] = VERSION
        for name, values, attributes in datasets:
            file.create_dataset(name, data=values, track_times=False).attrs.update(attributes)


def attributes_of(path: Path) -> dict[str, Any]:
    with _opened(path) as file:
        return dict(file["features"].attrs)


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    # Network file systems often have no locks, and a file is never changed in place.
    with reading(path), h5py.File(path, "r", locking=False) as file:
        yield file


def _coords(file: Any) -> NDArray[Any]:
    return np.asarray(file["coords"][...] if "coords" in file else np.zeros((0, 2)))


def _step(coords: NDArray[Any]) -> float | None:
    """Returns the commonest distance between neighbours. Each piece of tissue has its own grid."""
    ordered = coords[np.lexsort(coords.T)].astype(np.float64)
    steps = np.abs(np.diff(ordered, axis=0)).max(1, initial=0)
    values, counts = np.unique(steps[steps > 0], return_counts=True)
    return float(values[counts.argmax()]) if len(values) else None


def _plain(value: Any) -> Any:
    """Returns an attribute as JSON, if it is text or a number."""
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return (
        value.item() if isinstance(value, np.number) else value if isinstance(value, str) else None
    )
