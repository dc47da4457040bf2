"""An unchanged optimizer on paged weights, against plain PyTorch, bit for bit."""

import copy
from functools import partial

import pytest
import safetensors.torch
import torch
from devices import DEVICE
from pages import BUDGET, UNTILED, heavy, loss_of, same_when_paged, steps
from timm.optim import Lookahead
from torch import nn, optim
from twins import Net, same_when_fitted, stack, state_of

import snugfit
from snugfit.checkpoint.streaming import is_paged

pytestmark = pytest.mark.any_device


class Lion(optim.Optimizer):
    """Written as third parties write them: through `.data`, and with a branch on values."""

    def __init__(self, params):
        super().__init__(params, {"lr": 1e-3})

    def step(self, closure=None):
        for group in self.param_groups:
            for p in group["params"]:
                average = self.state[p].setdefault("average", torch.zeros_like(p.data))
                if p.grad.data.norm() > 0:
                    p.data = p.data - group["lr"] * (0.9 * average + 0.1 * p.grad.data).sign()
                self.state[p]["average"] = 0.99 * average + 0.01 * p.grad.data


OPTIMIZERS = {
    "sgd": partial(optim.SGD, lr=0.1),
    "nesterov": partial(optim.SGD, lr=0.1, momentum=0.9, nesterov=True, weight_decay=0.1),
    "adam": partial(optim.Adam, amsgrad=True, weight_decay=0.1),
    "adamw": optim.AdamW,
    "foreach": partial(optim.AdamW, foreach=True),
    "fused": partial(optim.AdamW, fused=True),
    "adagrad": optim.Adagrad,
    "adafactor": optim.Adafactor,
    "lion": Lion,
}
OTHERS = "Adadelta", "Adamax", "ASGD", "NAdam", "RAdam", "RMSprop", "Rprop"
SLOW = [
    pytest.param(partial(getattr(optim, name), foreach=each), id=name, marks=pytest.mark.slow)
    for name in OTHERS
    for each in (False, True)
]


@pytest.mark.parametrize("make", [*(pytest.param(v, id=k) for k, v in OPTIMIZERS.items()), *SLOW])
def test_each_optimizer_gives_plain_weights_and_state(make):
    def program(fit):
        model = heavy()
        optimizer = make(model.parameters())
        return steps(fit(model, optimizer=optimizer), optimizer)

    same_when_paged(program, **UNTILED)


def test_a_list_op_moves_no_more_than_a_loop_does():
    def program(foreach, fit):
        model = heavy()
        optimizer = optim.AdamW(model.parameters(), foreach=foreach)
        return steps(fit(model, optimizer=optimizer), optimizer)

    loop, listed = (same_when_paged(partial(program, each)) for each in (False, True))
    assert listed.bytes_offloaded <= 1.1 * loop.bytes_offloaded


@pytest.mark.parametrize("scheduler_first", [False, True])
def test_groups_schedulers_and_frozen_layers(scheduler_first, recwarn):
    def program(fit):
        model = heavy()
        model[:6].requires_grad_(False)
        groups = [
            {"params": model[:12].parameters(), "lr": 0.1},
            {"params": model[12:].parameters()},
        ]
        optimizer = optim.AdamW(groups)
        schedule = partial(optim.lr_scheduler.StepLR, optimizer, 1)
        scheduler = schedule() if scheduler_first else None
        fit(model, optimizer=optimizer)
        scheduler = scheduler or schedule()
        return [(steps(model, optimizer, 1), scheduler.step()) for _ in range(3)]

    same_when_paged(program)
    assert not recwarn


@pytest.mark.parametrize("set_to_none", [False, True])
def test_accumulation_and_clipping(set_to_none):
    def program(fit):
        model, norms = heavy(nn.Dropout()), []
        optimizer = optim.AdamW(model.parameters())
        fit(model, optimizer=optimizer)
        for _ in range(2):
            loss_of(model).backward()
            (loss_of(model) + loss_of(model)).backward()
            nn.utils.clip_grad_value_(model.parameters(), 1e-3)
            norms.append(nn.utils.clip_grad_norm_(model.parameters(), 1e-3))
            optimizer.step()
            optimizer.zero_grad(set_to_none)
        return norms, state_of(model)

    same_when_paged(program)


