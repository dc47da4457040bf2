"""OME-Zarr (OME-NGFF up to 0.5), through zarr."""

from collections.abc import Iterator, Sequence
from functools import cache, partial
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
import zarr
from numpy.typing import NDArray
from zarr.storage import LocalStore

from snugfit.errors import InputError
from snugfit.slides.formats import fluorescence, samples
from snugfit.slides.formats.levels import unpadded
from snugfit.slides.formats.pyramid import (
    Choice,
    Header,
    Level,
    Pixels,
    Rect,
    Scale,
    Size,
    cell_of,
    check_piece,
    check_size,
)
from snugfit.slides.formats.scenes import chosen_scene, is_named_as_associated
from snugfit.slides.formats.tiff_image import is_print_size, ome_pixels

_MICRONS = {"meter": 1e6, "centimeter": 1e4, "millimeter": 1e3, "micrometer": 1.0}
_MICRONS |= {"nanometer": 1e-3, "angstrom": 1e-4, "inch": 25_400}
_MICRONS |= dict.fromkeys(["micron", "microns", "um", "µm", "micrometre", "micrometers"], 1.0)
_OLDEST_AXES = "tczyx"  # before version 0.3, which began to name them


class ZarrImage:
    """One level of a multiscale image."""

    def __init__(self, array: Any, axes: Sequence[str]) -> None:
        if len(axes) != array.ndim or not {"x", "y"} <= {*axes}:
            raise InputError(f"its axes, {', '.join(axes)}, do not describe an array {array.shape}")
        self._array, self._axes, self.dtype = array, axes, np.dtype(array.dtype)
        sizes, chunks = (dict(zip(axes, it, strict=True)) for it in (array.shape, array.chunks))
        self.size: Size = sizes.pop("x"), sizes.pop("y")
        self.piece: Size = min(chunks["x"], self.size[0]), min(chunks["y"], self.size[1])
        self.channels: int = sizes.pop("c", 1)
        check_size(self.size)
        check_piece(self.piece)
        for axis, size in sizes.items():
            if size != 1:
                raise InputError(f"it has {size} planes along {axis!r}; export one")

    def read(self, rect: Rect, channels: Sequence[int] = ()) -> NDArray[Any]:
        """Returns height x width x channels: by default, all of them."""
        wanted, order = np.unique(channels or range(self.channels), return_inverse=True)
        parts = {"y": slice(rect.y, rect.y + rect.height), "x": slice(rect.x, rect.x + rect.width)}
        index = {"c": wanted, **parts}
        values = self._array.oindex[tuple(index.get(axis, 0) for axis in self._axes)]
        kept = [axis for axis in self._axes if axis in index]
        upright = values.transpose([kept.index(axis) for axis in "yxc" if axis in kept])
        return np.atleast_3d(upright)[..., order]


class Multiscale:
    """An image with its levels, which is a scene of the file."""

    def __init__(self, group: Any, described: dict[str, Any], ome: dict[str, Any]) -> None:
        self._described, self.ome, self.name = described, ome, str(described.get("name") or "")
        given = described.get("axes", _OLDEST_AXES)
        self._axes = [{"name": axis} if isinstance(axis, str) else axis for axis in given]
        self._listed = _metadata(group).get("omero", {}).get("channels", [])
        paths = [dataset["path"] for dataset in described["datasets"]]
        if missing := [path for path in paths if path not in group]:
            raise InputError(f"it is incomplete: its level {missing[0]!r} is missing")
        base, *rest = (ZarrImage(group[path], list(map(_axis_name, self._axes))) for path in paths)
        sizes = unpadded(base.size, [(image.size, image.piece) for image in rest])
        self.size = base.size
        pairs = zip([base, *rest], [base.size, *sizes], strict=True)
        self.levels = [(image, Level(size, cell_of(image.piece))) for image, size in pairs if size]

    @property
    def names(self) -> list[str]:
        labels = [channel.get("label") for channel in self._listed]
        return fluorescence.checked_names(labels, self.levels[0][0].channels)

    @property
    def scale(self) -> Scale | None:
        owners = self._described["datasets"][0], self._described
        steps = (step for owner in owners for step in owner.get("coordinateTransformations", ()))
        factors = [step["scale"] for step in steps if "scale" in step]
        microns = {
            _axis_name(axis): _MICRONS.get(axis.get("unit", ""), 0) * prod(f[at] for f in factors)
            for at, axis in enumerate(self._axes)
        }
        scale = microns["x"], microns["y"]
        return scale if factors and min(scale) > 0 and not is_print_size(scale[0]) else None


