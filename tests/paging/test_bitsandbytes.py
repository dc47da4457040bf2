"""bitsandbytes' 4-bit layers and 8-bit optimizers, against the same programs without snugfit."""

import copy
import io

import pytest
import torch
from torch import nn
from twins import Net, assert_same, same_when_fitted, train

import snugfit
from snugfit.capture import paged

bnb = pytest.importorskip("bitsandbytes")
WIDTH = 512


def qlora(depth, width=WIDTH, nested=True, dtype=torch.float32):
    def block():
        base = bnb.nn.Linear4bit(width, width, False, dtype, nested, "nf4").to("cpu")
        adapter = nn.Sequential(nn.Linear(width, 4), nn.Linear(4, width))
        return Net(lambda net, x: x + (net.base(x) + net.lora(x)).sin(), base=base, lora=adapter)

    return nn.Sequential(*(block() for _ in range(depth)))


def training(build, rows, autocast=False):
    def program(fit):
        model, found = fit(build()), []
        for _ in range(3):
            with torch.autocast("cpu", enabled=autocast):
                output = model(torch.randn(rows, model[0].base.in_features))
            output.square().mean().backward()
            found.append([p.grad.clone() for p in model.parameters() if p.requires_grad])
        return found

    return program


@pytest.mark.parametrize("nested", [False, True])
def test_4_bit_products_are_recomputed(nested):
    program = training(lambda: qlora(12, 64, nested), 4096)
    report = same_when_fitted(program, "14MiB", methods=["recompute"])
    assert report.ops_recomputed
    assert report.measured_peak < report.plain_peak / 1.5


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_under_autocast(dtype):
    program = training(lambda: qlora(3, 64, dtype=dtype), 256, autocast=True)
    same_when_fitted(program, methods=["offload", "recompute"])


def test_4_bit_products_are_tiled():
    def program(fit):
        model = Net(lambda net, x: net.body(x.expand(2, 2**15, 64).cos()).sum(2), body=qlora(1, 64))
        return train(fit(model), torch.randn(2**15, 1))[1][0]

    def close(got, want):
        torch.testing.assert_close(got, want, rtol=1e-3, atol=1e-5)

    assert same_when_fitted(program, "12MiB", close).tiles > 1


@pytest.mark.slow
def test_4_bit_weights_are_paged():
    report = same_when_fitted(training(lambda: qlora(64), 8), "7MiB")
    assert report.measured_peak < 64 * WIDTH**2 // 2


def test_a_paged_4_bit_model_is_copied_moved_saved_and_released():
    model, x = qlora(64), torch.randn(8, WIDTH)
    want, state = model(x).detach(), copy.deepcopy(model.state_dict())
    weight = snugfit.fit(model, "7MiB")[0].base.weight
    assert paged.owner_of(weight)
    assert isinstance(weight, bnb.nn.Params4bit)
    twin = copy.deepcopy(model[0])
    assert type(twin.base.weight) is bnb.nn.Params4bit
    assert_same(twin(x).detach(), model[0](x).detach())
    torch.save(model.state_dict(), file := io.BytesIO())
    assert_same(torch.load(io.BytesIO(file.getvalue())), state)
    assert_same(model.to("cpu")(x).detach(), want)
    snugfit.release(model)
    assert type(model[0].base.weight) is bnb.nn.Params4bit
    assert_same(model(x).detach(), want)


def stepping(kind, width=256, steps=3):
    def program(fit):
        model = nn.Sequential(*(nn.Linear(width, width) for _ in range(48)))
        optimizer = kind(model.parameters(), lr=0.01, weight_decay=0.1)
        fit(model, optimizer=optimizer)
        for _ in range(steps):
            optimizer.zero_grad()
            model(torch.randn(8, width)).square().sum().backward()
            optimizer.step()
        return copy.deepcopy((model.state_dict(), optimizer.state_dict()["state"]))

    return program


OTHERS = [
    pytest.param(it, marks=pytest.mark.slow) for it in ("AdamW32bit", "Lion8bit", "AdEMAMix8bit")
]


@pytest.mark.parametrize("name", ["AdamW8bit", *OTHERS])
def test_an_optimizer_is_paged(name):
    report = same_when_fitted(stepping(getattr(bnb.optim, name)), "10MiB")
    assert report.bytes_offloaded


def test_a_refused_update_changes_nothing():
    model = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(4)))
    optimizer = bnb.optim.AdamW8bit(model.parameters())
    model(torch.randn(8, 1024)).sum().backward()
    optimizer.step()
    before = copy.deepcopy((model.state_dict(), optimizer.state_dict()["state"]))
    snugfit.fit(model, "20MiB", optimizer=optimizer)
    with pytest.raises(snugfit.BudgetError, match=r"AdamW8bit\.step"):
        optimizer.step()
    snugfit.release(model)
    assert_same((model.state_dict(), optimizer.state_dict()["state"]), before)


def test_a_new_object_for_a_paged_4_bit_weight_can_be_read():
    """peft's merge of DoRA makes one with `to`, and accelerate with its class."""
    model = qlora(64)
    weight = model[0].base.weight
    want = bnb.functional.dequantize_4bit(weight.data, weight.quant_state)
    snugfit.fit(model, "7MiB")
    for other in weight.to("cpu"), type(weight)(weight.data, **paged.attributes(weight)):
        assert paged.owner_of(other)
        assert_same(bnb.functional.dequantize_4bit(other.data, other.quant_state), want)
