"""Traces the areas of a label image, one row of pieces at a time.

An outline holds exactly the centres of its pixels. Pieces share a row of centres, and all corners
are at halves of a pixel, so they join with no rounding.
"""

from collections import defaultdict
from collections.abc import Iterator
from itertools import groupby
from typing import Any, NamedTuple

import contourpy
import numpy as np
import shapely
from numpy.typing import NDArray

from snugfit.slides.contours import Ring
from snugfit.slides.formats.pyramid import Rect
from snugfit.slides.segmentation.label_image import LabelImage, histogram, overlap, pieces, slices


class _Area(NamedTuple):
    """Its holes are final, and are kept out of the unions, which take much memory for a corner."""

    filled: Any  # a polygon
    holes: list[Ring]

    @property
    def rings(self) -> list[Ring]:
        return [shapely.get_coordinates(self.filled), *self.holes]


def outlines(image: LabelImage) -> Iterator[tuple[int, list[Ring]]]:
    """Yields the label, and the outline and the holes, of each area that is not background."""
    cut: dict[int, list[_Area]] = defaultdict(list)
    padded = Rect(0, 0, image.size[0] + 1, image.size[1] + 1)
    for _, row in groupby(pieces(padded), key=lambda piece: piece.y):
        for piece in row:
            rect = Rect(piece.x - 1, piece.y - 1, piece.width + 1, piece.height + 1)
            known = overlap(rect, image.whole)
            labels = np.zeros((rect.height, rect.width), np.uint8)
            labels[slices(known, rect)] = image.read(known)
            frame = shapely.box(*np.add(rect[:2], 0.5), *np.add(rect[:2], rect[2:]) - 0.5)
            for label in (np.flatnonzero(histogram(labels)[1:]) + 1).tolist():
                for area in _traced(labels == label, rect):
                    if frame.contains_properly(area.filled.envelope):
                        yield label, area.rings
                    else:
                        cut[label].append(area)
        bottom = frame.bounds[3]
        for label in sorted(cut):
            for area in _joined(cut.pop(label)):
                if area.filled.bounds[3] < bottom:
                    yield label, area.rings
                else:  # it goes on in the next row
                    cut[label].append(area)


def _traced(flags: NDArray[np.bool_], rect: Rect) -> Iterator[_Area]:
    tracer = contourpy.contour_generator(z=flags, fill_type=contourpy.FillType.OuterOffset)
    for points, offsets in zip(*tracer.filled(0.5, 2), strict=True):
        outline, *holes = np.split(points + np.add(rect[:2], 0.5), offsets[1:-1])
        yield _area_of(shapely.Polygon(outline, holes))


def _joined(parts: list[_Area]) -> list[_Area]:
    polygons = shapely.get_parts(shapely.union_all([part.filled for part in parts]))
    areas, holed = list(map(_area_of, polygons)), [part for part in parts if part.holes]
    if holed:
        inside = shapely.STRtree([part.filled.point_on_surface() for part in holed])
        for owner, at in inside.query(polygons, predicate="contains").T.tolist():
            areas[owner].holes.extend(holed[at].holes)
    return areas


def _area_of(polygon: Any) -> _Area:
    """Leaves out the corners that are straight."""
    outline, *holes = shapely.get_rings(polygon.simplify(0, preserve_topology=False))
    return _Area(shapely.Polygon(outline), list(map(shapely.get_coordinates, holes)))
