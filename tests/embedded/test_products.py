"""Convolutions, fully connected layers, pools, reductions and sums, against TFLite Micro."""

from dataclasses import replace

import numpy as np
import pytest
from firmware import assert_matches, random_inputs, reference
from product_layers import (
    RANDOM_LAYERS,
    activations,
    conv,
    corner_cases,
    dense,
    depthwise,
    other_weights,
    pool,
    reduction,
    transpose_conv,
    widened,
)
from tflite_files import constant, network, tensor, write

from snugfit.embedded.kernel import grid_of
from snugfit.embedded.kernels import LOWERINGS
from snugfit.embedded.kernels.quantized import activation_range, quantize_multiplier, rescale
from snugfit.embedded.network import Layer
from snugfit.errors import UnsupportedError


def lowered(layer):
    return LOWERINGS[layer.op](layer)


def assert_layers_match(layers, folder, ways):
    model = network(layers)
    inputs = random_inputs(model, 1)
    expected = reference(write(widened(model)), inputs)
    (outputs,) = assert_matches(model, folder, inputs=inputs, expected=expected, ways=ways)
    assert len(np.unique(np.concatenate(outputs, axis=None))) > 100


@pytest.mark.parametrize(("dtype", "count"), [("int8", 12), ("float32", 10)])
@pytest.mark.parametrize("make", RANDOM_LAYERS)
@pytest.mark.slow
def test_random_layers_match(make, dtype, count, tmp_path):
    rng = np.random.default_rng(0)
    assert_layers_match([make(rng, dtype) for _ in range(count)], tmp_path, ["whole", "strips"])


def test_random_layers_match_in_int16(tmp_path):
    rng = np.random.default_rng(0)
    assert_layers_match([make(rng, "int16") for make in RANDOM_LAYERS * 5], tmp_path, ["strips"])


@pytest.mark.parametrize("dtype", ["int8", "int16"])
def test_other_types_of_weights_and_bias_match(dtype, tmp_path):
    assert_layers_match(other_weights(np.random.default_rng(0), dtype), tmp_path, ["strips"])


@pytest.mark.parametrize("dtype", ["int8", "int16", "float32"])
def test_corner_cases_match(dtype, tmp_path):
    layers = corner_cases(np.random.default_rng(1), dtype)
    layers = [it for it in layers if (it.op, dtype) != ("REDUCE_MAX", "int16")]
    assert_layers_match(layers, tmp_path, ["whole", "rows"])


def test_int4_weights_take_half_a_byte_each():
    rng = np.random.default_rng(0)
    x = activations(rng, (1, 4, 4, 32), "int8")
    layers = conv(rng, x, 8, (3, 3), int4=True), depthwise(rng, x, (5, 5), int4=True)
    for layer in *layers, dense(rng, x, 10, int4=True):
        spare = lowered(layer).constants["weights"].nbytes - layer.inputs[1].size // 2
        assert 0 <= spare <= 16


def test_extremes_of_int16_are_numpys(tmp_path):
    rng = np.random.default_rng(0)
    x = activations(rng, (1, 5, 3, 7), "int16")
    layers = [reduction(rng, op, x, [1, 2]) for op in ("REDUCE_MAX", "REDUCE_MIN")]
    found = tensor((1, 5, 3), "int32")
    layers.append(Layer("ARG_MAX", (x, constant(3)), (found,), {"output_type": "INT32"}))
    inputs = random_inputs(network(layers), 2)
    expected = [[it.max((1, 2)), it.min((1, 2)), it.argmax(3)] for (it,) in inputs]
    assert_matches(network(layers), tmp_path, inputs=inputs, expected=expected, ways=["rows"])


def test_sums_of_int32_and_products_of_floats_are_numpys(tmp_path):
    rng = np.random.default_rng(0)
    counts, reals = tensor((1, 5, 3, 7), "int32"), tensor((2, 3, 7))
    layers = reduction(rng, "SUM", counts, [1, 2]), reduction(rng, "REDUCE_PROD", reals, [1])
    inputs = random_inputs(network(layers), 2)
    expected = [[a.sum((1, 2), "int32"), b.prod(1)] for a, b in inputs]
    assert_matches(network(layers), tmp_path, inputs=inputs, expected=expected, ways=["rows"])


def test_vectorised_loops_match(tmp_path):
    rng = np.random.default_rng(1)
    images = [activations(rng, (1, 4, 5, 19), dtype) for dtype in ("int8", "float32")]
    layers = [it for x in images for it in (conv(rng, x, 35, (3, 3)), depthwise(rng, x, (3, 3)))]
    assert_matches(network(layers), tmp_path, ways=["whole"], flags=["-O2", "-fno-sanitize=all"])


