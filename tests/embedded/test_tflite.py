"""The reader of .tflite files, on files that TFLite Micro's own schema wrote."""

import copy
import gzip
import inspect
import io
import os
import pickle
import random
import re
import subprocess
import sys
import zipfile
from contextlib import suppress

import numpy as np
import pytest

pytest.importorskip("tflite_micro")

from firmware import tflite_micro
from tflite_files import constant, model_of, network, pack, schema, state, tensor, write

from snugfit.embedded.network import Layer
from snugfit.embedded.tflite import parse, read
from snugfit.errors import InputError

CONV = {
    **{"padding": "VALID", "stride_w": 2, "stride_h": 1, "fused_activation_function": "RELU6"},
    **{"dilation_w_factor": 1, "dilation_h_factor": 1, "quantized_bias_type": "FLOAT32"},
}
WEIGHTS = np.arange(-6, 6, dtype=np.int8).reshape(3, 2, 1, 2)
X, W, B, Y, SHAPE, Z = range(6)  # the numbers of the tensors of `classifier`


def classifier():
    x = tensor((1, 3, 4, 2), "int8", scale=0.5, zero=-3, name="x")
    w = constant(WEIGHTS, scale=[0.25, 0.5, 1], name="w")
    b = constant([1, 2, 3], scale=[0.125, 0.25, 0.5], name="b")
    y = tensor((1, 2, 2, 3), "int8", scale=2, zero=5, name="y")
    z = tensor((1, 12), "int8", scale=2, zero=5, name="z")
    reshape = Layer("RESHAPE", (y, constant([-1, 12], name="shape")), (z,), {"new_shape": (-1, 12)})
    return network([Layer("CONV_2D", (x, w, b), (y,), CONV), reshape])


def accumulator(dtype="float32", **options):
    """Gives out what it was given in the run before."""
    total = state((1, 3), dtype, name="total", **options)
    options.pop("initial", None)
    x, before = (tensor((1, 3), dtype, **options) for _ in range(2))
    reading = Layer("READ_VARIABLE", (total,), (before,))
    return network([reading, Layer("ASSIGN_VARIABLE", (x,), (total,))])


def edited(changes, model=None):
    """A key is the number of a tensor, or a path from the model; "q." leads to quantisation."""
    model = model or model_of(classifier())
    for where, fields in changes.items():
        for name, value in fields.items():
            it = model.subgraphs[0].tensors[where] if isinstance(where, int) else where(model)
            setattr(it.quantization if name.startswith("q.") else it, name.split(".")[-1], value)
    return pack(model)


def graph(model):
    return model.subgraphs[0]


def op(index, subgraph=0):
    return lambda model: model.subgraphs[subgraph].operators[index]


def flaws(content):
    return [layer.flaw for layer in parse(content).layers]


def facts(net):
    def of(it):
        arrays = [None if a is None else a.tolist() for a in (it.data, it.initial)]
        return it.name, it.shape, it.dtype, it.quantization, it.flaw, arrays

    sides = [(it.op, dict(it.options), it.inputs, it.outputs) for it in net.layers]
    sides.append(("", {}, net.inputs, net.outputs))
    return [(*head, [t and of(t) for t in (*ins, None, *outs)]) for *head, ins, outs in sides]


def test_a_file_reads_as_it_was_written(tmp_path):
    (tmp_path / "m.tflite").write_bytes(write(classifier()))
    found = read(tmp_path / "m.tflite")
    assert facts(found) == facts(classifier())
    assert found.layers[0].outputs[0] is found.layers[1].inputs[0] is found.tensors[Y]


