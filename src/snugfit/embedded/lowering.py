"""From layers to tasks: kernels, with the tensors that really hold their data."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

from snugfit.embedded.coverage import reason_for
from snugfit.embedded.kernel import Kernel, Read
from snugfit.embedded.kernels import LOWERINGS
from snugfit.embedded.network import Layer, Network, Tensor
from snugfit.errors import UnsupportedError
from snugfit.graph import Site
from snugfit.terminal import printable

ALIGNMENT = 4  # of the arena, and of all that is in it


def aligned(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT) * ALIGNMENT


class Task(NamedTuple):
    """The tensors of its kernel may be views. `reads` and `writes` are what they are views of."""

    layer: Layer
    kernel: Kernel
    reads: tuple[Tensor, ...]
    writes: tuple[Tensor, ...]
    gathers: bool = False  # it adds to its kernel's totals, and writes only when it has seen all

    @property
    def site(self) -> Site:
        return self.writes[0].site if self.writes else Site()

    def gathering(self) -> "Task":
        totals, (first, *others) = self.kernel.totals, self.kernel.reads
        assert totals
        reads = Read.pointwise(first.tensor, totals.grid), *(Read(it.tensor) for it in others)
        kernel = replace(self.kernel, code=totals.add, reads=reads, domain=totals.grid)
        return self._replace(kernel=kernel, gathers=True)


@dataclass(frozen=True)
class Work:
    tasks: tuple[Task, ...]
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    caller_buffers: bool = False  # whether inputs and outputs are outside the arena
    # The inputs and outputs that cross to the caller row by row, with their numbers of rows.
    streamed: Mapping[Tensor, int] = field(default_factory=dict)

    def room_for(self, tensor: Tensor) -> int:
        """Returns a tensor's bytes in the arena when it is whole, or 0 if it is elsewhere."""
        is_elsewhere = tensor.data is not None or tensor.flaw or tensor in self._callers
        return 0 if is_elsewhere else aligned(tensor.nbytes)

    @cached_property
    def _callers(self) -> set[Tensor]:
        return {*self.inputs, *self.outputs} if self.caller_buffers else {*self.streamed}

    @cached_property
    def states(self) -> tuple[Tensor, ...]:
        touched = (tensor for task in self.tasks for tensor in (*task.reads, *task.writes))
        return tuple(dict.fromkeys(tensor for tensor in touched if tensor.is_state))

    @cached_property
    def lives(self) -> dict[Tensor, tuple[int, int]]:
        """The tasks that make each tensor and that last touch it. -1 is before the first task,
        and their count is after the last."""
        found = dict.fromkeys(self.inputs, (-1, 0))
        for at, task in enumerate(self.tasks):
            found.update({t: (found[t][0], at) for t in task.reads if t in found})
            found.update(dict.fromkeys(task.writes, (at, at)))
        found.update({tensor: (found[tensor][0], len(self.tasks)) for tensor in self.outputs})
        return found | dict.fromkeys(self.states, (-1, len(self.tasks)))

    @cached_property
    def held(self) -> list[int]:
        """The bytes in the arena before each task and after the last, if all tensors are whole."""
        changes = [0] * (len(self.tasks) + 2)
        for tensor, (made, last) in self.lives.items():
            changes[made + 1] += self.room_for(tensor)
            changes[last + 1] -= self.room_for(tensor)
        return list(accumulate(changes))


def kernel_or_reason(layer: Layer) -> Kernel | str:
    if layer.op not in LOWERINGS:
        return reason_for(layer.op)
    if layer.flaw:
        return layer.flaw
    try:
        return LOWERINGS[layer.op](layer)
    except NotImplementedError as error:
        return str(error)


def lower(network: Network, caller_buffers: bool = False) -> Work:
    """Raises `UnsupportedError`, which lists all layers that have no kernel."""
    found = list(map(kernel_or_reason, network.layers))
    pairs = zip(network.layers, found, strict=True)
    if refused := [(layer, it) for layer, it in pairs if isinstance(it, str)]:
        raise UnsupportedError(_refusal(refused))
    for tensor in (*network.inputs, *network.outputs):
        if tensor.flaw:
            raise UnsupportedError(f"the tensor {tensor.name!r} cannot be used: {tensor.flaw}")
    return _work(network, [it for it in found if isinstance(it, Kernel)], caller_buffers)


def sketch(network: Network, caller_buffers: bool = False) -> Work:
    """Lowers a network for drawing, and not for emitting: a layer that has no kernel yet runs
    whole, and does nothing."""
    kernels = [
        it
        if isinstance(it, Kernel)
        else Kernel("", tuple(map(Read, layer.operands)), layer.outputs)
        for layer, it in zip(network.layers, map(kernel_or_reason, network.layers), strict=True)
    ]
    return _work(network, kernels, caller_buffers)


def _work(network: Network, kernels: Sequence[Kernel], caller_buffers: bool) -> Work:
    homes: dict[Tensor, Tensor] = {}
    tasks = []
    for at, (layer, kernel) in enumerate(zip(network.layers, kernels, strict=True)):
        reads = tuple(homes.get(read.tensor, read.tensor) for read in kernel.reads)
        if kernel.is_view and not _changes_while_viewed(network, reads[0], at):
            homes[kernel.writes[0]] = reads[0]
        else:
            tasks.append(Task(layer, kernel, reads, kernel.writes))
    outputs: list[Tensor] = []
    for output in network.outputs:
        home = homes.get(output, output)
        is_taken = caller_buffers and (home in network.inputs or home in outputs)
        if is_taken or home.is_state or home.data is not None:
            tasks.append(_copy(home))
            (home,) = tasks[-1].writes
        outputs.append(home)
    return Work(tuple(tasks), network.inputs, tuple(outputs), caller_buffers)


def _refusal(refused: Sequence[tuple[Layer, str]]) -> str:
    counts = Counter((layer.op, reason) for layer, reason in refused)
    firsts = {
        (layer.op, reason): layer.name.partition(";")[0] for layer, reason in reversed(refused)
    }
    lines = (
        f"{op}: {reason} ({f'{n} layers, first ' if n > 1 else ''}at {firsts[op, reason]!r})"
        for (op, reason), n in counts.items()
    )
    listed = "".join(f"\n  {printable(line)}" for line in lines)
    return (
        f"these ops cannot be emitted as C:{listed}\n"
        "Register kernels for them, or choose outputs that do not need them."
    )


def _changes_while_viewed(network: Network, home: Tensor, at: int) -> bool:
    """Returns whether a later layer writes to this state while the result of layer `at`
    is of use."""
    if not home.is_state:
        return False
    views, is_changed = set(network.layers[at].outputs), False
    for layer in network.layers[at + 1 :]:
        is_changed |= home in layer.outputs
        if is_changed and views.intersection(layer.inputs):
            return True
    return is_changed and bool(views.intersection(network.outputs))


def _copy(tensor: Tensor) -> Task:
    copy = replace(tensor, data=None, initial=None)
    code = f"memcpy(sf_write($out0, 0, 0), sf_read($in0, 0, 0), {tensor.nbytes});"
    kernel = Kernel(code, (Read(tensor),), (copy,))
    return Task(Layer("COPY", (tensor,), (copy,)), kernel, (tensor,), (copy,))
