"""IF, WHILE and composite ops, which the reader replaces by the layers of their subgraphs."""

from contextlib import suppress

import numpy as np
import pytest
from firmware import assert_same, compiled, random_inputs, reference, run_all
from tflite_files import constant, model_of, network, pack, state, tensor, write

from snugfit.embedded.kernels import LOWERINGS
from snugfit.embedded.lowering import lower
from snugfit.embedded.network import Layer
from snugfit.embedded.pipeline import run_passes
from snugfit.embedded.tflite import parse
from snugfit.errors import InputError, UnsupportedError


def apply(layers, op, *inputs, shape=None, dtype=None, **options):
    y = tensor(inputs[0].shape if shape is None else shape, dtype or inputs[0].dtype)
    layers.append(Layer(op, inputs, (y,), options))
    return y


def variables():
    """The turn, a sequence, the hidden state, and all hidden states."""
    return tensor([], "int32"), tensor([5, 4]), tensor([4]), tensor([5, 4])


def recurrent(turns=None, layers_of_body=list):
    """A WHILE as the converter writes it for an RNN, and its initial values."""
    test, asked = [], variables()
    more = apply(test, "LESS", asked[0], turns or constant(5), dtype="bool")
    body, (at, sequence, hidden, outputs) = layers_of_body(), (given := variables())
    x = apply(body, "GATHER", sequence, at, shape=[4], axis=0)
    hidden = apply(body, "TANH", apply(body, "SUB", x, hidden))
    starts = apply(body, "PACK", at, constant(0), shape=[2], values_count=2)
    row = apply(body, "RESHAPE", hidden, constant([1, 4]), shape=[1, 4])
    outputs = apply(body, "DYNAMIC_UPDATE_SLICE", outputs, row, starts)
    results = apply(body, "ADD", at, constant(1)), sequence, hidden, outputs
    graphs = {
        "cond_subgraph_index": network(test, asked, [more]),
        "body_subgraph_index": network(body, given, results),
    }
    first = constant(0), tensor([5, 4]), tensor([4]), constant(np.zeros([5, 4], np.float32))
    return Layer("WHILE", first, variables(), graphs)


def branching(condition, x, first="ABS", extra=()):
    graphs = {}
    for key, op in ("then_subgraph_index", first), ("else_subgraph_index", "SIN"):
        layers, given = [*extra], tensor(x.shape)
        y = apply(layers, op, given)
        graphs[key] = network(layers, [given], [y])
    return Layer("IF", (condition, x), (tensor(x.shape),), graphs)


def counting():
    """Layers that add 1 to a variable."""
    count, before = state([1], name="count"), tensor([1])
    layers = [Layer("READ_VARIABLE", (count,), (before,))]
    after = apply(layers, "ADD", before, constant([1.0]))
    return [*layers, Layer("ASSIGN_VARIABLE", (after,), (count,))], count


def test_loops_and_branches_match(tmp_path):
    steps, count = counting()
    loop, tally = recurrent(layers_of_body=lambda: list(steps)), tensor([1])
    layers = [loop, Layer("READ_VARIABLE", (count,), (tally,))]
    holds = apply(layers, "LESS", tensor([1]), constant([0.0]), dtype="bool")
    layers += [branching(holds, loop.outputs[3]), branching(constant([False]), loop.outputs[2])]
    layers.append(none := recurrent(constant(0)))
    outputs = [tally, none.outputs[2], *(it.outputs[0] for it in layers[-3:-1])]
    content = write(model := network(layers, outputs=outputs))
    inputs = random_inputs(model, runs=6)
    assert len({it[2].item() < 0 for it in inputs}) == 2
    (found,) = run_all([compiled(parse(content), "least")], inputs, tmp_path)
    assert_same(found, reference(content, inputs), model)
    assert [it[0].item() for it in found] == [5, 10, 15, 20, 25, 30]
    ops = [it.op for it in run_passes(parse(content)).layers]
    assert [ops.count(it) for it in ("TANH", "LESS", "ABS", "SIN", "SELECT_V2")] == [5, 1, 1, 2, 1]


def test_a_composite_op_is_its_decomposition_unless_it_has_a_kernel(monkeypatch):
    layers, x = [], tensor([3])
    apply(layers, "EXP", apply(layers, "NEG", x))
    options = {"name": "mine", "decomposition_subgraph_index": network(layers)}
    content = write(network([Layer("STABLEHLO_COMPOSITE", (x,), (tensor([3]),), options)]))
    assert [it.layer.op for it in lower(parse(content)).tasks] == ["NEG", "EXP"]
    monkeypatch.setitem(LOWERINGS, "STABLEHLO_COMPOSITE", LOWERINGS["RESHAPE"])
    assert [it.op for it in parse(content).layers] == ["STABLEHLO_COMPOSITE"]


def open_ended():
    loop = recurrent()
    return Layer(loop.op, (tensor([], "int32"), *loop.inputs[1:]), loop.outputs, loop.options)


@pytest.mark.parametrize(
    ("layer", "reason"),
    [
        (open_ended(), "WHILE: .* its turns must follow from constants"),
        (recurrent(constant(2**31 - 1)), "WHILE: .* within 4,096 ops"),
        (branching(tensor([], "bool"), tensor([2]), extra=counting()[0]), "IF: .* change no state"),
        (branching(tensor([], "bool"), tensor([2]), "UNIQUE"), "UNIQUE: snugfit has no kernel"),
    ],
    ids=lambda it: getattr(it, "op", ""),
)
def test_what_has_no_fixed_order_is_refused(layer, reason):
    with pytest.raises(UnsupportedError, match=reason):
        lower(run_passes(parse(write(network([layer])))))


def test_a_subgraph_that_calls_itself_or_is_missing_is_refused():
    model = model_of(network([branching(constant(True), tensor([2]))]))
    main = model.subgraphs[0]
    model.subgraphs[1] = main
    assert [it.op for it in parse(pack(model)).layers] == ["IF"]
    main.operators[0].builtinOptions.elseSubgraphIndex = 9
    with pytest.raises(InputError, match="needs subgraph 9"):
        parse(pack(model))


@pytest.mark.slow
@pytest.mark.filterwarnings("error")
def test_damage_is_refused_or_leaves_a_network_that_can_be_lowered():
    loop = recurrent(constant(2))
    content = write(network([loop, branching(tensor([], "bool"), loop.outputs[2])]))
    rng, lowered = np.random.default_rng(0), 0
    for _ in range(150):
        damaged = bytearray(content)
        damaged[rng.integers(len(content) // 4) * 4] = rng.choice([0, 1, 2, 3, 9, 255])
        with suppress(InputError, UnsupportedError):
            lower(run_passes(parse(bytes(damaged))))
            lowered += 1
    assert 10 < lowered < 140
