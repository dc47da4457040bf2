"""What training loops do around a model means the same when the model is tiled."""

import copy
import gc
from unittest import mock

import pytest
import torch
from tiles import close_when_tiled, float64, random_tiles
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint
from twins import Net, state_of, train

import snugfit
from snugfit.runtime.loops import LoopRunner

pytestmark = pytest.mark.any_device


def convnet(*last):
    def block(inputs):
        return nn.Conv2d(inputs, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(inplace=True)

    return nn.Sequential(*block(3), *block(4), nn.MaxPool2d(2), *block(4), *last)


def image():
    return torch.randn(2, 3, 27, 31)


def steps_of_an_optimizer(fit):
    model = convnet()
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    fit(model, optimizer=optimizer)
    for keeps_zeros in False, True, True:
        optimizer.zero_grad(set_to_none=not keeps_zeros)
        train(model, image())
        optimizer.step()
    return state_of(model)


def accumulation(fit):
    model = fit(convnet())
    return [train(model, image()) for _ in range(2)]


def two_calls_and_one_pass(fit):
    model = fit(convnet())
    (model(image()) * model(image())).sum().backward()
    return state_of(model)


def two_passes(fit):
    model = fit(convnet())
    output = model(image())
    output.sin().sum().backward(retain_graph=True)
    output.square().sum().backward()
    return state_of(model)


def gradients_of_some(fit):
    model, x = fit(convnet()), image().requires_grad_()
    return torch.autograd.grad(model(x).var(), [x, model[3].weight]), state_of(model)


def two_models(fit):
    first, second = fit(convnet(nn.Conv2d(4, 3, 1))), fit(convnet())
    second(first(image()).tanh()).var().backward()
    return state_of(first), state_of(second)


def a_plain_model_before_it(fit):
    first, second = nn.Conv2d(3, 3, 3), fit(convnet())
    second(first(image())).var().backward()
    return state_of(first), state_of(second)


def an_unused_output(fit):
    model = fit(Net(lambda net, x: (net.a(x), net.b(x)), a=convnet(), b=convnet()))
    model(image())[1].var().backward()
    return state_of(model)


def hooks(fit):
    model, seen = fit(convnet()), []

    def keep(module, args, output):
        output.retain_grad()
        seen.append(output)

    model[7].register_full_backward_pre_hook(lambda _, sent: (sent[0] * 2,))
    model[0].weight.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
    with (
        model[3].register_forward_hook(keep),
        model[3].weight.register_post_accumulate_grad_hook(lambda p: seen.append(p.grad.clone())),
    ):
        return train(model, image()), seen, seen[0].grad


def a_branch_on_data(fit):
    def run(net, x):
        y = net.body(x)
        top = y.amax((2, 3))
        return net.head(y) * top[..., None, None] if top.mean() > 0 else y

    return train(fit(Net(run, body=convnet(), head=nn.Conv2d(4, 4, 3))), image())


def an_op_with_no_rule(fit):
    body = convnet(Net(lambda net, x: torch.fft.rfft2(x).abs()), nn.Conv2d(4, 2, 3))
    return train(fit(body), image())


def a_custom_function(fit):
    class Cube(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x**3

        @staticmethod
        def backward(ctx, gradient):
            return 3 * gradient * ctx.saved_tensors[0] ** 2

    return train(fit(convnet(Net(lambda net, x: Cube.apply(x)), nn.Conv2d(4, 2, 3))), image())


def its_own_checkpoints(fit):
    def run(net, x):
        return net.head(checkpoint(net.body, x, use_reentrant=False))

    return train(fit(Net(run, body=convnet(), head=nn.Conv2d(4, 2, 3))), image())


def shared_and_frozen_weights(fit):
    shared = nn.Conv2d(4, 4, 3, padding=1)
    model = convnet(shared, nn.Tanh(), shared)
    model[:4].requires_grad_(False)
    return train(fit(model), image())


def evaluation_between_steps(fit):
    model = fit(convnet())
    first = train(model, image())
    with torch.no_grad():
        seen = model.eval()(image())
    with torch.inference_mode():
        inferred = model(image())
    return first, seen, inferred, train(model.train(), torch.randn(1, 3, 40, 21))


def a_dropped_call(fit):
    model = fit(convnet())
    model(image())
    return train(model, image())


@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in (1, 2))])
@pytest.mark.parametrize(
    "program",
    [
        *(steps_of_an_optimizer, accumulation, two_calls_and_one_pass, two_passes),
        *(gradients_of_some, two_models, a_plain_model_before_it, an_unused_output, hooks),
        *(a_branch_on_data, an_op_with_no_rule, a_custom_function, its_own_checkpoints),
        *(shared_and_frozen_weights, evaluation_between_steps, a_dropped_call),
    ],
)
def test_it_means_the_same(program, seed):
    close_when_tiled(program, seed)


