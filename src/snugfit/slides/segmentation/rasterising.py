"""Fills polygons exactly: a pixel is inside if its centre is, in whichever piece it is drawn."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from snugfit.slides.contours import Ring
from snugfit.slides.formats.pyramid import Rect
from snugfit.slides.segmentation.label_image import LabelImage, overlap, pieces, slices


def draw(image: LabelImage, shapes: Sequence[Sequence[Ring]], values: Sequence[int]) -> None:
    """Draws each shape, which is an outline and its holes, over those before it."""
    boxes = [_box(rings[0]) for rings in shapes]
    x, y, width, height = np.reshape(boxes, (-1, 4)).T
    for piece in pieces(image.whole):
        is_across = (x < piece.x + piece.width) & (x + width > piece.x)
        near = np.flatnonzero(is_across & (y < piece.y + piece.height) & (y + height > piece.y))
        if not len(near):
            continue
        labels = np.zeros((piece.height, piece.width), np.uint8)
        for at in near.tolist():
            outline, *holes = shapes[at]
            inside = _inside(outline, part := overlap(boxes[at], piece))
            for hole in holes:
                if min((gap := overlap(_box(hole), part))[2:]):
                    inside[slices(gap, part)] &= ~_inside(hole, gap)
            labels[slices(part, piece)][inside] = values[at]
        image.write(piece.x, piece.y, labels)


def enclosed_area(ring: Ring) -> float:
    (x, y), (next_x, next_y) = ring.T, np.roll(ring, -1, 0).T
    return float(abs(x @ next_y - y @ next_x) / 2)


def _box(ring: Ring) -> Rect:
    corner = np.floor(ring.min(0))
    return Rect(*map(int, (*corner, *(np.floor(ring.max(0)) + 1 - corner))))


def _inside(ring: Ring, rect: Rect) -> NDArray[np.bool_]:
    """Counts how often the ring winds round each centre, so that a loop in a freehand outline
    leaves no hole."""
    (x, y), (next_x, next_y) = (ring - 0.5).T, (np.roll(ring, -1, 0) - 0.5).T
    first, last = (
        np.ceil(end(y, next_y)).clip(rect.y, rect.y + rect.height).astype(int)
        for end in (np.minimum, np.maximum)
    )
    counts = last - first  # of the rows that each edge crosses
    edge = np.repeat(np.arange(len(ring)), counts)
    row = np.arange(len(edge)) + (last - counts.cumsum())[edge]
    rise = (next_y - y)[edge]
    crossing = x[edge] + (row - y[edge]) * (next_x - x)[edge] / rise
    column = (np.ceil(crossing) - rect.x).clip(0, rect.width).astype(int)
    turns = np.zeros((rect.height, rect.width + 1), np.int8)
    np.add.at(turns, (row - rect.y, column), np.sign(rise).astype(np.int8))
    return turns.cumsum(1, np.int8)[:, :-1] != 0  # type: ignore[no-any-return]
