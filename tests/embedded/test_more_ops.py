"""Functions, comparisons, lookups and matrix products, against TFLite Micro or else LiteRT."""

import shutil

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from cortex_m import CORES, GCC, run_on
from firmware import assert_matches, assert_same, compiled, reference, run, run_all, write_c
from more_layers import (
    LITERT,
    MICRO,
    along_last_axis,
    function,
    inputs_for,
    layers_of,
    lstm,
    matmul,
    pairwise,
    svdf,
)
from programs import program
from random_networks import MORE_BLOCKS, random_network
from tflite_files import constant, network, tensor, write

from snugfit.embedded.kernel import grid_of
from snugfit.embedded.kernels import LOWERINGS
from snugfit.embedded.network import Layer
from snugfit.embedded.tflite import parse

# Between them: whole tensors, shared memory, rings and columns.
WAYS = pytest.param("in place", marks=pytest.mark.slow), "strips"
IMAGE = 1, 6, 8, 4


def litert(content, inputs):
    """The outputs of LiteRT's reference kernels."""
    kernels = OpResolverType.BUILTIN_REF
    oracle = Interpreter(model_content=content, experimental_op_resolver_type=kernels)
    oracle.allocate_tensors()
    found = []
    for arrays in inputs:
        for it, array in zip(oracle.get_input_details(), arrays, strict=True):
            oracle.set_tensor(it["index"], array)
        oracle.invoke()
        found.append([oracle.get_tensor(it["index"]) for it in oracle.get_output_details()])
    return found


FAMILIES = {name: (kinds, reference) for name, kinds in MICRO.items()} | {
    "LiteRT": (LITERT, litert)
}


def case(layers, rng, oracle=reference, runs=3):
    model = network(layers)
    inputs = [inputs_for(rng, model) for _ in range(runs)]
    return model, {"inputs": inputs, "expected": oracle(write(model), inputs)}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("family", FAMILIES)
def test_random_layers_match(family, way, tmp_path):
    (kinds, oracle), rng = FAMILIES[family], np.random.default_rng(0)
    model, runs = case(layers_of(kinds, rng), rng, oracle)
    assert_matches(model, tmp_path, ways=[way], **runs)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("seed", "dtype"), [(0, "int8"), (1, "float32"), (2, "int8"), (3, "int16")]
)
def test_random_networks_stream_through_them(seed, dtype, tmp_path):
    blocks = MORE_BLOCKS[: 3 if dtype == "int16" else None] * 4
    model = random_network(seed, dtype, 5, blocks)
    assert_matches(model, tmp_path, ways=["least"])


def assert_matches_on(core, folder, model, runs, *builds, compiler=GCC):
    program("arm-none-eabi-gcc"), program("qemu-system-arm")
    write_c(compiled(parse(write(model)), "whole"), folder)
    for flags in builds:
        build = run_on(core, folder, model, runs["inputs"], flags, compiler)
        assert_same([it.outputs for it in build.runs], runs["expected"], model, str(flags))
        assert build.largest_frame <= 512


@pytest.mark.slow
@pytest.mark.parametrize("core", CORES)
@pytest.mark.parametrize("oracle", [reference, litert])
def test_random_layers_match_on_a_cortex_m(core, oracle, tmp_path):
    rng = np.random.default_rng(list(CORES).index(core) + 1)
    kinds = [it for kinds, own in FAMILIES.values() if own is oracle for it in kinds]
    assert_matches_on(core, tmp_path, *case(layers_of(kinds, rng), rng, oracle), ["-O2"])


@pytest.mark.slow
@pytest.mark.parametrize("core", CORES)
def test_dot_products_match_with_every_remainder_and_with_few_registers(core, tmp_path):
    rng = np.random.default_rng(0)
    sizes = [(2, depth, count) for depth, count in zip(range(61, 70), range(30, 39), strict=True)]
    layers = [matmul(rng, "int8", it, ([], []), (False, y)) for it in sizes for y in (False, True)]
    layers += [matmul(rng, "int8", (3, 5, 21), ([], []), (True, y)) for y in (False, True)]
    layers.append(lstm(rng, "int16", steps=2, depth=259, units=9))
    layers += [make(rng, dtype) for make in (svdf, svdf, lstm) for dtype in ("int8", "int16")]
    builds = ["-O0", "-ffixed-r9"], ["-Os"], ["-O2", "-mno-unaligned-access"]
    assert_matches_on(core, tmp_path, *case(layers, rng, runs=9), *builds)
    if shutil.which("clang"):
        assert_matches_on(core, tmp_path, *case(layers, rng), ["-O2"], compiler="clang")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("oracle", "of_int8", "of_int16"),
    [
        (reference, "ABS RSQRT ELU", "ABS RSQRT RELU RELU6 LEAKY_RELU LOGISTIC TANH"),
        (litert, "GELU EXP LOG SQRT", "GELU EXP LOG SQRT"),
    ],
)
def test_functions_match_for_every_input(oracle, of_int8, of_int16, tmp_path):
    rng = np.random.default_rng(1)
    layers = [function(op, rng, "int8", [2**8]) for op in of_int8.split() * 8]
    layers += [function(op, rng, "int16", [2**16]) for op in of_int16.split() * 2]
    if "GELU" in of_int16:  # a table that differs if erfc is correctly rounded, and not glibc's
        x, y = (tensor([2**16], "int16", scale=it) for it in (2**-14, 3.282498801127076e-05))
        layers.append(Layer("GELU", (x,), (y,)))
    model, every = network(layers), []
    for it in model.inputs:
        values = np.arange(it.size) - it.size // 2
        least = it.quantization.zero_points[0] if it.name == "positive" else None
        every.append(values.clip(least, it.size).astype(it.dtype))
    expected = oracle(write(model), [every])
    assert_matches(model, tmp_path, inputs=[every], expected=expected, ways=["whole"])


