"""`fit` covers a model's methods, its submodules, what is computed from them, and optimizers."""

import copy
import gc
import io
import pickle
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from blocks import close, gradients, weights
from devices import fixed_bytes
from torch import nn
from torch.utils.checkpoint import checkpoint
from twins import Net, assert_same, assert_saved_memory, batch, same_when_fitted, stack

import snugfit
from snugfit.capture import paged
from snugfit.units import MiB

UNTILED = {"methods": ("offload", "recompute")}


class Autoencoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = stack(), nn.Sequential(nn.Linear(32, 2048), nn.Tanh())
        self.out = nn.Parameter(torch.randn(2048, 4))

    def decode(self, z):
        return self.decoder(z).square() @ self.out

    def forward(self, x):
        return self.decode(self.encoder(x))


def tiled(program, budget="12MiB"):
    report = same_when_fitted(program, budget, close)
    assert report.tiles > 1
    assert report.measured_peak <= report.budget < report.plain_peak + fixed_bytes()


@pytest.mark.any_device
@pytest.mark.parametrize("trains", [False, True])
def test_a_method_is_planned_with_its_own_tensor_code(trains):
    def program(fit):
        model = fit(Autoencoder().double())
        with torch.set_grad_enabled(trains):
            output = model.decode(batch(1024).double())
        if trains:
            output.sum().backward()
        return output.detach(), gradients(model.decoder)[: 2 * trains]

    tiled(program)


@pytest.mark.any_device
@pytest.mark.parametrize("use_reentrant", [None, False, True])
def test_submodules_that_are_called_from_outside_share_the_budget(use_reentrant):
    def program(fit):
        model, x = (
            fit(nn.Sequential(*(stack(depth=10) for _ in range(3)))),
            batch().requires_grad_(),
        )
        for part in model:
            is_plain = use_reentrant is None
            x = part(x) if is_plain else checkpoint(part, x, use_reentrant=use_reentrant)
        x.mean().backward()
        return gradients(model)

    assert_saved_memory(same_when_fitted(program, "4MiB", **UNTILED))


@pytest.mark.any_device
@pytest.mark.parametrize("loss", ["cross entropy", "contrastive"])
def test_a_loss_is_planned_though_the_output_alone_fits(loss):
    def program(fit):
        model = fit(nn.Linear(32, 400 if loss == "cross entropy" else 8).double())
        for _ in range(4):
            output, labels = model(batch(1500).double()), torch.randint(400, (1500,))
            logits = output if loss == "cross entropy" else F.normalize(output) @ output.T
            F.cross_entropy(logits, labels).backward()
            del output, logits
        return gradients(model)

    tiled(program)


def test_a_loss_that_had_no_room_gets_some_so_that_steps_are_warm_again(caplog):
    def program(fit):
        model = fit(stack(depth=40))
        for _ in range(8):
            F.cross_entropy(model(batch()), torch.randint(32, (2048,))).backward()
        return gradients(model)

    with caplog.at_level("INFO", "snugfit"):
        assert_saved_memory(same_when_fitted(program, "10MiB", methods="recompute"))
    assert "follow a trace" in caplog.messages[-1]


def test_another_models_weights_end_what_is_covered():
    model, other = snugfit.fit(nn.Linear(32, 32), "2MiB"), nn.Linear(32, 4096)
    hidden = model(batch()).relu()
    assert type(hidden) is not torch.Tensor
    output = other(hidden)
    assert type(output) is torch.Tensor
    output.sum().backward()
    assert snugfit.report(model).measured_peak < 2 * MiB


def test_a_tracked_result_behaves_like_any_tensor():
    plain, x = stack(), batch()
    model = snugfit.fit(copy.deepcopy(plain), "64MiB")
    with torch.no_grad():
        got, want = model(x), plain(x)
    assert type(got) is not torch.Tensor
    torch.save(got, file := io.BytesIO())
    copies = copy.deepcopy(got), pickle.loads(pickle.dumps(got))
    for other in *copies, torch.load(io.BytesIO(file.getvalue())):
        assert type(other) is torch.Tensor
        assert_same(other, want)
    assert (repr(got), f"{got[0, 0]:.3f}") == (repr(want), f"{want[0, 0]:.3f}")
    assert np.array_equal(np.asarray(got), want.numpy())
    weight = nn.Parameter(got + 1)
    assert isinstance(weight, nn.Parameter)
    assert type(weight * 2) is torch.Tensor
    compiled = torch.compile(lambda t: t.sin() + 1, backend="aot_eager", fullgraph=True)
    assert_same(compiled(got), want.sin() + 1)
    layer = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True).eval()
    with torch.no_grad():
        assert_same(layer(got.view(32, 64, 32)), layer(want.view(32, 64, 32)))
    snugfit.release(model)
    assert type(got + 1) is type(got) is torch.Tensor


