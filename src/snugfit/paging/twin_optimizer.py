"""An optimizer like the user's, for the twins of its weights, which can step and change none."""

import copy
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, optim
from torch.optim import Optimizer

from snugfit.capture.operators import NUMBERS
from snugfit.capture.recorder import UpdateRecorder
from snugfit.capture.sites import Sites
from snugfit.capture.tape import SyncPoint, Tape
from snugfit.capture.tensors import Layout, has_data, map_tensors
from snugfit.engine.optimizer_state import is_low_bit, states_per_weight
from snugfit.errors import UnsupportedError

Group = dict[str, Any]
# By the tensors of state for each weight, one of torch's optimizers that has as many.
_SUBSTITUTES: tuple[tuple[Any, Group], ...] = (
    (optim.SGD, {}),
    (optim.SGD, {"momentum": 0.9}),
    (optim.AdamW, {}),
    (optim.AdamW, {"amsgrad": True}),
)


def twin_of(optimizer: Optimizer, twins: Mapping[Tensor, Tensor]) -> Optimizer:
    """Returns the optimizer for the twins. One with none of the weights stands for one with all."""
    groups = [
        {**group, "params": [twins[weight] for weight in group["params"] if weight in twins]}
        for group in optimizer.param_groups
    ]
    if not any(group["params"] for group in groups):
        groups = [{**groups[0], "params": [*twins.values()]}]
    return with_groups(optimizer, groups)


def step(optimizer: Optimizer) -> None:
    """Steps past the user's hooks."""
    method = type(optimizer).step
    getattr(method, "__wrapped__", method)(optimizer)


def warmed(optimizer: Optimizer, device: torch.device) -> Optimizer:
    """Gives `optimizer` placeholders for the state of its first step. Returns the one to step:
    itself, or a substitute that shares that state, if its step cannot be recorded without data."""
    with suppress(Exception):
        optimizer.state.update(_first_states(optimizer, device))
        return optimizer
    groups = optimizer.param_groups
    count = max(states_per_weight(optimizer, group, device) for group in groups)
    kind, settings = _SUBSTITUTES[min(count, len(_SUBSTITUTES) - 1)]
    substitute: Optimizer = kind([it for group in groups for it in group["params"]], **settings)
    substitute.state = optimizer.state
    substitute.state.update(_first_states(substitute, device))
    return substitute


def needs_data(optimizer: Optimizer, device: torch.device) -> bool:
    """Returns whether a step reads the values of weights, gradients or state from Python."""
    try:
        _first_states(optimizer, device)
    except Exception as error:
        return isinstance(error, UnsupportedError)
    return False


def like(tensor: Tensor) -> Tensor:
    """Returns a placeholder with the tensor's shape and strides.

    A single number is real, since the recorder lets an update work on those at once.
    """
    if tensor.numel() == 1:
        return torch.ones_like(tensor)
    layout = Layout.of(tensor)._replace(offset=0)
    return layout.placeholder(layout.span)


def with_groups(optimizer: Optimizer, groups: list[Group]) -> Optimizer:
    """Returns a twin with these groups. Settings may be tensors that a step changes, so they are
    copied."""
    twin = object.__new__(type(optimizer))
    vars(twin).update({name: it for name, it in vars(optimizer).items() if type(it) in NUMBERS})
    if is_low_bit(optimizer):  # another's attributes may lead to the real weights
        public = (name for name in vars(optimizer) if not name.startswith(("_", "step")))
        vars(twin).update({name: _copied(getattr(optimizer, name)) for name in public})
    for group in groups:
        group |= {key: it.clone() for key, it in group.items() if isinstance(it, Tensor)}
    vars(twin).update(defaults={**optimizer.defaults}, state=defaultdict(dict), param_groups=groups)
    return twin


def _copied(item: Any) -> Any:
    return copy.copy(item) if isinstance(item, dict) else item


def _first_states(optimizer: Optimizer, device: torch.device) -> dict[Tensor, Any]:
    """Records the first step on a tape of its own, for one weight of each shape."""

    def refuse(sync_point: SyncPoint) -> None:
        raise UnsupportedError(f"the optimizer needs real data, for {sync_point.name}")

    def copied(tensor: Tensor) -> Tensor:
        return tensor.clone() if has_data(tensor.untyped_storage()) else like(tensor)

    states: dict[Tensor, Any] = {}
    for group in optimizer.param_groups:
        layouts = {it: Layout.of(it) for it in group["params"] if it.requires_grad}
        samples = {layout: like(it).requires_grad_() for it, layout in layouts.items()}
        trial, tape = (
            with_groups(optimizer, [{**group, "params": [*samples.values()]}]),
            Tape(device),
        )
        recorder = UpdateRecorder(tape, Sites(), refuse, lambda tensor: tensor)
        with recorder.recording(), recorder:
            for sample in samples.values():
                sample.grad = torch.zeros_like(sample)
            step(trial)
        for weight, layout in layouts.items():
            states[weight] = map_tensors(copied, trial.state[samples[layout]])
    return states
