"""The backward pass of a tiled or paged step: recorded like a forward one, planned and run."""

from typing import Any

from torch import Tensor

from snugfit._torch.tensors import storage_key
from snugfit.capture.backward_capture import Pass, record_pass
from snugfit.capture.program import PlanRequest
from snugfit.capture.tape import SyncPoint, Tape
from snugfit.capture.tensors import is_ordinary, tensors_in
from snugfit.capture.values import Slot
from snugfit.engine import outputs
from snugfit.engine.driver import PlanMode
from snugfit.engine.planned_call import Scope
from snugfit.engine.transaction import Transaction


def recorded_pass(run: Pass, leaves: list[Tensor], scope: Scope, all_nodes: bool = False) -> Any:
    """Runs a recorded pass. It exceeds the budget with a warning rather than lose the step."""
    driver, tape, saver, pager = scope.driver, scope.driver.tape, scope.phases.saver, scope.paging

    def flush(sync_point: SyncPoint) -> None:
        pager.claim_all()
        pager.take_back()
        driver.open_tracker()
        if not driver.flush_without_plan(sync_point):
            if not driver.start(PlanRequest(sync_point), PlanMode.FORCED):
                raise driver.refusal(PlanRequest(sync_point), None)
            driver.run_to(sync_point)
        driver.tracker.close()  # what follows may be the user's own

    earlier = {leaf for leaf in leaves if tape.page_of(leaf.grad)}
    with Transaction(driver, ends_step=True) as transaction:
        unsaved = tape.unsaved()
        try:
            result = record_pass(run, saver, flush, all_nodes)
            pager.claim_all()
            pager.take_back()
            gradients = [*(leaf.grad for leaf in leaves), *tensors_in(result)]
            real = frozenset(filter(None, (_slot(tape, gradient) for gradient in gradients)))
            tape.prune()
            driver.open_tracker()
            call = outputs.Call([], [], must_run=True, needed_real=real)
            outputs.deliver(driver, saver, call, scope.owner)
            tape.guards.refuse_if_changed(unsaved)
        except BaseException:
            for leaf in set(leaves) - earlier:
                if (slot := _slot(tape, leaf.grad)) and slot.anchor is not None:
                    leaf.grad = None
            raise
        tape.let_go(real)  # from here on, they count as persistent memory
        transaction.commit()
    return result


def _slot(tape: Tape, gradient: Tensor | None) -> Slot | None:
    if gradient is None or not is_ordinary(gradient):
        return None
    return tape.slots.get(storage_key(gradient))
