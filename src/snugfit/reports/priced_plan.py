"""The data that reports are made from: a plan, and all that it takes to explain it."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from snugfit.cost import Hardware, simulate
from snugfit.cost.exchange import Exchange
from snugfit.cost.timeline import Span, timeline
from snugfit.graph import Graph
from snugfit.graph.occupancy import MEMORY, Peak, eager_steps, peaks
from snugfit.planner import Plan

UNKNOWN = "unknown"  # the name of the stand-in device, for a plan that was saved without one


class Point(NamedTuple):
    """One plan of a sweep."""

    budget: int
    planned_peak: int
    step_seconds: float
    bytes_offloaded: int
    ops_recomputed: int
    tiles: int


class Largest(NamedTuple):
    """The largest input that fits a budget."""

    what: str  # "batch", "context" or "side"
    size: int
    plain: int  # the largest in plain PyTorch; 0 if there is none
    limit: str  # what stops a larger one


class Stream(NamedTuple):
    """An input or an output that crosses to the caller row by row."""

    name: str  # such as "input 0"
    rows: int
    row_bytes: int


class Firmware(NamedTuple):
    """What only a program for a microcontroller has. Its `plain` graph runs layer by layer."""

    outputs: tuple[str, ...]  # as `inputs` are given
    has_budget: bool  # if not, `budget` is the size of its arena
    code_bytes: int = 0  # an estimate of what it takes in flash besides weights and tables
    instructions: tuple[int, ...] = ()  # an estimate for each stage; none if the core is unknown
    regions: tuple[int, ...] = ()  # if the arena is split, the bytes of each part
    streams: tuple[Stream, ...] = ()


@dataclass(frozen=True, kw_only=True, repr=False)
class PricedPlan(Plan):
    """A plan priced for one device. Every op of `graph` and of `plain` has its `seconds`."""

    model: str  # its name
    inputs: tuple[str, ...]  # such as "1x3x224x224 float32"
    hardware: Hardware
    budget: int
    plain: Graph  # the same step as plain PyTorch runs it
    measured: bool = False  # whether its kernels were timed, or else priced by the roofline
    sweep: tuple[Point, ...] = ()  # from the least budget up
    largest: Largest | None = None
    guessed: int = 0  # backward ops that could not be recorded, such as a custom Function's
    untimed: int = 0  # kinds of kernel that were to be timed, and could not be run
    # These are in `seconds`, and not on the timeline.
    recording_seconds: float = 0.0  # of snugfit's own Python
    exchange_seconds: float = 0.0  # of a cluster's exchange, which compute does not hide
    exchange: Exchange | None = None
    firmware: Firmware | None = None

    @property
    def step_seconds(self) -> float:
        return self.seconds

    @property
    def plain_step_seconds(self) -> float:
        ops = self.plain.ops[self.plain.done :]
        return sum(map(self.hardware.speeds.seconds, ops)) + self.plain_exchange_seconds

    @property
    def plain_exchange_seconds(self) -> float:
        return self.exchange.plain_seconds if self.exchange else self.exchange_seconds

    @property
    def flops(self) -> int:
        return sum(op.flops for op in self.plain.ops[self.plain.done :])

    @cached_property
    def timeline(self) -> list[Span]:
        speeds = self.hardware.speeds
        return timeline(self.graph, self.steps, simulate(self.graph, self.steps, speeds), speeds)

    @cached_property
    def peaks(self) -> dict[str, Peak]:
        """The peak in each tier: "memory", and those that the plan offloads to."""
        return peaks(self.graph, self.steps)

    @cached_property
    def at_plain_peak(self) -> Peak:
        return peaks(self.plain, eager_steps(self.plain))[MEMORY]
