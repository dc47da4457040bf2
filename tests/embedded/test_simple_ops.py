"""The ops that have no weights, against TFLite Micro, or against NumPy where that lacks them."""

import numpy as np
import pytest
import simple_layers as some
from firmware import assert_matches, compiled, random_inputs, reference, run, write_c
from programs import program
from tflite_files import constant, network, state, tensor, write

from snugfit.embedded.kernel import grid_of
from snugfit.embedded.kernels import LOWERINGS
from snugfit.embedded.kernels.unary import byte_table
from snugfit.embedded.network import Layer

WAYS = "in place", "strips"  # between them: whole tensors, shared memory, rings and columns
IMAGE = 1, 6, 8, 4


def int8(shape=IMAGE, scale=0.05, zero=3):
    return tensor(shape, "int8", scale=scale, zero=zero)


def lowered(layer):
    return LOWERINGS[layer.op](layer)


@pytest.mark.parametrize("family", some.FAMILIES)
@pytest.mark.slow
def test_random_layers_match(family, tmp_path):
    layers = some.FAMILIES[family](np.random.default_rng(0))
    assert_matches(network(layers), tmp_path, ways=WAYS)


def test_tables_match_for_every_input_at_many_scales():
    rng = np.random.default_rng(0)
    layers = [some.activation(rng, op, "int8", [256]) for op in some.ACTIVATIONS for _ in range(25)]
    for pair in [*(("int8", it) for it in some.CONVERSIONS["int8"]), ("uint8", "int8")]:
        layers += [some.conversion(rng, *pair, [256]) for _ in range(10)]
    for op, scale, zero in [("TANH", 2**-7, 0), ("LOGISTIC", 2**-8, -128)]:
        y = {"scale": scale, "zero": zero}
        layers += [Layer(op, (int8([256], it),), (int8([256], **y),)) for it in (1e-6, 5, 15, 40)]
    model = network(layers)
    every = [(np.arange(256) + np.iinfo(it.dtype).min).astype(it.dtype) for it in model.inputs]
    (expected,) = reference(write(model), [every])
    for layer, results in zip(layers, expected, strict=True):
        np.testing.assert_array_equal(byte_table(layer), results, str(layer), strict=True)


def test_only_a_sound_layer_of_8_bits_has_a_table():
    assert byte_table(Layer("RELU", (tensor([4]),), (tensor([4]),))) is None
    assert byte_table(Layer("RELU", (int8([4]),), (int8([5]),))) is None
    assert byte_table(Layer("RESHAPE", (int8([4]),), (int8([4]),))) is None


def test_sums_match_for_every_pair_of_inputs(tmp_path):
    """Scales of round numbers make ties, which no linear function rounds as TFLite Micro does."""
    rng, square, layers = np.random.default_rng(0), (256, 256), []
    scales = [*rng.uniform(0.01, 0.1, (3, 3)), (1, 1e-9, 50), (1, 3, 0.01), (1, 1, 2)]
    for at, three in enumerate(scales):
        a, b, y = (int8(square, it, rng.integers(-50, 50)) for it in three)
        options = {"fused_activation_function": some.FUSED[at * (at < 3)]}
        layers.append(Layer(("ADD", "SUB")[at % 2], (a, b), (y,), options))
    is_linear = ["sf_linear_s8" in lowered(layer).code for layer in layers]
    assert is_linear == [True] * 3 + [False] * 3
    pairs = list(np.indices(square).astype(np.int8)) * len(layers)
    assert_matches(network(layers), tmp_path, inputs=[pairs], ways=["whole"])


def test_pytorchs_images_are_transposed_along_their_columns_and_padded(tmp_path):
    layers = []
    for dtype in "int8", "int16", "float32":
        make, widths = some.maker(np.random.default_rng(0), dtype), [[0, 0], [1, 1], [2, 0], [0, 0]]
        planes, image = make([1, 3, 5, 14]), make([1, 5, 14, 3])
        layers.append(Layer("TRANSPOSE", (planes, constant([0, 2, 3, 1])), (image,)))
        assert "sf_copy_across" in lowered(layers[-1]).code
        for value in 0, 7:
            inputs = image, constant(widths), make([1], data=np.array([value], dtype))
            layers.append(Layer("PADV2", inputs, (make([1, 7, 16, 3]),)))
    assert_matches(network(layers), tmp_path, ways=WAYS)


