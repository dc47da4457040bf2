"""A slide as a batch of patches, or as their features."""

from copy import copy
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from snugfit.slides.slide import Slide


@dataclass(frozen=True)
class PatchFeatures:
    """What an encoder made of the patches of one slide."""

    features: Any  # patches x width: a tensor or a region source
    coverage: NDArray[np.float32]  # the share of each patch that is on the mask
    coords: NDArray[Any]  # x and y of each patch's corner, in level-0 pixels
    side: float  # of a patch, in level-0 pixels


class Patches:
    """A region source of those that touch the mask, in reading order."""

    dtype = torch.float32

    def __init__(self, slide: Slide, height: int, width: int) -> None:
        rows, columns = -(-slide.shape[2] // height), -(-slide.shape[3] // width)
        self._slide = slide.on_canvas(columns * width, rows * height)
        grid = self._slide.coverage(columns, rows)
        self.coverage = grid[grid > 0]
        self._corners = (np.argwhere(grid > 0) * (height, width)).tolist()
        self.shape = torch.Size([len(self._corners), slide.shape[1], height, width])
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

    def closed(self) -> "Patches":
        """Returns a twin that shares no caches or files with it."""
        twin = copy(self)
        twin._slide = self._slide.closed()
        return twin

    def with_features(self, features: Any) -> PatchFeatures:
        to_level_0 = self._slide.to_level_0()
        coords = np.array(self._corners)[:, ::-1] @ to_level_0[:2, :2].T + to_level_0[:2, 2]
        side = float(to_level_0[0, 0] * self.shape[3])
        return PatchFeatures(features, self.coverage, coords.round().astype(np.int64), side)
