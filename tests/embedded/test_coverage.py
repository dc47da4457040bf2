"""Which of TFLite Micro's ops are emitted, with the list taken from its runtime."""

import re
from pathlib import Path

import more_layers
import numpy as np
import simple_layers
import tflite
from firmware import run
from product_layers import RANDOM_LAYERS
from programs import program
from tflite_micro.python.tflite_micro import _runtime

from snugfit.cli import main
from snugfit.embedded import coverage
from snugfit.embedded.kernels import LOWERINGS
from snugfit.integrations.tflite_ops import known_ops

MANUAL = Path(__file__).parents[2] / "docs/tflite-ops.md"


def test_all_built_in_ops_but_control_flow_have_kernels():
    symbols = run(".", program("nm"), "--dynamic", "--demangle", _runtime.__file__).decode()
    registered = set(re.findall(r"Register_(\w+)\(", symbols))
    built_in = {it for it in registered if hasattr(tflite.BuiltinOperator, it)}
    emitted = set(filter(coverage.has_kernel, built_in))
    assert len(emitted) >= 0.9 * len(built_in)
    assert built_in >= coverage.MICRO_BUILT_IN == emitted | {"IF", "WHILE"}


def test_each_kernel_is_among_the_random_layers_that_are_compared():
    rng = np.random.default_rng(0)
    kinds = [*(it for family in more_layers.MICRO.values() for it in family), *more_layers.LITERT]
    kinds += [(make, "float32") for make in RANDOM_LAYERS] * 20
    layers = more_layers.layers_of(kinds, rng)
    layers += [it for family in simple_layers.FAMILIES.values() for it in family(rng)]
    elsewhere = {"READ_VARIABLE", "ASSIGN_VARIABLE", "RELU_N1_TO_1", "RELU_0_TO_1"}
    assert set(LOWERINGS) - {it.op for it in layers} == elsewhere


def test_the_rest_are_listed_with_their_reasons():
    table = known_ops()
    rest = [it for it in table.ops if it.emitted != "yes"]
    assert {"WHILE", "RANGE", "SignalRfft"} <= {it.name for it in rest}
    assert all(it.note and f"  {it.note}" in repr(table) for it in rest)
    counts = table.summary()["built_in"]
    assert counts == {"yes": len(coverage.MICRO_BUILT_IN) - 2, "partly": 2, "no": 0}


def test_the_manual_names_every_op_that_is_emitted():
    named = set(re.findall(r"`(\w+)`", MANUAL.read_text()))
    assert {it.name for it in known_ops().ops if it.emitted != "no"} <= named


def test_the_command_prints_that_list(capsys):
    assert main(["ops", "--tflite"]) == 0
    assert capsys.readouterr().out == f"{known_ops()!r}\n"
    assert main(["ops", "--tflite", "model.tflite"]) == 1
    assert "takes no model" in capsys.readouterr().err
