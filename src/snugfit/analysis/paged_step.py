"""Has `fit`'s own pager page the twins of a model's weights, and plans the rest of such a step."""

from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, NoReturn, cast

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from snugfit._torch import settings
from snugfit._torch.distributed import unwrap_broadcast
from snugfit._torch.modules import buffer_table, parameter_table
from snugfit.analysis.joined_plan import JoinedPlan
from snugfit.analysis.null_driver import NullDriver
from snugfit.analysis.pricing import Pricer
from snugfit.analysis.quantised_twins import views_in
from snugfit.capture import paged
from snugfit.capture.backward_capture import record_pass
from snugfit.capture.derivatives import Leaf
from snugfit.capture.paged_parts import stop_watching
from snugfit.capture.quantised import is_wrapper, parts_of
from snugfit.capture.saving import Saver
from snugfit.capture.tape import SyncPoint
from snugfit.capture.tensors import tensors_in
from snugfit.engine import outputs
from snugfit.engine.footprint import Footprint
from snugfit.errors import UnsupportedError
from snugfit.graph import Phase
from snugfit.paging import twin_optimizer
from snugfit.paging.offload_policy import OffloadPolicy, is_in_a_file
from snugfit.paging.pager import Pager
from snugfit.paging.updates import Updates
from snugfit.planner import Plan
from snugfit.runtime.extents import Copy
from snugfit.runtime.files import FILES

UPDATE = "update"  # the name of each op of the optimizer's step
_NOTABLE = 1 / 16  # of the capacity; fewer gradients, such as an adapter's, hardly change a plan


class _Elsewhere(NamedTuple):
    """Owns the twin of a weight that is paged already, until the pager has seen that."""

    tier: str | None

    def tier_of(self, tensor: Tensor) -> str | None:
        return self.tier


