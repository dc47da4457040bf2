"""Turns tensors into pages of a tape. They stay the same objects."""

import weakref
from collections.abc import Sequence

import torch
from torch import Tensor

from snugfit._torch import settings
from snugfit._torch.tensors import key_of, storage_key, storage_of, swap_tensors
from snugfit.capture.tape import Tape
from snugfit.capture.tensors import Layout
from snugfit.capture.values import Slot, Value
from snugfit.graph import Kind, Site

_NO_DATA = (
    "this tensor is a paged weight, gradient or optimizer state, and its memory was read in a way "
    "that snugfit cannot see, as by `torch.tensor(weight)`, `other.data = weight.data` or another "
    "thread. Use `weight.detach().clone()` there."
)


def adopt(
    tape: Tape, tensors: Sequence[Tensor], site: Site, kind: Kind = Kind.PAGED
) -> Slot | None:
    """Makes a page, or an activation, of real tensors on one storage. What has been recorded of
    them reads that from here on. Returns None while a recorded change of them has yet to run."""
    storage = storage_of(tensors[0])
    slot = tape.slots.get(key_of(storage))
    if slot and slot.value in tape.archive.read:
        tape.restore()
    if slot and slot.value.storage is None:
        return None
    if not slot or slot.value.outdated:
        slot = Slot(Value(storage.nbytes(), Kind.PAGED, Layout.of(tensors[0])), storage)
    tape.slots.pop(key_of(storage), None)
    tape.held.pop(key_of(storage), None)
    tape.live.forget([key_of(storage)])
    page = slot.value
    page.kind, page.layout, page.site, page.key = kind, Layout.of(tensors[0]), site, 0
    page.storage, page.version_counter, page.version = storage, None, None
    _hollow(tape, slot, tensors)
    tape.forget_changes(slot)
    for saved in list(tape.saved_externals):
        if saved.slot is slot and saved.tensor is not None:
            saved.layout, saved.tensor = Layout.of(saved.tensor), None
            if not any(saved.leaf is tensor for tensor in tensors):
                saved.leaf = None  # a view of a frozen weight, which would keep the old storage
    for kernel in tape.kernels if slot.read else ():
        if kernel.parts and page in kernel.reads:
            kernel.parts = None  # its rule took the weight to be in memory in one piece
    return slot


def blank_page(tape: Tape, tensors: Sequence[Tensor], nbytes: int, site: Site) -> Slot:
    """Makes an empty page of tensors that share a storage of `nbytes`. The caller fills it."""
    layout = Layout.of(tensors[0])._replace(device=tape.device)
    slot = Slot(Value(nbytes, Kind.PAGED, layout, site), storage_of(tensors[0]))
    _hollow(tape, slot, tensors)
    return slot


def refill(slot: Slot) -> None:
    """Gives a page a new value, which the caller fills. Its views follow."""
    old = slot.value
    slot.value, old.gone = Value(old.nbytes, Kind.PAGED, old.layout, old.site), True
    old.storage = old.copy = None


def claim(slot: Slot) -> None:
    """Makes a page of a placeholder that a recorded kernel writes."""
    slot.value.kind, slot.deferred = Kind.PAGED, True


def point_at(tensor: Tensor, data: Tensor) -> None:
    """`tensor.data = data`, which torch refuses for a tensor on the meta device."""
    if not tensor.is_meta:
        tensor.data = data
        return
    other = data.as_subclass(type(tensor)).detach().requires_grad_(tensor.requires_grad)
    other.__class__ = type(tensor)
    swap_tensors(tensor, other)


def _hollow(tape: Tape, slot: Slot, tensors: Sequence[Tensor]) -> None:
    with settings.bare(), torch.inference_mode(False):
        anchor = slot.value.layout.placeholder(slot.value.nbytes, _NO_DATA)
        for tensor in tensors:
            point_at(tensor, Layout.of(tensor).within(anchor))
    slot.storage, slot.anchor, slot.deferred = storage_of(anchor), anchor, True
    slot.tensors = list(map(weakref.ref, tensors))
    tape.slots[storage_key(anchor)] = slot
