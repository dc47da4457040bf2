"""`snugfit slides` on several ranks, and under the real `torchrun` with a rank that is killed."""

import contextlib
import csv
import io
import json
import os
import shutil
import subprocess
import sys

import pytest
import timm
import torch
from ranks import on_ranks
from safetensors.torch import load_file, save_file
from slide_files import PINK, PURPLE, stained, write_ome
from tiles import assert_close

from snugfit.cli import main
from snugfit.slides.study.cohorts.with_features import feature_file

pytestmark = pytest.mark.slow

SPLITS = ["train"] * 5 + ["valid"] * 3

# Rank 1 dies as the gradients of the third step leave, with one epoch in the checkpoint.
DYING = """
import itertools, os, signal, sys
import torch.distributed as dist
from snugfit.cli import main

def all_reduce(*args, calls=itertools.count(1), real=dist.all_reduce, **kwargs):
    if next(calls) == 3:
        os.kill(os.getpid(), signal.SIGKILL)
    return real(*args, **kwargs)

if (os.environ["RANK"], os.environ["TORCHELASTIC_RESTART_COUNT"]) == ("1", "0"):
    dist.all_reduce = all_reduce
signal.signal(signal.SIGTERM, signal.SIG_IGN)  # or torchrun may end rank 0 before it has said why
sys.exit(main())
"""


@pytest.fixture(scope="module")
def cohort(tmp_path_factory):
    folder, lines = tmp_path_factory.mktemp("cohort"), ["slide,label,split"]
    torch.manual_seed(0)
    save_file(timm.create_model("test_resnet").state_dict(), folder / "weights.safetensors")
    for number, split in enumerate(SPLITS):
        pixels = stained(PURPLE if number % 2 else PINK, 96 + 8 * number, 96, number)
        write_ome(folder / f"{number}.ome.tif", [pixels], mpp=1)
        lines.append(f"{number}.ome.tif,{number % 2},{split}")
    (folder / "labels.csv").write_text("\n".join(lines))
    for number in range(3):
        write_ome(folder / f"x{number}.tif", [stained(PURPLE, 96, 96, 50 + number)], mpp=1)
    (folder / "external.csv").write_text("slide,label\nx0.tif,0\nx1.tif,1\nx2.tif,0")
    return folder


def training(cohort, name, *options):
    model = "--model", "test_resnet", "--weights", cohort / "weights.safetensors"
    steps = "--epochs", 2, "--accumulate", 3, "--mask", "none", "--budget", "200MiB"
    return "train", cohort / "labels.csv", "--output", cohort / name, *model, *steps, *options


def run(*words):
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        return main(["slides", *map(str, words)]), out.getvalue(), err.getvalue()


def predicting(cohort, name):
    slides = [cohort / f"{number}.ome.tif" for number in (0, "gone", 1, 2, 3)]
    return "predict", cohort / "two", *slides, "--output", cohort / name


def on_the_external_cohort(cohort, name):
    sheet, model = cohort / "external.csv", ("--model", "test_resnet", "--weights", "none")
    encoded = run("features", sheet, "--output", cohort / name / "features", *model)
    scored = run("evaluate", cohort / "two", sheet, "--output", cohort / name / "evaluation")
    return encoded[0], scored[0]


def commands(cohort):
    heat = "--output", cohort / "heat.png"
    return {
        "train": run(*training(cohort, "two")),
        "again": run(*training(cohort, "two")),
        "predict": run(*predicting(cohort, "two.csv")),
        "heatmap": run("heatmap", cohort / "two", cohort / "1.ome.tif", *heat),
        "external": on_the_external_cohort(cohort, "shared"),
    }


@pytest.fixture(scope="module")
def job(cohort):
    first, second = on_ranks(2, commands, cohort)
    return {name: (first[name], second[name]) for name in first}


def column(path, name, **only):
    with path.open() as file:
        rows = [row for row in csv.DictReader(file) if only.items() <= row.items()]
    return torch.tensor([float(row[name]) for row in rows])


