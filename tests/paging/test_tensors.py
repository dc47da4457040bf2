"""What users do with a paged weight or gradient, against the same with a plain one."""

import copy
import gc
import io
import os
import pickle
import weakref
from multiprocessing.reduction import ForkingPickler

import pytest
import safetensors.torch
import torch
from devices import DEVICE
from kernel_counters import linux_only, open_files
from pages import BUDGET, heavy, loss_of, same_when_paged, steps
from torch import nn, optim
from torch.utils.checkpoint import checkpoint
from twins import Net, assert_same, state_of

import snugfit
from snugfit.checkpoint.streaming import is_paged

pytestmark = pytest.mark.any_device
READS = {
    "clone": lambda t: t.clone().detach(),
    "item": lambda t: t[3, 4].item(),
    "list": lambda t: t[:2].tolist(),
    "numpy": lambda t: torch.tensor(t.detach().cpu().numpy()),
    "text": lambda t: (str(t.data), f"{t.sum():.5f}"),
    "views": lambda t: t.data.T[::2].flatten()[5:9].clone(),
    "mask": lambda t: t.detach()[t > 0],
    "equal": lambda t: (torch.equal(t, t.clone()), torch.allclose(t, t * 2)),
    "type": lambda t: t.detach().double(),
    "copy": lambda t: copy.deepcopy(t).detach(),
    "pickle": lambda t: pickle.loads(pickle.dumps(t)).detach(),
    "facts": lambda t: (t.shape, t.dtype, t.device, t.stride(), len(t), t.nbytes, t.is_shared()),
}
WRITES = {
    "init": nn.init.orthogonal_,
    "random": lambda t: t.data.normal_(),
    "row": lambda t: t.data[3].zero_(),
    "item": lambda t: t.detach().__setitem__((slice(4), 2), 7.0),
    "data": lambda t: setattr(t, "data", torch.randn(256, 256) / 16),
    "out": lambda t: torch.mul(t.detach(), 2, out=t.detach()),
}


def test_reads_give_true_values():
    def program(fit):
        model = fit(heavy())
        loss_of(model).backward()
        weight = model[4].weight
        assert isinstance(weight, nn.Parameter)
        return {name: (read(weight), read(weight.grad)) for name, read in READS.items()}

    same_when_paged(program)


@pytest.mark.parametrize("write", WRITES)
def test_writes_reach_the_model(write):
    def program(fit):
        model = fit(heavy())
        loss_of(model).backward()
        for layer in model[::4]:
            WRITES[write](layer.weight)
            WRITES[write](layer.weight.grad)
        loss_of(model).backward()
        return state_of(model)

    same_when_paged(program)


@pytest.mark.slow
@pytest.mark.parametrize("assign", [False, True])
def test_both_state_dicts_save_and_resume(assign):
    def program(fit):
        def made():
            model = heavy()
            optimizer = optim.AdamW(model.parameters())
            return fit(model, optimizer=optimizer), optimizer

        (model, optimizer), file = made(), io.BytesIO()
        steps(model, optimizer)
        torch.save([model.state_dict(), optimizer.state_dict()], file)
        saved = torch.load(io.BytesIO(file.getvalue()))
        assert {type(tensor) for tensor in saved[0].values()} == {torch.Tensor}
        other, its_optimizer = made()
        other.load_state_dict(model.state_dict() if not assign else saved[0], assign=assign)
        if assign:
            fit(other, optimizer=(its_optimizer := optim.AdamW(other.parameters())))
        its_optimizer.load_state_dict(saved[1])
        return steps(other, its_optimizer)

    same_when_paged(program)


def test_a_state_dict_follows_the_weights_and_outlives_release():
    def program(fit):
        model = heavy()
        optimizer = optim.SGD(model.parameters(), lr=1)
        state = fit(model, optimizer=optimizer).state_dict()
        steps(model, optimizer)
        return state

    same_when_paged(program)


def test_release_leaves_plain_tensors():
    model = heavy()
    optimizer = optim.AdamW(model.parameters())
    want = copy.deepcopy(steps(snugfit.fit(model, BUDGET, optimizer=optimizer), optimizer)[1:])
    snugfit.release(model)
    assert_same((state_of(model), [[*s.values()] for s in optimizer.state.values()]), want)
    assert {type(p) for p in model.parameters()} == {nn.Parameter}
    assert all(type(p.grad) is torch.Tensor and not vars(p) for p in model.parameters())
    assert "step" not in vars(optimizer)
    assert not {"forward", "_apply"} & vars(model).keys()


@pytest.mark.cpu_only("it shrinks the host's memory")
def test_release_refuses_what_would_not_fit_the_machine(monkeypatch):
    model, x = snugfit.fit(heavy(), BUDGET), torch.randn(2, 256)
    want = model(x).detach()
    monkeypatch.setattr("snugfit.system.available_bytes", lambda: 2**20)
    with pytest.raises(MemoryError, match="stays paged"):
        snugfit.release(model)
    assert_same(model(x).detach(), want)


