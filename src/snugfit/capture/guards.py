"""Protects recorded kernels from changes to the user's tensors that no op of the recording makes.

A kernel runs after the Python that asked for it, and may run again in the backward pass. In
between, numpy may write to memory that it shares, and between two calls anything may. So while the
user's code has control, what the kernels read is watched, and copied as far as the budget has room.
A region that turns out to have changed is replaced by its copy, which plans then move like an
activation. With no copy, a step that needs the old bytes is refused.
"""

from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor, UntypedStorage

from snugfit._torch import settings
from snugfit.capture import gathered
from snugfit.capture.kernel import Kernel, describe_site
from snugfit.capture.operators import leaves, mapped
from snugfit.capture.regions import Fingerprint, Region, WriteFlag, are_equal, region_of
from snugfit.capture.tensors import Layout, has_data
from snugfit.capture.values import Ref, Value
from snugfit.errors import UnsupportedError
from snugfit.graph import Kind
from snugfit.units import MiB, format_bytes

Key = tuple[Value, Region]


class Space(Protocol):
    """The memory and the slower tiers in which guards keep their copies."""

    def room(self) -> int:
        """Returns the bytes of the budget that are free."""

    def capacity(self) -> int:
        """Returns the bytes that a plan may fill."""

    def store(self, values: list[Value]) -> None:
        """Moves values to slower tiers, as far as those have room."""

    def store_parts(self, value: Value, parts: Iterable[Tensor]) -> None:
        """Gives a value that has no bytes yet a copy in a slower tier, if one has room."""


def is_small(region: Region) -> bool:
    """Returns whether a region is cheap to compare and to copy."""
    return region.nbytes <= MiB


def is_always_copied(value: Value, region: Region, storage: UntypedStorage) -> bool:
    """Returns whether it is a small numpy input, always copied since any thread may change it."""
    return value.kind is Kind.INPUT and not storage.resizable() and is_small(region)


@dataclass(slots=True, eq=False)
class Guard:
    value: Value
    region: Region
    storage: UntypedStorage
    is_shared: bool  # it can change during a recording too
    fingerprint: Fingerprint | None = None
    flag: WriteFlag | None = None
    copy: Value | None = None

    @property
    def applies(self) -> bool:
        """Whether the value is still the user's, and no kernel has overwritten it."""
        return self.value.external and self.value.storage is self.storage

    @property
    def keeps_copy(self) -> bool:
        return bool(self.copy) and is_always_copied(self.value, self.region, self.storage)

    def has_changed(self) -> bool:
        if not self.applies or (self.flag and not self.flag.is_raised):
            return False
        if self.fingerprint is None or self.storage.nbytes() < self.region.stop:
            return True
        return not are_equal(self.fingerprint, self.region.fingerprint(self.storage))

    def changed_during_replay(self) -> bool:
        """Returns whether another thread refilled a host input while a kernel read it."""
        self.lower_flag()
        is_on_host = self.storage.device.type == "cpu"
        return is_on_host and self.value.kind is Kind.INPUT and self.has_changed()

    def lower_flag(self) -> None:
        """Resets the write flag after a read: some kernels ask for an address as if to write."""
        if self.flag and self.flag.is_raised:
            self.flag = WriteFlag.on(self.storage)

    def copy_on(self, storage: UntypedStorage | None) -> Value:
        nbytes = self.region.nbytes
        layout = Layout(torch.uint8, torch.Size([nbytes]), (1,), 0, self.storage.device)
        copy = Value(nbytes, Kind.ACTIVATION, layout, self.value.site)
        copy.storage = storage
        return copy


