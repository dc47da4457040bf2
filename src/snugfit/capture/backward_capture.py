"""Records a backward pass, for a step whose gradients are too large to be real tensors.

Autograd's engine runs as ever, with all its hooks, but on placeholders. It takes its dispatch
modes from the thread that starts a pass, so that pass is started under a recorder.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from snugfit._torch import autograd
from snugfit._torch.autograd import sequence_of
from snugfit._torch.dispatch import (
    Args,
    Kwargs,
    OpOverload,
    autocast_inside,
    autocasting,
    no_torch_function,
)
from snugfit._torch.engine_proxy import Pass
from snugfit._torch.tensors import storage_of
from snugfit.capture import barriers
from snugfit.capture.backward_inference import derivative_of
from snugfit.capture.derivatives import Derivative
from snugfit.capture.operators import describe, tensors_among, written
from snugfit.capture.recorder import Recorder
from snugfit.capture.saving import Saver
from snugfit.capture.tape import SyncPoint
from snugfit.capture.tensors import is_ordinary, storage_key
from snugfit.graph import Site


class BackwardCapture(NamedTuple):
    """Marks the derivatives of a step whose backward pass has to be recorded. `handle` gets a pass
    and its leaves."""

    handle: Callable[[Pass, list[Tensor]], Any]


def record_pass(
    run: Pass, saver: Saver, flush: Callable[[SyncPoint], None], all_nodes: bool = False
) -> Any:
    """Records the nodes of the calls on the tape, or `all_nodes`."""
    recorder = _PassRecorder(saver, flush, all_nodes)
    with saver.while_recording(), recorder.recording(), recorder:
        return run()


class _NodeSites:
    def here(self) -> Site:
        derivative = (node := autograd.current_node()) and derivative_of(node)
        return derivative.site if derivative else Site()


class _PassRecorder(Recorder):
    """Records the model's nodes. The user's, before and after them, run eagerly on real data."""

    def __init__(self, saver: Saver, flush: Callable[[SyncPoint], None], all_nodes: bool) -> None:
        super().__init__(saver.tape, _NodeSites(), flush, saver.pack, backward=True)
        self._frees_gradients = not (saver.tape.is_tiled or saver.tape.is_paging)
        self._ours: set[Derivative] = set(saver.tape.derivatives())
        # With no nodes of its own, it is there for a graph that ran eagerly on what are now pages.
        self._takes_all = all_nodes or not self._ours

    def __torch_dispatch__(
        self, op: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        kwargs, node = kwargs or {}, autograd.current_node()
        tensors = tensors_among(args, kwargs)
        with no_torch_function():
            waiting = [tensor for tensor in tensors if self.awaits(tensor)]
            reads_pages = any(map(self._tape.page_of, waiting))  # which would stay in memory
        # Nodes that feed leaves have the highest number; those of an inner pass are new.
        is_late = node is None or sequence_of(node) >= self.origins.first
        is_ours = node and (self._takes_all or derivative_of(node) in self._ours)
        is_ours = is_ours or reads_pages or (waiting and is_late)
        if is_ours or self._changes_an_operand(op, args, kwargs):
            for tensor in tensors:
                barriers.read_elsewhere(tensor, self)
                self._lend_gradient(tensor)
            return super().__torch_dispatch__(op, types, args, kwargs)
        for tensor in waiting:
            self.before_reading(tensor)
        with autocasting(autocast_inside(op)):
            result = op(*args, **kwargs)
        with no_torch_function():
            return self._exposure.note_made(result, tensors) if self._frees_gradients else result

    def _lend_gradient(self, tensor: Tensor) -> None:
        """Lets an untiled plan free a gradient from the user's nodes after its last use."""
        if self._frees_gradients:
            with no_torch_function():
                if is_ordinary(tensor) and self._exposure.is_made(tensor):
                    self._tape.lend(storage_of(tensor))

    def _changes_an_operand(self, op: Any, args: Args, kwargs: Kwargs) -> bool:
        """Returns whether an op writes to what kernels have yet to read, or may read again."""
        if not isinstance(op, OpOverload):
            return False
        with no_torch_function():
            targets = filter(
                is_ordinary, written(describe(op, self._tape.device.type), args, kwargs)
            )
            slots = [self._tape.slots.get(storage_key(target)) for target in targets]
        return any(slot and slot.feeds for slot in slots)
