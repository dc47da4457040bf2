"""Predicts the layouts of a kernel's results with fake tensors, and caches them."""

import logging
import threading
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from itertools import count
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from snugfit._torch import settings
from snugfit._torch.dispatch import FakeTensor, FakeTensorMode, OpOverload
from snugfit._torch.kernels import is_cudnn_enabled, is_deterministic, is_onednn_enabled
from snugfit._torch.patches import temporarily
from snugfit._torch.tensors import storage_key, storage_of, suggest_memory_format
from snugfit.backends import backend_for
from snugfit.capture import cuda_emulation, estimates, families
from snugfit.capture.library_ops import by_name, library_op
from snugfit.capture.meta_kernels import META_KERNELS
from snugfit.capture.operators import describe, leaves, mapped, tensors_among, written
from snugfit.capture.shape_cache import CanonicalShapes
from snugfit.capture.strands import is_dense
from snugfit.capture.tensors import Layout, is_ordinary

_REMEMBERED = 8192  # calls
_TINY = 4096  # elements
# On a CPU these keep their input's memory format, and torch predicts that they do not.
_KEEP_CHANNELS_LAST = {
    "native_group_norm",
    "channel_shuffle",
    "reflection_pad3d",
    "replication_pad3d",
}
_lock = threading.RLock()  # all threads share one fake mode, and torch's flags for modes


class Fresh(NamedTuple):
    layout: Layout
    nbytes: int


class Argument(NamedTuple):
    """A result that is one of the tensors passed in."""

    position: int  # among the tensor arguments


class _Place(NamedTuple):
    position: int  # among the results
    constant: Any


Results = list[Fresh | Argument | None]


@dataclass(slots=True, eq=False)
class Prediction:
    corrections: ClassVar[int] = 0  # how often a kernel has made something else than predicted

    key: int  # equal for calls that cost the same
    results: Results
    nesting: Any  # the results as the op returns them, with a `_Place` for each
    flops: int
    traffic: int
    workspace: int
    family: str = ""
    precision: str = ""
    call: "tuple[OpOverload, Any] | None" = None  # the op and its signature, to run it apart
    part: int | None = None  # if a rule has made it of that call, which of the parts it is

    @property
    def fresh(self) -> list[Fresh]:
        return [result for result in self.results if isinstance(result, Fresh)]

    def correct(self, index: int, actual: Fresh) -> None:
        """Tells the next call of this kind what a result has really been."""
        if self.results[index] != actual:
            self.results[index] = actual
            Prediction.corrections += 1

    def nested(self, results: list[Any]) -> Any:
        return _renest(
            self.nesting, lambda at: results[at.position] if at.constant is None else at.constant
        )


