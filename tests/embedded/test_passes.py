"""Each pass does its job, and changes no result."""

from dataclasses import replace
from itertools import pairwise, permutations

import numpy as np
import pytest
from firmware import assert_same, random_inputs, reference, run_all
from product_layers import activations, conv, dense, pool
from random_networks import add, like, random_network, reshape
from tflite_files import constant, network, state, tensor, write

from snugfit.embedded import DEFAULT_PASSES, Layer, pipeline, register_pass, rewrites
from snugfit.embedded.pipeline import run_passes, with_outputs
from snugfit.embedded.program import compile_network
from snugfit.embedded.tflite import parse
from snugfit.errors import InputError


def ops(model):
    return [layer.op for layer in model.layers]


def assert_unchanged(model, variants, folder, runs=3):
    """TFLite Micro runs the model as it was."""
    inputs = random_inputs(model, runs)
    for outputs in run_all(list(map(compile_network, variants)), inputs, folder):
        assert_same(outputs, reference(write(model), inputs), model)


def test_any_order_of_the_passes_gives_the_same_results(tmp_path):
    model, rng = random_network(3, depth=4), np.random.default_rng(0)
    orders = [(), DEFAULT_PASSES[::-1], rng.permutation(2 * DEFAULT_PASSES)[:8].tolist()]
    assert_unchanged(model, [run_passes(model, order) for order in orders], tmp_path)


def counter():
    """Its output is the sum of its earlier inputs, and it keeps state that nothing needs too."""
    rng, x, total, spare = np.random.default_rng(0), tensor((2, 3)), state((2, 3)), state((2, 3))
    read = Layer("READ_VARIABLE", (total,), (before := tensor((2, 3)),))
    summed = add(rng, before, x)
    writes = (Layer("ASSIGN_VARIABLE", summed.outputs, (it,)) for it in (total, spare))
    return network([read, summed, *writes], outputs=[before])


def test_pruning_keeps_what_feeds_a_later_run(tmp_path):
    pruned = rewrites.prune(model := counter())
    assert ops(pruned) == ["READ_VARIABLE", "ADD", "ASSIGN_VARIABLE"]
    assert_unchanged(model, [pruned, run_passes(model)], tmp_path)


def test_state_is_read_where_it_lies_unless_it_changes_meanwhile():
    model = rewrites.prune(counter())
    read, summed, _ = model.layers

    def run(outputs):
        program = compile_network(replace(model, outputs=outputs))
        return [call.task.layer.op for call in program.routine.calls]

    assert run(summed.outputs) == ["ADD", "ASSIGN_VARIABLE"]
    assert run(read.outputs) == ["READ_VARIABLE", "ADD", "ASSIGN_VARIABLE"]


def test_the_arithmetic_of_shapes_is_folded(tmp_path):
    x, numbers = tensor((1, 4, 3)), [tensor(shape, "int32") for shape in ((3,), (), (2,))]
    ends = map(constant, ([0], [1], [1]))
    model = network(
        [
            Layer("SHAPE", (x,), (numbers[0],), {"out_type": "INT32"}),
            Layer("STRIDED_SLICE", (numbers[0], *ends), (numbers[1],), {"shrink_axis_mask": 1}),
            Layer("PACK", (numbers[1], constant(12)), (numbers[2],), {"values_count": 2}),
            Layer("RESHAPE", (x, numbers[2]), (flat := tensor((1, 12)),)),
        ],
        outputs=[flat, numbers[2]],
    )
    folded = rewrites.fold_constants(model)
    assert ops(folded) == ["RESHAPE"]
    assert_unchanged(model, [folded], tmp_path)


def test_a_relu_is_fused_only_where_no_bit_changes(tmp_path):
    rng, layers, outputs, kept = np.random.default_rng(0), [], [], 0
    for dtype in "int8", "int16", "float32":
        for op, case in (
            *(("RELU", "fuses"), ("RELU6", "fuses"), ("RELU", "rescales")),
            *(("RELU", "is an output too"), ("RELU6", "is clamped already")),
        ):
            x = activations(rng, (1, 5, 4, 3), dtype, zero=0)
            clamp = "RELU_N1_TO_1" if case == "is clamped already" else "NONE"
            (y,) = (maker := conv(rng, x, 4, zero=-20, gain=9, activation=clamp)).outputs
            z = activations(rng, y.shape, dtype) if case == "rescales" else like(y, y.shape)
            layers += maker, Layer(op, (y,), (z,))
            outputs += [z, y] if case == "is an output too" else [z]
            kept += case != "fuses" and (case, dtype) != ("rescales", "float32")
    fused = rewrites.fuse_activations(model := network(layers, outputs=outputs))
    assert sum(op.startswith("RELU") for op in ops(fused)) == kept == 8
    assert_unchanged(model, [fused], tmp_path)


