"""What loops have learnt of the tensors that they made, which lets later loops skip work.

A backward op gives zeros for a gradient of zeros only if its other operands are finite, since
`0 * inf` is NaN. A skipped tile does not recompute those, so the forward pass checks them.
"""

from collections import OrderedDict
from collections.abc import Container, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Protocol

import torch
from torch import Tensor

from snugfit.graph import Kind
from snugfit.graph.access import Box, Dataflow
from snugfit.graph.regions import Region

_GREATEST = 1e18  # some derivatives square their operand, which must not overflow either
_TRIES, _RETRY = 3, 32  # without a hit in so many runs of an op, look again after so many
_REMEMBERED = 16384  # ops


@dataclass(slots=True)
class Summary:
    """What loops have learnt of one result of an op, whether that is stored or recomputed."""

    zeros: Region = field(default_factory=Region)  # where it was skipped
    repeats: Region = field(default_factory=Region)  # where it was computed for one period
    checked: Region = field(default_factory=Region)  # the elements that `total` has seen
    total: Tensor | None = None
    is_watched: bool = False  # its tiles are to be checked

    def check(self, box: Box, tile: Tensor) -> None:
        """Takes in a tile, with no wait for the device."""
        if (tile.is_floating_point() or tile.is_complex()) and not self.checked.covers(box):
            self.checked.add(box)
            total = checksum(tile)
            self.total = total if self.total is None else self.total.add_(total)


def checksum(tensor: Tensor) -> Tensor:
    """Returns a number that is finite only if all elements are, in one pass and with no copy."""
    if 0 in tensor.stride():
        tensor = tensor[tuple(slice(None if step else 1) for step in tensor.stride())]
    if tensor.dtype is torch.float16 and tensor.numel():  # its sum would overflow
        return tensor.amax().float() + tensor.amin()
    return tensor.sum()


def is_moderate(total: Tensor) -> Tensor:
    """Returns whether a checksum shows that its tensor leaves zeros as they are."""
    return total.abs() < _GREATEST


@dataclass(slots=True)
class MissCounter:
    """Counts the runs of an op, one after another, in which no tile was zero, or none repeated."""

    count: int = 0

    @property
    def expects_hits(self) -> bool:
        return self.count % _RETRY < _TRIES

    def add_run(self, has_hit: bool) -> None:
        self.count = 0 if has_hit else self.count + 1


@dataclass(slots=True)
class Notes:
    """The summaries of an op's tensors. Its kernel keeps them until the backward pass."""

    results: list[Summary]
    operands: list[Summary | None] = field(default_factory=list)  # None if no loop makes it
    misses: MissCounter | None = None  # of an op whose gates may be zero
    repeat_misses: MissCounter | None = None  # of an op that reads an input


class HasNotes(Protocol):
    notes: Notes | None
    is_dense: bool  # its results are hardly ever zero

    @property
    def identity(self) -> Hashable:
        """A key that is the same for the same op in each step."""

    def must_be_finite(self, gate: tuple[int, ...]) -> list[int]:
        """Returns the operands that must be finite for zeros in `gate` to give zeros."""


class History:
    """Remembers where zeros and repeats turn up, so that steps with none pay little to look."""

    def __init__(self) -> None:
        self._misses: OrderedDict[Hashable, MissCounter] = OrderedDict()

    def annotate(
        self, flow: Dataflow, kernels: Mapping[int, HasNotes], recorded: int, saved: Container[int]
    ) -> None:
        """Gives each kernel its notes, and chooses the results that are to be checked.

        Ops from `recorded` on are a trace of the backward pass. Before there is one, the
        buffers that autograd has `saved` are checked.
        """
        has_gates = any(access and access.gates for access in flow.access)
        summaries, dense = dict[int, Summary](), set[int]()  # buffers that will have no zero tiles
        inputs = {b for b, buffer in enumerate(flow.graph.buffers) if buffer.kind is Kind.INPUT}
        for op, kernel in kernels.items():
            access, writes = flow.access[op], flow.graph.ops[op].writes
            assert access
            notes = kernel.notes = kernel.notes or Notes([Summary() for _ in writes])
            notes.operands = [summaries.get(buffer) for buffer in flow.operands[op]]
            for buffer, summary in zip(writes, notes.results, strict=True):
                summaries[buffer], summary.is_watched = summary, buffer in saved and not has_gates
            operands = flow.operands[op]
            if access.uniform and not inputs.isdisjoint(operands):
                notes.repeat_misses = self._misses_of((kernel.identity, "repeats"))
            gates = [gate for gate in access.gates if dense.isdisjoint(operands[at] for at in gate)]
            if kernel.is_dense or (access.gates and not gates):
                dense.update(writes)
            if not gates:
                continue
            notes.misses = self._misses_of(kernel.identity)
            if op >= recorded and notes.misses.expects_hits:
                for position in (at for gate in gates for at in kernel.must_be_finite(gate)):
                    if watched := notes.operands[position]:
                        watched.is_watched = True

    def _misses_of(self, identity: Hashable) -> MissCounter:
        misses = self._misses[identity] = self._misses.pop(identity, MissCounter())
        if len(self._misses) > _REMEMBERED:
            self._misses.popitem(last=False)
        return misses