def test_two_ranks_train_as_one_process_does_and_one_of_them_speaks(job, cohort):
    (status, said, _), other = job["train"]
    assert (status, other) == (0, (0, "", ""))
    assert "on 2 ranks" in said
    assert run(*training(cohort, "one"))[0] == 0
    for name, field, only in [
        ("metrics.csv", "value", {"metric": "train/loss"}),
        ("metrics.csv", "value", {"metric": "valid/loss"}),
        ("predictions.csv", "p_1", {}),
    ]:
        two, one = (column(cohort / folder / name, field, **only) for folder in ("two", "one"))
        torch.testing.assert_close(two, one, rtol=1e-3, atol=1e-6)
    assert_close(*(load_file(cohort / it / "last.safetensors") for it in ("two", "one")), 1e-5)
    assert json.loads((cohort / "two/run.json").read_text())["ranks"] == 2


@pytest.mark.usefixtures("job")
@pytest.mark.filterwarnings("default::snugfit.errors.ExactnessWarning")
def test_on_another_number_of_ranks_a_run_keeps_no_more_budget_than_there_is(cohort):
    shutil.copytree(cohort / "two", folder := cohort / "moved")
    record = json.loads((folder / "run.json").read_text())
    record["limits"] |= {"budget": 2**50, "disk_budget": 2**20}
    (folder / "run.json").write_text(json.dumps(record))
    status, _, told = run("train", cohort / "labels.csv", "--output", folder, "--resume")
    assert (status, "ranks was 2 and is 1" in told) == (0, True)
    record = json.loads((folder / "run.json").read_text())
    assert (record["ranks"], record["limits"]["disk_budget"]) == (1, 2**20)
    assert record["limits"]["budget"] < 2**50


def test_two_ranks_encode_and_evaluate_as_one_process_does(job, cohort):
    assert (*job["external"], on_the_external_cohort(cohort, "alone")) == ((0, 0),) * 3
    two, one = cohort / "shared", cohort / "alone"
    assert_close(*(column(it / "evaluation/predictions.csv", "p_1") for it in (two, one)), 1e-4)
    for name in "x0.h5", "x1.h5", "x2.h5":
        files = (feature_file(it / "features" / name) for it in (two, one))
        torch.testing.assert_close(*(file.read().features for file in files))


def test_a_refusal_is_told_once(job):
    assert [(status, err.count("--overwrite")) for status, _, err in job["again"]] == [
        (1, 1),
        (1, 0),
    ]


def test_predictions_are_shared_and_a_heat_map_is_drawn_once(job, cohort):
    assert [(status, "gone" in err) for status, _, err in job["predict"]] == [(1, False), (1, True)]
    assert run(*predicting(cohort, "one.csv"))[0] == 1
    two, one = (column(cohort / name, "p_1") for name in ("two.csv", "one.csv"))
    assert len(two) == 4
    torch.testing.assert_close(two, one, rtol=1e-4, atol=0)
    assert [(status, "shows" in out) for status, out, _ in job["heatmap"]] == [
        (0, True),
        (0, False),
    ]


@pytest.mark.usefixtures("job")
def test_torchrun_restarts_a_killed_job_and_it_ends_with_the_same_weights(cohort):
    (cohort / "dying.py").write_text(DYING)
    torchrun = "-m snugfit.distributed.run --max-restarts 1"
    words = *torchrun.split(), "--nproc-per-node", 2, cohort / "dying.py", "slides"
    ended = subprocess.run(
        [sys.executable, *map(str, (*words, *training(cohort, "killed", "--resume")))],
        env=os.environ | {"OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert ended.returncode == 0, ended.stderr
    assert "snugfit: rank 0 of 2 lost touch with another" in ended.stderr
    assert "Traceback" not in ended.stderr
    assert ended.stdout.count("epoch 1:") == 1
    for name in "best.safetensors", "last.safetensors":
        assert_close(*(load_file(cohort / it / name) for it in ("killed", "two")), tolerance=0)
