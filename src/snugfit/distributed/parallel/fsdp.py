"""Lets a fitted model run under `fully_shard` (FSDP2).

FSDP does its own work, unrecorded and in its own order. Before it frees a unit's weights or takes
their gradients, the recorded kernels run.
"""

from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from snugfit._torch import autograd, fsdp, settings
from snugfit._torch.fsdp import Action, Unit
from snugfit._torch.modes import thread
from snugfit._torch.tensors import key_of, version_of
from snugfit.capture import gathered
from snugfit.capture.guards import Guard, changed_among
from snugfit.capture.model_state import modules_of
from snugfit.capture.recorder import Recorder
from snugfit.capture.tape import SyncPoint
from snugfit.capture.tensors import storages_in, tensors_in
from snugfit.capture.values import Slot
from snugfit.distributed.group.process_group import ProcessGroup
from snugfit.distributed.parallel import fsdp_recipes
from snugfit.distributed.parallel.fsdp_memory import FsdpMemory
from snugfit.engine.driver import Driver
from snugfit.engine.footprint import Footprint, PersistentMemory
from snugfit.engine.step_cache import Fit
from snugfit.errors import BudgetError
from snugfit.units import format_bytes


class Sharding:
    """The sharded models of one session. `fit` may come before `fully_shard`, so their units are
    looked up at each call."""

    def __init__(self, footprint: Footprint, driver: Driver) -> None:
        self._footprint, self._driver, self._tape = footprint, driver, driver.tape
        self._units: list[Unit] = []
        self._memory: FsdpMemory | None = None
        self._ranks: ProcessGroup | None = None
        self._guards: dict[Unit, list[Guard]] = {}  # of shards that recipes count on
        self._versions: dict[Unit, list[int]] = {}  # of unsharded weights, as they were gathered
        self._owes_barriers = self._is_planned = self._is_released = False
        self._find_units()

    def __bool__(self) -> bool:
        return bool(self._units)

    def _find_units(self) -> None:
        found = fsdp.units_of(modules_of(self._footprint.roots)) if fsdp.is_in_use() else []
        found = [unit for unit in found if unit.device == self._tape.device]
        if found == self._units:
            return
        for unit in set(self._units) - set(found):
            unit.remove_listener(self)
        self._units, self._memory, self._ranks = found, None, None
        for unit in found:
            unit.add_listener(self)
            self._note_weights(unit)
        if found:
            self._ranks = ProcessGroup(_group_of(found[0].mesh))
            copies = not self._ranks.collectives.runs_on(self._tape.device)
            self._memory = FsdpMemory(
                found, self._footprint.roots, self._tape.device, copies and self._ranks.size > 1
            )

    def release(self) -> None:
        """Stops listening to FSDP, or does so once no graph is left that has recipes."""
        self._is_released = True
        if not self._tape.saves:
            for unit in self._units:
                unit.remove_listener(self)
            self._guards = {}

    def persistent(self, on_tape: Container[int] = ()) -> PersistentMemory:
        others = self._footprint.persistent(on_tape)
        return self._memory.added_to(others, on_tape) if self._memory else others

    def for_eager_call(self, fit: Fit) -> Fit:
        """Moves what FSDP has yet to allocate to the part of a call that is measured."""
        if not self._memory:
            return fit
        to_come = self._memory.added_to(PersistentMemory({}, 0, 0, None), ()).state_to_come
        return fit._replace(standing=fit.standing - to_come, transient=fit.transient + to_come)

    # Calls

    @contextmanager
    def calling(self, module: nn.Module) -> Iterator[None]:
        """Wraps one call of a module. A `BudgetError` in it is raised on all ranks."""
        self._find_units()
        if not (self._memory and self._ranks) or autograd.current_pass() != -1:
            yield
            return
        self._memory.update(trains=torch.is_grad_enabled() or bool(self._tape.saves))
        parts = set(modules_of([module]))
        units = [unit for unit in self._units if not parts.isdisjoint(unit.modules)]
        # With nothing to exchange, one rank may evaluate by itself.
        is_shared = any(torch.is_grad_enabled() or not unit.is_unsharded for unit in units)
        self._owes_barriers, self._is_planned = is_shared and self._ranks.size > 1, False
        try:
            yield
        except BudgetError as error:
            if not hasattr(error, "failed_rank"):
                share = format_bytes(self._memory.peaks.at_the_ends)
                error.args = (f"{error} FSDP's unsharded weights and buffers take up to {share}.",)
            for unit in self._units:
                unit.abandon_forward()
            if self._owes_barriers:
                self._ranks.fail(error)
            raise
        finally:
            self._owes_barriers = False

    def planned(self, function: Callable[[], Any]) -> Any:
        """Runs the function of a call that is being recorded."""
        self._is_planned = True
        result = function()
        for unit in (it for it in self._units if it.is_unsharded):  # its own hook comes later
            self._guard_shards(unit)
            if unit.ranks_after_forward:
                self._cut_recipes(unit, tensors_in(result))
        return result

    def agree(self) -> None:
        """Waits until all ranks know that their call fits, or raises another's `BudgetError`."""
        self._barrier(self._units[0]) if self._units else None
        self._owes_barriers = False

    def _barrier(self, unit: Unit) -> None:
        if self._owes_barriers and self._ranks:
            with settings.bare(), unit.beside_compute(), self._driver.machine.allocator.bypassed():
                planned = self._ranks.barrier("whether a call fits", [self._is_planned])
            self._owes_barriers = any(map(any, planned))  # an eager call is never refused

    # FSDP's actions

    @contextmanager
    def around(self, unit: Unit, action: Action, output: Any) -> Iterator[None]:
        if action is Action.GATHER:
            self._barrier(unit)
            self._check_shards(unit)
        elif action is Action.RETURN:
            self._guard_shards(unit)
            self._cut_recipes(unit, tensors_in(output))
        elif action is Action.RESHARD:
            self._flush(unit, "FSDP's resharding")
        elif action is Action.REDUCE:
            self._flush(unit, "FSDP's reduce-scatter", unit.unsharded_gradients())
        with nullcontext() if action is Action.RETURN else self._measured():
            yield
        if action is Action.UNSHARD:
            self._note_weights(unit)
            for slot in self._slots(unit.gathered()):
                gathered.note_filled(slot)
        elif action is Action.RESHARD:
            self._note_resharded(unit)
        elif action is Action.REDUCE and self._recorder:
            self._tape.prune()  # its slots would keep the unsharded gradients in memory
        if self._is_released:
            self.release()

    @property
    def _recorder(self) -> Recorder | None:
        return next((it for it in thread.recorders[::-1] if it.records_on(self._tape)), None)

    def _slots(self, tensors: Iterable[Tensor]) -> list[Slot]:
        keys = (key_of(storage) for tensor in tensors for storage in storages_in(tensor))
        return list(filter(None, map(self._tape.slots.get, dict.fromkeys(keys))))

    @contextmanager
    def _measured(self) -> Iterator[None]:
        """Has FSDP's work count outside a call too. On a GPU, that also keeps the buffers of its
        other streams out of torch's cache, where they would stay."""
        driver, planning = self._driver, self._driver.planning
        if driver.tracker.is_open or self._is_released or not self._memory:
            yield
            return
        driver.count_persistent()
        counted = driver.in_memory()
        # It must not fail in mid-collective. The call refuses a budget that is too small for it.
        needed = planning.budget_for(counted + self._memory.peaks.at_the_ends)
        driver.tracker.open(counted, max(planning.budget, needed), planning.limit is not None)
        try:
            yield
        finally:
            driver.tracker.close()

    def _note_weights(self, unit: Unit) -> None:
        tensors = unit.gathered()
        keys = [key_of(storage) for tensor in tensors for storage in storages_in(tensor)]
        if not all(key in self._tape.weights for key in keys):
            gathered.add(tensors, ())
            self._tape.note_weights(self._tape.weights | dict.fromkeys(keys, 0))
        gathered.add((), unit.substitutes())
        self._versions[unit] = _versions_of(unit)

    def _note_resharded(self, unit: Unit) -> None:
        gathered.add((), unit.substitutes())
        with settings.bare():
            for slot in self._slots(unit.gathered()):
                gathered.note_freed(slot)

    def _guard_shards(self, unit: Unit) -> None:
        if self._recorder and self._tape.saves and unit not in self._guards:
            with settings.bare():
                self._guards[unit] = fsdp_recipes.guards_of(unit.shards())

    def _check_shards(self, unit: Unit) -> None:
        """Ends the recipes that read a unit's weights, unless they will be gathered as before."""
        guards, slots = self._guards.get(unit), self._slots(unit.gathered())
        if not (slots and guards is not None and self._tape.saves) or changed_among(guards):
            self._guards.pop(unit, None)
            for slot in slots:
                slot.value.gone = True

    def _cut_recipes(self, unit: Unit, outputs: Iterable[Tensor] = ()) -> None:
        """Takes the recipes from the results that may be needed while the unit is sharded."""
        tape, recorder = self._tape, self._recorder
        if not recorder:
            return
        with settings.bare():
            weights = {slot.value.key for slot in self._slots(unit.gathered())}
            makers = fsdp_recipes.dependants(tape, weights)
            if _versions_of(unit) == self._versions.get(unit):
                values = fsdp_recipes.outlasting(tape, makers, outputs)
            else:  # the layer has changed its weights, and the next all-gather will undo that
                held = {slot.value for slot in tape.slots.values() if slot.saves or slot.visible}
                values = held.intersection(makers)
        dropped = {value for value in values if makers[value].done and not value.is_kept}
        stand_ins = dropped & {slot.value for slot in tape.slots.values() if slot.deferred}
        tape.pin(values - dropped)
        if wanted := tuple(it for it in makers if it in dropped and it not in stand_ins):
            recorder.run_until(SyncPoint("the end of an FSDP unit", reads=wanted, branches=False))
            self._driver.stop()
            tape.pin(wanted)

    def _flush(self, unit: Unit, name: str, gradients: Iterable[Tensor] = ()) -> None:
        """Runs the kernels that have yet to read a unit's weights, or to make its `gradients`."""
        if not (recorder := self._recorder):
            return
        self._cut_recipes(unit)
        slots = self._slots(gradients)
        lazy = tuple(slot for slot in slots if not slot.value.external)
        if lazy or self._tape.pending():
            recorder.run_until(SyncPoint(name, materialize=lazy, branches=False))
            self._driver.stop()
        self._tape.let_go(slots)


def _versions_of(unit: Unit) -> list[int]:
    return [version_of(weight) for weight, _ in unit.substitutes() if not weight.is_inference()]


def _group_of(mesh: Any) -> Any:
    """Returns the ranks that take part in a unit's collectives, as far as one group has them."""
    if mesh.ndim > 1 and mesh.size() == dist.get_world_size():
        return dist.group.WORLD
    return mesh.get_group(mesh.ndim - 1)
