"""Describes all that a plan depends on, far more cheaply than building the graph would.

Values are numbered as they first appear, so two steps that do the same have the same signature,
and a plan for one of them can be bound to the other's values.
"""

from bisect import bisect
from collections.abc import Iterable, Mapping
from copy import copy
from operator import le
from typing import Any, NamedTuple

from snugfit.capture.derivatives import Derivative, Leaf, Target
from snugfit.capture.formulas import Formula
from snugfit.capture.kernel import Kernel
from snugfit.capture.prediction import Prediction
from snugfit.capture.program import Measurement, PlanRequest
from snugfit.capture.tape import Tape
from snugfit.capture.tile_kernel import TileKernel
from snugfit.capture.values import Value


class Mark(NamedTuple):
    """How far a signature has been written."""

    structure: int = 0
    sizes: int = 0
    values: int = 0


class Description(NamedTuple):
    """A signature as plain data. A plan still holds if some of the `sizes` become smaller."""

    structure: list[Any]
    sizes: list[int]

    def covers(self, part: "Description", start: Mark, exactly: bool) -> bool:
        """Returns whether `part` is a beginning of this, given that it is so up to `start`."""
        structure, sizes = part.structure[start.structure :], part.sizes[start.sizes :]
        if structure != self.structure[start.structure : len(part.structure)]:
            return False
        limits = self.sizes[start.sizes : len(part.sizes)]
        return sizes == limits or (not exactly and all(map(le, sizes, limits)))


class TapeSignature:
    """Starts with the pages. Then come the kernels, in order, and at last the request."""

    def __init__(self, tape: Tape, measured: Mapping[int, Measurement]) -> None:
        self._tape, self._measured = tape, measured
        self.description = Description([], [])
        self.numbers: dict[Value, int] = {}
        self.values: list[Value] = []
        self.kernels: list[Kernel] = []
        self._storages: dict[int, int] = {}  # the numbers of the user's, by key
        self.description.structure.append(self._all(slot.value for slot in tape.pages()))
        self.marks = [self._mark()]  # before each kernel, and after the last

    def fork(self) -> "TapeSignature":
        twin = copy(self)
        for name in "numbers", "values", "kernels", "marks", "_storages":
            setattr(twin, name, copy(getattr(self, name)))
        twin.description = Description(*map(copy, self.description))
        return twin

    def add_kernel(self, kernel: Kernel) -> None:
        prediction, name, number = kernel.prediction, kernel.operator.name, self._number
        row: list[Any] = [
            name,
            kernel.done,
            kernel.replayable,
            len(kernel.reads),
            *map(number, kernel.reads),
        ]
        row += [value and number(value) for value in kernel.results]
        row += [(number(it.old), number(it.new), it.snapshot) for it in kernel.changes]
        if isinstance(kernel, TileKernel):
            row += kernel.access, self._all(ref.value for ref in kernel.args)
        elif "convolution" in name or "rnn" in name:
            row.append(prediction.key)  # smaller tensors may get an algorithm with more workspace
        self.description.structure.append(row)
        self.description.sizes.extend((self._workspace(prediction), prediction.traffic))
        self.kernels.append(kernel)
        self.marks.append(self._mark())

    def add_request(self, request: PlanRequest) -> None:
        tape, (structure, sizes) = self._tape, self.description
        if point := request.sync_point:
            outputs = (slot.value for slot in point.materialize)
            structure += self._all(point.reads), self._all(outputs)
            sizes.append(point.workspace)
        self._add_backward(request)
        for slot in tape.slots.values():
            if not slot.value.external and ((is_visible := slot.visible) or slot.saves):
                structure.append((self._number(slot.value), slot.saves, is_visible, slot.is_page))
        sources = tape.guards.snapshots | tape.reclaimed
        for values in request.pinned, sources:
            structure.append({self.numbers.get(value) for value in values})
        sizes.append(tape.bytes_of_old_versions())
        structure.append((request.already_run, request.keep_graph, bool(request.trace_backward)))

    def _add_backward(self, request: PlanRequest) -> None:
        (structure, sizes), nodes = self.description, request.backward
        targets: dict[Target, Any] = {node: at for at, node in enumerate(nodes)}
        sequences = sorted(node.sequence for node in nodes)

        def described(target: Target) -> Any:
            if isinstance(target, Leaf):
                traits = target.has_gradient, self._tape.pages_gradient(target.tensor())
                return targets.setdefault(target, (len(targets), *traits))
            return targets.setdefault(target, (len(targets), bisect(sequences, target.sequence)))

        for node in nodes:
            row: list[Any] = [node.name, len(node.formula.made)]
            sizes += node.formula.made
            sizes.append(self._workspace(node.formula))
            for target, port, _, nbytes, *source in node.flows:
                row += targets[target] if target in targets else described(target), port, source
                sizes.append(nbytes)
            if node.saves:
                row.append(self._all(it.slot.value for it in node.saved() if it.slot))
            if node.exposed:
                row.append(self._seeds(node, request))
            structure.append(row)

    def _seeds(self, node: Derivative, request: PlanRequest) -> list[Any]:
        self.description.sizes.extend(seed.nbytes for seed in node.exposed.values())
        return [(at, it.scalar, (node, at) in request.deferred) for at, it in node.exposed.items()]

    def _workspace(self, work: Prediction | Formula) -> int:
        known = self._measured.get(work.key)
        return max(work.workspace, known.workspace or 0) if known else work.workspace

    def _all(self, values: Iterable[Value]) -> tuple[int, ...]:
        return tuple(map(self._number, values))

    def _number(self, value: Value) -> int:
        if (number := self.numbers.get(value)) is not None:
            return number
        if value.external:
            state: Any = self._storages.setdefault(value.key, len(self._storages)), value.outdated
        else:
            tier, blocks = value.copy and value.copy.tier, value.blocks
            layouts = value.relaid, value.actual, blocks and (blocks.tier, blocks.bytes_to_gather)
            state = value.storage is not None, tier, value.gone, layouts
        self.description.structure.append((value.kind, state))
        self.description.sizes.append(self._tape.counted(value))
        number = self.numbers[value] = len(self.values)
        self.values.append(value)
        return number

    def _mark(self) -> Mark:
        structure, sizes = self.description
        return Mark(len(structure), len(sizes), len(self.values))
