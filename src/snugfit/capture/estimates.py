"""Initial estimates of what a kernel costs. Measurements replace them once it has run."""

from collections.abc import Iterable, Sequence
from math import prod
from typing import Any

import torch

from snugfit._torch.dispatch import overload_names
from snugfit.backends import Backend, backend_for
from snugfit.capture import gpu_workspace
from snugfit.capture.convolution import Convolution
from snugfit.capture.operators import leaves
from snugfit.capture.tensors import Layout

_MATMULS = {"mm": 0, "bmm": 0, "addmm": 1, "baddbmm": 1, "_addmm_activation": 1}
# How many temporaries a kernel makes that are as large as its largest tensor.
_TEMPORARIES = {
    **dict.fromkeys(("_safe_softmax", "logsumexp", "native_dropout", "roll", "im2col"), 1),
    **dict.fromkeys(("col2im", "native_batch_norm_backward", "cumsum", "cumprod"), 1),
    **dict.fromkeys(("sort", "topk", "median", "kthvalue", "_unique2", "unique_dim"), 2),
    **dict.fromkeys(("mse_loss", "smooth_l1_loss", "huber_loss", "_euclidean_dist"), 2),
    **dict.fromkeys(("binary_cross_entropy", "binary_cross_entropy_with_logits"), 3),
    "_scaled_dot_product_flash_attention_for_cpu_backward": 1,
}
# torch does not tag their gradients as pointwise.
_ACTIVATIONS = {"leaky_relu", "elu", "hardswish", "hardsigmoid", "hardtanh", "mish", "softplus"}
_WHOLE_LAYERS = {  # and where their weights are among their arguments
    "mkldnn_rnn_layer": slice(1, 3),
    "_cudnn_rnn": slice(1, 2),
    "_native_multi_head_attention": slice(5, 9),
    "_transformer_encoder_layer_fwd": slice(3, 18),
}
_REDUCTIONS = {
    *("sum", "nansum", "mean", "prod", "amax", "amin", "max", "min", "argmax", "argmin", "any"),
    *("all", "var", "std", "var_mean", "std_mean", "logsumexp", "linalg_vector_norm"),
}
_LOOKUPS = {"embedding", "index_select", "gather", "index"}
_TAKE_CHANNELS_LAST = ("batch_norm", "group_norm", "pool2d", "upsample", "pad", "shuffle")


def flops(name: str, args: Sequence[Any], results: Sequence[Layout]) -> int:
    if name in _MATMULS:
        return int(2 * results[0].numel * args[_MATMULS[name]].shape[-1])
    if convolution := Convolution.of(name, args, results):
        return convolution.flops
    if "scaled_dot_product" in name:
        backward = "backward" in name
        query, key = args[backward : backward + 2]
        return int((10 if backward else 4) * query.numel * key.shape[-2])
    if name == "_grouped_mm":  # the groups share out an axis, unless both sides are stacks
        left, right = args[:2]
        stacked = left.shape[0] if len(left.shape) == len(right.shape) == 3 else 1
        return int(2 * stacked * prod(left.shape[-2:]) * right.shape[-1])
    if name.removesuffix("_backward") in _WHOLE_LAYERS:  # each token meets each weight once
        tokens, width = prod(args[0].shape[:-1]), args[0].shape[-1]
        weights = leaves(args[_WHOLE_LAYERS[name.removesuffix("_backward")]])
        each = sum(t.numel for t in weights if isinstance(t, Layout) and len(t.shape) == 2)
        attention = 2 * width * args[0].shape[-2] * ("rnn" not in name)
        return int(2 * tokens * (each + attention) * (1 + ("backward" in name)))
    return 0


def traffic(name: str, read: Sequence[Layout], made: Sequence[Layout]) -> int:
    """Returns the bytes that a kernel reads and writes. An in-place one writes its first input."""
    if name.startswith(("empty", "new_empty")):
        return 0
    sizes = [min(tensor.nbytes, tensor.span) for tensor in (*read, *(made or read[:1]))]
    if name in _LOOKUPS:  # it reads no more of its table than it makes
        sizes[0] = min(sizes[0], sizes[-1])
    return sum(sizes)


