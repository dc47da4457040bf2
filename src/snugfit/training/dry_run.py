"""Plans a step without running it, or having its tensors."""

from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from snugfit.capture import settings
from snugfit.capture.call import capture
from snugfit.capture.kernel import describe_site
from snugfit.capture.program import Outlook, Standing, build
from snugfit.capture.rollback import Rollback
from snugfit.capture.saving import Saver
from snugfit.capture.sites import Sites
from snugfit.capture.tape import SMALL, Demand, Tape
from snugfit.capture.tensors import Layout, bytes_by_storage, map_tensors
from snugfit.errors import UnsupportedError
from snugfit.planner import Plan
from snugfit.runtime.machine import Machine
from snugfit.training.planning import Planning
from snugfit.training.refusal import refusal


def dry_run(
    model: nn.Module,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    machine: Machine,
    planning: Planning,
) -> Plan:
    device, tape = machine.device, Tape(machine.device)

    def hollow(tensor: Tensor) -> Tensor:
        """The same tensor on the device; if it is not there, one with no memory behind it."""
        if tensor.device == device:
            return tensor
        layout = Layout.of(tensor)._replace(device=device)
        if tensor.is_floating_point() or tensor.is_complex() or layout.span > SMALL:
            return layout.placeholder(layout.span).requires_grad_(tensor.requires_grad)
        # Models do look at their masks and counters.
        return torch.ones_like(tensor, device=device) if tensor.is_meta else tensor.to(device)

    def catch_up(demand: Demand) -> None:
        if demand.reads or demand.hand_over:
            raise UnsupportedError(
                f"{describe_site(demand.site)} needs real data, for {demand.name}, and `plan` runs "
                "nothing. Use `fit`, which plans such a model piece by piece."
            )

    def forward(*args: Any, **kwargs: Any) -> Any:
        return torch.func.functional_call(model, weights, args, kwargs)

    weights = {n: hollow(t) for n, t in chain(model.named_parameters(), model.named_buffers())}
    args, kwargs = map_tensors(hollow, (args, kwargs))
    gradients = [p.grad for p in model.parameters() if p.grad is not None]
    standing = Standing(sum(bytes_by_storage(gradients, device).values()))
    tape.weights = bytes_by_storage(weights.values(), device)
    rollback = Rollback(model.modules(), device)
    tape.begin_call(args, kwargs)
    try:
        saver = Saver(tape, lambda value: None, lambda: None)
        result = capture(forward, args, kwargs, saver, Sites(model), catch_up)
        tape.prune()
        outlook = Outlook(Demand("the return", hand_over=tape.visible()), tape.derivatives())
        program = build(tape, outlook, standing, {})
        del result
    finally:
        with settings.bare():
            tape.undo_call()
        rollback.restore()
    described = machine.describe(len(program.activations))
    if plan := planning.plan(program.graph, described):
        return plan
    raise refusal([program.graph], described, planning, None)