@pytest.mark.slow
def test_rare_roundings_match(tmp_path):
    rng = np.random.default_rng(0)
    ops = ("SOFTMAX", "int16"), ("LOG_SOFTMAX", "int8"), ("L2_NORMALIZATION", "int8")
    layers = [along_last_axis(op, rng, it, [1000, n]) for op, it in ops for n in (2, 3, 10, 30)]
    for op, dtype in [("DIV", "int8"), ("LESS", "int8"), ("SQUARED_DIFFERENCE", "int16")] * 2:
        layers.append(pairwise(op, rng, dtype, [[200, 200]] * 2))
    layers += [matmul(rng, it, (150, 8, 150), ([], [])) for it in ("int8", "int16")]
    model, runs = case(layers, rng, runs=1)
    assert_matches(model, tmp_path, ways=["whole"], **runs)


@pytest.mark.slow
def test_rare_roundings_of_int16_quotients_match(tmp_path):
    rng = np.random.default_rng(0)
    a, b, y = (tensor([2**16], "int16", scale=it) for it in (2.3e-4, 2.1e-4, 8.9e-5))
    model = network([Layer("DIV", (a, b), (y,), {"fused_activation_function": "NONE"})])
    inputs = [[*rng.integers(2**11, 2**15, (2, 2**16), np.int16)]]
    expected = litert(write(model), inputs)
    assert_matches(model, tmp_path, inputs=inputs, expected=expected, ways=["whole"])


def test_what_no_oracle_computes_is_near_the_real_function(tmp_path):
    def gelu(x):
        return x / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3)))

    def real(array, like):
        (scale,), (zero,), _ = like.quantization
        return (array.astype(float) - zero) * scale

    rng = np.random.default_rng(0)
    curves = {"NEG": np.negative, "SQUARE": np.square, "SIN": np.sin, "GELU": gelu}
    layers = [function(op, rng, it, [500]) for op in curves for it in ("int8", "int16")]
    layers[-2:] = [function("GELU", rng, it, [500], approximate=True) for it in ("int8", "int16")]
    model = network(layers)
    inputs = inputs_for(rng, model)
    (found,) = run_all([compiled(model, "whole")], [inputs], tmp_path)[0]
    for layer, array, results in zip(layers, inputs, found, strict=True):
        (x,), (y,), limits = layer.inputs, layer.outputs, np.iinfo(array.dtype)
        exact = curves[layer.op](real(array, x))
        # Interpolation cuts the corner where results start to saturate.
        is_inside = np.abs(exact / y.quantization.scales[0]) < 30000
        expected = exact.clip(*real(np.array([limits.min, limits.max]), y))
        errors = np.abs(real(results, y) - expected)[is_inside] / y.quantization.scales[0]
        assert errors.max() <= (0.51 if y.dtype == "int8" else 4), layer.op


def _where_the_oracles_stop():
    """Layers, each with its inputs and its result."""
    least, most, table = -(2**31), 2**31 - 1, np.float32([[1, 2], [3, 4], [5, 6]])
    wild = np.int32([-1, 3, least, most])
    yield "GATHER", [table, wild], table[[0, 2, 0, 2]]
    yield "GATHER", [table, np.int64([2**32 + 1, -(2**63)])], table[[2, 0]]
    yield "EMBEDDING_LOOKUP", [wild, table], table[[0, 2, 0, 2]]
    yield "GATHER_ND", [table, np.int32([[most, most], [least, 2], [1, -1]])], np.float32([6, 2, 3])
    update = [table, np.float32([[9]]), np.int64([2**40, -5])]
    yield "DYNAMIC_UPDATE_SLICE", update, np.float32([[1, 2], [3, 4], [9, 6]])
    pairs = [np.int32([least, 7, -7, 7]), np.int32([-1, 0, 2, -2])]
    yield "DIV", pairs, np.int32([least, 0, -3, -3])
    yield "FLOOR_DIV", pairs, np.int32([least, 0, -4, -4])
    yield "FLOOR_MOD", pairs, np.int32([0, 0, 1, -1])
    yield "FLOOR_DIV", [np.float32([1]), np.float32([0.1])], np.float32([9])
    reals = np.float32([np.nan, -np.inf, 1e30, -2.9, 3e9])
    yield "CAST", [reals], np.int64([0, -(2**63), 2**63 - 1, -2, 3 * 10**9])
    yield "CAST", [reals], np.int32([0, least, most, -2, most])
    yield "CAST", [reals], np.uint32([0, 0, 2**32 - 1, 0, 3 * 10**9])
    yield "ROUND", [np.float32([0.5, 1.5, -2.5])], np.float32([0, 2, -2])
    yield "NOT_EQUAL", [np.float32([np.nan, np.inf])] * 2, np.bool_([True, False])
    yield "GREATER_EQUAL", [np.float32([np.nan, np.inf])] * 2, np.bool_([False, True])
    yield "BROADCAST_ARGS", [np.int64([1, 3]), np.int64([2, 5, 1])], np.int64([2, 5, 3])