def test_the_options_of_every_op_have_the_schemas_names_and_defaults():
    model, wanted = model_of(classifier()), []
    for union, field in (schema.BuiltinOptions, ""), (schema.BuiltinOptions2, "2"):
        for name, number in vars(union).items():
            if name.endswith("Options") and name != "StablehloCaseOptions":  # new since 2.18
                made, options = schema.OperatorT(0, [], []), getattr(schema, f"{name}T")()
                setattr(made, f"builtinOptions{field}Type", number)
                setattr(made, f"builtinOptions{field}", options)
                graph(model).operators.append(made)
                names = set(inspect.signature(type(options)).parameters) - {"quantSpec"}
                wanted.append({it: getattr(options, it) for it in names})
    for layer, defaults in zip(parse(pack(model)).layers[2:], wanted, strict=True):
        snake = {re.sub("[A-Z]", r"_\g<0>", key).lower(): it for key, it in defaults.items()}
        assert layer.options.keys() == snake.keys()
        for key, value in layer.options.items():
            is_enum = isinstance(value, str) and value.isupper() and type(snake[key]) is int
            assert is_enum or value == snake[key] or (snake[key] is None and value in ("", ()))


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        ({"builtinCode": 0}, "CONV_2D"),  # from before there were more than 127 ops
        ({"deprecatedBuiltinCode": 0}, "CONV_2D"),
        ({"deprecatedBuiltinCode": 127, "builtinCode": 150}, "GELU"),
        ({"builtinCode": 999}, "BUILTIN_OPERATOR_999"),
        ({"builtinCode": 32, "customCode": "FlexErf"}, "FlexErf"),
        ({"builtinCode": 32, "customCode": "ADD"}, "CUSTOM_ADD"),
    ],
)
def test_ops_are_named_by_either_code(fields, name):
    assert parse(edited({lambda m: m.operatorCodes[0]: fields})).layers[0].op == name


def test_a_custom_op_keeps_its_bytes_and_its_gaps():
    layer = Layer("Mine", (tensor((2,)), None), (tensor((2,)),), {"custom_options": b"\0\xff"})
    (found,) = parse(write(network([layer]))).layers
    assert (found.op, found.options, found.inputs[1]) == ("Mine", layer.options, None)


def test_a_layer_writes_the_state_that_it_reads():
    hidden, cell = state((1, 2), "int8", scale=1, zero=7), state((1, 2), "int16", scale=1)
    layer = Layer("UNIDIRECTIONAL_SEQUENCE_LSTM", (tensor((2,)), hidden, cell), (tensor((2,)),))
    (found,) = parse(write(network([layer]))).layers
    assert found.outputs[1:] == found.inputs[1:]
    assert [it.initial.tolist() for it in found.outputs[1:]] == [[[7, 7]], [[0, 0]]]


@pytest.mark.parametrize("is_initialized", [True, False])
def test_a_variable_starts_as_in_tflite_micro(is_initialized):
    model = model_of(accumulator("int8", scale=1, zero=-9, initial=[[4, 5, 6]]))
    if not is_initialized:
        del graph(model).operators[0], model.subgraphs[1]
    reading, assigning = parse(content := pack(model)).layers
    (total,) = reading.inputs
    assert assigning.outputs == (total,)
    oracle = tflite_micro(content, arena_size=2**14)
    oracle.set_input(np.ones((1, 3), np.int8), 0)
    oracle.invoke()
    assert total.initial.tolist() == oracle.get_output(0).tolist()
    assert total.initial.tolist() == [[4, 5, 6] if is_initialized else [-9] * 3]


def initialized_by(name, first):
    """The initializer passes a constant through an op."""
    model = model_of(accumulator())
    extra = model_of(network([Layer(name, (first,), (tensor((1, 3)),))]))
    init, (source, result) = model.subgraphs[1], graph(extra).tensors
    model.buffers.append(extra.buffers[source.buffer])
    model.operatorCodes += extra.operatorCodes
    source.buffer = len(model.buffers) - 1
    init.tensors += [source, result]
    init.operators.insert(1, schema.OperatorT(len(model.operatorCodes) - 1, [2], [3]))
    init.operators[2].inputs[1] = 3
    return pack(model)


def test_a_first_value_may_be_computed_from_constants():
    content = initialized_by("DEQUANTIZE", constant([[2, 4, 6]], "int8", scale=0.5))
    assert parse(content).layers[0].inputs[0].initial.tolist() == [[1, 2, 3]]
    content = initialized_by("RANDOM_UNIFORM", constant([1, 3]))
    assert flaws(content)[0] == "the first value of the variable 'total_0' is not a constant"


def test_a_variable_has_one_size():
    assert (
        "is used as 1x4 float32 and as 1x3"
        in flaws(edited({0: {"shape": [1, 4]}}, model_of(accumulator())))[0]
    )