@pytest.mark.parametrize("fused", [False, True])
def test_a_scaler_skips_the_steps_that_overflow(fused):
    def program(fit):
        model, scales = heavy(), []
        optimizer = optim.AdamW(model.parameters(), fused=fused)
        scaler = torch.amp.GradScaler(DEVICE)
        fit(model, optimizer=optimizer)
        for factor in 1, torch.inf, 1:
            optimizer.zero_grad()
            with torch.autocast(DEVICE, torch.bfloat16):
                loss = loss_of(model) * factor
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            scales.append(scaler.get_scale())
        assert scales[1] < scales[0]
        return scales, state_of(model)

    same_when_paged(program)


def test_tied_weights_and_a_penalty_on_them():
    def program(fit):
        model = Net(lambda net, x: net.head(net.body(net.first(x))), first=nn.Linear(256, 256))
        model.body, model.head = heavy(), nn.Linear(256, 256)
        model.head.weight = model.first.weight
        optimizer = optim.Adam(model.parameters())
        fit(model, optimizer=optimizer)
        for _ in range(2):
            (loss_of(model) + model.head.weight.T.square().sum()).backward()
            optimizer.step()
        assert model.head.weight is model.first.weight
        return state_of(model)

    same_when_paged(program)


def test_a_closure_and_step_hooks():
    def program(fit):
        model, calls = heavy(), []
        optimizer = optim.AdamW(model.parameters())
        optimizer.register_step_pre_hook(lambda *_: calls.append("before"))
        optimizer.register_step_post_hook(lambda *_: calls.append(model[0].weight.sum().item()))
        fit(model, optimizer=optimizer)

        def closure():
            calls.append("closure")
            optimizer.zero_grad()
            (loss := loss_of(model)).backward()
            return loss.item()

        return optimizer.step(closure), optimizer.step(closure=closure), calls, state_of(model)

    same_when_paged(program)


def test_an_optimizer_that_fit_was_not_given():
    def program(fit):
        model = fit(heavy())
        return steps(model, optim.AdamW(model.parameters()))

    same_when_paged(program)


def test_an_optimizer_in_the_backward_pass():
    def program(fit):
        model = heavy()
        optimizers = {p: optim.SGD([p], lr=0.1) for p in model.parameters()}
        fit(model)
        for p in optimizers:
            p.register_post_accumulate_grad_hook(
                lambda p: optimizers[p].step() or optimizers[p].zero_grad()
            )
        for _ in range(2):
            loss_of(model).backward()
        return state_of(model)

    same_when_paged(program)


def test_lbfgs_works_if_it_fits_and_is_named_if_not():
    def program(fit):
        model, x = heavy(), torch.randn(16, 256)
        optimizer = optim.LBFGS(model.parameters(), max_iter=3)
        fit(model, optimizer=optimizer)

        def closure():
            optimizer.zero_grad()
            (loss := model(x).square().mean()).backward()
            return loss

        return optimizer.step(closure).detach(), state_of(model)

    same_when_fitted(program, "20MiB")
    model = heavy()
    with pytest.raises(snugfit.BudgetError, match="LBFGS"):
        snugfit.fit(model, BUDGET, optimizer=optim.LBFGS(model.parameters()))
    assert not any(map(is_paged, model.parameters()))
    assert "forward" not in vars(model)


def raising_from(where, optimizer, error):
    """Returns a step that raises once, and is an ordinary one afterwards."""
    errors = [error]

    def fail(*_):
        if errors:
            raise errors.pop()

    class Group(dict):
        def __getitem__(self, key):
            fail() if key == "betas" else None
            return super().__getitem__(key)

    if where == "half way":
        optimizer.param_groups[1] = Group(optimizer.param_groups[1])
    elif where != "closure":
        getattr(optimizer, f"register_step_{where}_hook")(fail)
    return partial(optimizer.step, fail) if where == "closure" else optimizer.step


