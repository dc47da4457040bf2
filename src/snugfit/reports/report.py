"""The figures of one training step."""

from dataclasses import dataclass

from snugfit.graph.exactness import Exactness
from snugfit.units import format_bytes


@dataclass(frozen=True, kw_only=True, repr=False)
class Report:
    """The figures of one step. Sizes are in bytes, and cover what the budget covers."""

    budget: int
    plain_peak: int  # an estimate of the same step in plain PyTorch
    planned_peak: int
    measured_peak: int
    bytes_offloaded: int  # written to slower tiers
    ops_recomputed: int
    tiles: int = 1  # the most in any loop; 1 if every op ran whole
    split_regions: int = 0  # calls of compiled regions that ran kernel by kernel, under a plan
    input_seconds: float = 0.0  # for which compute waited for region sources
    exactness: Exactness = "bitwise"  # of the results, against plain PyTorch's

    def __repr__(self) -> str:
        rows = {
            "budget": format_bytes(self.budget),
            "plain peak (estimate)": format_bytes(self.plain_peak),
            "planned peak": format_bytes(self.planned_peak),
            "measured peak": format_bytes(self.measured_peak),
            "offloaded": format_bytes(self.bytes_offloaded),
            "ops recomputed": str(self.ops_recomputed),
            "tiles": str(self.tiles),
            "exactness": self.exactness,
        }
        if self.split_regions:
            rows["compiled regions split"] = str(self.split_regions)
        if self.input_seconds:
            rows["waited for input"] = f"{self.input_seconds:.2f} s"
        return "\n".join(f"{name:<22}{value:>12}" for name, value in rows.items())
