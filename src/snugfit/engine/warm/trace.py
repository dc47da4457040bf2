"""Joins a recording and its plan into a trace, which the C++ can follow."""

from collections import Counter
from collections.abc import Hashable
from contextlib import nullcontext
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cache, cached_property
from typing import Any

from snugfit._torch import settings
from snugfit._torch.dispatch import schema_of
from snugfit.capture import randomness
from snugfit.capture.kernel import DROPOUT
from snugfit.capture.operators import leaves, mapped
from snugfit.capture.tensors import NO_DATA, Layout
from snugfit.engine.warm.recording import NONE, RecordedOp, Recording
from snugfit.graph import Free, Kind, Load, Phase, Run, Store
from snugfit.planner import Plan


class _Match(IntEnum):
    EQUAL = 0
    AT_MOST = 1
    ANY = 2


class _Action(IntEnum):
    REACH = 0
    REPLAY = 1
    FREE = 2
    TRANSFER = 3


# The arguments with which ATen's ops are told a size. A smaller one takes no more memory.
_SIZES = {
    *("size", "output_size", "input_size", "end", "steps", "n", "m", "k", "N", "C", "HxW"),
    *("max_q", "max_k", "max_seqlen_q", "max_seqlen_k", "normalized_shape", "pad"),
}
_COUNTING = "aten::arange", "aten::range"  # their numbers set their sizes


@dataclass(eq=False)
class Trace:
    recording: Recording
    plan: Plan
    plain_peak: int
    capacity: int  # that it was planned for
    native: Any
    # By the alignment of their sizes: how many calls have left it in a row, and how many more are
    # not to try it.
    misses: Counter[Hashable] = field(default_factory=Counter)
    rest: Counter[Hashable] = field(default_factory=Counter)

    @cached_property
    def moved_pages(self) -> set[int]:
        """The buffers of the pages whose memory the C++ holds alone while the plan runs."""
        steps, pages = self.plan.steps, {page.buffer for page in self.recording.pages}
        moved = (b for step in steps if isinstance(step, Load | Store) for b in step.buffers)
        return pages & {*moved, *(step.buffer for step in steps if isinstance(step, Free))}


def compiled(extension: Any, recording: Recording, plan: Plan, limits_workspace: bool) -> Any:
    """Returns the C++'s form of a trace."""
    graph, native = plan.graph, extension.Trace()
    replayed_later, reached = set(), NONE
    for at, step in enumerate(plan.steps):
        if isinstance(step, Run) and step.op > reached:
            native.add_step(_Action.REACH, reached := step.op)
        elif isinstance(step, Run):
            native.add_step(_Action.REPLAY, step.op)
            if reached >= recording.return_op:
                replayed_later.add(step.op)
        elif not isinstance(step, Free):
            native.add_step(_Action.TRANSFER, at)
        elif graph.buffers[step.buffer].kind in (Kind.ACTIVATION, Kind.PAGED):
            native.add_step(_Action.FREE, step.buffer)
    logged_as = [NONE] * sum(op.phase is Phase.FORWARD for op in graph.ops)
    for index, op in enumerate(recording.ops):
        traced = _traced(extension, op, recording.limits[index] if recording.limits else None)
        if op.kernel:
            logged_as[op.planned], planned = index, graph.ops[op.planned]
            is_limited = limits_workspace and "convolution" in planned.family
            traced.planned, traced.results = op.planned, op.results
            traced.allocates = planned.workspace + sum(
                graph.buffers[b].nbytes for b in planned.writes
            )
            traced.is_replayed_later = op.planned in replayed_later
            traced.needs_python = is_limited or bool(op.kernel.generator)
        native.add_op(traced)
    for save in recording.saves:
        native.add_save(*save)
    nodes = recording.nodes
    sequences = range(max(nodes, default=NONE) + 1)
    native.nodes = [nodes.get(sequence, NONE) for sequence in sequences]
    native.edges = [recording.edges.get(sequence, ()) for sequence in sequences]
    outputs = graph.ops[recording.return_op].writes
    native.outputs = [(graph.buffers[buffer].overwrites, buffer) for buffer in outputs]
    native.buffer_bytes = [buffer.nbytes for buffer in graph.buffers]
    native.loss_op = recording.loss_op
    native.logged_as, native.external_bytes = logged_as, recording.external_bytes
    native.return_op, native.node_count, native.complaint = recording.return_op, len(nodes), NO_DATA
    return native


def _traced(extension: Any, op: RecordedOp, limits: tuple[Any, ...] | None) -> Any:
    # These libraries may take another algorithm, with more workspace, for smaller tensors.
    is_exact = bool(op.kernel) and any(word in op.op.name() for word in ("convolution", "rnn"))
    matching, limits = (
        _matching(op.op, is_exact),
        op.arguments if is_exact or not limits else limits,
    )
    arguments = [
        limit if match is _Match.AT_MOST else argument
        for argument, limit, match in zip(op.arguments, limits, matching, strict=True)
    ]
    shapes = (item.shape for item in leaves(limits) if isinstance(item, Layout))
    operands = [
        extension.Operand(*it, shape) for it, shape in zip(op.operands, shapes, strict=True)
    ]
    with settings.bare(), settings.applied(op.kernel.settings) if op.kernel else nullcontext():
        given = mapped(lambda layout: layout.placeholder(layout.span), Layout, arguments)
        traced = extension.TracedOp(_name(op.op), list(given), operands)
    traced.match(matching)
    traced.is_exact = is_exact
    for change in op.changes:
        traced.add_change(*change)
    if op.kernel and op.kernel.generator and (found := randomness.taking_generator(op.op)):
        traced.take_generator(_name(found.op), found.position)
    return traced


def _name(op: Any) -> tuple[str, str]:
    return schema_of(op).name, schema_of(op).overload_name


@cache
def _matching(op: Any, is_exact: bool) -> list[_Match]:
    """Replays use a call's own numbers, so only those that decide memory have to match."""

    def match(argument: Any) -> _Match:
        if argument.name in _SIZES and op.namespace == "aten" and not is_exact:
            return _Match.AT_MOST
        is_number = str(argument.type) in ("number", "float", "Optional[number]", "Optional[float]")
        is_free = is_number and op.namespace == "aten" and schema_of(op).name not in _COUNTING
        is_free &= argument.name != DROPOUT
        return _Match.ANY if is_free else _Match.EQUAL

    return list(map(match, schema_of(op).arguments))
