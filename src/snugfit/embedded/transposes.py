"""A pass for the transposes that PyTorch's converter leaves around 1-D convolutions."""

from dataclasses import replace

import numpy as np

from snugfit.embedded.kernel import Kernel
from snugfit.embedded.kernels.pixels import RESHAPES
from snugfit.embedded.lowering import kernel_or_reason
from snugfit.embedded.network import Array, Layer, Network, Tensor
from snugfit.embedded.plugins import is_built_in
from snugfit.embedded.rewrites import prune


def cancel_transposes(network: Network) -> Network:
    """Makes a reshape of two transposes that undo one another, with only reshapes between them."""
    transposed: dict[Tensor, Layer] = {}  # the transpose whose result has these bytes
    layers = []
    for layer in network.layers:
        if layer.op in ("TRANSPOSE", *RESHAPES) and _is_plain(layer):
            first = transposed.get(layer.operands[0])
            if layer.op != "TRANSPOSE":
                transposed.update(dict.fromkeys(layer.outputs, first) if first else {})
            elif first and _undoes(layer, first):
                layer = Layer("RESHAPE", first.inputs[:1], layer.outputs)
            else:
                transposed[layer.outputs[0]] = layer
        layers.append(layer)
    return prune(replace(network, layers=tuple(layers))) if layers != [*network.layers] else network


def _is_plain(layer: Layer) -> bool:
    """State is left alone, since it may change between the two."""
    if not is_built_in(layer.op) or any(tensor.is_state for tensor in layer.operands):
        return False
    return isinstance(kernel_or_reason(layer), Kernel)


def _undoes(second: Layer, first: Layer) -> bool:
    positions = np.arange(first.operands[0].size, dtype=np.int32)
    moved: Array = positions
    for layer in first, second:
        source, axes = layer.operands[:2]
        assert axes.data is not None
        moved = moved.reshape(source.shape).transpose(axes.data.ravel())
    return is_built_in("RESHAPE") and np.array_equal(moved.ravel(), positions)
