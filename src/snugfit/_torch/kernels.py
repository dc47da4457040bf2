"""Which kernels torch would choose, and the switches of its libraries and its CUDA allocator."""

from collections.abc import Callable
from typing import Any

import torch
from torch import _C, Tensor

is_cudnn_enabled, is_onednn_enabled = _C._get_cudnn_enabled, _C._get_mkldnn_enabled
is_flash_attention_enabled = _C._get_flash_sdp_enabled
is_efficient_attention_enabled = _C._get_mem_efficient_sdp_enabled
is_deterministic = _C._get_deterministic_algorithms
convolution_backend = _C._select_conv_backend
has_avx512: Callable[[], bool] = torch.cpu._is_avx512_supported
when_cuda_starts: Callable[[Callable[[], Any]], None] = torch.cuda._lazy_call


def configure_allocator(settings: str) -> None:
    _C._accelerator_setAllocatorSettings(settings)


def onednn_memory_format(source: Tensor, weight: Tensor) -> Any:
    """Returns the memory format in which oneDNN would compute a convolution."""
    onednn = _C._ConvBackend.Mkldnn  # type: ignore[attr-defined]
    return _C._conv_determine_backend_memory_format(source, weight, onednn)


def current_stream_id(index: int) -> tuple[int, int, int]:
    """Identifies a card's current stream, without the cost of making a `torch.cuda.Stream`."""
    return _C._cuda_getCurrentStream(index)


def select_stream(stream: torch.Stream) -> None:
    """Makes a stream current, and its card too."""
    _C._cuda_setStream(stream.stream_id, stream.device_index, stream.device_type)
