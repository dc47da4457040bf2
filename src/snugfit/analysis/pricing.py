"""Gives each op of a step its time, from the roofline or from a stopwatch."""

from collections.abc import Iterable, Iterator, Mapping

from snugfit.analysis.stopwatch import Stopwatch
from snugfit.analysis.trial_loops import trials
from snugfit.capture.prediction import Prediction
from snugfit.capture.program import Measurement, Program
from snugfit.capture.sources import reads_a_source
from snugfit.capture.synthetic_inputs import counted_flops
from snugfit.capture.values import Value
from snugfit.cost import Device, Hardware, simulate
from snugfit.engine.driver import Driver
from snugfit.engine.peaks import peak_of
from snugfit.engine.tiler import GRAIN
from snugfit.graph import Graph, Kind, Op, Phase
from snugfit.graph.lifetimes import without_spare_outputs
from snugfit.planner import Plan
from snugfit.planner.tiling import repriced
from snugfit.units import MiB

_ALWAYS_MAPPED = 32 * MiB  # malloc gets a block of this size from the system each time


class Pricer:
    def __init__(self, hardware: Hardware, update: int, stopwatch: Stopwatch | None) -> None:
        """`update` is the bytes that the optimizer reads and writes in its one op."""
        self._hardware, self.speeds = hardware, hardware.speeds
        self._update, self._stopwatch = update, stopwatch
        self.untimed: set[int] = set()  # the keys of kernels that the stopwatch could not run

    def without_update(self) -> "Pricer":
        """Returns this pricer for a step whose optimizer has kernels of its own."""
        other = Pricer(self._hardware, 0, self._stopwatch)
        other.untimed = self.untimed
        return other

    def costs(self, program: Program) -> dict[int, Measurement]:
        """Returns the costs of a program's ops, as `Costs` would learn them from real steps."""
        found = {k.prediction.key: self._of_kernel(k.prediction) for k in program.kernels}
        formulas = (node.formula for node in program.derivatives)
        for formula in (formula for formula in formulas if not formula.is_guessed):
            parts = [(self._of_kernel(kernel), kernel, live) for kernel, live in formula.kernels]
            guessed = max((live + kernel.workspace for _, kernel, live in parts), default=0)
            taken = max((live + (cost.workspace or 0) for cost, _, live in parts), default=0)
            seconds = sum(cost.seconds for cost, _, _ in parts) or self.speeds.launch
            found[formula.key] = Measurement(seconds, max(0, formula.workspace + taken - guessed))
        return found

    def _of_kernel(self, kernel: Prediction) -> Measurement:
        if not (timing := self._stopwatch and self._stopwatch.of_kernel(kernel)):
            if self._stopwatch and kernel.call and kernel.part is None:
                self.untimed.add(kernel.key)
            return Measurement(roofline(kernel, self.speeds), kernel.workspace)
        if timing.peak is None:
            return Measurement(timing.seconds, kernel.workspace)
        made = sum(result.nbytes for result in kernel.fresh)
        return Measurement(timing.seconds, max(0, timing.peak - made))

    def planned(self, driver: Driver) -> Plan:
        """Returns the driver's plan, with a time for each op."""
        assert driver.executor
        assert driver.program
        plan = driver.executor.plan
        if driver.tiling:
            tiled, tiling = driver.tiling
            whole = {
                op: k.prediction for op, k in tiled.kernels.items() if not tiled.flow.access[op]
            }
            seconds = {op: self._of_kernel(kernel).seconds for op, kernel in whole.items()}
            flow = tiled.flow._replace(graph=self._timed(tiled.flow.graph, seconds))
            tried = trials(tiled, tiling, self._stopwatch) if self._stopwatch else {}
            graph = repriced(flow, tiling, self.speeds, GRAIN, tried).graph
        else:
            graph = self._whole(driver.program, plan.graph)
        seconds_in_all = simulate(graph, plan.steps, self.speeds).seconds
        peak = peak_of(graph, plan.steps, {})
        return Plan(_with_sites(graph), plan.steps, peak, seconds_in_all)

    def eager(self, program: Program, last_seen: Mapping[Value, int]) -> Graph:
        """Returns the step as plain PyTorch runs it, with a time for each op."""
        graph = _held(self._whole(program, program.graph), program, last_seen)
        graph = _with_whole_inputs(graph, program)
        return _with_sites(without_spare_outputs(graph))

    def with_page_faults(self, graph: Graph) -> Graph:
        """Adds to each op the time of its page faults under torch's own allocator."""
        pages = (self._hardware.page_seconds * nbytes for nbytes in _fresh_bytes(graph))
        ops = (
            op._replace(seconds=(op.seconds or 0) + s)
            for op, s in zip(graph.ops, pages, strict=True)
        )
        return graph._replace(ops=tuple(ops))

    def _whole(self, program: Program, graph: Graph) -> Graph:
        costs = self.costs(program)
        seconds = {op: costs[k.prediction.key].seconds for op, k in enumerate(program.kernels)}
        for node, op in program.derivatives.items():
            cost = costs.get(node.formula.key)
            own = cost.seconds if cost else self.speeds.seconds(graph.ops[op])
            seconds[op] = own + program.engine[op] / self.speeds.memory_rate
        ops = list(self._timed(graph, seconds).ops)
        for op, kernels in _kernels_by_op(program):
            ops[op] = ops[op]._replace(flops=sum(map(counted_flops, kernels)))
        for op in (op for node, op in program.derivatives.items() if node.formula.is_guessed):
            if (owner := ops[op].owner) is not None:  # as for a product, twice its forward work
                forward = ops[owner]
                time = max(ops[op].seconds or 0, 2 * (forward.seconds or 0))
                ops[op] = ops[op]._replace(flops=2 * forward.flops, seconds=time)
        return graph._replace(ops=tuple(ops))

    def _timed(self, graph: Graph, seconds: Mapping[int, float]) -> Graph:
        def timed(index: int, op: Op) -> Op:
            if op.site.module == "optimizer" and not op.site.source and index not in seconds:
                update = self._update / self.speeds.memory_rate
                return op._replace(traffic=self._update, seconds=update)
            return op._replace(seconds=seconds.get(index, op.seconds))

        return graph._replace(ops=tuple(timed(*pair) for pair in enumerate(graph.ops)))


