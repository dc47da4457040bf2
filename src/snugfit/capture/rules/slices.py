"""A 3-D convolution as a sum of 2-D ones, whose batch is the slices of a volume.

torch picks a kernel by the shape that it is given. For a thin tile of a volume it picks one that
unfolds every window: on 16 channels, that took 7 times the time and 25 times the memory.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from snugfit.capture.convolution import Geometry, uses_onednn
from snugfit.capture.rules.boxes import empty_channels_last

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
    if not _would_unfold(image, weight, geometry):
        return _backward(windows, image, weight, None, *geometry, mask)[which]  # type: ignore[no-any-return]
    total = (image, weight)[which].zero_()
    for above, *pair in _slices(windows, image, weight, geometry):
        pair[which].add_(_backward(above, *pair, None, *_flat(geometry), mask)[which])
    return total


def _would_unfold(image: Tensor, weight: Tensor, geometry: Geometry) -> bool:
    # In a narrow type, each partial sum would be rounded. Its kernel does not depend on the shape.
    is_wide_volume = image.dim() == 5 and image.is_cpu and image.itemsize >= 4
    return is_wide_volume and not uses_onednn(image, weight, geometry)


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
