"""Replaces ops that call subgraphs by the layers of those, so that a network has one fixed order.

A WHILE is unrolled. An IF runs both branches and selects the results, unless its condition is
constant. What cannot be replaced stays, and is refused if an output needs it.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from snugfit.embedded.kernels import LOWERINGS
from snugfit.embedded.network import Layer, Network, Tensor
from snugfit.embedded.tflite.limits import Total
from snugfit.embedded.tflite.records import CALLS
from snugfit.embedded.tflite.variables import folded

_DEEPEST = 8  # calls within one another
_MOST_KNOWN = 64  # items of a tensor that is worked out here, in case a condition needs it


class _StaysError(Exception):
    """An op cannot be replaced."""


def inlined(layers: Sequence[Layer], subgraphs: Mapping[int, Network]) -> list[Layer]:
    if not any(layer.op in CALLS for layer in layers):
        return list(layers)
    inliner = _Inliner(subgraphs, len(layers))
    handles: dict[Tensor, Tensor] = {}
    for stored in layers:
        layer = replace(stored, inputs=tuple(it and handles.get(it, it) for it in stored.inputs))
        before = len(inliner.layers)
        try:
            results = inliner.add(layer, 0)
        except _StaysError:
            inliner.layers[before:] = [layer]
        else:
            handles.update(zip(layer.outputs, results, strict=True))
    return inliner.layers


class _Inliner:
    def __init__(self, subgraphs: Mapping[int, Network], ops: int) -> None:
        self.layers: list[Layer] = []
        self._subgraphs = subgraphs
        self._known: dict[Tensor, Tensor] = {}  # as constants
        self._spent = Counter({Total.OPS: ops})

    def add(self, layer: Layer, depth: int) -> Sequence[Tensor]:
        """Adds a layer, or those that it stands for, and returns what has its results."""
        if layer.op not in CALLS or layer.op in LOWERINGS:  # a user may have a kernel for it
            self._append(layer)
            return layer.outputs
        graphs = [self._subgraphs.get(layer.options.get(it, 0)) for it in CALLS[layer.op]]
        found = [it for it in graphs if it]
        if depth >= _DEEPEST or len(found) < len(graphs) or None in layer.inputs:
            raise _StaysError
        if layer.op == "IF":
            results = self._branch(layer.operands, found, depth + 1)
        elif layer.op == "WHILE":
            results = self._loop(layer.operands, found[0], found[1], depth + 1)
        else:
            results = self._call(found[0], layer.operands, depth + 1)
        if len(results) != len(layer.outputs) or any(it.is_state for it in layer.outputs):
            raise _StaysError
        pairs = zip(results, layer.outputs, strict=True)
        return [self._copied(*pair) for pair in pairs]

    def _branch(
        self, operands: Sequence[Tensor], graphs: Sequence[Network], depth: int
    ) -> list[Tensor]:
        if not operands or operands[0].size != 1:
            raise _StaysError
        condition, *arguments = operands
        if (holds := self._truth(condition)) is not None:
            return self._call(graphs[not holds], arguments, depth)
        before = len(self.layers)
        first, second = (self._call(it, arguments, depth) for it in graphs)
        changes_state = any(
            it.op == "ASSIGN_VARIABLE" or any(tensor.is_state for tensor in it.outputs)
            for it in self.layers[before:]
        )
        if changes_state or len(first) != len(second):
            raise _StaysError
        scalar = self._copied(condition, replace(_fresh(condition), shape=()))
        results = list(map(_fresh, first))
        for a, b, y in zip(first, second, results, strict=True):
            self._append(Layer("SELECT_V2", (scalar, a, b), (y,)))
        return results

    def _loop(self, values: list[Tensor], test: Network, body: Network, depth: int) -> list[Tensor]:
        while True:
            answers = self._call(test, values, depth)
            if len(answers) != 1 or (holds := self._truth(answers[0])) is None:
                raise _StaysError
            if not holds:
                return values
            values = self._call(body, values, depth)

    def _call(self, graph: Network, arguments: Sequence[Tensor], depth: int) -> list[Tensor]:
        """Adds a copy of a subgraph, and returns its outputs."""
        if len(arguments) != len(graph.inputs):
            raise _StaysError
        self._spend({Total.OPERANDS: 1 + len(arguments) + len(graph.outputs)})
        own = {
            inner: outer if _facts(outer) == _facts(inner) else self._copied(outer, _fresh(inner))
            for outer, inner in zip(arguments, graph.inputs, strict=True)
        }
        for layer in graph.layers:
            inputs = tuple(it and own.get(it, it) for it in layer.inputs)
            outputs = tuple(it if it.is_state else _fresh(it) for it in layer.outputs)
            weights = sum(it.nbytes for it in inputs if it and it.data is not None)
            count = len(inputs) + len(outputs)
            self._spend({Total.OPS: 1, Total.OPERANDS: count, Total.WEIGHTS: weights})
            results = self.add(replace(layer, inputs=inputs, outputs=outputs), depth)
            own.update(zip(layer.outputs, results, strict=True))
        return [own.get(it, it) for it in graph.outputs]

    def _copied(self, source: Tensor, target: Tensor) -> Tensor:
        if source.dtype == target.dtype == "void":  # the handle of a variable
            return source
        self._spend({Total.OPS: 1})
        self._append(Layer("RESHAPE", (source,), (target,)))
        return target

    def _append(self, layer: Layer) -> None:
        self.layers.append(layer)
        if not layer.flaw and all(it.size <= _MOST_KNOWN for it in layer.outputs):
            inputs = tuple(it and self._known.get(it, it) for it in layer.inputs)
            self._known |= folded(replace(layer, inputs=inputs))

    def _truth(self, condition: Tensor) -> bool | None:
        data = self._known.get(condition, condition).data
        return None if data is None or data.size != 1 else bool(data.item())

    def _spend(self, counts: Mapping[Total, int]) -> None:
        self._spent.update(counts)
        if any(count > total.value[0] for total, count in self._spent.items()):
            raise _StaysError


def _fresh(tensor: Tensor) -> Tensor:
    return replace(tensor, data=None, initial=None)


def _facts(tensor: Tensor) -> object:
    return tensor.shape, tensor.dtype, tensor.quantization
