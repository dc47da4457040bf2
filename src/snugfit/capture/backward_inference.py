"""Infers the shapes and costs of a call's backward pass, node by node."""

import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.autograd.function import BackwardCFunction

from snugfit._torch.autograd import expected_gradients, module_of_function, packed_by, sequence_of
from snugfit._torch.inductor import is_compiled_node
from snugfit.capture.backward_pass import BackwardPass
from snugfit.capture.derivatives import Derivative, Elsewhere, Flow, Leaf, Port, Seed, Target
from snugfit.capture.formulas import Formulas, Node, Question, Wanted
from snugfit.capture.prediction import Fresh
from snugfit.capture.tensors import Layout, is_ordinary
from snugfit.graph import Site

__all__ = ["BackwardInference", "Node", "Origins", "derivative_of"]

_NOTE = "snugfit"  # where a node's metadata holds our record of it


@dataclass
class Origins:
    """What the forward pass of a call has seen of its autograd nodes, by sequence number."""

    first: int
    sites: dict[int, Site] = field(default_factory=dict)
    foreign: set[int] = field(default_factory=set)  # the model itself packs what these save
    # The ops that ran from its making to that of the next one. None stands for an unknown op.
    ops: dict[int, list[Hashable]] = field(default_factory=dict)

    def include(self, sequence: int) -> None:
        """Counts a node as the call's own, though it may have been made just before that began."""
        self.first = min(self.first, sequence)


class BackwardInference(BackwardPass[Fresh]):
    def __init__(self, formulas: Formulas, origins: Origins, unwrap: Callable[[Any], Any]) -> None:
        """`unwrap` finds the `Saved` in what a hook has packed."""
        super().__init__()
        self._formulas, self._origins, self._unwrap = formulas, origins, unwrap
        self._nodes: dict[Derivative, Node] = {}
        self._edges: dict[Derivative, list[tuple[Target | None, int, Wanted | None]]] = {}
        self._seeds: dict[Port, Fresh] = {}
        self._found: list[tuple[Node, Derivative]] = []
        self._unvisited: list[Derivative] = []
        self._site = Site()

    def infer(self, outputs: Iterable[Tensor]) -> list[tuple[Node, Derivative]]:
        """Returns the call's nodes that a gradient reaches from `outputs`, in autograd's order."""
        for output in outputs:
            target = self._target(output.grad_fn) if output.grad_fn else None
            if isinstance(target, Derivative) and target in self._nodes:
                port, nbytes = output.output_nr, output.numel() * output.itemsize
                target.exposed[port] = Seed(nbytes, output.numel() == 1)
                self._seeds[target, port] = _like(output)
        while self._unvisited:
            derivative = self._unvisited.pop()
            edges = self._nodes[derivative].next_functions
            self._edges[derivative] = [
                (node and self._target(node), port, node and _wanted(node, port))
                for node, port in edges
            ]
        self.run(sorted(self._nodes, key=lambda derivative: -derivative.sequence))
        return self._found

    def _seed(self, node: Derivative, port: int) -> Fresh:
        return self._seeds[node, port]

    def _call(self, node: Derivative, arrived: dict[int, Fresh]) -> Iterator[tuple[Flow, Fresh]]:
        real, edges, origins = self._nodes[node], self._edges[node], self._origins
        if not arrived:
            del real.metadata[_NOTE]
            return
        self._site = node.site = origins.sites.get(node.sequence, self._site)
        is_callable = not (isinstance(real, BackwardCFunction) or node.sequence in origins.foreign)
        node.runs_python = not is_callable and (node.sequence in origins.foreign or _is_users(real))
        node.is_compiled = is_compiled_node(real)
        ops = origins.ops.get(node.sequence) if is_callable else None
        question = Question(node.name, (*arrived.items(),), tuple([edge[2] for edge in edges]))
        saves = list(map(self._unwrap, packed_by(real)))
        forward = tuple(ops) if ops and None not in ops else None
        formula = self._formulas.of(real if is_callable else None, question, saves, forward)
        node.formula, node.saves = formula, [weakref.ref(saves[at]) for at in formula.reads]
        self._found.append((real, node))
        for edge, gradient, made, passed, is_view in formula.results:
            target, port, _ = edges[edge]
            assert target
            nbytes = gradient.layout.nbytes
            fits = isinstance(target, Leaf) and _has_strides_of(target.tensor(), gradient.layout)
            node.flows.append(Flow(target, port, edge, nbytes, made, passed, is_view, fits))
            yield node.flows[-1], gradient

    def _add(self, earlier: Fresh, gradient: Fresh, flow: Flow) -> Fresh:
        return _dense(earlier.layout)

    def _target(self, node: Node) -> Target:
        notes = node.metadata
        if _NOTE not in notes:
            name, sequence = node.name(), sequence_of(node)
            if name == "torch::autograd::AccumulateGrad":
                notes[_NOTE] = Leaf(weakref.ref(node.variable))
            elif sequence < self._origins.first:
                notes[_NOTE] = Elsewhere(sequence)
            else:
                notes[_NOTE] = derivative = Derivative(name, sequence)
                self._nodes[derivative] = node
                self._unvisited.append(derivative)
        return notes[_NOTE]  # type: ignore[no-any-return]


def derivative_of(node: Node) -> Derivative | None:
    note = node.metadata.get(_NOTE)
    return note if isinstance(note, Derivative) else None


def _is_users(function: Node) -> bool:
    known = "torch.nn.", "torch.distributed.fsdp.", "snugfit."
    return not module_of_function(function).startswith(known)


def _wanted(node: Node, port: int) -> Wanted | None:
    metadata = expected_gradients(node)[port]
    return None if metadata.is_nested_tensor else Wanted(tuple(metadata.shape), metadata.dtype)


def _like(output: Tensor) -> Fresh:
    if is_ordinary(output):
        return _dense(Layout.of(output))
    return _dense(Layout.contiguous(output.shape, output.dtype, output.device))


def _dense(layout: Layout) -> Fresh:
    if layout.span != layout.nbytes or layout.offset:
        layout = Layout.contiguous(layout.shape, layout.dtype, layout.device)
    return Fresh(layout, layout.nbytes)


def _has_strides_of(leaf: Tensor | None, gradient: Layout) -> bool:
    if leaf is None or not is_ordinary(leaf):
        return False
    return Layout.of(leaf)._replace(offset=0).same_addresses(gradient)
