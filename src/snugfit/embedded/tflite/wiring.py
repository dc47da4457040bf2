"""Joins the records of a file into a `Network`."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

from snugfit.embedded.network import Layer, Network, Tensor
from snugfit.embedded.tflite.control_flow import inlined
from snugfit.embedded.tflite.limits import RESULT_BYTES, TENSOR_BYTES
from snugfit.embedded.tflite.records import OpRecord, Subgraph, damaged
from snugfit.embedded.tflite.tensors import called, flawed, tensor_of
from snugfit.embedded.tflite.variables import RESOLVED, resolve_variables
from snugfit.errors import InputError
from snugfit.units import MiB

_HYBRID = (
    "it is hybrid: its weights are quantised and its activations are float32. Convert the model "
    "with a representative_dataset and TFLITE_BUILTINS_INT8 for full int8, or with no "
    "optimizations for float32"
)
_COMPRESSED = "the weights are compressed. Give the model as it was before that"


def network_of(subgraphs: Mapping[int, Subgraph]) -> Network:
    _check_ends(subgraphs[0])
    main = _wired(subgraphs[0])
    others = {number: _wired(it) for number, it in subgraphs.items() if number}
    once = {it.options.get("init_subgraph_index") for it in main.layers if it.op == "CALL_ONCE"}
    initializers = {number: it.layers for number, it in others.items() if number in once}
    layers = resolve_variables(inlined(main.layers, others), initializers)
    touched = {it for layer in layers for it in (*layer.operands, *layer.outputs)}
    if sum(it.nbytes for it in touched if it.is_state) > TENSOR_BYTES:
        raise InputError(f"it has more state than the limit of {TENSOR_BYTES // MiB} MiB")
    if sum(it.nbytes for layer in layers for it in layer.outputs if not it.flaw) > RESULT_BYTES:
        raise InputError(f"its ops write more than the limit of {RESULT_BYTES // MiB} MiB in a run")
    for tensor in (*main.inputs, *main.outputs):
        if tensor.flaw and tensor not in touched:  # so no layer will be refused for it
            raise InputError(tensor.flaw)
    return replace(main, layers=tuple(_untangled(layers, main.inputs)))


def _untangled(layers: Sequence[Layer], inputs: Sequence[Tensor]) -> Iterator[Layer]:
    """Passes count on each tensor being made once, before it is read. Where a flawed one is not,
    a copy stands in."""
    made = set(inputs)
    for layer in layers:
        reads = tuple(
            replace(it) if it and it.flaw and it not in made else it for it in layer.inputs
        )
        writes = []
        for tensor in layer.outputs:
            writes.append(replace(tensor) if tensor.flaw and tensor in made else tensor)
            made.add(tensor)
        yield replace(layer, inputs=reads, outputs=tuple(writes))


def _check_ends(graph: Subgraph) -> None:
    if not graph.outputs:
        raise InputError("it has no outputs")
    if len(set(graph.inputs)) < len(graph.inputs):
        raise damaged("it lists one of its inputs twice")
    for record in (graph.tensors[index] for index in graph.inputs):
        # Other tensors are open only where they follow from an input, or from an op with no kernel.
        for shape in record.signature, record.shape:
            if -1 in shape[1:]:
                sizes = "x".join("?" if size == -1 else str(size) for size in shape[:16])
                raise InputError(
                    f"{called(record.name, 'input')} has the dynamic shape {sizes}, and only the "
                    "batch may be left open. Convert the model with a fixed input shape"
                )


def _wired(graph: Subgraph) -> Network:
    """Returns a subgraph as a network whose variables are still handles."""
    tensors = _tensors(graph)
    return Network(
        tuple(_layer(op, tensors) for op in graph.ops),
        tuple(tensors[index] for index in graph.inputs),
        tuple(tensors[index] for index in graph.outputs),
        tuple(tensors),
    )


def _tensors(graph: Subgraph) -> list[Tensor]:
    written = {*graph.inputs, *(index for op in graph.ops for index in op.outputs)}
    records = enumerate(graph.tensors)
    tensors = [tensor_of(record, is_written=index in written) for index, record in records]
    for index, misuse in _misuses(graph, tuple(tensors), written):
        tensors[index] = flawed(tensors[index], f"{called(tensors[index].name)} {misuse}")
    return tensors


def _misuses(
    graph: Subgraph, tensors: Sequence[Tensor], written: Collection[int]
) -> Iterator[tuple[int, str]]:
    ready = {-1, *(index for index, it in enumerate(tensors) if it.is_state or it.data is not None)}
    caller = OpRecord("", (), graph.inputs, {}), OpRecord("", graph.outputs, (), {})
    for op in (caller[0], *graph.ops, caller[1]):
        for index in set(op.inputs) - ready:
            never = "has no data, and is never written"
            yield index, "is read before it is written" if index in written else never
        for index in op.outputs:
            if index in ready:
                yield index, "is written twice"
            ready.add(index)
            if op.op in RESOLVED:
                yield index, "is the handle of a variable"
            # An open size is stored as 1, which is wrong for a multiple of the batch.
            is_open = op.op == "RESHAPE" and op.inputs and -1 in graph.tensors[index].signature
            if is_open and tensors[op.inputs[0]].size != tensors[index].size:
                yield index, "has a dynamic shape. Convert the model with a batch size of 1"


def _layer(op: OpRecord, tensors: Sequence[Tensor]) -> Layer:
    inputs = tuple(None if index == -1 else tensors[index] for index in op.inputs)
    state = dict.fromkeys(it for it in inputs if it and it.is_state)
    layer = Layer(op.op, inputs, (*(tensors[index] for index in op.outputs), *state), op.options)
    flaw = _COMPRESSED if op.op == "TFLM_DECODE" else _HYBRID * _is_hybrid(layer)
    if not flaw:
        return layer
    # Only this layer's copies have the flaw, since the same weights may serve another well.
    blamed = (flawed(it, flaw) if it and it.data is not None else it for it in inputs)
    return replace(layer, inputs=tuple(blamed))


def _is_hybrid(layer: Layer) -> bool:
    return (
        "custom_options" not in layer.options
        and any(it.data is None and it.dtype == "float32" for it in layer.operands)
        and any(
            it.data is not None and it.quantization and it.itemsize == 1 for it in layer.operands
        )
    )
