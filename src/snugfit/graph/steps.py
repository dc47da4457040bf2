"""The instructions of a plan.

Compute follows the list. A transfer starts at its step and may finish at any moment before its
`Wait`, in any order among other transfers.
"""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Run:
    """Runs an op; after the first time, this is a recomputation."""

    op: int


@dataclass(frozen=True, slots=True)
class Free:
    buffer: int


@dataclass(frozen=True, slots=True)
class Store:
    """Starts to copy buffers to a slower tier."""

    transfer: int
    tier: str
    buffers: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Load:
    """Allocates buffers, and starts to fill them from their copies."""

    transfer: int
    tier: str
    buffers: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Wait:
    transfer: int


@dataclass(frozen=True, slots=True)
class Discard:
    """Frees a buffer's copy in a slower tier."""

    buffer: int


Step = Run | Free | Store | Load | Wait | Discard
