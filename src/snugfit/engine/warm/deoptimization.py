"""Puts what a warm step has done so far on the tape, as if it had been recorded and then run.

From there on it is an ordinary step: its ops so far have run within a proved plan, and each of
them can be replayed.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from snugfit._torch import autograd, settings
from snugfit._torch.dispatch import no_autocast, no_torch_function
from snugfit._torch.modes import without_modes
from snugfit._torch.tensors import storage_of
from snugfit.capture.backward_inference import Origins
from snugfit.capture.call import Nodes, infer_backward
from snugfit.capture.guards import Guard
from snugfit.capture.kernel import Change, Kernel
from snugfit.capture.op_log import Watch
from snugfit.capture.operands import references
from snugfit.capture.operators import describe, leaves
from snugfit.capture.prediction import observed
from snugfit.capture.regions import region_of
from snugfit.capture.saving import Saver
from snugfit.capture.tensors import Layout
from snugfit.capture.values import Ref, Saved, Value
from snugfit.engine.warm import extension
from snugfit.engine.warm.recording import NONE, RecordedOp
from snugfit.engine.warm.step import WarmStep
from snugfit.graph import Kind, Site


class Restored(NamedTuple):
    """What a recorder would know by now, besides what is on the tape."""

    origins: dict[int, Site]  # of autograd nodes, by sequence number
    foreign: set[int]  # nodes whose saved tensors the model itself may have packed
    watched: list[tuple[Ref, bool]]  # shared memory, and whether it is to be copied
    outputs: list[Tensor]  # if the call has returned: placeholders with their autograd nodes


def restore(step: WarmStep, saver: Saver) -> Restored:
    """Stops and closes the step."""
    with without_modes(), torch.inference_mode(False), no_torch_function(), no_autocast():
        step.stop()
        try:
            return _Restorer(step, saver).run()
        finally:
            step.close()


def restore_with_backward(step: WarmStep, saver: Saver, is_between_nodes: bool) -> Nodes:
    """Restores a step whose call has returned, and infers what is left of its backward pass."""
    first, restored = step.native.first_sequence, restore(step, saver)
    running = None if is_between_nodes else autograd.current_node()
    locked = {autograd.sequence_of(running)} if running else set()  # a call would wait for ever
    with without_modes(), torch.inference_mode(False):
        unwrap = extension.load().recorded
        return infer_backward(
            saver, restored.outputs, Origins(first, restored.origins, locked), unwrap
        )


class _Restorer:
    def __init__(self, step: WarmStep, saver: Saver) -> None:
        self._step, self._saver, self._tape = step, saver, saver.tape
        self._export = extension.load().Export(step.native, not step.has_returned)
        self._values: dict[int, Value] = {}  # by buffer
        self._operands: dict[int, list[Any]] = {}  # by op
        self._origins: dict[int, Site] = {}

    def run(self) -> Restored:
        step, export = self._step, self._export
        for index, op in enumerate(step.trace.recording.ops[: step.native.logged]):
            if op.kernel:
                self._add_kernel(index, op)
            else:
                self._changes(index, op, Site())
        for buffer, value in self._values.items():
            if cell := step.cells.get(buffer):
                value.storage, value.copy = cell.storage, cell.copy
            if (data := step.native.take(buffer)) is not None:
                value.storage = storage_of(data)
        export.repack(self._saved)
        for tensor in () if step.has_returned else export.visible():
            self._tape.track(tensor)
        last = max(self._origins, default=step.native.first_sequence)
        foreign = set(range(last, autograd.next_sequence())) if step.native.lacks_save() else set()
        return Restored(self._origins, foreign, self._replace_changed(), export.outputs())

    def _add_kernel(self, index: int, op: RecordedOp) -> None:
        tape, facts = self._tape, op.kernel
        assert facts
        args, kwargs = self._export.arguments(index)
        operator, results = describe(op.op, tape.device.type), self._export.results(index)
        with settings.applied(facts.settings):
            prediction = tape.predictor.predict(op.op, args, kwargs)
        prediction = prediction or replace(facts.prediction, results=[*facts.prediction.results])
        refs, keywords, reads = references(tape, operator, args, kwargs)
        self._operands[index] = [
            item for item in leaves([refs, *keywords.values()]) if isinstance(item, Ref | Layout)
        ]
        sequence = self._step.native.first_sequence + facts.sequence
        self._origins.setdefault(sequence, facts.site)
        kernel = Kernel(
            *(op.op, operator, prediction, refs, keywords, reads, facts.site, facts.settings),
            *(True, facts.generator, sequence),
            draw=self._step.draws.get(index),
            done=True,
            paging=tape.is_paging,
        )
        tensors = [item for item in leaves([args, *kwargs.values()]) if isinstance(item, Tensor)]
        for slot in map(tape.slot_of, tensors[operator.ignores_data :]):
            slot.read = slot.feeds = True
        kernel.changes = self._changes(index, op, facts.site)
        kernel.results = [None] * len(op.results)
        for at, result in enumerate(results):
            if result is not None and (fresh := observed(result)):
                prediction.results[at] = fresh
                value = Value(fresh.nbytes, Kind.ACTIVATION, fresh.layout, facts.site)
                kernel.results[at] = self._values[op.results[at]] = value
                tape.add_placeholder(result, value)
        tape.kernels.append(kernel)

    def _changes(self, index: int, op: RecordedOp, site: Site) -> list[Change]:
        changes = []
        for operand, buffer, _ in op.changes:
            slot = self._tape.slot_of(self._export.operand(index, operand))
            changes.append(change := self._tape.overwrite(slot, site))
            if buffer != NONE:
                self._values[buffer] = change.new
                continue
            snapshot = self._export.snapshot(index, operand)
            change.snapshot, change.old.gone = snapshot is not None, snapshot is None
            change.old.storage = None if snapshot is None else storage_of(snapshot)
            change.new.storage = slot.storage
        return changes

    def _saved(self, tensor: Tensor, version: int) -> Saved:
        saved = self._saver.pack(tensor)
        saved.version = version
        return saved

    def _replace_changed(self) -> list[tuple[Ref, bool]]:
        """Gives kernels the copies of what has changed. Returns what is shared, of the rest."""
        changed, watched = [], []
        for number, (index, operand, has_changed, copy) in enumerate(self._export.guards()):
            ref, watch = (
                self._operands[index][operand],
                self._step.trace.recording.ops[index].operands[operand].watch,
            )
            if has_changed:
                changed.append(
                    guard := Guard(ref.value, region_of(ref.layout), ref.value.storage, False)
                )
                stored = self._step.stored_copies.get(number)
                guard.copy = stored if copy is None else guard.copy_on(storage_of(copy))
            elif watch and not ref.value.gone:
                watched.append((ref, watch >= Watch.COPY))
        self._tape.guards.replace(changed)
        return watched
