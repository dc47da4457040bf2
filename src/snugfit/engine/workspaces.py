"""Gives each kind of convolution the same workspace wherever it runs in a plan.

Short of workspace, cuDNN silently takes another engine, and keeps it for all calls of that kind on
that thread. If the room differed from one call to the next, a recomputation could get another
engine than its first run, and round differently.
"""

import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext

from snugfit.capture.kernel import Kernel
from snugfit.graph import Phase, Run
from snugfit.graph.occupancy import MEMORY, levels, live_ranges
from snugfit.planner import Plan
from snugfit.runtime.machine import Machine


class WorkspaceLimits:
    def __init__(self, machine: Machine) -> None:
        self._allocator, self._backend = machine.allocator, machine.backend
        self._planned_for: tuple[Plan, int] | None = None
        self._planned: dict[int, int] = {}  # bytes that a call may allocate, by prediction key
        self._binding: dict[int, int] = {}  # the limits that cuDNN has run into
        self._tuned_on: dict[int, int] = {}  # the thread of the first run, under cudnn.benchmark
        self.may_differ = False  # a recomputation has had to choose its engine by timing again

    def begin(self, plan: Plan, kernels: Sequence[Kernel], capacity: int) -> None:
        """Finds the least room that each kind has in an untiled plan."""
        known = self._planned_for
        if not self._allocator.can_refuse or (known and known[0] is plan and known[1] == capacity):
            return
        self._planned_for, self._planned = (plan, capacity), {}
        graph, level = plan.graph, None
        for at, step in enumerate(plan.steps):
            if not (isinstance(step, Run) and (op := graph.ops[step.op]).phase is Phase.FORWARD):
                continue
            if "convolution" in (prediction := kernels[step.op].prediction).family:
                level = level or levels(live_ranges(graph, plan.steps), len(plan.steps))[MEMORY]
                own = op.workspace + sum(graph.buffers[buffer].nbytes for buffer in op.writes)
                room = own + max(0, capacity - level[at]) + self._allocator.least_margin // 2
                self._planned[prediction.key] = min(room, self._planned.get(prediction.key, room))

    def end(self) -> None:
        self._planned_for, self._planned = None, {}

    def applied(self, kernel: Kernel) -> AbstractContextManager[None]:
        limits = self._planned.get(key := kernel.prediction.key), self._binding.get(key)
        if not any(limits) or self._allocator.is_contended:
            return nullcontext()
        return self._limited(kernel, min(filter(None, limits)))

    @contextmanager
    def _limited(self, kernel: Kernel, limit: int) -> Iterator[None]:
        key, allocator = kernel.prediction.key, self._allocator
        if self._backend.is_autotuning():
            first = self._tuned_on.setdefault(key, threading.get_ident())
            self.may_differ |= kernel.done and first != threading.get_ident()
        refusals = allocator.refusals()
        allocator.limit_op(limit)
        try:
            yield
        finally:
            allocator.limit_op(None)
        if allocator.refusals() > refusals:
            self._binding[key] = limit
