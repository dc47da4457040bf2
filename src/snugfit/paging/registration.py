"""Registers pages, from real tensors, placeholders, files and another owner's pages."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor, UntypedStorage

from snugfit import system
from snugfit._torch.tensors import base_of, key_of, storage_key, storage_of, storage_users
from snugfit.capture import adoption, aliases, paged
from snugfit.capture.paged_parts import watch_wrappers
from snugfit.capture.regions import region_of
from snugfit.capture.sharing import may_be_exported
from snugfit.capture.tensors import Layout, cloned, has_data, tensors_on
from snugfit.capture.values import Slot, Value
from snugfit.engine.driver import Driver
from snugfit.engine.footprint import Footprint
from snugfit.graph import Kind, Site
from snugfit.paging.offload_policy import OffloadPolicy, is_large
from snugfit.paging.pages import Pages
from snugfit.runtime.extents import Copy
from snugfit.runtime.transfers import as_bytes
from snugfit.units import MiB

Groups = dict[int, list[Tensor]]  # by storage
_UNEXAMINED = 64 * MiB  # of assigned tensors that may have aliases, before those are looked for
Read = Callable[[int, int], UntypedStorage]  # from a start, and a number of bytes
_PART = 8 * MiB
_FLAT_AT_ONCE = 4  # a storage of several weights is split unless this many of it would fit


class Registration:
    def __init__(
        self, driver: Driver, footprint: Footprint, policy: OffloadPolicy, pages: Pages
    ) -> None:
        self._driver, self._footprint, self._policy, self._pages = driver, footprint, policy, pages
        self._tape = driver.tape
        self.on_adoption: Callable[[], None] = lambda: None
        self._unexamined = 0

    def report_adoptions_to(self, callback: Callable[[], None]) -> None:
        self.on_adoption = callback

    def adopt_all(self) -> None:
        """Pages each large weight, gradient and state tensor that is not yet this owner's page."""
        groups: Groups = defaultdict(list)
        sites, known = self._footprint.standing(), len(self._tape.slots)
        watch_wrappers(sites, self._pages)
        self._pages.given.review(filter(paged.can_be_paged, sites), self._tape.storage_references)
        for tensor in filter(paged.can_be_paged, sites):
            is_own = paged.owner_of(tensor) is self._pages and self._tape.page_of(tensor)
            if not (is_own or storage_key(tensor) in aliases.unpaged):
                groups[storage_key(tensor)].append(tensor)
        others = {paged.owner_of(tensors[0]) for tensors in groups.values()}
        views, self._unexamined = self._other_views(groups, sites), 0
        for key, tensors in groups.items():
            self._adopt_with_views(tensors, views.get(key, []), sites)
        self.on_adoption()
        if len(self._tape.slots) > known:
            system.trim_heap()
        for other in others - {self._pages}:
            if isinstance(other, Pages):
                other.tape.prune()

    def take(self, *tensors: Tensor, has_no_alias: bool = False) -> None:
        """Pages tensors that share a storage. The search for aliases is slow, so tensors that may
        have one are deferred and searched for in a batch."""
        with self._pages.idle():
            if not (self._tape.is_paging and all(map(paged.can_be_paged, tensors))):
                return
            # A lone tensor is a gradient that has been assigned.
            if has_no_alias or not self._may_have_aliases(tensors, {*tensors[: len(tensors) == 1]}):
                largest, *views = sorted(tensors, key=lambda tensor: -tensor.nbytes)
                self._adopt_with_views([largest], views, {})
                return
            self._unexamined += tensors[0].nbytes
            if self._unexamined > max(_UNEXAMINED, self._driver.planning.capacity // 4):
                self.adopt_all()

    def take_all_from(self, other: Pages) -> None:
        """Takes another owner's pages, such as the state of an earlier `fit`'s optimizer."""
        with self._pages.idle():
            for slot in other.tape.pages() if self._tape.is_paging else ():
                if tensors := slot.placeholders():
                    self._adopt_from(tensors, other, slot.value.site)
            other.tape.prune()

    def paged_copy(self, tensor: Tensor) -> Tensor:
        """Returns a paged copy on this device of a large, unpaged tensor; else the tensor."""
        with self._pages.idle():
            if paged.owner_of(tensor) or not is_large(tensor):
                return tensor
            if tensor.device != self._tape.device and storage_of(tensor).nbytes() == tensor.nbytes:
                self._page_of_data([copy := tensor.detach()], storage_of(tensor), Site())
                return copy
            self._driver.make_room(tensor.nbytes)
            copy = tensor.to(self._tape.device, copy=True)
            system.let_go(storage_of(tensor))
            self._adopt([copy], Site())
            return copy

    def claim_all(self) -> None:
        """Makes the gradients and state that are being recorded pages from the start."""
        standing = self._footprint.standing() if self._tape.is_paging else {}
        watch_wrappers(standing, self._pages)
        for tensor in standing:
            self.claim(tensor)

    def claim(self, tensor: Tensor) -> None:
        slot = self._tape.slots.get(storage_key(tensor)) if paged.can_be_paged(tensor) else None
        is_new = slot and slot.anchor is not None and not (slot.is_page and paged.owner_of(tensor))
        if slot and is_new and self._policy.is_pageable(tensor):
            adoption.claim(slot)
            slot.tensors.append(weakref.ref(tensor))
            self._pages.own([tensor])

    def page_from(
        self, tensors: Sequence[Tensor], nbytes: int, copy: Copy | None, site: Site
    ) -> Slot:
        """Makes `tensors` views of one page, whose bytes are in the file copy `copy`, if any."""
        self._tape.set_paging(True)
        if slot := self._tape.page_of(tensors[0]):
            adoption.refill(slot)
            torch.autograd.graph.increment_version(tensors)
        else:
            for tensor in tensors:
                paged.disown(tensor)
            slot = adoption.blank_page(self._tape, tensors, nbytes, site)
        self._pages.own(tensors)
        if copy:
            self._driver.machine.open_files()
            slot.value.copy = copy
        return slot

    def _may_have_aliases(self, tensors: Sequence[Tensor], gradients: set[Tensor]) -> bool:
        storage = storage_of(tensors[0])
        if self._policy.is_dry or not (self._policy.is_pageable(tensors[0]) and has_data(storage)):
            return False
        has_others = storage_users(key_of(storage)) > len(tensors) + 1
        is_exported = any(may_be_exported(tensor, tensor in gradients) for tensor in tensors)
        return has_others or is_exported or not storage.resizable()

    def _other_views(self, groups: Groups, standing: Iterable[Tensor]) -> Groups:
        """Finds other tensors on these storages, such as a `state_dict`, which have to be paged
        too. A storage that an array shares cannot be paged, and is noted as such."""
        gradients = {t.grad for t in standing if t.is_leaf and t.grad is not None}
        keys = {key for key, group in groups.items() if self._may_have_aliases(group, gradients)}
        if not keys:
            return {}
        reachable, found, views = aliases.reachable(), tensors_on(keys), Groups()
        for key in keys:
            storage, known = storage_of(groups[key][0]), set(groups[key])
            others = [tensor for tensor in found[key] if tensor not in known]
            holders: list[object] = [t for t in others if t.is_inference()]
            if storage.device.type == "cpu":
                holders += reachable.arrays_on(storage)
            if not storage.resizable():  # an array that was not found still holds its tensor
                seen = reachable.tensors | {id(base_of(tensor)) for tensor in found[key]}
                holders += [t for t in others if id(t) not in seen]
            for holder in holders if storage.device == self._tape.device else ():
                aliases.unpaged.add(storage, holder)
            views[key] = [t for t in others if paged.can_be_paged(t) and not t.is_inference()]
        return views

    def _adopt_with_views(
        self, tensors: list[Tensor], views: list[Tensor], sites: Mapping[Tensor, Site]
    ) -> None:
        storage = storage_of(tensors[0])
        if key_of(storage) in aliases.unpaged or key_of(storage) in aliases.addressed:
            return
        is_huge = storage.nbytes() > self._driver.planning.capacity // _FLAT_AT_ONCE
        may_split = is_huge and has_data(storage) and not self._policy.is_dry
        if not (may_split and _lie_apart(tensors, storage.nbytes())):
            self._adopt([*tensors, *views], sites.get(tensors[0], Site()))
            return
        # Weights that lie side by side in one storage would make one page, too large to load.
        saved = {saved.tensor for saved in self._tape.saved_externals}
        parts = {tensor: [tensor] for tensor in tensors}
        for view in (view for view in views if view not in saved):
            if (whole := next((t for t in tensors if _contains(t, view)), None)) is None:
                aliases.unpaged.add(storage, view)  # the flat vector itself
                return
            parts[whole].append(view)
        for tensor, part in parts.items():
            start, stop, _ = region_of(Layout.of(tensor))
            data = cloned(storage[start:stop])
            for view in part:
                layout = Layout.of(view)
                view.data = layout._replace(offset=layout.offset - start // view.itemsize).on(data)
            self._adopt(part, sites.get(tensor, Site()))

    def _adopt(self, tensors: Sequence[Tensor], site: Site) -> None:
        first, data = tensors[0], storage_of(tensors[0])
        if known := self._tape.page_of(first):
            known.tensors += map(weakref.ref, tensors)
            self._pages.own(tensors)
        elif isinstance(owner := paged.owner_of(first), Pages) and owner.tape.page_of(first):
            self._adopt_from(tensors, owner, site)
        elif not (self._policy.is_pageable(first) and (self._policy.is_dry or has_data(data))):
            return
        elif first.device != self._tape.device:
            self._page_of_data(tensors, data, site)
        elif slot := adoption.adopt(self._tape, tensors, site):
            self._pages.own(tensors)
            if not self._policy.is_dry:  # or all are evicted at once, later
                self._evict(slot, data)

    def _adopt_from(self, tensors: Sequence[Tensor], owner: Pages, site: Site) -> None:
        with owner.idle():
            theirs = owner.tape.page_of(tensors[0])
            assert theirs
            views = (t for t in theirs.placeholders() if owner.tape.page_of(t) is theirs)
            tensors = list(dict.fromkeys((*tensors, *views)))
            if copy := owner.page_store.lend(theirs.value):
                self.page_from(tensors, theirs.value.nbytes, copy, site)
            elif theirs.value.actual:
                self._page_of_data(tensors, owner.page_store.read(theirs.value), site)
            else:
                read = partial(owner.page_store.read_part, theirs.value)
                self._page_in_parts(tensors, theirs.value.nbytes, read, site)
            theirs.tensors = []

    def _page_of_data(self, tensors: Sequence[Tensor], data: UntypedStorage, site: Site) -> None:
        self._page_in_parts(tensors, data.nbytes(), lambda at, n: data[at : at + n], site)
        system.let_go(data)

    def _page_in_parts(
        self, tensors: Sequence[Tensor], nbytes: int, read: Read, site: Site
    ) -> None:
        """Copies a page to a tier in small parts, since it may be larger than the device."""
        page = Value(nbytes, Kind.PAGED, Layout.of(tensors[0])._replace(device=self._tape.device))
        parts = (as_bytes(read(at, min(_PART, nbytes - at))) for at in range(0, nbytes, _PART))
        self._driver.page_store.write(page, parts)
        value = self.page_from(tensors, nbytes, None, site).value
        value.storage, value.copy = page.storage, page.copy
        self._driver.tracker.stats.count(offloaded=nbytes * bool(page.copy))

    def _evict(self, slot: Slot, source: UntypedStorage) -> None:
        written = self._driver.page_store.evict(pages=[slot.value])
        self._driver.tracker.stats.count(offloaded=written)
        system.let_go(source)


def _contains(tensor: Tensor, view: Tensor) -> bool:
    outer, inner = region_of(Layout.of(tensor)), region_of(Layout.of(view))
    return outer.start <= inner.start and inner.stop <= outer.stop


def _lie_apart(tensors: list[Tensor], nbytes: int) -> bool:
    """Returns whether each tensor is a small part of their storage, and none overlap."""
    layouts = sorted(map(Layout.of, tensors), key=lambda layout: layout.span)
    are_apart = all(a.span <= b.offset * b.dtype.itemsize for a, b in pairwise(layouts))
    return are_apart and all(2 * layout.nbytes < nbytes for layout in layouts)
