"""Convolves tiles, with detours round two of torch's CPU kernels that take several times the time
and the memory.

For a thin tile of a volume, torch unfolds every window. So that is a sum of 2-D convolutions,
whose batch is the volume's slices. And for the gradient of a wide or dilated depthwise weight,
oneDNN pads each channel to a block of 16 x 16. So that is made a few columns at a time.
"""

from collections.abc import Iterator
from itertools import product

import torch
from torch import Tensor

from snugfit.capture.convolution import Geometry, uses_onednn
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
    """Of the image (0) or the weight (1). That argument is a blank of the right shape."""
    mask = [at == which for at in range(3)]
    if which and _would_pad_channels(image, weight, geometry):
        return _by_columns(windows, image, weight, geometry)
    if not _would_unfold(image, weight, geometry):
        return _backward(windows, image, weight, None, *geometry, mask)[which]  # type: ignore[no-any-return]
    total = (image, weight)[which].zero_()
    for above, *pair in _slices(windows, image, weight, geometry):
        pair[which].add_(_backward(above, *pair, None, *_flat(geometry), mask)[which])
    return total


def _would_pad_channels(image: Tensor, weight: Tensor, geometry: Geometry) -> bool:
    is_depthwise = image.dim() == 4 and image.is_cpu and 1 < geometry.groups == len(weight)
    is_wide = weight.shape[-1] > _WIDEST_DEPTHWISE or max(geometry.dilation) > 1
    return is_depthwise and is_wide and uses_onednn(image, weight, geometry)


def _by_columns(windows: Tensor, image: Tensor, weight: Tensor, geometry: Geometry) -> Tensor:
    most = weight.shape[2], _WIDEST_DEPTHWISE
    counts = [n if gap == 1 else 1 for n, gap in zip(most, geometry.dilation, strict=True)]
    plain = geometry._replace(padding=(0, 0), dilation=(1, 1))
    for corner in product(*map(range, (0, 0), weight.shape[2:], counts)):
        some = weight[:, :, corner[0] :, corner[1] :][:, :, : counts[0], : counts[1]]
        under = list(whole(image.shape))
        for axis, (at, stride, padding, gap) in enumerate(
            zip(corner, *geometry[:3], strict=True), 2
        ):
            first = at * gap - padding
            under[axis] = first, first + (windows.shape[axis] - 1) * stride + some.shape[axis]
        part = channels_last(refit(image, whole(image.shape), (*under,)))
        some.copy_(_backward(windows, part, some, None, *plain, [False, True, False])[1])
        del part
    return weight


def can_be_sliced(image: Tensor | Layout) -> bool:
    # In a narrow type, each partial sum would be rounded. Its kernel does not depend on the shape.
    return len(image.shape) == 5 and image.dtype.itemsize >= 4


def _would_unfold(image: Tensor, weight: Tensor, geometry: Geometry) -> bool:
    return image.is_cpu and can_be_sliced(image) and not uses_onednn(image, weight, geometry)


def _flat(geometry: Geometry) -> Geometry:
    stride, padding, dilation, transposed, extra, groups = geometry
    return Geometry(stride[1:], padding[1:], dilation[1:], transposed, extra[1:], groups)


def _slices(
    windows: Tensor, image: Tensor, weight: Tensor, geometry: Geometry
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """For each sample and each layer of the weight, the slices on both sides that it joins."""
    stride, padding, dilation = (sizes[0] for sizes in geometry[:3])
    for above, below in zip(windows.transpose(1, 2), image.transpose(1, 2), strict=True):
        for at, layer in enumerate(weight.unbind(2)):
            shift = at * dilation - padding
            first = max(0, -(shift // stride))
            if count := min(
                len(above[first:]), len(part := below[first * stride + shift :: stride])
            ):
                yield above[first:][:count], part[:count], layer
