"""Convolutions. Three forms make up a plain or a transposed one and their gradients: each relates
an *image* to its *windows*, and computes one of those two, or the weight, from the others."""

from collections.abc import Sequence
from functools import lru_cache
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from snugfit.capture.convolution import Convolution, Form, Geometry, would_unfold
from snugfit.capture.gpu_workspace import staging_of_tiles
from snugfit.capture.operators import mapped
from snugfit.capture.rules.boxes import each, empty_channels_last, formatted, refit
from snugfit.capture.rules.lowering import FIRST, Lowering
from snugfit.capture.rules.table import rule
from snugfit.capture.rules.workarounds import (
    can_be_sliced,
    gradient_by_taps,
    gradient_of,
    taps_at_a_time,
    windows_of,
)
from snugfit.capture.tensors import Layout
from snugfit.capture.tile_kernel import exact
from snugfit.capture.values import Ref, Value
from snugfit.graph import Kind
from snugfit.graph.access import Box, Range, Shape, Span, Tile, extents

_WEIGHT_COPIES = 4  # reordered, padded, and summed by each thread
_MOST_TAPS = 49  # of a filter that covers a small map, and is computed from a parameter
_CACHED = 128  # ways in which a tile meets its windows


class _Axis(NamedTuple):
    stride: int
    padding: int
    reach: int  # from the first position of a window to its last

    def under(self, windows: Range) -> Range:
        first, last = (at * self.stride - self.padding for at in (windows[0], windows[1] - 1))
        return first, last + self.reach + 1

    def fits(self, image: Range, padding: int, windows: Range) -> bool:
        room = image[1] - image[0] + 2 * padding - self.reach - 1
        return image[1] > image[0] and room // self.stride + 1 == windows[1] - windows[0]


