"""Reads a slide's annotation, from contours or from a picture, at the scale of training."""

import re
from functools import lru_cache
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from snugfit.errors import InputError
from snugfit.slides import mask_pictures
from snugfit.slides.contours import CONTOUR_SUFFIXES, Ring, origin_of, read_polygons
from snugfit.slides.formats import reading
from snugfit.slides.formats.pyramid import LONGEST_SIDE, Rect, Size
from snugfit.slides.masks import covered_area
from snugfit.slides.segmentation.classes import (
    MOST_CLASSES,
    REGION,
    SKIP,
    UNANNOTATED,
    UNCLASSIFIED,
    ClassRules,
)
from snugfit.slides.segmentation.label_image import CHUNK, LabelImage, Labels, nearest
from snugfit.slides.segmentation.rasterising import draw, enclosed_area
from snugfit.slides.slide import Slide

_CONTROLS = re.compile(r"[\x00-\x1f]")  # which OME-XML cannot hold
_MARKS = 1024  # pixels on a side, that tell which area of a slide a picture covers


class Annotation(NamedTuple):
    image: LabelImage  # covers the slide, with indices of `names`
    names: list[str]  # the first is that of what is not annotated


def all_background(slide: Slide) -> Annotation:
    return Annotation(LabelImage(slide.extent), ["background"])


def read_annotation(path: Path, slide: Slide, rules: ClassRules) -> Annotation:
    annotation = Annotation(LabelImage(slide.extent), [UNANNOTATED])
    with reading(path):
        if path.suffix.lower() in CONTOUR_SUFFIXES:
            _draw_contours(annotation, path, slide, rules)
        else:
            _copy_picture(annotation, path, slide, rules)
    return annotation


def _index(annotation: Annotation, name: str) -> int:
    """Returns the index of a name, which is added if it is new."""
    if name not in annotation.names:
        if len(annotation.names) >= MOST_CLASSES:
            raise InputError(
                f"it has more than {MOST_CLASSES} classes. A picture needs one value for each "
                "class, with no blended edges, and not one for each object."
            )
        annotation.names.append(name)
    return annotation.names.index(name)


def _draw_contours(annotation: Annotation, path: Path, slide: Slide, rules: ClassRules) -> None:
    header, polygons = slide.header, read_polygons(path)
    names = {it.name: _CONTROLS.sub(" ", it.name).strip() or UNCLASSIFIED for it in polygons}
    meanings = {name: rules.meaning(shown) for name, shown in names.items()}
    values = {name: _index(annotation, shown) for name, shown in sorted(names.items())}
    origin, scale = origin_of(polygons, header.bounds), np.divide(slide.extent, header.size)
    # What lies within something else is drawn over it, whatever their order in the file.
    kept = sorted(
        (it for it in polygons if meanings[it.name] != SKIP),
        key=lambda it: (meanings[it.name] != REGION, -enclosed_area(it.rings[0]), it.name),
    )
    _check_on_slide([it.rings[0] + origin for it in kept], header.size)
    shapes = [[(ring + origin) * scale for ring in it.rings] for it in kept]
    draw(annotation.image, shapes, [values[it.name] for it in kept])


def _check_on_slide(outlines: list[Ring], size: Size) -> None:
    if not outlines:
        return
    lows, highs = (np.array([end(ring, 0) for ring in outlines]) for end in (np.min, np.max))
    shared = (highs.clip(0, size) - lows.clip(0, size)).prod(1).sum()
    if (lows > size).any() or (highs < 0).any() or shared < (highs - lows).prod(1).sum() / 2:
        reach = "{:.0f}, {:.0f} to {:.0f}, {:.0f}".format(*lows.min(0), *highs.max(0))
        raise InputError(
            f"its contours reach from {reach}, and its slide is {size[0]} x {size[1]}. Is it of "
            "another slide, or not in level-0 pixels?"
        )


def _copy_picture(annotation: Annotation, path: Path, slide: Slide, rules: ClassRules) -> None:
    # Only the finest level is read, since programs average labels to make the others.
    with mask_pictures.opened(path, LONGEST_SIDE + 1) as source:
        if source.is_lossy:
            raise InputError("it is a JPEG, which blends the classes. Save it as a PNG or a TIFF.")
        size, header = source.size, slide.header
        area = covered_area(size, header, lambda: mask_pictures.read_marks(path, _MARKS)[0])
        columns, rows = (
            _sampled(slide.extent[n], header.size[n], area[n], area[n + 2], size[n]) for n in (0, 1)
        )
        across, down = source.level.cell
        read = lru_cache(1)(source.read)  # one cell may be all of it
        cells_across = _by_cell(columns, across)
        for top in range(0, len(rows), CHUNK):
            band = np.zeros((len(own := rows[top : top + CHUNK]), len(columns)), np.uint8)
            for (y, ys), (x, xs) in product(_by_cell(own, down), cells_across):
                values = read(Rect(x, y, min(across, size[0] - x), min(down, size[1] - y)))
                values = values[own[ys] - y][:, columns[xs] - x]
                band[ys, xs] = _indices(annotation, values, source.has_alpha)
            annotation.image.write(0, top, band)
    is_blank = len(annotation.names) == 1
    if is_blank and source.has_alpha and mask_pictures.read_marks(path, _MARKS)[0].any():
        raise InputError("its marks are black, which stands for no class. Give them a colour.")
    if "0" in rules.renamed:
        annotation.names[0] = "0"


def _sampled(extent: int, slide: int, start: int, length: int, size: int) -> NDArray[np.int64]:
    """Returns the picture's pixel for each of the `extent` along an axis, or -1 if it has none.
    The picture's `size` covers `length` of the `slide`'s pixels."""
    found = (nearest(0, extent, extent, slide * size) - start * size) // length
    return np.where((found >= 0) & (found < size), found, -1)


def _by_cell(pixels: NDArray[np.int64], side: int) -> list[tuple[int, slice]]:
    """Returns the start of each cell that ascending `pixels` lie in, and where those are."""
    cells, firsts, counts = np.unique(pixels // side, return_index=True, return_counts=True)
    found = zip(cells.tolist(), firsts.tolist(), counts.tolist(), strict=True)
    return [(cell * side, slice(first, first + count)) for cell, first, count in found if cell >= 0]


def _indices(annotation: Annotation, values: NDArray[Any], has_alpha: bool) -> Labels:
    """Names each pixel by its value, its colour, or the plane in which it is marked."""
    if has_alpha:
        values = values[..., :-1] * (values[..., -1:] > 0)
    is_colour = values.shape[2] == 3 and values.dtype == np.uint8
    if is_colour:
        keys = values.astype(np.int32) @ np.array([2**16, 2**8, 1], np.int32)
    elif (values == values[..., :1]).all() and values.shape[2] in (1, 3):
        keys = values[..., 0]
    elif np.count_nonzero(values, 2).max() <= 1:
        keys = (values.argmax(2) + 1) * values.any(2)
    else:
        raise InputError("it marks a pixel in several planes, and a pixel can have only one class")
    found = keys.flat[:1] if keys.min() == keys.max() else np.unique(keys)
    names = (_colour_name(key) if is_colour else f"{key:.10g}" for key in found.tolist())
    indices = np.array([0 if name == "0" else _index(annotation, name) for name in names], np.uint8)
    return indices if len(found) == 1 else indices[np.searchsorted(found, keys)]


def _colour_name(key: int) -> str:
    grey, rest = divmod(key, 0x010101)
    return f"#{key:06x}" if rest else str(grey)
