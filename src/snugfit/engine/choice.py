"""Chooses the plan for what is on a tape.

These functions start nothing and change nothing but caches, so a choice can be thrown away.
"""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from snugfit.capture.dataflow import ALL_LOWERED, TiledProgram, WholeLimit
from snugfit.capture.kernel import changed_in_place
from snugfit.capture.program import ExtraMemory, PlanRequest, Program, build
from snugfit.capture.tape import Tape
from snugfit.cost import Device
from snugfit.engine.costs import Costs
from snugfit.engine.planning import Planning
from snugfit.engine.protocols import SharedPlanning
from snugfit.engine.tiler import Tiler
from snugfit.graph.lifetimes import plain_peak, without_spare_outputs
from snugfit.planner import Plan, with_headroom
from snugfit.planner.tiling import Tiling
from snugfit.units import KiB, MiB

_LONG_TAPE = 200  # kernels; past this, a plan costs more than evicting a little too much
# Measured: what the tape, autograd's node, the graph and the plan take together for each op.
_BYTES_PER_OP, _NOTABLE = 5 * KiB, 16 * MiB
_LEAST_PART = 16  # of the capacity, for tensors, however much the records take
_WORTH_TILING = 0.9  # of the least untiled peak


class Choice(NamedTuple):
    program: Program
    plan: Plan
    plain_peak: int
    tiling: tuple[TiledProgram, Tiling] | None = None


@dataclass(frozen=True)
class PlanInputs:
    """All that a choice depends on."""

    tape: Tape
    request: PlanRequest
    extra: ExtraMemory
    costs: Costs
    planning: Planning
    tiler: Tiler
    shares_ram: bool  # the budget also covers snugfit's own objects
    must_run: bool = False  # over the budget, if it has to be
    has_fitted: bool = False  # a step has been completed within this budget
    sharing: SharedPlanning | None = None  # if other ranks have to come to the same plan

    @cached_property
    def context(self) -> Hashable:
        """The limits and the modes, which a cached choice has to share."""
        planning, extra = self.planning, self.extra
        limits = planning.capacity, planning.ceiling, planning.for_tensors, self.tiler.state
        modes = self.must_run, self.has_fitted, self.tape.is_paging, extra.drops_outputs
        return limits, modes, extra.optimizer_workspace is None

    @cached_property
    def memory(self) -> tuple[int, ...]:
        """The bytes that are taken besides those of the kernels' results."""
        extra, tape = self.extra, self.tape
        held = sum(it.nbytes for it in tape.held.values())
        own = extra.state, extra.optimizer_workspace or 0, extra.lingering, extra.loss
        return *own, sum(tape.weights.values()), held

    @property
    def free(self) -> int:
        """The bytes that are left for what is on the tape."""
        taken = self.extra.state + self.extra.lingering + sum(self.tape.weights.values())
        return self.planning.capacity - taken

    @cached_property
    def rooms(self) -> list[int]:
        """The capacity of each slower tier."""
        return [tier.capacity for tier in self._device(0).tiers]

    def program(self, measured: bool = True) -> Program:
        return build(self.tape, self.request, self.extra, self.costs.measured if measured else {})

    def tiled(self, whole: WholeLimit = ALL_LOWERED) -> TiledProgram | None:
        return self.tiler.program(self.request, self.extra, self.costs.measured, whole)

    def device(self, program: Program) -> Device:
        return self._device(len(program.activations))

    def _device(self, buffers: int) -> Device:
        device, taken = self.costs.device(buffers), self.tape.archive.stored
        tiers = (replace(it, capacity=max(0, it.capacity - taken[it.name])) for it in device.tiers)
        return replace(device, tiers=tuple(tiers)) if taken else device

    def bookkeeping(self, program: Program) -> int:
        return bookkeeping(len(program.graph.ops)) * self.shares_ram

    def without_lingering(self) -> "PlanInputs":
        """Returns these inputs without the last step's outputs, which are the user's to keep."""
        return replace(self, extra=self.extra._replace(lingering=0))


def bookkeeping(ops: int) -> int:
    """Returns the host memory that the records of so many ops take, by an estimate."""
    nbytes = _BYTES_PER_OP * ops
    return nbytes if nbytes > _NOTABLE else 0


