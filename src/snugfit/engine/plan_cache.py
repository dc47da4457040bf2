"""Remembers each choice of plan by its tape's signature, so that a warm step builds no graph."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from operator import le
from typing import NamedTuple

from snugfit.capture.dataflow import Lowerer, TiledProgram
from snugfit.capture.kernel import Kernel
from snugfit.capture.prediction import Prediction
from snugfit.capture.program import Measurement, PlanRequest, Program
from snugfit.capture.tape_signature import Description, Mark, TapeSignature
from snugfit.capture.tile_kernel import TileKernel
from snugfit.engine.choice import Choice, PlanInputs, choose_tiled
from snugfit.engine.page_store import places_of_pages
from snugfit.engine.planning import ample_room
from snugfit.runtime.summaries import Notes

_MOST_OPS, _LEAST_PLANS, _MOST_PLANS = 20_000, 8, 64  # in the cache
_LEAST_KERNELS = 2  # or ops on single pages would crowd out the plans of steps
_MOST_TRIED = 4  # plans, for one speculation
_LONGEST_REST = 256  # calls
_LEAST_SHARE = 0.7  # of a plan's sizes: a smaller step would recompute much more than it has to
_MOST_UNUSED = 16  # one part of the capacity in so many, which a plan may keep free in vain


class CallKey(NamedTuple):
    """What is known of a stretch of a call, from one sync point to the next, as it begins."""

    kind: Hashable
    sync_points: int  # that the call has passed
    sizes: tuple[int, ...]  # of its inputs


@dataclass(slots=True)
class KernelTraits:
    """Stands for a kernel that has not been recorded yet. It holds no tensor."""

    prediction: Prediction
    identity: Hashable = None
    is_dense: bool = False
    finite: dict[tuple[int, ...], list[int]] | None = None  # by gate; None unless it has a rule
    notes: Notes | None = None

    @staticmethod
    def of(kernel: Kernel) -> "KernelTraits":
        if not isinstance(kernel, TileKernel):
            return KernelTraits(kernel.prediction)
        finite = {gate: kernel.must_be_finite(gate) for gate in kernel.access.gates}
        return KernelTraits(kernel.prediction, kernel.identity, kernel.is_dense, finite)

    def must_be_finite(self, gate: tuple[int, ...]) -> list[int]:
        return (self.finite or {})[gate]


class CachedPlan:
    """A choice without its tensors, and all that it was made for. With no `choice`, none fits."""

    def __init__(
        self,
        inputs: PlanInputs,
        signature: TapeSignature,
        choice: Choice | None,
        call: CallKey | None,
    ) -> None:
        self.context, self.memory, self.call = inputs.context, inputs.memory, call
        self.description, self.marks = signature.description, signature.marks
        self.places = places_of_pages(inputs.tape)
        self._misses = self._rest = 0  # speculations that failed in a row, and calls to sit out
        tiled = choice.tiling[0] if choice and choice.tiling else None
        self.lowerer = tiled.lowerer if tiled else None
        # Tiles would otherwise round in a way that depends on earlier steps.
        self.is_exact = bool(tiled or not choice or inputs.planning.repeatable)
        self.is_exact |= inputs.planning.limit is None
        self.traits: dict[int, KernelTraits] = {}  # by op
        self.buffers: dict[int, int] = {}  # by the number of a value
        self.prerequisites: list[float] = []  # of each step, once a speculation has found them
        self.choice, self._ample = choice and _hollow(choice), ample_room(self.description.sizes)
        kernels = tiled.kernels if tiled else dict(enumerate(inputs.tape.kernels))
        keys = {op: kernel.prediction.key for op, kernel in kernels.items()}
        self._workspaces: dict[int, int] = {}  # that the plan has room for, by key
        if choice:
            program, numbers = choice.program, signature.numbers
            self.traits = {op: KernelTraits.of(kernel) for op, kernel in kernels.items()}
            self.buffers = {numbers[v]: b for b, v in program.activations.items() if v in numbers}
            self._backward_ops = list(program.derivatives.values())
            keys |= {op: node.formula.key for node, op in program.derivatives.items()}
            graph = program.graph if tiled else choice.plan.graph
            self._workspaces = {key: graph.ops[op].workspace for op, key in keys.items()}
            self._ample = ample_room(it.nbytes + it.streamed for it in graph.buffers)
        self._rooms = self._tiers(inputs)
        nodes = (node.formula.key for node in inputs.request.backward)
        self._measured = {key: inputs.costs.measured.get(key) for key in (*keys.values(), *nodes)}

    def parts(self, kernel: Kernel) -> list[Kernel]:
        return self.lowerer.parts(kernel)[0] if self.lowerer else [kernel]

    def suits(self, inputs: PlanInputs) -> bool:
        """Returns whether it serves the budget, the tiers and the memory that is taken."""
        memory, limits = inputs.memory, self.memory
        unused = _MOST_UNUSED * (sum(limits) - sum(memory))
        is_covered = all(map(le, memory, limits)) and unused <= inputs.planning.capacity
        has_room = memory == limits or (is_covered and not self.is_exact)
        return has_room and self.context == inputs.context and self._rooms == self._tiers(inputs)

    def is_ready(self, inputs: PlanInputs, call: CallKey) -> bool:
        """Returns whether a call that begins now is to speculate on it. If not, it may rest."""
        is_same_size = self.is_exact or call == self.call
        if not (self.suits(inputs) and self.is_current(inputs.costs.measured, is_same_size)):
            return False
        self._rest = max(self._rest, 0) - 1
        return self._rest < 0

    def expect_for(self, call: CallKey | None) -> None:
        self.call = call

    def note_speculation(self, has_held: bool) -> None:
        self._misses = 0 if has_held else self._misses + 1
        self._rest = min(2**self._misses // 2 - 1, _LONGEST_REST)

    def is_current(self, measured: dict[int, Measurement], is_same_size: bool) -> bool:
        """New times call for a new plan only if the very step that they are of comes again."""
        changed = [key for key, old in self._measured.items() if measured.get(key) != old]
        if is_same_size or not changed:
            return not changed
        needs = ((measured[key].workspace or 0, key) for key in changed if key in measured)
        return all(nbytes <= self._workspaces.get(key, nbytes) for nbytes, key in needs)

    def covers(self, whole: Description, start: Mark = Mark()) -> bool:  # noqa: B008
        is_complete = len(whole.structure) == len(self.description.structure)
        return is_complete and self.description.covers(whole, start, self.is_exact)

    def bound(self, kernels: list[Kernel]) -> Choice:
        """Returns the choice with these kernels, and as yet no values or autograd nodes."""
        assert self.choice
        program = replace(self.choice.program, kernels=kernels, activations={}, derivatives={})
        if not self.choice.tiling:
            return self.choice._replace(program=program)
        tiled, tiling = self.choice.tiling
        inner = replace(program, sync_point=tiled.program.sync_point)
        tiled = replace(tiled, program=inner, kernels=dict(enumerate(kernels)))
        return self.choice._replace(program=program, tiling=(tiled, tiling))

    def bind_values(self, program: Program, signature: TapeSignature, first: int = 0) -> None:
        for number, value in enumerate(signature.values[first:], first):
            if (buffer := self.buffers.get(number)) is not None:
                program.activations[buffer] = value

    def bind_nodes(self, program: Program, request: PlanRequest) -> None:
        nodes = request.backward[request.already_run :]
        program.derivatives.update(zip(nodes, self._backward_ops, strict=False))

    def notes(self, inputs: PlanInputs, kernels: Sequence[Kernel]) -> dict[int, Notes | None]:
        """Returns the notes of each op that has a rule. Those of `kernels` are kept, if any."""
        if not (self.choice and self.choice.tiling):
            return {}
        traits = {op: replace(it) for op, it in self.traits.items() if it.finite is not None}
        for op, kernel in enumerate(kernels):
            if isinstance(kernel, TileKernel):
                traits[op].notes = kernel.notes
        inputs.tiler.annotate(self.choice.tiling[0], traits)
        return {op: it.notes for op, it in traits.items()}

    def _tiers(self, inputs: PlanInputs) -> list[int]:
        return [min(room, self._ample) for room in inputs.rooms]


def _hollow(choice: Choice) -> Choice:
    program = replace(choice.program, kernels=[], activations={}, derivatives={})
    if not choice.tiling:
        return choice._replace(program=program)
    tiled, tiling = choice.tiling
    inner = replace(program, sync_point=tiled.program.sync_point)
    hollow: TiledProgram = replace(tiled, program=inner, kernels={}, redrawing=None)
    return choice._replace(program=program, tiling=(hollow, tiling))


class PlanCache:
    def __init__(self) -> None:
        self._plans: OrderedDict[CachedPlan, Hashable] = OrderedDict()  # the latest last

    def clear(self) -> None:
        self._plans.clear()

    def choose(
        self,
        choose: Callable[[PlanInputs], Choice | None],
        inputs: PlanInputs,
        call: CallKey | None,
    ) -> Choice | None:
        """Returns `choose(inputs)`, and calls that only if no earlier choice serves."""
        tape = inputs.tape
        if len(tape.kernels) < _LEAST_KERNELS:
            return choose(inputs)
        tape.guards.before_planning()
        key, signed = (choose, len(tape.kernels)), dict[Lowerer | None, TapeSignature]()
        for plan in [plan for plan, its in reversed(self._plans.items()) if its == key]:
            if not plan.suits(inputs):
                continue
            if plan.lowerer not in signed:
                parts = [part for kernel in tape.kernels for part in plan.parts(kernel)]
                signed[plan.lowerer] = _signed(inputs, parts)
            signature = signed[plan.lowerer]
            if not (plan.covers(signature.description) and _is_near(signature.description, plan)):
                continue
            is_same_size = signature.description.sizes == plan.description.sizes
            if plan.is_current(inputs.costs.measured, is_same_size):
                self.refresh(plan)
                if is_same_size:
                    plan.expect_for(call)
                return plan.choice and _rebound(plan, signature, inputs)
            del self._plans[plan]
        choice = choose(inputs)
        if not choice and choose is choose_tiled:  # that depends on shapes, which no signature has
            return None
        if choice and choice.tiling:
            signature = _signed(inputs, choice.program.kernels)
        else:
            signature = signed.get(None) or _signed(inputs, tape.kernels)
        self._add(CachedPlan(inputs, signature, choice, call), key)
        return choice

    def predictions(self, call: CallKey) -> list[CachedPlan]:
        """Returns the latest plans that such a stretch of a call has had, the last one first."""

        def serves(plan: CachedPlan) -> bool:
            if not (plan.choice and plan.call and plan.call[:2] == call[:2]):
                return False
            pairs = zip(call.sizes, plan.call.sizes, strict=True)
            return all(_LEAST_SHARE * limit <= size <= limit for size, limit in pairs)

        return list(islice(filter(serves, reversed(self._plans)), _MOST_TRIED))

    def refresh(self, plan: CachedPlan) -> None:
        if plan in self._plans:
            self._plans.move_to_end(plan)

    def _add(self, plan: CachedPlan, key: Hashable) -> None:
        self._plans[plan] = key
        ops = sum(len(it.marks) for it in self._plans)
        while len(self._plans) > (_LEAST_PLANS if ops > _MOST_OPS else _MOST_PLANS):
            ops -= len(self._plans.popitem(last=False)[0].marks)


def _signed(inputs: PlanInputs, kernels: list[Kernel]) -> TapeSignature:
    signature = TapeSignature(inputs.tape, inputs.costs.measured)
    for kernel in kernels:
        signature.add_kernel(kernel)
    signature.add_request(inputs.request)
    return signature


def _is_near(description: Description, plan: CachedPlan) -> bool:
    return sum(description.sizes) >= _LEAST_SHARE * sum(plan.description.sizes)


def _rebound(plan: CachedPlan, signature: TapeSignature, inputs: PlanInputs) -> Choice:
    choice = plan.bound(signature.kernels)
    plan.bind_values(choice.program, signature)
    plan.bind_nodes(choice.program, inputs.request)
    for op, notes in plan.notes(inputs, signature.kernels).items():
        if op < len(signature.kernels):
            signature.kernels[op].notes = notes  # type: ignore[attr-defined]
    return choice
