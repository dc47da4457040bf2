"""A recorded call as plain data, which holds no tensor and outlasts its step."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch.autograd.function import BackwardCFunction

from snugfit._torch.dispatch import schema_of
from snugfit._torch.settings import Settings
from snugfit._torch.tensors import key_of
from snugfit.capture.backward_inference import Node, derivative_of
from snugfit.capture.derivatives import Derivative
from snugfit.capture.op_log import LoggedOp, OpLog, Watch
from snugfit.capture.operators import leaves, mapped
from snugfit.capture.prediction import Prediction
from snugfit.capture.program import Program
from snugfit.capture.regions import region_of
from snugfit.capture.tape import SMALL, Tape
from snugfit.capture.tensors import Layout
from snugfit.capture.values import Ref, Value
from snugfit.graph import Buffer, Graph, Kind, Phase, Site
from snugfit.graph.lifetimes import plain_peak
from snugfit.planner import Plan

NONE = -1
_ELSEWHERE = -2  # an autograd node that the call has not made
_LEAST_SHARE = 0.7  # of each size of a recording's inputs


class Operand(NamedTuple):
    """Where a tensor argument comes from. native/trace.h explains the fields."""

    buffer: int = NONE
    external: int = NONE
    is_read: bool = True
    is_logged: bool = True
    watch: Watch = Watch.NOTHING


class KernelFacts(NamedTuple):
    prediction: Prediction
    settings: Settings
    site: Site
    sequence: int  # of the autograd node that was made last, counted from the call's first
    generator: torch.Generator | None


class RecordedOp(NamedTuple):
    op: Any
    arguments: tuple[
        Any, ...
    ]  # as its schema lists them: a `Layout` for a tensor, `...` if left out
    operands: tuple[Operand, ...]
    changes: tuple[tuple[int, int, bool], ...]  # an operand, its new buffer, whether it is copied
    results: tuple[int, ...] = ()  # buffers
    planned: int = NONE  # its op in the graph
    kernel: KernelFacts | None = None


class Page(NamedTuple):
    buffer: int
    key: int  # of its slot
    is_resident: bool
    tier: str | None  # of its copy


class Memory(NamedTuple):
    """The bytes that are there as a call begins, and that its plan has counted on."""

    weights: int
    state: int
    optimizer_workspace: int
    inputs: int
    lingering: int
    loss: int


@dataclass
class Recording:
    ops: list[RecordedOp]
    saves: list[tuple[int, int]]  # the ops before each, and its buffer
    nodes: dict[int, int]  # by sequence number, the op of each autograd node
    edges: dict[int, tuple[int, ...]]  # likewise, where its edges lead
    pages: tuple[Page, ...]
    graph: Graph  # with its forward ops held in order, and room for the copies of shared memory
    return_op: int
    loss_op: int  # the user's, which makes the first gradients
    cost_keys: dict[int, tuple[int, int]]  # by op: its key, and workspace that is not measured
    external_bytes: list[int]
    saved_outputs: int | None  # the bytes of large ones, if the user is expected to drop the rest
    sizes: tuple[int, ...]  # of the call's inputs
    least_sizes: tuple[int, ...]  # a smaller call would recompute much more than it has to
    memory: Memory
    plan: Plan  # that it has run by, with its ops in any order
    limits: list[tuple[Any, ...]] | None = None  # the largest `arguments`, if not those recorded

    @cached_property
    def tiers(self) -> dict[int, str | None]:
        return {page.key: page.tier for page in self.pages}

    @cached_property
    def peak_without_pages(self) -> int:
        buffers = (b._replace(nbytes=0) if b.kind is Kind.PAGED else b for b in self.graph.buffers)
        return plain_peak(self.graph._replace(buffers=tuple(buffers)))

    @cached_property
    def structure(self) -> int:
        """Equal for calls that differ only in their sizes and numbers."""
        ops = ((it.op, it.operands, it.changes, it.results) for it in self.ops)
        return hash((*ops, *self.saves, *self.edges.items(), *(page[:2] for page in self.pages)))


def pages_of(tape: Tape) -> dict[int, Value]:
    """Returns the pages by the keys of their slots."""
    return {key_of(slot.storage): slot.value for slot in tape.pages()}


def tiers_of_pages(tape: Tape) -> dict[int, str | None] | None:
    """Returns where each page has its copy; None if one has another layout than its tensor."""
    pages = pages_of(tape)
    if any(page.actual or page.relaid or page.blocks for page in pages.values()):
        return None
    return {key: page.copy and page.copy.tier for key, page in pages.items()}


def obstacle(
    log: OpLog, tape: Tape, program: Program, nodes: Sequence[tuple[Node, Derivative]]
) -> str | None:
    """Returns why no call can follow this one, which has just run its untiled plan."""
    values = program.activations.values()
    small = {(ref.value, region_of(ref.layout)) for ref in _always_copied(log)}
    reasons = {
        "it has an autograd function": any(isinstance(n, BackwardCFunction) for n, _ in nodes),
        "its backward pass has to be recorded": bool(nodes) and tape.is_paging,
        "an output is too large to be in memory": any(slot.deferred for slot in tape.visible()),
        "a kernel has not used the predicted strides": any(it.actual for it in values),
        # On another path, any tensor that Python still holds may have to be recomputed or restored.
        "one of its ops cannot be replayed": not all(it.replayable for it in program.kernels),
        "it changes a large tensor in place": any(
            it.old.external and not it.snapshot for op in log.ops for it in op.changes
        ),
        "it changes a paged weight": any(it.kind is Kind.PAGED and it.gone for it in values),
        "shared memory changes during it": len(tape.guards.snapshots) != len(small),
        "arrays may share its memory on the accelerator": any(
            ref.layout.device.type != "cpu" for ref in log.watched
        ),
    }
    return log.obstacle or next((why for why, holds in reasons.items() if holds), None)


class Transcriber:
    """Makes a `Recording` of a call that has no `obstacle`."""

    def __init__(self, log: OpLog, tape: Tape, program: Program, first_sequence: int) -> None:
        self._log, self._tape, self._program = log, tape, program
        self._first_sequence = first_sequence
        self._buffers = {value: buffer for buffer, value in program.activations.items()}
        self._planned = {kernel: op for op, kernel in enumerate(program.kernels)}
        self._externals: dict[int, tuple[int, int]] = {}  # by key: a number, and the bytes

    def recording(
        self,
        nodes: Sequence[tuple[Node, Derivative]],
        plan: Plan,
        sizes: tuple[int, ...],
        memory: Memory,
    ) -> Recording:
        program, graph, first = self._program, self._program.graph, self._first_sequence
        stored, resident = dict(graph.stored), set(graph.resident)
        pages = tuple(
            Page(buffer := self._buffers[page], key, buffer in resident, stored.get(buffer))
            for key, page in pages_of(self._tape).items()
        )
        cost_keys = {op: (node.formula.key, 0) for node, op in program.derivatives.items()}
        for op, kernel in enumerate(program.kernels):
            copies = sum(c.old.nbytes for c in kernel.changes if c.snapshot and c.old.external)
            cost_keys[op] = kernel.prediction.key, copies
        outputs = [graph.buffers[buffer] for buffer in graph.ops[program.sync_point].writes]
        # The user may come to keep as much of a call of this size as of the smaller one before it.
        lingering = min(sum(it.nbytes for it in outputs), 2 * memory.lingering)
        more = max(0, lingering - memory.lingering)
        kept = sum(it.nbytes for it in outputs if it.kind is Kind.OUTPUT and it.nbytes > SMALL)
        return Recording(
            ops=list(map(self._op, self._log.ops)),
            saves=[(at, self._buffers.get(value, NONE)) for at, value in self._log.saves],
            nodes={n.sequence - first: op for n, op in program.derivatives.items()},
            edges={
                it.sequence - first: tuple(self._target(edge) for edge, _ in node.next_functions)
                for node, it in nodes
            },
            pages=pages,
            graph=self._graph(more),
            return_op=program.sync_point,
            loss_op=program.loss,
            cost_keys=cost_keys,
            external_bytes=[nbytes for _, nbytes in self._externals.values()],
            saved_outputs=kept if program.drops_outputs else None,
            sizes=sizes,
            least_sizes=tuple(int(_LEAST_SHARE * size) for size in sizes),
            plan=plan,
            memory=memory._replace(lingering=memory.lingering + more),
        )

    def _target(self, node: Node) -> int:
        if node is None:
            return NONE
        derivative = derivative_of(node)
        is_own = derivative and derivative.sequence >= self._first_sequence
        return derivative.sequence - self._first_sequence if derivative and is_own else _ELSEWHERE

    def _op(self, logged: LoggedOp) -> RecordedOp:
        schema, kernel = schema_of(logged.op).arguments, logged.kernel
        given = [
            *logged.args,
            *(logged.kwargs.get(a.name, ...) for a in schema[len(logged.args) :]),
        ]
        tensors = [item for item in leaves(given) if isinstance(item, Ref | Layout)]
        values = [item.value if isinstance(item, Ref) else None for item in tensors]
        op = RecordedOp(
            logged.op,
            mapped(lambda ref: ref.layout, Ref, given),
            tuple(self._operand(item, is_planned=bool(kernel)) for item in tensors),
            tuple(
                (values.index(it.old), self._buffers.get(it.new, NONE), it.snapshot)
                for it in logged.changes
            ),
        )
        if not kernel:
            return op
        sequence = kernel.sequence - self._first_sequence
        generator = None if kernel.is_attention_without_dropout else kernel.generator
        facts = kernel.settings, kernel.site, sequence, generator
        return op._replace(
            results=tuple(self._buffers[it] if it else NONE for it in kernel.results),
            planned=self._planned[kernel],
            kernel=KernelFacts(kernel.prediction, *facts),
        )

    def _operand(self, item: Ref | Layout, is_planned: bool) -> Operand:
        if isinstance(item, Layout):
            return Operand(is_read=not is_planned, is_logged=False)
        if not is_planned:
            return Operand()
        if not (value := item.value).external:
            return Operand(self._buffers[value])
        number, _ = self._externals.setdefault(value.key, (len(self._externals), value.nbytes))
        # The recorder does not watch an empty tensor, with which a cache of keys starts.
        usual = Watch.NOTHING if item.layout.span else Watch.CHECKSUM
        return Operand(external=number, watch=self._log.watched.get(item, usual))

    def _graph(self, lingering: int) -> Graph:
        """While a call is recorded, no kernel runs, so copies have all the room. Here they do."""
        graph = self._program.graph
        buffers = list(graph.buffers)
        for buffer in (self._buffers[it] for it in self._tape.guards.snapshots):
            buffers[buffer] = Buffer(buffers[buffer].nbytes, Kind.INPUT)  # it stays in memory
        originals = {ref.value.key: ref.value.nbytes for ref in _always_copied(self._log)}
        unheld = sum(nbytes for key, nbytes in originals.items() if key not in self._tape.held)
        buffers.append(Buffer(unheld, Kind.INPUT))
        copied = (ref for ref, watch in self._log.watched.items() if watch is Watch.COPY)
        regions = {(ref.value, region_of(ref.layout)) for ref in copied}
        buffers.append(
            Buffer(lingering + sum(region.nbytes for _, region in regions), Kind.RESERVE)
        )
        ops = [op._replace(ordered=op.phase is Phase.FORWARD) for op in graph.ops]
        # The copies last until the backward pass begins, by when its first gradients exist.
        reserve, last = len(buffers) - 1, max(self._program.sync_point, self._program.loss)
        ops[last] = ops[last]._replace(reads=(*ops[last].reads, reserve))
        return Graph(
            tuple(buffers), tuple(ops), (*graph.resident, reserve - 1, reserve), graph.stored
        )


def _always_copied(log: OpLog) -> list[Ref]:
    return [ref for ref, watch in log.watched.items() if watch is Watch.READ_COPY]
