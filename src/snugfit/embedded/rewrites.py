"""The built-in passes. Each is a pure function from a network to one with the same results."""

from collections import Counter
from dataclasses import replace

import numpy as np

from snugfit.embedded.kernels import FOLDINGS, LOWERINGS
from snugfit.embedded.kernels.quantized import activation_range
from snugfit.embedded.kernels.unary import byte_table
from snugfit.embedded.lowering import kernel_or_reason
from snugfit.embedded.network import Array, Layer, Network, Tensor
from snugfit.embedded.plugins import is_built_in
from snugfit.graph import Buffer, Graph, Kind, Op
from snugfit.planner.order import choose_order, searched_order
from snugfit.units import MiB

_MOST_FOLDED = 64 * MiB  # of new constants in all
_MOST_SEARCHED = 256  # layers; more are ordered greedily
_FUSED = "fused_activation_function"
_CLAMPS = "RELU", "RELU6", "RELU_N1_TO_1"
# Others, such as CONCATENATION, have the option too, and ignore it or mean something else by it.
_CLAMPING = {"CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "ADD", "SUB", "MUL"} | {
    "AVERAGE_POOL_2D",
    "MAX_POOL_2D",
}


def prune(network: Network) -> Network:
    """Drops the layers that no output depends on, in this run or through state in a later one."""
    needed, known = set(network.outputs), -1
    while len(needed) > known:
        known = len(needed)
        for layer in reversed(network.layers):
            if needed.intersection(layer.outputs):
                needed.update(layer.operands)
    layers = tuple(layer for layer in network.layers if needed.intersection(layer.outputs))
    return replace(network, layers=layers)


def fold_constants(network: Network) -> Network:
    """Computes now what does not depend on the inputs, such as the arithmetic of shapes."""
    constants: dict[Tensor, Tensor] = {}
    layers, room = [], _MOST_FOLDED
    for layer in network.layers:
        layer = replace(layer, inputs=tuple(it and constants.get(it, it) for it in layer.inputs))
        nbytes = sum(tensor.nbytes for tensor in layer.outputs)
        if nbytes <= room and (arrays := _folded(layer)):
            pairs = zip(layer.outputs, arrays, strict=True)
            constants.update({tensor: replace(tensor, data=array) for tensor, array in pairs})
            room -= nbytes
        else:
            layers.append(layer)
    outputs = tuple(constants.get(tensor, tensor) for tensor in network.outputs)
    return prune(replace(network, layers=tuple(layers), outputs=outputs))


def _folded(layer: Layer) -> list[Array] | None:
    is_users = layer.op in LOWERINGS and not is_built_in(layer.op)
    changes_state = any(tensor.is_state for tensor in layer.outputs)
    if layer.op not in FOLDINGS or layer.flaw or is_users or changes_state:
        return None
    try:
        arrays = FOLDINGS[layer.op](layer)
    except NotImplementedError:
        return None  # it stays, and is refused with all the others
    layouts = [(tensor.shape, tensor.dtype) for tensor in layer.outputs]
    return arrays if [(it.shape, it.dtype.name) for it in arrays or ()] == layouts else None


def fuse_activations(network: Network) -> Network:
    """Makes a layer clamp its own results in place of a ReLU after it, where no bit changes."""
    readers = Counter([*(t for layer in network.layers for t in layer.operands), *network.outputs])
    layers: list[Layer] = []
    makers: dict[Tensor | None, int] = {}
    for layer in network.layers:
        at = makers.get(layer.inputs[0]) if layer.op in _CLAMPS and layer.inputs else None
        if at is not None and readers[layers[at].outputs[0]] == 1 and _can_fuse(layers[at], layer):
            options = {**layers[at].options, _FUSED: layer.op}
            layers[at] = replace(layers[at], outputs=layer.outputs, options=options)
        else:
            makers.update(dict.fromkeys(layer.outputs, len(layers)))
            layers.append(layer)
    return replace(network, layers=tuple(layers))


def _can_fuse(maker: Layer, clamp: Layer) -> bool:
    if maker.op not in _CLAMPING or maker.options.get(_FUSED, "NONE") != "NONE":
        return False
    if not (_is_understood(maker) and _is_understood(clamp)):
        return False
    (before,), (after,) = maker.outputs, clamp.outputs
    if before.dtype == "int16":
        return before.quantization == after.quantization
    if before.dtype != "int8":
        return before.dtype == "float32"
    clamped = np.clip(np.arange(-128, 128), *activation_range(clamp.op, after))
    table = byte_table(clamp)
    return before.quantization == after.quantization and table is not None and all(table == clamped)


def skip_flattens(network: Network) -> Network:
    """Removes the flattening before a dense layer. A dense layer flattens by itself. Given the rows
    of an image, it can take them one by one."""
    sources: dict[Tensor | None, Tensor] = {
        layer.outputs[0]: source
        for layer in network.layers
        if layer.op == "RESHAPE" and _is_understood(layer)
        if (source := layer.operands[0]).quantization == layer.outputs[0].quantization
    }

    def skipping(layer: Layer) -> Layer:
        flattens = layer.op == "FULLY_CONNECTED" and not layer.options.get("keep_num_dims")
        if flattens and is_built_in(layer.op) and layer.inputs and layer.inputs[0] in sources:
            return replace(layer, inputs=(sources[layer.inputs[0]], *layer.inputs[1:]))
        return layer

    return prune(replace(network, layers=tuple(map(skipping, network.layers))))


def reorder(network: Network) -> Network:
    """Runs the branches in the order in which whole tensors take the least memory."""
    made = [tensor for layer in network.layers for tensor in layer.outputs if not tensor.is_state]
    numbers = {tensor: at for at, tensor in enumerate(dict.fromkeys([*network.inputs, *made]))}
    buffers = (
        Buffer(it.nbytes, Kind.OUTPUT if it in network.outputs else Kind.ACTIVATION)
        for it in numbers
    )
    ops = (
        Op(
            layer.op,
            tuple(numbers[tensor] for tensor in layer.operands if tensor in numbers),
            tuple(numbers[tensor] for tensor in layer.outputs if tensor in numbers),
            ordered=any(tensor.is_state for tensor in (*layer.operands, *layer.outputs)),
        )
        for layer in network.layers
    )
    graph = Graph(tuple(buffers), tuple(ops), tuple({numbers[it] for it in network.inputs}))
    order = searched_order(graph) if len(graph.ops) <= _MOST_SEARCHED else choose_order(graph)
    return replace(network, layers=tuple(network.layers[at] for at in order))


def work_in_place(network: Network) -> Network:
    """Lets a result overwrite an operand, item by item or a few rows behind."""
    return replace(network, works_in_place=True)


def stream_rows(network: Network) -> Network:
    """Lets chains of layers run row by row, with only rings of rows between them."""
    return replace(network, streams_rows=True)


def _is_understood(layer: Layer) -> bool:
    return is_built_in(layer.op) and not isinstance(kernel_or_reason(layer), str)