def test_variables_keep_a_window_of_earlier_inputs(tmp_path):
    window = state([1, 4, 1, 3], "int8", scale=0.05, zero=3)
    before, after, joined = int8(window.shape), int8(window.shape), int8([1, 6, 1, 3])
    last = constant([0, 2, 0, 0]), constant(window.shape)
    layers = [
        Layer("READ_VARIABLE", (window,), (before,)),
        Layer("CONCATENATION", (before, int8([1, 2, 1, 3])), (joined,), {"axis": 1}),
        Layer("SLICE", (joined, *last), (after,)),
        Layer("ASSIGN_VARIABLE", (after,), (window,)),
    ]
    model = network(layers, outputs=[joined, before])
    assert_matches(model, tmp_path, runs=4, ways=["rows", "least"])


def test_an_op_on_many_tensors_takes_little_stack(tmp_path):
    whole, steps = [1, 3, 30, 2], tuple(int8([1, 3, 2]) for _ in range(30))
    layers = [
        Layer("UNPACK", (int8(whole),), steps, {"axis": 2, "num": 30}),
        Layer("PACK", steps[::-1], (int8(whole),), {"axis": 2, "values_count": 30}),
    ]
    assert_matches(network(layers), tmp_path, ways=["least"])
    write_c(compiled(network(layers), "least"), tmp_path)
    run(tmp_path, program("gcc"), "-Werror=stack-usage=512", "-c", "net.c")


def _beyond_tflite_micro(rng):
    """Layers, each with a function that gives its result."""
    for op, low in [("RELU_N1_TO_1", -1), ("RELU_0_TO_1", 0)]:
        yield Layer(op, (tensor([40]),), (tensor([40]),)), lambda x, low=low: x.clip(low, 1)
        layer = Layer(op, (int8([400], 1 / 16, 3),), (int8([400], 1 / 64, -9),))
        yield layer, lambda x, low=low: ((x - 3.0) / 16).clip(low, 1) * 64 - 9
    indices = [
        (np.s_[None, ..., ::-2], "int16"),
        (np.s_[1, None, 1:, ..., None], "int64"),
        (np.s_[..., -1, 1:3], "uint8"),
        (np.s_[::-1, 1:], "float32"),
    ]
    for index, dtype in indices:
        layer = some.indexed(some.maker(rng, dtype), (3, 4, 2, 2, 5), index)
        yield layer, lambda x, index=index: x[index]
    begin_length_step = constant([2, -4]), constant([4, 3]), constant([1, 2])
    inputs, y = (tensor((9, 5)), *begin_length_step), tensor((4, 2))
    yield Layer("STRIDED_SLICE", inputs, (y,), {"offset": True}), lambda x: x[2:6, 1:4:2]

    shape, order = (3, 2, 3, 2, 3, 2), [5, 3, 1, 4, 2, 0]
    y = tensor(np.take(shape, order))
    yield Layer("TRANSPOSE", (tensor(shape), constant(order)), (y,)), lambda x: x.transpose(order)
    terms = tensor((2, 1, 2, 1, 2)), tensor((3, 1, 3, 1, 3, 1))
    yield Layer("SUB", terms, (tensor(shape),)), np.subtract
    x, y = tensor((1, 2) * 3, "int16"), tensor((3, 4) * 3, "int16")
    yield Layer("PAD", (x, constant([[1, 1]] * 6)), (y,)), lambda x: np.pad(x, 1)
    layer = Layer("ARG_MAX", (tensor(IMAGE), constant(3)), (tensor(IMAGE[:3], "int64"),))
    yield layer, lambda x: x.argmax(3)
    layer = Layer("QUANTIZE", (tensor([99]),), (tensor([99], "uint8", scale=2**-6, zero=100),))
    yield layer, lambda x: (np.round(x * 64) + 100).clip(0, 255)
    # TFLite Micro stops if the exponentials add up to 512 or more.
    y = tensor([1, 5000], "int16", scale=2**-16, zero=-(2**15))
    layer = Layer("SOFTMAX", (int8(y.shape),), (y,), {"beta": 0.0})
    yield layer, lambda x: np.full(x.shape, round(2**16 / 5000) - 2**15)


