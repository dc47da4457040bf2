"""Backward passes that build a graph, and the transforms of `torch.func`."""

from functools import partial

import pytest
import torch
from blocks import close, gradients, same_in_a_block
from torch import func, nn
from twins import Net, assert_same, assert_saved_memory, batch, same_when_fitted, stack

import snugfit

pytestmark = pytest.mark.any_device
UNTILED = {"methods": ("offload", "recompute")}
func.jvp(nn.functional.gelu, (torch.ones(1),), (torch.ones(1),))  # its first use scripts functions


@pytest.fixture(autouse=True)
def one_thread():
    """A GPU's own autograd thread numbers its nodes apart, so the order of plain PyTorch's sums
    would depend on how many that thread has made before."""
    with torch.autograd.set_multithreading_enabled(False):
        yield


def slope(y, x):
    return torch.autograd.grad(y.sum(), x, create_graph=True)[0]


def penalty(model, x):
    (slope(model(x), x).norm(dim=1) - 1).square().mean().backward()


def second_derivative(model, x):
    y = model(x)
    (slope(slope(y, x)[:, 0], x)[:, 0] + y[:, 0]).square().mean().backward()


def through_gradients(model, x):
    model(x).square().mean().backward(create_graph=True, inputs=[x])
    penalised, x.grad = x.grad.square().sum(), None
    penalised.backward()


def steps(model, loss, rows=2048, dtype=torch.float32):
    for _ in range(4):
        loss(model, batch(rows).to(dtype).requires_grad_())
    return gradients(model)


LOSSES = pytest.mark.parametrize("loss", [penalty, second_derivative, through_gradients])


@LOSSES
@pytest.mark.filterwarnings("ignore:Using backward")
@pytest.mark.parametrize("budget", ["8MiB", "1GiB"])
@pytest.mark.parametrize("in_a_block", [False, True])
def test_higher_derivatives_are_planned_like_any_other_work(loss, budget, in_a_block):
    def build():
        model = stack(depth=8)
        return (), lambda: steps(model, loss)

    if in_a_block:
        report = same_in_a_block(build, budget, **UNTILED)
    else:
        report = same_when_fitted(lambda fit: steps(fit(stack(depth=8)), loss), budget, **UNTILED)
    if budget == "8MiB":
        assert_saved_memory(report)


@pytest.mark.slow
@pytest.mark.parametrize("loss", [penalty, second_derivative])
def test_higher_derivatives_in_tiles(loss):
    def build():
        model = nn.Sequential(nn.Linear(32, 1024), nn.Tanh(), nn.Linear(1024, 2)).double()
        return (), lambda: steps(model, loss, dtype=torch.float64)

    assert same_in_a_block(build, "14MiB", close).tiles > 1


def test_higher_derivatives_of_paged_weights():
    def build():
        model = nn.Sequential(nn.Linear(32, 512), *stack(depth=8, width=512))
        return (), lambda: steps(model, penalty, rows=16)

    assert same_in_a_block(build, "8MiB", **UNTILED).bytes_offloaded


def test_a_step_that_was_warm_or_eager_may_begin_to_differentiate():
    def program(fit):
        model = fit(stack(depth=8))
        steps(model, lambda model, x: model(x).sum().backward())
        return steps(model, penalty)

    for budget in "5.5MiB", "8MiB":
        assert_saved_memory(same_when_fitted(program, budget, **UNTILED))


def per_sample_gradients(model, x):
    def loss(weights, row):
        return func.functional_call(model, weights, (row[None],)).square().sum()

    weights = {name: weight.detach() for name, weight in model.named_parameters()}
    return [it.sum(0) for it in func.vmap(func.grad(loss), (None, 0))(weights, x).values()]


TRANSFORMS = {
    "vmap": lambda model, x: func.vmap(model)(x).detach(),
    "grad": lambda model, x: func.grad(lambda x: model(x).sum())(x).detach(),
    "jacrev": lambda model, x: func.vmap(func.jacrev(model))(x).detach(),
    "jvp": lambda model, x: func.jvp(model, (x,), (x,))[1].detach(),
    "hessian": lambda model, x: func.hessian(lambda x: model(x).sum())(x[0]).detach(),
    "per sample": per_sample_gradients,
}


@pytest.mark.parametrize("name", TRANSFORMS)
@pytest.mark.parametrize("where", ["around a fitted model", "inside one", "in a block"])
def test_transforms_run_and_are_counted(name, where):
    def program(model):
        return [TRANSFORMS[name](model, batch(256)) for _ in range(3)]

    def inside(fit):
        model = fit(Net(lambda net, x: TRANSFORMS[name](net.body, x), body=stack()))
        return [model(batch(256)) for _ in range(3)]

    if where == "in a block":
        report = same_in_a_block(lambda: ((), partial(program, stack())), "1GiB")
    else:
        around = where != "inside one"
        report = same_when_fitted((lambda fit: program(fit(stack()))) if around else inside, "1GiB")
    assert report.measured_peak > (32 if name == "hessian" else 128) * 1024


def test_a_transform_in_a_block_is_planned():
    def build():
        model = stack(depth=16)
        return (), lambda: per_sample_gradients(model, batch(128))

    same_in_a_block(build, "6MiB", **UNTILED)


@pytest.mark.cpu_only("an accelerator's cap makes that an error")
def test_a_transform_that_goes_over_a_fitted_models_budget_says_so():
    model, x = stack(), batch(8192)
    want = func.vmap(model)(x).detach()
    snugfit.fit(model, "2MiB")
    with pytest.warns(snugfit.BudgetWarning), torch.no_grad():
        assert_same(func.vmap(model)(x), want)


def test_a_penalty_on_one_large_image_of_one_channel():
    def build():
        model = nn.Sequential(nn.Conv2d(1, 1, 3, padding=1), nn.Tanh(), nn.Conv2d(1, 1, 3, 2))
        model, small = model.double(), torch.randn(1, 1, 96, 96, dtype=torch.float64)

        def program():
            x = small.requires_grad_().repeat(1, 1, 8, 8)
            slope(model(x), x).square().sum().backward()
            return gradients(model)

        return (), program

    assert same_in_a_block(build, "14MiB", close).tiles > 1