def test_a_flatten_stays_where_a_dense_layer_keeps_its_axes():
    rng, x = np.random.default_rng(0), tensor((1, 4, 6))
    flat = reshape(x, (1, 24))
    for keep, left in (False, []), (True, ["RESHAPE"]):
        model = network([flat, dense(rng, *flat.outputs, 3, keep=keep)])
        assert ops(rewrites.skip_flattens(model)) == [*left, "FULLY_CONNECTED"]


def test_reshaped_weights_are_no_flatten():
    weights = reshape(constant(np.ones(12, np.float32)), (3, 4))
    layer = Layer("FULLY_CONNECTED", (tensor((1, 4)), *weights.outputs), (tensor((1, 3)),))
    passed = run_passes(network([weights, layer]), ["skip_flattens", "fold_constants"])
    assert passed.layers[0].inputs[1].data.shape == (3, 4)


def branches(seed):
    """Three branches that each grow and shrink, stored one level after another."""
    rng, x = np.random.default_rng(seed), tensor((1, 6, 6, 2))
    wide = [conv(rng, x, int(rng.integers(2, 30))) for _ in range(3)]
    narrow = [conv(rng, *it.outputs, int(rng.integers(1, 12))) for it in wide]
    return network([*wide, *narrow])


def peak(model, layers):
    """Of whole tensors, counted naively; None if the order is not valid."""
    made, highest = set(model.inputs), 0
    for at, layer in enumerate(layers):
        if layer.inputs[0] not in made:
            return None
        made.update(layer.outputs)
        needed = {*model.outputs, *layer.outputs, *(it.inputs[0] for it in layers[at:])}
        highest = max(highest, sum(it.nbytes for it in made & needed))
    return highest


@pytest.mark.parametrize("seed", range(10))
def test_the_order_is_the_best_of_all(seed):
    model = branches(seed)
    best = min(filter(None, (peak(model, order) for order in permutations(model.layers))))
    assert peak(model, rewrites.reorder(model).layers) == best


def test_an_order_that_is_as_good_as_any_is_kept():
    x = tensor((1, 4, 4, 1))
    model = network([pool(op, x, (2, 2)) for op in ("MAX_POOL_2D", "AVERAGE_POOL_2D")])
    assert rewrites.reorder(model).layers == model.layers


def named():
    names = "in", "conv/Relu;conv/BiasAdd", "twin", "twin", "7"
    tensors = [tensor((2,), name=name) for name in names]
    layers = (Layer("TANH", (a,), (b,)) for a, b in pairwise(tensors))
    return parse(write(network(list(layers))))


@pytest.mark.parametrize(
    ("typed", "number"),
    [("conv/Relu;conv/BiasAdd", 1), ("conv/BiasAdd", 1), (3, 3), ("2", 2), ("7", 4), ("in", 0)],
)
def test_outputs_are_chosen_by_name_or_by_number(typed, number):
    model = named()
    assert with_outputs(model, [typed]).outputs == (model.tensors[number],)
    assert len(run_passes(with_outputs(model, [typed])).layers) == number


@pytest.mark.parametrize(
    ("typed", "message"),
    [("twin", "numbers: 2, 3"), ("conv/Relu6", "did you mean 'conv/Relu"), ("99", "'99'")],
)
def test_an_output_that_is_not_one_tensor_is_explained(typed, message):
    with pytest.raises(InputError, match=message):
        with_outputs(named(), [typed])


@pytest.mark.parametrize(
    ("faulty", "message"),
    [
        (lambda it: None, "returned a NoneType"),
        (lambda it: replace(it, layers=it.layers[::-1]), "'twin' to be read before"),
        (lambda it: replace(it, layers=it.layers * 2), "made twice"),
        (lambda it: replace(it, layers=it.layers[:-1]), "makes the output '7'"),
    ],
)
def test_a_pass_that_breaks_the_network_is_named(faulty, message, monkeypatch):
    monkeypatch.setattr(pipeline, "_PASSES", {})
    register_pass("mine")(faulty)
    with pytest.raises(InputError, match=f"the pass mine .*{message}"):
        run_passes(named(), ["mine"])
