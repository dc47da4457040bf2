"""Plans a trace, whose ops run in the order of the call, from two recordings that are alike."""

from dataclasses import replace
from functools import partial
from math import sqrt

from snugfit._torch import settings
from snugfit.cost import simulate
from snugfit.engine.choice import bookkeeping, room_beside
from snugfit.engine.driver import Driver
from snugfit.engine.warm import extension
from snugfit.engine.warm.growth import Growth
from snugfit.engine.warm.recording import Recording, pages_of, tiers_of_pages
from snugfit.engine.warm.residency import room_for_loads, steady_plan
from snugfit.engine.warm.trace import Trace, compiled
from snugfit.graph import Graph, Run
from snugfit.graph.lifetimes import plain_peak, without_spare_outputs
from snugfit.planner import Plan
from snugfit.units import GiB

_RECORDING_SECONDS = 300e-6  # that a trace saves for each op
_RETRACING = 2  # recordings that a new trace costs
_MOST_GROWTH = 1 / 8  # of the capacity, or of what grows in a training step if that is less
_NEGLIGIBLE = 1 / 16  # of the time to record a call
_MOST_SLOWDOWN = 1.25  # of the recorded plan


class TracePlanner:
    def __init__(self, driver: Driver) -> None:
        self._driver, self._planning = driver, driver.planning

    def options(self, earlier: Recording, last: Recording) -> list[Recording]:
        """Returns what a trace could be made of, the one that serves most calls first."""
        earlier, last = self._measured(earlier), self._measured(last)
        if earlier.sizes > last.sizes:
            return [earlier, last]
        growth = Growth(earlier, last)
        grown = map(growth.within, self._rooms_to_grow(last, growth)) if growth.exists else ()
        return [*filter(None, grown), last]

    def _rooms_to_grow(self, last: Recording, growth: Growth) -> list[float]:
        """Returns the bytes that a plan could leave for later calls, the best first."""
        capacity, held = self._planning.capacity, growth.held_bytes()
        if not last.pages:
            return [_MOST_GROWTH * (min(held, capacity) if last.nodes else capacity)]
        # Each call loads the pages that this room displaces, and a new trace is due once it is
        # full. The sum of these costs is least where they are equal.
        retracing = _RETRACING * _RECORDING_SECONDS * len(last.ops)
        best = sqrt(retracing * self._read_rate(last) * (growth.held_bytes(1) - held))
        room = min(best, capacity - last.peak_without_pages - room_for_loads(last, capacity))
        return [room, room / 4]

    def _read_rate(self, recording: Recording) -> float:
        """Returns the rate of the slowest tier that has pages."""
        tiers, used = self._driver.costs.device(0).tiers, set(recording.tiers.values())
        return min((tier.read_rate for tier in tiers if tier.name in used), default=GiB)

    def trace(self, options: list[Recording]) -> Trace | str:
        """Returns the trace of the first option that has a good plan, or else why none has."""
        why = "its ops do not fit in the order in which it calls them"
        for option in options:
            recording, plan = (
                self._paged(option) if option.pages else (option, self._plan(option, option.graph))
            )
            saved = _RECORDING_SECONDS * len(option.ops)
            if plan and not option.pages and self._loss_in_order(plan, option.plan) > saved:
                why = "its ops run much faster in another order"
            elif plan:
                if option.pages and plan.is_plain:
                    # A smaller call loses only the time to load the pages that it has room to keep.
                    lost = options[-1].peak_without_pages / self._read_rate(recording)
                    if lost < _NEGLIGIBLE * saved:
                        recording = replace(recording, least_sizes=())
                can_refuse = self._driver.machine.allocator.can_refuse
                native = compiled(extension.load(), recording, plan, can_refuse)
                plain = plain_peak(without_spare_outputs(recording.graph))
                return Trace(recording, plan, plain, self._planning.capacity, native)
        return why

    def _loss_in_order(self, plan: Plan, recorded: Plan) -> float:
        """Returns the seconds by which a plan is clearly slower than a reordered one. Both are
        priced at the same speeds, since what was measured in between must not decide."""
        runs = dict.fromkeys(step.op for step in recorded.steps if isinstance(step, Run))
        if [*runs] == sorted(runs):
            return 0.0
        device, ops = self._driver.costs.device(0), plan.graph.ops
        pairs = zip(recorded.graph.ops, ops, strict=False)
        repriced = tuple(old._replace(seconds=device.seconds(new)) for old, new in pairs)
        graph = recorded.graph._replace(ops=repriced + recorded.graph.ops[len(repriced) :])
        rival = simulate(graph, recorded.steps, device).seconds
        return simulate(plan.graph, plan.steps, device).seconds - _MOST_SLOWDOWN * rival

    def _plan(self, recording: Recording, graph: Graph, may_store: bool = True) -> Plan | None:
        """Uses the margin only where the recorded step has had to."""
        planning, device = self._planning, self._driver.costs.device(len(graph.buffers))
        if not may_store:
            device = replace(device, tiers=tuple(replace(it, capacity=0) for it in device.tiers))
        overhead, plan = bookkeeping(len(graph.ops)) * self._driver.machine.backend.shares_ram, None
        if overhead:
            plan = planning.within(graph, device, room_beside(overhead, planning.capacity))
        plan = plan or planning.plan(graph, device)
        if plan or recording.plan.planned_peak <= planning.capacity:
            return plan
        return planning.plan(graph, device, use_margin=True)

    def _paged(self, recording: Recording) -> tuple[Recording, Plan | None]:
        """First gives each page a copy, or the plan would store it again in each call."""
        driver = self._driver
        uncopied = [page for page in pages_of(driver.tape).values() if not page.copy]
        with settings.bare():
            driver.tracker.stats.count(offloaded=driver.page_store.evict(pages=uncopied))
        tiers = tiers_of_pages(driver.tape)
        if not tiers or tiers.keys() != {page.key for page in recording.pages}:
            return recording, None
        pages = tuple(page._replace(tier=tiers[page.key]) for page in recording.pages)
        stored = tuple((page.buffer, page.tier) for page in pages if page.tier)
        recording = replace(recording, pages=pages, graph=recording.graph._replace(stored=stored))
        capacity, plan_for = self._planning.capacity, partial(self._plan, recording)
        # If all activations fit, writing one would only make room for a page that has a copy.
        if recording.peak_without_pages + room_for_loads(recording, capacity) <= capacity:
            found = steady_plan(recording, capacity, partial(plan_for, may_store=False))
            if found[1]:
                return found
        return steady_plan(recording, capacity, plan_for)

    def _measured(self, recording: Recording) -> Recording:
        ops, measured = list(recording.graph.ops), self._driver.costs.measured
        for op, (key, copies) in recording.cost_keys.items():
            if known := measured.get(key):
                own = ops[op].workspace if known.workspace is None else known.workspace + copies
                ops[op] = ops[op]._replace(seconds=known.seconds, workspace=own)
        return replace(recording, graph=recording.graph._replace(ops=tuple(ops)))
