"""`load` and `save` of quantised weights, against the libraries' own ways."""

import pytest
import torch
from quantised_layers import LAYERS, WIDTH, adapted
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn
from torchao.prototype.safetensors.safetensors_support import unflatten_tensor_state_dict
from twins import assert_same

import snugfit
from snugfit.capture.quantised import parts_of
from snugfit.errors import InputError, UnsupportedError
from snugfit.paging.offload_policy import is_in_a_file

KINDS = ["bitsandbytes-4", "bitsandbytes-8", "torchao-8", "torchao-4"]


def saved(kind, folder):
    snugfit.save(model := adapted(LAYERS[kind], 2), file := folder / "model.safetensors")
    return model, file


@pytest.mark.parametrize("kind", KINDS)
def test_what_is_saved_is_the_librarys_own_format(kind, tmp_path):
    model, file = saved(kind, tmp_path)
    state = load_file(file)
    if kind.startswith("torchao"):
        with safe_open(file, "pt") as opened:
            state, left = unflatten_tensor_state_dict(state, opened.metadata())
        assert not left
    want = model.state_dict()
    assert state.keys() == want.keys()
    assert_same(parts_of(state[name] for name in want), parts_of(want.values()))


@pytest.mark.parametrize("place", ["meta", "cpu"])
@pytest.mark.parametrize("kind", KINDS)
def test_weights_are_loaded_paged(kind, place, tmp_path):
    (source, file), x = saved(kind, tmp_path), torch.randn(4, WIDTH)
    with torch.device(place):
        is_plain = place == "meta" and kind.startswith("torchao")
        model = adapted((lambda: nn.Linear(WIDTH, WIDTH, False)) if is_plain else LAYERS[kind], 2)
    if place == "cpu":
        model(x)  # an 8-bit layer then keeps its weight elsewhere too
    weight = snugfit.load(model, file)[0].base.weight
    assert is_in_a_file(weight)
    assert isinstance(weight, type(source[0].base.weight))
    snugfit.save(model, again := tmp_path / "again.safetensors")
    assert_same(dict(sorted(load_file(again).items())), dict(sorted(load_file(file).items())))
    assert_same(model(x).detach(), source(x).detach())
    snugfit.release(model)


@pytest.mark.parametrize(
    ("kind", "other", "message"),
    [
        (
            "bitsandbytes-4",
            "bitsandbytes-8",
            "another kind of layer: 0.base.weight is in .* 4 bits",
        ),
        ("bitsandbytes-8", "torchao-8", "another kind of layer: 0.base.weight is in .* 8 bits"),
        ("float", "torchao-8", "quantised in the model, but not in the file: 0.base.weight"),
    ],
)
def test_a_file_of_another_kind_is_refused(kind, other, message, tmp_path):
    layers = LAYERS | {"float": lambda: nn.Linear(WIDTH, WIDTH, False)}
    snugfit.save(adapted(layers[kind], 1), tmp_path)
    with pytest.raises(InputError, match=message):
        snugfit.load(adapted(layers[other], 1), tmp_path)


@pytest.mark.parametrize(
    ("kind", "key"), [("bitsandbytes-4", "weight.absmax"), ("torchao-8", "_weight_scale")]
)
def test_a_missing_part_is_named(kind, key, tmp_path):
    model, file = saved(kind, tmp_path)
    with safe_open(file, "pt") as opened:
        metadata = opened.metadata()
    save_file({k: it for k, it in load_file(file).items() if k != f"1.base.{key}"}, file, metadata)
    with pytest.raises(InputError, match=r"quantised weight 1\.base\.weight are incomplete"):
        snugfit.load(model, file)


def test_a_class_that_has_no_format_is_refused(tmp_path):
    with pytest.raises(UnsupportedError, match=r"0\.base\.weight is torchao's NF4Tensor"):
        saved("torchao-nf4", tmp_path)
