"""One training step, or what is left of it. Ops and buffers are named by their index."""

from enum import StrEnum
from typing import NamedTuple


class Site(NamedTuple):
    """Where in the user's model something comes from."""

    module: str = ""  # "layer1.0.conv1"
    source: str = ""  # "path/to/model.py:12"


class Kind(StrEnum):
    WEIGHT = "weight"
    INPUT = "input"
    STATE = "state"  # optimizer state, and gradients from earlier steps
    RESERVE = "reserve"  # room kept free until the op that reads it
    ACTIVATION = "activation"
    OUTPUT = "output"
    GRADIENT = "gradient"
    WEIGHT_GRADIENT = "weight gradient"
    PAGED = "paged"  # a weight, its gradient or optimizer state that may end the step in any tier
    SUPERSEDED = "superseded"  # a page that the step replaces with a new version
    WORKSPACE = "workspace"  # an op's, where it needs an offset of its own

    @property
    def movable(self) -> bool:
        """Whether a plan may take it out of memory between two uses."""
        return self in _MOVABLE

    @property
    def lasting(self) -> bool:
        """Whether it outlives the step."""
        return self not in _PASSING

    @property
    def label(self) -> str:
        """In reports, all versions of a page are one kind."""
        return (Kind.PAGED if self is Kind.SUPERSEDED else self).value


_MOVABLE = Kind.ACTIVATION, Kind.PAGED, Kind.SUPERSEDED
_PASSING = Kind.ACTIVATION, Kind.GRADIENT, Kind.RESERVE, Kind.SUPERSEDED, Kind.WORKSPACE


class Buffer(NamedTuple):
    """One value of one block of memory. All views of a tensor are the same buffer.

    A buffer is written once. An in-place op makes a new buffer that `overwrites` the old one.
    One with a `tier` lives there, in blocks: loops stream it, and it takes no memory itself.
    """

    nbytes: int
    kind: Kind = Kind.ACTIVATION
    overwrites: int | None = None
    site: Site = Site()
    tier: str | None = None
    streamed: int = 0  # its bytes in that tier


class Phase(StrEnum):
    FORWARD = "forward"  # may be reordered
    RETURN = "return"  # control goes back to the user, for an unknown time
    BACKWARD = "backward"  # runs in autograd's order
    LATER = "later"  # never runs in this plan; keeps what it reads recoverable for the next one


class Op(NamedTuple):
    name: str
    reads: tuple[int, ...] = ()
    writes: tuple[int, ...] = ()
    phase: Phase = Phase.FORWARD
    workspace: int = 0  # bytes that it needs only while it runs
    flops: int = 0
    traffic: int = 0  # bytes that it reads and writes
    seconds: float | None = None  # measured
    replayable: bool = False  # running it again gives the same values and changes nothing else
    ordered: bool = False  # draws random numbers, or touches state that the step changes
    owner: int | None = None  # of a backward op: the forward op that it differentiates
    site: Site = Site()
    tiles: int = 1  # of a loop, which runs a group of kernels piece by piece
    replays: int = 0  # how many of a loop's kernels have run before
    family: str = ""  # of kernels that reach the same share of a device's roofline
    precision: str = ""  # of its FLOPs: "float32", "tf32", "bfloat16" and so on
    members: tuple[tuple[str, Site], ...] = ()  # the names and sites of a loop's kernels


class Graph(NamedTuple):
    """Ops in eager's order. The first `done` of them have run, and can only be replayed."""

    buffers: tuple[Buffer, ...]
    ops: tuple[Op, ...]
    resident: tuple[int, ...] = ()  # buffers in memory at the start
    stored: tuple[tuple[int, str], ...] = ()  # buffers with a copy in a slower tier at the start
    done: int = 0

    @property
    def pending(self) -> range:
        """The ops that have yet to run."""
        return range(self.done, len(self.ops))

    def backward_of(self, op: int) -> list[int]:
        return [index for index, other in enumerate(self.ops) if other.owner == op]

    def saved_by(self, op: int) -> set[int]:
        """Returns the activations that the backward ops of `op` read."""
        reads = (buffer for index in self.backward_of(op) for buffer in self.ops[index].reads)
        return {buffer for buffer in reads if self.buffers[buffer].kind is Kind.ACTIVATION}
