"""A slide as a batch of patches, for an encoder that takes only one size."""

import numpy as np
import torch
from torch import Tensor

from snugfit.slides.slide import Slide


class Patches:
    """A region source of those that touch the mask, in reading order."""

    dtype = torch.float32

    def __init__(self, slide: Slide, height: int, width: int) -> None:
        rows, columns = -(-slide.shape[2] // height), -(-slide.shape[3] // width)
        self._slide = slide.on_canvas(columns * width, rows * height)
        self.coverage = self._slide.coverage(columns, rows)
        self._corners = (np.argwhere(self.coverage > 0) * (height, width)).tolist()
        self.shape = torch.Size([len(self._corners), 3, height, width])
        self.resident_bytes = self._slide.resident_bytes

    def read(self, box: tuple[slice, ...]) -> Tensor:
        which, channels, rows, columns = box
        shape = [len(range(n)[s]) for n, s in zip(self.shape, box, strict=True)]
        found = torch.empty(shape, dtype=self.dtype, device="cpu")
        for patch, (top, left) in zip(found, self._corners[which], strict=True):
            down = slice(top + rows.start, top + rows.stop)
            across = slice(left + columns.start, left + columns.stop)
            patch.numpy()[...] = self._slide.read((slice(0, 1), channels, down, across))[0].numpy()
        return found

    def prefetch(self) -> None:
        self._slide.prefetch()
