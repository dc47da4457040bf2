"""8-bit weights and torchao's, against the same programs without snugfit."""

import copy
import io

import pytest
import torch
from quantised_layers import LAYERS, WIDTH, adapted
from twins import assert_same, same_when_fitted

import snugfit
from snugfit.capture.quantised import parts_of
from snugfit.checkpoint.streaming import has_pages

DEPTH, BUDGET = 16, "4MiB"  # the quantised weights take 4 MiB at 8 bits
slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("kind", "trains"),
    [
        ("bitsandbytes-8", True),
        ("torchao-8", True),
        pytest.param("bitsandbytes-8", False, marks=slow),
        pytest.param("bitsandbytes-8-outliers", False, marks=slow),
        pytest.param("torchao-8-dynamic", False, marks=slow),
        pytest.param("torchao-4", True, marks=slow),
        pytest.param("torchao-nf4", True, marks=slow),
    ],
)
def test_weights_are_paged(kind, trains):
    was_paged, has_outliers = [], kind.endswith("outliers")  # that product alone takes 3.3 MiB

    def program(fit):
        depth = DEPTH * (2 if kind == "torchao-nf4" or has_outliers else 1)
        model, found = fit(adapted(LAYERS[kind], depth)).train(trains), []
        for _ in range(2):
            with torch.set_grad_enabled(trains):
                output = model(torch.randn(8, WIDTH))
            if trains:
                output.square().mean().backward()
            gradients = [p.grad.clone() for p in model.parameters() if p.grad is not None]
            found.append((output.detach().clone(), gradients))
        was_paged.append(has_pages(model[-1].base))
        return found

    report = same_when_fitted(program, "6MiB" if has_outliers else BUDGET)
    assert was_paged == [False, True]
    assert report.measured_peak <= report.budget


@pytest.mark.parametrize("kind", ["bitsandbytes-8", "torchao-8"])
def test_a_paged_model_is_copied_moved_saved_and_released(kind):
    model, x = adapted(LAYERS[kind], DEPTH), torch.randn(8, WIDTH)
    want, state = model(x).detach(), copy.deepcopy(model.state_dict())
    weight_class = type(model[0].base.weight)
    dispatch = vars(weight_class).get("__torch_dispatch__")
    assert has_pages(snugfit.fit(model, BUDGET)[0].base)
    twin = copy.deepcopy(model[0])
    assert type(twin.base.weight) is weight_class
    assert not has_pages(twin)
    assert_same(twin(x).detach(), model[0](x).detach())
    torch.save(model.state_dict(), file := io.BytesIO())
    saved = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert_same(parts_of(saved.values()), parts_of(state.values()))
    assert_same(model.to("cpu")(x).detach(), want)
    snugfit.release(model)
    assert type(model[0].base.weight) is weight_class
    assert vars(weight_class).get("__torch_dispatch__") is dispatch
    assert_same(model(x).detach(), want)


def test_ops_on_a_paged_wrapper_reach_its_parts():
    model, other = (adapted(LAYERS["torchao-8"], DEPTH) for _ in range(2))
    snugfit.fit(model, BUDGET).load_state_dict(other.state_dict())
    assert has_pages(model[0].base)
    assert_same(model[0].base.weight.dequantize(), other[0].base.weight.dequantize())
    x = torch.randn(8, WIDTH)
    assert_same(model(x).detach(), other(x).detach())
    snugfit.release(model)
