"""Counts the persistent memory between steps: weights, gradients and optimizer state."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import compress, filterfalse
from operator import not_
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from snugfit._torch import settings
from snugfit._torch.dispatch import no_torch_function
from snugfit._torch.tensors import storage_key
from snugfit.backends import backend_for
from snugfit.backends.allocator import Addresses
from snugfit.capture import paged
from snugfit.capture.model_state import ModelState, gradients_of, modules_of, weights_of
from snugfit.capture.tensors import bytes_by_storage, has_data, is_plain, storages_in, tensors_in
from snugfit.graph import Site
from snugfit.units import MiB

_GUESSED_STATES = 2  # Adam's, for an optimizer that cannot be tried out
_AT_ONCE = 3  # tensors of a page's size, in an op that updates it or adds to its gradient
_IN_TILES = 10 * MiB  # enough for the same, if that op is tiled
_PASSES = (3, 8, 20)  # over a weight's bytes in an update: SGD's, with momentum, and Adam's


class Update(NamedTuple):
    """The bytes of an optimizer's step."""

    state: int
    workspace: int
    traffic: int


class PersistentMemory(NamedTuple):
    weights: dict[int, int]  # bytes, by storage
    state: int  # gradients and optimizer state
    state_to_come: int  # what the optimizer's first step will add
    optimizer_workspace: int | None
    pages_to_come: int = 0  # the state that will be paged from the start
    addresses: Addresses | None = None  # of the storages that it has counted

    @property
    def present(self) -> int:
        return sum(self.weights.values()) + self.state


class Footprint:
    def __init__(
        self,
        roots: Sequence[nn.Module],
        optimizer: Optimizer | None,
        device: torch.device,
        may_tile: bool = True,
    ) -> None:
        self._may_tile = may_tile
        self._known: tuple[list[Tensor], list[Tensor]] | None = None
        # A paged gradient refers to its session, in a way that the garbage collector cannot follow.
        self._weak_roots, self._device = list(map(weakref.ref, roots)), device
        self._weak_optimizer = weakref.ref(optimizer) if optimizer else lambda: None
        self._states_per_weight: dict[int, int] = {}  # by parameter group
        # The bytes of all-reduce buckets, given the storages of gradients: present, and to come.
        self.for_ranks: Callable[[Container[int]], tuple[int, int]] = lambda _: (0, 0)

    def count_buckets(self, for_ranks: Callable[[Container[int]], tuple[int, int]]) -> None:
        self.for_ranks = for_ranks

    @property
    def roots(self) -> list[nn.Module]:
        return [root for ref in self._weak_roots if (root := ref()) is not None]

    @property
    def _optimizer(self) -> Optimizer | None:
        return self._weak_optimizer()

    @property
    def optimizer_groups(self) -> list[int]:
        """The number of weights in each of the optimizer's parameter groups."""
        return [len(it["params"]) for it in self._optimizer.param_groups] if self._optimizer else []

    @property
    def optimizer_of_all(self) -> str | None:
        """The name of an optimizer that needs all parameters at once."""
        is_one = isinstance(self._optimizer, torch.optim.LBFGS)
        return f"{type(self._optimizer).__name__} (L-BFGS)" if is_one else None

    def standing(self) -> dict[Tensor, Site]:
        """Returns the weights, then their gradients, then the optimizer's state."""
        named = (pair for root in self.roots for pair in root.named_parameters())
        weights: dict[Tensor, Site] = {w: Site(name.rpartition(".")[0]) for name, w in named}
        found, states = dict(weights), self._optimizer.state if self._optimizer else {}
        with no_torch_function():
            found |= {w.grad: at for w, at in weights.items() if w.is_leaf and w.grad is not None}
            for weight, site in weights.items():
                found |= dict.fromkeys(tensors_in(states.get(weight)), site)
        return found

    def multiples(self, trains: bool) -> Iterator[tuple[Tensor, int, int | None]]:
        """Yields each weight with its counts of gradients and states (None if not updated)."""
        groups = enumerate(self._optimizer.param_groups if self._optimizer else [])
        states = {p: self._states(at, group) for at, group in groups for p in group["params"]}
        for weight in dict.fromkeys(p for root in self.roots for p in root.parameters()):
            count = states.get(weight) if weight.requires_grad else None
            is_due = weight.requires_grad and (trains or count is not None)
            yield weight, int(is_due or (weight.is_leaf and weight.grad is not None)), count

    @contextmanager
    def knowing(self, model: ModelState) -> Iterator[None]:
        """Uses the weights that `model` has found in this context, to spare a walk of modules."""
        self._known = model.parameters, model.buffers
        try:
            yield
        finally:
            self._known = None

    def persistent(self, on_tape: Container[int] = ()) -> PersistentMemory:
        """Counts persistent memory, except what a tape counts: pages, and the gradients `on_tape`
        that a recorded backward pass touches."""
        with no_torch_function():
            return self._count(on_tape)

    def _count(self, on_tape: Container[int]) -> PersistentMemory:
        groups = self._optimizer.param_groups if self._optimizer else []
        parameters, buffers = self._known or weights_of(modules_of(self.roots))
        gradients = gradients_of(parameters)
        states: Any = self._optimizer.state if self._optimizer else {}
        state = self._bytes([*gradients, *_tensors_in_state(states)])
        (buckets, to_come), pages_to_come = self.for_ranks(state), 0
        owners = [*map(paged.owner_of, parameters)]
        weights = self._bytes([*compress(parameters, map(not_, owners)), *buffers])
        pages = {id(p): p.nbytes for p in compress(parameters, owners) if p.requires_grad}
        own = set(map(id, parameters if groups else ()))
        workspace = _AT_ONCE * max(pages.values(), default=0)
        workspace = min(workspace, _IN_TILES) if self._may_tile else workspace
        for number, group in enumerate(groups):
            trained = [p for p in group["params"] if id(p) in own and p.requires_grad]
            sizes = [
                weights.get(storage_key(p), 0) if is_plain(p) else sum(self._bytes([p]).values())
                for p in trained
            ]
            copies = self._states(number, group)
            for weight, size in zip(trained, sizes, strict=True):
                if not states.get(weight):
                    to_come += copies * size
                    pages_to_come += copies * pages.get(id(weight), 0)
            at_once = not backend_for(self._device).shares_ram
            workspace = max(workspace, update_of(group, copies, sizes, at_once).workspace)
            if group.get("fused"):  # it has no access rule
                workspace = max([workspace, *((2 + copies) * pages.get(id(p), 0) for p in trained)])
        return PersistentMemory(
            weights,
            buckets + sum(n for key, n in state.items() if key not in on_tape),
            to_come,
            workspace if groups or workspace else None,
            pages_to_come,
            self._addresses,
        )

    def _addresses(self) -> list[int]:
        buffers = (buffer for root in self.roots for buffer in root.buffers())
        tensors = filterfalse(paged.owner_of, (*self.standing(), *buffers))
        with no_torch_function():
            made = (t for t in tensors if not torch.nn.parameter.is_lazy(t))
            storages = [storage for tensor in made for storage in storages_in(tensor)]
        return [storage.data_ptr() for storage in storages if has_data(storage)]

    def _bytes(self, tensors: Iterable[Tensor]) -> dict[int, int]:
        return bytes_by_storage(filterfalse(paged.owner_of, tensors), self._device)

    def _states(self, number: int, group: dict[str, Any]) -> int:
        if number not in self._states_per_weight:
            assert self._optimizer
            self._states_per_weight[number] = states_per_weight(
                self._optimizer, group, self._device
            )
        return self._states_per_weight[number]