def predict(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Prediction | None:
    """Predicts an op's results; None if they depend on the data, or torch cannot tell them.

    The whole process shares the answer, so it must not be changed.
    """
    return _predicted(*_key(op, args, kwargs))


class Predictor:
    """Predicts for one model, and remembers what that model's kernels have really returned.

    A kernel corrects the `results` of its prediction. Other models never see that, so their plans
    do not depend on what has run before in the process.
    """

    def __init__(self) -> None:
        self._known = lru_cache(_REMEMBERED)(_private_copy)
        # Calls of custom ops whose results have had the predicted types under autocast.
        self.confirmed: set[Hashable] = set()

    def predict(
        self, op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Prediction | None:
        return self._known(*_key(op, args, kwargs))


def _key(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    call = signature_of(args), tuple([(name, signature_of(v)) for name, v in kwargs.items()])
    modes = (
        torch.get_default_dtype(),
        torch.is_grad_enabled(),
        settings.tf32(),
        cuda_emulation.is_on(),
    )
    libraries = is_onednn_enabled(), is_cudnn_enabled()
    return op, call, *modes, torch.get_num_threads(), libraries, is_deterministic()


def _private_copy(*key: Any) -> Prediction | None:
    shared = _predicted(*key)
    return shared and replace(shared, results=list(shared.results))


def arguments(call: Any, make: Callable[[Layout], Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Returns the arguments of a signature, with what `make` returns for each tensor."""
    args, keywords = mapped(make, Layout, _plain(call))
    return args, dict(keywords)


class _Scalar(NamedTuple):
    """Keeps 1, 1.0 and True apart, which promote types differently."""

    kind: type
    value: Any


_AS_THEY_ARE = {type(None), int, str, torch.dtype, torch.device, torch.layout, torch.memory_format}


def signature_of(item: Any) -> Any:
    if (kind := type(item)) is list or kind is tuple:
        return tuple([it if type(it) is int else signature_of(it) for it in item])
    if kind in _AS_THEY_ARE:  # the `isinstance` of a tensor or a generator is slow to say no
        return item
    if kind is bool or kind is float:
        return _Scalar(kind, item)
    if isinstance(item, Tensor):
        return layout._replace(offset=0) if (layout := Layout.of(item)).offset else layout
    if isinstance(item, torch.Generator):
        return None
    return _Scalar(type(item), item) if isinstance(item, float | complex | bool) else item


@lru_cache(_REMEMBERED)
def _predicted(
    op: OpOverload,
    call: Any,
    dtype: torch.dtype,
    grad: bool,
    tf32: tuple[bool, bool],
    emulated: bool,
    *switches: Any,  # only for the cache: layouts and workspace depend on them
) -> Prediction | None:
    args = _plain(call[0])
    try:
        results, nesting = _results(op, call, dtype)
    except Exception:
        # The real kernel will run at once instead, and raise its own error if there is one.
        return None
    name = describe(op, "cpu").name
    if name == "mkldnn_rnn_layer" and grad:
        results[3] = _rnn_workspace(args[0], hidden=args[10])
    if (
        name in _KEEP_CHANNELS_LAST
        and backend_for(cuda_emulation.apparent(args[0].device)).has_onednn
    ):
        results[0] = _in_format_of(args[0], results[0])
    made = [result.layout for result in results if isinstance(result, Fresh)]
    if emulated:
        args, made = mapped(
            lambda t: t._replace(device=cuda_emulation.apparent(t.device)), Layout, (args, made)
        )
    family = families.family(name, args, made)
    read = [item for item in leaves(args) if isinstance(item, Layout)]
    # Numbers such as a temperature or a learning rate change no cost.
    costly = mapped(lambda scalar: scalar.kind is bool and scalar.value, _Scalar, call)
    if known := library_op(op):
        named, costly = by_name(op, args), tuple(read)  # an optimizer's op is told its step
        costly = args if name == "launch" else costly
        flops, workspace = known.flops(named), known.workspace(named)
        family = "product" if flops else family
    else:
        outs = [item for item in leaves(call[1]) if isinstance(item, Layout)]
        flops = estimates.flops(name, args, made or outs or read)
        workspace = estimates.workspace(name, args, made)
    return Prediction(
        key=hash((op, costly)),
        results=results,
        nesting=nesting,
        flops=flops,
        traffic=estimates.traffic(name, read[describe(op, "cpu").ignores_data :], made),
        workspace=workspace,
        family=family,
        precision=families.precision(family, args, tf32),
        call=(op, call),
    )


def _plain(nest: Any) -> Any:
    return mapped(lambda scalar: scalar.value, _Scalar, nest)


def _results(op: OpOverload, call: Any, dtype: torch.dtype) -> tuple[Results, Any]:
    if not (shared := CanonicalShapes.of(op, call)):
        return _run_fake(op, call)
    shapes, small_call = shared

    def grown(small: Fresh) -> Fresh:
        layout = shapes.grown(small.layout)
        return Fresh(layout, layout.span)

    results, nesting = _run_canonical(op, small_call, dtype)
    return list(mapped(grown, Fresh, results)), nesting


@lru_cache(_REMEMBERED)
def _run_canonical(op: OpOverload, call: Any, dtype: torch.dtype) -> tuple[Results, Any]:
    """Runs a canonical call, with the real kernel if it can: fake ones get some strides wrong."""
    largest = max((t.numel for t in leaves(call) if isinstance(t, Layout)), default=0)
    if largest <= _TINY and not describe(op, "cpu").random:
        with suppress(RuntimeError), settings.bare():  # a division by zero, say
            return _run(op, call, _zeros, nullcontext())
    return _run_fake(op, call)


def _zeros(layout: Layout) -> Tensor:
    return layout.on(storage_of(torch.zeros(layout.span, dtype=torch.uint8, device=layout.device)))


def _run_fake(op: OpOverload, call: Any) -> tuple[Results, Any]:
    def fake(layout: Layout) -> Tensor:
        meta = torch.empty_strided(layout.shape, layout.stride, dtype=layout.dtype, device="meta")
        return FakeTensor(_fake_mode(), meta, layout.device)

    with _lock, _quiet():
        return _run(op, call, fake, _fake_mode())


def _run(
    op: OpOverload, call: Any, make: Callable[[Layout], Tensor], mode: AbstractContextManager[Any]
) -> tuple[Results, Any]:
    with torch.inference_mode(False), torch.no_grad():
        args, kwargs = arguments(call, make)
        inputs = tensors_among(args, kwargs)
        changed = written(describe(op, "cpu"), args, kwargs)
        before = [Layout.of(tensor) for tensor in changed]
        with mode:
            returned = META_KERNELS.get(op, op)(*args, **kwargs)
    if before != [Layout.of(tensor) for tensor in changed]:
        raise ValueError("it resizes an argument")
    if not changed and not any(isinstance(result, Tensor) for result in leaves(returned)):
        raise ValueError("it is called only to look at its data")

    results: Results = []
    storages = {storage_key(tensor) for tensor in inputs}
    for result in leaves(returned):
        if not isinstance(result, Tensor):
            results.append(None)
        elif any(result is tensor for tensor in (inputs if op in META_KERNELS else changed)):
            results.append(Argument(next(i for i, t in enumerate(inputs) if t is result)))
        elif storage_key(result) in storages or result.layout != torch.strided:
            raise ValueError("it returns a view or a sparse tensor")
        else:
            results.append(Fresh(Layout.of(result), Layout.of(result).span))
    # Beside its tensors an op may return plain numbers, as flash attention does its lengths.
    indices = count()
    return results, _renest(returned, lambda item: _Place(next(indices), _unless_tensor(item)))


def _unless_tensor(item: Any) -> Any:
    return None if isinstance(item, Tensor) else item


def _renest(nest: Any, function: Callable[[Any], Any]) -> Any:
    """Applies `function` to each item of `nest`. Unlike `mapped`, it keeps lists as lists."""
    if type(nest) in (list, tuple):
        return type(nest)([_renest(item, function) for item in nest])
    return function(nest)


def trimmed(result: Tensor) -> Tensor:
    """Returns a result on a storage of its own size, where the kernel left it on a larger one.

    A mean squared error lies in the buffer of its squares, and cuDNN's RNN returns all weight
    gradients in one buffer.
    """
    has_slack = result.storage_offset() or storage_of(result).nbytes() > 2 * result.nbytes
    return (
        result.clone() if has_slack and is_dense(Layout.of(result)._replace(offset=0)) else result
    )


def observed(result: Tensor) -> Fresh | None:
    return Fresh(Layout.of(result), storage_of(result).nbytes()) if is_ordinary(result) else None


def _in_format_of(source: Layout, result: Any) -> Fresh:
    meta = torch.empty_strided(source.shape, source.stride, device="meta")
    like = torch.empty(
        result.layout.shape, device="meta", memory_format=suggest_memory_format(meta)
    )
    return Fresh(result.layout._replace(stride=like.stride()), result.nbytes)


def _rnn_workspace(sequence: Layout, hidden: int) -> Fresh:
    """Estimates the gates and states that oneDNN saves for all steps; torch predicts none."""
    steps, batch, features = sequence.shape
    per_step = 4 * hidden + 12 * (max(hidden, features) + 16)
    nbytes = 4 * (steps + 1) * batch * per_step + 8 * 4096
    return Fresh(Layout(torch.uint8, (nbytes,), (1,), 0, sequence.device), nbytes)


@cache
def _fake_mode() -> FakeTensorMode:
    mode = FakeTensorMode(allow_fallback_kernels=False)
    mode.cache_enabled = False  # it grows without bound, and ours is in front of it
    return mode


def _quiet() -> AbstractContextManager[None]:
    """Silences the traceback that fake tensors log for every op that they cannot do."""
    logger = logging.getLogger("torch._subclasses.fake_tensor")
    return temporarily(logger, "disabled", True)
