"""Opens a file with the library that reads its format."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import openslide

from snugfit.errors import InputError
from snugfit.slides.formats.picture import Picture, is_picture
from snugfit.slides.formats.pyramid import Choice, Header, Pyramid
from snugfit.slides.formats.scanner import Scan
from snugfit.slides.formats.tiff import Tiff, check_header, is_tiff

_ZARR_METADATA = "zarr.json", ".zgroup", ".zarray"


def read_header(
    path: Path,
    scene: int | None = None,
    bits: int | None = None,
    channels: str | int | Iterable[str | int] | None = None,
) -> Header:
    """Describes a slide. `channels` are names or numbers from 1, or text with commas between."""
    pyramid = open_pyramid(path)
    with reading(path):
        header = pyramid.describe(scene, bits, _as_choice(channels))
    return header._replace(stated_mpp=header.mpp and header.mpp[0])


def _as_choice(channels: str | int | Iterable[str | int] | None) -> Choice:
    if isinstance(channels, str):
        return tuple(filter(None, map(str.strip, channels.split(","))))
    return (
        () if channels is None else (*channels,) if isinstance(channels, Iterable) else (channels,)
    )


def open_pyramid(path: Path) -> Pyramid:
    with reading(path):
        if is_zarr(path):
            from snugfit.slides.formats.ome_zarr import OmeZarr  # zarr is slow to import

            return OmeZarr(path)
        if path.name.lower().endswith((".nii", ".nii.gz")):
            raise InputError("it is a volume, which `snugfit.slides.open_volume` reads")
        start = start_of(path)
        vendor = openslide.OpenSlide.detect_format(path)
        # As a generic TIFF, OpenSlide sees neither an OME-TIFF's scale nor its levels.
        if vendor not in (None, "generic-tiff"):
            try:
                return Scan(path)
            except openslide.OpenSlideError:
                if is_tiff(start):
                    check_header(path)  # it may have a better reason
                raise
        if is_tiff(start):
            return Tiff(path)
        if is_picture(start):
            return Picture(path, start)
        what = "it is not a slide that OpenSlide knows, an OME-Zarr, a TIFF, a PNG or a JPEG"
        raise InputError(what if start else "it is empty")


def is_zarr(path: Path) -> bool:
    return path.is_dir() and any((path / name).is_file() for name in _ZARR_METADATA)


def is_slide(path: Path) -> bool:
    if path.is_dir():
        return is_zarr(path)
    start = start_of(path)
    return is_tiff(start) or is_picture(start) or bool(openslide.OpenSlide.detect_format(path))


def start_of(path: Path) -> bytes:
    """Returns the first bytes of a file, which tell its format."""
    with path.open("rb") as file:
        return file.read(32)


def verify(header: Header) -> None:
    pyramid = open_pyramid(header.path)
    with reading(header.path):
        pyramid.verify(header)


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turns any error within it into an `InputError` that names the file. On a damaged file,
    decoders raise errors of any type, and few of them name the file."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except FileNotFoundError:
        raise InputError(f"{path}: there is no such file") from None
    except (IsADirectoryError, PermissionError) as error:
        raise InputError(f"{path}: {error.strerror}") from None
    except Exception as error:
        raise InputError(f"{path}: it is damaged or truncated ({error})") from error
