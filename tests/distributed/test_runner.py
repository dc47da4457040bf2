"""The Runner on several ranks, beside the same script in one process."""

import contextlib
import csv
import io
import multiprocessing
import os
import random
import shutil
import signal
import time
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from ranks import PATIENCE, on_ranks, rank, size
from tiles import assert_close, float64
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

import snugfit
from snugfit.distributed import full_state_dict, parallelize, shard
from snugfit.distributed.group.process_group import join
from snugfit.distributed.parallel.shards import has_shards
from snugfit.errors import ExactnessWarning
from snugfit.runner.checkpoints import Checkpoint


class Samples:
    def __init__(self, count=13, fails_at=None):
        self.count, self.fails_at, self.loaded = count, fails_at, []

    def __len__(self):
        return self.count

    def __getitem__(self, at):
        if at == self.fails_at:
            raise OddError(at, "is damaged")
        self.loaded.append(at)
        x = torch.randn(4, generator=torch.Generator().manual_seed(at))
        return x + random.random() / 10, torch.tensor(at % 2)


class Stream(IterableDataset):
    def __iter__(self):
        return map(Samples().__getitem__, range(9))


class OddError(Exception):
    """It cannot be made again from its pickle."""

    def __init__(self, at, what):
        super().__init__(f"sample {at} {what}")


class Tempered(nn.Module):
    def __init__(self):
        super().__init__()
        self.temperature = nn.Parameter(torch.rand(()) + 1)

    def forward(self, output, target):
        return F.cross_entropy(output / self.temperature, target)


def runner_of(folder=None, wrap=lambda model: model, middle=None, **options):
    torch.manual_seed(rank())
    model = nn.Sequential(nn.Linear(4, 8), middle or nn.Tanh(), nn.Linear(8, 2))
    model, criterion = wrap(model), Tempered()
    optimizer = torch.optim.SGD([*model.parameters(), *criterion.parameters()], 0.2, momentum=0.9)
    options = {"criterion": criterion, "workers": 0, "folder": folder, "resume": True} | options
    options["resume"] = bool(folder) and options["resume"]
    return snugfit.Runner(model, "64MiB", optimizer=optimizer, **options)


def weights(runner):
    return [p.detach().clone() for p in runner.model.parameters()]


def wrapped(model):
    return DistributedDataParallel(model) if join() else model


# It depends on the order of the samples, and on each being there once.
METRICS = {"ordered": lambda out, y: (out[:, 0] * y * torch.arange(len(y))).sum()}


def trained(data=None, accumulate=None, batch_size=2, **options):
    events = []
    with runner_of(**options) as runner:
        best = runner.train(
            data or Samples(),
            DataLoader(Samples(7), 2) if batch_size is None else Samples(7),
            steps=5,
            evaluate_every=2,
            batch_size=batch_size,
            accumulate=accumulate,
            metrics=METRICS,
            callbacks=[lambda event: events.append(event.metrics["loss"])],
        )
        few = runner.evaluate(Samples(2), batch_size=2, metrics=METRICS)
    return weights(runner), torch.tensor([*events, *best.values(), *few.values()])


def ways(default):
    """`default` is what the ranks' default stands for in one process."""
    batches = list(DataLoader([(torch.full((4,), n / 9), n % 2) for n in range(9)], 2))
    with float64(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "only 2 of the 3 ranks")
        return {
            "one for each rank": trained(accumulate=default),
            "a short last round": trained(accumulate=5),
            "an idle rank": trained(accumulate=2),
            "a DataLoader": trained(DataLoader(Samples(), 2, shuffle=True), 4, None),
            "an iterator": trained(((x.double(), y) for x, y in batches * 4), 4, None),
            "DDP": trained(accumulate=4, wrap=wrapped),
        }


def test_weights_and_metrics_are_those_of_one_process():
    first, *others = on_ranks(3, ways, None)
    for name, want in ways(3).items():
        assert_close({name: first[name]}, {name: want})
    for other in others:
        assert_close(other, first, tolerance=0)