@pytest.mark.parametrize(
    ("pool", "skips"), [(nn.AdaptiveMaxPool2d, True), (nn.AdaptiveAvgPool2d, False)]
)
def test_backward_tiles_with_no_gradient_are_not_computed(pool, skips, monkeypatch):
    tiles, calls = (
        mock.create_autospec(method, side_effect=method)
        for method in (LoopRunner._compute, LoopRunner._results)
    )
    monkeypatch.setattr(LoopRunner, "_compute", tiles)
    monkeypatch.setattr(LoopRunner, "_results", calls)

    def program(fit):
        layers = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Tanh(), nn.Conv2d(4, 1, 3), pool(1)
        return train(fit(nn.Sequential(*layers).eval()), torch.randn(1, 3, 90, 80))

    close_when_tiled(program)
    planned = sum(len(tile.args[1].program.instructions) for tile in tiles.call_args_list)
    assert (planned - calls.call_count > 10) == skips


@pytest.mark.slow
def test_a_second_order_pass():
    def program(fit):
        model, x = fit(convnet()), image().requires_grad_()
        (slope,) = torch.autograd.grad(model(x).var(), x, create_graph=True)
        slope.square().sum().backward()
        return state_of(model)

    close_when_tiled(program)


def test_a_step_lets_go_of_its_input_with_no_help_from_the_collector():
    with float64(), random_tiles(0):
        model, x = snugfit.fit(convnet(), "256MiB"), image()
        storage = StorageWeakRef(x.untyped_storage())
        gc.disable()
        try:
            train(model, x)
            del x
            assert storage.expired()
        finally:
            gc.enable()
            snugfit.release(model)


def test_autograds_engine_is_put_back():
    gc.collect()
    engine = torch.autograd.Variable._execution_engine
    close_when_tiled(accumulation)
    gc.collect()
    assert torch.autograd.Variable._execution_engine is engine
    assert isinstance(engine, torch._C._ImperativeEngine)


def test_the_next_step_runs_after_an_error_in_the_backward_pass():
    def refuse(gradient):
        raise ValueError("from a hook")

    def program(fit):
        model = fit(convnet())
        before = copy.deepcopy(model.state_dict())
        with model[0].weight.register_hook(refuse), pytest.raises(ValueError, match="from a hook"):
            train(model, image())
        model.zero_grad()
        model.load_state_dict(before)
        return train(model, image())

    close_when_tiled(program)


@pytest.mark.cpu_only("it is a prediction, with no room for what cuBLAS takes")
def test_accumulating_takes_no_second_copy_of_all_gradients():
    model = nn.Sequential(*(nn.Linear(768, 768) for _ in range(16)))
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter)
    x = torch.empty(4000, 768, device="meta")  # 12 MiB, beside 72 of weights and gradients
    whole = Net(lambda net, x: net.layers(x).square().mean(), layers=model)
    assert snugfit.plan(whole, (x,), budget="110MiB", disk_budget=0).tiles > 1


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("when", ["before the model's nodes", "after them"])
def test_a_hook_outside_the_model_changes_a_weight(when, seed):
    def program(fit):
        layers = (part for _ in range(3) for part in (nn.Linear(8, 8), nn.Tanh()))
        model, x = fit(nn.Sequential(*layers)), torch.randn(200, 8, requires_grad=True) * 1

        def change(_):
            model[2].weight.data.add_(0.01)

        output = model(x) + 1
        (x if when == "after them" else output).register_hook(change)
        output.cos().mean().backward()
        return state_of(model)

    close_when_tiled(program, seed)