class Guards:
    CHEAP_TO_STORE = 4 * MiB  # in all, of what may never change

    def __init__(self, kernels: Callable[[], list[Kernel]]) -> None:
        self._kernels = kernels
        self.space: Space | None = None  # None where kernels never run
        self._guards: dict[Key, Guard] = {}
        self._replaced = 0  # how many regions have been, ever
        self._is_refilled = False  # a copied region has changed since the last recording ended
        self._cannot_gather = False  # memory is too full for a copy of a scattered region
        self._uncopied: list[Guard] = []
        self._unchecked: list[tuple[Kernel, Guard]] = []  # on an accelerator, in a backward pass
        self._room: int | None = None  # that is left for copies; None until it is asked for
        self._allowance = self.CHEAP_TO_STORE  # that is left for copies in slower tiers
        self.snapshots: set[Value] = set()  # copies that kernels now read

    def __bool__(self) -> bool:
        return bool(self._guards)

    def __iter__(self) -> Iterator[Guard]:
        return iter(self._guards.values())

    def keep_copies_in(self, space: Space) -> None:
        self.space = space

    def copies(self) -> Iterator[Value]:
        return (guard.copy for guard in self._guards.values() if guard.copy)

    def watch(self, ref: Ref, with_copy: bool) -> bool:
        """Watches shared memory that a newly recorded kernel reads. Returns False if a copy is
        wanted and has no room."""
        value, region = ref.value, region_of(ref.layout)
        if not (self.space and region.stop and value.storage is not None):
            return True
        if guard := self._guards.get((value, region)):
            self._check([guard])
        if not (guard := self._guards.get((value, region))):
            guard = self._add(value, region, is_shared=True)
        if guard and (with_copy or is_small(region)):
            if not self._copy(guard) and region.scattered and region.nbytes > (self._room or 0):
                self._cannot_gather = True  # which it would have to, on its way to a slower tier
                return False
            self._copy_all([guard])
            return bool(guard.copy)
        return True

    def can_make_room(self, nbytes: int) -> bool:
        """Returns whether a buffer is being refilled, and a flush would let its earlier copies make
        way for one of `nbytes`."""
        self._check([guard for guard in self._guards.values() if guard.copy])
        return bool(
            self.space
            and (self._is_refilled or self._cannot_gather)
            and 3 * nbytes <= self.space.capacity()
        )

    def grant(self, nbytes: int) -> None:
        """Notes that a plan has left `nbytes` free for copies."""
        self._room = max(self._room or 0, nbytes)

    def take_room(self, nbytes: int) -> None:
        """Notes that an op which no plan knows of has taken `nbytes` of the room for copies."""
        if self._room is not None:
            self._room -= nbytes

    def forget_room(self) -> None:
        """Has the room for copies be found again, since memory has been freed."""
        self._room = None

    def watch_recipes(self, values: set[Value]) -> list[Guard]:
        """Watches what the kernels so far have read of these values, which are shared."""
        keys = self._read_by_recipes(values) if values else ()
        guards = (self._guards.get(key) or self._add(*key, is_shared=True) for key in keys)
        return list(filter(None, guards))

    def watch_readers(self, value: Value) -> None:
        """Copies what kernels have read of a value, before Python gets its memory."""
        self._copy_all(self.watch_recipes({value}), unsaved={value})

    def detach_readers(self, value: Value) -> None:
        """Like `watch_readers`, but copies that are small for the budget are used from now on.
        That needs no comparison, for which the host would wait."""
        self.watch_readers(value)
        most = self.space.capacity() // 16 if self.space else 0
        own = (guard for guard in self._guards.values() if guard.value is value)
        self.replace([guard for guard in own if guard.copy and guard.copy.nbytes <= most])

    def check_value(self, value: Value) -> None:
        if self._guards:
            self._check([guard for guard in self._guards.values() if guard.value is value])

    def before_running(self, thoroughly: bool) -> None:
        """Replaces changed regions by their copies, and frees other copies. Unless `thoroughly`, it
        defers large weights that no pending kernel reads, as sync points may be many."""
        if self._guards:
            self.replace([g for g in self._guards.values() if g.applies and g.keeps_copy])
            waiting = {v for kernel in self._kernels() if not kernel.done for v in kernel.reads}
            self._check(
                guard
                for guard in self._guards.values()
                if thoroughly
                or guard.value in waiting
                or guard.value.kind is not Kind.WEIGHT
                or is_small(guard.region)
                or guard.copy
            )
        for guard in self._guards.values():
            guard.copy = None
        self._is_refilled &= not thoroughly
        self._cannot_gather = False
        self._room, self._allowance = None, self.CHEAP_TO_STORE

    def after_running(self, needed: Container[Value], unsaved: Container[Value]) -> None:
        """Copies what is `needed` to recompute a tensor that is no longer kept."""
        self._room = None
        guards = [g for g in self._guards.values() if g.value in needed and g.applies]
        self._copy_all(guards, unsaved)

    def _copy_all(self, guards: list[Guard], unsaved: Container[Value] = ()) -> None:
        guards.sort(key=lambda guard: guard.region.nbytes)
        self.store_some([guard for guard in guards if not self._copy(guard)], unsaved)

    def store_some(self, lacking: list[Guard], unsaved: Container[Value]) -> None:
        """Copies a few small regions to a slower tier, and those that are `unsaved` by autograd,
        which the user is free to change. The smallest have to come first."""
        if not (lacking and self.space):
            return
        chosen = []
        for guard in lacking:
            nbytes = guard.region.nbytes
            if is_cheap := nbytes <= self._allowance:
                self._allowance -= nbytes
            if is_cheap or (guard.value in unsaved and 2 * nbytes <= self.space.capacity()):
                chosen.append(guard)
        self._store(chosen)

    def _store(self, guards: list[Guard]) -> None:
        for guard in guards:
            with settings.bare():
                if self.space and (guard.fingerprint is None or not guard.has_changed()):
                    region, copy = guard.region, guard.copy_on(None)
                    if region.scattered:
                        self.space.store_parts(copy, region.gathered(guard.storage))
                    else:
                        copy.storage = region.within(guard.storage)
                        self.space.store([copy])
                    guard.copy = copy if copy.copy else None

    def pause(
        self, current: Container[Value], needed: Container[Value], unsaved: Container[Value]
    ) -> None:
        """Starts watching the `current` values of the user's tensors, as the user gets control."""
        self._unchecked = []
        keys = [key for key in self._read_by_recipes(current) if key not in self._guards]
        added = [guard for key in keys if (guard := self._add(*key, is_shared=False))]
        self.after_running(needed, unsaved)
        self._uncopied = [g for g in self._guards.values() if g.value in needed and not g.copy]
        with settings.bare():
            for guard in added:
                # A comparison on an accelerator makes the host wait, and a flag nearly always
                # spares that. On a CPU, a flag would miss an array that DLPack has made.
                if guard.storage.device.type != "cpu":
                    guard.flag = WriteFlag.on(guard.storage)
                if not guard.flag or (guard.value in needed and not guard.copy):
                    guard.fingerprint = guard.region.fingerprint(guard.storage)
                    guard.lower_flag()  # a kernel that only reads may raise it too

    def resume(
        self, needed: Container[Value], replays: Callable[[], Iterable[Kernel]] | None
    ) -> bool:
        """Ends a pause. Returns whether anything has changed.

        `replays` is given as an unrecorded backward pass begins, and says what its plan recomputes.
        """
        self._uncopied, count = [], self._replaced
        self.before_running(thoroughly=True)
        # A hook or a thread may still change something in the middle of a backward pass. A CPU
        # compares before each replay. An accelerator does if a flag is raised, since the host has
        # to wait for that, and only in an unrecorded pass: a recorder sees what hooks do.
        for kernel in self._kernels() if self._guards else ():
            kernel.guards = []
            for guard in filter(None, map(self._guards.get, _regions_read(kernel))):
                if guard.storage.device.type == "cpu":
                    kernel.guards.append(guard)
                elif replays:
                    self._unchecked.append((kernel, guard))
        self._guards = {key: guard for key, guard in self._guards.items() if guard.is_shared}
        if replays and self._unchecked:
            planned = set(replays())
            self._check_replays(lambda kernel, guard: kernel in planned or guard.value in needed)
        return self._replaced > count

    def hand_over(
        self,
        current: Container[Value],
        needed: Container[Value],
        unsaved: Container[Value],
        earlier: Mapping[Key, Guard],
        room: int,
    ) -> list[Guard]:
        """Returns guards for kernels that leave the tape, and stay armed until those come back.

        `earlier` ones are shared if they still hold. Copies take no more than `room`, except for
        those of `unsaved` tensors that no tier has taken.
        """
        shared, self._guards = {key for key, it in self._guards.items() if it.is_shared}, {}
        with settings.bare():
            for key in self._read_by_recipes(current):
                if (guard := earlier.get(key)) and not guard.has_changed():
                    self._guards[key] = guard
                elif guard := self._add(*key, is_shared=True):
                    guard.is_shared = key in shared
                    if not (guard.is_shared or guard.storage.device.type == "cpu"):
                        guard.flag = WriteFlag.on(guard.storage)
                if guard:
                    guard.lower_flag()
        guards, self._guards = list(self._guards.values()), {}
        self._room = min(room, self.space.room()) if self.space else 0
        self._copy_all([it for it in guards if it.value in needed], unsaved)
        self._room = None
        for guard in guards:
            if guard.value in needed and guard.value in unsaved:  # the user is free to change it
                self._copy(guard)
        self._room, self._unchecked = None, []
        return guards

    def copy_for_now(self, guards: list[Guard]) -> list[Guard]:
        """Copies what guards that were handed over watch, in a pause. Returns those with copies."""
        changed = changed_among(guards)
        guards = [guard for guard in guards if guard not in changed]
        for guard in sorted(guards, key=lambda guard: guard.region.nbytes):
            own = self._guards.get((guard.value, guard.region))
            guard.copy = own.copy if own else None
            self._copy(guard)
        return [guard for guard in guards if guard.copy]

    def take_back(self, groups: list[tuple[list[Guard], list[Kernel]]]) -> None:
        """Takes over from `hand_over`, for these kernels, before they are on the tape again."""
        self._check(self._guards.values())
        changed = set(changed_among({guard for guards, _ in groups for guard in guards}))
        for guards, kernels in groups:
            self.replace([guard for guard in guards if guard in changed], kernels)
            for guard in (guard for guard in guards if guard not in changed):
                self._guards.setdefault((guard.value, guard.region), guard)

    def before_planning(self) -> None:
        """Limits what a new plan in a backward pass may recompute to what is known unchanged."""
        for kernel, guard in self._unchecked:
            if guard.fingerprint is None and guard.has_changed():
                kernel.replayable = False
        self._check_replays(lambda kernel, _: kernel.replayable)

    def _check_replays(self, is_chosen: Callable[[Kernel, Guard], bool]) -> None:
        """Takes checksums, since a flag cannot tell a write from a mere look at an address."""
        pairs, self._unchecked, summed = self._unchecked, [], []
        with settings.bare():
            for kernel, guard in pairs:
                if not is_chosen(kernel, guard):
                    self._unchecked.append((kernel, guard))
                elif guard.applies and guard.value in kernel.reads:
                    kernel.guards.append(guard)
                    if guard.fingerprint is None:
                        guard.fingerprint = guard.region.fingerprint(guard.storage)
                        summed.append(guard)
            for guard in summed:
                guard.lower_flag()

    @property
    def lacks_copies(self) -> bool:
        """Whether this pause has no copy of something that would be needed if it changed."""
        return bool(self._uncopied)

    def store_copies(self, storages: Container[int]) -> None:
        """Stores copies of storages that are about to change during a pause."""
        self._store([g for g in self._uncopied if g.value.key in storages and not g.copy])

    def refuse_if_changed(self, values: Container[Value]) -> None:
        """Raises if another thread changed any of `values` while kernels ran."""
        with settings.bare():
            if any(g.value in values and g.has_changed() for g in self._guards.values()):
                raise UnsupportedError(
                    "Another thread changed an input, through numpy or another alias, while the "
                    "backward pass recomputed tensors from it. Let that thread fill a new array."
                )

    def keep_page(self, page: Value) -> None:
        """Snapshots a page that is about to be overwritten, for kernels that will read it again."""
        if self.space and not page.copy and page.storage is not None:
            self.space.store([page])
        if page.copy:
            twin = Value(page.nbytes, Kind.ACTIVATION, page.layout, page.site)
            twin.copy, twin.actual = page.copy, page.actual
            done = [kernel for kernel in self._kernels() if kernel.done]
            redirect(done, {page}, lambda ref: ref._replace(value=twin))
            self.snapshots.add(twin)

    def drop_snapshots(self) -> None:
        for snapshot in self.snapshots:
            snapshot.storage = snapshot.copy = None
        self.snapshots = set()

    def keep_only(self, values: set[Value]) -> None:
        self.snapshots &= values
        kernels = set(self._kernels() if self._unchecked else ())
        self._unchecked = [pair for pair in self._unchecked if pair[0] in kernels]
        self._uncopied = [guard for guard in self._uncopied if guard.value in values]
        self._guards = {k: g for k, g in self._guards.items() if g.value in values and g.applies}

    def _add(self, value: Value, region: Region, is_shared: bool) -> Guard | None:
        storage = value.storage
        if not self.space or storage is None or storage.nbytes() < region.stop:
            return None
        if storage.device.type == "cpu" and not has_data(storage):
            return None
        guard = self._guards[value, region] = Guard(value, region, storage, is_shared)
        if is_shared:
            with settings.bare():
                guard.fingerprint = region.fingerprint(storage)
        return guard

    def _copy(self, guard: Guard) -> bool:
        if guard.copy or not self.space:
            return bool(guard.copy)
        if self._room is None:
            self._room = self.space.room()
        nbytes = guard.region.nbytes
        # A scattered region is gathered in memory on its way to a tier, so room is left for one.
        if nbytes * (2 if guard.region.scattered else 1) > self._room:
            return False
        self._room -= nbytes
        with settings.bare():
            guard.copy = guard.copy_on(guard.region.copy(guard.storage))
        return True

    def _read_by_recipes(self, values: Container[Value]) -> list[Key]:
        kernels = (kernel for kernel in self._kernels() if kernel.replayable)
        keys = (key for kernel in kernels for key in _regions_read(kernel))
        return [key for key in dict.fromkeys(keys) if key[0] in values and key[1].stop]

    def _check(self, guards: Iterable[Guard]) -> None:
        changed = changed_among(guards)
        self._is_refilled |= any(guard.copy for guard in changed)
        self.replace(changed)

    def replace(self, guards: list[Guard], kernels: list[Kernel] | None = None) -> None:
        """Makes kernels, by default all, read the copies of these regions in their place."""
        if not guards:
            return
        self._replaced += len(guards)
        by_key = {(guard.value, guard.region): guard for guard in guards}
        if kernels is None:
            kernels = self._kernels()
            for key in by_key:
                self._guards.pop(key, None)
        lost: dict[Value, Value] = {}
        for guard in guards:
            if guard.copy:
                self.snapshots.add(guard.copy)
            else:
                old = guard.value
                lost[old] = Value(old.nbytes, old.kind, old.layout, old.site, old.key)
                lost[old].gone = True

        def replaced(ref: Ref) -> Ref:
            if not (guard := by_key.get((ref.value, region_of(ref.layout)))):
                return ref
            if guard.copy:
                return Ref(guard.copy, guard.region.in_copy(ref.layout))
            return Ref(lost[ref.value], ref.layout)

        redirect(kernels, {guard.value for guard in guards}, replaced)
        for kernel in kernels if lost else ():
            if not kernel.done and (gone := set(lost.values()).intersection(kernel.reads)):
                raise UnsupportedError(
                    f"A tensor that {describe_site(kernel.site)} reads was changed through numpy "
                    "or another alias before that layer's kernel had run, and the budget has no "
                    f"room for a copy of its {format_bytes(gone.pop().nbytes)}. Use a new array "
                    "for the new values, or raise the budget."
                )


