"""Users' kernels and passes, when they are right and when they are nearly so."""

import json
from dataclasses import replace

import numpy as np
import pytest
from firmware import random_inputs, run_all
from tflite_files import constant, network, tensor, write

from snugfit.cli import main
from snugfit.embedded import Kernel, Layer, Read, pipeline, register_kernel, register_pass
from snugfit.embedded.kernels import LOWERINGS
from snugfit.embedded.pipeline import run_passes
from snugfit.embedded.program import compile_network
from snugfit.errors import InputError


@pytest.fixture(autouse=True)
def tables_as_they_were(monkeypatch):
    monkeypatch.setattr(pipeline, "_PASSES", dict(pipeline._PASSES))
    lowerings = dict(LOWERINGS)
    yield
    LOWERINGS.clear()
    LOWERINGS.update(lowerings)


def weighted_sum(layer):
    """It knows nothing of fused activations."""
    code = (
        "for (int i = 0; i < 6; ++i) ((float *)sf_write($out0, 0, 0))[i] = (float)("
        "((const float *)sf_read($in0, 0, 0))[i] + ((const float *)sf_read($in1, 0, 0))[i] * "
        "($k[0] / $k[1])); // a comment that is long, has commas, and must stay on its own line"
    )
    constants = {"k": np.array([3e300, 1e300])}
    return Kernel(code, tuple(map(Read, layer.inputs)), layer.outputs, constants=constants)


def test_no_pass_folds_or_fuses_what_a_user_has_a_kernel_for(tmp_path):
    register_kernel("ADD")(weighted_sum)
    x, fixed, y, z = (tensor((2, 3)) for _ in range(4))
    ones = constant(np.ones((2, 3), np.float32))
    layers = Layer("ADD", (ones, ones), (fixed,)), Layer("ADD", (fixed, x), (y,))
    model = network([*layers, Layer("RELU", (y,), (z,))])
    inputs = [[4 * it for it in arrays] for arrays in random_inputs(model, runs=1)]
    (((found,),),) = run_all([compile_network(run_passes(model))], inputs, tmp_path)
    np.testing.assert_allclose(found, np.maximum(4 + 3 * inputs[0][0], 0), rtol=1e-6)
    assert found.min() == 0


def negation():
    return network([Layer("Negate", (tensor((1, 4, 3, 2)),), (tensor((1, 4, 3, 2)),))])


@pytest.mark.parametrize(
    ("slip", "message"),
    [
        (lambda it: None, "is a NoneType; return a Kernel"),
        (lambda it: 1 / 0, r"failed at .*test_plugins.py, line \d+: ZeroDivisionError"),
        (lambda it: replace(it, code="$0"), "a name after each"),
        (lambda it: replace(it, reads=it.reads[0]), "a tuple of Reads"),
        (lambda it: replace(it, reads=(Read(tensor((2,))),)), "not among the layer's inputs"),
        (lambda it: replace(it, writes=it.writes[0]), "the layer's outputs"),
        (lambda it: replace(it, writes=(it.reads[0].tensor,)), "the layer's outputs"),
        (lambda it: replace(it, constants={"k": [1, 2]}), "NumPy arrays"),
        (lambda it: replace(it, domain=(1, 4, 3, 2)), "not rows and columns of 1x4x3x2"),
        (lambda it: replace(it, domain=(5, 1)), "not rows and columns"),
        (lambda it: replace(it, domain=(1, 1)), "needs a domain"),
    ],
)
def test_a_slip_in_a_kernel_is_named(slip, message):
    @register_kernel("Negate")
    def lower(layer):
        return slip(Kernel(";", (Read.pointwise(*layer.inputs, (4, 3)),), layer.outputs, (4, 3)))

    with pytest.raises(InputError, match=f"the kernel for Negate .*{message}"):
        compile_network(negation())


def test_a_kernel_can_decline_a_layer():
    @register_kernel("Negate")
    def lower(layer):
        raise NotImplementedError("it is too small")

    with pytest.raises(NotImplementedError, match="Negate: it is too small"):
        compile_network(negation())


@pytest.mark.parametrize(
    ("slip", "message"),
    [
        (lambda it: it.layer, r"failed at .*test_plugins.py, line \d+: AttributeError"),
        (lambda it: replace(it, outputs=it.outputs[0]), "a tuple as the network's outputs"),
        (lambda it: replace(it, layers=iter(it.layers)), "a tuple as the network's layers"),
        (lambda it: replace(it, outputs=()), "no outputs"),
    ],
)
def test_a_slip_in_a_pass_is_named(slip, message):
    register_pass("mine")(slip)
    with pytest.raises(InputError, match=f"the pass mine .*{message}"):
        run_passes(negation(), ["mine"])


def test_plan_and_ops_take_the_config(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "m.tflite").write_bytes(write(negation()))
    (tmp_path / "c.toml").write_text('plugins = "mine.py"\ncaller_buffers = true')
    (tmp_path / "mine.py").write_text(
        "from snugfit.embedded import *\n"
        "register_kernel('Negate')(lambda x: Kernel('', (Read(*x.inputs),), x.outputs, scratch=20))"
    )
    assert main(["plan", "m.tflite"]) == 1
    assert main(["plan", "m.tflite", "--config", "c.toml", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["ram_bytes"] == 20
    assert main(["ops", "m.tflite", "--config", "c.toml"]) == 0
    assert "it takes 20 B of RAM" in capsys.readouterr().out
    assert main(["ops", "timm:resnet18", "--config", "c.toml"]) == 1
