"""The user's own mask: polygons in GeoJSON, or a picture."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from snugfit.errors import InputError
from snugfit.slides.formats.pyramid import LONGEST_SIDE, Size
from snugfit.units import MiB

_LONGEST = 4096  # pixels of a mask
_LARGEST_FILE = 256 * MiB


def read_mask(path: Path, slide: Size) -> Image.Image:
    """It covers the slide, and is 255 inside."""
    shrink = min(1, _LONGEST / max(slide))
    size = max(1, round(slide[0] * shrink)), max(1, round(slide[1] * shrink))
    try:
        if path.stat().st_size > _LARGEST_FILE:
            raise InputError(f"it is larger than {_LARGEST_FILE // MiB} MiB")
        if path.suffix.lower() in (".json", ".geojson"):
            mask = _drawn(json.loads(path.read_bytes()), slide, size)
        else:
            mask = _from_picture(path, slide, size)
    except FileNotFoundError:
        raise InputError(f"{path}: there is no such file") from None
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except (OSError, ValueError, TypeError, RecursionError, Image.DecompressionBombError) as error:
        raise InputError(f"{path}: it is neither GeoJSON nor a picture ({error})") from None
    if not mask.getbbox():
        raise InputError(f"{path}: it marks nothing on the slide. Contours are in level-0 pixels.")
    return mask


def _from_picture(path: Path, slide: Size, size: Size) -> Image.Image:
    with Image.open(path) as image:
        if abs(image.width * slide[1] / slide[0] - image.height) > 2 + 0.02 * image.height:
            raise InputError(
                f"it is {image.width} x {image.height}, which is not the shape of its slide, "
                f"{slide[0]} x {slide[1]}"
            )
        is_grey = len(image.getbands()) == 1
        values = np.asarray(image if is_grey else image.convert("RGB").convert("L"))
        inside = values > (127 if image.format == "JPEG" else 0)
    mask = Image.fromarray(inside.astype(np.uint8) * 255)
    return mask if mask.width <= size[0] else mask.resize(size, Image.Resampling.NEAREST)


def _drawn(document: Any, slide: Size, size: Size) -> Image.Image:
    mask = Image.new("L", size)
    for outline, *holes in _polygons(document):
        rings = [_ring(ring) * np.divide(size, slide) - 0.5 for ring in (outline, *holes)]
        corner = np.floor(rings[0].min(0)).clip(0, size).astype(int)
        extent = np.ceil(rings[0].max(0) + 1).clip(0, size).astype(int) - corner
        # Drawn apart, so that its holes leave other polygons alone.
        shape = Image.new("L", tuple(extent.tolist()))
        for number, ring in enumerate(rings):
            points = np.rint(ring - corner).flatten().tolist()
            ImageDraw.Draw(shape).polygon(points, fill=0 if number else 255)
        mask.paste(255, tuple(corner.tolist()), shape)
    return mask


def _ring(points: Any) -> np.ndarray[Any, Any]:
    ring = np.array(points, np.float64)
    if ring.ndim != 2 or len(ring) < 3 or ring.shape[1] < 2:
        raise InputError("a ring of a polygon must have three or more points, each an x and a y")
    if np.isnan(ring).any():
        raise InputError("a polygon has a coordinate that is not a number")
    if not (abs(ring) <= 2 * LONGEST_SIDE).all():
        raise InputError("a polygon has a point far outside any slide")
    return ring[:, :2]


def _polygons(item: Any) -> Iterator[list[Any]]:
    """Points and lines enclose nothing, and are passed over."""
    match item:
        case [*members] | {"features": [*members]} | {"geometries": [*members]}:
            for member in members:
                yield from _polygons(member)
        case {"geometry": geometry}:
            yield from _polygons(geometry)
        case {"type": "Polygon", "coordinates": rings}:
            yield from filter(None, [rings])
        case {"type": "MultiPolygon", "coordinates": polygons}:
            yield from filter(None, polygons)
