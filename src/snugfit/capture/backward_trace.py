"""Records the kernels that a backward pass is expected to run, so that a tiled forward pass knows
what to store for it. They never run: the pass itself is recorded afresh."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from snugfit._torch import profiling
from snugfit._torch.autograd import expected_gradients
from snugfit._torch.dispatch import no_autocast, no_torch_function
from snugfit.capture.backward_inference import Node, derivative_of
from snugfit.capture.backward_pass import BackwardPass
from snugfit.capture.derivatives import Derivative, Flow, Leaf, Port
from snugfit.capture.kernel import Kernel
from snugfit.capture.recorder import Recorder
from snugfit.capture.rules.table import rule_for
from snugfit.capture.saving import Saver
from snugfit.capture.tape import SyncPoint, Tape
from snugfit.capture.values import Slot, Value
from snugfit.graph import Site


class BackwardTrace(NamedTuple):
    kernels: list[Kernel]
    seeds: list[Value]  # the gradients that the user will send
    gradients: list[Value]  # those that leave the model as real tensors
    claimed: Counter[Slot]  # how many of each slot's saves the pass uses up


def trace_backward(saver: Saver, nodes: Iterable[Node], planned: Collection[Port]) -> BackwardTrace:
    """The gradients for `planned` outputs will come from ops that are recorded too."""
    tape, found = saver.tape, _with_earlier_calls(nodes, set(saver.tape.derivatives()))
    traced = _TracedPass(tape, found, planned)
    with (
        tape.set_aside() as kernels,
        saver.while_recording(),
        torch.no_grad(),
        profiling.hidden(),
        no_autocast(),
        no_torch_function(),
        Recorder(tape, traced, _refuse, saver.pack, backward=True),
    ):
        traced.run(sorted(found, key=lambda derivative: -derivative.sequence))
    return BackwardTrace(kernels, traced.seeds, traced.gradients, traced.claimed)


def _refuse(sync_point: SyncPoint) -> None:
    raise NotImplementedError


def _with_earlier_calls(nodes: Iterable[Node], on_tape: set[Derivative]) -> dict[Derivative, Node]:
    found, stack = dict[Derivative, Node](), list(nodes)
    while stack:
        derivative = derivative_of(node := stack.pop())
        if derivative and derivative in on_tape and derivative not in found:
            found[derivative] = node
            stack += [target for target, _ in node.next_functions if target is not None]
    return found


class _TracedPass(BackwardPass[Tensor]):
    """Calls autograd's nodes on recorded placeholders, but no hooks and none of the user's code."""

    def __init__(
        self, tape: Tape, nodes: dict[Derivative, Node], planned: Collection[Port]
    ) -> None:
        super().__init__()
        self._tape, self._nodes, self._planned, self._site = tape, nodes, planned, Site()
        self._ruleless = {kernel.sequence for kernel in tape.kernels if not rule_for(kernel.op)}
        self.seeds: list[Value] = []
        self.gradients: list[Value] = []
        self.claimed: Counter[Slot] = Counter()

    def here(self) -> Site:
        return self._site

    def _seed(self, node: Derivative, port: int) -> Tensor:
        self._site = node.site
        gradient = self._blank(self._nodes[node], port)
        if (node, port) not in self._planned and self._tape.kernels:
            self._tape.kernels[-1].parts = []
            self.seeds.append(self._tape.slot_of(gradient).value)
        return gradient

    def _call(
        self, node: Derivative, arrived: dict[int, Tensor]
    ) -> Iterator[tuple[Flow, Tensor | None]]:
        self._site, edges = node.site, self._nodes[node].next_functions
        results = self._results(node, arrived) if arrived else [None] * len(edges)
        for flow in node.flows:
            if results is None:
                yield flow, self._blank(*edges[flow.edge])
            elif (gradient := results[flow.edge]) is None:
                yield flow, None
            else:
                wanted = expected_gradients(edges[flow.edge][0])[flow.port]
                yield flow, gradient.sum_to_size(wanted.shape).to(wanted.dtype)

    def _results(self, derivative: Derivative, arrived: dict[int, Tensor]) -> list[Any] | None:
        """Returns None for a node that cannot be tried. Its saves then stay recoverable."""
        node = self._nodes[derivative]
        try:
            if derivative.formula.is_guessed:
                raise NotImplementedError
            results = node(*map(arrived.get, range(len(expected_gradients(node)))))
        except Exception:
            is_whole = derivative.sequence in self._ruleless
            return self._as_whole(derivative, arrived) if is_whole else None
        self.claimed.update(saved.slot for saved in derivative.saved() if saved.slot)
        return list(results) if isinstance(results, tuple) else [results]

    def _as_whole(self, derivative: Derivative, arrived: dict[int, Tensor]) -> list[Any]:
        """The backward op of one with no rule is taken to have none either."""
        first, edges = len(self._tape.kernels), self._nodes[derivative].next_functions
        flowing = {flow.edge for flow in derivative.flows}
        results = [self._blank(*edge) if at in flowing else None for at, edge in enumerate(edges)]
        for gradient in arrived.values():
            gradient.sum()
        for kernel in self._tape.kernels[first:]:
            kernel.parts = []
        return results

    def _add(self, earlier: Tensor, gradient: Tensor, flow: Flow) -> Tensor:
        return earlier + gradient

    def _accumulate(self, leaf: Leaf, gradient: Tensor, flow: Flow) -> None:
        if self._tape.pages_gradient(leaf.tensor()):
            # The sum stands for its way to a slower tier. One that nothing reads would not be made.
            self._leave([gradient.sum()])
        elif leaf.has_gradient:
            gradient.sum()  # like adding it to the old one, this needs all of it once
            self._tape.kernels[-1].parts = []
        else:
            self._leave([gradient])

    def _leave(self, gradients: Iterable[Tensor]) -> None:
        values = (self._tape.slot_of(gradient).value for gradient in gradients)
        self.gradients += [value for value in values if not value.external]

    def _blank(self, node: Node, port: int) -> Tensor:
        wanted = expected_gradients(node)[port]
        return torch.empty(wanted.shape, dtype=wanted.dtype, device=self._tape.device)
