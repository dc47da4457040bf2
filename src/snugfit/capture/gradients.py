"""Finds the buffers that hold the gradients of a backward pass, and the ops that touch them."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from torch import Tensor

from snugfit.capture.backward_pass import BackwardPass
from snugfit.capture.derivatives import Derivative, Flow, Leaf
from snugfit.graph import Buffer, Kind, Site


@dataclass
class Traffic:
    """The gradient buffers that one backward op touches."""

    reads: list[int]
    writes: list[int]
    engine: int = 0  # bytes that autograd itself moves afterwards, to add and to copy gradients


class GradientBuffers(BackwardPass[int]):
    def __init__(self, buffers: list[Buffer], is_paged: Callable[[Tensor | None], object]) -> None:
        """Adds to `buffers`. `is_paged` tells whether a leaf's gradient is going to be a page."""
        super().__init__()
        self.seeds: list[int] = []
        self.traffic: list[Traffic] = []  # of each node
        self._buffers, self._is_paged, self._site = buffers, is_paged, Site()
        self._holders: Counter[int] = Counter()
        self._borrowed: set[int] = set()  # the engine cannot add to these in place

    def _seed(self, node: Derivative, port: int) -> int:
        self._site = node.site
        self.seeds.append(buffer := self._new(node.exposed[port].nbytes))
        self._borrowed.add(buffer)
        self._holders[buffer] += 1
        return buffer

    def _call(self, node: Derivative, arrived: dict[int, int]) -> Iterator[tuple[Flow, int | None]]:
        self._site = node.site
        made = list(map(self._new, node.formula.made))
        self.traffic.append(Traffic(list(arrived.values()), list(made)))
        for flow in node.flows:
            buffer = made[flow.made] if flow.made is not None else arrived.get(flow.passed)  # type: ignore[arg-type]
            if buffer is not None:
                self._holders[buffer] += 1
                if flow.is_view or self._buffers[buffer].nbytes != flow.nbytes:
                    self._borrowed.add(buffer)
            yield flow, buffer
        self._holders.subtract(arrived.values())

    def _add(self, earlier: int, gradient: int, flow: Flow) -> int:
        traffic, total = self.traffic[-1], earlier
        traffic.reads.append(earlier)
        traffic.engine += 3 * flow.nbytes
        self._holders.subtract((earlier, gradient))
        if self._holders[earlier] or earlier in self._borrowed:
            traffic.writes.append(total := self._new(flow.nbytes))
        self._holders[total] += 1
        return total

    def _accumulate(self, leaf: Leaf, gradient: int, flow: Flow) -> None:
        traffic = self.traffic[-1]
        self._holders[gradient] -= 1
        if leaf.has_gradient:
            traffic.engine += 3 * flow.nbytes
            return
        if not (flow.fits_leaf and self._buffers[gradient][:2] == (flow.nbytes, Kind.GRADIENT)):
            traffic.engine += 2 * flow.nbytes
            traffic.writes.append(gradient := self._new(flow.nbytes))
        kind = Kind.PAGED if self._is_paged(leaf.tensor()) else Kind.WEIGHT_GRADIENT
        self._buffers[gradient] = self._buffers[gradient]._replace(kind=kind)

    def _leave(self, gradients: Iterable[int]) -> None:
        self.traffic[-1].reads += gradients

    def _new(self, nbytes: int) -> int:
        self._buffers.append(Buffer(nbytes, Kind.GRADIENT, site=self._site))
        return len(self._buffers) - 1
