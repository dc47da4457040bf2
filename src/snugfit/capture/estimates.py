"""First guesses at what a kernel costs. Measurements replace them once it has run."""

from collections.abc import Sequence
from math import prod
from typing import Any

import torch

from snugfit.capture.operators import leaves
from snugfit.capture.tensors import Layout

_MATMULS = {"mm": 0, "bmm": 0, "addmm": 1, "baddbmm": 1, "_addmm_activation": 1}
_CHANNEL_BLOCK = 16  # oneDNN pads channels to a multiple of this


def flops(name: str, args: Sequence[Any], results: Sequence[Layout]) -> int:
    if name in _MATMULS:
        return int(2 * results[0].numel * args[_MATMULS[name]].shape[-1])
    if name == "convolution":
        return 2 * _multiplications(args[0], args[1], results[0], transposed=args[6])
    if name == "convolution_backward":
        return 2 * sum(args[10][:2]) * _multiplications(args[1], args[2], args[0], args[7])
    if "scaled_dot_product" in name:
        backward = "backward" in name
        query, key = args[backward : backward + 2]
        return int((10 if backward else 4) * query.numel * key.shape[-2])
    return 0


def workspace(name: str, args: Sequence[Any], results: Sequence[Layout]) -> int:
    """The bytes that a kernel allocates for itself. It errs on the high side."""
    if name == "convolution":
        return _convolution(args[0], args[1], results[0], args[6], args[8])
    if name == "convolution_backward":
        return _convolution(args[1], args[2], args[0], args[7], args[9]) + args[2].nbytes
    tensors = [item for item in leaves(list(args)) if isinstance(item, Layout)]
    if not tensors:
        return 0
    largest = max(tensor.nbytes for tensor in (*tensors, *results))
    if name in _MATMULS:
        operands = tensors[-2:]
        copies = sum(t.nbytes for t in operands if 1 not in t.stride[-2:] or 0 in t.stride)
        return copies + (2 * largest if _is_half(operands[0]) else 0)
    if "rnn" in name or name.startswith(("linalg_", "_linalg_", "_fft_")):
        return 2 * sum(tensor.nbytes for tensor in (*tensors, *results))
    if name in ("sort", "topk", "median", "kthvalue", "_unique2", "unique_dim"):
        return 2 * largest
    if name in ("_safe_softmax", "logsumexp", "native_dropout") or name.startswith("upsample"):
        return largest
    dtypes = {tensor.dtype for tensor in (*tensors, *results) if tensor.numel > 1}
    if name in ("copy_", "_to_copy", "clone", "cat") or _is_elementwise(name):
        promotes = len(dtypes - {torch.bool}) > 1 and _is_elementwise(name)
        masks = torch.bool in dtypes and name.rstrip("_") in ("mul", "add", "sub", "div")
        return largest if promotes or masks else 0
    if name in ("sum", "mean"):
        return 2 * largest if len(dtypes) > 1 or _is_half(tensors[0]) else 0
    # Most other kernels first make their operands dense, in one common memory format.
    large = [tensor for tensor in tensors if tensor.nbytes * 8 >= largest]
    mixed = len({_is_contiguous(tensor) for tensor in large}) > 1
    return sum(t.nbytes for t in large if mixed or not _is_dense(t) or _is_transposed(t))


def _multiplications(source: Layout, weight: Layout, result: Layout, transposed: bool) -> int:
    return (source if transposed else result).numel * prod(weight.shape[1:])


def _convolution(
    source: Layout, weight: Layout, result: Layout, transposed: bool, groups: int
) -> int:
    if source.device.type != "cpu":
        return source.nbytes + result.nbytes + weight.nbytes
    if source.dtype not in (torch.float32, torch.bfloat16):
        windows = source if transposed else result  # every window is unfolded into a column
        columns = windows.nbytes // windows.shape[1] * prod(weight.shape[1:])
        return columns + (source.nbytes + result.nbytes if groups > 1 else 0)
    # Each thread sums weight gradients in a copy of its own.
    weights = weight.nbytes * (1 + min(4, torch.get_num_threads()))
    if source.stride[1] == 1 == result.stride[1] and _is_dense(source) and _is_dense(result):
        return weights
    padded = (t.nbytes // t.shape[1] * _padded(t.shape[1]) for t in (source, result))
    return weights + sum(padded)


def _padded(channels: int) -> int:
    return channels if channels <= 3 else -(-channels // _CHANNEL_BLOCK) * _CHANNEL_BLOCK


def _is_elementwise(name: str) -> bool:
    packet = getattr(torch.ops.aten, name, None)
    overloads = packet._overload_names if packet else ()
    return any(torch.Tag.pointwise in getattr(packet, o or "default").tags for o in overloads)


def _is_half(tensor: Layout) -> bool:
    return tensor.device.type == "cpu" and tensor.dtype in (torch.bfloat16, torch.float16)


def _is_dense(tensor: Layout) -> bool:
    return tensor._replace(offset=0).span == tensor.nbytes


def _is_contiguous(tensor: Layout) -> bool:
    steps = [step for size, step in zip(tensor.shape, tensor.stride, strict=True) if size > 1]
    return _is_dense(tensor) and steps == sorted(steps, reverse=True)


def _is_transposed(tensor: Layout) -> bool:
    channels_last = len(tensor.shape) in (4, 5) and tensor.stride[1] == 1
    return not (_is_contiguous(tensor) or channels_last)
