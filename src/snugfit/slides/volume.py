"""A NIfTI volume as a region source, through nibabel."""

import os
import shutil
import tempfile
import weakref
from itertools import product
from math import prod
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
import torch
from nibabel.arrayproxy import ArrayProxy
from nibabel.filebasedimages import ImageFileError
from nibabel.openers import ImageOpener
from torch import Tensor

from snugfit.errors import InputError
from snugfit.slides.formats import reading

_MILLIMETRES = {"meter": 1e3, "micron": 1e-3}
_COPIES_OF_A_SLICE = 3  # as stored, and twice in the doubles that nibabel scales it in


def open_volume(
    path: str | os.PathLike[str],
    dtype: torch.dtype = torch.float32,
    *,
    spill_dir: str | os.PathLike[str] | None = None,
) -> "Volume":
    """Opens a `.nii` or `.nii.gz` as a region source of 1 x channels x X x Y x Z.

    Args:
        dtype: of what is read, such as `torch.int64` for labels.
        spill_dir: where a compressed file is unpacked when it is first read. By default, that is
            the temporary folder.
    """
    if not isinstance(dtype, torch.dtype):
        raise TypeError(f"dtype={dtype!r}: it must be one of torch's, such as torch.int64")
    path = Path(path).expanduser().absolute()
    with reading(path):
        try:
            image = nibabel.load(path)
        except ImageFileError:
            image = None
        if not isinstance(image, nibabel.Nifti1Image):  # of which NIfTI-2 is a kind
            raise InputError("it is not a NIfTI file, whose name ends in .nii or .nii.gz")
        return Volume(path, image, dtype, spill_dir)


class Volume:
    """What `open_volume` returns. Its values and its axes are those of nibabel's `get_fdata`."""

    def __init__(
        self, path: Path, image: Any, dtype: torch.dtype, spill_dir: str | os.PathLike[str] | None
    ) -> None:
        stored, sizes = image.dataobj, (*image.shape, 1, 1)
        if stored.dtype.kind not in "uif":
            raise InputError(f"its voxels are {stored.dtype}; export integers or floats")
        if sum(size > 1 for size in sizes[3:]) > 1:
            raise InputError(f"its shape is {image.shape}, with two axes that could be channels")
        self.path, self.dtype, self._spill_dir = path, dtype, spill_dir
        self.shape = torch.Size([1, prod(sizes[3:]), *sizes[:3]])
        self.affine: np.ndarray = image.affine
        unit = _MILLIMETRES.get(image.header.get_xyzt_units()[0], 1)
        self.spacing = tuple(float(step) * unit for step in image.header["pixdim"][1:4])
        self.resident_bytes = _COPIES_OF_A_SLICE * 8 * prod(sizes[:2])
        layout = (*sizes[:3], self.shape[1]), stored.dtype, stored.offset
        self._spec = *layout, stored.slope, stored.inter
        self._length = stored.offset + prod(self.shape) * stored.dtype.itemsize
        self._opened: dict[int, Any] = {}
        if not self._is_compressed:
            self._check_length(path.stat().st_size)

    def read(self, box: tuple[slice, ...]) -> Tensor:
        ranges = [range(size)[part] for size, part in zip(self.shape, box, strict=True)]
        batch, channels, across, down, deep = ranges
        # Filled in the file's order, in which the rows of a slice are one stretch.
        region = torch.empty(
            len(channels), len(deep), len(down), len(across), dtype=self.dtype, device="cpu"
        )
        with reading(self.path):
            for (at, channel), (depth, z) in product(enumerate(channels), enumerate(deep)):
                values = self._voxels[:, box[3], z, channel][box[2]].T
                own = torch.from_numpy(np.array(values, values.dtype.newbyteorder("="), order="C"))
                region[at, depth] = own if self.dtype.is_floating_point else _whole(own, self.dtype)
        return region.permute(0, 3, 2, 1)[None][: len(batch)]

    @property
    def _is_compressed(self) -> bool:
        return self.path.suffix.lower() != ".nii"

    @property
    def _voxels(self) -> Any:
        if (process := os.getpid()) not in self._opened:  # a fork would share the file's position
            self._opened[process] = self._open()
        return self._opened[process]

    def _open(self) -> Any:
        if not self._is_compressed:
            return ArrayProxy(str(self.path), self._spec, mmap=False)
        # A gzip stream can be read only from its start, which each box would have to do again.
        file = tempfile.TemporaryFile(dir=self._spill_dir)  # noqa: SIM115
        weakref.finalize(self, file.close)
        with ImageOpener(str(self.path)) as packed:
            shutil.copyfileobj(packed, file)
        self._check_length(file.tell())
        return ArrayProxy(file, self._spec, mmap=False)

    def _check_length(self, length: int) -> None:
        if length < self._length:
            raise InputError(f"it is truncated: it has {length:,} of {self._length:,} bytes")

    def __getstate__(self) -> dict[str, Any]:
        """Returns the state without open files, for a DataLoader's workers."""
        return vars(self) | {"_opened": {}}

    def __repr__(self) -> str:
        return f"<volume {self.path.name!r}, {' x '.join(map(str, self.shape[1:]))}>"


def _whole(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Converts to integers. Labels that were stored with a slope come back as 0.99998."""
    rounded = values.double().round()
    converted = rounded.to(dtype)
    if not torch.equal(converted.double(), rounded):
        raise InputError(f"it has values that {dtype} cannot hold")
    return converted
