"""Plans a step without running it, or having its tensors."""

from itertools import chain, filterfalse
from typing import Any

import torch
from torch import Tensor, nn

from snugfit.capture import settings
from snugfit.capture.call import capture
from snugfit.capture.kernel import describe_site
from snugfit.capture.rollback import Rollback
from snugfit.capture.saving import Saver
from snugfit.capture.sites import Sites
from snugfit.capture.sources import is_source, read_lazily, resident_bytes
from snugfit.capture.tape import SMALL, Demand
from snugfit.capture.tensors import Layout, bytes_by_storage, map_tensors
from snugfit.errors import UnsupportedError
from snugfit.planner import Plan
from snugfit.runtime.machine import Machine
from snugfit.training import outputs
from snugfit.training.driver import Driver
from snugfit.training.footprint import Census
from snugfit.training.planning import Planning


def dry_run(
    model: nn.Module,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    machine: Machine,
    planning: Planning,
    state_to_come: int = 0,
) -> Plan:
    """`state_to_come` is the bytes of an optimizer's state."""
    device = machine.device

    def is_lazy(item: Any) -> bool:
        """A meta tensor that would fill the budget can only stand for a region source."""
        is_meta = isinstance(item, Tensor) and item.is_meta and not item.requires_grad
        return is_source(item) or bool(
            is_meta and planning.limit and 2 * item.nbytes > planning.limit
        )

    def hollow(tensor: Tensor) -> Tensor:
        """The same tensor on the device; if it is not there, one with no memory behind it."""
        if tensor.device == device:
            return tensor
        layout = Layout.of(tensor)._replace(device=device)
        if layout.span > SMALL:
            return layout.placeholder(layout.span).requires_grad_(tensor.requires_grad)
        # Models do look at their masks and counters.
        small = torch.ones_like(tensor, device=device) if tensor.is_meta else tensor.to(device)
        return small.detach().requires_grad_(tensor.requires_grad)

    def prepared(item: Any) -> Any:
        return item if is_lazy(item) else map_tensors(hollow, item)

    def catch_up(demand: Demand) -> None:
        if demand.reads or demand.hand_over:
            raise UnsupportedError(
                f"{describe_site(demand.site)} needs real data, for {demand.name}, and `plan` runs "
                "nothing. Use `fit`, which plans such a model piece by piece."
            )

    def forward(*args: Any, **kwargs: Any) -> Any:
        def read(item: Any) -> Any:
            return read_lazily(tape, item) if is_lazy(item) else item

        named = {name: read(item) for name, item in kwargs.items()}
        return torch.func.functional_call(model, weights, tuple(map(read, args)), named)

    weights = {n: hollow(t) for n, t in chain(model.named_parameters(), model.named_buffers())}
    args, kwargs = tuple(map(prepared, args)), {name: prepared(v) for name, v in kwargs.items()}
    gradients = [p.grad for p in model.parameters() if p.grad is not None]
    state = sum(bytes_by_storage(gradients, device).values())
    census = Census(bytes_by_storage(weights.values(), device), state, state_to_come, None)
    driver = Driver(machine, planning, lambda _: census)
    if device.type == "cpu":
        driver.unplanned = sum(map(resident_bytes, (*args, *kwargs.values())))
    tape = driver.tape
    tape.weights = census.weights
    rollback = Rollback(model.modules(), device)
    tape.begin_call(*filterfalse(is_lazy, (*args, *kwargs.values())))
    try:
        saver = Saver(tape, lambda value: None, lambda: None)
        result, nodes = capture(forward, args, kwargs, saver, Sites(model), catch_up)
        outputs.start(driver, saver, outputs.Call(nodes, tape.derivatives()))
        del result
        assert driver.executor
        return driver.executor.plan
    finally:
        with settings.bare():
            tape.undo_call()
        rollback.restore()