def test_control_flow_may_write_any_variable():
    net = accumulator()
    loop = Layer("WHILE", net.inputs, (tensor((1, 3)),))
    reading, _, found = parse(write(network([*net.layers, loop]))).layers
    assert found.outputs[1:] == reading.inputs


SAME = {
    "an open batch": {index: {"shapeSignature": [-1, 2, 2, 3]} for index in (X, Y)},
    "a batch of -1": {X: {"shape": [-1, 3, 4, 2]}, Z: {"shape": [-1, 12]}},
    "open sizes inside": {Y: {"shapeSignature": [1, -1, 2, 3]}, Z: {"shapeSignature": [-1, -1]}},
    "a bias with the axis of its weights": {B: {"q.quantizedDimension": 3}},
    "one zero point for all channels": {W: {"q.zeroPoint": [0]}, B: {"q.zeroPoint": None}},
    "only a range": {SHAPE: {"quantization": schema.QuantizationParametersT([0.0], [6.0])}},
    "a scale on indices": {SHAPE: {"quantization": schema.QuantizationParametersT(scale=[-1.0])}},
    "bytes for an activation": {X: {"buffer": 1}, Y: {"buffer": 1}},
}


@pytest.mark.parametrize("name", SAME)
def test_habits_of_converters_change_nothing(name):
    assert facts(parse(edited(SAME[name]))) == facts(classifier())


def test_what_is_unused_or_appended_changes_nothing():
    model = model_of(classifier())
    graph(model).tensors += [
        schema.TensorT([0, 5], schema.TensorType.STRING),
        schema.TensorT([2**31 - 1] * 20, 99),
        schema.TensorT([1], 9, quantization=schema.QuantizationParametersT(scale=[np.nan])),
    ]
    model.subgraphs.append(schema.SubGraphT(inputs=[99]))
    assert facts(parse(pack(model) + zipped("labels.txt"))) == facts(classifier())


def test_weights_may_follow_the_flatbuffer():
    content = edited({lambda m: m.buffers[1]: {"data": None, "offset": 2048, "size": 12}})
    content = content.ljust(2048, b"\0") + WEIGHTS.tobytes()
    assert facts(parse(content)) == facts(classifier())
    with pytest.raises(InputError, match="truncated"):
        parse(content[:-1])


def test_weights_of_four_bits_are_unpacked_as_in_tflite_micro():
    packed = np.frombuffer(bytes.fromhex("a8dcfe103274"), np.uint8)
    content = edited(
        {W: {"type": schema.TensorType.INT4}, lambda m: m.buffers[1]: {"data": packed}}
    )
    found, results = parse(content), []
    assert found.tensors[W].data.ravel().tolist() == [-8, -6, -4, -3, -2, -1, 0, 1, 2, 3, 4, 7]
    assert found.tensors[W].is_int4
    plain = edited({lambda m: m.buffers[1]: {"data": found.tensors[W].data.view(np.uint8).ravel()}})
    for each in content, write(found), plain:
        oracle = tflite_micro(each, arena_size=2**14)
        oracle.set_input(np.arange(-9, 15, dtype=np.int8).reshape(1, 3, 4, 2) % 3 - 4, 0)
        oracle.invoke()
        results.append(oracle.get_output(0).tolist())
    assert results[0] == results[1] == results[2]


def test_dead_channels_and_scalars_are_sound():
    assert flaws(edited({W: {"q.scale": [0.0, 0.5, 0.0]}, B: {"q.scale": [0.0] * 3}})) == ["", ""]
    layer = Layer("RESHAPE", (tensor((1,)), constant([], "int32")), (tensor(()),))
    (found,) = parse(write(network([layer]))).layers
    assert (found.flaw, found.inputs[1].data.shape) == ("", (0,))


