"""Tells slides apart by their content. Two are the same if they share any digest."""

import hashlib
from collections.abc import Iterator, Sequence

import numpy as np

from snugfit.slides.formats import reading
from snugfit.slides.formats.pyramid import Header, Rect
from snugfit.slides.formats.stored import content_digest
from snugfit.slides.scaling import scaled
from snugfit.slides.study.cohorts.cache import remembered
from snugfit.slides.study.sheets.rows import Row
from snugfit.units import MiB

_LEAST_SIDE = 2048  # of the level whose pixels count
_PIECE = 1024
_BLOCKS = 64  # of a MiB, that are read of a larger file


def digests_of(header: Header) -> list[str]:
    """Returns a digest of the pixels, which outlasts new metadata and a lossless conversion, and
    one of the file, which does not depend on a decoder or on options."""

    def find() -> list[str]:
        if header.path.is_dir():
            return [_of_pixels(header)]
        with reading(header.path):
            of_file = f"{_of_file(header)}/{header.sources[0]}"
        return [_of_pixels(header), of_file]

    return list(remembered([header.path], ("digests", header._replace(mpp=None)), find))


def _of_pixels(header: Header) -> str:
    large = [level.size for level in header.levels if max(level.size) >= _LEAST_SIDE]
    width, height = size = large[-1] if large else header.size
    cells, digest = scaled(header, size), hashlib.sha256(repr(header.size).encode())
    for y in range(0, height, _PIECE):
        for x in range(0, width, _PIECE):
            piece = Rect(x, y, min(_PIECE, width - x), min(_PIECE, height - y))
            digest.update(cells.read(piece).data)
    return digest.hexdigest()


def _of_file(header: Header) -> str:
    length = header.path.stat().st_size
    if length <= _BLOCKS * MiB:
        return content_digest(header.path)
    digest = hashlib.sha256(str(length).encode())
    with header.path.open("rb") as file:
        for start in np.linspace(0, length - MiB, _BLOCKS).astype(int).tolist():
            file.seek(start)
            digest.update(file.read(MiB))
    return digest.hexdigest()


def duplicates(rows: Sequence[Row], digests: Sequence[Sequence[str]]) -> Iterator[str]:
    """Yields a message for each slide with the content of one above it."""
    seen: dict[str, Row] = {}
    for row, own in sorted(zip(rows, digests, strict=True), key=lambda pair: pair[0].number):
        earlier = [seen.setdefault(digest, row) for digest in own]
        if first := next((other for other in earlier if other is not row), None):
            yield (
                f"row {row.number}: {row.slide!r} is a duplicate of {first.slide!r} in row "
                f"{first.number}"
            )
