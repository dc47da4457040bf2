"""Opens a slide as a trained model has to see it."""

import base64
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from snugfit.errors import InputError
from snugfit.slides.channels import matched
from snugfit.slides.formats import read_header, verify
from snugfit.slides.formats.pyramid import Header
from snugfit.slides.formats.stored import stored_bytes
from snugfit.slides.masks import DETECTED, Mask, find_mask
from snugfit.slides.slide import Slide, from_header, is_same_scale
from snugfit.slides.study.cohorts.cache import remembered
from snugfit.slides.study.settings import Reading
from snugfit.slides.study.sheets.rows import folded


class Trained:
    """How a run read its slides.

    Args:
        reading: its options, with the scale that came of them.
        channels: the names of its channels, or None if it recorded none.
        records: of its slides, with their `slide`, `bytes`, `mpp` and `stated_mpp`.
    """

    def __init__(
        self, reading: Reading, channels: Sequence[str] | None, records: Sequence[dict[str, Any]]
    ) -> None:
        self.reading, self.channels = reading, channels
        self._of_files: dict[_File, float | None] = {}
        self._of_stated: dict[float | None, set[float | None]] = {}
        for row in records:
            stated, scale = row.get("stated_mpp", 0), row.get("mpp") or reading.override_mpp
            self._of_files[_File(folded(Path(row["slide"]).name), row["bytes"], stated)] = scale
            self._of_stated.setdefault(stated, set()).add(scale)

    def open(self, path: Path, given: Reading, scene: int | None = None) -> Slide:
        """Returns a new slide at the run's scale, with its mask. `given` are the user's options."""
        slide = self.at_level_0(path, given, scene)
        return prepared(slide, self.reading.mpp, given.mask or self.reading.mask)

    def at_level_0(self, path: Path, given: Reading, scene: int | None) -> Slide:
        own = self.reading
        channels = given.channels or own.channels
        header = read_header(path.expanduser().absolute(), scene, given.bits or own.bits, channels)
        if self.channels is not None:
            header = matched(header, self.channels, by_name=not given.channels)
        is_given = given.override_mpp or (given.slide_mpp and not header.stated_mpp)
        override = given.override_mpp if is_given else self._corrected_scale(header)
        if not (is_given or override or header.stated_mpp) and (override := own.slide_mpp):
            told = f"files that state no scale get the run's --slide-mpp {override:g}"
            warnings.warn(told, stacklevel=1)
        slide = from_header(header, given.slide_mpp, override)
        if slide.mpp and not own.mpp:
            warnings.warn(
                f"a slide is read at its own {slide.mpp:.4g} microns per pixel. The run's slides "
                "stated no scale, so check that theirs is the same.",
                stacklevel=1,
            )
        return slide

    def _corrected_scale(self, header: Header) -> float | None:
        """Returns the scale that training gave to this very file, in place of its own.

        Raises for another file whose scale training has shown to be a placeholder.
        """
        stated = header.stated_mpp
        file = _File(folded(header.path.name), stored_bytes(header.path), stated)
        if file in self._of_files:
            return self._of_files[file]
        scales = self._of_stated.get(stated)
        if stated and scales and all(it and not is_same_scale(it, stated) for it in scales):
            raise InputError(
                f"{header.path}: it states {stated:.4g} microns per pixel, which was wrong in all "
                "of the run's slides that did. Give its true scale with --override-mpp."
            )
        return None


class _File(NamedTuple):
    name: str
    length: int
    stated_mpp: float | None


def prepared(slide: Slide, mpp: float | None, mask: str | Path) -> Slide:
    """Returns the slide as the model sees it. Its mask is found once, and then cached."""
    header = slide.header
    slide = slide.at(mpp) if mpp else slide

    def find() -> list[Any] | None:
        verify(header)
        if mask == "none":
            return None
        size, packed, fill = find_mask(header, mask)
        return [size, base64.b64encode(packed).decode(), fill]

    files = [header.path] + [Path(mask).expanduser()] * (mask not in (*DETECTED, "none"))
    if not (found := remembered(files, ("mask", str(mask), header), find)):
        return slide
    return slide.within(Mask(tuple(found[0]), base64.b64decode(found[1]), tuple(found[2])))
