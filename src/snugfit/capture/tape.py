"""Everything recorded that still matters: kernels, storages and derivatives."""

import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage
from torch.multiprocessing.reductions import StorageWeakRef

from snugfit._torch import settings
from snugfit._torch.dispatch import no_torch_function
from snugfit._torch.tensors import key_of, storage_key, storage_of, storage_users, version_of
from snugfit.capture import aliases, gathered, paged, recipes
from snugfit.capture.archive import Archive, ArchivedCalls
from snugfit.capture.backward_pass import seeded
from snugfit.capture.deferred_update import DeferredUpdate
from snugfit.capture.derivatives import Derivative
from snugfit.capture.formulas import Formulas
from snugfit.capture.guards import Guards, changed_among, redirect
from snugfit.capture.kernel import Change, Kernel
from snugfit.capture.lent_pages import LentPages
from snugfit.capture.live_tensors import LiveTensors
from snugfit.capture.prediction import Predictor
from snugfit.capture.stand_in import StandIn
from snugfit.capture.tensors import (
    Layout,
    cloned,
    fill,
    is_ordinary,
    new_storage,
    storages_in,
    tensors_in,
    version_counter_of,
)
from snugfit.capture.tile_kernel import TileKernel
from snugfit.capture.undo_log import UndoLog
from snugfit.capture.values import Saved, Slot, Value
from snugfit.graph import Kind, Site
from snugfit.units import MiB

SMALL = MiB  # a storage that is cheaper to copy or compute than to plan for
# Loads ranges of a copy in a slower tier, by their starts and their common size.
PartReader = Callable[[Any, list[int], int], UntypedStorage]


class SyncPoint(NamedTuple):
    """Why recorded kernels have to run now."""

    name: str
    site: Site = Site()
    reads: tuple[Value, ...] = ()  # these must be in memory
    materialize: tuple[Slot, ...] = ()  # these placeholders become the user's real tensors
    workspace: int = 0
    branches: bool = True  # what the model runs next may depend on its data


class Held(NamedTuple):
    """An input or an output, which counts for as long as the user keeps it."""

    storage: StorageWeakRef
    nbytes: int
    kind: Kind


