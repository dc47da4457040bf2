"""Windows that slide over an image: their padding, their grids, and the rows that they need."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from snugfit.embedded.kernel import Grid, Read, Struct
from snugfit.embedded.kernels.checks import require, require_shape
from snugfit.embedded.network import Layer, Tensor
from snugfit.graph.access import Span

FARTHEST = 2**22  # of a stride or a window, so that positions fit an int32


class Axis(NamedTuple):
    """One axis of a sliding window. Tap `t` of result `i` is at `i * stride - padding + t *
    dilation`, and the input's pixels are at the multiples of `spread`."""

    size: int
    results: int
    taps: int = 1
    stride: int = 1
    dilation: int = 1
    spread: int = 1
    padding: int = 0

    @property
    def reach(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    @property
    def is_identity(self) -> bool:
        return self.taps == self.spread == 1 and self.results == self.size

    def clippings(self) -> set[tuple[int, int]]:
        """Returns the pairs of taps that its windows lose at their start and at their end. It has
        no spread."""
        starts = np.arange(self.results) * self.stride - self.padding
        beyond = -starts, starts + self.reach - self.size
        leading, trailing = (np.maximum(-(-it // self.dilation), 0).tolist() for it in beyond)
        return set(zip(leading, trailing, strict=True))

    def span(self, axis: int) -> Span:
        low, high = self.spread - 1 - self.padding, self.reach - 1 - self.padding
        return Span(axis, self.stride, self.spread, low, high)


@dataclass(frozen=True)
class Window:
    rows: Axis
    columns: Axis
    batch: int = 1
    is_turned: bool = False  # its rows are the image's columns, as in `grid_of` a single row

    @property
    def grid(self) -> Grid:
        return self.batch * self.rows.size, self.columns.size

    @property
    def domain(self) -> Grid:
        return self.batch * self.rows.results, self.columns.results

    @property
    def struct(self) -> Struct:
        names = "size", "taps", "stride", "dilation", "spread", "padding"
        pairs = {name: (getattr(self.rows, name), getattr(self.columns, name)) for name in names}
        # A single result has no stride, which would only be multiplied.
        pairs["stride"] = self.rows.stride, self.columns.stride if self.columns.results > 1 else 1
        return Struct("sf_window", {**pairs, "results": self.rows.results})

    def read(self, tensor: Tensor) -> Read:
        if self.batch > 1:
            return Read(tensor, self.grid)
        return Read(tensor, self.grid, self.rows.span(0), self.columns.span(1))


def sliding(
    layer: Layer, source: Tensor, output: Tensor, taps: tuple[int, int], channels: int
) -> Window:
    """Returns the window of a layer that makes `output`, with these `channels`, from `source`."""
    rows, columns = _axes(layer, source, taps)
    require_shape(output, (source.shape[0], rows.results, columns.results, channels))
    return _window(source, rows, columns)


def transposed(layer: Layer, source: Tensor, output: Tensor, taps: tuple[int, int]) -> Window:
    """Returns a transposed convolution, as a convolution by the flipped filters of a spread-out
    input."""
    rows, columns = _axes(layer, output, taps)
    require_shape(
        source, (output.shape[0], rows.results, columns.results, *source.shape[-1:]), "input"
    )
    rows, columns = (
        Axis(it.results, it.size, it.taps, spread=it.stride, padding=it.taps - 1 - it.padding)
        for it in (rows, columns)
    )
    return _window(source, rows, columns)


def _window(source: Tensor, rows: Axis, columns: Axis) -> Window:
    batch, *_, channels = source.shape
    apart = max(max(it.reach + it.dilation, it.spread) for it in (rows, columns))
    nbytes = apart * channels * source.itemsize
    require(nbytes < 2**30, f"its taps are {apart} pixels of {channels} channels apart")
    if rows.size == rows.results == 1:
        return Window(columns, rows, batch, is_turned=True)
    return Window(rows, columns, batch)


def _axes(layer: Layer, image: Tensor, taps: tuple[int, int]) -> tuple[Axis, Axis]:
    require(len(image.shape) == 4, f"it needs images with 4 axes, and has {image.layout}")
    return _axis(layer, "h", image.shape[1], taps[0]), _axis(layer, "w", image.shape[2], taps[1])


def _axis(layer: Layer, name: str, size: int, taps: int) -> Axis:
    stride = layer.options.get(f"stride_{name}", 0)
    dilation = layer.options.get(f"dilation_{name}_factor", 1)
    axis = Axis(size, 0, taps, stride, dilation)
    for role, value in ("stride", stride), ("dilation", dilation), ("window", taps):
        require(0 < value <= FARTHEST, f"its {role} is {value}, and not from 1 to {FARTHEST}")
    require(axis.reach <= FARTHEST, f"its window spans {axis.reach} pixels, over {FARTHEST}")
    padding = layer.options.get("padding", "SAME")
    require(padding in ("SAME", "VALID"), f"its padding is {padding}, and not SAME or VALID")
    results = (size + stride - (1 if padding == "SAME" else axis.reach)) // stride
    require(results > 0, f"its window spans {axis.reach} pixels of an input with {size}")
    missing = max(0, (results - 1) * stride + axis.reach - size)
    # A dilation means nothing to a single tap, and would only be multiplied.
    return axis._replace(
        results=results, padding=missing // 2, dilation=dilation if taps > 1 else 1
    )
