"""Ends a call: computes what the user can see, as real tensors or, failing that, as stand-ins."""

from torch import Tensor

from snugfit.capture.derivatives import Derivative
from snugfit.capture.program import Outlook
from snugfit.capture.rehearsal import Node
from snugfit.capture.stand_in import Owner, StandIn
from snugfit.capture.tape import SMALL, Demand
from snugfit.capture.values import Slot
from snugfit.training.driver import Driver


def deliver(
    driver: Driver,
    expected: list[Derivative],
    nodes: list[tuple[Node, Derivative]],
    owner: Owner,
    unseen: str | None,
    must_run: bool,
) -> None:
    visible = driver.tape.visible()
    fresh = tuple(slot for slot in visible if not slot.deferred)
    outlook = Outlook(Demand("the return", hand_over=fresh), expected)
    if not driver.start(outlook):
        large = [slot for slot in fresh if slot.value.nbytes > SMALL and _is_plain(slot)]
        # A single output has to fit anyway, while the op that makes it runs.
        may_defer = len(large) > 1 or must_run
        refusal = None if must_run else driver.refusal(outlook, unseen)
        if may_defer:
            _prepare(driver, large, nodes)
            real = tuple(slot for slot in fresh if slot not in large)
            outlook = Outlook(Demand("the return", hand_over=real), expected)
        if not (may_defer and driver.start(outlook, must_run)):
            assert refusal
            raise refusal
        for slot in large:
            slot.deferred = True
    assert outlook.demand
    driver.meet(outlook.demand)
    for slot in visible:
        for placeholder in slot.placeholders() if slot.deferred else ():
            StandIn.mark(placeholder, owner)


def _is_plain(slot: Slot) -> bool:
    return all(type(tensor) is Tensor for tensor in slot.placeholders())


def _prepare(driver: Driver, slots: list[Slot], nodes: list[tuple[Node, Derivative]]) -> None:
    # Their gradients will come from ops that are recorded too, and not from the user.
    derivatives = dict(nodes)
    for tensor in (tensor for slot in slots for tensor in slot.placeholders()):
        if tensor.grad_fn in derivatives:
            derivatives[tensor.grad_fn].exposed.pop(tensor.output_nr, None)
    # They may be read after the weights have changed, so a copy is safer than a recipe.
    values = {slot.value for slot in slots}
    room = sum(backing.describe().capacity for backing in driver.machine.backings.values())
    if room > 2 * sum(value.nbytes for value in values):
        for kernel in driver.tape.pending():
            kernel.replayable &= values.isdisjoint(kernel.writes)
