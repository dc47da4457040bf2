"""Writes a `Network` as a .tflite file, with TFLite Micro's own schema and none of our reader."""

import flatbuffers
import numpy as np
from tflite_micro.tensorflow.lite.micro.python import schema_py_generated as schema

from snugfit.embedded.network import Layer, Network, Quantization, Tensor

# The options of any other op are named after it: those of LEAKY_RELU are LeakyReluOptions.
_OPTIONS = {
    **dict.fromkeys(["AVERAGE_POOL_2D", "MAX_POOL_2D", "L2_POOL_2D"], "Pool2D"),
    **dict.fromkeys(["MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_PROD"], "Reducer"),
    **dict.fromkeys(["REDUCE_ANY", "REDUCE_ALL"], "Reducer"),
    **dict.fromkeys(["MAXIMUM", "MINIMUM"], "MaximumMinimum"),
    "L2_NORMALIZATION": "L2Norm",
    "UNIDIRECTIONAL_SEQUENCE_RNN": "SequenceRNN",
}
_ENUMS = {
    "padding": schema.Padding,
    "fused_activation_function": schema.ActivationFunctionType,
    "weights_format": schema.FullyConnectedOptionsWeightsFormat,
    "kernel_type": schema.LSTMKernelType,
    "mode": schema.MirrorPadMode,
}


def tensor(shape, dtype="float32", *, scale=None, zero=0, axis=0, name="", **fields):
    """`scale` is one number, or one for each position along `axis`."""
    quantization = None
    if scale is not None:
        scales = np.atleast_1d(np.asarray(scale, np.float32))
        zeros = np.broadcast_to(zero, scales.shape)
        quantization = Quantization(tuple(scales.tolist()), tuple(zeros.tolist()), axis)
    return Tensor(name, tuple(map(int, shape)), np.dtype(dtype).name, quantization, **fields)


def constant(array, dtype=None, **options):
    """Python's numbers become int32 and float32. "int4" is int8 that the file will pack."""
    if dtype == "int4":
        dtype, options = "int8", {**options, "is_int4": True}
    if dtype is None and not hasattr(array, "dtype"):
        dtype = {"i": "int32", "f": "float32", "b": "bool"}[np.asarray(array).dtype.kind]
    array = np.asarray(array, dtype)
    return tensor(array.shape, array.dtype, data=array, **options)


def state(shape, dtype="float32", *, initial=None, zero=0, **options):
    """By default it starts as TFLite Micro starts it, and an LSTM's can start no other way."""
    if initial is None:
        initial = zero if np.dtype(dtype) == np.int8 else 0
    return tensor(shape, dtype, zero=zero, initial=np.full(shape, initial, dtype), **options)


def random_array(rng, shape, dtype="float32"):
    """Floats are standard normal, and integers cover their type's range."""
    if dtype == "int4":
        return rng.integers(-8, 8, shape, "int8")
    if np.dtype(dtype).kind == "f":
        return rng.standard_normal(shape).astype(dtype)
    if np.dtype(dtype).kind == "b":
        return np.asarray(rng.random(shape) < 0.5)
    return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def network(layers, inputs=None, outputs=None):
    """By default its inputs are what no layer writes, and its outputs what none reads."""
    read = dict.fromkeys(it for layer in layers for it in layer.operands)
    written = dict.fromkeys(it for layer in layers for it in layer.outputs)
    if inputs is None:
        inputs = [it for it in read if it not in written and it.data is None and not it.is_state]
    if outputs is None:
        outputs = [it for it in written if it not in read and not it.is_state]
    return Network(tuple(layers), tuple(inputs), tuple(outputs))


def write(network):
    return pack(model_of(network))


def pack(model):
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
    return bytes(builder.Output())


def model_of(network):
    """The schema's objects, which a test may damage before it packs them."""
    model = schema.ModelT(version=3, operatorCodes=[], subgraphs=[], buffers=[schema.BufferT()])
    accesses = [it for it in _all_layers(network) if it.op in ("READ_VARIABLE", "ASSIGN_VARIABLE")]
    variables = dict.fromkeys((*it.outputs, *it.inputs)[it.op[0] == "R"] for it in accesses)
    main = _Subgraph(model, variables)
    if variables:
        main.add(Layer("CALL_ONCE", (), (), {"init_subgraph_index": 1}))
        init = _Subgraph(model, variables)
        for it in variables:
            first = Tensor("", it.shape, it.dtype, it.quantization, data=it.initial)
            init.add(Layer("ASSIGN_VARIABLE", (first,), (it,)))
    main.fill(network)
    return model