def workspace(name: str, args: Sequence[Any], results: Sequence[Layout]) -> int:
    """Returns the bytes that a kernel allocates for itself. It errs on the high side."""
    if convolution := Convolution.of(name, args, results):
        return convolution.workspace
    tensors = [item for item in leaves(list(args)) if isinstance(item, Layout)]
    if not tensors:
        return 0
    if all(_backend(tensor).shares_ram for tensor in (*tensors, *results)):
        return _of_most_kernels(name, args, tensors, results)
    has_out = not results and not name.endswith("_")
    if not has_out and (estimate := gpu_workspace.ESTIMATES.get(name)):
        return estimate(args, results)
    if name in ("copy_", "_to_copy") and len({t.device for t in (*tensors, *results)}) > 1:
        source, target = tensors[-1], (*results, *tensors)[0]
        is_direct = source.same_addresses(target)  # or else it is converted on the way
        return 0 if is_direct else source.nbytes + target.nbytes
    own = gpu_workspace.of_reduction(name, args) if name in _REDUCTIONS else 0
    own += gpu_workspace.of_deterministic_scatter(name, args)
    return own + _of_most_kernels(name, args, tensors, results)


def indices(name: str, operands: Iterable[Layout]) -> int:
    """Returns the most bytes of indices that an op makes whose sizes depend on its data."""
    if "unique" in name:  # measured: five of them, if all differ and it returns their counts
        return sum(5 * 8 * it.numel for it in operands)
    return sum(8 * it.numel * len(it.shape) for it in operands if it.dtype == torch.bool)


def _of_most_kernels(
    name: str, args: Sequence[Any], tensors: list[Layout], results: Sequence[Layout]
) -> int:
    largest = max(tensor.nbytes for tensor in (*tensors, *results))
    if name in _MATMULS:
        operands = tensors[-2:]
        copies = sum(t.nbytes for t in operands if 1 not in t.stride[-2:] or 0 in t.stride)
        return copies + (2 * largest if _is_half(operands[0]) else 0)
    if name == "mkldnn_rnn_layer" and results[-1].numel:  # it works in the tensor that it saves
        return 2 * sum(weight.nbytes for weight in tensors[1:3])
    if name == "mkldnn_rnn_layer_backward":
        return 2 * sum(t.nbytes for t in (*tensors, *results) if t.dtype.is_floating_point)
    if name in ("_native_multi_head_attention", "_transformer_encoder_layer_fwd"):
        return _of_fused_attention(name, args)
    if name == "gelu_backward" and _backend(tensors[0]).has_onednn:  # it takes no broadcast
        return tensors[0].nbytes * (0 in tensors[0].stride)
    if "rnn" in name or name.startswith(("linalg_", "_linalg_", "_fft_")):
        return 2 * sum(tensor.nbytes for tensor in (*tensors, *results))
    dtypes = {tensor.dtype for tensor in (*tensors, *results) if tensor.numel > 1}
    if name in ("copy_", "_to_copy", "clone", "cat") or _is_elementwise(name):
        promotes = len(dtypes - {torch.bool}) > 1 and _is_elementwise(name)
        masks = torch.bool in dtypes and name.rstrip("_") in ("mul", "add", "sub", "div")
        return largest if promotes or masks else 0
    if name in ("sum", "mean"):
        converts = results and (results[0].dtype != tensors[0].dtype or _is_half(tensors[0]))
        return tensors[0].numel * max(4, results[0].dtype.itemsize) if converts else 0
    if "scaled_dot_product" in name:  # these take any strides
        return _TEMPORARIES.get(name, 0) * largest
    # Most other kernels first make their operands dense, in one common memory format.
    large = [tensor for tensor in tensors if tensor.nbytes * 8 >= largest]
    as_they_are = all(tensor.is_channels_last for tensor in large) and any(
        family in name for family in _TAKE_CHANNELS_LAST
    )
    copies = 0 if as_they_are else sum(t.nbytes for t in large if not t.is_contiguous)
    return copies + _TEMPORARIES.get(name, "upsample" in name) * largest


def _of_fused_attention(name: str, args: Sequence[Any]) -> int:
    """Returns the workspace of torch's fused inference layers, which hold all scores at once."""
    source, is_layer = args[0], name == "_transformer_encoder_layer_fwd"
    per_column = source.nbytes // source.shape[-1]
    masks = args[18:19] if is_layer else args[9:10]
    scores = per_column * source.shape[-2] * args[2 if is_layer else 4] * (1 + any(masks))
    hidden = per_column * args[14].shape[0] if is_layer else 0
    return int(max(scores + 4 * source.nbytes, 6 * source.nbytes, hidden + 2 * source.nbytes))


def _is_elementwise(name: str) -> bool:
    packet = getattr(torch.ops.aten, name, None)
    if name.removesuffix("_backward") in _ACTIVATIONS:
        return True
    overloads = overload_names(packet) if packet else ()
    return any(torch.Tag.pointwise in getattr(packet, o or "default").tags for o in overloads)


def _is_half(tensor: Layout) -> bool:
    return _backend(tensor).has_onednn and tensor.dtype in (torch.bfloat16, torch.float16)


def _backend(tensor: Layout) -> Backend:
    return backend_for(tensor.device)