def test_no_input_makes_a_kernel_trap_or_leave_its_tensors(tmp_path):
    layers, inputs, expected = [], [], []
    for op, arrays, result in _where_the_oracles_stop():
        *operands, y = (tensor(it.shape, it.dtype) for it in (*arrays, result))
        layers.append(Layer(op, tuple(operands), (y,)))
        inputs, expected = [*inputs, *arrays], [*expected, result]
    x, by, y, root = (tensor([3], "int8", scale=0.25, zero=5) for _ in range(4))
    layers += [Layer("DIV", (x, by), (y,)), Layer("RSQRT", (x,), (root,))]
    inputs += np.int8([21, 5, -9]), np.int8([5, 5, 5])
    expected += np.int8([127, 5, -128]), np.int8([7, 127, 127])
    assert_matches(network(layers), tmp_path, inputs=[inputs], expected=[expected], ways=["whole"])


def f(*shape):
    return tensor(shape or IMAGE)


SAME, ALL = ((2, 3), (4, 6)), ((0, 1), (0, 1))
HALO = constant([[0, 0], [1, 1], [1, 0], [0, 0]])


@pytest.mark.parametrize(
    ("layer", "needed", "is_in_place"),
    [
        (Layer("GELU", (f(),), (f(),)), [SAME], True),
        (Layer("DIV", (f(), f(4)), (f(),)), [SAME, ALL], True),
        (Layer("LESS", (f(), f()), (tensor(IMAGE, "bool"),)), [SAME, SAME], False),
        (Layer("SELECT_V2", (tensor(IMAGE, "bool"), f(1), f()), (f(),)), [SAME, ALL, SAME], True),
        (Layer("ADD_N", (f(), f(), f()), (f(),)), [SAME] * 3, True),
        (Layer("LOG_SOFTMAX", (f(),), (f(),)), [SAME], False),
        (Layer("CUMSUM", (f(), constant(3)), (f(),)), [SAME], False),
        (
            Layer("GATHER", (f(), constant([3, 0])), (f(1, 6, 8, 2),), {"axis": 3}),
            [SAME, ALL],
            False,
        ),
        (
            Layer("EMBEDDING_LOOKUP", (tensor([6, 8], "int32"), f(9, 4)), (f(6, 8, 4),)),
            [ALL] * 2,
            False,
        ),
        (Layer("BATCH_MATMUL", (f(), f(4, 5)), (f(1, 6, 8, 5),)), [SAME, ALL], False),
        (
            Layer("BATCH_MATMUL", (f(), f(6, 4, 5)), (f(1, 6, 8, 5),)),
            [SAME, ((2, 3), (0, 4))],
            False,
        ),
        (Layer("MIRROR_PAD", (f(), HALO), (f(1, 8, 9, 4),)), [((0, 4), (3, 7))], False),
        (
            Layer("DEPTH_TO_SPACE", (f(),), (f(1, 12, 16, 1),), {"block_size": 2}),
            [((1, 2), (2, 3))],
            False,
        ),
        (
            Layer("SPACE_TO_DEPTH", (f(1, 12, 16, 1),), (f(),), {"block_size": 2}),
            [((4, 6), (8, 12))],
            False,
        ),
    ],
    ids=lambda it: getattr(it, "op", ""),
)
def test_a_strip_of_a_row_needs_no_more_than_it_reads(layer, needed, is_in_place):
    kernel = LOWERINGS[layer.op](layer)
    assert kernel.domain == grid_of(layer.outputs[0])
    assert [it.needed(SAME) for it in kernel.access.operands] == needed
    assert kernel.reads[0].itemwise == is_in_place


@pytest.mark.slow
def test_the_c_of_every_kernel_is_also_cxx(tmp_path):
    kinds = [it for kinds, _ in FAMILIES.values() for it in kinds]
    write_c(compiled(network(layers_of(kinds, np.random.default_rng(0))), "whole"), tmp_path)
    run(tmp_path, program("g++"), "-xc++", "-Wall", "-Wextra", "-Werror", "-fsyntax-only", "net.c")


def test_a_sum_of_many_tensors_takes_little_stack(tmp_path):
    model = network([Layer("ADD_N", tuple(f() for _ in range(40)), (f(),))])
    write_c(compiled(model, "least"), tmp_path)
    run(tmp_path, program("gcc"), "-Werror=stack-usage=512", "-c", "net.c")
