"""Writes a segmentation as a pyramidal OME-TIFF, and as GeoJSON for QuPath."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from math import ceil
from pathlib import Path
from typing import Any

import contourpy
import numpy as np
import shapely
import tifffile

from snugfit.files import replacing
from snugfit.slides.formats.pyramid import Rect
from snugfit.slides.segmentation.classes import colour_of
from snugfit.slides.segmentation.label_image import (
    CHUNK,
    LabelImage,
    Labels,
    histogram,
    overlap,
    pieces,
    slices,
)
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
        for number, (label, polygon) in enumerate(outlines(image)):
            rings = map(shapely.get_coordinates, shapely.get_rings(polygon))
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


def outlines(image: LabelImage) -> Iterator[tuple[int, Any]]:
    """Yields a label and a polygon, with its holes, for each area that is not background.

    A polygon holds exactly the centres of its pixels. The image is traced in pieces that share a
    row of centres. All corners are at halves of a pixel, so the pieces join with no rounding.
    """
    cut = defaultdict(list)
    for piece in pieces(Rect(0, 0, image.size[0] + 1, image.size[1] + 1), CHUNK):
        rect = Rect(piece.x - 1, piece.y - 1, piece.width + 1, piece.height + 1)
        labels, known = np.zeros((rect.height, rect.width), np.uint8), overlap(rect, image.whole)
        labels[slices(known, rect)] = image.read(known)
        frame = shapely.box(*np.add(rect[:2], 0.5), *np.add(rect[:2], rect[2:]) - 0.5)
        for label in np.flatnonzero(histogram(labels)[1:]).tolist():
            for polygon in _traced(labels == label + 1, rect):
                if frame.contains_properly(polygon.envelope):
                    yield label + 1, polygon
                else:
                    cut[label + 1].append(polygon)
    for label, parts in sorted(cut.items()):
        joined = shapely.get_parts(shapely.union_all(parts))
        yield from ((label, _without_straight_corners(polygon)) for polygon in joined)


def _traced(flags: Labels, rect: Rect) -> Iterator[Any]:
    tracer = contourpy.contour_generator(z=flags, fill_type=contourpy.FillType.OuterOffset)
    for points, offsets in zip(*tracer.filled(0.5, 2), strict=True):
        outline, *holes = np.split(points + np.add(rect[:2], 0.5), offsets[1:-1])
        yield _without_straight_corners(shapely.Polygon(outline, holes))


def _without_straight_corners(polygon: Any) -> Any:
    return polygon.simplify(0, preserve_topology=False)
