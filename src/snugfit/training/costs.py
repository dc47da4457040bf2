"""Learns what ops cost from their first runs, which the plan has to make anyway."""

from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple

from snugfit.capture.program import Measurement
from snugfit.cost import Device
from snugfit.graph import Graph
from snugfit.runtime.machine import Machine
from snugfit.units import MiB

_REMEMBERED = 16384  # kinds of call
_TELLING = 4 * MiB  # in an op that moves less, fixed overheads would pass for a share of its size


class Work(NamedTuple):
    key: int
    name: str
    flops: int
    traffic: int
    workspace: int  # the estimate


class Costs:
    """Each kind of call is measured in two steps, since its very first run is slow."""

    def __init__(self, machine: Machine) -> None:
        self._machine, self._roofline = machine, machine.describe(0).roofline
        self.measured: dict[int, Measurement] = {}
        self.step = 0
        self._due_after: dict[int, int] = {}  # key: the step of its first measurement
        self._totals: dict[str, list[float]] = defaultdict(lambda: [0.0, 0.0])
        self._excess: dict[str, float] = {}  # by op name: workspace over its estimate / traffic
        self._began = 0.0

    def wants(self, key: int) -> bool:
        return key not in self.measured or self._due_after.get(key, self.step) < self.step

    def begin(self) -> None:
        self._machine.meter.watch_op()
        self._began = self._machine.clock()

    def end(self, work: Work, results: int) -> None:
        """`results` is the bytes that the op was expected to leave behind."""
        meter = self._machine.meter
        seconds = self._machine.clock() - self._began
        workspace = max(0, meter.peak_of_op() - results) if meter.sees_workspace else None
        if first := self.measured.get(work.key):
            self._due_after.pop(work.key, None)
            seconds = min(seconds, first.seconds)
            workspace = None if workspace is None else max(workspace, first.workspace or 0)
        else:
            self._due_after[work.key] = self.step
        self.measured[work.key] = Measurement(seconds, workspace)
        if len(self.measured) > _REMEMBERED:
            oldest = next(iter(self.measured))
            del self.measured[oldest]
            self._due_after.pop(oldest, None)
        if workspace is not None and work.traffic >= _TELLING:
            excess = (workspace - work.workspace) / work.traffic
            self._excess[work.name] = max(self._excess.get(work.name, 0.0), excess)
        totals = self._totals[work.name]
        totals[0] += seconds
        totals[1] += self._roofline(work.flops, work.traffic)

    def doubts(self, graph: Graph) -> dict[int, int]:
        """For ops that have not been measured, the bytes by which their estimates may be short."""
        blind = not self._machine.meter.sees_workspace
        guessed = ((index, op) for index, op in enumerate(graph.ops) if blind or op.seconds is None)
        doubts = ((index, int(op.traffic * self._excess.get(op.name, 1))) for index, op in guessed)
        return {index: nbytes for index, nbytes in doubts if nbytes >= _TELLING}

    def device(self, buffers: int) -> Device:
        slowdown = {name: took / roofline for name, (took, roofline) in self._totals.items()}
        return replace(self._machine.describe(buffers), slowdown=slowdown)
