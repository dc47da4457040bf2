"""Learns what ops cost from their first runs, which the plan has to make anyway."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from math import inf
from typing import NamedTuple

from snugfit.capture.program import Measurement
from snugfit.capture.tile_kernel import TileKernel
from snugfit.cost import Device, Tier
from snugfit.graph import Graph
from snugfit.graph.access import Tile, extents
from snugfit.runtime.disk import typical_disk
from snugfit.runtime.machine import Machine
from snugfit.units import GiB, MiB

_REMEMBERED = 16384  # kinds of call
_TELLING = 4 * MiB  # in an op that moves less, fixed overheads would pass for a share of its size
_NOTABLE = MiB  # a smaller error in the workspace of a tile is not worth a new plan
_SAMPLES = 4  # tiles of each size that are timed in a step
_HOST_RATE = 20 * GiB  # bytes a second, about those of PCIe 4.0 with 16 lanes
_UNWATCHED = nullcontext()
WARM = 3  # steps, after which tiles are no longer timed, and their plan is tuned


class Work(NamedTuple):
    key: int
    name: str
    flops: int
    traffic: int
    workspace: int  # the estimate


class Costs:
    """Measures each kind of call's time and workspace, in two steps: its first run is slow."""

    def __init__(self, machine: Machine, learns: bool = True) -> None:
        self._learns = learns
        self._machine, self._roofline = machine, machine.describe(0).roofline
        self.measured: dict[int, Measurement] = {}
        self.step = 0
        self._due_after: dict[int, int] = {}  # key: the step of its first measurement
        self._totals: dict[str, list[float]] = defaultdict(lambda: [0.0, 0.0])
        self._excess: dict[str, float] = {}  # by op name: workspace over its estimate / traffic
        self._running: tuple[Work, int] | None = None
        self._began = 0.0
        self._searched: set[int] = set()
        self.times_tiles = learns
        self._tiles_seen: Counter[object] = Counter()
        self._samples: dict[int, list[float]] = {}  # key: seconds, and the share of the op done
        self._from_tiles: dict[int, float] = {}  # key: the seconds of the whole op
        self._too_low: dict[int, int] = {}  # key: the workspace that its tiles point to
        self.worst_error = 0  # the most bytes by which an op of this step has passed its workspace

    def wants(self, key: int) -> bool:
        is_due = key not in self.measured or self._due_after.get(key, self.step) < self.step
        return self._learns and is_due

    def begin(self, work: Work, results: int) -> None:
        """Starts to measure an op that is expected to leave `results` bytes behind."""
        self._running = work, results
        self._machine.allocator.watch_op()
        self._began = self._machine.clock()

    def fail(self) -> bool:
        """Learns the workspace of an op that the allocator has refused, if one was under way."""
        running, self._running = self._running, None
        if not running or (growth := self._machine.allocator.refused_growth()) is None:
            return False
        work, results = running
        known = self.measured.get(work.key) or Measurement(
            self._roofline(work.flops, work.traffic), work.workspace
        )
        # Its results may have been still to come.
        self._remember(work.key, known._replace(workspace=max(growth, known.workspace or 0)))
        self._due_after[work.key] = self.step
        return growth - results > (known.workspace or 0)

    def end(self, results: int | None = None) -> None:
        """Ends a measurement. `results` is the bytes left behind, if not those expected."""
        assert self._running
        (work, expected), self._running = self._running, None
        results = expected if results is None else results
        allocator = self._machine.allocator
        if self._is_searching(work) or allocator.is_contended:
            return
        seconds = self._machine.clock() - self._began
        workspace = max(0, allocator.peak_of_op() - results) if allocator.sees_workspace else None
        first = self.measured.get(work.key)
        expected = max(work.workspace, (first and first.workspace) or 0)
        self.worst_error = max(self.worst_error, (workspace or 0) - expected)
        if first:
            self._due_after.pop(work.key, None)
            seconds = min(seconds, first.seconds)
            if workspace is not None and not allocator.can_refuse:
                workspace = max(workspace, first.workspace or 0)
        else:
            self._due_after[work.key] = self.step
        self._remember(work.key, Measurement(seconds, workspace))
        if workspace is not None and work.traffic >= _TELLING:
            excess = (workspace - work.workspace) / work.traffic
            self._excess[work.name] = max(self._excess.get(work.name, 0.0), excess)
        totals = self._totals[work.name]
        totals[0] += seconds
        totals[1] += self._roofline(work.flops, work.traffic)

    def _is_searching(self, work: Work) -> bool:
        """Returns whether this run has timed several algorithms, and so says nothing of later
        ones."""
        is_first = work.key not in self._searched and "convolution" in work.name.lower()
        if is_first and self._machine.backend.is_autotuning():
            self._searched.add(work.key)
            return True
        return False

    def watching(
        self, kernel: TileKernel, tile: Tile, workspace: int
    ) -> AbstractContextManager[None]:
        """Times a tile, and notes if it takes more than its share of the op's `workspace`."""
        seen = kernel.prediction.key, extents(tile.box)
        count = self._tiles_seen[seen] = self._tiles_seen[seen] + 1
        is_timed = self.times_tiles and count <= _SAMPLES
        is_weighed = count == 1 and self._learns and self._machine.allocator.is_exact
        if not (is_timed or is_weighed):
            return _UNWATCHED
        return self._watched(kernel, tile, workspace, is_timed, is_weighed)

    @contextmanager
    def _watched(
        self, kernel: TileKernel, tile: Tile, workspace: int, is_timed: bool, is_weighed: bool
    ) -> Iterator[None]:
        allocator, access, key = self._machine.allocator, kernel.access, kernel.prediction.key
        if is_weighed:
            allocator.watch_op()
        began = is_timed and self._machine.clock()
        yield
        if is_timed:
            sample = self._samples.setdefault(key, [0.0, 0.0])
            sample[0] += self._machine.clock() - began
            sample[1] += access.share(tile)
        if not is_weighed or allocator.is_contended:
            return
        excess = allocator.peak_of_op() - access.made(tile) - access.scratch(tile, workspace)
        if excess > _NOTABLE:
            workspace += int(excess / access.share(tile))
            self._too_low[key] = max(workspace, self._too_low.get(key, 0))

    def assume(self, measured: dict[int, Measurement]) -> None:
        """Takes these costs, by key, in place of all that it has measured."""
        self.measured = measured

    def stop_timing_tiles(self) -> None:
        self.times_tiles = False

    def correct_tiles(self) -> bool:
        """Applies the notes of this step, if there are any. That costs a new plan."""
        for key, workspace in self._too_low.items():
            self._remember(key, Measurement(0.0, workspace))
        return bool(self._too_low)

    def end_step(self) -> None:
        self.step, self._running, self.worst_error = self.step + 1, None, 0
        for key, (seconds, share) in self._samples.items():
            self._from_tiles[key] = min(seconds / share, self._from_tiles.get(key, inf))
        self._tiles_seen, self._too_low, self._samples = Counter(), {}, {}

    def seconds(self) -> dict[int, float]:
        return {key: cost.seconds for key, cost in self.measured.items()} | self._from_tiles

    def _remember(self, key: int, measurement: Measurement) -> None:
        self.measured[key] = measurement
        if len(self.measured) > _REMEMBERED:
            oldest = next(iter(self.measured))
            del self.measured[oldest]
            self._due_after.pop(oldest, None)
            self._searched.discard(oldest)

    def doubts(self, graph: Graph) -> dict[int, int]:
        """Returns, for ops that have not been measured, the bytes by which their estimates may be
        short."""
        blind = not self._machine.allocator.sees_workspace
        guessed = ((index, op) for index, op in enumerate(graph.ops) if blind or op.seconds is None)
        doubts = ((index, int(op.traffic * self._excess.get(op.name, 1))) for index, op in guessed)
        return {index: nbytes for index, nbytes in doubts if nbytes >= _TELLING}

    def device(self, buffers: int) -> Device:
        if self._machine.backend.is_virtual:
            return self._machine.describe(buffers)
        slowdown = {name: took / roofline for name, (took, roofline) in self._totals.items()}
        device, runs_ahead = self._machine.describe(buffers), not self._machine.backend.shares_ram
        device = replace(device, slowdown=slowdown, asynchronous=runs_ahead)
        return device if self._learns else unmeasured(device)


def unmeasured(device: Device) -> Device:
    """Returns the device with fixed speeds, so that each process makes the same plans."""
    disk = typical_disk()
    rates = {"disk": (disk.write_rate, disk.read_rate), "host": (_HOST_RATE, _HOST_RATE)}

    def fixed(tier: Tier) -> Tier:
        write_rate, read_rate = rates.get(tier.name, (tier.write_rate, tier.read_rate))
        return replace(tier, write_rate=write_rate, read_rate=read_rate)

    return replace(device, slowdown={}, tiers=tuple(map(fixed, device.tiers)))
