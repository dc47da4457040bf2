"""Counts of what a program's C does, and what is known of one statement to count them from."""

from collections import Counter
from collections.abc import Callable
from types import SimpleNamespace
from typing import NamedTuple

from snugfit.embedded.kernel import Struct
from snugfit.embedded.schedule.routine import Call
from snugfit.graph.access import Range

Tally = Counter[tuple[str, str]]  # by the name of a C function, and by what is counted in it


class Statement(NamedTuple):
    """One call of a function in a kernel's code, over a whole run."""

    function: str
    arguments: list[str]
    call: Call
    has_helium: bool
    tally: Tally

    @property
    def strips(self) -> list[Range]:
        return [(left, right) for left, right in self.call.columns if left < right]

    @property
    def height(self) -> int:
        return self.call.task.kernel.domain[0]

    @property
    def rows(self) -> int:
        """The rows that it goes through, in all strips."""
        return self.height * len(self.strips)

    @property
    def calls(self) -> int:
        return self.rows if self.call.beat else len(self.strips)

    @property
    def pixels(self) -> int:
        return self.height * sum(right - left for left, right in self.strips)

    @property
    def repeats(self) -> float:
        """How often it makes each pixel, on average."""
        return self.pixels / self.height / self.call.task.kernel.domain[1]

    def struct(self, name: str) -> SimpleNamespace:
        """Returns the fields of one of the kernel's constants."""
        found = self.call.task.kernel.constants[name.removeprefix("$")]
        assert isinstance(found, Struct)
        return SimpleNamespace(**found.fields)

    def add(self, function: str, times: float = 1, **counts: float) -> None:
        for what, count in counts.items():
            self.tally[function, what] += round(times * count)

    def add_own(self, **counts: float) -> None:
        self.add(self.function, call=self.calls, row=self.rows, **counts)

    def copy(self, function: str, times: float, nbytes: int, *steps: int) -> None:
        """Counts calls of `memcpy` or its like, at addresses that are multiples of `steps`."""
        is_aligned = not any(it % 4 for it in steps)
        size = "short" if nbytes < 16 else "aligned" if is_aligned else "unaligned"
        counts = {size: 1, f"{size} word": nbytes // 4, f"{size} byte": nbytes % 4}
        self.add(function, times, **counts)


Counting = Callable[[Statement], None]
COUNTINGS: dict[str, Counting] = {}


def counts(*functions: str) -> Callable[[Counting], Counting]:
    """Registers how the turns of these C functions, and of those that they call, are counted."""

    def register(counting: Counting) -> Counting:
        COUNTINGS.update(dict.fromkeys(functions, counting))
        return counting

    return register


def parts(size: int, most: int) -> Counter[int]:
    """Returns how many parts of each size there are, when up to `most` are taken at a time."""
    return +Counter({most: size // most, size % most: int(size % most > 0)})


def whole(size: float, each: int) -> int:
    """Returns how many parts of `each` it takes to hold `size`."""
    return int(-(-size // each))
