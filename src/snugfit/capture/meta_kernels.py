"""Meta kernels for the ops whose own are missing or wrong, in some allowed version of torch.

Each takes fake tensors. Only cuDNN knows the size of a reserve, so those are upper bounds, which
the first run corrects.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from snugfit._torch.dispatch import OpOverload
from snugfit.capture.recurrent import Network

_aten = torch.ops.aten
META_KERNELS: dict[OpOverload, Callable[..., Any]] = {}


def _meta(packet: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    return lambda function: META_KERNELS.setdefault(packet.default, function)


@_meta(_aten._scaled_dot_product_efficient_attention)
def _efficient_attention(*args: Any, **kwargs: Any) -> Any:
    """Corrects torch's meta kernel: the seed and the offset are on the host."""
    output, logsumexp, *seeds = _aten._scaled_dot_product_efficient_attention(*args, **kwargs)
    return output, logsumexp, *(torch.empty((), dtype=seed.dtype, device="cpu") for seed in seeds)


@_meta(_aten._scaled_dot_product_cudnn_attention)
def _cudnn_attention(*args: Any, **kwargs: Any) -> Any:
    """Corrects torch's meta kernel: there is a logsumexp only if one is asked for."""
    output, logsumexp, *rest = _aten._scaled_dot_product_cudnn_attention(*args, **kwargs)
    return output, logsumexp if args[4] else None, *rest


@_meta(_aten._scaled_dot_product_flash_attention_for_cpu)
def _attention_for_cpu(query: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Corrects torch 2.11's meta kernel: in float64, so is the logsumexp."""
    output, logsumexp = _aten._scaled_dot_product_flash_attention_for_cpu(query, *args, **kwargs)
    return output, logsumexp.to(torch.promote_types(query.dtype, logsumexp.dtype))


@_meta(_aten._grouped_mm)
def _grouped_product(left: Tensor, right: Tensor, *args: Any, **kwargs: Any) -> Any:
    """torch's meta kernel takes only bfloat16, and the real one also float16 and float32."""
    if left.dtype not in (torch.float16, torch.float32) or right.dtype != left.dtype:
        return _aten._grouped_mm(left, right, *args, **kwargs)
    given = dict(zip(("offs", "bias", "out_dtype"), args, strict=False)) | kwargs
    offsets, ranks = given.get("offs"), (left.dim(), right.dim())
    is_usual = ranks in ((2, 2), (2, 3)) and left.shape[1] == right.shape[-2]
    if not is_usual or offsets is None or given.get("bias") is not None or given.get("out_dtype"):
        raise ValueError("it is no product of a mixture of experts")
    if right.shape[-1] * left.itemsize % 16:
        raise ValueError("the rows of its result may be padded")
    groups = [len(offsets)] * (ranks == (2, 2))
    return left.new_empty((*groups, len(left), right.shape[-1]))


def _fused_update(*_: Any, **__: Any) -> None:
    """torch has no meta kernel for most of its fused optimizers, which only write in place."""


for _name in "adam", "adamw", "sgd", "adagrad":
    _packet = getattr(_aten, f"_fused_{_name}_")
    META_KERNELS |= {getattr(_packet, overload): _fused_update for overload in _packet.overloads()}


@_meta(_aten._transformer_encoder_layer_fwd)
def _encoder_layer(source: Tensor, width: int, *_: Any, **__: Any) -> Tensor:
    """torch 2.11 has no meta kernel for it."""
    if source.dim() != 3 or source.shape[2] != width:
        raise ValueError("the input does not have the layer's width")
    return source.new_empty(source.shape)


@_meta(_aten._fused_rms_norm)
def _rms_norm(source: Tensor, shape: list[int], weight: Tensor | None, eps: float | None) -> Any:
    """Returns contiguous results, whatever the input's layout."""
    kept = source.dim() - len(shape)
    if source.shape[kept:] != tuple(shape) or (weight is not None and weight.shape != tuple(shape)):
        raise ValueError("the input or the weight does not have the normalised shape")
    dtype = torch.promote_types(source.dtype, torch.float32)
    inverse = source.new_empty((*source.shape[:kept], *[1] * len(shape)), dtype=dtype)
    return source.new_empty(source.shape), inverse


@_meta(_aten._fused_rms_norm_backward)
def _rms_norm_backward(
    gradient: Tensor, source: Tensor, shape: Any, inverse: Tensor, weight: Any, wanted: Any
) -> Any:
    pairs = zip((source, weight), wanted, strict=True)
    return tuple(t.new_empty(t.shape) if asked and t is not None else None for t, asked in pairs)


@_meta(_aten.cudnn_batch_norm)
def _batch_norm(source: Tensor, *args: Any) -> Any:
    """Bounds the reserve, which in training on channels last is at most a bit an element."""
    *results, _ = _aten.cudnn_batch_norm(source, *args)
    has_reserve = args[4] and not source.is_contiguous()
    return *results, source.new_empty(source.numel() // 8 * has_reserve, dtype=torch.uint8)


@_meta(_aten._cudnn_rnn)
def _rnn(source: Tensor, weights: Any, _: int, flat: Any, hx: Tensor, cx: Any, *rest: Any) -> Any:
    network = Network(*rest[:-1])
    output = _by_time(network, source, network.directions * network.outputs)
    cy = hx.new_empty(0 if cx is None else cx.shape)
    nbytes = network.reserve_bytes(source.shape[:-1].numel(), source.itemsize) * network.train
    if flat is None:
        flat = source.new_empty(network.flat_size(source.shape[-1]))
    return output, hx.new_empty(hx.shape), cy, source.new_empty(nbytes, dtype=torch.uint8), flat


@_meta(_aten._cudnn_rnn_backward)
def _rnn_backward(source: Tensor, weights: Any, *args: Any) -> Any:
    network, states, gradients, wanted = Network(*args[8:17]), args[2:4], args[5:8], args[-1]
    if all(gradient is None for gradient in gradients):
        raise ValueError("it returns nothing")
    of_states = (None if state is None else state.new_empty(state.shape) for state in states)
    of_weights = [weight.new_empty(weight.shape) for weight in weights if wanted[3]]
    return _by_time(network, source, source.shape[-1]), *of_states, of_weights


def _by_time(network: Network, like: Tensor, width: int) -> Tensor:
    """Returns a sequence whose steps are outermost in memory, with the batch first or not."""
    if not network.batch_first or network.batch_sizes:
        return like.new_empty((*like.shape[:-1], width))
    return like.new_empty((like.shape[1], like.shape[0], width)).transpose(0, 1)


@_meta(_aten._thnn_fused_gru_cell)
def _gru_cell(of_input: Tensor, of_hidden: Tensor, hidden: Tensor, *biases: Any) -> Any:
    return hidden.new_empty(hidden.shape), hidden.new_empty((len(hidden), 5 * hidden.shape[1]))


@_meta(_aten._thnn_fused_gru_cell_backward)
def _gru_cell_backward(gradient: Tensor, saved: Tensor, has_bias: bool) -> Any:
    rows, width = gradient.shape
    of_gates = (gradient.new_empty((rows, 3 * width)) for _ in range(2))
    of_biases = (gradient.new_empty(3 * width) if has_bias else None for _ in range(2))
    return *of_gates, gradient.new_empty((rows, width)), *of_biases