@pytest.mark.slow
@pytest.mark.parametrize(
    ("where", "error", "options", "earlier_steps"),
    [
        ("pre", OSError, {}, 0),
        ("closure", OSError, {}, 0),
        ("post", OSError, {}, 0),
        ("post", SystemExit, {"fused": True}, 1),
        ("half way", KeyError, {"foreach": True}, 0),
        ("half way", KeyboardInterrupt, {}, 1),
    ],
)
def test_a_step_that_raises_leaves_plain_pytorchs_state(where, error, options, earlier_steps):
    def program(fit):
        model = heavy()
        groups = [{"params": part.parameters()} for part in (model[:12], model[12:])]
        optimizer = optim.AdamW(groups, **options)
        steps(fit(model, optimizer=optimizer), optimizer, earlier_steps)
        step = raising_from(where, optimizer, error)
        loss_of(model).backward()
        with pytest.raises(error):
            step()
        after = state_of(model), copy.deepcopy([*optimizer.state.values()])
        return after, steps(model, optimizer, 1)

    same_when_paged(program, **UNTILED)


def test_an_op_that_fails_between_two_of_an_update_keeps_the_first():
    class Faulty(optim.SGD):
        @torch.no_grad()
        def step(self):
            for at, p in enumerate(self.param_groups[0]["params"]):
                self.state[p]["last"] = change = 0.1 * p.grad
                p.sub_(change[:3] if at == 10 else change)

    def program(fit):
        model = heavy()
        optimizer = Faulty(model.parameters())
        loss_of(fit(model, optimizer=optimizer)).backward()
        with pytest.raises(RuntimeError):
            optimizer.step()
        return state_of(model), [*optimizer.state.values()]

    same_when_paged(program, **UNTILED)


@pytest.mark.parametrize("earlier_steps", [0, 1])
def test_a_step_that_is_refused_changes_nothing(earlier_steps):
    def too_large(optimizer, *_):
        weight = optimizer.param_groups[0]["params"][0]
        weight.data.add_(weight.data.repeat(16, 1).sort(0).values[:256])

    def program(fit):
        model = heavy()
        optimizer = optim.AdamW(model.parameters())
        steps(fit(model, optimizer=optimizer), optimizer, earlier_steps)
        loss_of(model).backward()
        if is_paged(model[0].weight):
            with optimizer.register_step_post_hook(too_large), pytest.raises(snugfit.BudgetError):
                optimizer.step()
        return steps(model, optimizer, 1)

    same_when_paged(program, **UNTILED)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [{}, {"foreach": True}, {"fused": True}])
@pytest.mark.parametrize("is_given", [False, True])
def test_one_optimizer_and_one_norm_for_two_paged_models(kind, is_given):
    def program(fit):
        models = [stack(depth=7, width=256) for _ in range(2)]
        weights = [weight for model in models for weight in model.parameters()]
        optimizer, scaler = optim.AdamW(weights, **kind), torch.amp.GradScaler(DEVICE)
        for model in models:
            scaler.scale(loss_of(fit(model, optimizer=optimizer if is_given else None))).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(weights, 1e-3)
        scaler.step(optimizer)
        return list(map(state_of, models))

    same_when_paged(program)


@pytest.mark.parametrize("fused", [False, True])
def test_state_is_taken_over_by_a_fit_that_is_not_given_its_optimizer(fused):
    def program(fit):
        model = heavy()
        optimizer = optim.AdamW(model.parameters(), fused=fused)
        steps(fit(model, optimizer=optimizer), optimizer, 1)
        return steps(fit(model), optimizer, 1)

    same_when_paged(program)


def test_a_backward_pass_after_a_list_op_is_an_error_as_in_plain():
    model = heavy()
    optimizer = optim.SGD(model.parameters(), foreach=True)
    loss_of(snugfit.fit(model, BUDGET, optimizer=optimizer)).backward()
    loss = loss_of(model)
    optimizer.step()
    with pytest.raises(RuntimeError, match="inplace operation"):
        loss.backward()


def test_an_optimizer_that_wraps_another():
    def program(fit):
        model = heavy()
        optimizer = Lookahead(optim.AdamW(model.parameters()), k=2)
        return steps(fit(model, optimizer=optimizer), optimizer, 3)[:2]

    same_when_paged(program)


def test_a_step_hook_saves_the_weights_of_that_step(tmp_path):
    def program(fit):
        model, path = heavy(), tmp_path / "model.safetensors"
        optimizer = optim.SGD(model.parameters(), 0.1)
        optimizer.register_step_post_hook(lambda *_: snugfit.save(model, path))
        steps(fit(model, optimizer=optimizer), optimizer, 1)
        return safetensors.torch.load(path.read_bytes())["0.weight"]

    same_when_paged(program, **UNTILED)
