"""Ends a call: computes what the user can see, as real tensors or, failing that, as stand-ins."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch

from snugfit.capture.backward_inference import Node
from snugfit.capture.backward_trace import trace_backward
from snugfit.capture.dataflow import TiledProgram
from snugfit.capture.derivatives import Derivative
from snugfit.capture.program import PlanRequest
from snugfit.capture.saving import Saver
from snugfit.capture.stand_in import Owner, StandIn
from snugfit.capture.tape import SMALL, SyncPoint, Tape
from snugfit.capture.values import Slot, Value
from snugfit.engine.driver import Driver, PlanMode
from snugfit.engine.speculator import Speculator
from snugfit.errors import BudgetError
from snugfit.graph import Kind
from snugfit.units import KiB

_NOTABLE, _MANY = 16 * KiB, 8
_MODEST = 6  # tiled outputs are real if this many of them would fit: their gradients will be too


class Call(NamedTuple):
    """A call that has been recorded."""

    nodes: list[tuple[Node, Derivative]]
    expected: list[Derivative]  # all that a backward pass may run
    unseen: str | None = None  # why more of the step may follow
    must_run: bool = False
    criterion_follows: bool = False
    needed_real: frozenset[Slot] = frozenset()
    unpaged: TiledProgram | None = None  # as it was before paging began, for a refusal
    speculator: Speculator | None = None
    is_tensor_code: bool = False  # and not a call of a model
    spare: int = 0  # bytes to leave free as it returns


def deliver(
    driver: Driver, saver: Saver, call: Call, owner: Owner, planned: Callable[[], object] = tuple
) -> None:
    """Plans and runs a call. `planned` is called when there is a plan, before it runs."""
    visible = driver.tape.visible()
    request, deferred = start(driver, saver, call)
    planned()
    for slot in deferred:
        slot.deferred = True
    assert request.sync_point
    driver.run_to(request.sync_point)
    for slot in visible:
        for placeholder in slot.placeholders() if slot.deferred else ():
            StandIn.mark(placeholder, owner)


def start(driver: Driver, saver: Saver, call: Call) -> tuple[PlanRequest, list[Slot]]:
    """Finds a plan for the call. Also returns the outputs that are to be stand-ins."""
    found = attempt(driver, saver, call)
    if isinstance(found, tuple):
        return found
    raise found()


def attempt(
    driver: Driver, saver: Saver, call: Call
) -> tuple[PlanRequest, list[Slot]] | Callable[[], BudgetError]:
    """Starts a plan as `start` does. With none, returns a function that makes the error."""
    _defer_cached_casts(driver.tape, call)
    fresh = [slot for slot in driver.tape.visible() if not slot.deferred]
    large = _deferrable(fresh, call)
    derivatives = dict(call.nodes)
    placeholders = (tensor for slot in large for tensor in slot.placeholders())
    ports = {
        (derivatives[t.grad_fn], t.output_nr) for t in placeholders if t.grad_fn in derivatives
    }

    def request_for(defer: bool) -> PlanRequest:
        real = tuple(slot for slot in fresh if not (defer and slot in large))
        deferred = frozenset(ports if defer else ())
        trace = partial(trace_backward, saver, list(derivatives), deferred)
        return PlanRequest(
            SyncPoint("the return", materialize=real, workspace=call.spare),
            call.expected,
            trace_backward=trace if derivatives else None,
            pinned=_worth_a_copy(driver, large) if defer else frozenset(),
            deferred=deferred,
        )

    if call.speculator and call.speculator.is_running:
        for defer in (False, True) if large else (False,):
            if call.speculator.confirm(request := request_for(defer)):
                _commit(driver.tape, request)
                return request, large * defer
        call.speculator.squash("it ends in another way")
    for defer, mode in _attempts(driver, call, large):
        may_page = mode in (PlanMode.TILED, PlanMode.FORCED)
        if may_page and not call.unpaged:
            call = call._replace(unpaged=driver.unpaged(request_for(bool(large))))
        if may_page and driver.free_memory(mode is PlanMode.TILED):
            return attempt(driver, saver, call)
        if driver.start(request := request_for(defer), mode):
            _commit(driver.tape, request)
            return request, large * defer
        unpinned = replace(request, pinned=frozenset())
        if request.pinned and mode is PlanMode.TILED and driver.start(unpinned, mode):
            _commit(driver.tape, unpinned)  # the step itself needs the room of their copies
            return unpinned, large
        if driver.tape.archive.movable:  # to evict those calls is better than any later attempt
            break
    if driver.tape.archive:
        driver.tape.restore()
        return attempt(
            driver, saver, call._replace(expected=call.expected and driver.tape.expected())
        )
    if driver.free_memory(False):
        return attempt(driver, saver, call)
    deferring = request_for(True) if large else None
    return partial(driver.refusal, request_for(False), call.unseen, deferring, call.unpaged)


def _deferrable(outputs: list[Slot], call: Call) -> list[Slot]:
    """Returns the large ones. Many smaller ones, such as a cache of keys and values, add up."""
    free = [slot for slot in outputs if _is_plain(slot) and slot not in call.needed_real]
    notable = [slot for slot in free if slot.value.nbytes > _NOTABLE]
    return notable if len(notable) > _MANY else [it for it in free if it.value.nbytes > SMALL]


def _attempts(driver: Driver, call: Call, large: list[Slot]) -> Iterator[tuple[bool, PlanMode]]:
    """Yields whether to defer large outputs, and how to plan. Untiled is first: it is exact."""
    if driver.planning.limit is None:
        yield False, PlanMode.ANY
    room = driver.planning.capacity - driver.off_tape()
    is_modest = _MODEST * sum(slot.value.nbytes for slot in large) <= room
    # The backward pass would keep real ones in memory, where stand-ins can be recomputed.
    if call.is_tensor_code and call.nodes and not is_modest:
        yield True, PlanMode.WHOLE
    yield False, PlanMode.WHOLE
    # Untiled, a single output has to fit anyway, while the op that makes it runs.
    if len(large) > 1 or (large and (call.must_run or call.is_tensor_code)):
        yield True, PlanMode.WHOLE
    for defer in (False, True) if is_modest and not call.criterion_follows else (True, False):
        if large or not defer:
            yield defer, PlanMode.TILED
    if call.must_run:
        yield bool(large), PlanMode.FORCED


def _defer_cached_casts(tape: Tape, call: Call) -> None:
    """Autocast keeps its copy of each weight. Those of pages are made again when they are read."""
    if tape.is_paging and torch.is_autocast_enabled(tape.device.type):
        copies = (kernel for kernel in tape.kernels if kernel.operator.name == "_to_copy")
        casts = {kernel.results[0] for kernel in copies if kernel.reads[0].kind is Kind.PAGED}
        derivatives = dict(call.nodes)
        for slot in (slot for slot in tape.visible() if slot.value in casts):
            slot.deferred = True
            for tensor in (t for t in slot.placeholders() if t.grad_fn in derivatives):
                derivatives[tensor.grad_fn].exposed.clear()


def _is_plain(slot: Slot) -> bool:
    """Returns False for a parameter, which is no output and has to be real."""
    return not any(isinstance(tensor, torch.nn.Parameter) for tensor in slot.placeholders())


def _worth_a_copy(driver: Driver, slots: list[Slot]) -> frozenset[Value]:
    """Stand-ins may be read after the weights have changed, so a copy is safer than a recipe."""
    room = sum(tier.capacity for tier in driver.machine.describe(0).tiers)
    to_come = {value for kernel in driver.tape.pending() for value in kernel.writes}
    # What an earlier plan has made, it may have dropped since, and then it needs its recipe.
    values = frozenset(slot.value for slot in slots if slot.value in to_come)
    return values if room > 2 * sum(value.nbytes for value in values) else frozenset()


def _commit(tape: Tape, request: PlanRequest) -> None:
    """Makes later plans of this step treat the stand-ins as the chosen plan does."""
    for node, port in request.deferred:
        node.exposed.pop(port, None)
    for kernel in tape.kernels if request.pinned else ():
        kernel.replayable &= request.pinned.isdisjoint(kernel.writes)