def test_a_model_whose_second_fit_failed_works_and_can_be_released():
    model, x = snugfit.fit(heavy(), BUDGET), torch.randn(2, 256)
    want = model(x).detach()
    with pytest.raises(snugfit.BudgetError):
        snugfit.fit(model, BUDGET, optimizer=optim.LBFGS(model.parameters()))
    assert_same(model(x).detach(), want)
    snugfit.release(model)
    assert type(model[0].weight) is nn.Parameter


def test_a_whole_model_pickles_as_a_plain_one_and_copies_with_its_budget():
    model, x = snugfit.fit(heavy(), BUDGET), torch.randn(2, 256)
    plain, twin = pickle.loads(pickle.dumps(model)), copy.deepcopy(model)
    assert_same([plain(x), twin(x)], [model(x)] * 2)
    assert [is_paged(it[0].weight) for it in (plain, twin)] == [False, True]


@pytest.mark.cpu_only("safetensors copies a GPU's tensors to the host")
def test_code_that_takes_addresses_is_right_and_is_warned(tmp_path):
    want = copy.deepcopy((model := heavy()).state_dict())
    snugfit.fit(model, BUDGET)
    with pytest.warns(snugfit.BudgetWarning, match="snugfit.save"):
        safetensors.torch.save_file(model.state_dict(), tmp_path / "file")
    assert_same(dict(want), {k: safetensors.torch.load_file(tmp_path / "file")[k] for k in want})
    loss_of(model).backward()
    assert is_paged(model[0].weight)


def test_an_average_of_two_paged_models():
    def program(fit):
        model, average = fit(heavy()), fit(heavy())
        loss_of(model).backward()
        with torch.no_grad():
            for mine, theirs in zip(average.parameters(), model.parameters(), strict=True):
                mine.lerp_(theirs, 0.1)
                torch.add(mine, 1, out=theirs)
            return loss_of(average), state_of(model)

    same_when_paged(program)


def test_to_converts_and_keeps_paging():
    def program(fit):
        model = fit(heavy()).to(DEVICE).to(torch.bfloat16)
        assert is_paged(model[0].weight) == ("forward" in vars(model))
        model(torch.randn(4, 256).bfloat16()).sum().backward()
        return state_of(model)

    same_when_paged(program, "1.2MiB")


def test_fitting_again_or_around_keeps_the_pages():
    def program(fit):
        inner = heavy()
        outer = Net(lambda net, x: net.inner(x) * 2, inner=inner)
        fit(outer)
        fit(inner)
        loss_of(inner).backward()
        optimizer = optim.AdamW(outer.parameters())
        fit(outer, optimizer=optimizer)
        loss_of(inner).backward()
        optimizer.step()
        return steps(outer, optimizer), loss_of(inner[:4]).detach()

    same_when_paged(program)


@pytest.mark.parametrize("reentrant", [False, True])
def test_the_users_own_checkpoints(reentrant):
    def run(net, x):
        for layer in net.body:
            x = checkpoint(layer, x, use_reentrant=reentrant)
        return x

    def program(fit):
        model = fit(Net(run, body=heavy(nn.Dropout())))
        for _ in range(2):
            model(torch.randn(16, 256, requires_grad=True)).sum().backward()
        return state_of(model)

    same_when_paged(program)


def test_kept_graphs_and_gradients_that_are_returned():
    def program(fit):
        model = fit(heavy())
        loss = loss_of(model)
        found = torch.autograd.grad(loss, [model[0].weight, model[6].bias], retain_graph=True)
        loss.backward(retain_graph=True)
        loss.backward()
        return found, state_of(model)

    same_when_paged(program)


def test_a_weight_changed_before_its_backward_pass_is_an_error():
    model = snugfit.fit(heavy(), BUDGET)
    loss = loss_of(model)
    with torch.no_grad():
        model[2].weight.mul_(2)
    with pytest.raises(RuntimeError, match=r"inplace operation|changed in place"):
        loss.backward()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_inference_keeps_torchs_fused_path(mode):
    def program(fit):
        layer = nn.TransformerEncoderLayer(128, 4, 512, batch_first=True)
        model, x = fit(nn.TransformerEncoder(layer, 5)), torch.randn(2, 8, 128)
        with mode():
            found = [model.eval()(x) for _ in range(2)]
        model.train()(x).sum().backward()
        return found, state_of(model)

    same_when_paged(program)


