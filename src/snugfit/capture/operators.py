"""What an operator's schema and tags say about how it can be recorded."""

from collections.abc import Callable
from contextlib import ExitStack
from enum import Enum, auto
from functools import cache
from typing import Any, NamedTuple

import torch

from snugfit._torch.dispatch import (
    DispatchKey,
    OpOverload,
    call_kernel,
    callers_state,
    excluding,
    has_kernel_for,
    is_registered,
    schema_of,
)
from snugfit.capture import cuda_emulation
from snugfit.capture.library_ops import library_op
from snugfit.capture.recurrent import Network


class Treatment(Enum):
    COMPOSITE = auto()  # stands for other ops; seen only where autograd is switched off
    METADATA = auto()  # touches no data, so it runs on the placeholders themselves
    KERNEL = auto()  # can run later
    OPAQUE = auto()  # may do anything with its tensors, so it runs at once on real ones


class Operator(NamedTuple):
    name: str
    treatment: Treatment
    writes: tuple[tuple[int, str], ...]  # the positions and names of the arguments that it changes
    random: bool
    replayable: bool
    ignores_data: bool  # uses only the shape and type of its first argument


_NESTS = frozenset((list, tuple))
NUMBERS = frozenset((int, float, bool, type(None)))  # and None: the usual items beside tensors
_UNDECLARED_METADATA = {
    *("_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "is_same_size", "is_pinned"),
    *("_has_same_storage_numel", "sym_size", "sym_stride", "sym_numel", "sym_storage_offset"),
}
_CHANGES_STORAGE = {"resize_", "resize_as_", "set_", "_resize_output_", "record_stream"}
# These update running statistics, and their schemas do not say so.
_BATCH_NORMS = {"native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm"}
_RUNNING_STATISTICS = ((3, "running_mean"), (4, "running_var"))
# The first repoints its arguments, C++ keeps the result of the second for the whole process, and
# that of the third has no memory.
_UNDECLARED_EFFECTS = {
    *("_cudnn_rnn_flatten_weight", "_cudnn_init_dropout_state", "_efficientzerotensor"),
}
# These keep random state outside any generator, or use up the reserve of their forward op.
_HIDDEN_STATE = {"_cudnn_rnn", "miopen_rnn", "_cudnn_rnn_backward", "miopen_rnn_backward"}
_SHAPED_LIKE = {
    *(f"{name}_like" for name in ("empty", "zeros", "ones", "full", "rand", "randn", "randint")),
    *(f"new_{name}" for name in ("empty", "empty_strided", "zeros", "ones", "full")),
}


def describe(op: OpOverload, device_type: str) -> Operator:
    return _described(op, cuda_emulation.apparent_type(device_type))


@cache
def _described(op: OpOverload, device_type: str) -> Operator:
    name = schema_of(op).name.split("::")[1]
    arguments = enumerate(schema_of(op).arguments)
    writes = tuple((i, a.name) for i, a in arguments if a.alias_info and a.alias_info.is_write)
    if known := library_op(op):
        writes = tuple(write for write in writes if write[1] not in known.only_reads)
        return Operator(name, Treatment.KERNEL, writes, False, True, ignores_data=False)
    built_in = op.namespace == "aten"
    return Operator(
        name,
        _treatment(op, name, device_type),
        _RUNNING_STATISTICS if name in _BATCH_NORMS and not writes else writes,
        random=torch.Tag.nondeterministic_seeded in op.tags or not built_in,
        replayable=built_in and name not in _HIDDEN_STATE,
        ignores_data=built_in and name in _SHAPED_LIKE,
    )


def _treatment(op: OpOverload, name: str, device_type: str) -> Treatment:
    def has_kernel(key: str) -> bool:
        return has_kernel_for(op.name(), key)

    if not is_registered(op.name()):  # TorchScript's questions about shapes
        return Treatment.METADATA
    own = (device_type.upper(), "CompositeExplicitAutograd")
    if has_kernel("CompositeImplicitAutograd") and not any(map(has_kernel, own)):
        return Treatment.COMPOSITE
    if op.namespace != "aten":
        # A custom op that passes torch's own conformance checks, and returns all its results.
        promises = torch.Tag.pt2_compliant_tag in op.tags and "c10d" not in op.namespace
        pure = not schema_of(op).is_mutable and not op.is_view and bool(schema_of(op).returns)
        return Treatment.KERNEL if promises and pure else Treatment.OPAQUE
    if name in _CHANGES_STORAGE or name in _UNDECLARED_EFFECTS:
        return Treatment.OPAQUE
    if op.is_view or torch.Tag.inplace_view in op.tags or name in _UNDECLARED_METADATA:
        return Treatment.METADATA
    return Treatment.KERNEL


def without_out(op: Any) -> OpOverload | None:
    """Returns the overload that makes the tensor which this one is given as its only `out`."""
    return _without_out(op) if isinstance(op, OpOverload) and op.namespace == "aten" else None


@cache
def _without_out(op: OpOverload) -> OpOverload | None:
    def inputs(overload: OpOverload) -> list[tuple[str, str]]:
        return [(a.name, str(a.type)) for a in schema_of(overload).arguments if not a.is_out]

    if sum(argument.is_out for argument in schema_of(op).arguments) != 1:
        return None
    others = (getattr(op.overloadpacket, name) for name in op.overloadpacket.overloads())
    plain = (it for it in others if is_registered(it.name()) and not schema_of(it).is_mutable)
    return next((it for it in plain if inputs(it) == inputs(op)), None)


def is_replayable(operator: Operator, args: tuple[Any, ...]) -> bool:
    """Returns whether this call of an op gives the same results when it runs again."""
    if operator.name == "_cudnn_rnn":
        return not Network(*args[6:15]).has_dropout
    return operator.replayable


def decompose(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Calls the C++ composite; torch's Python decompositions round differently."""
    with ExitStack() as stack:
        if torch.is_inference_mode_enabled():
            # A dispatch mode runs with autocast off. Inner ops need it, unless it cast this one.
            stack.enter_context(callers_state())
            for key in DispatchKey.AutocastCPU, DispatchKey.AutocastCUDA:
                if has_kernel_for(op.name(), key):
                    stack.enter_context(excluding(key, True))
        return call_kernel(op, DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def written(operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    if not operator.writes or (operator.writes is _RUNNING_STATISTICS and not args[5]):
        return []
    found = [args[i] if i < len(args) else kwargs.get(name) for i, name in operator.writes]
    return [item for item in leaves(found) if item is not None]


def leaves(nest: Any) -> list[Any]:
    """Returns the items of an op's arguments or results. Named tuples count as items."""
    if type(nest) not in _NESTS:
        return [nest]
    found = []
    for item in nest:
        if type(item) in _NESTS:
            found += leaves(item)
        else:
            found.append(item)
    return found


def tensors_among(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[torch.Tensor]:
    items = leaves([args, *kwargs.values()] if kwargs else args)
    return [item for item in items if type(item) not in NUMBERS and isinstance(item, torch.Tensor)]


def mapped(function: Callable[[Any], Any], kind: type, nest: Any) -> Any:
    """Applies `function` to the items of one kind in `nest`. Lists become tuples, to hash."""
    if type(nest) not in _NESTS:
        return function(nest) if isinstance(nest, kind) else nest
    found = []
    for item in nest:
        if type(item) in _NESTS:
            item = mapped(function, kind, item)
        elif type(item) not in NUMBERS and isinstance(item, kind):
            item = function(item)
        found.append(item)
    return tuple(found)
