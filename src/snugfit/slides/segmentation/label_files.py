"""Writes a segmentation as a pyramidal OME-TIFF, and as GeoJSON for QuPath."""

import json
from collections.abc import Sequence
from math import ceil
from pathlib import Path
from typing import Any

import numpy as np
import tifffile

from snugfit.files import replacing
from snugfit.slides.segmentation.classes import colour_of
from snugfit.slides.segmentation.label_image import (
    LabelImage,
    histogram,
    pieces,
)
from snugfit.slides.segmentation.tracing import outlines
from snugfit.slides.slide import Slide

_TILE = 512
_STEP = 4  # from one level to the next


def write_ome_tiff(path: Path, image: LabelImage, slide: Slide, classes: Sequence[str]) -> None:
    """Writes each pixel's class, as its index. Coarser levels are samples, and never averages."""
    steps = [1]
    while max(image.size) > _TILE * steps[-1]:
        steps.append(_STEP * steps[-1])
    named = {str(label): name for label, name in enumerate(classes)}
    metadata: dict[str, Any] = {"axes": "YX", "MapAnnotation": named}
    if own := slide.header.mpp:
        for axis, mpp, full, side in zip("XY", own, slide.header.size, image.size, strict=True):
            metadata[f"PhysicalSize{axis}"] = mpp * full / side
    with replacing(path) as file, tifffile.TiffWriter(file, bigtiff=True, ome=True) as tiff:
        for step in steps:
            first = {"subifds": len(steps) - 1, "metadata": metadata}
            tiff.write(
                (image.read(tile, step) for tile in pieces(image.whole, _TILE * step)),
                shape=tuple(ceil(side / step) for side in image.size[::-1]),
                dtype=np.uint8,
                tile=(_TILE, _TILE),
                compression="zlib",
                maxworkers=1,  # or it would gather half a GiB of tiles for its threads
                **first if step == 1 else {"subfiletype": 1, "metadata": None},
            )


def write_geojson(path: Path, image: LabelImage, slide: Slide, classes: Sequence[str]) -> None:
    """Writes a feature for each connected area, in QuPath's coordinates."""
    scale = np.divide(slide.header.size, image.size)
    origin = (slide.header.bounds or (0, 0))[:2]
    with replacing(path) as file:
        file.write(b'{"type": "FeatureCollection", "features": [')
        for number, (label, rings) in enumerate(outlines(image)):
            placed = [(ring * scale - origin).round(3).tolist() for ring in rings]
            named = {"name": classes[label], "color": colour_of(label)}
            feature = {
                "type": "Feature",
                "geometry": {"type": "Polygon", "coordinates": placed},
                "properties": {"objectType": "annotation", "classification": named},
            }
            file.write(f"{',' * bool(number)}\n{json.dumps(feature)}".encode())
        file.write(b"\n]}\n")


def describe_areas(image: LabelImage, slide: Slide, classes: Sequence[str]) -> str:
    counts = np.sum([histogram(image.read(piece)) for piece in pieces(image.whole)], 0)
    shown = (f"{n * slide.mpp**2 / 1e6:.4g} mm2" if slide.mpp else f"{n:,} pixels" for n in counts)
    return ", ".join(
        [f"{area} of {name!r}" for name, area in zip(classes, shown, strict=False)][1:]
    )