FLAWS = {
    "it is hybrid.*representative_dataset": {X: {"type": 0}, Y: {"type": 0}},
    "'w' is stored sparse": {W: {"sparsity": schema.SparsityParametersT()}},
    "'w' is stored in an external file": {W: {"externalBuffer": 1, "buffer": 0}},
    "'w' is quantised in blocks": {W: {"q.detailsType": 2}},
    "'w' has no data": {W: {"buffer": 0}},
    "'w' is damaged: it has 12 of the bytes of 3x2x9x2 int8": {W: {"shape": [3, 2, 9, 2]}},
    "'w' has 2 scales and 3 zero points": {W: {"q.scale": [1.0, 1.0]}},
    "'w' has 3 scales along axis 7": {W: {"q.quantizedDimension": 7}},
    "'w' has the scale 0": {W: {"q.scale": [0.0], "q.zeroPoint": [0]}},
    "'x' has the type string": {X: {"type": schema.TensorType.STRING}},
    "'x' is empty": {X: {"shape": [1, 0, 4, 2]}},
    "'x' has a negative size": {X: {"shape": [1, -3, -4, 2]}},
    "'x' has more axes than the limit of 8": {X: {"shape": [1] * 9}},
    "'x' is 1x4097x4096x1 int8, which is over the limit": {X: {"shape": [1, 4097, 4096, 1]}},
    "'y' has the scale 0,": {Y: {"q.scale": [0.0]}},
    "'y' has the scale -1,": {Y: {"q.scale": [-1.0]}},
    "'y' has the scale nan": {Y: {"q.scale": [np.nan]}},
    "'y' has the scale inf": {Y: {"q.scale": [np.inf]}},
    "'y' has the zero point 128": {Y: {"q.zeroPoint": [128]}},
    "'y' is written twice": {op(1): {"outputs": [Y]}, graph: {"outputs": [Y]}},
    "'x' is written twice": {op(1): {"outputs": [X]}, graph: {"outputs": [Y]}},
    "'z' is read before it is written": {op(0): {"inputs": [Z, W, B]}},
    "'z' has a dynamic shape": {Z: {"shape": [1, 3], "shapeSignature": [-1, 3]}},
    "compressed": {lambda m: m.operatorCodes[0]: {"builtinCode": 32, "customCode": "TFLM_DECODE"}},
}


@pytest.mark.parametrize("flaw", FLAWS)
def test_a_layer_says_why_it_cannot_be_used(flaw):
    assert re.search(flaw, next(filter(None, flaws(edited(FLAWS[flaw])))))
    assert_sound(parse(edited(FLAWS[flaw])))


def repeated(vector, count, changes=None):
    """The file points at one table again and again."""
    model = schema.ModelT.InitFromPackedBuf(edited(changes or {}), 0)
    items = getattr(graph(model), vector)
    first, offsets = copy.copy(items[0]), []
    packing = first.Pack
    first.Pack = lambda builder: (
        offsets[0] if offsets else offsets.append(packing(builder)) or offsets[0]
    )
    items += [first] * count
    return pack(model)


def zipped(name):
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        archive.writestr(name, "cat\ndog\n")
    return content.getvalue()


