"""Captures one call: records its forward pass, then infers the shapes of its backward pass."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from snugfit._torch import profiling
from snugfit._torch.dispatch import no_autocast, no_torch_function
from snugfit.capture.backward_inference import BackwardInference, Node, Origins
from snugfit.capture.derivatives import Derivative
from snugfit.capture.op_log import OpLog
from snugfit.capture.recorder import Recorder, Warm
from snugfit.capture.saving import Saver, keep_attributes
from snugfit.capture.sites import Sites
from snugfit.capture.tape import SyncPoint, Tape
from snugfit.capture.tensors import is_ordinary, tensors_in
from snugfit.garbage_collector import fewer_collections

Nodes = list[tuple[Node, Derivative]]


def capture(
    function: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    saver: Saver,
    sites: Sites,
    flush: Callable[[SyncPoint], None],
) -> tuple[Any, Nodes]:
    """Returns the function's result, made of placeholders, and its new autograd nodes."""
    recorder = Recorder(saver.tape, sites, flush, saver.pack)
    with recording(recorder, saver):
        result = record(partial(function, *args, **kwargs), recorder, saver)
    return result, infer_backward(saver, results_with_graphs(result, saver.tape), recorder.origins)


@contextmanager
def recording(recorder: Recorder, saver: Saver, log: OpLog | None = None) -> Iterator[None]:
    """Spans one call, within which `record` may be used any number of times."""
    with saver.while_recording(log):
        recorder.watch_earlier_calls()
        with recorder.recording():
            yield


def record(
    function: Callable[[], Any], recorder: Recorder, saver: Saver | None, warm: Warm | None = None
) -> Any:
    """Calls the function under the recorder, which with `warm` stands by for as long as it can.
    With no `saver`, the saved-tensor hooks stay as they are."""
    hooks = warm or saver
    with (
        recorder,
        saved_tensors_hooks(hooks.pack, hooks.unpack) if hooks else nullcontext(),
        warm.following() if warm else nullcontext(),
    ):
        result = function()
        if warm and warm.is_following:
            warm.finish(result)
        return result


def results_with_graphs(result: Any, tape: Tape) -> list[Tensor]:
    """Returns the tensors that a backward pass can start from: those returned or kept by a hook."""
    with no_torch_function():
        returned = list(tensors_in(result))
        for tensor in returned:
            if type(tensor) is not Tensor and is_ordinary(tensor):
                tape.track(tensor)
        if not (torch.is_grad_enabled() or any(tensor.requires_grad for tensor in returned)):
            return []  # autocast's cached weights have nodes even then
    return returned + [tensor for slot in tape.visible() for tensor in slot.placeholders()]


def infer_backward(
    saver: Saver,
    roots: Iterable[Tensor],
    origins: Origins,
    unwrap: Callable[[Any], Any] = lambda packed: packed,
) -> Nodes:
    """Returns the autograd nodes of a call, with what each will need and make."""
    tape = saver.tape
    with (
        fewer_collections(),
        saver.while_recording(infers=True),
        no_torch_function(),
        no_autocast(),
        profiling.hidden(),
    ):
        nodes = BackwardInference(tape.formulas, origins, unwrap).infer(roots)
    for node, _ in nodes:
        keep_attributes(node)
    tape.add_derivatives([derivative for _, derivative in nodes])
    return nodes
