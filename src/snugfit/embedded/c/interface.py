"""The public functions of a model, and the names by which its C reaches memory."""

from bisect import bisect_right
from itertools import accumulate

from snugfit.embedded.c.text import type_of
from snugfit.embedded.network import Tensor
from snugfit.embedded.schedule.routine import Routine


class Interface:
    def __init__(self, name: str, routine: Routine) -> None:
        self.name, self.routine = name, routine
        self.receives = any(port.rows for port in routine.outputs)
        self.arena_type = f"{name}_regions " if routine.regions else "void *"
        # The type and the name of the argument for each of the caller's buffers and rows.
        self.buffers: dict[Tensor, tuple[str, str]] = {}
        for at, port in enumerate(routine.inputs):
            if port.offset is None:
                kind = "void" if port.rows else type_of(port.tensor.dtype)
                self.buffers[port.tensor] = f"const {kind} *", f"input{at}"
        for at, port in enumerate(routine.outputs):
            if port.offset is None and not port.rows:
                self.buffers[port.tensor] = f"{type_of(port.tensor.dtype)} *", f"output{at}"

    @property
    def has_finders(self) -> bool:
        """Whether there are `NAME_input` and `NAME_output`."""
        ports = *self.routine.inputs, *self.routine.outputs
        return all(port.rows or port.offset is not None for port in ports)

    @property
    def receiver(self) -> dict[str, str]:
        """The types of the arguments through which rows leave, by name."""
        return {"receive": f"{self.name}_receiver ", "context": "void *"} if self.receives else {}

    @property
    def arguments(self) -> dict[str, str]:
        """The types of what a run takes besides the arena, by name."""
        row = {"y": "int32_t "} if self.routine.turn else {}
        return row | {name: kind for kind, name in self.buffers.values()} | self.receiver

    def run_signature(self, arena: str = "arena") -> str:
        start = f"int {self.name}_push_row" if self.routine.turn else f"void {self.name}_run"
        rest = "".join(f", {kind}{name}" for name, kind in self.arguments.items())
        return f"{start}({self.arena_type}{arena}{rest})"

    def located(self, offset: int) -> tuple[str, int]:
        """Returns the name of the pointer that an offset is reached from, and the rest of it."""
        if not self.routine.regions:
            return "arena", offset
        starts = [0, *accumulate(self.routine.regions[:-1])]
        at = bisect_right(starts, offset) - 1
        return f"region{at}", offset - starts[at]

    def pointers(self, arena: str) -> dict[str, str]:
        """Returns the values of those pointers by name, given the public function's argument."""
        numbers = range(len(self.routine.regions))
        found = {f"region{at}": f"{arena}.region[{at}]" for at in numbers} or {"arena": arena}
        return {name: f"(uint8_t *){value}" for name, value in found.items()}