def test_what_tflite_micro_lacks_follows_numpy(tmp_path):
    cases = list(_beyond_tflite_micro(np.random.default_rng(0)))
    model = network([layer for layer, _ in cases])
    inputs, expected = random_inputs(model, runs=2), []
    for arrays in inputs:
        given = dict(zip(model.inputs, arrays, strict=True))
        expected.append([f(*(given[t] for t in it.operands if t in given)) for it, f in cases])
    assert_matches(model, tmp_path, inputs=inputs, expected=expected, ways=WAYS)


def test_quantize_rounds_halves_away_from_zero_and_saturates(tmp_path):
    below_half = np.nextafter(np.float32(0.5), np.float32(0))
    reals = [0.5, -0.5, 2.5, -2.5, below_half, -below_half, 1e30, -np.inf, np.nan]
    stored = [4, 2, 6, 0, 3, 3, 127, -128, -128]
    model = network([Layer("QUANTIZE", (tensor([9]),), (int8([9], 1.0),))])
    inputs = [[np.array(reals, np.float32)]]
    assert_matches(model, tmp_path, inputs=inputs, expected=[[stored]], ways=["whole"])


@pytest.mark.parametrize(
    ("layer", "needed"),
    [
        (Layer("ADD", (int8(), int8()), (int8(),)), [((2, 3), (4, 6))] * 2),
        (Layer("MUL", (int8(), int8([1, 1, 1, 4])), (int8(),)), [((2, 3), (4, 6)), ((0, 1),) * 2]),
        (Layer("HARD_SWISH", (int8(),), (int8(),)), [((2, 3), (4, 6))]),
        (
            Layer("CONCATENATION", (int8(), int8()), (int8([1, 6, 8, 8]),), {"axis": 3}),
            [((2, 3), (4, 6))] * 2,
        ),
        (
            Layer(
                "PAD", (int8(), constant([[0, 0], [1, 0], [2, 1], [0, 0]])), (int8([1, 7, 11, 4]),)
            ),
            [((0, 1),) * 2, ((1, 2), (2, 4))],
        ),
        (
            some.indexed(tensor, (1, 9, 20, 2), np.s_[:, 1::2, ::3, ::-1]),
            [((5, 6), (12, 16))],
        ),
        (
            Layer("RESIZE_NEAREST_NEIGHBOR", (int8(), constant([12, 16])), (int8([1, 12, 16, 4]),)),
            [((1, 2), (2, 3))],
        ),
        (
            Layer(
                "RESIZE_BILINEAR",
                (int8(), constant([12, 16])),
                (int8([1, 12, 16, 4]),),
                {"half_pixel_centers": True},
            ),
            [((0, 2), (1, 4))],
        ),
    ],
    ids=lambda it: getattr(it, "op", ""),
)
def test_a_strip_of_a_row_needs_no_more_than_it_reads(layer, needed):
    kernel = lowered(layer)
    assert kernel.domain == grid_of(layer.outputs[0])
    assert [it.needed(((2, 3), (4, 6))) for it in kernel.access.operands] == needed


@pytest.mark.parametrize(
    ("layer", "is_view"),
    [
        (Layer("RESHAPE", (int8(),), (int8([1, 192]),)), True),
        (Layer("TRANSPOSE", (int8(), constant([1, 2, 0, 3])), (int8([6, 8, 1, 4]),)), True),
        (Layer("TRANSPOSE", (int8(), constant([0, 2, 1, 3])), (int8([1, 8, 6, 4]),)), False),
        (Layer("PACK", (int8(),), (int8([1, *IMAGE]),)), True),
        (Layer("PAD", (int8(), constant([[0, 0]] * 4)), (int8(),)), True),
        (some.indexed(tensor, IMAGE, np.s_[0, :, None]), True),
        (some.indexed(tensor, IMAGE, np.s_[:, :5]), False),
        (some.indexed(tensor, IMAGE, np.s_[:, ::-1]), False),
        (Layer("QUANTIZE", (int8(),), (int8(),)), True),
        (Layer("RELU", (int8(zero=-128),), (int8(zero=-128),)), True),
        (Layer("RELU", (int8(),), (int8(),)), False),
        (Layer("ASSIGN_VARIABLE", (tensor([3]),), (state([3]),)), False),
    ],
    ids=lambda it: getattr(it, "op", ""),
)
def test_an_op_that_changes_no_byte_is_a_view(layer, is_view):
    assert lowered(layer).is_view == is_view