def roofline(kernel: Prediction, speeds: Device) -> float:
    like = Op("", family=kernel.family, precision=kernel.precision)
    return speeds.estimate(like, kernel.flops, kernel.traffic)


def mapped_bytes(kernel: Prediction) -> int:
    """Returns the bytes that malloc gets from the system each time that the kernel runs."""
    sizes = (kernel.workspace, *(result.nbytes for result in kernel.fresh))
    return sum(nbytes for nbytes in sizes if nbytes >= _ALWAYS_MAPPED)


def _kernels_by_op(program: Program) -> Iterator[tuple[int, Iterable[Prediction]]]:
    yield from ((op, [kernel.prediction]) for op, kernel in enumerate(program.kernels))
    for node, op in program.derivatives.items():
        yield op, [kernel for kernel, _ in node.formula.kernels]


def _held(graph: Graph, program: Program, last_seen: Mapping[Value, int]) -> Graph:
    """A tensor that a variable still refers to counts as read."""
    ops = list(graph.ops)
    last_read = {b: at for at, op in enumerate(ops) for b in (*op.reads, *op.writes)}
    for buffer, value in program.activations.items():
        at = min(last_seen.get(value, -1), len(program.kernels) - 1)
        if at > last_read[buffer]:
            ops[at] = ops[at]._replace(reads=(*ops[at].reads, buffer))
    return graph._replace(ops=tuple(ops))


def _with_whole_inputs(graph: Graph, program: Program) -> Graph:
    """Plain PyTorch is given a tensor in place of a region source."""
    ops, buffers = list(graph.ops), list(graph.buffers)
    for op in (op for op, kernel in enumerate(program.kernels) if reads_a_source(kernel)):
        ops[op] = ops[op]._replace(workspace=0, seconds=0.0)
        for buffer in ops[op].writes:
            buffers[buffer] = buffers[buffer]._replace(kind=Kind.INPUT)
    return graph._replace(ops=tuple(ops), buffers=tuple(buffers))


def _fresh_bytes(graph: Graph) -> Iterator[int]:
    """Returns, for each op, the bytes that malloc has to get from the system, page by page."""
    saved = {b for op in graph.ops if op.phase is Phase.BACKWARD for b in op.reads}
    for op in graph.ops:
        made = ((b, graph.buffers[b]) for b in op.writes if graph.buffers[b].overwrites is None)
        yield op.workspace * (op.workspace >= _ALWAYS_MAPPED) + sum(
            it.nbytes
            for b, it in made
            if it.nbytes >= _ALWAYS_MAPPED or (b in saved and it.kind is Kind.ACTIVATION)
        )


def _with_sites(graph: Graph) -> Graph:
    """A weight or an input is put down to the first op that reads it."""
    buffers = list(graph.buffers)
    for op in reversed(graph.ops):
        for buffer in (b for b in op.reads if graph.buffers[b].kind in (Kind.WEIGHT, Kind.INPUT)):
            buffers[buffer] = buffers[buffer]._replace(site=op.site)
    return graph._replace(buffers=tuple(buffers))