def logged(folder):
    with (folder / "metrics.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row["metric"] == "train/loss"]
    return [int(row["step"]) for row in rows]


def raised(work, *args, **kwargs):
    try:
        work(*args, **kwargs)
    except BaseException as error:
        return type(error).__name__, str(error)
    return None, ""


def train(runner, data=None, steps=6, **options):
    with runner:
        runner.train(data or Samples(), steps=steps, batch_size=2, **options)
    return weights(runner)


def on_rank_1_at(step, act):
    return [lambda event: rank() == 1 and event.step == step and act()]


def loading():
    direct, behind, evaluated = Samples(40), Samples(40), Samples(7)
    with runner_of() as runner:
        runner.train(direct, steps=4, batch_size=2)
        runner.evaluate(evaluated, batch_size=2)
    with runner_of() as runner:
        runner.train(DataLoader(behind, 2, shuffle=True), steps=4)
    if rank() == 0:  # the model is plain again
        runner.model(torch.ones(4)).sum().backward()
        with snugfit.Runner(runner.model) as alone:
            alone.predict(torch.ones(4))
    return direct.loaded, behind.loaded, evaluated.loaded


def writing(folder):
    with contextlib.redirect_stderr(shown := io.StringIO()), runner_of(folder) as runner:
        snugfit.profile(runner.model, folder / "profiles", [1])
        runner.train(Samples(), Samples(5), steps=3, batch_size=2)
        runner.load(folder / "checkpoints/best.safetensors")
    return shown.getvalue()


def buffers_under_ddp():
    with runner_of(wrap=wrapped, middle=nn.BatchNorm1d(8)) as runner:
        found = runner.train(Samples(12), Samples(7), steps=2, batch_size=3)
    with runner_of(middle=nn.BatchNorm1d(8)) as runner:
        return found, runner.train(Samples(12), Samples(7), steps=2, batch_size=3)


def stopping(folder):
    def noisy(name, workers=0):
        return runner_of(folder / name, middle=nn.Dropout(0.5), workers=workers)

    def terminate_the_group():
        os.killpg(0, signal.SIGTERM)

    multiprocessing.set_start_method("fork", force=True)  # a new process cannot import this file
    os.setpgid(0, 0)  # as under torchrun; it holds this rank and its loader's worker
    found, last = {}, folder / "broken/checkpoints/last.safetensors"
    for step, act in [
        (1, lambda: True),
        (2, terminate_the_group),
        (4, lambda: signal.raise_signal(signal.SIGINT)),
    ]:
        how = raised(train, noisy("broken", 1), callbacks=on_rank_1_at(step, act))
        found[Checkpoint(last)["standing"]["step"]] = how
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
    return found, train(noisy("broken")), train(noisy("unbroken"))


def failing(folder):
    def fail(*_):
        raise ZeroDivisionError("by itself")

    def in_forward(model):
        model[1].register_forward_hook(lambda *_: fail() if rank() == 1 else None)
        return model

    def evaluate(data):
        with runner_of() as runner:
            runner.evaluate(data, batch_size=2)

    def sharded(data, **options):
        with runner_of() as runner:
            runner.train(DataLoader(data, **options), steps=1)

    nan = [(torch.full((4,), torch.nan if n == 3 else 1.0), 0) for n in range(4)]
    (folder / "checkpoints/last.safetensors.00000000.partial").mkdir(parents=True, exist_ok=True)
    return {
        "sample 5 is damaged": raised(train, runner_of(), Samples(fails_at=5)),
        "sample 6 is damaged": raised(train, runner_of(wrap=wrapped), Samples(fails_at=6)),
        "sample 2 is damaged": raised(evaluate, Samples(fails_at=2)),
        "itself": raised(train, runner_of(wrap=in_forward), accumulate=3),
        "by itself": raised(train, runner_of(), callbacks=on_rank_1_at(2, fail)),
        "the loss is nan at step 1": raised(train, runner_of(), nan),
        "Is a directory": raised(train, runner_of(folder), checkpoint_seconds=0),
        "holds a run already": raised(train, runner_of(folder, resume=False)),
        "same seed": raised(train, runner_of(seed=rank())),
        "same length of the data": raised(train, runner_of(), Samples(9 + rank())),
        "same steps": raised(train, runner_of(), steps=2 + rank()),
        "DistributedSampler": raised(sharded, Samples(), sampler=DistributedSampler(Samples())),
        "`shard`": raised(sharded, shard(Stream())),
        "same choice of samples": raised(sharded, shard(Samples(8))),
        "different models": raised(train, runner_of(middle=nn.PReLU(1 + 7 * rank()))),
    }


def begin(folder):
    with float64():
        train(runner_of(folder), steps=2)


def unshared(folder):
    return raised(train, runner_of(folder / "elsewhere" if rank() else folder))


def failing_in_backward():
    def fail(_):
        if rank() == 1:
            raise ZeroDivisionError

    runner = runner_of()
    runner.model[0].weight.register_hook(fail)
    return raised(train, runner)


def squeezed(folder):
    """Its weights are paged, and it is resumed half way."""
    for steps in 1, 2:
        with float64():
            torch.manual_seed(0)
            model = nn.Sequential(nn.Linear(4, 400), *(nn.Linear(400, 400) for _ in range(12)))
            optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
            parts = {"criterion": F.cross_entropy, "optimizer": optimizer, "workers": 0}
            runner = snugfit.Runner(model, "40MiB", folder=folder, resume=True, **parts)
            with runner:
                runner.train(Samples(), steps=steps, batch_size=2, accumulate=3)
                assert snugfit.report(model).bytes_offloaded
    snugfit.release(model)
    return weights(runner)


class SelfSharding(IterableDataset):
    """Of two ranks, one has three batches and the other two."""

    def __iter__(self):
        for at in range(rank(), 5, size()):
            yield torch.full((1, 4), at / 5), torch.tensor([at % 2])


def with_own_shards(folder):
    seen, ends = [], []
    with float64(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "the ranks' iterables give different first batches")
        for name, steps in ("unbroken", 5), ("broken", 3), ("broken", 5):
            with runner_of(folder / name) as runner:
                runner.model.register_forward_pre_hook(lambda _, x: seen.append(x[0][0, 0] * 5))
                runner.train(SelfSharding(), steps=steps)
            ends.append(weights(runner))
        with runner_of() as runner:
            loss = runner.evaluate(SelfSharding())["loss"]
    return [round(it.item()) for it in seen[:5]], ends[0], ends[2], loss


def everything(folder):
    return {
        "loading": loading(),
        "writing": writing(folder / "writing"),
        "buffers": buffers_under_ddp(),
        "stopping": stopping(folder),
        "failing": failing(folder / "failing"),
        "begun": begin(folder / "begun"),
        "unshared": unshared(folder / "writing"),
        "squeezed": squeezed(folder / "squeezed"),
        "own shards": with_own_shards(folder / "own shards"),
        "backward": failing_in_backward(),  # it ends the group
    }


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("runs")


@pytest.fixture(scope="module")
def job(folder):
    first, second = on_ranks(2, everything, folder)
    return {name: (first[name], second[name]) for name in first}


def test_each_rank_loads_only_its_own_samples(job):
    *trained_on, evaluated = zip(*job["loading"], strict=True)
    for first, second in trained_on:
        assert len(first) == len(second) == len({*first, *second}) / 2 == 10  # one batch ahead
    assert evaluated == ([0, 1, 4, 5], [2, 3, 6])


def test_one_rank_writes_and_shows_progress_and_each_has_its_profile(job, folder):
    assert ["3/3" in shown for shown in job["writing"]] == [True, False]
    assert logged(folder / "writing") == [1, 2, 3]
    assert len(list(folder.glob("writing/tensorboard/*"))) == 1
    profiles = {path.name for path in folder.glob("writing/profiles/*.json")}
    assert profiles == {"step-1-rank-0.json", "step-1-rank-1.json"}


def test_ddp_evaluates_with_the_buffers_of_rank_0(job):
    under_ddp, plain = job["buffers"][0]
    assert under_ddp == pytest.approx(plain, rel=1e-6)


def test_one_rank_stops_all_at_a_checkpoint_that_resumes_bit_for_bit(job, folder):
    for stops, broken, unbroken in job["stopping"]:
        assert stops == {1: (None, ""), 2: ("SystemExit", "143"), 4: ("KeyboardInterrupt", "")}
        assert_close(broken, unbroken, tolerance=0)
    assert logged(folder / "broken") == [1, 2, 3, 4, 5, 6]


def test_an_error_on_one_rank_is_raised_on_all(job):
    for errors in job["failing"]:
        for cause, (_, text) in errors.items():
            assert cause in text
    assert job["failing"][0]["by itself"] == ("ZeroDivisionError", "on rank 1: by itself")


def test_an_error_in_the_exchange_itself_ends_the_others_though_its_rank_lives_on(job):
    assert [kind for kind, _ in job["backward"]] == ["RankError", "ZeroDivisionError"]


def test_ranks_that_see_different_checkpoints_are_told(job):
    for kind, text in job["unshared"]:
        assert kind == "InputError"
        assert "is at step 3 for rank 0, and is missing for rank 1" in text


def test_an_iterable_that_shards_itself_loses_no_batch(job, tmp_path):
    assert [seen for seen, *_ in job["own shards"]] == [[0, 2, 4, 0, 2], [1, 3, 1, 3, 1]]
    *_, alone = with_own_shards(tmp_path)
    for _, unbroken, resumed, loss in job["own shards"]:
        assert_close(resumed, unbroken, tolerance=0)
        assert loss == pytest.approx(alone)


def test_paged_weights_are_those_of_one_process(job, tmp_path):
    assert_close(job["squeezed"], [squeezed(tmp_path)] * 2)


def go_on(folder, steps):
    with float64(), warnings.catch_warnings(record=True) as told:
        warnings.simplefilter("always")
        found = train(runner_of(folder), steps=steps)
    return found, {(it.category, str(it.message).partition(f"is {size()}")[0]) for it in told}


@pytest.mark.usefixtures("job")
def test_a_run_goes_on_at_other_world_sizes_with_the_same_steps(folder):
    (_, told), *_ = on_ranks(3, go_on, folder / "begun", 4)
    assert (ExactnessWarning, "ranks was 2 and ") in told
    assert any("only 2 of the 3 ranks" in text for _, text in told)
    found, _ = go_on(folder / "begun", 6)
    with float64():
        assert_close(found, train(runner_of(), accumulate=2))


def waiting_for_a_frozen_rank():
    freeze = on_rank_1_at(1, lambda: signal.raise_signal(signal.SIGSTOP))
    return raised(train, runner_of(timeout=5), callbacks=freeze)


@pytest.mark.slow
def test_a_rank_that_stops_answering_ends_the_others_at_the_time_out():
    (kind, text), _ = on_ranks(2, waiting_for_a_frozen_rank, killed=[1])
    assert kind == "RankError"
    assert "time-out" in text


def joining_again():
    """Rank 0 stands in for torchrun, whose store outlives each attempt."""
    port = int(os.environ["MASTER_PORT"])
    store = joining_again.store = dist.TCPStore("127.0.0.1", port, is_master=rank() == 0)
    os.environ["TORCHELASTIC_USE_AGENT_STORE"] = "True"
    found = []
    for attempt in range(8):
        time.sleep(0.2 * (attempt % 2 == rank()))  # the other looks for its address meanwhile
        found.append(join(PATIENCE).gather("attempts", attempt))
        store.set(f"{rank()} has {attempt}", "")
        store.wait([f"{1 - rank()} has {attempt}"])
        dist.destroy_process_group()
    return found


def test_a_restarted_job_does_not_read_the_addresses_of_the_last():
    assert on_ranks(2, joining_again)[0] == [[attempt] * 2 for attempt in range(8)]


def with_a_table(folder, steps):
    """Its evaluation has three batches."""
    with float64(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "ranks was|only 2 of")
        torch.manual_seed(0)
        model = parallelize(nn.Sequential(nn.Embedding(4099, 32), nn.Linear(32, 2)), partitions=1)
        data = [(torch.tensor(n % 5 * 1021), n % 2) for n in range(11)]
        parts = {"criterion": F.cross_entropy, "optimizer": torch.optim.AdamW(model.parameters())}
        with snugfit.Runner(
            model, "64MiB", folder=folder, resume=True, workers=0, **parts
        ) as runner:
            best = runner.train(
                data,
                data[:5],
                steps=steps,
                evaluate_every=1,
                batch_size=2,
                accumulate=2 + steps % 2,
            )
            last = {name: it.clone() for name, it in full_state_dict(model).items()}
            runner.load(folder / "checkpoints/best.safetensors")
            outputs = runner.predict([torch.tensor([0])] * (1 + rank()))
        assert has_shards(model) == (size() > 1)
        return last, torch.tensor(best["loss"]), outputs[0].output


@pytest.mark.slow
def test_a_sharded_table_is_trained_saved_and_resumed_at_other_world_sizes(tmp_path):
    for steps, ranks in (1, 1), (3, 2), (4, 3), (5, 1):
        want = with_a_table(tmp_path / "one", steps)
        job = tmp_path / "many", steps
        for found in on_ranks(ranks, with_a_table, *job) if ranks > 1 else [with_a_table(*job)]:
            assert_close(found, want)
        if ranks > 1:
            names = {path.name for path in tmp_path.glob("many/checkpoints/shards-*")}
            assert f"shards-{steps}" in names
            assert len(names) <= 2 + (steps == 4)
        if steps == 3:
            last = tmp_path / "many/checkpoints/last.safetensors"
            shutil.copy(last, last.with_stem("kept"))
            last.chmod(0o600)
        if steps == 4:
            assert "shards-3" in names  # the copy needs them
            files = filter(Path.is_file, last.with_name("shards-4").rglob("*"))
            assert {path.stat().st_mode & 0o777 for path in files} == {0o600}


def sharing_a_sample():
    with float64():
        torch.manual_seed(rank())
        layers = nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.Tanh(), nn.AdaptiveAvgPool2d(1)
        model = parallelize(nn.Sequential(*layers, nn.Flatten()), split="space")
        images = torch.randn(3, 1, 1, 150, 130, generator=torch.Generator().manual_seed(0))
        data = [(image, torch.tensor([at])) for at, image in enumerate(images)]
        parts = {"criterion": F.cross_entropy, "optimizer": torch.optim.SGD(model.parameters(), 1)}
        with snugfit.Runner(model, "64MiB", workers=0, **parts) as runner:
            best = runner.train(data, data, steps=2, accumulate=2)
        return model.state_dict(), torch.tensor(best["loss"])


def test_under_spatial_parallelism_all_ranks_get_each_batch():
    for found in on_ranks(2, sharing_a_sample):
        assert_close(found, sharing_a_sample())