def test_sums_of_extreme_items_and_weights_match(tmp_path):
    """Every item is 255 from its zero point, and a pair of filters has the extreme weights."""
    weights = np.repeat(np.int8([-128, -128, -128, 127, 127, -128, 127, 127]), 900).reshape(8, -1)
    operands, layers = (constant(weights, scale=1),), []
    for zero in -128, 127:
        x, y = tensor((1, 900), "int8", scale=1, zero=zero), tensor((1, 8), "int8", scale=3e5)
        layers.append(Layer("FULLY_CONNECTED", (x, *operands), (y,), {"keep_num_dims": False}))
    inputs = [[np.full((1, 900), item, np.int8) for item in (127, -128)]]
    (outputs,) = assert_matches(network(layers), tmp_path, inputs=inputs, ways=["whole"])
    assert outputs[0].tolist() == [[-98, -98, -98, 97, 97, -98, 97, 97]]


def test_sums_of_int16_beyond_32_bits_match(tmp_path):
    """511 products are the most that fit a word, and a bias can be far larger than one."""
    layers, inputs = [], []
    for depth in 511, 512, 3000:
        weights = np.repeat(np.int8([-128, 127, -128]), depth).reshape(3, -1)
        operands = constant(weights, scale=1), constant([0, 0, -(2**33)], "int64", scale=1)
        x, y = tensor((1, depth), "int16", scale=1), tensor((1, 3), "int16", scale=2**19)
        layers.append(Layer("FULLY_CONNECTED", (x, *operands), (y,), {"keep_num_dims": False}))
        inputs.append(np.full(x.shape, -(2**15), np.int16))
    (outputs,) = assert_matches(network(layers), tmp_path, inputs=[inputs], ways=["whole"])
    assert [it[0, 0] for it in outputs] == [8 * 511, 8 * 512, 8 * 3000]


