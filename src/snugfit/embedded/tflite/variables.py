"""Turns resource variables into state tensors, so that no handle or initializer is left."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from snugfit.embedded.kernels import FOLDINGS
from snugfit.embedded.network import Layer, Tensor
from snugfit.embedded.tflite.limits import NAME_LENGTH, TENSOR_BYTES
from snugfit.embedded.tflite.records import CALLS, damaged
from snugfit.embedded.tflite.tensors import called, flawed, reset_value

_Key = tuple[str, str]  # a variable's container and shared name
_Handles = Mapping[Tensor | None, _Key]

RESOLVED = {"VAR_HANDLE", "CALL_ONCE"}  # no layer is left of these
_READ, _ASSIGN = "READ_VARIABLE", "ASSIGN_VARIABLE"
_CALLS = {*CALLS, "CALL", "STABLEHLO_WHILE"}


def resolve_variables(
    layers: Sequence[Layer], initializers: Mapping[int, Sequence[Layer]]
) -> tuple[Layer, ...]:
    handles = _handles(layers)
    states = _states(layers, handles, initializers)
    resolved = []
    for layer in layers:
        if access := _access(layer, handles):
            state, value = (states[access[0]],), (access[1],)
            ends = (state, value) if layer.op == _READ else (value, state)
            resolved.append(Layer(layer.op, *ends))
        elif states and (layer.op in _CALLS or any(it in handles for it in layer.operands)):
            # It may write any variable, so it is not pruned while one is in use.
            resolved.append(replace(layer, outputs=(*layer.outputs, *states.values())))
        elif layer.op not in RESOLVED:
            resolved.append(layer)
    return tuple(resolved)


def _handles(layers: Sequence[Layer]) -> _Handles:
    return {
        handle: (layer.options.get("container", ""), layer.options.get("shared_name", ""))
        for layer in layers
        if layer.op == "VAR_HANDLE"
        for handle in layer.outputs
    }


def _access(layer: Layer, handles: _Handles) -> tuple[_Key, Tensor] | None:
    """Returns the variable that a layer reads or assigns, and the value."""
    if layer.op not in (_READ, _ASSIGN):
        return None
    counts = len(layer.inputs), len(layer.operands), len(layer.outputs)
    if counts != ((1, 1, 1) if layer.op == _READ else (2, 2, 0)):
        raise damaged(f"{layer.op} has {counts[1]} inputs and {counts[2]} outputs")
    handle, value = (*layer.operands, *layer.outputs)
    if handle not in handles:
        raise damaged(f"{layer.op} has a handle that no VAR_HANDLE makes")
    return handles[handle], value


def _states(
    layers: Sequence[Layer], handles: _Handles, initializers: Mapping[int, Sequence[Layer]]
) -> dict[_Key, Tensor]:
    pending, firsts = dict(initializers), dict[_Key, Tensor]()
    values: dict[_Key, list[Tensor]] = defaultdict(list)
    # TFLite Micro takes a variable's zero point from the first value that is assigned to it.
    for layer in sorted(layers, key=lambda layer: layer.op == _READ):
        if access := _access(layer, handles):
            values[access[0]].append(access[1])
    is_late = False
    for layer in layers:
        is_late |= layer.op in (_READ, _ASSIGN)
        if layer.op == "CALL_ONCE":
            if (number := layer.options.get("init_subgraph_index", 0)) not in initializers:
                raise damaged("CALL_ONCE names no subgraph but the first")
            if is_late:
                raise damaged("CALL_ONCE comes after a variable is used")
            firsts |= _assigned(pending.pop(number, ()), TENSOR_BYTES // len(initializers))
    return {key: _state(key[1], used, firsts.get(key)) for key, used in values.items()}


def _state(name: str, values: Sequence[Tensor], first: Tensor | None) -> Tensor:
    like, name = values[0], name[:NAME_LENGTH]
    state = Tensor(name, like.shape, like.dtype, like.quantization)
    for other in filter(None, (*values, first)):
        if other.flaw:
            return flawed(state, other.flaw)
        if (other.size, other.dtype) != (like.size, like.dtype) or not like.size:
            layouts = f"{like.layout} and as {other.layout}"
            return flawed(state, f"{called(name, 'variable')} is used as {layouts}")
    if first is None:
        return replace(state, initial=reset_value(state))
    if first.data is None:
        return flawed(state, f"the first value of {called(name, 'variable')} is not a constant")
    return replace(state, initial=first.data.reshape(like.shape))


def _assigned(layers: Sequence[Layer], most_bytes: int) -> dict[_Key, Tensor]:
    """Returns what an initializer leaves in each variable. It has `data` if that could be worked
    out."""
    handles, assigned, known = _handles(layers), {}, dict[Tensor, Tensor]()
    for layer in layers:
        layer = replace(layer, inputs=tuple(it and known.get(it, it) for it in layer.inputs))
        if access := _access(layer, handles):
            if layer.op == _ASSIGN:
                assigned[access[0]] = access[1]
        elif not layer.flaw:
            most_bytes -= sum(it.nbytes for it in layer.outputs)
            known |= folded(layer) if most_bytes >= 0 else {}
    return assigned


def folded(layer: Layer) -> dict[Tensor, Tensor]:
    """Returns a layer's results as constants, if they are."""
    with suppress(NotImplementedError):
        if layer.op in FOLDINGS and (arrays := FOLDINGS[layer.op](layer)):
            pairs = zip(layer.outputs, arrays, strict=True)
            return {tensor: replace(tensor, data=array) for tensor, array in pairs}
    return {}