def room_beside(bookkeeping: int, capacity: int) -> int:
    return max(capacity - bookkeeping, capacity // _LEAST_PART)


def choose_untiled(inputs: PlanInputs) -> Choice | None:
    """Returns the untiled plan for the most cautious reading of the budget that has one."""
    found = ((program, plan) for program, plan in _untiled_plans(inputs) if plan)
    return next((Choice(program, plan, _plain_peak(program)) for program, plan in found), None)


def choose_least_untiled(inputs: PlanInputs) -> Choice:
    """Returns the untiled plan with the lowest peak, which may be over the budget."""
    program = inputs.without_lingering().program()
    plan = inputs.planning.least(program.graph, inputs.device(program))
    return Choice(program, plan, _plain_peak(program))


def choose_tiled(inputs: PlanInputs) -> Choice | None:
    """Returns the fastest tiled plan that fits, or else the leanest, if that may be used."""
    found = _shared(inputs, inputs.sharing) if inputs.sharing else _alone(inputs)
    if not found:
        return None
    tiled, tiling = found
    sync_point = tiling.items.index(tiled.program.sync_point)
    request = replace(inputs.request, pinned=frozenset(), deferred=frozenset())
    plain = _plain_peak(replace(inputs, request=request).without_lingering().program())
    return Choice(replace(tiled.program, sync_point=sync_point), tiling.plan, plain, found)


def _plain_peak(program: Program) -> int:
    return plain_peak(without_spare_outputs(program.graph))


def tiles_take_less(inputs: PlanInputs) -> bool:
    """Returns whether, with no budget, tiles save enough memory to be worth their rounding."""
    inputs, planning = inputs.without_lingering(), inputs.planning
    if not (tiled := inputs.tiled()):
        return False
    whole = inputs.program()
    if planning.within(whole.graph, inputs.device(whole), planning.capacity):
        return False
    least = planning.least(whole.graph, inputs.device(whole)).planned_peak
    tiling = inputs.tiler.least(tiled, inputs.device(tiled.program))
    return bool(tiling and tiling.plan.planned_peak < _WORTH_TILING * least)


def _untiled_plans(inputs: PlanInputs) -> Iterator[tuple[Program, Plan | None]]:
    planning, request, program = inputs.planning, inputs.request, inputs.program()
    if program.lost:
        raise changed_in_place(next(iter(program.lost)).site)
    device, capacity = inputs.device(program), planning.capacity
    if (point := request.sync_point) and not request.backward and program.graph.done > _LONG_TAPE:
        # More sync points are likely, and with room to spare they need no plan.
        spare = point._replace(workspace=point.workspace + capacity // 4)
        roomy = replace(inputs, request=replace(request, sync_point=spare)).program()
        yield roomy, planning.within(roomy.graph, device, capacity)
    if planning.limit and (overhead := inputs.bookkeeping(program)):
        yield program, planning.within(program.graph, device, room_beside(overhead, capacity))
    doubts = inputs.costs.doubts(program.graph)
    if doubts and planning.limit and plain_peak(program.graph) > capacity:
        wary = with_headroom(program.graph, doubts, capacity)
        yield program, planning.within(wary, device, capacity)
    yield program, planning.plan(program.graph, device)
    if inputs.extra.lingering:
        program = inputs.without_lingering().program()
        yield program, planning.plan(program.graph, device)
    # A measurement has eaten into the margin, or a guard's copy made after an earlier sync point.
    has_copied = bool(inputs.tape.guards.snapshots and program.graph.done)
    if (inputs.has_fitted and not planning.repeatable) or inputs.must_run or has_copied:
        yield program, planning.plan(program.graph, device, use_margin=True)


def _alone(inputs: PlanInputs) -> tuple[TiledProgram, Tiling] | None:
    if found := _partly_tiled(inputs):
        return found
    if not (tiled := inputs.tiled()):
        return None
    device, capacity = inputs.device(tiled.program), inputs.planning.capacity
    tiling = inputs.tiler.within(tiled, device, capacity)
    if not tiling and inputs.extra.lingering:
        tiled = inputs.without_lingering().tiled() or tiled
        tiling = inputs.tiler.within(tiled, device, capacity)
    tiling = tiling or _least_tiling(inputs, tiled, device)
    return tiling and (tiled, tiling)


def _partly_tiled(inputs: PlanInputs) -> tuple[TiledProgram, Tiling] | None:
    """Returns a plan that leaves whole the kernels which have room, unless that is slower."""
    tiler, capacity = inputs.tiler, inputs.planning.capacity

    def search(whole: WholeLimit) -> tuple[TiledProgram, Tiling] | None:
        tiled = inputs.tiled(whole)
        tiling = tiled and tiler.search(tiled, inputs.device(tiled.program), capacity)
        return (tiled, tiling) if tiled and tiling else None

    def has_rival(seconds: float) -> bool:
        tiled = inputs.tiled()
        return bool(tiled and tiler.beats(tiled, inputs.device(tiled.program), capacity, seconds))

    limits = tiler.whole_limits(inputs.extra, inputs.costs.device(0))
    found = next(filter(None, map(search, limits)), None)
    return found if found and tiler.is_fastest(found[1], has_rival) else None


def _shared(inputs: PlanInputs, sharing: SharedPlanning) -> tuple[TiledProgram, Tiling] | None:
    """Returns the plan of all ranks, so nothing here may depend on this rank alone."""
    if not (tiled := inputs.without_lingering().tiled()):
        return None
    flow, device = sharing.levelled(tiled.flow, inputs.device(tiled.program))
    tiled = replace(tiled, flow=flow)
    tiling = inputs.tiler.within(tiled, device, inputs.planning.capacity)
    tiling = tiling or _least_tiling(inputs, tiled, device)
    sharing.check_plan(tiling and (tiling.items, tiling.plan.steps))
    return tiling and (tiled, tiling)


def _least_tiling(inputs: PlanInputs, tiled: TiledProgram, device: Device) -> Tiling | None:
    """Returns the tiling with the lowest peak, for a step that no tiling fits into the capacity."""
    planning = inputs.planning
    if inputs.must_run or planning.limit is None:
        return inputs.tiler.least(tiled, device)
    has_learnt = bool(planning.extra_margin) if planning.repeatable else inputs.has_fitted
    tiling = inputs.tiler.least(tiled, device) if has_learnt else None
    return tiling if tiling and tiling.plan.planned_peak <= planning.ceiling else None
