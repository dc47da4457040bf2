"""NAME.c: the kernels that a model uses, its constants, and its public functions."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from snugfit.embedded.c.interface import Interface
from snugfit.embedded.c.layers import Constants, Function
from snugfit.embedded.c.text import block, remark
from snugfit.embedded.schedule.routine import Call, Loop, Move, Port, Routine
from snugfit.embedded.schedule.streams import TURN

Lines = list[str]
# The arena's word for the next row counts from this, so that a blank arena takes no row.
_FIRST_TURN = "0x736e0000u"


class _Rounds(NamedTuple):
    """The statements of a loop: those before it, those of each round, and those after it."""

    starts: Lines
    turns: Lines
    finishes: Lines


class Source:
    """The C source of a routine. Its `functions` come after the library and the constants that they
    use."""

    def __init__(self, name: str, routine: Routine) -> None:
        self.name, self.routine, self.constants = name, routine, Constants()
        self.interface = Interface(name, routine)
        self.functions: list[Lines] = []
        self._used: set[str] = set()  # the variables of the public function that is being written
        self._add_run(self._push(routine.turn) if routine.turn else self._steps(routine.steps))
        if routine.turn:
            self._add("begin", [f"{self._word(routine.turn)} = {_FIRST_TURN};"])
        if routine.states:
            self._add("reset", [*self._resets()])
        if self.interface.has_finders:
            self._add_finder("input", routine.inputs)
            self._add_finder("output", routine.outputs)

    def _add_run(self, lines: Lines) -> None:
        unused = [f"(void){name};" for name in self.interface.arguments if name not in self._used]
        self._define(self.interface.run_signature("memory"), [*unused, *lines])

    def _add(self, function: str, lines: Lines) -> None:
        self._define(f"void {self.name}_{function}({self.interface.arena_type}memory)", lines)

    def _add_finder(self, side: str, ports: Sequence[Port]) -> None:
        cases = [
            f"case {at}: return {self._address(port.offset)};"
            for at, port in enumerate(ports)
            if port.offset is not None
        ]
        head = f"void *{self.name}_{side}({self.interface.arena_type}memory, int i)"
        self._define(head, block("switch (i)", [*cases, "default: return NULL;"]))

    def _define(self, head: str, lines: Lines) -> None:
        values = self.interface.pointers("memory").items()
        pointers = [f"uint8_t *{name} = {value};" for name, value in values if name in self._used]
        counters = [f"int32_t {name};" for name in ("strip", "t") if name in self._used]
        self.functions.append(block(head, [*counters, *(pointers or ["(void)memory;"]), *lines]))
        self._used.clear()

    def _address(self, offset: int) -> str:
        pointer, rest = self.interface.located(offset)
        self._used.add(pointer)
        return f"{pointer} + {rest}"

    def _word(self, port: Port) -> str:
        assert port.offset is not None
        return f"*(volatile uint32_t *)(void *)({self._address(port.offset)})"

    def _push(self, turn: Port) -> Lines:
        """Returns the body of `NAME_push_row`. A push runs the rounds from the one that takes its
        row, up to the one that takes the next. The first and the last also run all that is left."""
        steps, prefix, word = self.routine.steps, self.name.upper(), self._word(turn)
        ((at, loop, beat),) = (
            (at, step, call.beat)
            for at, step in enumerate(steps)
            if isinstance(step, Loop)
            for call in step.calls
            if call.beat and TURN in call.task.reads
        )
        before, (starts, turns, finishes) = self._steps(steps[:at]), self._rounds(loop)
        self._used.update(("t", "y"))
        last, taken = beat.rows - 1, f"{beat.delay} + y * {beat.period}"
        rounds = f"t = y ? {taken} : 0; t < (y < {last} ? {taken} + {beat.period} : {loop.rounds})"
        is_wrong = f"y < 0 || y > {last} || {word} != {_FIRST_TURN} + (uint32_t)y"
        more = f"{word} = {_FIRST_TURN} + (uint32_t)y + 1;", f"return {prefix}_MORE_ROWS;"
        return [
            *block(f"if ({is_wrong})", [f"return {prefix}_OUT_OF_TURN;"]),
            f"{word} = 0; /* no row is in turn until this one is done */",
            *(block("if (y == 0)", [*before, *starts]) if before or starts else ()),
            *block(f"for ({rounds}; ++t)", turns),
            *block(f"if (y < {last})", more),
            *finishes,
            *self._steps(steps[at + 1 :]),
            f"return {prefix}_DONE;",
        ]

    def _steps(self, steps: Sequence[Move | Loop]) -> Lines:
        return [line for step in steps for line in self._step(step)]

    def _step(self, step: Move | Loop) -> Lines:
        if isinstance(step, Move):
            target, source = self._address(step.target), self._address(step.source)
            return [f"memmove({target}, {source}, {step.nbytes});"]
        starts, turns, finishes = self._rounds(step)
        if step.calls[0].beat:
            self._used.add("t")
            turns = block(f"for (t = 0; t < {step.rounds}; ++t)", turns)
        if step.strips > 1:
            self._used.add("strip")
            turns = block(f"for (strip = 0; strip < {step.strips}; ++strip)", turns)
        return [*starts, *turns, *finishes]

    def _rounds(self, loop: Loop) -> _Rounds:
        found = _Rounds([], [], [])
        for call in loop.calls:
            totals = call.task.kernel.totals if call.task.gathers else None
            if totals:
                found.starts.append(self._function(call, totals.start, "_start").invoked())
            found.turns.append(self._turn(call, loop))
            if totals:
                found.finishes.append(self._function(call, totals.finish, "_finish").invoked())
        return found

    def _turn(self, call: Call, loop: Loop) -> str:
        function = self._function(call, call.task.kernel.code)
        if not (beat := call.beat):
            return function.invoked()
        y = f"t - {beat.delay}" if beat.delay else "t"
        conditions = [f"t >= {beat.delay}"] * (beat.delay > 0)
        conditions += [f"t < {beat.end}"] * (beat.end < loop.rounds)
        if beat.period > 1:
            conditions.append(f"t % {beat.period} == {beat.delay % beat.period}")
            y = f"({y}) / {beat.period}" if beat.delay else f"t / {beat.period}"
        conditions += [f"strip != {k}" for k, (a, b) in enumerate(call.columns) if a == b]
        return f"if ({' && '.join(conditions)}) " * bool(conditions) + function.invoked(y)

    def _function(self, call: Call, code: str, suffix: str = "") -> Function:
        name = f"{self.name}_layer{call.number}{suffix}"
        function = Function(name, call, self.constants, self.interface)
        self.functions.append(function.written(code))
        self._used.update(function.arguments)
        return function

    def _resets(self) -> Iterator[str]:
        for at, (tensor, offset, _) in enumerate(self.routine.states):
            assert tensor.initial is not None
            assert offset is not None
            if tensor.stored_initial is None:
                function, source = "memset", str(tensor.initial.tobytes()[0])
            else:
                function = "memcpy"
                source = self.constants.add(f"{self.name}_state{at}", tensor.initial)
            yield f"/* {remark(tensor.name)} */"
            yield f"{function}({self._address(offset)}, {source}, {tensor.nbytes});"