class Tape:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.weights: dict[int, int] = {}  # the bytes of each storage, by key
        self.held: dict[int, Held] = {}
        self.live = LiveTensors(device)
        self.slots: dict[int, Slot] = {}
        self.kernels: list[Kernel] = []
        self.waits: list[float] = []  # the seconds that compute stood still for a region source
        self._split_regions = 0  # of `torch.compile`, recorded kernel by kernel in this step
        self.saves = 0  # how many `Saved` are alive
        self.saved_externals: weakref.WeakSet[Saved] = weakref.WeakSet()
        self.is_paging = False
        self.read_parts: PartReader | None = None
        self._has_read_parts = False
        self.collectors: set[int] = set()  # externals that a backward pass has only written to
        self.undo_log, self.lent_pages, self.update = UndoLog(), LentPages(), DeferredUpdate()
        self._derivatives: list[weakref.ref[Derivative]] = []
        self._earlier_derivatives = self._derivatives  # from before this call
        self.new_slots: list[Slot] = []
        self._held_earlier: dict[int, Held] = {}  # by steps whose graphs the user has kept
        self._last_outputs: dict[int, Held] = {}
        self.predictor = Predictor()
        self.formulas = Formulas(device, self.predictor)
        self.guards = Guards(lambda: self.kernels)
        self.aliased: set[int] = set()  # storages that may have an alias as this call begins
        self.arrays = aliases.ArraySearch()
        self.exposed: dict[int, StorageWeakRef] = {}  # whose memory Python was given in a call
        self.lent: dict[int, StorageWeakRef] = {}  # real only because some code needed their memory
        self.reclaimed: set[Value] = set()  # activations that were lent, and have no recipe
        self.pinned: set[Value] = set()  # activations that no plan may recompute
        self._sources: set[Value] = set()  # what dropped tensors would be recomputed from
        self.archive = Archive[Held]()
        self._awaited: set[Value] = set()
        self._is_paused = False

    def note_weights(self, weights: dict[int, int]) -> None:
        self.weights = weights

    def note_aliases(self, keys: set[int]) -> None:
        self.aliased = keys

    def replace_kernels(self, kernels: Iterable[Kernel]) -> None:
        """Takes others that do the same: lowered ones, or the same in another order."""
        self.kernels = list(kernels)

    def read_parts_with(self, reader: PartReader) -> None:
        self.read_parts = reader

    def note_partial_read(self) -> None:
        self._has_read_parts = True

    def take_partial_read(self) -> bool:
        found, self._has_read_parts = self._has_read_parts, False
        return found

    def pin(self, values: Iterable[Value]) -> None:
        self.pinned.update(values)

    def must_keep(self, slot: Slot) -> bool:
        """Returns whether recipes start from its value, which has none of its own."""
        return slot.feeds and slot.value in self.pinned

    def set_paging(self, is_on: bool) -> None:
        self.is_paging = is_on

    def note_split_region(self) -> None:
        self._split_regions += 1

    def take_split_regions(self) -> int:
        count, self._split_regions = self._split_regions, 0
        return count

    def count_saves(self, change: int) -> int:
        self.saves += change
        return self.saves

    @contextmanager
    def holding_no_more(self) -> Iterator[None]:
        """The inputs and outputs of what is recorded in this context count only within it."""
        held = dict(self.held)
        try:
            yield
        finally:
            self.held = held

    def pending(self) -> list[Kernel]:
        return [kernel for kernel in self.kernels if not kernel.done]

    def catch_up(self, tensors: Iterable[Tensor] | None = None) -> None:
        """Puts the deferred update of these tensors on the tape, or all that is left of it."""
        if self.update:
            keys = map(storage_key, filter(is_ordinary, tensors or ()))
            self.kernels += self.update.take(None if tensors is None else map(self.slots.get, keys))

    def put_update_first(self) -> int:
        """Moves the whole deferred update ahead of the other waiting kernels. Returns its end."""
        self.catch_up()
        self.update.rewind()
        self.kernels.sort(key=lambda kernel: 0 if kernel.done else 2 - (kernel in self.update))
        return sum(kernel.done or kernel in self.update for kernel in self.kernels)

    def abandon_update(self) -> None:
        self.update.rewind()
        self.kernels = [it for it in self.kernels if it.done or it not in self.update]
        self.update.abandon(self.slots.values())

    @property
    def has_loops(self) -> bool:
        return TileKernel in map(type, self.kernels)

    @property
    def is_tiled(self) -> bool:
        """Whether it holds anything that only a tiled plan can use."""
        if self.has_loops:
            return True
        values = [slot.value for slot in self.slots.values()]
        values += [value for kernel in self.kernels for value in kernel.reads]
        return any(v.blocks is not None or v.relaid or v.shares for v in values)

    @contextmanager
    def set_aside(self) -> Iterator[list[Kernel]]:
        """Yields the list of the kernels that are recorded in this context. None stays on it."""
        kernels, slots, self.kernels = self.kernels, dict(self.slots), []
        try:
            yield self.kernels
        finally:
            self.kernels, self.slots = kernels, slots

    def derivatives(self) -> list[Derivative]:
        """Those whose autograd nodes are alive, in the order that autograd would run them."""
        alive = [found for ref in self._derivatives if (found := ref())]
        return sorted(alive, key=lambda derivative: -derivative.sequence)

    def expected(self) -> list[Derivative]:
        """Those that a backward pass is expected to run."""
        return [node for node in self.derivatives() if not node.spent]

    def add_derivatives(self, derivatives: list[Derivative]) -> None:
        self._derivatives = list(map(weakref.ref, self.derivatives() + derivatives))

    def hold(self, storage: UntypedStorage, kind: Kind, nbytes: int) -> None:
        """Counts `nbytes` more of a storage."""
        if storage.device == self.device:
            key = key_of(storage)
            ref, held, kind = self.held.get(key) or (StorageWeakRef(storage), 0, kind)
            self.held[key] = Held(ref, min(held + nbytes, storage.nbytes()), kind)

    def let_go(self, slots: Iterable[Slot]) -> None:
        for slot in slots:
            self.held.pop(key_of(slot.storage), None)

    def counted(self, value: Value) -> int:
        is_outside = value.key in aliases.unpaged or value.key in gathered.storages
        if value.device != self.device or is_outside:
            return 0
        held = self.held.get(value.key) or self._held_earlier.get(value.key)
        return held.nbytes if held else value.nbytes

    def is_ready(self, tensor: Tensor) -> bool:
        """Whether the tensor itself has its up-to-date data."""
        slot = self.slots.get(storage_key(tensor))
        if not slot:
            return True
        value = slot.value
        return value.external and value.storage is not None and value not in self._awaited

    def await_changes(self, kernel: Kernel) -> None:
        """Has a kernel's changes count as still to come, though a copy of it may run early."""
        self._awaited.update(change.new for change in kernel.changes)

    def stop_awaiting_changes(self) -> None:
        self._awaited = set()

    def slot_of(self, tensor: Tensor) -> Slot:
        key = storage_key(tensor)
        if not (slot := self.slots.get(key) or self.recall(key)):
            storage = storage_of(tensor)
            slot = self.slots[key] = Slot(self._external(storage, Layout.of(tensor)), storage)
            self.new_slots.append(slot)
        if self.update.awaits(slot):
            self.catch_up([tensor])
        if slot.value.external and slot.value.version_counter is None:
            slot.value.version_counter = version_counter_of(tensor)
        return slot

    def _external(self, storage: UntypedStorage, layout: Layout) -> Value:
        key = key_of(storage)
        kind = self.held[key].kind if key in self.held else Kind.INPUT
        value = Value(
            storage.nbytes(), Kind.WEIGHT if key in self.weights else kind, layout, key=key
        )
        value.storage = storage
        return value

    def placeholder(self, value: Value) -> Tensor:
        self.add_placeholder(tensor := value.layout.placeholder(value.nbytes), value)
        return tensor

    def add_placeholder(self, tensor: Tensor, value: Value) -> None:
        slot = self.slots[storage_key(tensor)] = Slot.behind(tensor, value)
        self.new_slots.append(slot)

    def overwrite(self, slot: Slot, site: Site, is_final: bool = False) -> Change:
        """`is_final` if the kernel that does it will never run again."""
        old = slot.value
        if old in self.archive.read:
            self.restore()
        self.guards.check_value(old)
        if slot.is_page and old in self._sources:
            self.guards.keep_page(old)
        must_keep = old in self.pinned
        new = slot.value = Value(old.nbytes, old.kind, old.layout, site, old.key)
        if not old.external:
            change = Change(old, new, snapshot=must_keep)
            if slot.is_page:
                old.gone = True
                self.undo_log.add(slot, change)
            return change
        may_replay = self.saves > 0 or bool(self.kernels and self.kernels[0].done)
        snapshot = old.nbytes <= SMALL or (slot.read and may_replay)
        if is_final and not slot.feeds:  # a bucket of gradients is written many times in a pass
            self.collectors.add(old.key)
            snapshot = old.nbytes <= SMALL and not self.undo_log.has(slot)
        change = Change(old, new, snapshot)
        old.gone, old.version_counter, new.version_counter = (
            not change.snapshot,
            None,
            old.version_counter,
        )
        self.undo_log.add(slot, change)
        return change

    def materialize(self, slot: Slot, keep: bool = False) -> None:
        """Turns a slot's placeholders into real tensors. Its value must be in memory.

        With `keep` they get a copy, since the user may change what later kernels start from.
        """
        assert not self.update.awaits(slot)
        old, data, nbytes = slot.value, slot.value.as_predicted(), slot.storage.nbytes()
        keep = keep or self.must_keep(slot)
        if keep and data is old.storage:
            data = cloned(data)
        if data.nbytes() != nbytes:
            common, spare = min(data.nbytes(), nbytes), data
            data = new_storage(nbytes, old.device)
            data[:common].copy_(spare[:common])
        del self.slots[key_of(slot.storage)]
        old.storage, slot.anchor = old.storage if keep else None, None
        placeholders, slot.deferred = slot.placeholders(), False
        for tensor in placeholders:
            StandIn.unmark(tensor)
            paged.disown(tensor)
        slot.storage = fill(slot.storage, data, placeholders)
        slot.tensors.clear()
        self.hold(slot.storage, Kind.OUTPUT, nbytes)
        slot.value = self._external(slot.storage, old.layout)
        self.slots[key_of(slot.storage)] = slot

    def track(self, tensor: Tensor) -> None:
        """Remembers a new view, if it is a placeholder."""
        slot = self.slots.get(storage_key(tensor))
        if slot and slot.anchor is not None:
            slot.tensors.append(weakref.ref(tensor))

    def lend(self, storage: UntypedStorage) -> None:
        if storage.device == self.device:
            self.lent[key_of(storage)] = StorageWeakRef(storage)

    def reclaim(self) -> None:
        """Makes activations again of the lent storages that only the tape still refers to.

        They have no recipe, since a kernel that the tape has not seen may have written to them.
        """
        renewed: dict[Value, Value] = {}
        for key in list(self.lent):
            slot = self.slots.get(key)
            if not slot or slot.value.storage is not slot.storage:
                continue
            if storage_users(key) > 1 or key in aliases.addressed:
                continue
            old = slot.value
            self.guards.check_value(old)
            new = renewed[old] = Value(old.nbytes, Kind.ACTIVATION, old.layout, old.site)
            new.storage = slot.storage
            with settings.bare(), torch.inference_mode(False):
                slot.anchor = old.layout.placeholder(old.nbytes)
            slot.value, slot.storage = new, storage_of(slot.anchor)
            self.slots[key_of(slot.storage)] = self.slots.pop(key)
            for table in self.held, self.lent, self.exposed:
                table.pop(key, None)
            self.undo_log.forget(slot)
        if renewed:
            redirect(self.kernels, set(renewed), lambda ref: ref._replace(value=renewed[ref.value]))
        self.reclaimed.update(renewed.values())
        for old in renewed:
            old.storage, old.gone = None, True

    def copy_sources(self) -> None:
        """Call this when kernels have run, and the recording goes on."""
        if self.guards or (self.is_paging and self.kernels):
            slots = (slot for slot in self.slots.values() if slot.saves or slot.visible)
            self._sources = recipes.sources(self.kernels, (s for s in slots if not s.is_page))
            self.guards.after_running(self._sources, self.unsaved())

    def pause(self, with_stand_ins: bool) -> None:
        """Call this when the user gets control, who may then change any tensor in any way."""
        if self._is_paused or not (self.kernels or self.archive):
            return
        slots = recipes.awaiting_backward(self.derivatives())
        slots += self.visible() if with_stand_ins else ()
        self._is_paused, self._sources = True, recipes.sources(self.kernels, slots)
        current = {slot.value for slot in self.slots.values() if slot.value.external}
        self.guards.pause(current, self._sources, self.unsaved())
        self.archive.lend(self.guards.copy_for_now(self.archive.uncopied_weights()))

    def resume(self, replays: Callable[[], Iterable[Kernel]] | None = None) -> bool:
        """Ends a pause. Returns whether a tensor has changed that kernels may read again."""
        if not self._is_paused:
            return False
        self._is_paused, has_changed = False, self.guards.resume(self._sources, replays)
        for slot in self.slots.values():  # kernels no longer read what has changed
            _accept_version(slot)
        if changed_among(lent := self.archive.take_lent()):
            self.restore()
            has_changed = True
        for guard in lent:
            guard.copy = None
        return has_changed

    def drop_void_snapshots(self) -> None:
        """They are of no use to a graph whose backward pass autograd is going to refuse."""
        saves = (saved for node in self.derivatives() for saved in node.saved())
        if self.guards.snapshots and any(saved.has_changed for saved in saves):
            self.guards.drop_snapshots()

    def unsaved(self) -> set[Value]:
        """Returns the inputs that autograd has not saved, which the user is free to change."""
        unsaved = (slot.value for slot in self.slots.values() if not slot.saves)
        return {value for value in unsaved if value.external and value.kind is not Kind.WEIGHT}

    def visible(self) -> tuple[Slot, ...]:
        """Returns the slots that Python still has placeholders for, except pages."""
        return tuple(slot for slot in self.slots.values() if not slot.is_page and slot.visible)

    def pages(self) -> list[Slot]:
        slots, paged_kind = self.slots.values() if self.is_paging else (), Kind.PAGED
        return [slot for slot in slots if slot.value.kind is paged_kind and slot.visible]

    def page_of(self, tensor: Tensor | None) -> Slot | None:
        if not self.is_paging or tensor is None or not is_ordinary(tensor):
            return None
        slot = self.slots.get(storage_key(tensor))
        return slot if slot and slot.is_page else None

    def pages_gradient(self, weight: Tensor | None) -> bool:
        """Whether the gradient of a leaf is going to be a page."""
        if not self.is_paging or weight is None or not is_ordinary(weight):
            return False
        return bool(self.page_of(weight)) or storage_key(weight) in aliases.unpaged

    def values(self) -> set[Value]:
        values = {value for kernel in self.kernels for value in (*kernel.reads, *kernel.writes)}
        return values.union((slot.value for slot in self.slots.values()), self.guards.copies())

    def storage_references(self) -> Counter[int]:
        """Counts, by key, how often the tape refers to each storage's Python object."""
        guards = {guard for kernel in self.kernels for guard in kernel.guards}.union(self.guards)
        holders: list[Any] = [*self.values(), *self.slots.values(), *guards]
        return Counter(key_of(it.storage) for it in holders if it.storage is not None)

    def forget_changes(self, slot: Slot) -> None:
        """Keeps a failed call from undoing the writes to a slot, or dropping it."""
        self.undo_log.forget(slot)
        if slot in self.new_slots:
            self.new_slots.remove(slot)

    def old_versions(self, read: Iterable[Value]) -> set[Value]:
        """Returns the copies of overwritten externals: those kept for undoing, and those `read`."""
        return {
            value
            for value in (*self.undo_log.old_values(), *read)
            if value.external and value.storage is not None and key_of(value.storage) != value.key
            if value.device == self.device and value.key not in gathered.storages
        }

    def bytes_of_old_versions(self) -> int:
        """Returns the bytes of those copies which have outlived the kernels that made them."""
        left = self.old_versions(value for kernel in self.kernels for value in kernel.reads)
        left.difference_update(change.old for kernel in self.kernels for change in kernel.changes)
        return sum(value.nbytes for value in left)

    def in_memory(self) -> int:
        """The bytes on the device of all that is on the tape, weights that are no pages aside."""
        here = [v for v in self.values() if v.storage is not None and v.device == self.device]
        externals = {value.key: self.counted(value) for value in here if value.external}
        externals |= {
            key: held.nbytes for key, held in self.held.items() if not held.storage.expired()
        }
        own = sum(value.nbytes for value in here if not value.external)
        own += sum(value.nbytes for value in self.old_versions(here))
        own += self.archive.nbytes
        own += sum(kernel.state_bytes(self.device) for kernel in self.kernels if kernel.draw)
        return own + sum(
            nbytes
            for key, nbytes in externals.items()
            if key not in self.weights and key not in aliases.unpaged
        )

    def end_step(self) -> None:
        """From here on, inputs and outputs that the user keeps are the user's."""
        self.restore()
        self.prune()
        if outputs := {key: held for key, held in self.held.items() if held.kind is Kind.OUTPUT}:
            self._last_outputs = outputs
        earlier = self._held_earlier | self.held
        self._held_earlier = {key: held for key, held in earlier.items() if key in self.slots}
        self.held, self.collectors = {}, set()
        self.undo_log.take_earlier()
        if not self.slots:
            self.lent, self.exposed = {}, {}

    def keeps_spare_outputs(self) -> bool:
        """Whether the user still has a large output that no backward op reads."""
        return any(
            held.kind is Kind.OUTPUT and held.nbytes > SMALL and not held.storage.expired()
            for key, held in self.held.items()
            if not (key in self.slots and self.slots[key].saves)
        )

    def lingering(self) -> int:
        """The bytes of the last step's outputs that the user still has."""
        return sum(
            held.nbytes
            for key, held in self._last_outputs.items()
            if not (held.storage.expired() or key in self.held or key in self.slots)
            if key not in self.live
        )

    def is_weight(self, tensor: Tensor) -> bool:
        """Returns whether it is counted as a weight or a page."""
        key = storage_key(tensor) if is_ordinary(tensor) else None
        return key in self.weights or bool(self.page_of(tensor))

    def is_live(self, tensor: Tensor) -> bool:
        """Returns whether it is among the scope's live tensors."""
        return bool(self.live.nbytes) and is_ordinary(tensor) and storage_key(tensor) in self.live

    def live_elsewhere(self) -> int:
        """The bytes of the scope's live tensors that no plan has a buffer for."""
        tables = self.held.keys(), self.slots.keys(), self.weights.keys()
        return self.live.bytes_besides(*tables, self.archive.external_keys)

    def prune(self) -> None:
        """Forgets what nothing can ask for again. Memory and copies go with their values."""
        live = {slot for slot in self.slots.values() if slot.saves or slot.visible}
        needed = {slot.value for slot in live}
        kept = []

        def may_be_remade(value: Value) -> bool:
            is_settled = value.kind is Kind.PAGED and (value.gone or value.is_kept)
            return value in needed and not (is_settled or value in self.pinned)

        for kernel in reversed(self.kernels):
            if not kernel.done or (kernel.replayable and any(map(may_be_remade, kernel.writes))):
                kept.append(kernel)
                needed.update(kernel.reads)
        self.kernels = kept[::-1]
        self.update.forget_done()
        self.guards.keep_only(needed)
        self._sources &= needed
        self.reclaimed &= needed
        self.pinned &= needed
        if len(live) < len(self.slots):
            read = {value.key for value in needed}
            self.slots = {
                key: slot
                for key, slot in self.slots.items()
                if slot in live or key in read or key in self.archive.keys
            }
        self.new_slots = [slot for slot in self.new_slots if slot.saves or slot.visible]
        self.held = {key: held for key, held in self.held.items() if not held.storage.expired()}
        self.lent = {key: ref for key, ref in self.lent.items() if not ref.expired()}
        self.exposed = {key: ref for key, ref in self.exposed.items() if not ref.expired()}

    def begin_call(self, *inputs: Any) -> None:
        self._earlier_derivatives = self._derivatives
        self.hold_inputs(tensors_in(inputs))
        for slot in self.slots.values():
            self._renew_if_outdated(slot)

    def hold_inputs(self, tensors: Iterable[Tensor]) -> None:
        with no_torch_function():
            for tensor in tensors:
                for storage in storages_in(tensor):
                    slot = self.slots.get(key := key_of(storage)) or self.recall(key)
                    if not slot or slot.value.external:
                        # A batch may be a slice of a whole data set, which is the user's.
                        is_part = is_ordinary(tensor) and key not in self.live
                        own = tensor.nbytes if is_part else storage.nbytes()
                        self.hold(storage, Kind.INPUT, own)

    def _renew_if_outdated(self, slot: Slot) -> None:
        if slot.value.external and slot.value.outdated:
            slot.value.gone, slot.value.version_counter = True, None
            slot.value = self._external(slot.storage, slot.value.layout)

    def end_call(self) -> None:
        self.undo_log.end_call()
        self.new_slots, self.aliased = [], set()
        self.prune()
        for slot in self.slots.values():
            if slot.value.version_counter is not None:
                slot.value.version = version_of(slot.value.version_counter)

    def undo_call(self, and_step: bool = False) -> None:
        """Takes back the in-place changes of a call that failed, and forgets its results."""
        self.undo_log.undo_externals(and_step)
        self.undo_log.undo_pages()
        # The exception's traceback may keep the call's tensors and nodes alive for a long time.
        self._derivatives = self._earlier_derivatives
        for slot in self.new_slots:
            self.slots.pop(key_of(slot.storage), None)
            if not slot.value.external:
                slot.value = Value(slot.value.nbytes, Kind.ACTIVATION, slot.value.layout)
        self.kernels = [kernel for kernel in self.kernels if kernel.done or kernel in self.update]
        self.end_call()

    # The archive

    def may_be_archived(self) -> bool:
        """Returns whether only a backward pass can still ask for what the calls have made."""
        is_special = self.guards.snapshots or self.reclaimed or self.lent
        return not (is_special or self.visible() or self.pending())

    def move_to_archive(self, room_for_copies: int, is_evicted: bool = False) -> None:
        """Leaves only weights and pages on the tape. Call this between two calls, with no pause."""
        self.prune()
        nodes, before, slots = self.derivatives(), self.in_memory(), self.slots
        sources = recipes.sources(self.kernels, recipes.awaiting_backward(nodes))
        current = {slot.value for slot in slots.values() if slot.value.external}
        own = {value for value in self.values() if value.kind is Kind.ACTIVATION}
        earlier = self.archive.guards, room_for_copies - self.archive.copied
        unsaved = {slot.value for slot in slots.values() if not slot.saves}
        guards = self.guards.hand_over(current, sources, unsaved, *earlier)
        activations = {key: slot for key, slot in slots.items() if slot.value in own}
        parts = self.kernels, activations, self._derivatives, self.undo_log.take_earlier()
        calls = ArchivedCalls(*parts, sources, guards)
        calls.movable = sum(it.nbytes for it in own if it.storage is not None)
        calls.seeds = sum(node.exposed[port].nbytes for node, port in seeded(nodes))
        for value in own:
            if place := value.copy or value.blocks:
                calls.stored[place.tier] += value.nbytes
        self.kernels, self._derivatives, self._sources = [], [], set()
        self.slots = {key: slot for key, slot in slots.items() if key not in activations}
        for key in {*self.held, *(value.key for value in current)} - self.weights.keys():
            slot, held = self.slots.pop(key, None), self.held.pop(key, None)
            nbytes = held.nbytes if held else self.counted(slot.value) if slot else 0
            self.archive.add_external(key, slot, held, nbytes)
        calls.nbytes = max(0, before - self.in_memory())
        self.archive.add(calls, is_evicted)

    def recall(self, key: int) -> Slot | None:
        """Takes one of the user's tensors out of the archive, if it is there."""
        slot, held = self.archive.take_external(key)
        if held:
            self.held.setdefault(key, held)
        if slot:
            _accept_version(slot)  # the archive's guards see whether its bytes have changed
            self._renew_if_outdated(self.slots.setdefault(key, slot))
        return slot

    def restore_oldest(self, nbytes: int) -> bool:
        """Takes calls with `nbytes` of activations out of the archive, only for a plan to evict
        those. If what they have read has changed, it takes all calls, and returns False."""
        taken = self.archive.take_oldest(nbytes)
        if changed_among({guard for calls in taken for guard in calls.guards}):
            self.restore(taken)
            return False
        kernels = (kernel for calls in taken for kernel in calls.kernels)
        self._put_back(taken, {value.key for kernel in kernels for value in kernel.reads})
        return True

    def restore(self, also: Iterable[ArchivedCalls] = ()) -> None:
        """Puts all that is in the archive on the tape again."""
        if self.archive or also:
            archived, keys = self.archive.contents()
            archived += also
            self.guards.take_back([(calls.guards, calls.kernels) for calls in archived])
            self._put_back(archived, keys)
            self.archive = Archive()

    def _put_back(self, archived: list[ArchivedCalls], keys: Iterable[int]) -> None:
        self.kernels[:0] = [kernel for calls in archived for kernel in calls.kernels]
        self.slots = {k: slot for it in archived for k, slot in it.slots.items()} | self.slots
        nodes = [ref for calls in archived for ref in calls.derivatives]
        self._derivatives = nodes + self._derivatives
        self._earlier_derivatives = nodes + self._earlier_derivatives
        self.undo_log.put_back([entry for calls in archived for entry in calls.changes])
        self._sources.update(*(calls.sources for calls in archived))
        for key in keys:
            self.recall(key)


def _accept_version(slot: Slot) -> None:
    value = slot.value
    if value.version_counter is not None and value.nbytes == slot.storage.nbytes():
        value.version = version_of(value.version_counter)
