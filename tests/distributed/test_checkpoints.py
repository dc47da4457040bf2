"""`save` and `load`, from one number of ranks to another."""

import json
import os
import signal
from functools import partial

import pytest
import torch
import torch.distributed.checkpoint as dcp
from lookups import adagrad, adamw, embedding, momentum, sparse_adam, tied_in_forward, train
from ranks import on_ranks, rank
from tiles import assert_close, float64
from torch import nn

import snugfit
from snugfit.checkpoint.distributed import archive
from snugfit.checkpoint.streaming import is_paged
from snugfit.distributed import full_state_dict, load, parallelize, save
from snugfit.distributed.parallel import pieces
from snugfit.errors import InputError


def tied():
    """It is a shard when it is loaded, and dense when it is saved."""
    model = embedding()
    model.read = tied_in_forward
    return model


CASES = {
    "dense": (embedding, adamw),
    "sparse state": (partial(embedding, sparse=True), momentum),
    "SparseAdam": (partial(embedding, sparse=True), lambda model: sparse_adam(model)[:1]),
    "tied": (tied, adagrad),
}


def continued(folder, steps):
    results = {}
    for name, (build, make) in CASES.items():
        with float64(), pytest.MonkeyPatch.context() as patch:
            patch.setattr(pieces, "PIECE", 100_000)
            torch.manual_seed(steps[0])
            model = parallelize(build(), partitions=1)
            (optimizer,) = make(model)
            if steps[0]:
                assert load(folder / name, model, optimizer) == {"next": steps[0], "rank": 0}
            train(model, optimizer, steps=steps)
            save(folder / name, model, optimizer, {"next": steps[-1] + 1, "rank": rank()})
            results[name] = full_state_dict(model)
    return results


@pytest.mark.slow
def test_a_run_goes_on_at_other_numbers_of_ranks_as_if_unbroken(tmp_path):
    continued(tmp_path, [0])
    for ranks, step in (2, 1), (4, 2), (3, 3):
        on_ranks(ranks, continued, tmp_path, [step])
    assert_close(continued(tmp_path, [4]), continued(tmp_path / "unbroken", range(5)))
    assert {path.name for path in (tmp_path / "dense").iterdir()} == {"checkpoint.json", "save-5"}


def fails_in_a_save(folder):
    model, resolve = parallelize(embedding()), archive._Saving.resolve_data
    save(folder, model, extra="whole")
    state = {name: tensor.clone() for name, tensor in full_state_dict(model).items()}
    train(model, *adamw(model), steps=[0])

    def full_disk(*_):
        raise OSError("no space left")

    archive._Saving.resolve_data = full_disk if rank() else resolve
    with pytest.raises(OSError, match="no space left"):
        save(folder, model)
    archive._Saving.resolve_data = resolve
    with pytest.raises(TypeError, match="extra cannot be saved"):
        save(folder, model, extra=folder)
    with pytest.raises(FileNotFoundError, match="no checkpoint in"):
        load(folder / "other" if rank() else folder, model)
    if rank():
        archive._Saving.resolve_data = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(snugfit.distributed.RankError):
        save(folder, model, extra="broken")
    return state


def test_a_failure_is_raised_on_all_and_a_kill_leaves_the_last_one_whole(tmp_path):
    state, _ = on_ranks(2, fails_in_a_save, tmp_path, killed=[1])
    assert (tmp_path / "save-2").exists()
    model = embedding()
    assert load(tmp_path, model) == "whole"
    assert_close(model.state_dict(), state, 0)
    save(tmp_path, model)
    assert len([*tmp_path.iterdir()]) == 2


def convolutional(seed, budget=None):
    torch.manual_seed(seed)
    layers = nn.Conv2d(64, 64, 3), nn.BatchNorm2d(64), nn.Flatten(), nn.Linear(256, 2051)
    model = nn.Sequential(*layers).to(memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(model.parameters())
    return snugfit.fit(model, budget, optimizer=optimizer) if budget else model, optimizer


def stepped(model, optimizer):
    model(torch.linspace(0, 1, 2048).view(2, 64, 4, 4)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}


@pytest.mark.parametrize("budgets", [(None, "8MiB"), ("8MiB", None)])
def test_a_paged_model_and_a_plain_one_load_each_others(tmp_path, budgets):
    first, second = convolutional(0, budgets[0]), convolutional(1, budgets[1])
    stepped(*first)
    save(tmp_path, *first)
    assert load(tmp_path, *second) is None
    for (model, optimizer), budget in zip((first, second), budgets, strict=True):
        states = [optimizer.state[model[at].weight]["exp_avg"] for at in (0, 3)]
        assert [*map(is_paged, states)] == [bool(budget)] * 2
        assert states[0].is_contiguous(memory_format=torch.channels_last)
    assert_close(stepped(*second), stepped(*first), 0)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_torch_itself_reads_it(tmp_path):
    save(tmp_path, model := nn.Linear(1024, 600))
    dcp.load(state := {"model.weight": torch.empty(600, 1024)}, checkpoint_id=tmp_path / "save-1")
    assert torch.equal(state["model.weight"], model.weight)


def test_what_does_not_fit_or_is_damaged_is_refused_before_anything_changes(tmp_path):
    model = nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 5))
    save(tmp_path, model, torch.optim.SGD(model.parameters()))
    with pytest.raises(InputError, match=r"unexpected: 1.weight.*\n.*0.weight is \[4, 3\] and not"):
        load(tmp_path, nn.Sequential(nn.Linear(2, 4)))
    nn.init.zeros_(model[0].weight)
    with pytest.raises(InputError, match="its optimizer is SGD, and not Adam"):
        load(tmp_path, model, torch.optim.Adam(model.parameters()))
    with pytest.raises(InputError, match=r"groups are 0\.weight"):
        load(tmp_path, model, torch.optim.SGD([*model.parameters()][::-1]))
    (data,) = (tmp_path / "save-1").glob("*.distcp")
    data.write_bytes(data.read_bytes()[:-1])
    with pytest.raises(InputError, match=r"damaged.*cut short"):
        load(tmp_path, model)
    (tmp_path / "checkpoint.json").write_text(json.dumps({"version": 2}))
    with pytest.raises(InputError, match=r"version 2.*Upgrade"):
        load(tmp_path, model)
    assert not model[0].weight.any()
