"""Turns a budget into plans, and remembers them."""

import math
import warnings
from collections import OrderedDict, deque
from collections.abc import Collection, Iterable
from contextlib import AbstractContextManager
from copy import copy
from dataclasses import replace
from itertools import islice
from typing import Literal

from snugfit._torch.patches import temporarily
from snugfit.backends import Allocator
from snugfit.cost import Device
from snugfit.engine.options import Options
from snugfit.errors import BudgetWarning
from snugfit.graph import Graph, Kind, Phase
from snugfit.graph.lifetimes import peak_without_evictions
from snugfit.planner import Plan, carried_over, faster, least_plan, plan_within
from snugfit.runtime.machine import Machine
from snugfit.runtime.ranks import ranks_on_this_machine
from snugfit.units import GiB, MiB, format_bytes

Limit = int | Literal["min"]

HEAVY = 2 / 3  # of a capacity; with more persistent memory, paging is tried before tiling
_AUTO_HEADROOM, _LEAST_HEADROOM = 0.1, 256 * MiB  # for the loss, the data and the libraries
_EFFORT = 0.02  # of the time of the ops that are planned
_MOST_EFFORT = 3.0  # seconds
_FIRST_EXTRA_MARGIN, _MOST_EXTRA_MARGIN = 32, 4  # one part of the budget in so many
_SLACK = 128  # likewise
_REMEMBERED_OPS = 20_000
_NEAR, _TRIED, _ROOM_TO_GROW = 0.9, 2, 63 / 64


