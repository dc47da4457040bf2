"""Tries ways to tile a dataflow, and keeps the one whose plan the simulator prices lowest."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from math import inf, isqrt
from typing import NamedTuple

from snugfit.cost import Device, Tier
from snugfit.graph import Graph, Kind, Phase
from snugfit.graph.access import Dataflow, Shape
from snugfit.graph.lifetimes import plain_peak
from snugfit.graph.loops import Loop
from snugfit.planner.plan import Plan
from snugfit.planner.search import least_plan, plan_in_order, plan_within
from snugfit.planner.tiling.context import TilingContext
from snugfit.planner.tiling.fusion import LoopFusion
from snugfit.planner.tiling.grids import GridSearch
from snugfit.planner.tiling.pricing import estimate, narrowest_reads
from snugfit.planner.tiling.recomputation import RecomputePolicy, RecomputeSelector
from snugfit.planner.tiling.streaming import Streaming

_METHODS = ("offload",)  # what is recomputed has been chosen, tile by tile
# What it is worth not to hold a byte, in times the seconds that the average byte took to make.
_BYTE_PRICES = 0.5, 1, 2, 4, 8, 16, 64, 256, 1e9
# For tensors in memory: the passes over one that holding it is worth, the largest that is held,
# and a loop's workspace. The last two are shares of the free memory.
_InMemory = tuple[float, float, float]
_IN_MEMORY = (2, inf, 0.25), (4, 0.5, 0.08), (8, 0.5, 0.12), (2, 0.2, 0.25)
# For streamed tensors: a loop's share of the free memory, and the same with no tier.
_SHARES, _SHARES_WITH_NO_TIER = (0.4, 0.8, 0.2), (0.9, 0.5)
# What it is worth to save a tile's call on a CPU, in seconds. The simulator does not see that each
# call repacks its weights and wakes its threads, and its fixed speeds are on the slow side.
_CALL_ON_CPU = 5e-4
_SECONDS_PER_CALL = 4e-5  # effort is counted, not timed, so that planning is deterministic
_ROOMY = 1.05  # a leaner plan is worth looking for only if the tiers are nearly full
_PRECISION = 32  # with full tiers, the least budget is found to one part in this many
_NEAR = 1.15  # and with loops that are replayed, to this factor
_DEEPEST = 4  # times a step's ops, in loops for full tiers; deeper ones take too long to price
_MOST_WORK = 40_000  # ops in loops that are replayed, however few a step has
_ROOMY_TRIES = 3  # with room in the tiers, storing less seldom makes a step fit
_STEEPNESS_FOR_THE_LEAST = 8  # or slow transfers would keep a loop whole, and its peak high
_POLISH = 0.75  # seconds for variations on the best plan with tensors in memory
_POLISH_GAIN = 1.07  # and the most that they have been seen to speed it up
_PATIENCE = 10.0  # seconds to look for a first plan


class Tiling(NamedTuple):
    plan: Plan
    items: tuple[Loop | int, ...]  # for each op of the plan: a loop, or an op of the dataflow
    needed_whole: frozenset[int]  # buffers that must be laid out as the dataflow says
    reads: dict[int, Shape]  # by buffer, the narrowest box that it should be quick to read


def tile_within(
    flow: Dataflow, budget: int, device: Device, grain: int, effort: float = 1.0
) -> Tiling | None:
    """Returns a checked plan within `budget` bytes, or None if none was found."""
    search = _Search(flow, device, grain)
    search.try_in_memory(budget)
    in_memory = search.best
    search.try_streaming(budget, effort)
    if (best := search.best) and best is in_memory:
        return search.polished(best, budget)
    # The least plan has the smallest tiles, and is a last resort even with all ops in tiles.
    if best is None and search.fixed < budget and not flow.is_partial:
        best = search.least(budget)
    return best if best and best.plan.planned_peak <= budget else None


def may_beat(
    flow: Dataflow, budget: int, device: Device, grain: int, effort: float, seconds: float
) -> bool:
    """Returns whether `tile_within` may find a plan of under `seconds`, at less than its cost."""
    search = _Search(flow, device, grain, seconds * _POLISH_GAIN)
    search.try_in_memory(budget)
    if not search.best:
        search.try_streaming(budget, effort)
    return bool(search.best)


def least_tiling(flow: Dataflow, device: Device, grain: int) -> Tiling | None:
    """Returns the plan with the lowest peak found. `tile_within` succeeds from that peak up."""
    return _Search(flow, device, grain).least()


def least_in_memory(
    flow: Dataflow, device: Device, grain: int, share: float, below: int, more: int
) -> int | None:
    """Returns nearly the least budget `below` that one in which loops that are replayed fit.

    What no tiling shrinks, and `more` bytes with it, take at most a `share` of it.
    """
    search = _Search(flow, device, grain)
    low = max(search.fixed, int((search.fixed + more) / share) - more)
    # Loops are replayed only where the tiers could take all that is in memory.
    budget, found = min(int(below / _NEAR), search.fixed + int(search.outside / _ROOMY)), None
    settings: Sequence[_InMemory] = _IN_MEMORY
    while budget > low:
        if fitting := search.first_to_fit(budget, settings):
            found, settings = budget, settings[settings.index(fitting) :]  # less room is no help
        else:
            low = budget
        if not found or found <= _NEAR * low:
            break
        budget = isqrt(max(low, found // _PRECISION) * found)
    return found


def least_disk(flow: Dataflow, budget: int, device: Device, disk: Tier, grain: int) -> int | None:
    """Returns a capacity of `disk` with which there is a plan within `budget`; None if more is no
    help."""

    def needed(capacity: int, is_roomy: bool = True) -> int | None:
        """With a nearly full disk, only the least plan is quick to find."""
        others = (tier for tier in device.tiers if tier.name != disk.name)
        larger = replace(device, tiers=(*others, replace(disk, capacity=capacity)))
        it = _Search(flow, larger, grain)
        if is_roomy:
            it.try_streaming(budget, effort=0)
        tiling = it.best or (it.least(budget) if it.fixed < budget else None)
        return tiling.plan.disk_peak if tiling and tiling.plan.planned_peak <= budget else None

    if (peak := needed(2**62)) is None:
        return None
    capacities = (int(peak * factor) + 2 * grain for factor in (0.5, 1.05, 1.5, 2, 4))
    return next((size for size in capacities if needed(size, size > peak) is not None), None)


class _Search:
    """Keeps the `best` tiling, and drops another as soon as its ops alone take longer."""

    def __init__(self, flow: Dataflow, device: Device, grain: int, to_beat: float = inf) -> None:
        self._context = context = TilingContext(flow, device, grain)
        self._selector, self._grids = RecomputeSelector(context), GridSearch(context)
        self.outside = sum(tier.capacity for tier in context.tiers)
        names, buffers = {tier.name for tier in context.tiers}, flow.graph.buffers
        stored = (buffers[buffer] for buffer, tier in flow.graph.stored if tier in names)
        self.outside -= sum(buffer.nbytes for buffer in stored if buffer.kind is Kind.PAGED)
        self._to_beat, self._price = to_beat, inf
        self._call_price = 0.0 if device.asynchronous else _CALL_ON_CPU
        self._fused: dict[tuple[RecomputePolicy, int], frozenset[int]] = {}
        self._fusion_of: dict[frozenset[int], LoopFusion] = {}
        self._swept: set[tuple[Graph, int]] = set()  # with tensors in memory, at that budget
        made = sum(context.size[b] for b in context.writer if context.is_large(b))
        self._unit = sum(context.seconds) / max(1, made)  # the seconds to make an average byte
        lasting = (b for b in flow.graph.resident if not buffers[b].kind.movable)
        # What no tiling shrinks: weights, inputs, state and outputs.
        self.fixed = sum(buffers[b].nbytes for b in (*lasting, *context.returned))
        self.best: Tiling | None = None

    @property
    def spent(self) -> float:
        return self._grids.effort * _SECONDS_PER_CALL

    def try_streaming(self, budget: int, effort: float) -> None:
        """Tries tilings that stream the tensors between loops, the most promising first."""
        context, free = self._context, budget - self.fixed
        if free <= 0:
            return
        storable = max([free // 2, *(tier.capacity for tier in context.tiers)])
        fusions = self._fusions(storable, self.outside + int(0.8 * free))
        is_issued = context.device.asynchronous and context.tiers
        shares = _SHARES if context.tiers else _SHARES_WITH_NO_TIER
        for tried, fusion in enumerate(fusions, 1):
            is_settled = False  # it has a plan, or is too slow to need one
            for share in shares:
                before = self.best
                is_settled |= self._try_share(fusion, budget, share, storable)
                if is_issued and effort and share == shares[0] and self.best is not before:
                    continue  # however short the step, fewer tiles may save the host much time
                if self.spent > (effort if self.best or is_settled else _PATIENCE):
                    return
            if (is_settled or tried >= _ROOMY_TRIES) and fusion.most_held * _ROOMY < self.outside:
                return

    def _try_share(self, fusion: LoopFusion, budget: int, share: float, storable: int) -> bool:
        """Returns whether loops with this share have a plan, or are too slow to need one."""
        failed = None
        for borrows in True, False:
            items = self._unless_slower(fusion.loops(budget - self.fixed, share, storable, borrows))
            if items is None or (items != failed and self._try_streamed(items, fusion, budget)):
                return True
            failed = items
        return False

    def _try_streamed(self, items: list[Loop | int], fusion: LoopFusion, budget: int) -> bool:
        """Returns whether these loops have a plan, or are too slow to need one."""
        streaming, is_settled = Streaming(self._context, items, fusion.subgraphs), False
        loadable = 0, (budget - self.fixed) // 4
        for graph in dict.fromkeys(streaming.graph(budget, nbytes) for nbytes in loadable):
            if graph and self._is_slower(graph):
                is_settled = True
            elif plan := graph and plan_within(graph, budget, self._context.device, _METHODS, 0):
                self._offer(plan, items)
                is_settled = True
        return is_settled

    def first_to_fit(self, budget: int, settings: Iterable[_InMemory]) -> _InMemory | None:
        self.best, self._price = None, inf
        for setting in settings:
            self.try_in_memory(budget, [setting])
            if self.best:
                return setting
        return None

    def try_in_memory(self, budget: int, settings: Iterable[_InMemory] = _IN_MEMORY) -> None:
        """Tries plans that offload and recompute whole tensors, as untiled ones do.

        A streamed tensor's transfers overlap only with its own loops, which on a fast device are
        far shorter. On a CPU these plans would lose what the simulator does not see: tiles that
        stay in the cache, and tiles that are skipped.
        """
        flow, device, free = self._context.flow, self._context.device, budget - self.fixed
        if not (device.asynchronous and flow.ranks == 1 and 0 < free < self.outside):
            return
        reserving = self._reserving(free)
        for passes, largest, share in settings:
            context = self._context.in_memory(passes)
            storable = int(min(free * largest, self.outside))
            recomputed = RecomputeSelector(context).recomputed(RecomputePolicy(), storable)
            fusion = LoopFusion(context, GridSearch(context), recomputed)
            if fusion.work > max(_DEEPEST * len(context.order), _MOST_WORK):
                continue
            if (items := self._unless_slower(fusion.loops(free, share, storable))) is None:
                continue
            graph = Streaming(context, items, fusion.subgraphs).least_streamed(budget, reserving)
            if graph and (graph, budget) not in self._swept and not self._is_slower(graph):
                self._swept.add((graph, budget))
                if plan := plan_in_order(graph, budget, reserving):
                    self._offer(plan, items)

    def _unless_slower(self, items: Iterable[Loop | int]) -> list[Loop | int] | None:
        context, found, seconds = self._context, [], 0.0
        for item in items:
            found.append(item)
            if isinstance(item, Loop):
                seconds += estimate(context, item, lambda _: False).seconds
            else:
                seconds += context.device.seconds(context.ops[item])
            if seconds > min(self._to_beat, self._price):
                return None
        return found

    def _is_slower(self, graph: Graph) -> bool:
        return sum(map(self._context.device.seconds, graph.ops)) > min(self._to_beat, self._price)

    def _offer(self, plan: Plan, items: list[Loop | int]) -> None:
        calls = sum(len(item.ops) * item.tiles for item in items if isinstance(item, Loop))
        price = self._price_of(plan) + self._call_price * calls
        if price < self._price and plan.seconds < self._to_beat:
            self.best, self._price = self._tiling(plan, items), price

    def _price_of(self, plan: Plan) -> float:
        wear = max((tier.wear for tier in self._context.tiers), default=0.0)
        return plan.seconds + wear * plan.bytes_offloaded

    def polished(self, tiling: Tiling, budget: int) -> Tiling:
        """Returns a tiling from `try_in_memory` with the best schedule of a longer search."""
        device = self._reserving(budget - self.fixed)
        plan = plan_in_order(tiling.plan.graph, budget, device, _POLISH)
        return tiling._replace(plan=min(plan or tiling.plan, tiling.plan, key=self._price_of))

    def _reserving(self, nbytes: int) -> Device:
        """Returns the device less room in its tiers for any plan that takes over from this one,
        which cannot drop what it finds in memory."""
        device, tiers = self._context.device, list[Tier]()
        if sum(op.phase is not Phase.FORWARD for op in self._context.ops) < 2:
            return device
        for tier in reversed(device.tiers):
            tiers.insert(0, replace(tier, capacity=max(0, tier.capacity - nbytes)))
            nbytes = max(0, nbytes - tier.capacity)
        return replace(device, tiers=tuple(tiers))

    def least(self, budget: float = inf) -> Tiling | None:
        """Returns the plan with the lowest peak. It may give up on one that is over `budget`."""
        context, best = self._context, None
        self._grids.steepness = _STEEPNESS_FOR_THE_LEAST
        storable = max([8 * context.grain, *(tier.capacity for tier in context.tiers)])
        for fusion in self._fusions(storable, inf):
            if context.tiers and fusion.most_streamed > self.outside:
                continue
            items = list(fusion.loops(0, 0, storable))
            if graph := Streaming(context, items, fusion.subgraphs).graph(0, 0):
                plan = least_plan(graph, context.device, _METHODS, effort=0)
                if best is None or plan.planned_peak < best.plan.planned_peak:
                    best = self._tiling(plan, items)
                if context.tiers:
                    break
            if best and self.spent > 2 * _PATIENCE:
                break
        if best or not context.tiers:
            return best
        first, *others = self._fusions(storable, inf)
        shallow = (it for it in others if it.work <= _DEEPEST * len(context.order))
        leanest = min([first, *shallow], key=lambda fusion: fusion.most_held)
        lacking = max(0, leanest.most_held - self.outside)
        return (
            self._with_full_tiers(leanest, storable, lacking)
            if self.fixed + lacking < budget
            else None
        )

    def _with_full_tiers(self, fusion: LoopFusion, storable: int, lacking: int) -> Tiling | None:
        """Returns the least plan that holds in memory what the tiers have no room for."""
        items, low = list(fusion.loops(lacking, 1 / _PRECISION, storable)), self.fixed + lacking
        streaming = Streaming(self._context, items, fusion.subgraphs)
        step, most = max(1, low // _PRECISION), 2 * plain_peak(self._context.flow.graph)
        while not (graph := streaming.graph(low + step, 0)) and step < most:
            low, step = low + step, 2 * step
        while graph and (step := step // 2) > low // _PRECISION:
            leaner = streaming.graph(low + step, 0)
            graph, low = leaner or graph, low if leaner else low + step
        return graph and self._tiling(least_plan(graph, self._context.device, _METHODS, 0), items)

    def _tiling(self, plan: Plan, items: list[Loop | int]) -> Tiling:
        context, loops = self._context, (item for item in items if isinstance(item, Loop))
        return Tiling(plan, tuple(items), context.needed_whole, narrowest_reads(context, loops))

    def _fusions(self, storable: int, room: float) -> Iterator[LoopFusion]:
        """Yields ways to fuse ops into loops, from the fastest to the one that stores least."""
        prices = (byte_price * self._unit for byte_price in _BYTE_PRICES)
        policies = (RecomputePolicy(price, narrow) for price in prices for narrow in (True, False))
        seen = set()
        for policy in RecomputePolicy(), *policies:
            if (fusion := self._fusion(policy, storable)) not in seen and fusion.most_held <= room:
                yield fusion
            seen.add(fusion)

    def _fusion(self, policy: RecomputePolicy, storable: int) -> LoopFusion:
        if (policy, storable) not in self._fused:
            self._fused[policy, storable] = self._selector.recomputed(policy, storable)
        if (recomputed := self._fused[policy, storable]) not in self._fusion_of:
            self._fusion_of[recomputed] = LoopFusion(self._context, self._grids, recomputed)
        return self._fusion_of[recomputed]
