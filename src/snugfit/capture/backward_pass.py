"""The one model of autograd's engine: where gradients start, wait, are added up, and end.

Subclasses say what a gradient is: a layout, a buffer of a graph, or a recorded placeholder.
"""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Container, Iterable, Sequence
from typing import Generic, TypeVar

from snugfit.capture.derivatives import Derivative, Elsewhere, Flow, Leaf, Port, Target

Gradient = TypeVar("Gradient")


class BackwardPass(ABC, Generic[Gradient]):
    def __init__(self) -> None:
        self._waiting: dict[Target, dict[int, Gradient]] = {}  # by port

    @abstractmethod
    def _seed(self, node: Derivative, port: int) -> Gradient | None:
        """Returns the gradient that the user sends to an output."""

    @abstractmethod
    def _call(
        self, node: Derivative, arrived: dict[int, Gradient]
    ) -> Iterable[tuple[Flow, Gradient | None]]:
        """Runs a node, and yields the gradient of each of its flows."""

    @abstractmethod
    def _add(self, earlier: Gradient, gradient: Gradient, flow: Flow) -> Gradient:
        """Returns the sum of two gradients for one port."""

    def _accumulate(self, leaf: Leaf, gradient: Gradient, flow: Flow) -> None:
        """Gives a leaf its gradient, as soon as the last part of that has come by `flow`."""

    def _leave(self, gradients: Iterable[Gradient]) -> None:
        """Gives up the gradients of a node outside the pass, whose turn has come."""

    def run(self, nodes: Sequence[Derivative], unseeded: Container[Port] = ()) -> None:
        """Runs the nodes in this order. The user sends nothing to the `unseeded` outputs."""
        waiting, inside = self._waiting, set(nodes)
        unsent = Counter(flow.target for node in nodes for flow in node.flows)
        outside: dict[Derivative | Elsewhere, None] = {}
        for node, port in seeded(nodes):
            if (node, port) not in unseeded and (seed := self._seed(node, port)) is not None:
                waiting.setdefault(node, {})[port] = seed
        for node in nodes:
            for due in [other for other in outside if other.sequence > node.sequence]:
                del outside[due]
                self._leave(waiting.pop(due).values())
            for flow, gradient in self._call(node, waiting.pop(node, {})):
                target, port = flow.target, flow.port
                if gradient is not None:
                    ports = waiting.setdefault(target, {})
                    ports[port] = (
                        self._add(ports[port], gradient, flow) if port in ports else gradient
                    )
                if isinstance(target, Leaf):
                    unsent[target] -= 1
                    if not unsent[target] and target in waiting:
                        self._accumulate(target, waiting.pop(target)[port], flow)
                elif target not in inside and target in waiting:
                    outside[target] = None
        for due in outside:
            self._leave(waiting.pop(due).values())


def seeded(nodes: Sequence[Derivative]) -> Iterable[Port]:
    """Yields the outputs that get a gradient. Those that a scalar loss was made from get none."""
    behind_loss: set[Target] = set()
    for node in nodes:
        if node in behind_loss or any(seed.scalar for seed in node.exposed.values()):
            behind_loss.update(flow.target for flow in node.flows)
        for port, seed in node.exposed.items():
            if seed.scalar or node not in behind_loss:
                yield node, port
