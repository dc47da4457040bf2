"""What the engine needs of paging and of other ranks. It imports neither."""

from collections.abc import Callable, Iterable
from typing import Protocol

from snugfit.capture.kernel import Kernel
from snugfit.cost import Device
from snugfit.graph.access import Dataflow


class Paging(Protocol):
    def on_adoption(self, callback: Callable[[], None]) -> None:
        """Has `callback` called whenever weights have become pages, in place of an earlier one."""

    def take_back(self) -> bool:
        """Pages the weights again that kernels have needed as real tensors, once they add up."""

    def claim_all(self) -> None:
        """Pages the gradients and the new data that recorded kernels have given to weights."""


class SharedPlanning(Protocol):
    """Brings the ranks that share one sample to the same tiled plan."""

    def grain_for(self, kernels: Iterable[Kernel]) -> int:
        """Returns the bytes of a tensor that is not worth cutting."""

    def levelled(self, flow: Dataflow, device: Device) -> tuple[Dataflow, Device]:
        """Returns the planning problem of a rank that has the least room of any."""

    def check_plan(self, plan: object) -> None:
        """Raises `RankError` unless all ranks have this plan."""
