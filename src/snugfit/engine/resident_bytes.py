"""Counts a tape's bytes in memory as a plan runs, at a cost that does not grow with the tape."""

from collections.abc import Mapping

from snugfit.capture.tape import Tape
from snugfit.capture.values import Value
from snugfit.graph import Free, Load, Run, Wait
from snugfit.runtime.executor import Executor


class ResidentBytes:
    """Walks the tape once, and from then on only the steps that the executor has taken."""

    def __init__(self, tape: Tape, executor: Executor, values: Mapping[int, Value]) -> None:
        self.executor, self._device, self._values = executor, tape.device, values
        self._sizes = {buffer: self._size(buffer) for buffer in values}
        self._total, self._cursor = tape.in_memory(), 0
        self._loading: dict[int, tuple[int, ...]] = {}  # by transfer

    def count(self) -> int:
        plan, touched = self.executor.plan, set[int]()
        for step in plan.steps[self._cursor : self.executor.cursor]:
            if isinstance(step, Run):
                touched.update(plan.graph.ops[step.op].reads, plan.graph.ops[step.op].writes)
            elif isinstance(step, Free):
                touched.add(step.buffer)
            elif isinstance(step, Load):
                self._loading[step.transfer] = step.buffers
            elif isinstance(step, Wait):
                touched.update(self._loading.pop(step.transfer, ()))
        for buffer in filter(self._sizes.__contains__, touched):
            self._total += (nbytes := self._size(buffer)) - self._sizes[buffer]
            self._sizes[buffer] = nbytes
        self._cursor = self.executor.cursor
        return self._total

    def _size(self, buffer: int) -> int:
        value = self._values[buffer]
        return value.nbytes if value.storage is not None and value.device == self._device else 0