class PagedStep:
    """It is a warm step: the optimizer has its state, and each page starts in a slower tier."""

    def __init__(
        self,
        driver: NullDriver,
        model: nn.Module,
        twins: Mapping[str, Tensor],
        scales: list[Tensor],
        optimizer: Optimizer | None,
        trains: bool,
    ) -> None:
        """`twins` stand in for the model's tensors, by name, and `scales` for bitsandbytes'."""
        self._driver, self._tape, self._trains = driver, driver.tape, trains
        named: Any = model.named_parameters()
        self._twins = {weight: twins[name] for name, weight in named}
        self._parts = dict(zip(parts_of(self._twins), parts_of(self._twins.values()), strict=True))
        ordinary = {weight: it for weight, it in self._twins.items() if paged.can_be_paged(it)}
        self._optimizer = optimizer and twin_optimizer.twin_of(optimizer, ordinary)
        self._stepping: Optimizer | None = None
        # The footprint refers to it weakly.
        self._holder = _holder(model, twins, scales, self._tape.device)
        machine, planning = driver.machine, driver.planning
        may_tile = "tile" in planning.methods
        optimizers = [self._optimizer] if self._optimizer else []
        self.footprint = Footprint([self._holder], optimizers, machine.device, may_tile)
        self._policy = OffloadPolicy(self.footprint, self._tape, machine, planning, is_dry=True)
        self._pager = Pager(driver, self.footprint, self._policy, _refuse, settings.bare)

    @property
    def is_on(self) -> bool:
        return self._pager.is_on

    def review(self) -> None:
        """Pages what has to be paged before a call."""
        if self.is_on:
            return
        for weight, twin in self._parts.items():
            if owner := paged.owner_of(weight):
                paged.mark(twin, cast(paged.Owner, _Elsewhere(owner.tier_of(weight))))
                paged.unmark(twin)
        try:
            self._pager.review(self._trains, may_stop=True)
        finally:
            for twin in self._parts.values():
                if isinstance(paged.owner_of(twin), _Elsewhere):
                    paged.disown(twin)
        self._warm_up()

    def start(self, only_if_heavy: bool) -> bool:
        if has_begun := self._pager.start(only_if_heavy):
            self._warm_up()
        return has_begun

    def obstacles(self) -> str:
        return self._policy.obstacles(self._trains)

    def close(self) -> None:
        unwrap_broadcast(self._pager.pages)
        stop_watching(self._pager.pages)

    def _warm_up(self) -> None:
        if not self.is_on:
            return
        for weight, twin in self._parts.items():
            if is_in_a_file(weight) and (slot := self._tape.page_of(twin)):
                slot.value.copy = Copy(FILES, [])
        if self._optimizer and self._trains:
            self._stepping = twin_optimizer.warmed(self._optimizer, self._tape.device)
            self._pager.registration.adopt_all()
        self._driver.page_store.evict()

    def finish(self, plan: Plan, saver: Saver, results: list[Any], pricer: Pricer) -> Plan:
        """Returns the driver's `plan` of the call, joined with those of the rest of the step.

        The backward pass takes the call's result out of `results`, and so drops it.
        """
        driver, tape, planning = self._driver, self._tape, self._driver.planning
        trained = self._trained()
        if gradients := sum(twin.nbytes for twin in trained if tape.page_of(twin)):
            spare = 0 if driver.tiling else planning.capacity - plan.planned_peak
            joined, priced = JoinedPlan(pricer.speeds), pricer.without_update().planned
            driver.join(joined, priced)
            if gradients > planning.capacity * _NOTABLE and self._record(saver, results, trained):
                self._run_both_passes(saver)
            else:
                self._run_as_expected()
            driver.join(joined, lambda _: _as_update(priced(driver)))
            self._update(saver, trained)
            # What the next step has no room for is written then, so that is a part of each step.
            held = (slot.value.nbytes for slot in tape.pages() if slot.value.storage is not None)
            driver.page_store.evict(sum(held) - spare)
            joined.catch_up(tape.values())
            plan = joined.plan()
        planning.rise_to(plan.planned_peak)
        # Pages fill all the room that a plan leaves.
        return replace(plan, planned_peak=max(plan.planned_peak, planning.capacity))

    def _trained(self) -> list[Tensor]:
        """Returns the twins that get gradients. A node that cannot be seen into may reach any."""
        nodes, twins = self._tape.derivatives(), self._twins.values()
        if any(node.formula.is_guessed for node in nodes):
            return [twin for twin in twins if twin.requires_grad]
        targets = (flow.target for node in nodes for flow in node.flows)
        reached = {target.tensor() for target in targets if isinstance(target, Leaf)}
        return [twin for twin in twins if twin in reached]

    def _record(self, saver: Saver, results: list[Any], trained: list[Tensor]) -> bool:
        """Records the backward pass. Returns False if it cannot do without data."""
        earlier = [twin.grad for twin in trained]
        try:
            record_pass(partial(_run_backward, results, trained), saver, _refuse)
        except Exception:
            for twin, gradient in zip(trained, earlier, strict=True):
                twin.grad = gradient
            return False
        return True

    def _run_both_passes(self, saver: Saver) -> None:
        driver, tape = self._driver, self._tape
        driver.run_to(SyncPoint("the return"))
        self._pager.claim_all()
        tape.prune()
        gradients = frozenset(slot for slot in tape.visible() if not slot.deferred)
        call = outputs.Call([], [], must_run=True, needed_real=gradients)
        driver.run_to(outputs.start(driver, saver, call)[0].sync_point)
        with settings.bare():
            tape.undo_log.undo_externals()  # the update would commit them

    def _run_as_expected(self) -> None:
        """Runs the call's plan on through the backward ops that it expects."""
        self._driver.run_to(None)
        with settings.bare():
            self._tape.undo_call()

    def _update(self, saver: Saver, trained: list[Tensor]) -> None:
        """Gradients that no recorded pass has made are made on the spot, and are not pages."""

        def step() -> None:
            assert self._stepping
            lacking = [twin for twin in trained if twin.grad is None and paged.can_be_paged(twin)]
            for twin in lacking:
                twin.grad = torch.empty_like(twin)
            twin_optimizer.step(self._stepping)
            for twin in lacking:
                twin.grad = None

        if self._optimizer:
            updates = Updates(self._driver, saver, self._pager, lambda _: nullcontext())
            updates.step(self._optimizer, step)


def _refuse(*_: Any) -> NoReturn:
    raise UnsupportedError("`plan` has no data")


def _run_backward(results: list[Any], weights: list[Tensor]) -> None:
    """Starts from each scalar loss, and from the results that none of those was made from."""
    found = [it for it in dict.fromkeys(tensors_in(results.pop())) if it.grad_fn]
    stack: list[Any] = [it.grad_fn for it in found if it.numel() == 1]
    behind = {None}
    while stack:
        fresh = {target for target, _ in stack.pop().next_functions} - behind
        behind |= fresh
        stack += fresh
    roots = [it for it in found if it.numel() == 1 or it.grad_fn not in behind]
    torch.autograd.backward(roots, list(map(torch.ones_like, roots)), inputs=weights)


def _as_update(plan: Plan) -> Plan:
    ops = (op._replace(name=UPDATE) if op.phase is Phase.FORWARD else op for op in plan.graph.ops)
    return replace(plan, graph=plan.graph._replace(ops=tuple(ops)))


def _holder(
    model: nn.Module, twins: Mapping[str, Tensor], scales: list[Tensor], device: torch.device
) -> nn.Module:
    """Returns a module of the twins. A weight that cannot be paged is in it itself."""
    holder = nn.Module()
    parameters: Any = parameter_table(holder)
    for name, weight in model.named_parameters():
        stays = weight.device == device and not (paged.can_be_paged(weight) or is_wrapper(weight))
        parameters[name] = weight if stays else twins[name]
    parameters.update(views_in(twins))
    buffer_table(holder).update((f"scales.{at}", it) for at, it in enumerate(scales))
    buffer_table(holder).update(
        (name, twin) for name, twin in twins.items() if name not in parameters
    )
    return holder
