from dataclasses import replace

import more_layers as more
import numpy as np
import pytest
import simple_layers as some
from firmware import assert_matches, assert_same, random_inputs, reference
from tflite_files import constant, network, tensor, write

from snugfit.embedded.kernels import FOLDINGS
from snugfit.embedded.network import Layer
from snugfit.embedded.pipeline import run_passes

TABLE = np.arange(6, dtype=np.int32).reshape(2, 3) + 1


def folded(layer):
    arrays = FOLDINGS[layer.op](layer)
    if arrays is not None:
        assert [(it.shape, it.dtype.name) for it in arrays] == [
            (it.shape, it.dtype) for it in layer.outputs
        ]
    return arrays


@pytest.mark.parametrize("family", ["binary", "conversions", "views", "joins", "splits", "slices"])
def test_folding_gives_what_tflite_micro_computes(family):
    layers = [
        layer
        for seed in range(5)
        for layer in some.FAMILIES[family](np.random.default_rng(seed))
        if family != "binary" or (layer.op in FOLDINGS and layer.outputs[0].dtype != "int8")
    ]
    model = network(layers)
    (arrays,) = inputs = random_inputs(model, runs=1)
    known = {it: replace(it, data=array) for it, array in zip(model.inputs, arrays, strict=True)}
    constants = (replace(it, inputs=tuple(known.get(t, t) for t in it.inputs)) for it in layers)
    found = [array for layer in constants for array in folded(layer)]
    assert_same([found], reference(write(model), inputs), model)
    for layer in layers:
        needs_input = known.keys() & layer.inputs and layer.op not in ("SHAPE", "ZEROS_LIKE")
        assert (folded(layer) is None) == bool(needs_input)


def test_folding_gives_what_the_kernels_compute(tmp_path):
    rng, layers, arrays, expected = np.random.default_rng(3), [], [], []
    for kinds in (*more.MICRO.values(), more.LITERT):
        for layer in more.layers_of(kinds, rng):
            model = network([layer])
            given = more.inputs_for(rng, model)
            known = {it: replace(it, data=x) for it, x in zip(model.inputs, given, strict=True)}
            constants = replace(layer, inputs=tuple(known.get(it, it) for it in layer.inputs))
            if layer.op in FOLDINGS and (results := folded(constants)):
                layers, arrays, expected = [*layers, layer], arrays + given, expected + results
    assert len({it.op for it in layers}) > 45
    assert_matches(network(layers), tmp_path, inputs=[arrays], expected=[expected], ways=["whole"])


@pytest.mark.parametrize(
    ("op", "inputs", "options", "expected"),
    [
        ("GATHER", (TABLE, [2, 0]), {"axis": -1}, np.int32([[3, 1], [6, 4]])),
        ("GATHER", (TABLE[1], 1), {}, np.int32(5)),
        ("REDUCE_PROD", (TABLE, [0, -2]), {"keep_dims": True}, np.int32([[4, 10, 18]])),
        ("REDUCE_PROD", (TABLE[1], 0), {}, np.int32(120)),
        ("CAST", ([1.9, -1.9],), {}, np.int32([1, -1])),
        ("CAST", ([np.nan, 300, -np.inf],), {}, np.int8([0, 127, -128])),
        ("CAST", (3e9,), {}, np.int32(2**31 - 1)),
        ("RANGE", (7, 0, -3), {}, np.int32([7, 4, 1])),
        ("FLOOR_DIV", (np.int64([-(2**40) - 1]), np.int64(2)), {}, np.int64([-(2**39) - 1])),
        ("CAST", ([3, 4],), {}, np.int64([3, 4])),
        ("CONCATENATION", (np.int32([]), [7]), {}, np.int32([7])),
        ("MUL", (2**30 + 1, 4), {}, np.int32(4)),
        ("SUB", (np.int64([2**62]), np.int64(1)), {}, np.int64([2**62 - 1])),
        ("DEQUANTIZE", (np.float16([0.1, -3]),), {}, np.float32([0.0999755859375, -3])),
    ],
)
def test_the_arithmetic_of_shapes(op, inputs, options, expected):
    y = tensor(expected.shape, expected.dtype)
    (found,) = folded(Layer(op, tuple(map(constant, inputs)), (y,), options))
    np.testing.assert_array_equal(found, expected)


def test_weights_are_dequantised_by_channel():
    weights = constant(TABLE, "int8", scale=[0.5, 2, 4], zero=[0, 1, 0], axis=1)
    (found,) = folded(Layer("DEQUANTIZE", (weights,), (tensor([2, 3]),)))
    np.testing.assert_array_equal(found, [[0.5, 2, 12], [2, 8, 24]])


def test_what_would_take_much_flash_is_left_to_run_time():
    side = constant(np.ones(1000, np.float32))
    column = replace(side, shape=(1000, 1), data=side.data[:, None])
    assert folded(Layer("ADD", (side, column), (tensor([1000, 1000]),))) is None
    assert folded(Layer("FILL", (constant([10**6]), constant(1.0)), (tensor([10**6]),))) is None


def test_a_flatten_for_an_open_batch_leaves_only_a_reshape(tmp_path):
    x, y = tensor([1, 3, 4]), tensor([1, 12])
    shape, batch, rest, size, new = (tensor(it, "int32") for it in ([3], [], [2], [], [2]))
    first = constant([0]), constant([1]), constant([1])
    layers = [
        Layer("SHAPE", (x,), (shape,)),
        Layer("STRIDED_SLICE", (shape, *first), (batch,), {"shrink_axis_mask": 1}),
        Layer("GATHER", (shape, constant([1, 2])), (rest,)),
        Layer("REDUCE_PROD", (rest, constant([0])), (size,)),
        Layer("PACK", (batch, size), (new,), {"values_count": 2}),
        Layer("RESHAPE", (x, new), (y,)),
    ]
    (left,) = run_passes(network(layers)).layers
    assert (left.op, left.inputs[1].data.tolist()) == ("RESHAPE", [1, 12])
    inputs = random_inputs(network(layers), runs=1)
    assert_matches(network(layers), tmp_path, inputs=inputs, expected=inputs, ways=["least"])
