"""Runs a cached plan while its call is still being recorded, each op as soon as it is matched.

Only what can be taken back runs early, and the tape is not told of it. So if the call turns out to
differ, that work is squashed, and the call is then just one that has been recorded.
"""

from bisect import bisect
from collections.abc import Iterable
from dataclasses import replace
from itertools import chain
from math import inf
from operator import attrgetter
from typing import Any

from torch import Generator, Tensor

from snugfit._torch import settings
from snugfit.capture import randomness
from snugfit.capture.guards import changed_among
from snugfit.capture.kernel import Change, Kernel
from snugfit.capture.regions import Region, region_of
from snugfit.capture.tape_signature import Mark, TapeSignature
from snugfit.capture.tile_kernel import TileKernel
from snugfit.capture.values import Ref, Value
from snugfit.engine.choice import Choice, PlanInputs
from snugfit.engine.plan_cache import CachedPlan
from snugfit.graph import Discard, Free, Kind, Phase, Run, Wait
from snugfit.graph.loops import Loop

_PLACE = "storage", "copy", "blocks", "actual", "relaid", "nbytes"  # where a value's bytes are
_place_of = attrgetter(*_PLACE)


class Speculation:
    def __init__(self, plan: CachedPlan, inputs: PlanInputs) -> None:
        self.plan, self._tape, self.choice = plan, inputs.tape, plan.bound([])
        self._signature, self._matched = TapeSignature(inputs.tape, inputs.costs.measured), Mark()
        self._notes = plan.notes(inputs, [])
        self._recorded: list[tuple[Kernel, Any]] = []  # with the arguments that each had
        self._stand_for: dict[int, Kernel] = {}  # by op: the tape's kernel, of which a copy runs
        self._prerequisites = _prerequisites(plan)
        self.reads_a_source = False  # whether an op so far runs the user's code to read its tiles
        self._limit = inf  # ops from here on cannot be taken back
        self._places: dict[Value, tuple[Any, ...]] = {}  # of each activation, as it was first seen
        self._random_states: dict[Generator, Tensor] = {}
        self._changes: list[tuple[Change, bool]] = []  # with whether each was to keep a snapshot
        self._regions: set[tuple[Value, Region]] = set()
        self._spare = inputs.planning.for_copies - self.choice.plan.planned_peak  # bytes
        self._spare -= sum(copy.nbytes for copy in inputs.tape.guards.copies())

    def match(self) -> bool:
        """Takes in the tape's new kernels. Returns whether the plan still serves."""
        plan, signature, start = self.plan, self._signature, self._matched
        kernels = self._tape.kernels[len(self._recorded) :]
        parts = list(map(plan.parts, kernels))
        for part in chain.from_iterable(parts):
            signature.add_kernel(part)
        if not plan.description.covers(signature.description, start, plan.is_exact):
            return False
        for value in signature.values[start.values :]:
            if value.kind is Kind.ACTIVATION:
                self._places[value] = _place_of(value)
                self._spare -= value.nbytes * (value.storage is not None)
        for kernel, own in zip(kernels, parts, strict=True):
            self._add(kernel, own)
        plan.bind_values(self.choice.program, signature, start.values)
        self._matched = signature.marks[-1]
        return self._spare >= 0

    def _add(self, kernel: Kernel, parts: list[Kernel]) -> None:
        ops, tiling = self.choice.program.kernels, self.choice.tiling
        self._recorded.append((kernel, kernel.args))
        if not (kernel.done or (kernel.replayable and all(map(self._is_undoable, kernel.changes)))):
            self._limit = min(self._limit, len(ops))
        generator = None if kernel.done else kernel.generator
        if generator and generator not in self._random_states:
            with settings.bare():
                self._random_states[generator] = randomness.get_state(generator)
        if not kernel.done:
            self._changes += [(change, change.snapshot) for change in kernel.changes]
            self._tape.await_changes(kernel)
        for part in parts:
            if part is kernel:
                self._stand_for[len(ops)], part = kernel, replace(kernel)
            if tiling:
                tiling[0].add(part, self._notes.get(len(ops)))
                self.reads_a_source |= isinstance(part, TileKernel) and part.is_input
            ops.append(part)

    def _is_undoable(self, change: Change) -> bool:
        old = change.old
        if old.external:
            return change.snapshot
        is_new = old in self._places and not any(self._places[old][:3])
        return is_new and old.kind is Kind.ACTIVATION

    def has_room_for(self, refs: Iterable[Ref]) -> bool:
        """Counts the copies that guards may make of these operands. Returns whether all fit."""
        regions = {(ref.value, region_of(ref.layout)) for ref in refs} - self._regions
        self._regions |= regions
        self._spare -= sum(region.nbytes for _, region in regions)
        return self._spare >= 0

    def may_run(self, step: int) -> bool:
        needed = self._prerequisites[step]
        return needed <= len(self.choice.program.kernels) and needed <= self._limit

    def reads_changed_memory(self, step: int) -> bool:
        """Returns whether a step would read what an array has written since it was recorded."""
        if not (self._tape.guards and isinstance(run := self.choice.plan.steps[step], Run)):
            return False
        kernels = self.choice.program.kernels
        read = {value for op in _kernels_of(self.choice, run) for value in kernels[op].reads}
        return bool(changed_among(guard for guard in self._tape.guards if guard.value in read))

    def confirm(self, inputs: PlanInputs) -> bool:
        """Returns whether the plan serves this request, and if so binds the rest of it."""
        kernels, plan, program = self._tape.kernels, self.plan, self.choice.program
        if not (self.match() and plan.suits(inputs) and len(kernels) == len(self._recorded)):
            return False
        pairs = zip(kernels, self._recorded, strict=True)
        if any(now is not kernel or now.args is not args for now, (kernel, args) in pairs):
            return False
        (signature := self._signature.fork()).add_request(inputs.request)
        if not plan.covers(signature.description, self._matched):
            return False
        plan.bind_values(program, signature, self._matched.values)
        plan.bind_nodes(program, inputs.request)
        for op, kernel in self._stand_for.items():
            kernel.done, kernel.draw = program.kernels[op].done, program.kernels[op].draw
            program.kernels[op] = kernel
        plan.note_speculation(has_held=True)
        self._tape.stop_awaiting_changes()
        return True

    def squash(self, has_run: bool) -> None:
        """Takes back all that has run. The executor must have stopped."""
        with settings.bare():
            for change, snapshot in reversed(self._changes):
                change.take_back(snapshot)
            # One generator may have several Python objects, so the earliest state is set last.
            for generator, state in reversed(self._random_states.items()) if has_run else ():
                randomness.set_state(generator, state)
        for value, place in self._places.items():
            for name, item in zip(_PLACE, place, strict=True):
                setattr(value, name, item)
        for kernel, _ in self._recorded:
            if not kernel.done:
                kernel.parts = None
        self._tape.stop_awaiting_changes()
        self._tape.guards.forget_room()
        self.plan.note_speculation(has_held=False)


def _kernels_of(choice: Choice, run: Run) -> tuple[int, ...]:
    item: Any = choice.tiling[1].items[run.op] if choice.tiling else run.op
    return item.ops if isinstance(item, Loop) else (item,)


def _prerequisites(cached: CachedPlan) -> list[float]:
    """Returns, for each step of a plan, how many ops have to be matched before it."""
    if cached.prerequisites:
        return cached.prerequisites
    assert cached.choice
    plan = cached.choice.plan
    counts = [mark.values for mark in cached.marks]
    known = {buffer: bisect(counts, number) for number, buffer in cached.buffers.items()}
    for step in plan.steps:
        needed: float = 0
        if isinstance(step, Run):
            is_kernel = plan.graph.ops[step.op].phase is Phase.FORWARD
            needed = max(_kernels_of(cached.choice, step)) + 1 if is_kernel else inf
        elif not isinstance(step, Wait):
            buffers = (step.buffer,) if isinstance(step, Free | Discard) else step.buffers
            needed = max(known.get(buffer, 0) for buffer in buffers)
        cached.prerequisites.append(needed)
    return cached.prerequisites
