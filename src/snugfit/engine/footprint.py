"""Counts the persistent memory between steps: weights, gradients and optimizer state."""

import weakref
from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import compress, filterfalse
from operator import not_
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from snugfit._torch.dispatch import no_torch_function
from snugfit._torch.tensors import storage_key
from snugfit.backends import backend_for
from snugfit.backends.allocator import Addresses
from snugfit.capture import paged
from snugfit.capture.model_state import ModelState, gradients_of, modules_of, weights_of
from snugfit.capture.quantised import is_wrapper, parts_of, scales_of
from snugfit.capture.tensors import bytes_by_storage, has_data, is_plain, storages_in, tensors_in
from snugfit.engine.optimizer_state import State, state_of
from snugfit.graph import Site
from snugfit.units import MiB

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


class _Stepper(NamedTuple):
    """What is known of one optimizer."""

    is_named: bool  # all of its state counts, also that of other models' weights
    states: dict[int, State]  # by parameter group


class Footprint:
    def __init__(
        self,
        roots: Sequence[nn.Module],
        optimizers: Iterable[Optimizer],
        device: torch.device,
        may_tile: bool = True,
    ) -> None:
        self._may_tile = may_tile
        self._known: tuple[list[Tensor], list[Tensor]] | None = None
        # A paged gradient refers to its session, in a way that the garbage collector cannot follow.
        self._weak_roots, self._device = list(map(weakref.ref, roots)), device
        self._untrained: weakref.WeakSet[nn.Module] = weakref.WeakSet()  # of the roots
        self._optimizers: weakref.WeakKeyDictionary[Optimizer, _Stepper]
        self._optimizers = weakref.WeakKeyDictionary({it: _Stepper(True, {}) for it in optimizers})
        # The bytes of all-reduce buckets, given the storages of gradients: present, and to come.
        self.for_ranks: Callable[[Container[int]], tuple[int, int]] = lambda _: (0, 0)

    def count_buckets(self, for_ranks: Callable[[Container[int]], tuple[int, int]]) -> None:
        self.for_ranks = for_ranks

    def add_root(self, root: nn.Module, trains: bool) -> None:
        """Counts a model from now on. Unless it `trains`, no room is kept for its gradients."""
        parts = set(root.modules())
        kept = [other for other in self.roots if other not in parts]
        self._weak_roots, self._known = list(map(weakref.ref, (*kept, root))), None
        self._untrained.discard(root) if trains else self._untrained.add(root)

    def remove_root(self, root: nn.Module) -> None:
        self._weak_roots = [weakref.ref(other) for other in self.roots if other is not root]

    def note_training(self, module: nn.Module) -> None:
        """Keeps room from now on for the gradients of the model that this module is a part of."""
        for root in [root for root in self._untrained if module in modules_of([root])]:
            self._untrained.discard(root)

    def add_optimizer(self, optimizer: Optimizer) -> bool:
        """Counts what an optimizer has for these models' weights. Returns whether it is new."""
        # A wrapper, such as accelerate's, shares the state of the optimizer that it wraps.
        if is_new := all(optimizer.state is not other.state for other in self._optimizers):
            self._optimizers[optimizer] = _Stepper(False, {})
        return is_new

    def remove_optimizer(self, optimizer: Optimizer) -> None:
        del self._optimizers[optimizer]

    @property
    def roots(self) -> list[nn.Module]:
        return [root for ref in self._weak_roots if (root := ref()) is not None]

    @property
    def optimizers(self) -> list[Optimizer]:
        return list(self._optimizers)

    @property
    def optimizer_groups(self) -> list[int]:
        """The number of weights in each of the optimizers' parameter groups."""
        return [len(group["params"]) for it in self._optimizers for group in it.param_groups]

    @property
    def optimizer_of_all(self) -> str | None:
        """The name of an optimizer that needs all parameters at once."""
        found = (it for it in self._optimizers if isinstance(it, torch.optim.LBFGS))
        return next((f"{type(it).__name__} (L-BFGS)" for it in found), None)

    def standing(self) -> dict[Tensor, Site]:
        """Returns the weights, then their gradients, then the optimizers' state. The parts of
        those that are wrappers come last."""
        named = (pair for root in self.roots for pair in root.named_parameters())
        weights: dict[Tensor, Site] = {w: Site(name.rpartition(".")[0]) for name, w in named}
        found = dict(weights)
        with no_torch_function():
            found |= {w.grad: at for w, at in weights.items() if w.is_leaf and w.grad is not None}
            for optimizer in self._optimizers:
                for weight, site in weights.items():
                    found |= dict.fromkeys(tensors_in(optimizer.state.get(weight)), site)
        for wrapper in [*filter(is_wrapper, found)]:
            found |= dict.fromkeys(parts_of([wrapper]), found[wrapper])
        return found

    def multiples(self, trains: bool) -> Iterator[tuple[Tensor, int, int | None]]:
        """Yields each weight with its count of gradients, and its bytes of state (None if it is not
        updated)."""
        states: Counter[Tensor] = Counter()
        for _, group, state in self._groups():
            states.update({p: state.nbytes(p) for p in group["params"] if p.requires_grad})
        untrained = {p for root in self._untrained for p in root.parameters()}
        for weight in dict.fromkeys(p for root in self.roots for p in root.parameters()):
            count = states.get(weight) if weight.requires_grad else None
            is_trained = (trains and weight not in untrained) or count is not None
            is_due = weight.requires_grad and is_trained
            yield weight, int(is_due or (weight.is_leaf and weight.grad is not None)), count

    def gradients_to_come(self) -> int:
        """Returns the bytes of the gradients that do not exist yet, and will not be pages."""
        with no_torch_function():
            due = (weight for weight, count, _ in self.multiples(trains=True) if count)
            return sum(self._bytes(weight for weight in due if weight.grad is None).values())

    @contextmanager
    def knowing(self, model: ModelState) -> Iterator[None]:
        """Uses the weights that `model` has found in this context, to spare a walk of modules."""
        self._known = (model.parameters, model.buffers) if model.roots else None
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
        groups = list(self._groups())
        parameters, buffers = self._known or weights_of(modules_of(self.roots))
        gradients = gradients_of(parameters)
        states = [
            table
            for optimizer, stepper in self._optimizers.items()
            for table in (
                optimizer.state.values()
                if stepper.is_named
                else map(optimizer.state.get, parameters)
            )
        ]
        state = self._bytes([*gradients, *_tensors_in_state(states)])
        (buckets, to_come), pages_to_come = self.for_ranks(state), 0
        owners = [*map(paged.owner_of, parameters)]
        fixed = buffers + scales_of(parameters, lambda: modules_of(self.roots))
        weights = self._bytes([*compress(parameters, map(not_, owners)), *fixed])
        pages = {id(p): p.nbytes for p in compress(parameters, owners) if p.requires_grad}
        own = set(map(id, parameters if groups else ()))
        workspace = _AT_ONCE * max(pages.values(), default=0)
        workspace = min(workspace, _IN_TILES) if self._may_tile else workspace
        for optimizer, group, kept in groups:
            trained = [p for p in group["params"] if id(p) in own and p.requires_grad]
            sizes = [
                weights.get(storage_key(p), 0) if is_plain(p) else sum(self._bytes([p]).values())
                for p in trained
            ]
            for weight, size in zip(trained, sizes, strict=True):
                if not optimizer.state.get(weight):
                    to_come += kept.nbytes(weight) if size else 0
                    pages_to_come += kept.nbytes(weight) if id(weight) in pages else 0
            at_once = not backend_for(self._device).shares_ram
            itemsize = trained[0].itemsize if trained else 1
            workspace = max(workspace, update_of(group, kept, sizes, at_once, itemsize).workspace)
            if group.get("fused"):  # it has no access rule
                copies = 2 + kept.copies
                workspace = max([workspace, *(copies * pages.get(id(p), 0) for p in trained)])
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
        weights = (weight for root in self.roots for weight in root.parameters())
        scales = scales_of(weights, lambda: modules_of(self.roots))
        tensors = filterfalse(paged.owner_of, (*self.standing(), *buffers, *scales))
        with no_torch_function():
            made = (t for t in tensors if not torch.nn.parameter.is_lazy(t))
            storages = [storage for tensor in made for storage in storages_in(tensor)]
        return [storage.data_ptr() for storage in storages if has_data(storage)]

    def _bytes(self, tensors: Iterable[Tensor]) -> dict[int, int]:
        return bytes_by_storage(filterfalse(paged.owner_of, parts_of(tensors)), self._device)

    def _groups(self) -> Iterator[tuple[Optimizer, dict[str, Any], State]]:
        """Yields each parameter group with its optimizer, and the state that its weights get."""
        for optimizer, stepper in list(self._optimizers.items()):
            for number, group in enumerate(optimizer.param_groups):
                if number not in stepper.states:
                    stepper.states[number] = state_of(optimizer, group, backend_for(self._device))
                yield optimizer, group, stepper.states[number]


def _tensors_in_state(states: list[Any]) -> list[Tensor]:
    """Does what `tensors_in` would, more quickly for the usual dictionaries of tensors."""
    tables = (it.values() if type(it) is dict else [it] for it in states if it is not None)
    items = [item for table in tables for item in table]
    others = [item for item in items if type(item) is not Tensor]
    return [item for item in items if type(item) is Tensor] + list(tensors_in(others))


def update_of(
    group: dict[str, Any], state: State, sizes: list[int], at_once: bool, itemsize: int
) -> Update:
    """Estimates a group's update. `at_once` is whether the device defaults to `foreach`, and
    `itemsize` is that of the weights."""
    total, states = sum(sizes), state.copies
    if "snugfit_temporaries" in group:  # it stands for another library's optimizer
        of_all, of_largest = group["snugfit_temporaries"]
        workspace = of_all * total + of_largest * max(sizes, default=0)
        return Update(states * total, workspace, _PASSES[2] * total)
    if state.temporaries is not None:
        workspace = state.temporaries * max(sizes, default=0) // itemsize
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
