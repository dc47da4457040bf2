"""The Runner, beside a loop that is written out in plain PyTorch."""

import csv
import io
import random
import threading
from collections import Counter

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from safetensors.torch import load_file, save_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, TensorDataset
from twins import Net, assert_same

import snugfit
from snugfit.engine.peaks import with_rounding
from snugfit.errors import ExactnessWarning, InputError
from snugfit.runner import checkpoints

GENERATOR = torch.Generator().manual_seed(0)
X = torch.randn(20, 3, 8, 8, generator=GENERATOR)
Y = (X.mean((1, 2, 3)) > 0).long()
BATCHES = list(zip(X.split(4), Y.split(4), strict=True))
DATA = TensorDataset(X, Y)


class Noisy:
    """It draws from every global generator, as augmentation libraries do."""

    def __len__(self):
        return len(X)

    def __getitem__(self, at):
        return X[at] + torch.rand(()) + random.random() + np.random.rand(), Y[at]


def parts(dropout=0.0):
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Dropout(dropout), nn.Flatten()
    model = nn.Sequential(*layers, nn.Linear(144, 2)).to(memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    return model, optimizer, lr_scheduler.MultiStepLR(optimizer, [2, 5], 0.5)


def runner_of(folder=None, dropout=0.0, budget="256MiB", **options):
    model, optimizer, scheduler = parts(dropout)
    options = {"criterion": nn.CrossEntropyLoss(), "workers": 0, "folder": folder} | options
    return snugfit.Runner(model, budget, optimizer=optimizer, scheduler=scheduler, **options)


def logged(folder, metric):
    with (folder / "metrics.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row["metric"] == metric]
    return [(int(row["step"]), float(row["value"])) for row in rows]


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_it_is_the_plain_loop_bit_for_bit(precision, tmp_path):
    model, optimizer, scheduler = parts()
    losses, autocast = [], torch.autocast("cpu", enabled=precision == "bfloat16")
    for step in range(6):
        optimizer.zero_grad()
        halves = []
        for x, y in (BATCHES * 3)[2 * step :][:2]:
            with autocast:
                halves.append(F.cross_entropy(model(x), y) / 2)
            halves[-1].backward()
        optimizer.step()
        scheduler.step()
        losses.append((step + 1, sum(halves).item()))
    with runner_of(tmp_path, precision=precision) as runner:
        runner.train(DataLoader(DATA, 4), BATCHES, steps=6, accumulate=2, evaluate_every=4)
    assert_same(runner.model.state_dict(), model.state_dict())
    assert logged(tmp_path, "train/loss") == losses
    assert [step for step, _ in logged(tmp_path, "valid/loss")] == [4, 6]
    board = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert [(e.step, e.value) for e in board.Scalars("train/loss")] == losses
    stored = load_file(tmp_path / "checkpoints/last.safetensors")
    assert_same(stored["model.0.weight"], model[0].weight.detach())


class CrashError(Exception):
    pass


def crash_at(step):
    def callback(event):
        if event.step == step:
            raise CrashError

    return callback


@pytest.mark.parametrize(
    ("data", "batch_size", "workers"),
    [
        (Noisy(), 6, 0),
        pytest.param(Noisy(), 6, 2, marks=pytest.mark.slow),
        pytest.param(DataLoader(Noisy(), 6, shuffle=True), None, 0, marks=pytest.mark.slow),
    ],
)
def test_a_resumed_run_ends_as_an_unbroken_one(data, batch_size, workers, tmp_path):
    def train(folder, workers, callbacks=()):
        with runner_of(tmp_path / folder, 0.3, resume=True, workers=workers) as runner:
            options = {"evaluate_every": 3, "batch_size": batch_size, "callbacks": callbacks}
            best = runner.train(data, data, steps=10, **options)
        return runner.model.state_dict(), best, logged(tmp_path / folder, "train/loss")

    want = train("unbroken", 0)
    for step in 2, 5, 9:
        with pytest.raises(CrashError):
            train("broken", workers, [crash_at(step)])
    assert_same(train("broken", workers), want)
    assert_same(train("broken", workers), want)
    board = EventAccumulator(str(tmp_path / "broken/tensorboard")).Reload()
    assert [event.step for event in board.Scalars("train/loss")] == list(range(1, 11))


def test_each_epoch_has_each_item_once_in_a_new_order():
    seen = []
    model = Net(
        lambda net, x: seen.append(int(x)) or net.weight * x, weight=nn.Parameter(X[0, 0, 0])
    )
    optimizer, data = torch.optim.SGD(model.parameters(), 0), [(np.array(n), 0) for n in range(9)]
    with snugfit.Runner(model, criterion=lambda out, _: out.sum(), optimizer=optimizer) as runner:
        runner.train(data, steps=18)
    assert sorted(seen[:9]) == sorted(seen[9:]) == list(range(9))
    assert seen[:9] != seen[9:]


@pytest.mark.parametrize(
    ("options", "stopped", "best"),
    [({}, 7, 6), ({"patience": 2}, 4, 2), ({"target": 0.55}, 2, 2), ({"minimize": True}, 7, 1)],
)
def test_when_it_stops_and_which_weights_are_best(options, stopped, best, tmp_path):
    script, weights = [0.1, 0.6, 0.5, 0.4, 0.7, 0.9, 0.8], {}

    def remember(event):
        weights[event.step] = runner.model[0].weight.detach().clone()

    with runner_of(tmp_path) as runner:
        metrics = {"score": lambda *_: script[len(weights) - 1]}
        options |= {"metrics": metrics, "monitor": "score", "callbacks": [remember]}
        found = runner.train(BATCHES, BATCHES, steps=7, evaluate_every=1, **options)
        runner.load(tmp_path / "checkpoints/best.safetensors")
    assert (len(weights), found["score"]) == (stopped, script[best - 1])
    assert_same(runner.model[0].weight.detach(), weights[best])


def test_a_callback_can_stop_it_with_a_checkpoint(tmp_path):
    with runner_of(tmp_path) as runner:
        runner.train(BATCHES, steps=9, callbacks=[lambda event: event.step == 2])
    assert (
        checkpoints.Checkpoint(tmp_path / "checkpoints/last.safetensors")["standing"]["step"] == 2
    )


def test_evaluation_weighs_uneven_batches_and_leaves_modes_alone():
    with runner_of() as runner:
        runner.model[1].eval()
        accuracy = {"accuracy": lambda out, y: (out.argmax(1) == y).double().mean()}
        found = runner.evaluate(DATA, batch_size=7, metrics=accuracy)
    assert [module.training for module in runner.model[:3]] == [True, False, True]
    output = runner.model.eval()(X)
    assert found["loss"] == pytest.approx(F.cross_entropy(output, Y).item())
    assert found["accuracy"] == (output.argmax(1) == Y).double().mean()


def test_a_loss_that_is_not_finite_spares_the_checkpoint(tmp_path):
    data = iter([*BATCHES[:2], (X * torch.nan, Y), *BATCHES])
    with runner_of(tmp_path) as runner, pytest.raises(FloatingPointError, match="step 3"):
        runner.train(data, steps=4, checkpoint_seconds=0)
    last = checkpoints.Checkpoint(tmp_path / "checkpoints/last.safetensors")
    assert last["standing"]["step"] == 2
    assert last["model"]["0.weight"].isfinite().all()


def test_it_shuts_down_after_an_error(tmp_path):
    before = set(threading.enumerate())
    with pytest.raises(CrashError), runner_of(tmp_path, workers=1) as runner:
        runner.train(DATA, steps=3, batch_size=2, callbacks=[crash_at(2)])
    assert "forward" not in vars(runner.model)
    assert not [t for t in set(threading.enumerate()) - before if not t.daemon]
    with pytest.raises(RuntimeError, match="`with`"):
        runner.predict(X)


def test_a_folder_is_not_taken_over_and_a_resumed_budget_is_the_old_one(tmp_path):
    with runner_of(tmp_path, budget="100MiB", disk_budget="1GiB") as runner:
        runner.train(BATCHES, steps=1)
    with pytest.raises(FileExistsError, match="resume=True"):
        runner_of(tmp_path).__enter__()
    with runner_of(tmp_path, budget="auto", resume=True) as again:
        assert again.limits == runner.limits
    changed = runner_of(tmp_path, budget="99MiB", resume=True)
    with pytest.warns(ExactnessWarning, match="budget was"), changed:
        assert changed.limits["budget"] == 99 * 2**20


def test_after_a_step_that_went_over_plans_leave_room_also_when_resumed(tmp_path):
    @torch.library.custom_op("test_runner::greedy", mutates_args=())
    def greedy(x: torch.Tensor) -> torch.Tensor:
        return x * torch.ones(9 * 2**20).max()  # no plan can foresee this workspace

    greedy.register_fake(torch.empty_like)

    def runner(**options):
        model = Net(lambda net, x: net.inner(greedy(x)), inner=parts()[0])
        options |= {"criterion": F.cross_entropy, "folder": tmp_path, "workers": 0}
        return snugfit.Runner(model, optimizer=torch.optim.SGD(model.parameters()), **options)

    with runner(budget="32MiB") as first, pytest.warns(snugfit.BudgetWarning):
        first.train(BATCHES, steps=1)
    with runner(resume=True) as second:
        assert second._context.state()["caution"] == first._context.state()["caution"] >= 4 * 2**20


def test_a_plan_counts_the_gradients_of_earlier_batches_once():
    model = nn.Sequential(*(nn.Linear(256, 256) for _ in range(8)))
    x, weights = torch.randn(256, 256), 8 * 257 * 256 * 4
    with snugfit.Runner(model, "64MiB", optimizer=torch.optim.SGD(model.parameters())) as runner:
        first, later = (runner.plan(x, accumulate=n).planned_peak for n in (1, 2))
        assert all(p.grad is None for p in model.parameters())
        model(x).sum().backward()
        assert runner.plan(x).planned_peak == later
    assert first + weights / 2 < later <= first + with_rounding(weights)


def test_predictions_from_arrays_images_and_an_exported_file(tmp_path):
    model, pixels = parts()[0].eval(), np.random.default_rng(0).integers(0, 256, (8, 8, 3), "u1")
    x = torch.from_numpy(pixels).permute(2, 0, 1)[None].contiguous() / 255
    Image.fromarray(pixels).save(encoded := io.BytesIO(), "PNG")
    (tmp_path / "a.png").write_bytes(encoded.getvalue())
    torch.export.save(torch.export.export(model, (x,)), tmp_path / "model.pt2")
    for given in model, tmp_path / "model.pt2":
        with snugfit.Runner(given, "64MiB") as runner:
            found = runner.predict([x, x.numpy(), encoded.getvalue(), tmp_path / "a.png"], repeat=3)
            found += runner.predict(x.numpy(), repeat=3)
            with pytest.raises(InputError, match="3 bytes cannot be read"):
                runner.predict(b"abc")
        assert [len(prediction.seconds) for prediction in found] == [3] * 5
        assert_same([prediction.output for prediction in found], [model(x).detach()] * 5)


def test_an_output_larger_than_the_budget_comes_back_whole():
    model, x = nn.Conv2d(1, 16, 3), torch.randn(1, 1, 600, 600)
    with snugfit.Runner(model, "16MiB") as runner:
        (found,) = runner.predict(x)
    torch.testing.assert_close(found.output, model(x).detach())


def test_a_checkpoint_holds_any_plain_state(tmp_path):
    tensors = [torch.ones(2, 3).T, torch.tensor(True), torch.empty(0), X.bfloat16()[:1, 0, 0, :1]]
    state = {0: (None, float("inf")), "0": Counter({3: 1}), "tensor": tensors, "n": np.float32(2)}
    checkpoints.save(tmp_path / "a", {"part": state})
    found = checkpoints.Checkpoint(tmp_path / "a")["part"]
    assert_same(found, state)
    assert (type(found[0]), type(found["0"]), found["tensor"][0].stride()) == (
        tuple,
        Counter,
        (1, 3),
    )
    with pytest.raises(TypeError, match=r"part\.f is a builtin"):
        checkpoints.save(tmp_path / "a", {"part": {"f": len}})
    assert_same(checkpoints.Checkpoint(tmp_path / "a")["part"], state)


def test_files_that_are_not_checkpoints(tmp_path, monkeypatch):
    save_file({"x": X}, tmp_path / "weights")
    (tmp_path / "cut").write_bytes((tmp_path / "weights").read_bytes()[:200])
    for name, version in ("older", 1), ("newer", 99):
        with monkeypatch.context() as patch:
            patch.setattr(checkpoints, "VERSION", version)
            checkpoints.save(tmp_path / name, {})
    causes = {"weights": "not a checkpoint", "cut": "damaged", "newer": "version 99, .* Upgrade"}
    for name, cause in (causes | {"older": "version 1, .* Start the run again"}).items():
        with pytest.raises(InputError, match=cause):
            checkpoints.Checkpoint(tmp_path / name)
