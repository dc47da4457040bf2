"""Finds what one autograd node computes, by calling it on placeholders. Equal nodes share that."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from snugfit._torch.autograd import expected_gradients
from snugfit._torch.dispatch import no_dispatch_modes
from snugfit._torch.modes import ThreadMode
from snugfit._torch.tensors import is_view, storage_key, storage_of, storage_users
from snugfit.capture.operators import Treatment, decompose, describe, tensors_among
from snugfit.capture.prediction import Argument, Fresh, Prediction, Predictor
from snugfit.capture.tensors import Layout, is_ordinary
from snugfit.capture.values import Saved

Node = Any
_CACHED = 2048  # formulas


class Wanted(NamedTuple):
    """The gradient that an edge of a node has to carry."""

    shape: tuple[int, ...]
    dtype: torch.dtype


class Result(NamedTuple):
    """The gradient that a node sends along one of its edges."""

    edge: int
    gradient: Fresh
    made: int | None  # which of the node's new storages it is in
    passed: int | None  # or else, the port whose gradient it shares memory with
    is_view: bool


@dataclass(eq=False)
class Formula:
    """What a node does with gradients of given layouts. It holds no tensor."""

    key: int  # equal for nodes that cost the same
    flops: int = 0
    traffic: int = 0
    workspace: int = 0
    # Its kernels, each with the bytes of results and temporaries that are alive while it runs.
    kernels: list[tuple[Prediction, int]] = field(default_factory=list)
    reads: list[int] = field(default_factory=list)  # positions among its saved tensors
    made: list[int] = field(default_factory=list)  # the bytes of its new storages
    results: list[Result] = field(default_factory=list)
    is_guessed: bool = False  # its node could not be called on placeholders

    @cached_property
    def chief(self) -> Prediction | None:
        """The kernel that does most of its work."""
        kernels = (kernel for kernel, _ in self.kernels)
        return max(kernels, key=lambda kernel: (kernel.flops, kernel.traffic), default=None)


class Question(NamedTuple):
    """All that a formula depends on, besides the forward op."""

    name: str
    arrived: tuple[tuple[int, Fresh], ...]  # by port
    wanted: tuple[Wanted | None, ...]  # by edge


class Formulas(ThreadMode):
    def __init__(self, device: torch.device, predictor: Predictor) -> None:
        super().__init__()
        self._device, self._predict = device, predictor.predict
        self._known: OrderedDict[Hashable, Formula] = OrderedDict()
        self._formula, self._saves = Formula(0), list[Any]()
        self._temporaries: dict[int, UntypedStorage] = {}

    def of(
        self, node: Node | None, question: Question, saves: list[Any], forward: Hashable | None
    ) -> Formula:
        """Returns a node's formula, or a guess if the node is None and so may not be called.

        `forward` stands for its forward op, if that is known. `saves` is what the node lists as
        packed. Any more that it reads, as a node does that wraps another, is added to that.
        """
        key = forward, question, Prediction.corrections
        if formula := self._known.get(key):
            return formula
        self._saves, listed = saves, len(saves)
        try:
            formula = self._inferred(node, question)
        finally:
            self._saves, self._temporaries = [], {}
        if forward and len(saves) == listed and not formula.is_guessed:
            self._known[key] = formula
            if len(self._known) > _CACHED:
                self._known.popitem(last=False)
        return formula

    def unpack(self, saved: Saved) -> Tensor:
        at = next((at for at, it in enumerate(self._saves) if it is saved), len(self._saves))
        self._saves[at : at + 1] = [saved]
        self._formula.reads.append(at)
        if saved.tensor is not None and not is_ordinary(saved.tensor):
            raise NotImplementedError
        layout = saved.layout or Layout.of(saved.tensor)  # type: ignore[arg-type]
        with no_dispatch_modes():
            return layout.placeholder(layout.span)

    def __torch_dispatch__(
        self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        treatment = describe(op, self._device.type).treatment
        if treatment is Treatment.METADATA:
            return op(*args, **kwargs)
        if treatment is Treatment.COMPOSITE:
            with self:
                return decompose(op, args, kwargs)
        prediction = self._predict(op, args, kwargs) if treatment is Treatment.KERNEL else None
        if not prediction:
            raise NotImplementedError
        results: list[Tensor | None] = []
        for result in prediction.results:
            if isinstance(result, Fresh):
                tensor = result.layout.placeholder(result.nbytes)
                self._temporaries[storage_key(tensor)] = storage_of(tensor)
                results.append(tensor)
            elif isinstance(result, Argument):
                results.append(tensors_among(args, kwargs)[result.position])
            else:
                results.append(None)
        formula = self._formula
        live = sum(s.nbytes() for key, s in self._temporaries.items() if storage_users(key) > 1)
        formula.workspace = max(formula.workspace, live + prediction.workspace)
        formula.key = hash((formula.key, prediction.key))
        formula.kernels.append((prediction, live))
        formula.flops += prediction.flops
        formula.traffic += prediction.traffic
        return prediction.nested(results)

    def _inferred(self, node: Node | None, question: Question) -> Formula:
        formula = self._formula = Formula(hash(question.name))
        arrived = {port: it.layout.placeholder(it.nbytes) for port, it in question.arrived}
        results = node and self._call(node, arrived.get)
        results = results or self._guess(question)
        made: dict[int, int] = {}
        ports = {storage_key(gradient): port for port, gradient in arrived.items()}
        for edge, (wanted, result) in enumerate(zip(question.wanted, results, strict=True)):
            if wanted is None or result is None:
                continue
            if (result.shape, result.dtype) != wanted:
                result = self._dense(wanted)  # the engine sums or converts it
                formula.workspace += result.nbytes
            key, storage = storage_key(result), storage_of(result)
            if key not in ports and key not in made:
                made[key] = len(made)
                formula.made.append(storage.nbytes())
                self._temporaries[key] = storage
            gradient = Fresh(Layout.of(result), storage.nbytes())
            formula.results.append(
                Result(edge, gradient, made.get(key), ports.get(key), is_view(result))
            )
        formula.workspace = max(0, formula.workspace - sum(formula.made))
        return formula

    def _call(self, node: Node, at: Callable[[int], Tensor | None]) -> tuple[Any, ...] | None:
        """Returns a node's gradients, or None if they depend on the data."""
        with suppress(Exception), torch.no_grad(), self:
            results = node(*map(at, range(len(expected_gradients(node)))))
            results = results if isinstance(results, tuple) else (results,)
            return results if all(r is None or is_ordinary(r) for r in results) else None
        return None

    def _guess(self, question: Question) -> tuple[Tensor | None, ...]:
        """Assumes a dense gradient for each edge, and a workspace of twice the largest tensor."""
        formula = self._formula
        results = tuple(wanted and self._dense(wanted) for wanted in question.wanted)
        made = [result.nbytes for result in results if result is not None]
        sizes = made + [gradient.layout.nbytes for _, gradient in question.arrived]
        formula.reads = [at for at, saved in enumerate(self._saves) if type(saved) is Saved]
        formula.key, formula.is_guessed = hash((question.name, *sizes)), True
        formula.traffic = sum(sizes)
        formula.workspace = sum(made) + 2 * max(sizes, default=0)
        return results

    def _dense(self, wanted: Wanted) -> Tensor:
        layout = Layout.contiguous(*wanted, self._device)
        return layout.placeholder(layout.nbytes)