def at_rounding_edges(layer):
    """With no weights, and a bias on both sides of where each result goes to the next. The totals
    are so large that a factor computed in float32 would move some of those edges."""
    (x, weights, bias), (y,) = layer.inputs, layer.outputs
    scales = np.float32(weights.quantization.scales) / np.float32(1e4)
    factors = x.quantization.scales[0] * scales.astype(float) / y.quantization.scales[0]
    at = np.arange(bias.size)
    totals = ((at // 4 - 20.5) / factors).round() + [-9, -1, 1, 9] * (bias.size // 4)
    axis = weights.quantization.axis
    weights = constant(np.zeros_like(weights.data), scale=scales, axis=axis)
    bias = constant(totals, "int32", scale=scales * np.float32(x.quantization.scales[0]))
    return replace(layer, inputs=(x, weights, bias)), totals, factors


def test_factors_are_computed_and_rounded_as_tflite_micro_does(tmp_path):
    rng, layers = np.random.default_rng(2), []
    for per_channel in False, False, False, True:
        x, options = activations(rng, (1, 1, 1, 160), "int8"), {"per_channel": per_channel}
        layers += dense(rng, x, 160, zero=0, **options), conv(rng, x, 160, zero=0, **options)
        layers.append(depthwise(rng, x, (1, 1), zero=0, **options))
    layers, totals, factors = zip(*map(at_rounding_edges, layers), strict=True)
    (outputs,) = assert_matches(network(layers), tmp_path, runs=1, ways=["whole"])
    for output, total, factor in zip(outputs, totals, factors, strict=True):
        multipliers, shifts = np.transpose([quantize_multiplier(it) for it in factor])
        assert rescale(total, multipliers, shifts).tolist() == output.ravel().tolist()


@pytest.mark.parametrize(
    ("real", "expected"),
    [(0.75, (3 << 29, 0)), (3, (3 << 29, 2)), (1 - 2**-40, (1 << 30, 1)), (2**-33, (0, 0))],
)
def test_multipliers(real, expected):
    assert quantize_multiplier(real) == expected


@pytest.mark.parametrize(
    ("activation", "scale", "expected"),
    [
        ("RELU", 1e38, (-3, 127)),
        ("RELU6", 0.1, (-3, 57)),
        ("RELU6", 1e-40, (-3, 127)),
        ("RELU_N1_TO_1", 0.4, (-6, 0)),  # 2.5 steps in float32, which round away from zero
    ],
)
def test_activation_ranges(activation, scale, expected):
    assert activation_range(activation, tensor([1], "int8", scale=scale, zero=-3)) == expected


def test_reductions_that_end_a_cnn_take_their_input_box_by_box():
    rng = np.random.default_rng(3)
    image, series = activations(rng, (1, 5, 6, 7), "int8"), activations(rng, (1, 9, 7), "float32")
    layers = (
        pool("AVERAGE_POOL_2D", image, (5, 6)),
        pool("MAX_POOL_2D", image, (4, 4), stride=(4, 4)),
        reduction(rng, "MEAN", image, [1, 2]),
        reduction(rng, "MEAN", series, [1]),
        dense(rng, image, 3, depth=image.size),
        dense(rng, series, 3, depth=series.size),
    )
    for layer in layers:
        totals = lowered(layer).totals
        assert totals.grid == grid_of(layer.inputs[0])
        assert totals.nbytes <= 32


def test_a_single_row_streams_along_its_columns():
    rng = np.random.default_rng(4)
    x = activations(rng, (1, 1, 20, 3), "int8")
    for layer in conv(rng, x, 4, (1, 5)), depthwise(rng, x, (1, 5)), pool("MAX_POOL_2D", x, (1, 5)):
        kernel = lowered(layer)
        assert (kernel.reads[0].grid, kernel.domain) == (grid_of(x), grid_of(layer.outputs[0]))
        assert kernel.reads[0].rows.high - kernel.reads[0].rows.low == 4


def test_scratch_does_not_grow_with_a_layer():
    rng = np.random.default_rng(5)
    x = activations(rng, (1, 9, 9, 300), "int8")
    layers = conv(rng, x, 70, (5, 5)), depthwise(rng, x, (9, 9)), dense(rng, x, 9, depth=x.size)
    layers += (transpose_conv(rng, x, 9, (5, 5), stride=(2, 2)),)
    assert [lowered(layer).scratch for layer in layers] == [0, 128, 0, 128]


def damaged_layers():
    rng = np.random.default_rng(6)
    x = activations(rng, (1, 6, 6, 4), "int8")
    convolution, mean = conv(rng, x, 6, (3, 3), padding="VALID"), reduction(rng, "MEAN", x, [1])
    weights = convolution.inputs[1]

    def with_input(layer, at, **changes):
        inputs = list(layer.inputs)
        inputs[at] = replace(inputs[at], **changes)
        return replace(layer, inputs=tuple(inputs))

    def with_options(layer, **options):
        return replace(layer, options={**layer.options, **options})

    return {
        "its stride is 0": replace(convolution, options={}),
        "its dilation is -1": with_options(convolution, dilation_w_factor=-1),
        "spans 9 pixels of an input with 6": with_options(convolution, dilation_h_factor=4),
        "its output has the shape": with_options(convolution, padding="SAME"),
        "activation TANH": with_options(convolution, fused_activation_function="TANH"),
        "pixels of 4096 channels apart": depthwise(
            rng, replace(x, shape=(1, 2, 2, 4096)), (1, 2), dilation=(1, 2**20)
        ),
        "images with 4 axes": with_input(convolution, 0, shape=(6, 6, 4)),
        "do not fit an input with 5": with_input(convolution, 0, shape=(1, 6, 6, 5)),
        "mixes int16 and int8": with_input(convolution, 0, dtype="int16"),
        "weights must be constant": with_input(convolution, 1, data=None),
        "weights have no scale": with_input(convolution, 1, quantization=None),
        "one for each filter": with_input(
            convolution, 1, quantization=weights.quantization._replace(axis=1)
        ),
        "bias has 5 items for 6": with_input(convolution, 2, shape=(5,)),
        "int16 tensors need the zero point 0": conv(
            rng, tensor(x.shape, "int16", scale=1e-4, zero=3), 2
        ),
        "not from 0 to 128": conv(rng, activations(rng, x.shape, "int16"), 2, gain=1e6),
        "bias is int64": with_input(convolution, 2, dtype="int64"),
        "with 3 channels": with_input(depthwise(rng, x, (1, 1)), 0, shape=(1, 6, 6, 3)),
        "its input has the shape": with_options(
            transpose_conv(rng, x, 2, (2, 2), stride=(2, 2)), stride_h=3
        ),
        "cannot make 36x5": with_input(dense(rng, x, 5), 0, shape=(1, 6, 7, 4)),
        "format SHUFFLED": with_options(dense(rng, x, 5), weights_format="SHUFFLED4x16INT8"),
        "its window is 2147483647": with_options(
            pool("MAX_POOL_2D", x, (2, 2), padding="SAME"), filter_width=2**31 - 1
        ),
        "names an axis": with_input(mean, 1, data=np.int32([4])),
        r"along the axes \[3\]": with_input(mean, 1, data=np.int32([-1])),
        "16777216 items to one": reduction(rng, "SUM", replace(x, shape=(2**24,)), [0]),
        "one scale and zero point": replace(
            mean, op="REDUCE_MAX", outputs=(tensor((1, 6, 4), "int8", scale=9),)
        ),
    }


@pytest.mark.parametrize("reason", damaged_layers())
def test_damaged_layers_are_refused_with_the_reason(reason):
    with pytest.raises(UnsupportedError, match=reason):
        lowered(damaged_layers()[reason])
