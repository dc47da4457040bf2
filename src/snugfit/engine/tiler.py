"""Plans a tape with tiles, and remembers those plans."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from typing import NamedTuple

from snugfit.capture.dataflow import ALL_LOWERED, Lowerer, TiledProgram, WholeLimit, build_dataflow
from snugfit.capture.kernel import changed_in_place
from snugfit.capture.program import ExtraMemory, Measurement, PlanRequest
from snugfit.capture.rules import lowered
from snugfit.capture.tape import Tape
from snugfit.capture.tile_kernel import TileKernel
from snugfit.cost import Device
from snugfit.engine.costs import unmeasured
from snugfit.engine.peaks import REMEMBERED, PerTiling
from snugfit.engine.planning import HEAVY, Planning, without_idle_room
from snugfit.engine.refusal import LARGE, LeastTiling
from snugfit.graph.access import Dataflow
from snugfit.planner import Plan
from snugfit.planner.tiling import (
    Tiling,
    least_disk,
    least_in_memory,
    least_tiling,
    may_beat,
    repriced,
    tile_within,
)
from snugfit.runtime.disk import typical_disk
from snugfit.runtime.extents import BLOCK
from snugfit.runtime.summaries import HasNotes, History
from snugfit.units import MiB

GRAIN = MiB  # a tensor of this size is not worth cutting
_EFFORT = 0.15  # of the time of the ops that are planned
_MOST_EFFORT = 8.0  # seconds
_CLEAR_GAIN = 0.97  # of a step's time
# What a random op may take to draw plain PyTorch's numbers: a share of the free memory; of the
# budget, where ranks have to agree; and bytes, if there is no budget.
_DRAW_SHARE, _DRAW_SHARE_OF_RANKS, _LEAST_FOR_A_DRAW = 0.9, 1 / 16, 4 * MiB
_REMEMBERED_DRAWS = 4096
_WHOLE_SHARES = 0.75, 0.35  # of the free memory, for a kernel that is not lowered


class Timings(NamedTuple):
    """What the steps so far have measured."""

    seconds: Mapping[int, float]  # by key, of a whole op
    device: Device

    def flow(self, tiled: TiledProgram) -> Dataflow:
        ops = list(tiled.flow.graph.ops)
        for op, kernel in tiled.kernels.items():
            ops[op] = ops[op]._replace(seconds=self.seconds.get(kernel.prediction.key))
        return tiled.flow._replace(graph=tiled.flow.graph._replace(ops=tuple(ops)))

    def with_room_of(self, device: Device) -> Device:
        pairs = zip(self.device.tiers, device.tiers, strict=True)
        tiers = tuple(replace(tier, capacity=now.capacity) for tier, now in pairs)
        return replace(self.device, tiers=tiers)

    def pricing(self, tiled: TiledProgram, tiling: Tiling) -> Callable[[], Plan]:
        flow = self.flow(tiled)
        return lambda: repriced(flow, tiling, self.device, GRAIN, {})


class Tiler:
    """A forward plan counts on a backward one like its own trace, so only `tune` changes speeds."""

    def __init__(self, tape: Tape, planning: Planning, is_virtual: bool) -> None:
        self._tape, self._planning, self._is_virtual = tape, planning, is_virtual
        self._tilings: OrderedDict[object, tuple[Tiling | None]] = OrderedDict()
        self._predicted = 0  # the highest peak of the plans that steps have started with
        self._history = History()
        self._rooms: dict[int, int] = {}  # by kind of random call, what it may take
        self._whole = ALL_LOWERED  # of the plans that the tape has been through
        self._is_fastest = PerTiling[bool]()
        self.tuned: Timings | None = None
        self.finer_grain: int | None = None
        self.shortfall = 0  # by this much, steps have gone over for no reason that a tile showed

    @property
    def grain(self) -> int:
        return min(GRAIN, self.finer_grain or GRAIN)

    @property
    def state(self) -> Hashable:
        """All that it has learnt, and that a choice of tiles depends on."""
        whole = self._whole if self._tape.has_loops else None
        return bool(self.tuned), self.shortfall, self._predicted, self.grain, whole

    def refine(self, grain: int) -> None:
        """Cuts tensors down to this size, since ranks share even a small sample."""
        self.finer_grain = grain

    def leave_free(self, nbytes: int) -> None:
        self.shortfall += nbytes

    def has_work(self) -> bool:
        """Returns whether any waiting kernel can be tiled."""
        return any(lowered(kernel, self.grain) != [kernel] for kernel in self._tape.pending())

    def program(
        self,
        request: PlanRequest,
        extra: ExtraMemory,
        measured: Mapping[int, Measurement],
        whole: WholeLimit,
    ) -> TiledProgram | None:
        if "tile" not in self._planning.methods:
            return None
        while len(self._rooms) > _REMEMBERED_DRAWS:
            del self._rooms[next(iter(self._rooms))]
        lowerer = Lowerer(self.grain, whole, self._room_for_a_draw(extra), self._rooms)
        budget = self._planning.for_tensors
        tiled = build_dataflow(self._tape, request, extra, measured, budget, lowerer)
        if tiled and tiled.program.lost:
            raise changed_in_place(next(iter(tiled.program.lost)).site)
        if tiled:
            self.annotate(tiled)
        return tiled

    def whole_limits(self, extra: ExtraMemory, device: Device) -> list[WholeLimit]:
        """Returns the limits to try for kernels that stay whole, the most generous first."""
        tape, has_budget = self._tape, self._planning.limit is not None
        if not (device.asynchronous and has_budget) or tape.is_paging:
            return []
        if tape.is_tiled:  # a backward kernel stays whole only if its forward one did
            return [self._whole] if self._whole.nbytes else []
        free = max(0, self._free(extra))
        return [WholeLimit(int(free * share), device.most_elements) for share in _WHOLE_SHARES]

    def is_fastest(self, tiling: Tiling, has_rival: Callable[[float], bool]) -> bool:
        """Returns whether no other plan is clearly faster. `has_rival` is asked only once."""
        seconds = _CLEAR_GAIN * tiling.plan.seconds
        return self._is_fastest.get(tiling, lambda: not has_rival(seconds))

    def beats(self, tiled: TiledProgram, device: Device, capacity: int, seconds: float) -> bool:
        """Returns whether `search` finds a plan of under `seconds`."""
        flow, speeds = tiled.flow, self._settled(device)
        if self.tuned:
            flow, speeds = self.tuned.flow(tiled), self.tuned.with_room_of(device)
        if not may_beat(flow, capacity, speeds, self.grain, _effort(flow, speeds), seconds):
            return False
        found = self.search(tiled, device, capacity)
        return bool(found and found.plan.seconds < seconds)

    def install(self, tiled: TiledProgram, tiling: Tiling) -> None:
        """Puts the lowered kernels on the tape, for a plan that is about to run."""
        if not self._tape.is_tiled and tiling.plan.planned_peak <= self._planning.capacity:
            self._predicted = max(self._predicted, tiling.plan.planned_peak)
        self._whole = tiled.lowerer.whole
        tiled.install(self._tape)

    def _free(self, extra: ExtraMemory) -> int:
        return self._planning.capacity - extra.state - sum(self._tape.weights.values())

    def _room_for_a_draw(self, extra: ExtraMemory) -> int:
        planning = self._planning
        if planning.limit is None:
            return _LEAST_FOR_A_DRAW
        if self.finer_grain:
            return int(planning.limit * _DRAW_SHARE_OF_RANKS)
        return int(self._free(extra) * _DRAW_SHARE)

    def _redraw(self, tiled: TiledProgram) -> bool:
        """Gives up plain PyTorch's numbers for the largest random ops. Returns whether it did."""
        if self._planning.limit is None or self.finer_grain or not tiled.redraw():
            return False
        self.annotate(tiled)
        return True

    def annotate(self, tiled: TiledProgram, kernels: Mapping[int, HasNotes] | None = None) -> None:
        """Gives notes to the program's kernels for tiles, or to those that stand for them."""
        own = {op: it for op, it in tiled.kernels.items() if isinstance(it, TileKernel)}
        self._history.annotate(tiled.flow, kernels or own, tiled.program.sync_point, tiled.saved)

    def must_cut(self, most_elements: int) -> bool:
        """Returns whether a waiting kernel has a rule, and a tensor that is too wide to be given to
        it."""
        return "tile" in self._planning.methods and any(
            lowered(kernel, self.grain) != [kernel]
            for kernel in self._tape.pending()
            if any(v.layout.numel > most_elements for v in (*kernel.reads, *kernel.writes))
        )

    def within(self, tiled: TiledProgram, device: Device, capacity: int) -> Tiling | None:
        """Changes `tiled` if it fits only with other random numbers."""
        found = self.search(tiled, device, capacity)
        while not found and self._redraw(tiled):
            found = self.search(tiled, device, capacity)
        return found

    def search(self, tiled: TiledProgram, device: Device, capacity: int) -> Tiling | None:
        """Returns a plan for `tiled` as it is, within `capacity`."""
        if (
            self.tuned
            and tiled.flow.ranks == 1
            and (found := self._by(self.tuned, tiled, device, capacity))
        ):
            return found
        problem = tiled.flow, self._settled(device), capacity
        if self._tape.is_tiled:
            return self._modest(*problem) or self._within(*problem)
        return self._within(*problem)

    def tune(self, tiled: TiledProgram, timings: Timings, capacity: int) -> bool:
        """Makes plans follow the timings if this step gains by it. Returns whether they do."""
        device = timings.device
        old, new = self.within(tiled, device, capacity), self._by(timings, tiled, device, capacity)
        if old and new and new.plan.seconds < _CLEAR_GAIN * timings.pricing(tiled, old)().seconds:
            self.tuned = timings
        return bool(self.tuned)

    def _by(
        self, timings: Timings, tiled: TiledProgram, device: Device, capacity: int
    ) -> Tiling | None:
        """Returns a tiling by these timings, in no more memory than was predicted: a busy machine
        can fake any timings."""
        return self._modest(timings.flow(tiled), timings.with_room_of(device), capacity)

    def _modest(self, flow: Dataflow, device: Device, capacity: int) -> Tiling | None:
        """Returns a tiling within the memory that was predicted, or None."""
        found = self._within(flow, device, capacity)
        if (
            found
            and not self._planning.repeatable
            and 0 < self._predicted < found.plan.planned_peak
        ):
            return self._within(flow, device, self._predicted)
        return found

    def _within(self, flow: Dataflow, device: Device, capacity: int) -> Tiling | None:
        device = without_idle_room(device, flow.graph)
        for room in dict.fromkeys((capacity - self.shortfall * (flow.ranks == 1), capacity)):
            if tiling := self._cached(flow, device, room):
                return tiling
        return None

    def least(self, tiled: TiledProgram, device: Device) -> Tiling | None:
        while self._redraw(tiled):
            pass
        device = without_idle_room(self._settled(device), tiled.flow.graph)
        return self._cached(tiled.flow, device, None)

    def least_of(self, tiled: TiledProgram, device: Device) -> LeastTiling | None:
        """Returns the least that tiles can reach, for a refusal."""
        if not (tiling := self.least(tiled, device)):
            return None
        plan = tiling.plan
        ops = enumerate(zip(tiling.items, plan.graph.ops, strict=True))
        ruleless = (at for at, (item, op) in ops if isinstance(item, int) and op.traffic > LARGE)
        return LeastTiling(plan, plan.planned_peak + tiled.fresh_gradients, frozenset(ruleless))

    def enough_disk(self, tiled: TiledProgram, device: Device) -> int | None:
        """Returns a larger disk with which the present budget would do, if there is one."""
        device = self._settled(device)
        disk = next((tier for tier in device.tiers if tier.name == "disk"), typical_disk())
        if disk.capacity >= sum(buffer.nbytes for buffer in tiled.flow.graph.buffers):
            return None
        enough = least_disk(tiled.flow, self._planning.capacity, device, disk, self.grain)
        set_aside = BLOCK * len(tiled.program.activations)  # by `Machine.describe`
        return enough + set_aside if enough else None

    def with_replays(self, least: LeastTiling, tiled: TiledProgram, device: Device) -> LeastTiling:
        """Returns `least` with a lower peak, if loops that are replayed can do with less."""
        fresh, device = tiled.fresh_gradients, self._settled(device)
        peak = least_in_memory(tiled.flow, device, self.grain, HEAVY, least.peak - fresh, fresh)
        return least._replace(peak=peak + fresh) if peak else least

    def _settled(self, device: Device) -> Device:
        return device if self._is_virtual else unmeasured(device)

    def _cached(self, flow: Dataflow, device: Device, capacity: int | None) -> Tiling | None:
        """Returns a tiling within `capacity`, or with None, the one with the lowest peak."""
        key = (flow, capacity, *device.tiers)
        if known := self._tilings.pop(key, None):
            (found,) = known
        elif capacity is None:
            found = least_tiling(flow, device, self.grain)
        else:
            found = tile_within(flow, capacity, device, self.grain, _effort(flow, device))
        self._tilings[key] = (found,)
        if len(self._tilings) > REMEMBERED:
            self._tilings.popitem(last=False)
        return found


def _effort(flow: Dataflow, device: Device) -> float:
    return min(_MOST_EFFORT, _EFFORT * sum(map(device.seconds, flow.graph.ops)))