def _all_layers(network):
    for layer in network.layers:
        yield layer
        for option in layer.options.values():
            yield from _all_layers(option) if isinstance(option, Network) else ()


class _Subgraph:
    def __init__(self, model, variables):
        self.model, self.variables, self.numbers = model, list(variables), {None: -1}
        self.graph = schema.SubGraphT(tensors=[], inputs=[], outputs=[], operators=[])
        model.subgraphs.append(self.graph)

    def fill(self, network):
        self.graph.inputs = [self.number(it) for it in network.inputs]
        for layer in network.layers:
            self.add(layer)
        self.graph.outputs = [self.number(it) for it in network.outputs]

    def number(self, it):
        if it not in self.numbers:
            number = self.numbers[it] = len(self.graph.tensors)
            if it in self.variables:
                self.graph.tensors.append(schema.TensorT([], schema.TensorType.RESOURCE))
                name = f"{it.name or 'variable'}_{self.variables.index(it)}"
                self._append("VAR_HANDLE", [], [number], {"container": "", "shared_name": name})
            else:
                self.graph.tensors.append(self._tensor(it, it.name or f"t{number}"))
        return self.numbers[it]

    def add(self, layer):
        """An option that is a `Network` becomes a subgraph."""
        options = dict(layer.options)
        for key, called in layer.options.items():
            if isinstance(called, Network):
                options[key] = len(self.model.subgraphs)
                _Subgraph(self.model, self.variables).fill(called)
        inputs = (*layer.outputs, *layer.inputs) if layer.op == "ASSIGN_VARIABLE" else layer.inputs
        outputs = [it for it in layer.outputs if not it.is_state]
        numbers = [[self.number(it) for it in side] for side in (inputs, outputs)]
        self._append(layer.op, *numbers, options)

    def _tensor(self, it, name):
        kind = getattr(schema.TensorType, "INT4" if it.is_int4 else it.dtype.upper())
        made = schema.TensorT(list(it.shape), kind, name=name, isVariable=it.is_state)
        if it.quantization:
            scales, zeros, axis = it.quantization
            made.quantization = schema.QuantizationParametersT(
                scale=list(scales), zeroPoint=list(zeros), quantizedDimension=axis
            )
        if it.data is not None:
            made.buffer = len(self.model.buffers)
            data = np.frombuffer(np.asarray(it.data, it.dtype).tobytes(), np.uint8)
            if it.is_int4:
                halves = np.pad(data & 15, (0, len(data) % 2))
                data = halves[::2] | halves[1::2] << 4
            self.model.buffers.append(_AlignedBuffer(data))
        return made

    def _append(self, op, inputs, outputs, options):
        made = schema.OperatorT(self._code(op), inputs, outputs)
        if not hasattr(schema.BuiltinOperator, op):
            made.customOptions = list(options.get("custom_options", b""))
        elif op == "STABLEHLO_COMPOSITE":
            made.builtinOptions2Type, made.builtinOptions2 = _options(op, options, "2")
        elif options:
            made.builtinOptionsType, made.builtinOptions = _options(op, options)
        self.graph.operators.append(made)

    def _code(self, op):
        code = getattr(schema.BuiltinOperator, op, schema.BuiltinOperator.CUSTOM)
        custom = op if code == schema.BuiltinOperator.CUSTOM else None
        known = [(it.builtinCode, it.customCode) for it in self.model.operatorCodes]
        if (code, custom) in known:
            return known.index((code, custom))
        self.model.operatorCodes.append(schema.OperatorCodeT(min(code, 127), custom, 1, code))
        return len(known)


class _AlignedBuffer(schema.BufferT):
    """The schema asks for 16 bytes, which the generated Python ignores."""

    def Pack(self, builder):
        if self.data is not None:
            builder.Prep(16, len(self.data))
        return super().Pack(builder)


def _options(op, options, union=""):
    names = getattr(schema, f"BuiltinOptions{union}")
    wanted = f"{_OPTIONS.get(op, op).replace('_', '')}Options".lower()
    (name,) = (it for it in vars(names) if it.lower() == wanted)
    fields = {}
    for key, value in options.items():
        if isinstance(value, str) and key not in ("container", "shared_name", "name"):
            value = getattr(_ENUMS.get(key, schema.TensorType), value)
        first, *rest = key.split("_")
        fields[first + "".join(map(str.title, rest))] = value
    return getattr(names, name), getattr(schema, f"{name}T")(**fields)
