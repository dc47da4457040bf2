"""From a network and a budget to a program that is placed and proved."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from snugfit.embedded.lowering import ALIGNMENT, Work, lower
from snugfit.embedded.network import Network
from snugfit.embedded.proof import prove
from snugfit.embedded.schedule.arena import Arena, arrange
from snugfit.embedded.schedule.outline import FLASH, Outline, outline
from snugfit.embedded.schedule.regions import has_room, spread
from snugfit.embedded.schedule.routine import Routine, routine_of
from snugfit.embedded.schedule.search import (
    Option,
    fastest,
    least_peak,
    options,
    options_in_strips,
)
from snugfit.embedded.schedule.stage import MOST_ROWS, Stage
from snugfit.embedded.schedule.streams import with_streamed_input, with_streamed_outputs
from snugfit.embedded.settings import Budget, EmitSettings
from snugfit.errors import BudgetError, InputError
from snugfit.graph import Graph
from snugfit.graph.lifetimes import live_bytes, plain_peak
from snugfit.graph.occupancy import eager_steps
from snugfit.planner import Plan, check
from snugfit.units import MiB, format_bytes

MOST_ARENA_BYTES = 32 * MiB
_MOST_ROWS_IN_ALL = 2**19  # the proof plays each
_TRIES = 12  # at placing other stages, when holes take those of a plan over its budget


@dataclass(frozen=True)
class Program:
    network: Network
    routine: Routine
    plan: Plan  # each stage is one op; its `seconds` are 0, since it is for no device yet
    plain: Graph  # each layer run whole, and none in place

    @property
    def arena_bytes(self) -> int:
        return self.routine.arena_bytes

    @property
    def weight_bytes(self) -> int:
        """The bytes of the weights and tables in flash. Code comes on top of that."""
        return sum(it.streamed for it in self.plan.graph.buffers if it.tier == FLASH)


class Layout(NamedTuple):
    outline: Outline
    arena: Arena


class Compiler:
    """Keeps the stages that it has found, for one budget after another."""

    def __init__(self, network: Network, work: Work | None = None) -> None:
        self.network, self.work = network, work or lower(network)
        rows = (task.kernel.domain[0] for task in self.work.tasks)
        if sum(count for count in rows if count <= MOST_ROWS) > _MOST_ROWS_IN_ALL:
            raise InputError(f"its layers have more than {_MOST_ROWS_IN_ALL:,} rows in all")

    @staticmethod
    def of(network: Network, settings: EmitSettings) -> "Compiler":
        """Returns one whose programs take inputs and give outputs as the settings say."""
        work = lower(network, settings.caller_buffers)
        if settings.stream_output:
            work = with_streamed_outputs(work)
        return Compiler(network, with_streamed_input(work) if settings.stream_input else work)

    def compile(self, budget: Budget = None) -> Program:
        """Returns the program for a budget. With no budget, the least arena that computes nothing
        twice; with "min", the least of all; and with bytes, or with the bytes of each region, the
        fastest program that fits them."""
        if budget is None:
            return assemble(self.network, self.work, self._least_once)
        if isinstance(budget, str):
            return assemble(self.network, self.work, self._least)
        if isinstance(budget, tuple):
            if not (layout := self._across(budget)):
                raise self._refusal_of_regions(budget)
        elif not (layout := self._within(budget)):
            raise self._refusal(budget)
        return assemble(self.network, self.work, layout)

    def _within(self, budget: int) -> Layout | None:
        if budget < self._least.arena.nbytes:
            return None
        surest = self._least_once if budget >= self._least_once.arena.nbytes else self._least
        return self._fastest(self._all, budget) or surest

    def _across(self, regions: tuple[int, ...]) -> Layout | None:
        among = has_room(self.work, self._all, regions)
        limit, least = sum(regions), least_peak(self.work, among)
        for left in reversed(range(_TRIES)):
            if limit < least:
                break
            path = fastest(self.work, among, limit)
            drawn = outline(self.work, [option.stage for option in path])
            if arena := spread(drawn, regions):
                return Layout(drawn, arena)
            highest = max((option.peak for option in path), default=least)
            limit = min(highest - 1, least + (highest - least) * (left - 1) // max(left, 1))
        if not (alone := self._within(max(regions))):
            return None
        largest = regions.index(max(regions))
        used = tuple(alone.arena.nbytes * (at == largest) for at in range(len(regions)))
        return alone._replace(arena=alone.arena._replace(regions=used))

    @cached_property
    def _by_rows(self) -> list[Option]:
        return options(self.work, self.network.works_in_place, self.network.streams_rows)

    @cached_property
    def _once(self) -> list[Option]:
        return self._with_strips(self._by_rows, recompute=False)

    @cached_property
    def _all(self) -> list[Option]:
        return self._with_strips(self._once, recompute=True)

    def _with_strips(self, known: list[Option], *, recompute: bool) -> list[Option]:
        if not self.network.streams_rows:
            return known
        ceiling = least_peak(self.work, known)
        return [*known, *options_in_strips(self.work, ceiling, recompute=recompute)]

    @cached_property
    def _least_once(self) -> Layout:
        return self._smallest(self._once)

    @cached_property
    def _least(self) -> Layout:
        return min(self._least_once, self._smallest(self._all), key=lambda it: it.arena.nbytes)

    def _smallest(self, among: Sequence[Option]) -> Layout:
        peak = least_peak(self.work, among)
        layout = lay_out(self.work, [it.stage for it in fastest(self.work, among, peak)], peak)
        # If it has holes, stages with a higher peak may yet take less room.
        while smaller := self._fastest(among, layout.arena.nbytes - 1):
            layout = smaller
        return layout

    def _fastest(self, among: Sequence[Option], budget: int) -> Layout | None:
        limit, least = budget, least_peak(self.work, among)
        for _ in range(_TRIES):
            if limit <= least:
                break
            path = fastest(self.work, among, limit)
            layout = lay_out(self.work, [option.stage for option in path], budget)
            if layout.arena.nbytes <= budget:
                return layout
            limit = max(option.peak for option in path) - 1  # its holes took it over
        return None

    def _refusal(self, budget: int) -> BudgetError:
        needed, once = self._least.arena.nbytes, self._least_once.arena.nbytes
        graph = self._least.outline.graph
        levels = live_bytes(graph, range(len(graph.ops)))
        text = f"a budget of {budget} bytes is too small: the least that works is {needed} bytes"
        if once > needed:
            text += f", and {once} with nothing computed twice"
        if levels:
            worst = graph.ops[levels.index(max(levels))]
            text += f". It needs the most at {worst.site.module!r}"
        if nbytes := sum(it.nbytes for it in self.work.inputs if self.work.room_for(it)):
            text += f". Inputs take {nbytes} of that, unless they are in the caller's buffers"
            text += " or streamed"
        return BudgetError(f"{text}.", needed)

    def _refusal_of_regions(self, regions: tuple[int, ...]) -> BudgetError:
        least = [self._least_region(regions, at) for at in range(len(regions))]
        choices = ", or ".join(f"{nbytes} bytes for region {at}" for at, nbytes in enumerate(least))
        text = f"too little room in regions of {' + '.join(map(str, regions))} bytes: "
        text += f"the least that works is {choices}"
        text += ", with the rest as it is" * (len(regions) > 1)
        growth = min(new - old for new, old in zip(least, regions, strict=True))
        return BudgetError(f"{text}.", sum(regions) + growth)

    def _least_region(self, regions: tuple[int, ...], at: int) -> int:
        """Returns the least size of one region that works beside the others."""

        def works(nbytes: int) -> bool:
            return bool(self._across((*regions[:at], nbytes, *regions[at + 1 :])))

        # All fits in one region of the least arena.
        start = regions[at] // ALIGNMENT * ALIGNMENT + ALIGNMENT
        sizes = range(start, self._least.arena.nbytes + 1, ALIGNMENT)
        return sizes[bisect_left(sizes, True, hi=len(sizes) - 1, key=works)]


def compile_network(network: Network, budget: Budget = None, **options: Any) -> Program:
    """Returns the program for a budget. `options` are fields of `EmitSettings`."""
    return Compiler.of(network, EmitSettings(**options)).compile(budget)


def lay_out(work: Work, stages: Sequence[Stage], capacity: int) -> Layout:
    drawn = outline(work, stages)
    return Layout(drawn, arrange(drawn, capacity))


def assemble(network: Network, work: Work, layout: Layout) -> Program:
    graph, (nbytes, offsets, _) = layout.outline.graph, layout.arena
    if nbytes > MOST_ARENA_BYTES:
        raise InputError(
            f"its arena would take {format_bytes(nbytes)}, and the limit is "
            f"{format_bytes(MOST_ARENA_BYTES)}"
        )
    plain = outline(work, [Stage(at, (task,)) for at, task in enumerate(work.tasks)]).graph
    plan = Plan(graph, eager_steps(graph), nbytes, 0.0, plain_peak(plain), offsets)
    check(plan, nbytes)
    prove(routine := routine_of(work, *layout))
    return Program(network, routine, plan, plain)
