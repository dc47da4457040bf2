"""A real or a virtual device, as users know it: by name, with its memory."""

from dataclasses import dataclass
from enum import StrEnum

from snugfit.cost.device import Device


class Chip(StrEnum):
    CPU = "cpu"
    GPU = "gpu"
    TPU = "tpu"
    MCU = "mcu"


class Core(StrEnum):
    """A microcontroller's core, by gcc's name, for which code and instructions can be estimated."""

    M4 = "cortex-m4"
    M7 = "cortex-m7"
    M55 = "cortex-m55"


@dataclass(frozen=True)
class Link:
    rate: float  # bytes a second, each way
    latency: float  # seconds


@dataclass(frozen=True)
class Cluster:
    """Copies of one device that each train on a batch of their own."""

    hosts: int
    devices_per_host: int
    within_host: Link | None  # None with one device in each host
    between_hosts: Link | None  # for a whole host; None with one host

    @property
    def size(self) -> int:
        return self.hosts * self.devices_per_host


@dataclass(frozen=True)
class Hardware:
    name: str  # what `--device` takes: "cpu", "cuda:0", "h100"
    description: str  # "NVIDIA H100 SXM 80 GB"
    chip: Chip
    memory: int  # bytes
    speeds: Device  # what kernels reach, which is less than a data sheet's peak
    virtual: bool = True
    sources: tuple[str, ...] = ()
    cluster: Cluster | None = None
    page_seconds: float = 0.0  # for each byte that plain PyTorch gets afresh from the system
    record_seconds: float = 0.0  # of Python, for each op of a planned step
    flash: int = 0  # bytes of a microcontroller's, for its code and weights
    core: Core | None = None