class Planning:
    """Plans within a budget, or with none, in the least memory that each step can run in."""

    def __init__(
        self,
        budget: int | None,
        methods: Collection[str],
        allocator: Allocator,
        repeatable: bool = False,
        asked: int | None = None,
    ) -> None:
        self.limit, self.methods, self.repeatable = budget, methods, repeatable
        self.extra_margin = 0  # bytes that plans leave free, since steps have gone over or failed
        self.overhead = 0  # bytes that the allocator cannot give to any plan
        self.asked = asked  # the budget, if the device had less than that free
        self.granted = 0  # bytes on top of the budget, for tensors that are the user's own
        self._margin_share, self._least_margin = allocator.margin_share, allocator.least_margin
        self._is_capped = allocator.can_refuse and budget is not None
        self._least = 0  # the most that any plan of this step has needed
        self._last_least = 0
        self._plans: OrderedDict[object, Plan] = OrderedDict()
        self._hopeless: deque[int] = deque(maxlen=16)

    @property
    def budget(self) -> int:
        return self.granted + (self.limit or self.budget_for(self._least or self._last_least))

    @property
    def capacity(self) -> int:
        """What a plan may fill."""
        if self.limit is None:
            return self._least + self.granted
        unfilled = self._least_margin + self.overhead + self.extra_margin
        return int(self.limit * (1 - self._margin_share)) - unfilled + self.granted

    @property
    def for_tensors(self) -> int:
        """The budget less the fixed bytes that a capped allocator takes; 0 if there is none."""
        fixed = self.overhead + self._least_margin * self._is_capped
        return max(1, self.limit - fixed) if self.limit else 0

    @property
    def ceiling(self) -> int:
        """What a plan may fill as a last resort. Under a cap, some margin has to be left."""
        if not self._is_capped:
            return self.budget
        return self.capacity + self.extra_margin + int(self.budget * self._margin_share / 2)

    @property
    def for_copies(self) -> int:
        """What a plan and the copies that guards make may fill together."""
        return min(self.ceiling, (self.capacity + self.budget) // 2)

    @property
    def slack(self) -> int:
        """The part of the margin that small tensors may take without a plan's knowing."""
        return max(1, self.limit // _SLACK) if self.limit else MiB

    def budget_for(self, capacity: int) -> int:
        unfilled = self._least_margin + self.overhead + self.extra_margin
        return math.ceil((capacity + unfilled + 1) / (1 - self._margin_share))

    def repeat(self, limit: int | None, extra_margin: int) -> None:
        """Makes the plans of another rank or an earlier run, given its budget and margin."""
        self.limit, self.extra_margin, self.repeatable = limit, extra_margin, True

    def with_capacity(self, capacity: int) -> "Planning":
        """Returns the planning for another budget, which shares this one's plans."""
        other = copy(self)
        other.limit = self.budget_for(capacity)
        return other

    def lowered_to(self, limit: int) -> AbstractContextManager[None]:
        return temporarily(self, "limit", limit)

    def note_overhead(self, nbytes: int) -> None:
        self.overhead = nbytes

    def grant(self, nbytes: int) -> None:
        self.granted = nbytes

    def leave_free(self, nbytes: int) -> None:
        self.extra_margin += nbytes

    def back_off(self, least: int = 0) -> None:
        """Leaves twice as much free as before, or at `least` so much more, up to a limit."""
        more = max(least, self.extra_margin, self.budget // _FIRST_EXTRA_MARGIN)
        self.extra_margin = min(self.extra_margin + more, self.budget // _MOST_EXTRA_MARGIN)

    def end_step(self) -> None:
        self._least, self._last_least = 0, self._least or self._last_least

    def resume_step(self) -> None:
        """More of the last step follows, and may take what that took."""
        self._least = self._least or self._last_least

    def plan(self, graph: Graph, device: Device, use_margin: bool = False) -> Plan | None:
        room = self.ceiling if use_margin else self.capacity
        plan = self.within(graph, device, room)
        return self.least(graph, device) if plan is None and self.limit is None else plan

    def rise_to(self, peak: int) -> None:
        self._least = max(self._least, peak - self.granted)

    def within(self, graph: Graph, device: Device, capacity: int) -> Plan | None:
        device = without_idle_room(device, graph)
        key = (graph, capacity, *(tier.capacity for tier in device.tiers))
        if hash(key) in self._hopeless:
            return None
        plan = self._plans.get(key) or self._made(graph, device, capacity)
        if not plan:  # a tiled step asks again each time
            self._hopeless.append(hash(key))
        return self._remembered(key, plan)

    def _made(self, graph: Graph, device: Device, capacity: int) -> Plan | None:
        """A step whose costs have changed gets a new plan only if that gains time. No time, which
        a busy machine can fake, lets it fill more than its earlier plans: that was predicted."""

        def within(room: int) -> Plan | None:
            plan = plan_within(graph, room, device, self.methods, _effort(graph, device))
            if plan:
                return faster(alike[-1], plan, room, device) if alike else plan
            # At these costs, a greedy search may miss a plan that it has found before.
            kept = (carried_over(old, graph, room, device) for old in reversed(alike))
            return next(filter(None, kept), None)

        earlier = () if self.repeatable or self.limit is None else self._plans.values()
        alike = [old for old in earlier if _same_ops(old.graph, graph)]
        if earlier and not alike and _is_paged_inference(graph):
            # Generation makes a new graph for each token, only a little larger than the last.
            similar = (old for old in reversed(earlier) if _is_near(old.graph, graph))
            kept = (carried_over(old, graph, capacity, device) for old in islice(similar, _TRIED))
            if plan := next(filter(None, kept), None) or within(int(capacity * _ROOM_TO_GROW)):
                return plan
        filled = max((old.planned_peak for old in alike), default=capacity)
        if filled < capacity < peak_without_evictions(graph) and (modest := within(filled)):
            return modest
        return within(capacity)

    def least(self, graph: Graph, device: Device) -> Plan:
        device = without_idle_room(device, graph)
        key = (graph, "least", *(tier.capacity for tier in device.tiers))
        plan = self._plans.get(key) or least_plan(
            graph, device, self.methods, _effort(graph, device)
        )
        self._remembered(key, plan)
        return plan

    def _remembered(self, key: object, plan: Plan | None) -> Plan | None:
        if plan:
            self._plans[key] = plan
            self._plans.move_to_end(key)
            kept = sum(len(other.graph.ops) for other in self._plans.values())
            while kept > _REMEMBERED_OPS and len(self._plans) > 2:
                kept -= len(self._plans.popitem(last=False)[1].graph.ops)
        return plan


def planning_for(options: Options, machine: Machine, already_taken: int) -> Planning:
    """Returns the planning for a budget that covers `already_taken` bytes, which are not free."""
    budget, backend, asked = options.budget, machine.backend, None
    if budget == "auto":
        free = backend.available_bytes() // (ranks_on_this_machine() if backend.shares_ram else 1)
        headroom = min(free // 2, max(_LEAST_HEADROOM, int(free * _AUTO_HEADROOM)))
        budget = max(1, already_taken + free - headroom)
    elif budget != "min" and machine.allocator.can_refuse:
        most = max(1, already_taken + backend.available_bytes())
        budget, asked = min(budget, most), budget if budget > most else None
    if asked:
        warnings.warn(
            f"{machine.device} has room for {format_bytes(most)}, which is less than the budget of "
            f"{format_bytes(asked)}. The budget is lowered to that.",
            BudgetWarning,
            stacklevel=1,
        )
    return planning_within(budget, options, machine, asked)


def planning_within(
    budget: Limit, options: Options, machine: Machine, asked: int | None = None
) -> Planning:
    """Plans for a budget, whether or not the device has that much free."""
    limit = None if budget == "min" else budget
    planning = Planning(limit, options.methods, machine.allocator, options.repeatable, asked)
    planning.note_overhead(machine.allocator.overhead())
    return planning


def without_idle_room(device: Device, graph: Graph) -> Device:
    """Other programs change the free space of a disk. Beyond what `graph` could ever fill,
    that is no reason for a new plan."""
    ample = ample_room(buffer.nbytes + buffer.streamed for buffer in graph.buffers)
    tiers = tuple(replace(tier, capacity=min(tier.capacity, ample)) for tier in device.tiers)
    return replace(device, tiers=tiers)


def ample_room(sizes: Iterable[int]) -> int:
    """Returns more than buffers of these sizes could fill of a tier, with their blocks' padding."""
    return GiB + 2 * sum(sizes)


def _same_ops(one: Graph, other: Graph) -> bool:
    """Returns whether two graphs run the same ops on tensors of the same sizes."""
    if (len(one.ops), len(one.buffers)) != (len(other.ops), len(other.buffers)):
        return False
    pairs = zip(one.ops, other.ops, strict=True)
    return all((a.name, a.traffic, a.writes) == (b.name, b.traffic, b.writes) for a, b in pairs)


def _is_paged_inference(graph: Graph) -> bool:
    has_pages = any(buffer.kind is Kind.PAGED for buffer in graph.buffers)
    is_final = all(op.phase is not Phase.BACKWARD for op in graph.ops)
    return has_pages and is_final and any(op.flops for op in graph.ops)


def _is_near(one: Graph, other: Graph) -> bool:
    if (len(one.ops), one.resident) != (len(other.ops), other.resident):
        return False
    flops = [sum(op.flops for op in graph.ops) for graph in (one, other)]
    return min(flops) >= _NEAR * max(flops)


def _effort(graph: Graph, device: Device) -> float:
    return min(_MOST_EFFORT, _EFFORT * sum(map(device.seconds, graph.ops[graph.done :])))
