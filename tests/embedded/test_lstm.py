from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from firmware import assert_matches, assert_same, compiled, random_inputs, reference, run_all
from more_layers import lstm
from tflite_files import constant, network, tensor

from snugfit.embedded.kernels import LOWERINGS
from snugfit.embedded.network import Layer
from snugfit.embedded.tflite import read
from snugfit.errors import UnsupportedError

OP = "UNIDIRECTIONAL_SEQUENCE_LSTM"
TRAINED = Path(__file__).parents[3] / "shared/data/tflite/trained_lstm_int8.tflite"


CASES = [
    {},
    {"batch": 3, "units": 9, "cell_clip": 0.7},
    {"batch": 2, "depth": 1, "units": 1, "time_major": True, "cell_bits": 15},
    {"batch": 3, "depth": 150, "units": 17, "time_major": True, "cell_bits": 10, "cell_clip": 10},
    {"steps": 1, "depth": 8, "units": 70, "cell_bits": 11},
]


def test_it_matches_with_its_state_kept_between_runs(tmp_path):
    rng = np.random.default_rng(0)
    layers = [lstm(rng, dtype, **case) for dtype in ("int8", "int16", "float32") for case in CASES]
    layers += [lstm(rng, "int8", steps=40, gain=30, cell_bits=bits) for bits in (9, 13, 15)]
    assert_matches(network(layers), tmp_path, runs=4, ways=["whole"])


@pytest.mark.skipif(not TRAINED.exists(), reason="needs the shared models")
def test_a_trained_model_matches_bit_for_bit(tmp_path):
    model = read(TRAINED)
    inputs = random_inputs(model, runs=8)
    (found,) = run_all([compiled(model, "least")], inputs, tmp_path)
    assert_same(found, reference(TRAINED.read_bytes(), inputs), model)


def test_the_curves_of_the_gates_match_for_every_16_bit_number(tmp_path):
    x, ops = tensor([2**16], "int16", scale=2**-12), ("LOGISTIC", "TANH")
    layers = [Layer(op, (x,), (tensor(x.shape, "int16", scale=2**-15),)) for op in ops]
    every = np.arange(-(2**15), 2**15, dtype=np.int16)
    assert_matches(network(layers), tmp_path, inputs=[[every]], ways=["whole"])


@pytest.mark.parametrize(
    ("inputs", "options", "reason"),
    [
        ({10: constant([0.0] * 4)}, {}, "peephole"),
        ({16: constant(np.eye(4), "float32")}, {}, "a projection"),
        ({21: constant([0.0] * 4)}, {}, "layer normalisation"),
        ({1: None, 5: None, 12: None}, {}, "CIFG"),
        ({}, {"diagonal_recurrent_tensors": True}, "diagonal"),
        ({}, {"fused_activation_function": "RELU"}, "activation RELU"),
        ({19: tensor([1, 4])}, {}, "two variables"),
        ({14: None}, {}, "3 of its 4 biases"),
        ({2: constant(np.eye(4), "float32")}, {}, r"weights has the shape \(4, 4\)"),
        ({2: tensor([4, 3])}, {}, "must be constant"),
        ({}, {"time_major": True}, "state has the wrong size"),
    ],
)
def test_other_forms_are_refused_by_name(inputs, options, reason):
    layer = lstm(np.random.default_rng(0), "float32")
    changed = tuple(inputs.get(at, it) for at, it in enumerate(layer.inputs))
    with pytest.raises(UnsupportedError, match=reason):
        LOWERINGS[OP](replace(layer, inputs=changed, options=layer.options | options))
