"""How fast a device computes, and how fast it reaches its slower tiers of memory."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from snugfit.graph import Op


@dataclass(frozen=True)
class Tier:
    """A slower memory, with one queue each way."""

    name: str
    capacity: int  # bytes
    write_rate: float  # bytes a second
    read_rate: float
    latency: float = 0.0  # seconds for each transfer
    drag: float = 0.0  # seconds that compute loses for each byte moved beside it
    wear: float = 0.0  # seconds worth spending to avoid writing a byte


@dataclass(frozen=True)
class Device:
    flop_rate: float  # a second, in a precision that `flop_rates` lacks
    memory_rate: float  # bytes a second
    launch: float = 0.0  # seconds for each op
    tiers: tuple[Tier, ...] = ()  # fastest first
    # By an op's name, or else its family: the time that it takes, over its roofline.
    slowdown: Mapping[str, float] = field(default_factory=dict)
    most_elements: int = 2**63 - 1  # in a tensor that one kernel sees
    flop_rates: Mapping[str, float] = field(default_factory=dict)  # by precision
    # The host runs ahead of its kernels. This follows from the chip, so files do not store it.
    asynchronous: bool = field(default=False, compare=False, metadata={"derived": True})

    def roofline(self, flops: int, traffic: int, precision: str = "") -> float:
        flop_rate = self.flop_rates.get(precision, self.flop_rate)
        return self.launch + max(flops / flop_rate, traffic / self.memory_rate)

    def estimate(self, op: Op, flops: int, traffic: int) -> float:
        """Returns the seconds for this much of the work of `op`, such as a tile's."""
        slowdown = self.slowdown.get(op.name) or self.slowdown.get(op.family, 1.0)
        if op.seconds:
            slowdown = op.seconds / self.roofline(op.flops, op.traffic, op.precision)
        return self.roofline(flops, traffic, op.precision) * slowdown

    def seconds(self, op: Op) -> float:
        return self.estimate(op, op.flops, op.traffic) if op.seconds is None else op.seconds