def changed_among(guards: Iterable[Guard]) -> list[Guard]:
    with settings.bare():
        return [guard for guard in guards if guard.has_changed()]


def _regions_read(kernel: Kernel) -> Iterator[Key]:
    """Yields the regions of the user's tensors that a kernel reads."""
    if any(value.external for value in kernel.reads):
        for ref in leaves([kernel.args, *kernel.kwargs.values()]):
            is_external = isinstance(ref, Ref) and ref.value.external
            if is_external and ref.value.key not in gathered.storages:  # their shards are guarded
                yield ref.value, region_of(ref.layout)


def redirect(kernels: list[Kernel], values: set[Value], replaced: Callable[[Ref], Ref]) -> None:
    """Replaces the arguments that are views of `values`, except where a kernel writes to them."""
    for kernel in kernels:
        if values.isdisjoint(kernel.reads):
            continue
        targets = {change.old for change in kernel.changes}

        def each(ref: Ref) -> Ref:
            return replaced(ref) if ref.value in values and ref.value not in targets else ref  # noqa: B023

        kernel.args = mapped(each, Ref, kernel.args)
        kernel.kwargs = {name: mapped(each, Ref, item) for name, item in kernel.kwargs.items()}
        refs = leaves([kernel.args, *kernel.kwargs.values()])
        kernel.reads = list(dict.fromkeys(ref.value for ref in refs if isinstance(ref, Ref)))
        kernel.guards = []
        if kernel.parts:
            kernel.parts = None