class OmeZarr:
    def __init__(self, path: Path) -> None:
        root = zarr.open(LocalStore(path, read_only=True), mode="r")
        if not isinstance(root, zarr.Group):
            raise InputError("it is a plain zarr array; give the OME-Zarr group that holds it")
        xml = path / "OME/METADATA.ome.xml"
        self._path, self._root = path, root
        self._ome = ome_pixels(xml.read_text("utf-8")) if xml.is_file() else []
        self._images = list(_image_paths(root))
        if not self._images:
            raise InputError("it is a zarr group with no OME metadata: it has no `multiscales`")
        self.multiscale = cache(partial(_multiscale, root, self._images, self._ome))

    def find(self, scene: int | None) -> int:
        """Returns the number of the image that is a scene. Labels and overviews are none."""
        scenes = list(range(len(self._images)))
        if "plate" not in _metadata(self._root):  # whose thousands of fields are all scenes
            scans = [at for at in scenes if not is_named_as_associated(self.multiscale(at).name)]
            scenes = scans or scenes
        return scenes[chosen_scene(len(scenes), lambda at: self.multiscale(scenes[at]).size, scene)]

    def describe(self, scene: int | None, bits: int | None, choice: Choice) -> Header:
        multiscale = self.multiscale(number := self.find(scene))
        (base, *_), levels = zip(*multiscale.levels, strict=True)
        stored, sources = 8 * base.dtype.itemsize, (number,) * len(levels)
        header = Header(
            self._path, "ome-zarr", levels, multiscale.scale, sources=sources, bits=stored
        )
        stated = int(multiscale.ome.get("SignificantBits", 0))
        sample = cache(partial(samples.sampled, levels[0], base.read, base.channels))
        depth = bits, stated if 0 < stated < stored else None
        return fluorescence.described(header, base.dtype, multiscale.names, choice, *depth, sample)

    def decode(self, header: Header, level: int, cell: Rect) -> Pixels:
        image, _ = self.multiscale(header.sources[level]).levels[level]
        return fluorescence.as_pixels(image.read(cell, header.channels), header)

    def verify(self, header: Header) -> None:
        for number, level in enumerate(header.levels):
            self.decode(header, number, Rect(level.size[0] - 1, level.size[1] - 1, 1, 1))


def _metadata(group: Any) -> dict[str, Any]:
    """Returns a group's OME metadata, which version 0.5 moved into a member of its own."""
    return dict(group.attrs.get("ome", group.attrs))


def _image_paths(root: Any) -> Iterator[str]:
    """Yields the groups that are images: the root, a converter's series, or a plate's fields."""
    metadata = _metadata(root)
    if "multiscales" in metadata:
        yield ""
    elif "plate" in metadata:
        for well in (well["path"] for well in metadata["plate"]["wells"]):
            yield from (f"{well}/{path}" for path in _image_paths(root[well]))
    elif "well" in metadata:
        yield from (field["path"] for field in metadata["well"]["images"])
    elif "OME" in root and (series := _metadata(root["OME"]).get("series")):
        yield from series
    else:
        images = (name for name, group in root.groups() if "multiscales" in _metadata(group))
        yield from sorted(images, key=lambda name: (len(name), name))


def _multiscale(root: Any, paths: list[str], ome: list[dict[str, Any]], at: int) -> Multiscale:
    group = root[paths[at]] if paths[at] else root
    # Further entries are other pyramids of the same image.
    return Multiscale(group, _metadata(group)["multiscales"][0], ome[at] if at < len(ome) else {})


def _axis_name(axis: dict[str, Any]) -> str:
    return "c" if axis.get("type") == "channel" else str(axis["name"]).lower()
