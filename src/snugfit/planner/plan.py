"""A plan: a graph, and the steps that run it."""

from dataclasses import dataclass

from snugfit.graph import Graph, Run, Step, Store
from snugfit.graph.lifetimes import plain_peak


@dataclass(frozen=True, repr=False)
class Plan:
    graph: Graph
    steps: tuple[Step, ...]
    planned_peak: int  # bytes
    seconds: float  # an estimate, from the simulator

    @property
    def plain_peak(self) -> int:
        return plain_peak(self.graph)

    @property
    def bytes_offloaded(self) -> int:
        stores = (step for step in self.steps if isinstance(step, Store))
        return sum(self.graph.buffers[b].nbytes for store in stores for b in store.buffers)

    @property
    def ops_recomputed(self) -> int:
        runs = sum(isinstance(step, Run) for step in self.steps)
        return runs - (len(self.graph.ops) - self.graph.done)

    def __repr__(self) -> str:
        return f"<Plan of {len(self.steps)} steps, peak {self.planned_peak} bytes>"
