"""The peak to expect of a plan: less than its estimates, once its loops have been seen to run."""

from collections import OrderedDict
from collections.abc import Callable, Mapping
from math import inf
from typing import Generic, TypeVar

from snugfit.graph import Graph, Run, Step
from snugfit.graph.occupancy import MEMORY, levels, live_ranges
from snugfit.planner.tiling import Tiling

_ROUNDING = 256  # one part in this many, for the allocator's rounding and for small temporaries
REMEMBERED = 48  # tiled plans; a backward pass has one for each bucket of gradients that it sends
_T = TypeVar("_T")


def with_rounding(peak: int, budget: float = inf) -> int:
    """Returns a peak with the allocator's rounding, for which a budget's margin has room."""
    return max(peak, int(min(peak + peak // _ROUNDING, budget)))


def peak_of(graph: Graph, steps: tuple[Step, ...], growths: Mapping[int, int]) -> int:
    """Returns a plan's peak, given what memory really grows by while some of its ops run."""
    level = levels(live_ranges(graph, steps), len(steps))[MEMORY]
    for at, step in enumerate(steps):
        if isinstance(step, Run) and step.op in growths:
            op = graph.ops[step.op]
            made = (graph.buffers[buffer] for buffer in op.writes)
            expected = op.workspace + sum(it.nbytes for it in made if it.overwrites is None)
            level[at] += growths[step.op] - expected
    return max(level, default=0)


class PerTiling(Generic[_T]):
    """Remembers one fact about each of the latest tilings, which are too large to hash."""

    def __init__(self) -> None:
        self._facts: OrderedDict[int, tuple[Tiling, _T]] = OrderedDict()

    def get(self, tiling: Tiling, compute: Callable[[], _T]) -> _T:
        if id(tiling) not in self._facts:
            self._facts[id(tiling)] = tiling, compute()
            if len(self._facts) > REMEMBERED:
                self._facts.popitem(last=False)
        return self._facts[id(tiling)][1]


class MeasuredPeaks:
    """For the latest tiled plans, the most that memory has grown by in each op."""

    def __init__(self) -> None:
        self._seen: OrderedDict[object, dict[int, int]] = OrderedDict()
        self._current: dict[int, int] = {}
        self._peaks = PerTiling[tuple[dict[int, int], dict[object, int]]]()

    def begin(self, tiling: Tiling, last_op: int) -> int:
        """Returns its peak up to `last_op`; what follows that gets a plan of its own."""
        plan = tiling.plan
        self._current, peaks = self._peaks.get(tiling, lambda: (self._growths(tiling), {}))
        if (key := (last_op, *self._current.values())) not in peaks:
            steps = plan.steps[: plan.steps.index(Run(last_op)) + 1]
            peaks.clear()
            peaks[key] = peak_of(plan.graph, steps, self._current)
        return peaks[key]

    def _growths(self, tiling: Tiling) -> dict[int, int]:
        key = tiling.plan.graph, tiling.items  # by value: a new search often ends in an old plan
        growths = self._seen[key] = self._seen.pop(key, {})
        if len(self._seen) > REMEMBERED:
            self._seen.popitem(last=False)
        return growths

    def note(self, op: int, nbytes: int) -> None:
        """Notes the growth of memory in an op of the plan that began last."""
        self._current[op] = max(nbytes, self._current.get(op, 0))
