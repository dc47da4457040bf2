"""Reads and writes a tensor a few rows at a time, so that a paged one is never whole in memory."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from math import prod

import torch
from torch import Tensor

from snugfit._torch import settings
from snugfit.capture import adoption, paged
from snugfit.capture.tensors import Layout
from snugfit.capture.values import Value
from snugfit.graph import Kind, Site
from snugfit.paging.offload_policy import SMALLEST_PAGE
from snugfit.paging.pages import Pages
from snugfit.units import MiB

PIECE = 2 * MiB


def spans(shape: Sequence[int], dtype: torch.dtype, at_once: int = 1) -> list[tuple[int, int]]:
    """Returns the start and stop of each piece, if `at_once` of them are to be in memory."""
    step = max(1, PIECE // max(1, at_once * prod(shape[1:]) * dtype.itemsize))
    return [(start, min(shape[0], start + step)) for start in range(0, shape[0], step)]


def pieces_of(tensor: Tensor, wanted: Iterable[tuple[int, int]] | None = None) -> Iterator[Tensor]:
    """Yields a tensor's rows in pieces, as real tensors that may be views of it."""
    owner = pages_of(tensor)
    layout = Layout.of(tensor)
    if owner and not layout.is_contiguous:
        owner, tensor = None, paged.real_copy(tensor)
    row = prod(layout.shape[1:])
    for start, stop in spans(layout.shape, layout.dtype) if wanted is None else wanted:
        shape = (max(0, min(stop, layout.shape[0]) - start), *layout.shape[1:])
        with settings.bare():
            if owner and prod(shape):
                place = (
                    n * layout.dtype.itemsize for n in (layout.offset + start * row, prod(shape))
                )
                data = owner.read_part(tensor, *place)
                piece = tensor.new_empty(0).set_(data).view(shape)
            else:
                piece = tensor.new_empty(shape) if owner else tensor.detach()[start:stop]
        yield piece


def read_rows(page: Tensor, wanted: Sequence[Tensor]) -> list[Tensor]:
    """Returns the rows of a paged matrix, for each list of sorted ids. No page moves, as a plan may
    be running."""
    owner = pages_of(page)
    slot = owner and owner.tape.page_of(page)
    assert owner
    assert slot
    if slot.value.storage is not None and not slot.value.actual:
        matrix = Layout.of(page).on(slot.value.storage)
        return [matrix.index_select(0, ids) for ids in wanted]
    width, row = page.shape[1], page.shape[1] * page.itemsize
    found = [page.new_empty(len(ids), width) for ids in wanted]
    starts = wanted[0].new_tensor(
        [start for start, _ in spans(page.shape, page.dtype)] + [len(page)]
    )
    bounds = (pairwise(torch.searchsorted(ids, starts).tolist()) for ids in wanted)
    for ranges in zip(*bounds, strict=True):
        parts = [(ids[a:b], to[a:b]) for ids, to, (a, b) in zip(wanted, found, ranges, strict=True)]
        if parts := [(ids, target) for ids, target in parts if len(ids)]:
            first, last = min(int(i[0]) for i, _ in parts), max(int(i[-1]) for i, _ in parts)
            data = owner.page_store.read_part(slot.value, first * row, (last + 1 - first) * row)
            piece = page.new_empty(0).set_(data).view(-1, width)
            for ids, target in parts:
                torch.index_select(piece, 0, ids - first, out=target)
    return found


def pages_of(tensor: Tensor) -> Pages | None:
    owner = paged.owner_of(tensor)
    return owner if isinstance(owner, Pages) and owner.tape.page_of(tensor) else None


def assembled(
    pieces: Iterable[Tensor], like: Tensor, device: torch.device, owner: Pages | None = None
) -> Tensor:
    """Joins pieces into a new tensor with the layout of `like`, which may be on the meta device.
    With an `owner`, a large tensor is paged."""
    layout = Layout.of(like)._replace(device=device, offset=0)
    if not (owner and layout.is_contiguous and layout.nbytes > SMALLEST_PAGE):
        with settings.bare():
            tensor = torch.empty_like(like, device=device)
        _copy(pieces, tensor)
        if owner:
            owner.take(tensor)
        return tensor
    with owner.idle():
        page = _written(pieces, layout, owner)
        tensor = layout.placeholder(layout.nbytes)
        slot = adoption.blank_page(owner.tape, [tensor], layout.nbytes, Site())
        slot.value.take_bytes(page)
        owner.own([tensor])
    return tensor


def overwrite(tensor: Tensor, pieces: Iterable[Tensor]) -> None:
    """Writes pieces over a tensor's rows, so that its views see them too."""
    owner, layout = pages_of(tensor), Layout.of(tensor)
    if not (owner and (slot := owner.tape.page_of(tensor))):
        _copy(pieces, tensor.detach())
    elif layout.is_contiguous and layout.nbytes == slot.value.nbytes:
        with owner.idle():
            page = _written(pieces, layout, owner)
            adoption.refill(slot)
            slot.value.take_bytes(page)
            torch.autograd.graph.increment_version(tensor)
    else:
        tensor.detach().copy_(torch.cat(list(pieces)))


def resize(tensor: Tensor, rows: int, pieces: Iterable[Tensor]) -> None:
    """Gives a tensor other rows, in place. The pieces may be read from the tensor as it was."""
    like = torch.empty(rows, *tensor.shape[1:], dtype=tensor.dtype, device="meta")
    data = assembled(pieces, like, tensor.device, owner := pages_of(tensor))
    with settings.bare():
        # Autograd keeps the shape that it expects of a gradient until the dtype changes.
        other = torch.float64 if tensor.dtype == torch.float32 else torch.float32
        tensor.data = torch.empty(0, dtype=other, device=tensor.device)
        tensor.data = data
    if owner:
        with owner.idle():
            if not owner.track(tensor):
                paged.disown(tensor)
            owner.tape.prune()


def _copy(pieces: Iterable[Tensor], tensor: Tensor) -> None:
    start = 0
    for piece in pieces:
        with settings.bare():
            tensor[start : (start := start + len(piece))] = piece


def _written(pieces: Iterable[Tensor], layout: Layout, owner: Pages) -> Value:
    page = Value(layout.nbytes, Kind.PAGED, layout)
    owner.make_room(4 * PIECE)
    parts = (piece.to(layout.dtype).contiguous().view(-1).view(torch.uint8) for piece in pieces)
    owner.page_store.write(page, parts)
    return page