REFUSED = {
    "input 'x' has the dynamic shape .x.x4x2": lambda: edited(
        {X: {"shapeSignature": [-1, -1, 4, 2]}}
    ),
    "input 'x' has the dynamic shape 1x.x4x2": lambda: edited({X: {"shape": [1, -1, 4, 2]}}),
    "needs tensor 6, and has 6": lambda: edited({op(0): {"inputs": [6]}}),
    "needs tensor -1": lambda: edited({op(0): {"outputs": [-1]}}),
    "needs buffer 77": lambda: edited({W: {"buffer": 77}}),
    "needs operator code 2": lambda: edited({op(0): {"opcodeIndex": 2}}),
    "needs subgraph 0": lambda: edited({lambda m: m: {"subgraphs": []}}),
    "no outputs": lambda: edited({graph: {"outputs": []}}),
    "inputs twice": lambda: edited({graph: {"inputs": [X, X]}}),
    "'z' has no data": lambda: edited({op(1): {"outputs": []}}),
    "version 2": lambda: edited({lambda m: m: {"version": 2}}),
    "weights are compressed": lambda: edited(
        {lambda m: m: {"metadata": [schema.MetadataT("COMPRESSION_METADATA")]}}
    ),
    "no VAR_HANDLE": lambda: edited({op(2): {"inputs": [0]}}, model_of(accumulator())),
    "no subgraph but the first": lambda: edited(
        {op(0): {"builtinOptions": schema.CallOnceOptionsT(0)}}, model_of(accumulator())
    ),
    "needs subgraph -1": lambda: edited(
        {op(0): {"builtinOptions": schema.CallOnceOptionsT(-1)}}, model_of(accumulator())
    ),
    "more ops than the limit of 4,096": lambda: repeated("operators", 4095),
    "more tensors than the limit": lambda: repeated("tensors", 16379),
    "more inputs and outputs": lambda: repeated("operators", 70, {op(0): {"inputs": [X] * 1000}}),
    "more numbers": lambda: repeated("tensors", 9, {X: {"shape": np.ones(2**18, np.int32)}}),
    "more bytes of names": lambda: repeated("tensors", 300, {X: {"name": "x" * 2**16}}),
    "more bytes of weights": lambda: repeated(
        "operators", 128, {lambda m: m.buffers[1]: {"data": np.zeros(2**20, np.uint8)}}
    ),
    "more state": lambda: write(
        network([Layer("RNN", (state((2**22,)), state((1,))), (tensor(()),))])
    ),
    "ops write more": lambda: write(
        network([Layer("SPLIT", (tensor(()),), tuple(tensor((2**22,)) for _ in range(9)))])
    ),
    "it is empty": lambda: b"",
    "truncated: it is too short": lambda: write(classifier())[:6],
    "an ONNX model": lambda: b"\x08\x08\x12\x07pytorch\x1a\x052.1.0:\xc5\x01",
    "an HDF5 file": lambda: b"\x89HDF\r\n\x1a\n" + bytes(99),
    "as Keras saves": lambda: zipped("metadata.json"),
    "as PyTorch saves": lambda: zipped("archive/data.pkl"),
    "a zip archive. Unpack": lambda: zipped("m.tflite"),
    "gzip": lambda: gzip.compress(write(classifier())),
    "a C array": lambda: b"// A model\r\nunsigned char m[] = {\r\n  0x1c, 0x00, 0x00, 0x00, 0x54,",
    "Git LFS": lambda: b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12\n",
    "an HTML page": lambda: b"\n\n\n<!DOCTYPE html>\n<html>",
    "a Python pickle": lambda: pickle.dumps({"weights": [1.0]}),
    "it is JSON": lambda: b'{"version": 3}',
    "it is text": lambda: b"404: Not Found",
    "lacks the mark TFL3": lambda: bytes(range(200)),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_a_refusal_names_the_file_and_the_cause(cause, tmp_path):
    (path := tmp_path / "m.tflite").write_bytes(REFUSED[cause]())
    with pytest.raises(InputError, match=f"m.tflite: .*{cause}"):
        read(path)


def test_paths_that_hold_no_model(tmp_path):
    (huge := tmp_path / "huge.tflite").write_bytes(write(classifier()))
    os.truncate(huge, 2**30)
    causes = {huge: "limit of 64 MiB", tmp_path: "a folder", tmp_path / "none": "No such file"}
    for path, cause in causes.items():
        with pytest.raises(InputError, match=cause):
            read(path)


@pytest.mark.parametrize("net", [classifier(), accumulator()])
def test_a_cut_file_is_refused_unless_it_lost_only_padding(net):
    content = write(net)
    whole = facts(parse(content))
    for length in range(8, len(content)):
        try:
            assert facts(parse(content[:length])) == whole
            assert len(content) - length <= 4
        except InputError as error:
            assert "truncated" in str(error)  # noqa: PT017


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("net", [classifier(), accumulator()])
def test_a_damaged_file_is_refused_or_is_a_sound_network(net):
    content, rng, accepted = write(net), random.Random(0), 0
    for _ in range(600):
        damaged = bytearray(content)
        for _ in range(rng.randint(1, 3)):
            damaged[rng.randrange(len(content))] = rng.choice([0, 1, 2, 255, rng.randrange(256)])
        with suppress(InputError):
            assert_sound(parse(bytes(damaged)))
            accepted += 1
    assert 100 < accepted < 500


def assert_sound(net):
    made, awaited = set(net.inputs), set()
    for layer in net.layers:
        for it in layer.operands:
            assert it.flaw or it.is_state or it in made or it.data.shape == it.shape
            awaited.add(it)
        for it in layer.outputs:
            assert it.is_state or (it not in made | awaited and it.data is None)
            assert it.flaw or 0 < it.nbytes <= 2**24
            made.add(it)


def test_reading_needs_no_framework():
    script = "import sys, snugfit.embedded.tflite; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert not {"torch", "tensorflow", "tflite_micro"} & set(modules.split())
