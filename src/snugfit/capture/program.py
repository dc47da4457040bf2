"""Turns what is on a tape into a `Graph`, and remembers what each op and buffer stands for."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import NamedTuple

from snugfit.capture import gathered
from snugfit.capture.backward_trace import BackwardTrace
from snugfit.capture.derivatives import Derivative, Port
from snugfit.capture.gradients import GradientBuffers
from snugfit.capture.kernel import Kernel
from snugfit.capture.tape import SMALL, SyncPoint, Tape
from snugfit.capture.values import Slot, Value
from snugfit.graph import Buffer, Graph, Kind, Op, Phase, Site


class Measurement(NamedTuple):
    seconds: float
    workspace: int | None


class ExtraMemory(NamedTuple):
    """Memory that the step does not make, besides its weights, inputs and outputs."""

    state: int = 0  # gradients from earlier steps, and the optimizer's state
    optimizer_workspace: int | None = None  # None if no optimizer steps after the backward pass
    lingering: int = 0  # the last step's outputs, which the user keeps until this call returns
    drops_outputs: bool = False  # the user is expected to, before the backward pass
    loss: int = 0  # what the user's loss takes between the passes, with the first gradients


@dataclass(frozen=True)
class PlanRequest:
    """What is expected to follow the recorded kernels."""

    sync_point: SyncPoint | None = None
    backward: Sequence[Derivative] = ()  # in the order that they run
    already_run: int = 0  # how many of those
    keep_graph: bool = False
    trace_backward: Callable[[], BackwardTrace] | None = None  # for a tiled plan
    pinned: frozenset[Value] = frozenset()  # these are to be stored, and never recomputed
    deferred: frozenset[Port] = frozenset()  # of stand-ins, whose gradients recorded ops will make
    kernels: int | None = None  # how many of the tape's are to run, if not all


@dataclass
class Program:
    graph: Graph = field(default_factory=lambda: Graph((), ()))
    activations: dict[int, Value] = field(default_factory=dict)  # by buffer
    kernels: list[Kernel] = field(default_factory=list)  # the first ops
    sync_point: int = -1  # ops
    loss: int = -1  # the user's, which makes the first gradients; -1 if there is none
    derivatives: dict[Derivative, int] = field(default_factory=dict)
    engine: dict[int, int] = field(default_factory=dict)  # by op: bytes moved to sum its gradients
    drops_outputs: bool = False  # it counts on that
    lost: set[Value] = field(default_factory=set)  # neither kept nor recomputable


def build(
    tape: Tape, request: PlanRequest, extra: ExtraMemory, measured: Mapping[int, Measurement]
) -> Program:
    tape.guards.before_planning()
    builder = Builder(tape, measured)
    if tape.pinned and not _is_last_plan(tape, request):
        # Or nothing could be dropped that is recomputed from them.
        sources = {value for kernel in tape.kernels if kernel.replayable for value in kernel.reads}
        builder.lasting = tape.pinned & sources
    builder.add_kernels(kernels := tape.kernels[: request.kernels], request.pinned)
    if request.sync_point:
        builder.add_sync_point(request.sync_point, extra.lingering)
    claimed = builder.add_backward(request, extra)
    if extra.drops_outputs:
        builder.drop_outputs()
    builder.add_postponed(tape.kernels[len(kernels) :])
    builder.add_later(Counter() if request.keep_graph else claimed)
    return builder.finish(extra.state)


def _is_last_plan(tape: Tape, request: PlanRequest) -> bool:
    is_whole = request.backward and len(request.backward) >= len(tape.derivatives())
    return bool(is_whole) and not request.keep_graph


class Builder:
    def __init__(self, tape: Tape, measured: Mapping[int, Measurement]) -> None:
        self.tape, self.measured = tape, measured
        self.program = Program(kernels=list(tape.kernels))
        self.buffers: list[Buffer] = []
        self.ops: list[Op] = []
        self.resident: list[int] = []
        self.stored: list[tuple[int, str]] = []
        self.numbers: dict[Value, int] = {}
        self.externals: dict[int, int] = {}  # all versions of an external storage are one buffer
        self.materialized: dict[Slot, int] = {}
        self.makeable: set[Value] = set()
        self.owners: dict[int, int] = {}
        self.snapshots = 0
        self.lasting: Set[Value] = frozenset()  # activations that end the plan in some tier
        self.pages = dict.fromkeys(slot.value for slot in tape.pages())

    def new(self, buffer: Buffer, resident: bool = False) -> int:
        self.buffers.append(buffer)
        self.resident += [len(self.buffers) - 1] * resident
        return len(self.buffers) - 1

    def number(self, value: Value, overwrites: int | None = None) -> int:
        nbytes = self.tape.counted(value)
        if value.external:
            if value.key not in self.externals:
                self.externals[value.key] = self.new(Buffer(nbytes, value.kind), resident=True)
            return self.externals[value.key]
        if value not in self.numbers:
            # Only the last version of a page outlives the plan.
            kind = Kind.PAGED if value in self.pages or value in self.lasting else Kind.ACTIVATION
            buffer = Buffer(nbytes, kind, overwrites, value.site)
            number = self.numbers[value] = self.new(buffer, value.storage is not None)
            self.program.activations[number] = value
            if value.copy:
                self.stored.append((number, value.copy.tier))
        return self.numbers[value]

    def is_available(self, value: Value) -> bool:
        if value.external:
            return not value.outdated
        return value.is_kept or value in self.makeable

    def cost(self, key: int, workspace: int) -> tuple[float | None, int]:
        seconds, measured = self.measured.get(key, (None, None))
        return seconds, workspace if measured is None else measured

    def add_kernels(self, kernels: list[Kernel], pinned: Set[Value] = frozenset()) -> None:
        pending = (kernel for kernel in kernels if not kernel.done)
        changing = {c.old.key for kernel in pending for c in kernel.changes if c.old.external}
        for kernel in kernels:
            prediction = kernel.prediction
            replayable = kernel.replayable and all(map(self.is_available, kernel.reads))
            replayable &= not any(v.gone and v.kind is Kind.PAGED for v in kernel.reads)
            if pinned:
                replayable &= pinned.isdisjoint(kernel.writes)
            reads = tuple(dict.fromkeys(map(self.number, kernel.reads)))
            if not (kernel.done or replayable):
                lacking = (v for v in kernel.reads if not (v.external or self.is_available(v)))
                self.program.lost.update(lacking)
            for change in kernel.changes:
                if not change.old.external:
                    self.number(change.new, None if change.snapshot else self.numbers[change.old])
            writes = kernel.writes
            if replayable or not kernel.done:
                self.makeable.update(writes)
            copies = sum(c.old.nbytes for c in kernel.changes if c.snapshot and c.old.external)
            self.snapshots += copies + kernel.state_bytes(self.tape.device)
            seconds, workspace = self.cost(prediction.key, prediction.workspace)
            self.owners.setdefault(kernel.sequence, len(self.ops))
            self.ops.append(
                Op(
                    kernel.operator.name,
                    reads,
                    tuple(map(self.number, writes)),
                    workspace=workspace + copies,
                    flops=prediction.flops,
                    traffic=prediction.traffic,
                    seconds=seconds,
                    replayable=replayable,
                    ordered=kernel.operator.random or any(v.key in changing for v in kernel.reads),
                    site=kernel.site,
                    family=prediction.family,
                    precision=prediction.precision,
                )
            )

    def add_sync_point(self, sync_point: SyncPoint, lingering: int) -> None:
        wanted = [
            *sync_point.reads,
            *(slot.value for slot in sync_point.materialize),
            *self.dropped_pages(),
        ]
        self.program.lost |= {v for v in wanted if not (v.external or self.is_available(v))}
        reads = list(dict.fromkeys(map(self.number, wanted)))
        for slot in sync_point.materialize:
            old = self.numbers[slot.value]
            taken = None if self.tape.must_keep(slot) else old
            output = self.buffers[old]._replace(kind=Kind.OUTPUT, overwrites=taken)
            self.materialized[slot] = self.new(output)
        if lingering:
            reads.append(self.new(Buffer(lingering, Kind.RESERVE), resident=True))
        self.program.sync_point = len(self.ops)
        writes = tuple(self.materialized.values())
        costs = {"workspace": sync_point.workspace, "seconds": 0.0, "site": sync_point.site}
        self.ops.append(Op(sync_point.name, tuple(reads), writes, Phase.RETURN, **costs))  # type: ignore[arg-type]

    def dropped_pages(self) -> list[Value]:
        """An earlier plan of this call may have dropped what has since become a gradient."""
        made = (value for kernel in self.program.kernels if kernel.done for value in kernel.writes)
        return [value for value in made if value in self.pages and not value.is_kept]

    def add_backward(self, request: PlanRequest, extra: ExtraMemory) -> Counter[Slot]:
        """Returns how many of each slot's saves these ops will use up."""
        claimed: Counter[Slot] = Counter()
        if not request.backward:
            return claimed
        gradients = GradientBuffers(self.buffers, self.tape.pages_gradient)
        gradients.run(request.backward, request.deferred)
        seeds, traffic, start = gradients.seeds, gradients.traffic, request.already_run
        if self.tape.is_paging:  # the pass will be recorded, and then its gradients can move
            for buffer in {b for node in traffic for b in node.writes}:
                if self.buffers[buffer].kind is Kind.GRADIENT:
                    self.buffers[buffer] = self.buffers[buffer]._replace(kind=Kind.ACTIVATION)
        # A sync point for a saved tensor comes from a pass that has its first gradients already.
        if (
            request.sync_point
            and not start
            and (self.tape.pending() or not request.sync_point.reads)
        ):
            self.program.loss = len(self.ops)
            more = max(0, extra.loss - sum(self.buffers[seed].nbytes for seed in seeds))
            self.ops.append(Op("the loss", (), tuple(seeds), Phase.RETURN, more, seconds=0.0))
        else:
            made = {*seeds, *(buffer for earlier in traffic[:start] for buffer in earlier.writes)}
            waiting = {buffer for later in traffic[start:] for buffer in later.reads}
            lasting = {buffer for buffer in made if self.buffers[buffer].kind.lasting}
            self.resident += sorted(made & waiting | lasting)
        # A replay must not move ahead of the all-gather of its weights.
        is_ordered = any(key in gathered.storages for key in self.externals)
        for node, touched in zip(request.backward[start:], traffic[start:], strict=True):
            slots = [saved.slot for saved in node.saved() if saved.slot]
            claimed.update(slots)
            saved = [number for slot in slots if (number := self.read(slot)) is not None]
            if node.is_compiled:
                saved = self.add_kernels_of_region(node, saved)
            reads = [b for b in dict.fromkeys(touched.reads + saved) if b not in touched.writes]
            formula = node.formula
            seconds, workspace = self.cost(formula.key, formula.workspace)
            self.program.derivatives[node] = len(self.ops)
            self.program.engine[len(self.ops)], chief = touched.engine, formula.chief
            self.ops.append(
                Op(
                    *(node.name, tuple(reads), tuple(touched.writes), Phase.BACKWARD),
                    *(workspace, formula.flops, formula.traffic, seconds),
                    ordered=is_ordered,
                    owner=self.owners.get(node.sequence),
                    site=node.site,
                    family=chief.family if chief else "",
                    precision=chief.precision if chief else "",
                )
            )
        if (update := extra.optimizer_workspace) is not None:
            costs = {"workspace": update, "seconds": 0.0, "site": Site("optimizer")}
            self.ops.append(Op("step", phase=Phase.BACKWARD, **costs))  # type: ignore[arg-type]
        if request.keep_graph:  # the next pass starts from such gradients, before it can evict
            present = {*self.resident, *(buffer for op in self.ops for buffer in op.writes)}
            reads = [buffer for buffer in seeds if buffer in present]
            self.ops.append(Op("the next loss", tuple(reads), (), Phase.BACKWARD, seconds=0.0))
        return claimed

    def add_kernels_of_region(self, node: Derivative, saved: list[int]) -> list[int]:
        """Adds an estimate of a compiled backward pass: one op for each saved activation, newest
        first, with twice the forward work in all. Returns the saves that are left."""
        moving = {b for b in saved if self.buffers[b].kind is Kind.ACTIVATION}
        forward = [it.prediction for it in self.program.kernels if it.sequence == node.sequence]
        flops = 2 * sum(it.flops for it in forward) // max(1, len(moving))
        traffic = 2 * sum(it.traffic for it in forward) // max(1, len(moving))
        for buffer in sorted(moving, reverse=True):
            costs = 2 * self.buffers[buffer].nbytes, flops, traffic
            op = Op(
                node.name, (buffer,), (), Phase.BACKWARD, *costs, site=node.site, family="product"
            )
            self.ops.append(op)
        return [buffer for buffer in saved if buffer not in moving]

    def drop_outputs(self) -> None:
        """After the loss, large outputs are no longer counted. Those that are saved stay."""
        spare = (b for slot, b in self.materialized.items() if not slot.saves)
        large = tuple(b for b in spare if self.buffers[b].nbytes > SMALL)
        if large and (loss := self.program.loss) >= 0:
            self.ops[loss], self.program.drops_outputs = self.ops[loss]._replace(reads=large), True
            for buffer in large:
                self.buffers[buffer] = self.buffers[buffer]._replace(kind=Kind.RESERVE)

    def read(self, slot: Slot) -> int | None:
        if slot in self.materialized:
            return self.materialized[slot]
        value = slot.value
        return self.number(value) if value.external or self.is_available(value) else None

    def add_postponed(self, kernels: list[Kernel]) -> None:
        """Keeps the operands of kernels that are left for a later plan."""
        for kernel in kernels:
            reads = (self.number(value) for value in kernel.reads if self.is_available(value))
            kept = tuple(b for b in reads if self.buffers[b].kind is Kind.ACTIVATION)
            if kept:
                self.add_later_use(kept)
            for value in kernel.writes:
                self.pages.pop(value, None)

    def add_later(self, claimed: Counter[Slot]) -> None:
        """Keeps whatever may still be asked for recoverable, newest first, as autograd asks."""
        for slot in reversed(self.tape.slots.values()):
            number = self.read(slot) if slot.saves > claimed[slot] or slot.visible else None
            if number is not None and self.buffers[number].kind is Kind.ACTIVATION:
                self.add_later_use((number,), slot.value.site)

    def add_later_use(self, reads: tuple[int, ...], site: Site | None = None) -> None:
        """Has a plan keep these buffers recoverable beyond its own ops."""
        self.ops.append(Op("a later use", reads, (), Phase.LATER, seconds=0, site=site or Site()))

    def finish(self, state: int) -> Program:
        for value in self.pages:
            self.number(value)
        weights = sum(n for key, n in self.tape.weights.items() if key not in self.externals)
        self.new(Buffer(weights, Kind.WEIGHT), resident=True)
        state += self.tape.bytes_of_old_versions()
        self.new(Buffer(state + self.snapshots, Kind.STATE), resident=True)
        for key, held in self.tape.held.items():
            if key not in self.externals and key not in self.tape.weights:
                self.new(Buffer(held.nbytes, held.kind), resident=True)
        done = sum(kernel.done for kernel in self.tape.kernels)
        self.program.graph = Graph(
            tuple(self.buffers), tuple(self.ops), tuple(self.resident), tuple(self.stored), done
        )
        return self.program
