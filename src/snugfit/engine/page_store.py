"""Moves pages between plans, one at a time and with nothing else going on."""

from collections import Counter
from collections.abc import Iterable
from functools import partial
from math import inf
from typing import NamedTuple

import torch
from torch import Tensor, UntypedStorage

from snugfit._torch import settings
from snugfit._torch.tensors import storage_of
from snugfit.capture.tape import Tape
from snugfit.capture.tensors import Layout, cloned, new_storage
from snugfit.capture.values import Value
from snugfit.runtime.blocks import Blocks
from snugfit.runtime.disk import Disk
from snugfit.runtime.edges import axis_order
from snugfit.runtime.extents import BLOCK, Copy, whole_blocks
from snugfit.runtime.files import FILES
from snugfit.runtime.machine import Machine
from snugfit.runtime.transfers import allocate, as_bytes


class Place(NamedTuple):
    """Where a page is."""

    nbytes: int
    is_resident: bool
    tier: str | None  # of its copy


class PageStore:
    def __init__(self, tape: Tape, machine: Machine) -> None:
        self._tape, self._machine = tape, machine
        tape.read_parts_with(partial(_read_parts, machine))

    def evict(self, nbytes: float = inf, pages: Iterable[Value] | None = None) -> int:
        """Evicts `nbytes` of pages, as far as the tiers have room. Returns the bytes written."""
        if nbytes <= 0:
            return 0
        pages = [slot.value for slot in self._tape.pages()] if pages is None else pages
        resident = [page for page in pages if page.storage is not None]
        room, written = self._room() if any(not page.copy for page in resident) else {}, 0
        for page in sorted(resident, key=lambda page: page.copy is None):
            if page.copy is None:
                size = whole_blocks(page.nbytes)
                if (tier := next((name for name in room if room[name] >= size), None)) is None:
                    continue
                self._store(page, tier)
                room[tier] -= size
                written += page.nbytes
            page.storage = None
            if (nbytes := nbytes - page.nbytes) <= 0:
                break
        return written

    def arrange(self, wanted: list[Place], most: int) -> int:
        """Puts the pages in these places, if that moves at most so many bytes. Returns the bytes
        written. A step that starts as an earlier one did can have the same plans."""
        places, pages = places_of_pages(self._tape), [slot.value for slot in self._tape.pages()]
        if [it.nbytes for it in places] != [it.nbytes for it in wanted]:
            return 0
        moves = [(page, to) for page, at, to in zip(pages, places, wanted, strict=True) if at != to]
        if sum(to.nbytes for _, to in moves) > most:
            return 0
        written = self.evict(pages=[page for page, to in moves if to.tier])
        for page, to in moves:
            if to.is_resident and page.storage is None:
                page.storage = self.read_part(page, 0, page.nbytes)
            if not to.tier and page.storage is not None and page.copy and page.copy.tier != FILES:
                page.copy = None
        return written

    def _room(self) -> dict[str, int]:
        used = Counter(self._tape.archive.stored)
        for value in self._tape.values():
            if place := value.copy or value.blocks:
                used[place.tier] += whole_blocks(value.nbytes)
        return {t.name: t.capacity - used[t.name] for t in self._machine.describe(0).tiers}

    def _store(self, page: Value, tier: str) -> None:
        assert page.storage is not None
        backing = self._machine.backings[tier]
        copy = backing.reserve(page.nbytes)
        with settings.bare():
            backing.store([(page.storage, copy)]).wait()
        page.copy = copy

    def tier_with_room(self, nbytes: int) -> str | None:
        size = whole_blocks(nbytes)
        return next((name for name, room in self._room().items() if room >= size), None)

    def write(self, page: Value, parts: Iterable[Tensor]) -> None:
        """Gives a new page its bytes, part by part. It is in memory only if no tier has room."""
        tier, start = self.tier_with_room(page.nbytes), 0
        if tier is None:
            page.storage = new_storage(page.nbytes, page.device)
            for part in parts:
                as_bytes(page.storage)[start : (start := start + len(part))] = part
            return
        backing = self._machine.backings[tier]
        copy = backing.reserve(page.nbytes)
        left = nothing = as_bytes(new_storage(0, page.device))
        for part in parts:
            data = part.to(page.device, copy=not len(left))
            data = torch.cat([left, data]) if len(left) else data
            # A write starts at a block.
            count = len(data) if start + len(data) == page.nbytes else len(data) // BLOCK * BLOCK
            backing.store([(storage_of(data), copy.part(start, count))]).wait()
            start, left = start + count, data[count:].clone() if count < len(data) else nothing
        page.copy = copy

    def read(self, page: Value) -> UntypedStorage:
        """Returns a private copy of a page, laid out as its tensors are."""
        with settings.bare():
            twin = Value(page.nbytes, page.kind, page.layout, page.site)
            twin.actual, twin.storage = page.actual, self.read_part(page, 0, page.nbytes)
            return twin.as_predicted()

    def read_part(self, page: Value, start: int, nbytes: int) -> UntypedStorage:
        with settings.bare():
            if page.storage is not None:
                return cloned(page.storage[start : start + nbytes])
            storage = new_storage(nbytes, page.device)
            backing = self._machine.backings[page.copy.tier]
            backing.load([(storage, page.copy.part(start, nbytes))]).wait()
            return storage

    def lend(self, page: Value) -> Copy | None:
        """Returns a page's copy for another `Machine` to read, if it has one in a file."""
        if page.actual or not page.copy:
            return None
        if isinstance(disk := self._machine.backings[page.copy.tier], Disk):
            return disk.lent(page.copy)
        return page.copy if page.copy.tier == FILES else None

    def in_blocks(self, page: Value) -> Blocks:
        """Returns a page's stored copy as blocks, for a tile loop to stream."""
        tier, layout = page.copy.tier, page.layout
        kind = tuple(layout.shape), layout.dtype, layout.device
        return Blocks(tier, self._machine.backings[tier], *kind).lay_over(page.copy, _order(layout))

    def settle(self) -> None:
        """Gives each page that a loop has written an ordinary copy, which any plan can use."""
        for page in (slot.value for slot in self._tape.pages()):
            if page.blocks is not None:
                with settings.bare():
                    page.copy, page.blocks = page.blocks.as_copy(_order(page.layout)), None


def _read_parts(machine: Machine, copy: Copy, starts: list[int], size: int) -> UntypedStorage:
    pieces = [it for at, start in enumerate(starts) for it in copy.run(start, size, at * size)]
    storage = allocate(len(starts) * size, machine.device)
    parts = Copy(copy.tier, pieces, origin=copy.origin)
    machine.backings[copy.tier].load([(storage, parts)]).wait()
    return storage


def places_of_pages(tape: Tape) -> list[Place]:
    pages = (slot.value for slot in tape.pages())
    return [Place(it.nbytes, it.storage is not None, it.copy and it.copy.tier) for it in pages]


def _order(layout: Layout) -> list[int]:
    return axis_order(torch.empty_strided(layout.shape, layout.stride, device="meta"))
