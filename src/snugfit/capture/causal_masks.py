"""Gives long attention a key padding mask and `is_causal`, in place of a square mask of both.

Such a mask is its own last row on and below the diagonal, and hides all above it. That is inferred
from the ops that make it, never from data. Each of them is run again for the last row alone.
"""

from collections.abc import Callable
from math import inf
from typing import Any, NamedTuple

import torch
from torch import Tensor

from snugfit._torch.dispatch import (
    Args,
    Kwargs,
    OpOverload,
    named_arguments,
    no_torch_function,
    schema_of,
)
from snugfit._torch.tensors import storage_key
from snugfit.capture.tape import Tape
from snugfit.capture.tensors import Layout

LEAST_TOKENS = 16384  # a shorter step gains more from following a trace, which this rules out
# These kernels take a mask together with `is_causal`.
_FORWARD = "_scaled_dot_product_efficient_attention", "_scaled_dot_product_flash_attention_for_cpu"
ATTENTION = frozenset(name + suffix for name in _FORWARD for suffix in ("", "_backward"))
_CONJUNCTIONS = "bitwise_and", "logical_and", "mul"
_ON_POSITIONS = "add", "le", "ge"
_ON_MASKS = *_CONJUNCTIONS, "where", "constant_pad_nd"
FOLLOWED = frozenset(("arange", "scalar_tensor", *_ON_POSITIONS, *_ON_MASKS))


class _Positions(NamedTuple):
    """A vector of consecutive integers."""

    start: int


class _Causal(NamedTuple):
    last_row: Tensor
    layout: Layout
    keys: int  # any further columns are for alignment


_MINUS_INFINITY = object()


def follow(
    tape: Tape, name: str, args: Args, result: Tensor, again: Callable[[Args], Tensor]
) -> None:
    """Notes what an op's result is known to hold. `again` runs the op on other arguments."""
    known: object = None
    if name == "arange":
        is_long = result.dtype == torch.int64 and len(result) >= LEAST_TOKENS
        if is_long and all(type(it) is int for it in args) and args[2:] in ((), (1,)):
            known = _Positions(args[0] if len(args) > 1 else 0)
    elif name == "scalar_tensor":
        known = _MINUS_INFINITY if args[0] == -inf and result.is_floating_point() else None
    elif any(_known(tape, it) for it in args[:2]):
        with no_torch_function():
            known = _inferred(tape, name, args, result, again)
    if known:
        slot = tape.slot_of(result)
        slot.known = slot.value, known


def without_square_mask(
    tape: Tape, op: OpOverload, args: Args, kwargs: Kwargs
) -> tuple[Args, Kwargs] | None:
    """Returns other arguments with which an attention op has the same results, if there are any."""
    if not any(isinstance(_known(tape, it), _Causal) for it in (*args, *kwargs.values())):
        return None
    named = named_arguments(op, args, kwargs)
    mask = named[name := "attn_bias" if "attn_bias" in named else "attn_mask"]
    with no_torch_function():
        if (row := _last_row(tape, mask)) is None or not mask.is_floating_point():
            return None
        shape = named["query"].shape[-2], named["key"].shape[-2]
        if mask.shape[-2:] != shape or any(named.get("grad_input_mask", ())[3:]):
            return None
        named |= {name: row.expand(mask.shape) if name == "attn_bias" else row, "is_causal": True}
    keywords = {it.name: named.pop(it.name) for it in schema_of(op).arguments if it.kwarg_only}
    return tuple(named.values()), keywords


def _known(tape: Tape, item: object) -> object:
    slot = tape.slots.get(storage_key(item)) if isinstance(item, Tensor) else None
    return slot.known[1] if slot and slot.known and slot.known[0] is slot.value else None


def _inferred(
    tape: Tape, name: str, args: Args, result: Tensor, again: Callable[[Args], Tensor]
) -> object:
    if name == "add":
        start = _start(tape, args[0], -1)
        is_shifted = start is not None and type(args[1]) is int and result.dim() == 1
        return _Positions(start + args[1]) if is_shifted else None
    if result.dim() < 2:
        return None
    keys, rows = result.shape[-1], [_last_row(tape, it) for it in args]
    if name in _ON_POSITIONS:
        key, query = args if name == "le" else args[::-1]
        start = _start(tape, key, -1)
        is_causal = start is not None and start == _start(tape, query, -2)
    elif name == "constant_pad_nd":
        is_causal = rows[0] is not None and len(args[1]) == 2 and args[1][0] == 0 <= args[1][1]
        keys = args[0].shape[-1]
    else:
        is_causal = all(
            _has_equal_rows(it) if row is None else (it.dtype, it.shape[-1]) == (torch.bool, keys)
            for row, it in zip(rows, args, strict=True)
        )
        if name == "where":
            is_causal &= rows[0] is not None and rows[1] is None
            is_causal &= _known(tape, args[2]) is _MINUS_INFINITY
            is_causal &= args[2].dtype == result.dtype
        else:
            is_causal &= result.dtype == torch.bool and any(row is not None for row in rows)
    if not is_causal:
        return None
    last = (_last_of(it) if row is None else row for row, it in zip(rows, args, strict=True))
    return _Causal(again(tuple(last)), Layout.of(result), keys)


def _start(tape: Tape, item: Any, axis: int) -> int | None:
    """Returns the first of the positions that a tensor has along one axis, if it is only those."""
    if not isinstance(known := _known(tape, item), _Positions) or item.dim() < -axis:
        return None
    is_along = item.shape[axis] == item.numel() > 1 and item.stride(axis) == 1
    return known.start + item.storage_offset() if is_along and item.dtype == torch.int64 else None


def _last_row(tape: Tape, item: Any) -> Tensor | None:
    """Returns that of a causal mask, which may have been expanded or have lost its last keys."""
    if not isinstance(known := _known(tape, item), _Causal):
        return None
    view, whole = Layout.of(item), known.layout
    if view.offset or view.dtype != whole.dtype or len(view.shape) < len(whole.shape):
        return None
    if view.shape[-2] != whole.shape[-2] or view.shape[-1] > known.keys:
        return None
    extra = len(view.shape) - len(whole.shape)
    sizes, steps = (*[1] * extra, *whole.shape[:-1], view.shape[-1]), (*[0] * extra, *whole.stride)
    for size, step, own_size, own_step in zip(view.shape, view.stride, sizes, steps, strict=True):
        is_expanded = own_size == 1 and (size == 1 or not step)
        if not (is_expanded or (size, step) == (own_size, own_step)):
            return None
    return known.last_row[..., : view.shape[-1]].expand(*view.shape[:-2], 1, -1)


def _has_equal_rows(item: object) -> bool:
    is_matrix = isinstance(item, Tensor) and item.dim() > 1
    return not is_matrix or item.shape[-2] == 1 or not item.stride(-2)  # type: ignore[attr-defined]


def _last_of(item: Any) -> Any:
    return item[..., -1:, :] if isinstance(item, Tensor) and item.dim() > 1 else item
