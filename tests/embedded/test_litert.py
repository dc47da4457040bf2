"""From a PyTorch module to C. `make test-litert` runs the tests that need the real converter."""

import importlib.util
import re
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from firmware import STRICT, run
from programs import program
from tflite_files import network, tensor, write
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from snugfit.embedded import Layer
from snugfit.errors import InputError
from snugfit.integrations import litert

X = torch.randn(40, 4, generator=torch.Generator().manual_seed(0))
STEP = 0.25  # of the stand-in's inputs and outputs


def with_converter(test):
    is_missing = not importlib.util.find_spec("litert_torch")
    skip = pytest.mark.skipif(is_missing, reason="litert-torch is not installed")
    return pytest.mark.slow(pytest.mark.slowest(skip(test)))


@pytest.fixture
def stand_in(monkeypatch):
    """A converter that knows only ReLU, whose quantised results can be worked out by hand."""

    def relu(**quantization):
        x, y = (tensor((1, 4), **quantization) for _ in range(2))
        return write(network([Layer("RELU", (x,), (y,))]))

    converter = SimpleNamespace(
        converted=lambda module, inputs: relu(),
        quantized=lambda *_: relu(dtype="int8", scale=STEP, zero=-20),
        interpreted=lambda content, runs: [np.stack([x.relu() for (x,) in runs])],
    )
    monkeypatch.setattr(litert, "converter", converter, raising=False)


def test_the_errors_are_those_of_the_c(stand_in, tmp_path, capsys):
    rounded = (X / STEP).round().relu() * STEP
    classes = X.relu().argmax(1)
    module = nn.Sequential(nn.Dropout(), nn.ReLU())
    batches = (x for x, _ in DataLoader(TensorDataset(X.double(), classes), batch_size=16))
    result = litert.emit(module, batches, tmp_path, "net", targets=classes.tolist(), self_test=True)
    assert module.training
    differences, wrong = rounded - X.relu(), (rounded.argmax(1) != classes).float().mean()
    expected = differences.square().mean().sqrt(), differences.abs().max(), wrong
    assert wrong > 0
    assert result.errors["C"] == (pytest.approx([it.item() for it in expected]),)
    assert result.errors["PyTorch"] == result.errors["LiteRT"] == ((0, 0, 0),)
    assert re.search(rf"wrong classes +0.00% +0.00% +{wrong:.2%}", capsys.readouterr().out)
    first = ", ".join(str(round(it / STEP) - 20) for it in X[0].tolist())
    assert first in (tmp_path / "net_test.c").read_text()


def test_float_targets_give_an_rms_error(stand_in, tmp_path):
    result = litert.emit(
        nn.ReLU(), X.numpy(), tmp_path, "net", test=X[:9], targets=X[:9].relu() + 2
    )
    assert result.errors["PyTorch"][0].on_targets == pytest.approx(2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"calibration": X[:0]}, "has no samples"),
        ({"calibration": "data.npy"}, "has to be a tensor or an array"),
        ({"calibration": X / 0}, "not finite"),
        ({"calibration": [X, X[:, :3]]}, "differ in shape"),
        ({"calibration": (X, X[:3])}, "numbers of samples"),
        ({"calibration": DataLoader(TensorDataset(X, X))}, r"\(x for x, _ in loader\)"),
        ({"test": X[:, :3]}, "differ in shape"),
        ({"targets": np.zeros(39, int)}, r"need \(40, 1\)"),
        ({"targets": np.full(40, 4)}, "the module scores 4"),
        ({"precision": "uint8"}, "none of int8, int16"),
        ({"name": "my-net"}, "the name"),
        ({"regions": ["1 KiB"], "budget": 10}, "only one of the two"),
    ],
)
def test_bad_input_is_explained_and_writes_nothing(stand_in, tmp_path, arguments, message):
    usual = {"module": nn.ReLU(), "calibration": X, "output": tmp_path / "c", "name": "net"}
    with pytest.raises(InputError, match=message):
        litert.emit(**usual | arguments)
    assert not [*tmp_path.iterdir()]


def test_a_missing_converter_names_the_extra(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "litert_torch", None)
    monkeypatch.delitem(sys.modules, f"{litert.__name__}.converter", raising=False)
    monkeypatch.delattr(litert, "converter", raising=False)
    with pytest.raises(ModuleNotFoundError, match=r'pip install "\.\[litert\]"'):
        litert.emit(nn.ReLU(), X, tmp_path, "net")


@with_converter
@pytest.mark.parametrize(
    ("precision", "most"), [("float32", 1e-5), ("int16", 0.01), ("int8", 0.02), ("int4", 0.15)]
)
def test_a_segmenter_streams_with_channels_last(precision, most, tmp_path):
    torch.manual_seed(0)
    module = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, 4, 3, padding=1))
    pictures = torch.randn(30, 3, 12, 10)
    result = litert.emit(
        *(module, pictures, tmp_path, "net"),
        **dict.fromkeys(["channels_last", "stream_input", "stream_output", "self_test"], True),
        targets=module(pictures).argmax(1),
        precision=precision,
    )
    (exact,), (error,) = result.errors["PyTorch"], result.errors["C"]
    assert exact.on_targets == 0
    assert error.rms < most * module(pictures).std().item() * 2
    assert "NET_INPUT0_SHAPE {1, 12, 10, 3}" in (tmp_path / "net.h").read_text()
    run(tmp_path, program("gcc"), *STRICT, "net.c", "net_test.c", "-lm", "-o", "test")
    run(tmp_path, "./test")


@with_converter
def test_a_signal_streams_through_1d_convolutions(tmp_path):
    layers = nn.Conv1d(3, 8, 5, padding=2), nn.ReLU(), nn.MaxPool1d(2), nn.Conv1d(8, 2, 3)
    options = dict.fromkeys(["channels_last", "stream_input", "stream_output"], True)
    result = litert.emit(
        nn.Sequential(*layers), torch.randn(9, 3, 1000), tmp_path, "net", **options
    )
    assert result.arena_bytes < 300
    assert result.errors["C"][0].rms < 0.02


@with_converter
def test_many_inputs_and_outputs_keep_their_order_and_an_early_outlier_counts(tmp_path):
    class Many(nn.Module):
        def forward(self, *inputs):
            return {f"z{-at}": (it * (at + 2),) for at, it in enumerate(inputs)}

    data = tuple(torch.rand(200, 3) + at for at in range(12))
    data[0][0] = 5
    result = litert.emit(Many(), data, tmp_path, "net")
    for at, error in enumerate(result.errors["C"]):
        assert error.largest < (at + 2) * data[at].max() / 100


@with_converter
def test_the_example_keeps_its_accuracy_in_qemu(tmp_path):
    program("arm-none-eabi-gcc"), program("qemu-system-arm")
    example = Path(__file__).parents[2] / "examples/digits.py"
    printed = run(tmp_path, sys.executable, example).decode()
    found = re.findall(r"(\w+): ([\d.]+)% right in PyTorch, and ([\d.]+)%", printed)
    on_the_host = re.findall(r"wrong classes .* ([\d.]+)%", printed)
    assert [kind for kind, *_ in found] == ["CNN", "GRU"]
    for (_, before, after), wrong in zip(found, on_the_host, strict=True):
        assert float(after) > float(before) - 1.5 > 94
        assert float(after) + float(wrong) == pytest.approx(100, abs=0.02)