@pytest.mark.any_device
@pytest.mark.parametrize("naming", ["none", "a list", "one of two"])
def test_any_optimizer_of_its_parameters_is_paged(naming):
    def program(fit):
        model = stack(depth=6, width=512)
        matrices, rest = ([it for it in model.parameters() if it.dim() == n] for n in (2, 1))
        both = [torch.optim.AdamW(matrices), torch.optim.SGD(rest, 0.1, momentum=0.9)]
        schedule = torch.optim.lr_scheduler.ExponentialLR(both[0], 0.5)
        fit(model, optimizer={"none": None, "a list": both, "one of two": both[1]}[naming])
        for _ in range(3):
            model.zero_grad()
            model(batch(8, 512)).square().mean().backward()
            for optimizer in *both, schedule:
                optimizer.step()
        is_paged = bool(paged.owner_of(both[0].state[matrices[0]]["exp_avg"]))
        assert is_paged == bool(paged.owner_of(matrices[0]))
        return [weight.clone() for weight in weights(model)]

    report = same_when_fitted(program, "16MiB", **UNTILED)
    assert report.bytes_offloaded
    assert report.measured_peak <= report.budget


def test_copies_and_pickles_have_none_of_the_originals_wrappers():
    model = snugfit.fit(Autoencoder().double(), "12MiB")
    twin, loaded, z = copy.deepcopy(model), pickle.loads(pickle.dumps(model)), batch(1024).double()
    with torch.no_grad():
        twin.out.zero_()
        assert not twin.decode(z).any()
        close(loaded.decode(z), model.decode(z).as_subclass(torch.Tensor))
    assert snugfit.report(twin).tiles > 1
    assert "decode" not in vars(loaded)
    names = [set(vars(module)) for module in Autoencoder().modules()]
    snugfit.release(model)
    assert [set(vars(module)) for module in model.modules()] == names


def test_a_submodule_does_not_keep_its_model_alive():
    model = snugfit.fit(Autoencoder(), "12MiB")
    encoder, head = model.encoder, weakref.ref(model.out)
    del model
    gc.collect()
    assert head() is None
    assert encoder(batch(4)).shape == (4, 32)


def test_inference_has_a_report_that_does_not_replace_trainings():
    model = snugfit.fit(stack(depth=12), "4MiB")
    with torch.no_grad():
        model(batch())
    inference = snugfit.report(model)
    assert 0 < inference.measured_peak < 2 * MiB
    model(batch()).sum().backward()
    with torch.no_grad():
        model(batch(256))
    assert snugfit.report(model).plain_peak > 4 * MiB
    assert snugfit.report(model, inference=True).measured_peak < inference.measured_peak


@pytest.mark.any_device
@pytest.mark.parametrize("source", ["float", "tuple", "attribute", "settings"])
def test_a_number_that_sets_the_size_keeps_a_call_off_the_eager_path(source):
    def run(net, x, scale=1.0, size=(1,)):
        rows = int(scale * size[0] * net.size[0] * net.settings.scale)
        return net.body(x.repeat(rows, 1)).mean()

    def program(fit):
        model, x = Net(run, body=stack(depth=8)), batch(64)
        model.size, model.settings = (1,), Settings()
        fit(model)
        for _ in range(3):
            model(x, scale=1.0, size=(1,)).backward()
        model.size = (48 if source == "attribute" else 1,)
        model.settings.scale = 48.0 if source == "settings" else 1.0
        scale, rows = 48.0 if source == "float" else 1.0, 48 if source == "tuple" else 1
        model(x, scale=scale, size=(rows,)).backward()
        return gradients(model)

    assert_saved_memory(same_when_fitted(program, "4MiB", **UNTILED))


class Settings:
    def __init__(self):
        self.scale = 1.0


@pytest.mark.any_device
@pytest.mark.parametrize("methods", ["offload", "recompute"])
def test_calls_that_ran_eagerly_make_way_for_more_than_were_seen(methods):
    def program(fit):
        model = fit(nn.Sequential(stack(depth=8), nn.Linear(32, 1)))
        for calls in 1, 1, 8:
            model.zero_grad()
            sum(model(batch(1024)).mean() for _ in range(calls)).backward()
        return gradients(model)

    assert_saved_memory(same_when_fitted(program, "5500KiB", methods=methods))


def test_an_eager_call_that_can_be_evicted_still_notices_a_change_in_place():
    model, x = snugfit.fit(stack(depth=8), "8MiB"), batch()
    for _ in range(2):
        model(x).sum().backward()
    loss = model(x).sum()
    x += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
