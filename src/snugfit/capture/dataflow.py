"""Turns what is on a tape into a `Dataflow`, by applying the access rules to its kernels."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

from snugfit.capture.backward_trace import BackwardTrace
from snugfit.capture.kernel import Kernel
from snugfit.capture.operators import leaves
from snugfit.capture.program import Builder, ExtraMemory, Measurement, PlanRequest, Program
from snugfit.capture.rules import lowered
from snugfit.capture.rules.draws import drawn_exactly, is_tiled_draw
from snugfit.capture.tape import SMALL, SyncPoint, Tape
from snugfit.capture.tile_kernel import TileKernel
from snugfit.capture.values import Value
from snugfit.graph import Buffer, Kind, Op, Phase, Site
from snugfit.graph.access import Dataflow
from snugfit.graph.exactness import Exactness, least_exact

_COMPARISONS = {"eq", "ne", "ge", "le", "gt", "lt"}
# Derivatives that are infinite for some finite operands.
_UNBOUNDED = {"logit_backward", "soft_margin_loss_backward"}
# Their backward kernels read state that only the same kind of forward kernel writes.
_STATEFUL = "attention", "rnn", "lstm"
_GREATEST_FACTOR = 1e18
AT_ONCE, _AT_ONCE_IN_AN_UPDATE = 5, 12  # a page is streamed unless so many of it would fit


class WholeLimit(NamedTuple):
    """The most that a kernel may need, and still be left as it is."""

    nbytes: int
    elements: int  # in one tensor


ALL_LOWERED = WholeLimit(0, 0)


@dataclass(frozen=True)
class Lowerer:
    """Says which kernels become kernels for tiles, and how random ones draw their numbers."""

    grain: int
    whole: WholeLimit
    room: int  # the bytes that a random op may take to draw plain PyTorch's numbers
    # The same by kind of call: a backward pass that runs a call again has to draw alike.
    rooms: dict[int, int] = field(compare=False)

    def parts(self, kernel: Kernel) -> tuple[list[Kernel], int]:
        """Returns what stands for a kernel, and the bytes that other numbers would save."""
        parts, key = _parts(kernel, self.grain, self.whole), kernel.prediction.key
        if not is_tiled_draw(kernel):
            return parts, 0
        if kernel.backward and key in self.rooms:
            return (drawn_exactly(kernel, self.grain, self.rooms[key]) or (parts, 0))[0], 0
        if not kernel.backward:
            self.rooms[key] = self.room
        return drawn_exactly(kernel, self.grain, self.room) or (parts, 0)


@dataclass
class TiledProgram:
    flow: Dataflow
    program: Program  # its kernels are the tape's, lowered
    fresh_gradients: int  # the bytes of those that do not exist yet
    kernels: dict[int, Kernel]  # by op, with those that the backward pass is expected to run
    lowerer: Lowerer
    saved: frozenset[int]  # the buffers that autograd has saved
    # Builds it again, with other numbers for the random ops that take most memory to draw exactly.
    redrawing: "Callable[[], TiledProgram | None] | None" = None

    def redraw(self) -> bool:
        """Becomes that leaner program, and returns whether there was one."""
        if leaner := self.redrawing and self.redrawing():
            vars(self).update(vars(leaner))
        return bool(leaner)

    def add(self, kernel: Kernel, notes: Any) -> None:
        """Gives the next op of a cached program its kernel."""
        self.kernels[len(self.kernels)] = kernel
        _keep_activations(kernel)
        if isinstance(kernel, TileKernel):
            kernel.notes = notes

    def install(self, tape: Tape) -> None:
        """From here on the tape holds the lowered kernels."""
        self.redrawing = None
        tape.replace_kernels(self.program.kernels)
        for kernel in tape.kernels:
            _keep_activations(kernel)

    def without_duplicates(
        self, item: object, writes: Iterable[int]
    ) -> AbstractContextManager[None]:
        """Drops what a loop or an op makes in vain: what exists already, or is not in `writes`."""
        values, writes = self.program.activations, tuple(writes)
        spare = [values[buffer] for buffer in writes if values[buffer].storage is not None]
        if isinstance(item, int):
            spare += (values[b] for b in self.flow.graph.ops[item].writes if b not in writes)
        return _left_as_they_are(spare) if spare else nullcontext()

    def exactness(self, ops: Iterable[int]) -> Exactness:
        """Returns how closely a loop over these ops matches plain PyTorch."""
        kernels = (self.kernels[op] for op in ops)
        return least_exact(*(k.exactness for k in kernels if isinstance(k, TileKernel)))


@contextmanager
def _left_as_they_are(values: list[Value]) -> Iterator[None]:
    before = [(value, value.storage, value.actual, value.relaid) for value in values]
    try:
        yield
    finally:
        for value, storage, actual, relaid in before:
            value.storage, value.actual, value.relaid = storage, actual, relaid


def _keep_activations(kernel: Kernel) -> None:
    """In a tiled plan, no activation changes in place."""
    for change in kernel.changes:
        change.snapshot |= not change.old.external


def build_dataflow(
    tape: Tape,
    request: PlanRequest,
    extra: ExtraMemory,
    measured: Mapping[int, Measurement],
    budget: int,
    lowerer: Lowerer,
) -> TiledProgram | None:
    """Returns None if there is nothing to tile. Pages that are large for `budget` are streamed."""
    assert request.sync_point
    found, grain, whole = list(map(lowerer.parts, tape.kernels)), lowerer.grain, lowerer.whole
    kernels = [part for parts, _ in found for part in parts]
    if not (tape.is_tiled or any(isinstance(kernel, TileKernel) for kernel in kernels)):
        return None
    trace = (
        request.trace_backward() if request.trace_backward else BackwardTrace([], [], [], Counter())
    )
    expected = [part for kernel in trace.kernels for part in _parts(kernel, grain, whole)]
    is_update = not any(kernel.prediction.flops for kernel in kernels)
    modest = max(grain, budget // (_AT_ONCE_IN_AN_UPDATE if is_update else AT_ONCE))
    streamed = _streamable([*kernels, *expected], request.sync_point, modest)
    builder = _Builder(tape, measured, kernels, request.pinned, streamed)
    builder.add_all(kernels)
    seeds = sum(value.nbytes for value in trace.seeds)
    builder.add_sync_point(
        request.sync_point._replace(workspace=request.sync_point.workspace + seeds),
        extra.lingering,
    )
    builder.add_all(expected)
    if trace.kernels:
        builder.add_end(trace, extra.optimizer_workspace)
    builder.add_later(trace.claimed)
    builder.keep_sources()
    builder.ask_for_new_pages()
    program = builder.finish(extra.state)
    tiled = [builder.by_op.get(op) for op in range(len(program.graph.ops))]
    access = tuple(k.access if isinstance(k, TileKernel) else None for k in tiled)
    operands = tuple(
        tuple(builder.number(ref.value) for ref in k.args) if isinstance(k, TileKernel) else ()
        for k in tiled
    )
    graph = program.graph._replace(done=sum(kernel.done for kernel in kernels))
    fresh = sum(value.nbytes for value in trace.gradients)
    exacting, heavy = builder.exacting(), builder.heavy(modest)
    flow = Dataflow(graph, access, operands, exacting, heavy, is_partial=bool(whole.nbytes))
    redrawing = None
    if most_for_a_draw := max((needed for _, needed in found), default=0):
        leaner = replace(lowerer, room=most_for_a_draw // 2)
        redrawing = partial(build_dataflow, tape, request, extra, measured, budget, leaner)
    kept = {slot.value for slot in tape.slots.values() if slot.saves}
    saved = frozenset(buffer for buffer, value in program.activations.items() if value in kept)
    return TiledProgram(flow, program, fresh, builder.by_op, lowerer, saved, redrawing)


def _parts(kernel: Kernel, grain: int, whole: WholeLimit) -> list[Kernel]:
    if whole.nbytes and _may_stay_whole(kernel, whole):
        return [kernel]
    if kernel.done and kernel.parts and not kernel.parts[0].done:  # it has since run whole
        kernel.parts = None
    parts = lowered(kernel, grain)
    if kernel.backward and kernel.parts and not _keeps_zeros(kernel):
        for part in (part for part in parts if isinstance(part, TileKernel)):
            part.access = part.access._replace(gates=())
    return parts


def _may_stay_whole(kernel: Kernel, limit: WholeLimit) -> bool:
    """Returns False also for a kernel in place, which would need a copy of its operand."""
    is_in_place = any(not change.old.external for change in kernel.changes)
    name = kernel.operator.name
    if is_in_place or kernel.operator.random or any(word in name for word in _STATEFUL):
        return False
    values = *kernel.reads, *kernel.writes
    sizes = [value.nbytes for value in values if not value.external]
    # Its gradient will take three tensors, and should be treated alike.
    nbytes = max(3 * max(sizes, default=0), sum(sizes) + kernel.prediction.workspace)
    return nbytes <= limit.nbytes and all(v.layout.numel <= limit.elements for v in values)


def _keeps_zeros(kernel: Kernel) -> bool:
    """Returns False if the op can turn a gradient of zeros into NaN, with only finite tensors."""
    numbers = (n for n in leaves([kernel.args, *kernel.kwargs.values()]) if isinstance(n, float))
    is_bounded = kernel.operator.name not in _UNBOUNDED
    return is_bounded and all(abs(number) < _GREATEST_FACTOR for number in numbers)


def _streamable(kernels: list[Kernel], sync_point: SyncPoint, least: int) -> set[Value]:
    """Returns the large pages in slower tiers that every reader can take in tiles."""
    pages = {v for kernel in kernels for v in kernel.reads if v.kind is Kind.PAGED}
    pages -= {*sync_point.reads, *(slot.value for slot in sync_point.materialize)}
    for kernel in kernels:
        if isinstance(kernel, TileKernel):
            operands = zip(kernel.args, kernel.access.operands, strict=True)
            pages -= {ref.value for ref, it in operands if it.base is None or not any(it.spans)}
        else:
            pages -= {*kernel.reads}
    return {v for v in pages if v.nbytes > least and v.copy and v.storage is None and not v.actual}


class _Builder(Builder):
    def __init__(
        self,
        tape: Tape,
        measured: Mapping[int, Measurement],
        kernels: list[Kernel],
        pinned: frozenset[Value],
        streamed: set[Value],
    ) -> None:
        super().__init__(tape, measured)
        self.program.kernels, self._streamed = kernels, streamed
        self._pinned = pinned.union(self.pages)
        self.by_op: dict[int, Kernel] = {}

    def number(self, value: Value, overwrites: int | None = None) -> int:
        is_new = value not in self.numbers
        number = super().number(value)
        if is_new and (value.blocks is not None or value in self._streamed):
            if value in self._streamed:
                self.stored.pop()
            tier = (value.blocks or value.copy).tier
            blocks = {"tier": tier, "streamed": value.nbytes, "nbytes": 0}
            self.buffers[number] = self.buffers[number]._replace(**blocks)
            self.resident.append(number)
        return number

    def cost(self, key: int, workspace: int) -> tuple[float | None, int]:
        # Each change would be planned afresh, so times and small corrections are left out.
        measured = super().cost(key, workspace)[1]
        return None, measured if measured > workspace + SMALL else workspace

    def add_all(self, kernels: list[Kernel]) -> None:
        first = len(self.ops)
        self.add_kernels(kernels)
        for op, kernel in enumerate(kernels, first):
            self.by_op[op], described = kernel, self.ops[op]
            pieced = 0 if isinstance(kernel, TileKernel) else self._gathering(kernel.reads)
            self.ops[op] = described._replace(
                workspace=described.workspace + pieced,
                replayable=described.replayable and self._pinned.isdisjoint(kernel.writes),
            )

    def add_sync_point(self, sync_point: SyncPoint, lingering: int) -> None:
        wanted = [*sync_point.reads, *(slot.value for slot in sync_point.materialize)]
        gathering = self._gathering(wanted)
        super().add_sync_point(
            sync_point._replace(workspace=sync_point.workspace + gathering), lingering
        )
        for slot, output in self.materialized.items():
            if slot.value.blocks is not None:  # the gathered copy is the output
                self.buffers[output] = Buffer(slot.value.nbytes, Kind.OUTPUT, site=slot.value.site)
                end = self.ops[-1]
                self.ops[-1] = end._replace(workspace=end.workspace - slot.value.nbytes)

    def add_end(self, trace: BackwardTrace, optimizer_workspace: int | None) -> None:
        values = (*trace.seeds, *trace.gradients)
        reads = tuple(dict.fromkeys(map(self.number, values)))
        site = Site("" if optimizer_workspace is None else "optimizer")
        self.ops.append(
            Op("the gradients", reads, (), Phase.RETURN, optimizer_workspace or 0, site=site)
        )

    def keep_sources(self) -> None:
        """Snapshots and the results of raw kernels cannot be made again, and a backward pass that
        strays from its trace may need recipes that start from them."""
        sources = self.tape.guards.snapshots | self.tape.reclaimed | self.tape.pinned
        kernels = (kernel for kernel in self.program.kernels if kernel.replayable)
        for value in dict.fromkeys(v for kernel in kernels for v in kernel.reads if v in sources):
            if self.is_available(value):
                self.add_later_use((self.number(value),))

    def ask_for_new_pages(self) -> None:
        """A result that no op reads would not be made."""
        for value in self.pages:
            if not value.is_kept:
                self.add_later_use((self.number(value),), value.site)

    def heavy(self, modest: int) -> frozenset[int]:
        counts = {page.layout.numel for page in self.pages if page.nbytes > modest}
        return frozenset(n for value, n in self.numbers.items() if value.layout.numel in counts)

    def exacting(self) -> frozenset[int]:
        """The gradient of a maximum goes where `x == maximum`. A recomputed `x` may differ in its
        last bit, since it is cut elsewhere, and then that would be nowhere."""
        comparing = (k for k in self.by_op.values() if k.operator.name in _COMPARISONS)
        matched = {value for kernel in comparing for value in kernel.reads}
        saved = {slot.value for slot in self.tape.slots.values() if slot.saves}
        equal = (kernel for kernel in self.by_op.values() if kernel.operator.name == "eq")
        equated = {value for kernel in equal for value in kernel.reads}

        def is_exacting(kernel: Kernel) -> bool:
            if not isinstance(kernel, TileKernel):  # no rule says whether it selects
                return not equated.isdisjoint(kernel.writes)
            return kernel.selects and (kernel.results[0] in matched or kernel.results[0] in saved)

        return frozenset(op for op, kernel in self.by_op.items() if is_exacting(kernel))

    def _gathering(self, values: list[Value]) -> int:
        """Returns the bytes to put these in one piece, laid out as the model's code was told."""
        in_blocks = [value for value in values if value.blocks is not None]
        in_flight = max((value.blocks.bytes_to_gather for value in in_blocks), default=0)
        return in_flight + sum(v.nbytes for v in values if v.blocks is not None or v.relaid)
