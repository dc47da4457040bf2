"""Reads only the matrices that an op uses of a paged stack, such as a layer's experts.

The op gets a shorter stack in place of the page, and indices to match.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from operator import is_

import torch
from torch import Tensor

from snugfit._torch import settings
from snugfit._torch.dispatch import Args, OpOverload
from snugfit.capture.sources import record_transfer
from snugfit.capture.tape import Tape
from snugfit.capture.tensors import Layout
from snugfit.capture.values import Value
from snugfit.units import KiB

Numbers = Callable[[Tensor], list[int]]  # computes a tensor now, and returns its items

_GROUPED = "aten::_grouped_mm", "transformers::grouped_mm_fallback"
_BLOCK = 4 * KiB  # a read from a tier starts at a multiple of this
_KEPT = 0.75  # of the capacity, which the weights that are read whole may fill
_MOST_CHOICES = 2  # for each matrix; with more, nearly all are likely to be used


def compacted(tape: Tape, op: OpOverload, args: Args, numbers: Numbers) -> Args:
    """Returns the arguments of an op that chooses among matrices by a tensor."""
    if op is torch.ops.aten.index.Tensor and len(args[1]) == 1:
        stack, (ids,) = args
        if not ids.dtype.is_signed or not (page := _choice_among(tape, stack, ids.numel())):
            return args
        used = sorted({*(chosen := numbers(ids))})
        if used[0] < 0 or used[-1] >= len(stack):
            return args
        places = _like(ids, list(map(used.index, chosen)))
        return _gathered(tape, page, stack, used), [places]
    if op.name() in _GROUPED and len(args) > 2 and args[0].dim() == 2 and args[2] is not None:
        rows, stack, offsets, *rest = args
        if any(isinstance(it, Tensor) for it in rest) or offsets.shape != stack.shape[:1]:
            return args
        if page := _choice_among(tape, stack, len(rows)):
            ends = numbers(offsets)
            if used := [at for at, (a, b) in enumerate(pairwise([0, *ends])) if a != b]:
                ends = [ends[at] for at in used]
                return rows, _gathered(tape, page, stack, used), _like(offsets, ends), *rest
    return args


def with_single_matrices(tape: Tape, args: Args) -> Args:
    """Returns the arguments, with a tensor of its own for each view within one matrix."""

    def alone(tensor: Tensor) -> Tensor:
        if not (page := _stack_of(tape, tensor)):
            return tensor
        layout, size = Layout.of(tensor), page.nbytes // page.layout.shape[0]
        at, start = divmod(layout.offset * layout.dtype.itemsize, size)
        if layout.span > (at + 1) * size or page not in read_in_parts(tape):
            return tensor
        layout = layout._replace(offset=start // layout.dtype.itemsize)
        return _read(tape, page, [at], layout)

    found = tuple([alone(it) if isinstance(it, Tensor) else it for it in args])
    return args if all(map(is_, found, args)) else found


def _is_stack(page: Value) -> bool:
    shape = page.layout.shape
    is_dense = page.layout.is_contiguous and page.layout.span == page.layout.nbytes == page.nbytes
    return len(shape) == 3 and is_dense and shape[0] > 1 and not page.nbytes % (shape[0] * _BLOCK)


def _stack_of(tape: Tape, tensor: Tensor) -> Value | None:
    """Returns the page that a tensor is a view of, if that is a stack in a slower tier."""
    page = (slot := tape.page_of(tensor)) and slot.value
    is_away = page and page.storage is None and page.copy and not page.actual
    return page if page and is_away and _is_stack(page) and tensor.numel() else None


def _choice_among(tape: Tape, stack: Tensor, choices: int) -> Value | None:
    if not ((page := _stack_of(tape, stack)) and stack.dim() == 3):
        return None
    count, stride = page.layout.shape[0], page.layout.stride[0]
    is_whole = (len(stack), stack.stride(0), Layout.of(stack).span) == (count, stride, page.nbytes)
    is_sparse = 0 < choices <= _MOST_CHOICES * count and stack.dtype == page.layout.dtype
    return page if is_whole and is_sparse and page in read_in_parts(tape) else None


def read_in_parts(tape: Tape) -> list[Value]:
    """Returns the last stacks: those that cannot stay in memory beside all the other pages."""
    if not (tape.guards.space and tape.read_parts):
        return []
    pages, found = [slot.value for slot in tape.pages()], []
    excess = sum(it.nbytes for it in pages) - _KEPT * tape.guards.space.capacity()
    for page in filter(_is_stack, reversed(pages)):
        if excess <= 0:
            break
        found.append(page)
        excess -= page.nbytes
    return found


def _gathered(tape: Tape, page: Value, stack: Tensor, used: Sequence[int]) -> Tensor:
    shape = torch.Size([len(used), *stack.shape[1:]])
    return _read(tape, page, used, Layout.of(stack)._replace(shape=shape))


def _read(tape: Tape, page: Value, used: Sequence[int], view: Layout) -> Tensor:
    """Records a read of these matrices, and returns a view of its result."""
    assert tape.read_parts
    tape.note_partial_read()
    size = page.nbytes // page.layout.shape[0]
    layout = Layout.contiguous((len(used), *page.layout.shape[1:]), page.layout.dtype, view.device)
    read = partial(tape.read_parts, page.copy, [at * size for at in used], size)
    with settings.bare():
        result = record_transfer(tape, lambda: layout.on(read()), "a read of experts", layout)
        return view.within(result)


def _like(indices: Tensor, items: list[int]) -> Tensor:
    made = torch.tensor(items, dtype=indices.dtype, device=indices.device)
    return made.view(indices.shape) if len(items) == indices.numel() else made
