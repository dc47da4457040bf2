"""Records a backward pass, for a step whose gradients are too large to be real tensors.

Autograd's engine runs as ever, with all its hooks, but on placeholders. It takes its dispatch modes
from the thread that starts a pass. So while a tiled step is alive, a proxy stands in for the engine
and starts that step's passes under a recorder. Other passes go straight through.
"""

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.autograd import Variable

from snugfit.capture import barriers, engine
from snugfit.capture.derivatives import Derivative
from snugfit.capture.operators import leaves
from snugfit.capture.recorder import Args, Kwargs, Recorder
from snugfit.capture.rehearsal import derivative_of
from snugfit.capture.saving import Saver
from snugfit.capture.tape import Demand
from snugfit.graph import Site

_ENGINE = Variable._execution_engine
Pass = Callable[[], Any]


class Takeover:
    """Lives on the derivatives of a step. `handle` gets a pass, its leaves, and whether it is to
    build a graph of its own."""

    _alive: ClassVar["weakref.WeakSet[Takeover]"] = weakref.WeakSet()

    def __init__(self, handle: Callable[[Pass, list[Tensor], bool], Any]) -> None:
        self.handle = handle
        self._alive.add(self)
        Variable._execution_engine = _Proxy()  # type: ignore[assignment]
        weakref.finalize(self, Takeover._step_back).atexit = False

    @staticmethod
    def _step_back() -> None:
        if not list(Takeover._alive):
            Variable._execution_engine = _ENGINE


class _Proxy:
    def __getattr__(self, name: str) -> Any:
        return getattr(_ENGINE, name)

    def run_backward(self, roots: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
        run: Pass = partial(_ENGINE.run_backward, roots, *args, **kwargs)
        if not barriers.recording():
            creates_graph = kwargs.get("create_graph", len(args) > 2 and args[2])
            takeovers, found = _reachable(roots)
            for takeover in takeovers:
                run = partial(takeover.handle, run, found, creates_graph)
        return run()


def _reachable(roots: Sequence[Any]) -> tuple[set[Takeover], list[Tensor]]:
    with torch._C.DisableTorchFunction():
        stack: list[Any] = [
            root.grad_fn if isinstance(root, Tensor) else root.node for root in roots
        ]
    seen: set[Any] = {None}
    takeovers, found = set(), []
    while stack:
        if (node := stack.pop()) not in seen:
            seen.add(node)
            stack += [target for target, _ in node.next_functions]
            if (derivative := derivative_of(node)) and derivative.takeover:
                takeovers.add(derivative.takeover)
            if isinstance(leaf := getattr(node, "variable", None), Tensor):
                found.append(leaf)
    return takeovers, found


def record_pass(run: Pass, saver: Saver, catch_up: Callable[[Demand], None]) -> Any:
    saver.recording = True
    try:
        recorder = _PassRecorder(saver, catch_up)
        with torch.autograd.set_multithreading_enabled(False), recorder.recording():
            return run()
    finally:
        saver.recording = False


class _NodeSites:
    def here(self) -> Site:
        derivative = (node := engine.current_node()) and derivative_of(node)
        return derivative.site if derivative else Site()


class _PassRecorder(Recorder):
    """The user's own nodes, before and after the model's, run at once and on real tensors."""

    def __init__(self, saver: Saver, catch_up: Callable[[Demand], None]) -> None:
        super().__init__(saver.tape, _NodeSites(), catch_up, saver.pack, backward=True)
        self._ours: set[Derivative] = set(saver.tape.derivatives())

    def __torch_dispatch__(
        self, op: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        kwargs, node = kwargs or {}, engine.current_node()
        tensors = [item for item in leaves([args, *kwargs.values()]) if isinstance(item, Tensor)]
        with torch._C.DisableTorchFunction():
            waiting = [tensor for tensor in tensors if self.awaits(tensor)]
        # Nodes that feed leaves have the highest number; those of an inner pass are new.
        is_late = node is None or node._sequence_nr() >= self.first_sequence
        if (node and derivative_of(node) in self._ours) or (waiting and is_late):
            for tensor in tensors:
                barriers.read_elsewhere(tensor, self)
            return super().__torch_dispatch__(op, types, args, kwargs)
        for tensor in waiting:
            self.before_reading(tensor)
        return op(*args, **kwargs)
