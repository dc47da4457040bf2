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
    flop_rate: float  # a second
    memory_rate: float  # bytes a second
    launch: float = 0.0  # seconds for each op
    tiers: tuple[Tier, ...] = ()  # fastest first
    slowdown: Mapping[str, float] = field(default_factory=dict)  # op name: measured / roofline
    most_elements: int = 2**63 - 1  # in a tensor that one kernel sees

    def roofline(self, flops: int, traffic: int) -> float:
        return self.launch + max(flops / self.flop_rate, traffic / self.memory_rate)

    def seconds(self, op: Op) -> float:
        """The op's measured time, or else an estimate scaled by how ops of its name have done."""
        if op.seconds is not None:
            return op.seconds
        return self.roofline(op.flops, op.traffic) * self.slowdown.get(op.name, 1.0)