class _Convolution:
    def __init__(self, cut: Lowering) -> None:
        self._cut, self._weight = cut, cut.args.weight
        kernel = self._weight.layout.shape[2:]
        self._stride, padding, self._dilation = (
            each(sizes, len(kernel))
            for sizes in (cut.args.stride, cut.args.padding, cut.args.dilation)
        )
        reaches = ((size - 1) * step for size, step in zip(kernel, self._dilation, strict=True))
        self._axes = tuple(map(_Axis, self._stride, padding, reaches))
        self._pointwise = [0, None, *range(2, 2 + len(kernel))]
        source, weight = cut.args.input.layout, self._weight.layout
        geometry = Geometry(*(getattr(cut.args, name) for name in Geometry._fields))
        has_onednn = cut.backend.has_onednn
        is_native = has_onednn and would_unfold(source, weight, geometry)
        self._unfolds = is_native and not can_be_sliced(source)
        self._taps = taps_at_a_time(weight.shape, self._geometry(padding)) if has_onednn else None
        # Tiles are put in the format that oneDNN takes as it is, and `copies` counts that.
        self._direct = None
        if has_onednn and len(kernel) > 1 and not is_native and cut.kernel.prediction.workspace:
            made = [result.layout for result in cut.results if result]
            args = mapped(lambda ref: ref.layout, Ref, cut.kernel.args)
            self._direct = Convolution.of(cut.name, args, made)

    def windows(self, result: Value, image: Ref, bias: Ref | None) -> None:
        def compute(tile: Tile, part: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
            part, padding = self._padded(part, image, tile)
            return windows_of(part, weight, bias, self._geometry(padding), extents(tile.box))

        operands = [(image, self._image_spans()), *self._weights(bias)]
        self._add(Form.WINDOWS, compute, result, result, operands)

    def image(self, result: Value, windows: Ref, bias: Ref | None) -> None:
        def compute(tile: Tile, part: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
            if part.numel():
                boxes = tile.box[2:], tile.boxes[0][2:]
                ranges, padding = _on_each_axis(_least_image, self._axes, *boxes)
                have, part = (*tile.box[:2], *ranges), formatted(part, windows.layout.shape)
                blank = _blank(part, extents(have))
                made = gradient_of(0, part, blank, weight, self._geometry(padding))
                made = refit(made, have, tile.box)
            else:  # between the windows of a long stride
                made = empty_channels_last(part, extents(tile.box)).zero_()
            return made if bias is None else made.add_(bias.view(-1, *[1] * len(self._axes)))

        spans: list[Any] = [0, None]
        for at, (stride, padding, reach) in enumerate(self._axes, 2):
            spans.append(Span(at, 1, stride, padding - reach + stride - 1, padding))
        operands = [(windows, spans), *self._weights(bias)]
        self._add(Form.IMAGE, compute, result, windows, operands)

    def weight(self, result: Value, image: Ref, windows: Ref, gate: int) -> None:
        def compute(tile: Tile, part: Tensor, gradient: Tensor) -> Tensor:
            gradient = formatted(gradient, windows.layout.shape)
            blank = _blank(gradient, result.layout.shape)
            if self._taps:
                pairs = zip(self._axes, tile.boxes[0][2:], tile.box[2:], strict=True)
                before = [have[0] - axis.under(made)[0] for axis, have, made in pairs]
                return gradient_by_taps(self._taps, gradient, part, blank, self._geometry(before))
            part, padding = self._padded(part, image, tile)
            return gradient_of(1, gradient, part, blank, self._geometry(padding))

        operands: Any = [(image, self._image_spans()), (windows, self._pointwise)]
        self._cut.tile(
            *(compute, windows.layout.shape, operands, [(result, [None] * len(self._pointwise))]),
            gates=((gate,),),
            **self._costs(Form.WEIGHT, windows),
        )

    def _add(
        self, form: Form, compute: Any, result: Value, windows: Ref | Value, operands: Any
    ) -> None:
        self._cut.tile(
            *(compute, result.layout.shape, operands, [(result, self._pointwise)]),
            gates=FIRST * (len(operands) == 2),
            **self._costs(form, windows),
        )

    def _costs(self, form: Form, windows: Ref | Value) -> dict[str, Any]:
        weight, workspace = self._weight.layout, self._cut.kernel.prediction.workspace
        overhead = (_WEIGHT_COPIES - (form is Form.WEIGHT)) * weight.nbytes  # a result is counted
        scratch = 0
        if self._direct:
            scratch = self._as_a_tile(self._direct, form).scratch(form)
            workspace = self._direct.weight_copies + self._direct.transposes
        return {
            "whole": [1],
            "flops": 2 * windows.layout.numel * prod(weight.shape[1:]),
            "workspace": scratch + max(0, workspace - overhead),
            "overhead": overhead,
            # To unfold a volume, torch copies it back out of channels last.
            "copies": 2 if self._unfolds and len(self._axes) == 3 else 1,
            "unfolds": 0 if scratch or (self._unfolds and form is Form.IMAGE) else None,
            "margins": self._direct.margins if self._direct and scratch else (),
            "uniform": True,
        }

    def _as_a_tile(self, whole: Convolution, form: Form) -> Convolution:
        source, weight, result = map(_in_channels_last, whole[:3])
        geometry, rank = whole.geometry, len(self._axes)
        if form is Form.WEIGHT and self._taps:
            weight = weight._replace(shape=(*weight.shape[:2], *self._taps))
            geometry = geometry._replace(padding=[0] * rank, dilation=[1] * rank)
        return Convolution(source, weight, result, geometry, whole.wanted)

    def _weights(self, bias: Ref | None) -> list[tuple[Ref, list[None]]]:
        return [(ref, [None] * len(ref.layout.shape)) for ref in (self._weight, bias) if ref]

    def _image_spans(self) -> list[Any]:
        # With the rows that a stride skips at the end, a strip is one piece of memory.
        spans = (
            Span(at, stride, 1, -padding, max(reach - padding, stride - 1))
            for at, (stride, padding, reach) in enumerate(self._axes, 2)
        )
        return [0, None, *spans]

    def _padded(self, part: Tensor, image: Ref, tile: Tile) -> tuple[Tensor, Shape]:
        """Returns a tile and the padding to convolve it with."""
        have = tile.boxes[0]
        ranges, padding = _on_each_axis(_padded_image, self._axes, have[2:], tile.box[2:])
        return formatted(refit(part, have, (*have[:2], *ranges)), image.layout.shape), padding

    def _geometry(self, padding: Sequence[int]) -> Geometry:
        groups = self._cut.args.groups
        return Geometry(self._stride, padding, self._dilation, False, [0] * len(padding), groups)


def _in_channels_last(layout: Layout) -> Layout:
    dense = empty_channels_last(torch.empty(0, device="meta"), layout.shape)
    return layout._replace(stride=dense.stride(), offset=0)


def _blank(like: Tensor, shape: Shape) -> Tensor:
    """Returns an empty tensor in the format of a tile that has been `formatted`."""
    return empty_channels_last(like, shape) if like.stride(1) == 1 else like.new_empty(shape)


@lru_cache(_CACHED)
def _on_each_axis(fit: Any, axes: tuple[_Axis, ...], image: Box, windows: Box) -> tuple[Any, ...]:
    """Returns the ranges and the paddings that `fit` gives for the axes."""
    return tuple(zip(*map(fit, axes, image, windows), strict=True))


def _padded_image(axis: _Axis, have: Range, windows: Range) -> tuple[Range, int]:
    """Returns a range of the image and a padding that give these windows.

    The kernel pads both sides alike, so at one border the range takes in the padding instead.
    """
    needed = axis.under(windows)
    padding = have[0] - needed[0]
    return (have, padding) if padding >= 0 and axis.fits(have, padding, windows) else (needed, 0)


def _least_image(axis: _Axis, wanted: Range, windows: Range) -> tuple[Range, int]:
    """Returns a range of the image and a padding that give these windows and cover `wanted`."""
    start, stop = axis.under(windows)
    padding = max(0, wanted[0] - start)
    if axis.fits((start + padding, wanted[1]), padding, windows):
        return (start + padding, wanted[1]), padding
    padding = max(0, min(padding, stop - wanted[1]))
    return (start + padding, stop - padding), padding


_SUMMARY = "by windows, with a halo; the gradients of weight and bias are summed"


@rule("convolution", _SUMMARY)
def forward(cut: Lowering) -> None:
    if _is_a_correlation(cut):
        return _by_taps(cut)
    forms = _Convolution(cut)
    form = forms.image if cut.args.transposed else forms.windows
    return form(cut.result, cut.args.input, cut.args.bias)


def _is_a_correlation(cut: Lowering) -> bool:
    """Returns whether the weight is no parameter, and is a picture like the input. That is how a
    second derivative computes the gradient of a weight."""
    args, taps = cut.args, cut.args.weight.layout.shape[2:]
    is_learnt = args.weight.value.kind in (Kind.WEIGHT, Kind.PAGED)
    if is_learnt or args.transposed or args.groups > 1 or args.bias:
        return False
    sides = zip(taps, each(args.dilation, len(taps)), args.input.layout.shape[2:], strict=True)
    covers_half = all(2 * count * gap > size for count, gap, size in sides)
    return covers_half and prod(taps) > max(_MOST_TAPS, prod(cut.result.layout.shape[2:]))


def _by_taps(cut: Lowering) -> None:
    """Sums over parts of the weight's taps and input channels."""
    image, weight, shape = cut.args.input, cut.args.weight, cut.result.layout.shape
    rank, sizes = len(shape) - 2, (cut.args.stride, cut.args.padding, cut.args.dilation)
    stride, padding, dilation = (each(it, rank) for it in sizes)
    reaches = ((size - 1) * step for size, step in zip(shape[2:], stride, strict=True))
    axes = tuple(map(_Axis, dilation, padding, reaches))  # taps and positions swap their roles
    geometry = Geometry(stride, [0] * rank, dilation, False, [0] * rank, 1)

    def compute(tile: Tile, part: Tensor, taps: Tensor) -> Tensor:
        have = tile.boxes[0]
        needed = (*have[:2], *map(_Axis.under, axes, tile.box[2:]))
        return torch.convolution(refit(part, have, needed), taps, None, *geometry)

    spans = [
        Span(at, it.stride, 1, -it.padding, it.reach - it.padding) for at, it in enumerate(axes, 2)
    ]
    operands: Any = [(image, [None, 1, *spans]), (weight, range(len(shape)))]
    cut.tile(
        *(compute, weight.layout.shape, operands, [(cut.result, [None] * len(shape))]),
        whole=[0],
        flops=cut.kernel.prediction.flops,
        workspace=cut.kernel.prediction.workspace,
        copies=2,
    )


@rule("convolution_backward", _SUMMARY)
def backward(cut: Lowering) -> None:
    forms, gradient, source = _Convolution(cut), cut.args.grad_output, cut.args.input
    of_source, of_weight, of_bias = cut.results
    if of_weight:
        sides = (gradient, source, 0) if cut.args.transposed else (source, gradient, 1)
        forms.weight(of_weight, *sides)
    if of_bias:
        domain = gradient.layout.shape
        others, dtype = [0, *range(2, len(domain))], exact(gradient.layout.dtype)
        staging = 0 if cut.backend.shares_ram else staging_of_tiles(gradient.layout, dtype.itemsize)
        cut.tile(
            lambda _, part: part.sum(others, dtype=dtype),
            *(domain, [(gradient, range(len(domain)))], [(of_bias, [1])]),
            whole=[1],
            gates=FIRST,
            workspace=staging,
            copies=int(not staging),
            uniform=True,
        )
    if of_source:
        (forms.windows if cut.args.transposed else forms.image)(of_source, gradient, None)
