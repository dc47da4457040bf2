"""Convolves tiles, with workarounds for some of torch's CPU kernels.

For a thin tile of a volume, torch unfolds every window. So that is a sum of 2-D convolutions,
whose batch is the volume's slices.

The gradient of some weights is made a few taps at a time. oneDNN would unfold the windows of a
dilated or wide one, or of a padded volume, and pad each channel of a depthwise one to 16 x 16. For
a strided 1 x 1 weight with few channels, it writes past its buffer (oneDNN bug 6035).
"""

from collections.abc import Iterator, Sequence
from itertools import product
from math import prod

import torch
from torch import Tensor

from snugfit.backends import backend_for
from snugfit.capture.convolution import Geometry, uses_onednn, widest_direct
from snugfit.capture.rules.boxes import channels_last, empty_channels_last, refit
from snugfit.capture.tensors import Layout
from snugfit.graph.access import whole

_WIDEST_DEPTHWISE = 3
_backward = torch.ops.aten.convolution_backward.default


def windows_of(
    image: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry, shape: tuple[int, ...]
) -> Tensor:
    if not _would_unfold(image, weight, geometry):
        return torch.convolution(image, weight, bias, *geometry)
    windows = empty_channels_last(image, shape)
    windows.copy_(torch.zeros(()) if bias is None else bias.view(-1, 1, 1, 1))
    for above, below, layer in _slices(windows, image, weight, geometry):
        above.add_(torch.convolution(below, layer, None, *_flat(geometry)))
    return windows


def gradient_of(
    which: int, windows: Tensor, image: Tensor, weight: Tensor, geometry: Geometry
) -> Tensor:
    """Returns the gradient of the image (0) or the weight (1), given a blank in its place."""
    if not _would_unfold(image, weight, geometry):
        mask = [at == which for at in range(3)]
        return _backward(windows, image, weight, None, *geometry, mask)[which]  # type: ignore[no-any-return]
    total = (image, weight)[which].zero_()
    flat = _flat(geometry)
    taps = which and taps_at_a_time(weight[:, :, 0].shape, flat)
    for above, below, layer in _slices(windows, image, weight, geometry):
        if taps:
            layer.add_(gradient_by_taps(taps, above, below, torch.empty_like(layer), flat))
        else:
            (below, layer)[which].add_(gradient_of(which, above, below, layer, flat))
    return total


def taps_at_a_time(weight: Sequence[int], geometry: Geometry) -> tuple[int, ...] | None:
    """Returns how many taps on each axis one call may take, or None if it may take all."""
    (stride, padding, dilation, _, _, groups), kernel = geometry, tuple(weight[2:])
    if len(kernel) == 1:
        return None
    taps = [size if gap == 1 else 1 for size, gap in zip(kernel, dilation, strict=True)]
    is_depthwise = len(kernel) == 2 and 1 < groups == weight[0]
    taps[-1] = int(min(taps[-1], _WIDEST_DEPTHWISE if is_depthwise else widest_direct(weight[1])))
    is_awkward = (prod(kernel) == 1 and max(stride) > 1) or (len(kernel) == 3 and padding[0] > 0)
    return (*taps,) if is_awkward or max(dilation) > 1 or (*taps,) != kernel else None


def gradient_by_taps(
    taps: Sequence[int], windows: Tensor, image: Tensor, weight: Tensor, geometry: Geometry
) -> Tensor:
    """Fills in `weight`. The padding, which may be negative, is only that before the image."""
    rank, every = len(taps), whole(image.shape)
    for corner in product(*map(range, [0] * rank, weight.shape[2:], taps)):
        some = weight[:, :, *(slice(at, at + n) for at, n in zip(corner, taps, strict=True))]
        under = list(every)
        for axis, (at, stride, padding, gap) in enumerate(
            zip(corner, *geometry[:3], strict=True), 2
        ):
            first = at * gap - padding
            under[axis] = first, first + (windows.shape[axis] - 1) * stride + some.shape[axis]
        plain = geometry._replace(padding=[0] * rank, dilation=[1] * rank)
        part = refit(image, every, (*under,))
        if prod(some.shape[2:]) == 1:
            part = part[:, :, *(slice(None, None, step) for step in plain.stride)]
            plain = plain._replace(stride=[1] * rank)
        part = channels_last(part)
        some.copy_(gradient_of(1, windows, part, empty_channels_last(some, some.shape), plain))
        del part
    return weight


def can_be_sliced(image: Tensor | Layout) -> bool:
    # In a narrow type, each partial sum would be rounded. Its kernel does not depend on the shape.
    return len(image.shape) == 5 and image.dtype.itemsize >= 4


def _would_unfold(image: Tensor, weight: Tensor, geometry: Geometry) -> bool:
    may = can_be_sliced(image) and backend_for(image.device).has_onednn
    return may and not uses_onednn(image, weight, geometry)


def _flat(geometry: Geometry) -> Geometry:
    stride, padding, dilation, transposed, extra, groups = geometry
    return Geometry(stride[1:], padding[1:], dilation[1:], transposed, extra[1:], groups)


def _slices(
    windows: Tensor, image: Tensor, weight: Tensor, geometry: Geometry
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Yields the slices of the windows and the image that each layer of the weight joins."""
    stride, padding, dilation = (sizes[0] for sizes in geometry[:3])
    for above, below in zip(windows.transpose(1, 2), image.transpose(1, 2), strict=True):
        for at, layer in enumerate(weight.unbind(2)):
            shift = at * dilation - padding
            first = max(0, -(shift // stride))
            if count := min(
                len(above[first:]), len(part := below[first * stride + shift :: stride])
            ):
                yield above[first:][:count], part[:count], layer