def test_other_layers():
    def run(net, tokens):
        x = net.recurrent(net.table(tokens) + net.table(tokens.flip(0)))[0]
        return net.norm(net.convolution(net.body(x).permute(0, 2, 1)[..., None])).mean()

    def program(fit):
        parts = {"table": nn.Embedding(300, 64, max_norm=2.0), "recurrent": nn.LSTM(64, 256)}
        convolution = nn.Conv2d(256, 32, (3, 1)).to(memory_format=torch.channels_last)
        model = Net(run, **parts, body=heavy(), convolution=convolution, norm=nn.BatchNorm2d(32))
        optimizer = optim.AdamW(model.parameters())
        fit(model, optimizer=optimizer)
        for _ in range(2):
            model(torch.randint(300, (3, 5))).backward()
            optimizer.step()
        return state_of(model)

    same_when_paged(program, "12MiB" if DEVICE == "cpu" else "18MiB")  # cuDNN's RNN takes 16


@pytest.mark.parametrize("event", ["paging", "fit", "data_ptr", "load"])
def test_views_follow_the_weights_through(event, tmp_path):
    def program(fit):
        model, _bystander = heavy(), nn.LazyLinear(2)  # the search for views meets every tensor
        state = model.state_dict() if event == "paging" else None
        optimizer = optim.SGD(model.parameters(), lr=1)
        fit(model, optimizer=optimizer)
        state = state or model.state_dict()
        if event == "fit":
            fit(model, optimizer=optimizer)
        elif event == "data_ptr":
            model[0].weight.data_ptr()
        elif event == "load":
            snugfit.save(other := heavy(), path := tmp_path / "other.safetensors")
            is_fitted = "forward" in vars(model)
            snugfit.load(model, path) if is_fitted else model.load_state_dict(other.state_dict())
        steps(model, optimizer)
        return state

    same_when_paged(program)


def test_assigned_gradients_and_flat_vectors_are_paged():
    def program(fit):
        model = fit(heavy())
        loss_of(model).backward()
        for weight in model.parameters():
            weight.grad = weight.grad * 2
            weight.data.add_(weight.grad)
        flat = nn.utils.parameters_to_vector(weight.detach() for weight in model.parameters())
        nn.utils.vector_to_parameters(flat / 2, model.parameters())
        model[0].weight = nn.Parameter(model[0].weight)
        loss_of(model).backward()
        return state_of(model), copy.copy(model[2].weight.data)

    same_when_paged(program)


def test_weights_that_the_forward_pass_replaces():
    def run(net, x):
        for slow, fast in zip(net.slow.parameters(), net.fast.parameters(), strict=True):
            slow.data = slow.data * 0.9 + fast.data * 0.1
        return net.fast(x) - net.slow(x).detach()

    def program(fit):
        model = fit(Net(run, fast=heavy(), slow=heavy().requires_grad_(False)))
        for _ in range(2):
            loss_of(model).backward()
        return state_of(model)

    same_when_paged(program)


def test_a_read_that_no_hook_sees_is_explained():
    with pytest.raises(RuntimeError, match=r"paged weight.*clone"):
        torch.Tensor(snugfit.fit(heavy(), BUDGET)[0].weight.data).sum()


def test_a_stale_cast_is_a_clear_error():
    # Storing is dear, so the casts are dropped.
    model = snugfit.fit(heavy(), BUDGET, host_budget=0, write_price=1000)
    with torch.autocast(DEVICE), pytest.raises(NotImplementedError, match="changed in place"):
        steps(model, optim.SGD(model.parameters()))


@pytest.mark.cpu_only("CUDA cannot share memory within one process")
def test_other_processes_get_a_copy_and_cannot_read_pages(monkeypatch):
    want = (model := heavy())[0].weight.detach().clone()
    weight = snugfit.fit(model, BUDGET)[0].weight
    assert_same(pickle.loads(ForkingPickler.dumps(weight)).detach(), want)
    monkeypatch.setattr("os.getpid", lambda: -1)
    with pytest.raises(NotImplementedError, match="its child"):
        weight.sum()


@linux_only
@pytest.mark.cpu_only("a GPU pages to the host's memory first")
def test_a_model_that_is_deleted_gives_back_its_file(tmp_path):
    model = heavy()
    optimizer = optim.AdamW(model.parameters())
    steps(snugfit.fit(model, BUDGET, optimizer=optimizer, spill_dir=tmp_path), optimizer)
    gradient, want, alive = model[0].weight.grad, model[0].weight.grad.clone(), weakref.ref(model)
    del model, optimizer
    gc.collect()
    assert alive() is None
    assert_same(gradient * 1, want)
    assert open_files(tmp_path)
    del gradient
    gc.collect()
    assert not open_files(tmp_path)


def test_a_changed_file_is_an_error_until_the_model_is_loaded_again(tmp_path):
    plain, x, path = heavy(), torch.randn(2, 256), tmp_path / "model.safetensors"
    snugfit.save(plain, path)
    model = snugfit.load(snugfit.fit(heavy(), BUDGET), path)
    os.utime(path, (0, 0))
    with pytest.raises(RuntimeError, match="load the model again"):
        model(x)
    assert_same(snugfit.load(model, path)(x), plain(x))