def _tensors_in_state(states: Mapping[Any, Any]) -> list[Tensor]:
    """Does what `tensors_in` would, more quickly for the usual dictionaries of tensors."""
    tables = (it.values() if type(it) is dict else [it] for it in states.values())
    items = [item for table in tables for item in table]
    others = [item for item in items if type(item) is not Tensor]
    return [item for item in items if type(item) is Tensor] + list(tensors_in(others))


def update_of(group: dict[str, Any], states: int, sizes: list[int], at_once: bool) -> Update:
    """Estimates a group's update. `at_once` is whether the device defaults to `foreach`."""
    total = sum(sizes)
    if "snugfit_temporaries" in group:  # it stands for another library's optimizer
        of_all, of_largest = group["snugfit_temporaries"]
        workspace = of_all * total + of_largest * max(sizes, default=0)
        return Update(states * total, workspace, _PASSES[2] * total)
    if group.get("fused"):
        return Update(states * total, 0, (3 + 2 * states) * total)
    decays = bool(group.get("weight_decay")) and not group.get("decoupled_weight_decay")
    temporaries = int(group.get("nesterov", states))  # SGD's momentum is updated in place
    if group.get("foreach") or (group.get("foreach") is None and at_once):
        workspace = (min(temporaries, 1) + decays) * total
    else:
        workspace = (min(temporaries, 2) + decays) * max(sizes, default=0)
    return Update(states * total, workspace, _PASSES[min(states, 2)] * total)


def states_per_weight(optimizer: Optimizer, group: dict[str, Any], device: torch.device) -> int:
    """Returns an optimizer's state tensors per weight, from one step of a copy on a tiny one."""
    try:
        with settings.bare(), torch.inference_mode(False), torch.random.fork_rng(devices=[]):
            weight = torch.ones(3, 5, device=device, requires_grad=True)
            weight.grad = torch.ones_like(weight)
            twin = object.__new__(type(optimizer))
            groups = [{**group, "params": [weight]}]
            twin.__setstate__(
                {
                    "defaults": {**optimizer.defaults},
                    "state": defaultdict(dict),
                    "param_groups": groups,
                }
            )
            step = type(optimizer).step
            getattr(step, "__wrapped__", step)(twin)  # past the user's hooks
    except Exception:
        return _GUESSED_STATES
    return sum(tensor.shape == weight.shape for tensor in tensors_in(twin.state[weight]))
