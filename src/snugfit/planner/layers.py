"""Finds a graph's identical layers, and makes a graph with only a few of them.

Layers are found by their ops alone, so they need not be modules. The short graph only stands in
for the long one while policies are compared: no plan of it ever runs.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from snugfit.graph import Buffer, Graph, Op
from snugfit.graph.lifetimes import least_peak, live_bytes, plain_peak
from snugfit.planner.problem import Problem

_KEPT = 8  # layers, half at each end of the stack
_UNLIKE = 2  # layers at the ends of a stack may differ in one pass, and not in another
_MOST_ALIKE = 4  # ops of a layer that are like its rarest one
_MOST_LEFT = 0.4  # of the ops, for a short graph to be worth making


class _Stack(NamedTuple):
    """Ops that repeat back to back: the forward pass of some layers, or their backward pass."""

    start: int
    period: int  # ops
    layers: int

    @property
    def ops(self) -> range:
        return range(self.start, self.start + self.period * self.layers)


class ShortProblem(NamedTuple):
    problem: Problem
    budget: int
    scale: float  # of the bytes that a plan can move, and so of what moving them costs


def shortened(problem: Problem, budget: int) -> ShortProblem | None:
    """Returns a problem that is as tight with few layers, or None if it has no deep stack."""
    graph, order, device = problem.graph, problem.order, problem.device
    if not (short := _with_few_layers(graph, order)):
        return None
    floor, short_floor = least_peak(graph, order), least_peak(short, short.pending)
    scale = (plain_peak(short) - short_floor) / max(1, max(live_bytes(graph, order)) - floor)
    if scale <= 0:
        return None
    tiers = tuple(replace(tier, capacity=int(scale * tier.capacity)) for tier in device.tiers)
    small = Problem(short, list(short.pending), replace(device, tiers=tiers))
    return ShortProblem(small, short_floor + int(scale * (budget - floor)), scale)


def _with_few_layers(graph: Graph, order: Sequence[int]) -> Graph | None:
    """Returns the graph in this `order`, without the middle layers of its deepest stacks.

    Returns None if that would leave most of it.
    """
    ops = [*graph.ops[: graph.done], *(graph.ops[op] for op in order)]
    stacks = _stacks(ops, graph.buffers)
    depth = max(stacks, key=lambda stack: len(stack.ops)).layers if stacks else 0
    stacks = [stack for stack in stacks if abs(stack.layers - depth) <= _UNLIKE]
    count = min((stack.layers for stack in stacks), default=0) - _KEPT
    if sum(count * stack.period for stack in stacks) < (1 - _MOST_LEFT) * len(ops):
        return None
    # For each op that stays in a stack: the same op, on the other side of the layers that go.
    gone, twins = set[int](), dict[int, int]()
    for stack in stacks:
        first, length = stack.start + _KEPT // 2 * stack.period, count * stack.period
        gone.update(range(first, first + length))
        twins |= {at: at + length for at in range(stack.start, first)}
        twins |= {at: at - length for at in range(first + length, stack.ops.stop)}
    return _without(graph, ops, gone, twins)


def _stacks(ops: list[Op], buffers: Sequence[Buffer]) -> list[_Stack]:
    """Returns the longest runs of repeating ops that do not overlap."""
    sizes = [buffer.nbytes for buffer in buffers]
    places: dict[Hashable, list[int]] = defaultdict(list)
    for at, op in enumerate(ops):
        tensors = len(op.reads), *[sizes[buffer] for buffer in op.reads + op.writes]
        places[op.name, op.phase, op.flops, op.traffic, op.replayable, tensors].append(at)
    kinds, periods = np.zeros(len(ops), int), set[int]()
    for kind, alike in enumerate(places.values()):
        kinds[alike] = kind
        if len(alike) > _KEPT:
            first, *others = alike[len(alike) // 2 :][: 1 + _MOST_ALIKE]
            periods.update(other - first for other in others)
    runs = []
    for period in sorted(periods):
        differs = kinds[:-period] != kinds[period:]
        breaks = np.flatnonzero(np.concatenate([[True], differs, [True]]))
        repeats = (np.diff(breaks) - 1) // period + 1
        deep = np.flatnonzero(repeats > _KEPT)
        runs += [_Stack(int(breaks[run]), period, int(repeats[run])) for run in deep]
    found, taken = [], np.zeros(len(ops), bool)
    for stack in sorted(runs, key=lambda stack: -len(stack.ops)):
        if not taken[stack.start : stack.ops.stop].any():
            taken[stack.start : stack.ops.stop] = True
            found.append(stack)
    return found


def _without(graph: Graph, ops: list[Op], gone: set[int], twins: dict[int, int]) -> Graph:
    """An op that reads a result of one that is `gone` reads what its twin does, or nothing."""
    unmade = {buffer for op in ops for buffer in op.writes}
    numbers: dict[int, int] = {}  # in the short graph
    buffers, kept = list[Buffer](), list[Op]()

    def number(buffer: int, overwrites: int | None = None) -> int:
        if buffer not in numbers:
            numbers[buffer] = len(buffers)
            buffers.append(graph.buffers[buffer]._replace(overwrites=overwrites))
        return numbers[buffer]

    for at in (at for at in range(len(ops)) if at not in gone):
        op, twin = ops[at], ops[twins.get(at, at)]
        sources = {b: it if b in unmade else b for b, it in zip(op.reads, twin.reads, strict=True)}
        reads: dict[int | None, int]
        reads = {b: number(source) for b, source in sources.items() if source not in unmade}
        writes = [number(b, reads.get(graph.buffers[b].overwrites)) for b in op.writes]
        unmade.difference_update(op.writes)
        kept.append(op._replace(reads=(*dict.fromkeys(reads.values()),), writes=(*writes,)))
    resident = tuple(numbers[buffer] for buffer in graph.resident if buffer in numbers)
    stored = tuple((numbers[buffer], tier) for buffer, tier in graph.stored if buffer in numbers)
    done = graph.done - sum(at < graph.done for at in gone)
    return Graph(tuple(buffers), tuple(kept), resident, stored, done)
