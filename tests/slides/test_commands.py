"""From a sheet to a heat map, through the command line."""

import io
import json
import random
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from slide_files import PINK, PURPLE, glass, stained, write_ome
from studies import model_of, rows_of, run
from twins import assert_same

from snugfit.errors import InputError
from snugfit.slides.study.runs.run import open_run

SPLITS = ["train"] * 8 + ["valid"] * 2 + ["test"] * 2
SPOT = 140, 60, 110  # left, top and side, in level-0 pixels


def training(folder, output, *options):
    model = "--model", "test_resnet", "--weights", folder / "weights.safetensors"
    return "train", folder / "labels.csv", "--output", output, *model, "--epochs", 2, *options


def make_cohort(folder, scale=1, splits=SPLITS):
    torch.manual_seed(0)
    save_file(timm.create_model("test_resnet").state_dict(), folder / "weights.safetensors")
    lines, (left, top, side) = ["slide,label,split"], SPOT
    for number, split in enumerate(splits):
        pixels = glass(400 + 8 * number, 360, number)
        pixels[40:330, 100:380] = stained(PINK, 280, 290, number)
        if number % 2:
            pixels[top:, left:][:side, :side] = stained(PURPLE, side, side, number)
        write_ome(folder / f"{number}.ome.tif", [pixels], mpp=0.8 * scale)
        lines.append(f"{number}.ome.tif,{'=tumour' if number % 2 else 'normal'},{split}")
    (folder / "labels.csv").write_text("\n".join(lines))
    return folder


@pytest.fixture(scope="module")
def cohort(tmp_path_factory):
    return make_cohort(tmp_path_factory.mktemp("cohort"))


@pytest.fixture(scope="module")
def trained(cohort):
    assert run(*training(cohort, cohort / "run")) == 0
    return cohort / "run"


def test_it_learns_and_keeps_what_it_says(trained):
    assert json.loads((trained / "results.json").read_text())["test"]["auc"] == 1
    assert open_run(trained).mpp == 1
    assert len(list(trained.glob("masks/*.png"))) == len(SPLITS)
    before = load_file(trained.parent / "weights.safetensors")["conv1.0.weight"]
    for name in "best", "last":
        path = trained / f"{name}.safetensors"
        model = timm.create_model("test_resnet", num_classes=2, checkpoint_path=path)
        assert 0 < (model.conv1[0].weight - before).abs().max() < 1e-3


def test_predict_goes_on_past_a_bad_slide(trained, cohort, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(cohort / "11.ome.tif", "=1+1.tif")
    Path("bad.svs").write_bytes(b"not a slide")
    assert run(
        "predict", trained, cohort / "10.ome.tif", "bad.svs", "=1+1.tif", "--output", "p.csv"
    )
    assert "bad.svs" in capsys.readouterr().err
    normal, tumour = rows_of(tmp_path / "p.csv")
    assert list(normal) == ["slide", "label", "p_=tumour", "p_normal"]
    assert (normal["label"], tumour["slide"], tumour["label"]) == (
        "normal",
        "'=1+1.tif",
        "'=tumour",
    )
    during = {row["slide"]: row for row in rows_of(trained / "predictions.csv")}["11.ome.tif"]
    assert float(tumour["p_normal"]) == pytest.approx(float(during["p_normal"]), rel=1e-4)


def assert_finds_the_spot(trained, slide, output):
    assert run("heatmap", trained, slide, "--output", output, "--label", "=TUMOUR") == 0
    spots = json.loads(output.with_suffix(".geojson").read_text())["features"]
    ring = np.array(spots[0]["geometry"]["coordinates"][0])
    assert (ring[0] == ring[-1]).all()
    assert (abs(ring.mean(0) - SPOT[:2] - SPOT[2] / 2) < SPOT[2] / 2).all()


def test_the_hot_spot_is_on_the_tumour_in_level_0_pixels(trained, cohort, tmp_path):
    assert_finds_the_spot(trained, cohort / "11.ome.tif", tmp_path / "heat.png")
    with Image.open(tmp_path / "heat.png") as image:
        assert image.size == (488, 360)
        red, _, blue = image.getpixel((195, 115))
        assert red > blue + 40


def test_a_name_that_the_terminal_cannot_show_is_no_error(trained, cohort, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(shown := io.BytesIO(), "ascii"))
    assert run("predict", trained, cohort / "0.ome.tif", "--output", tmp_path / "é.csv") == 0
    assert rb"\xe9.csv" in shown.getvalue()


def test_no_output_replaces_an_input(trained, cohort, tmp_path, capsys):
    Image.fromarray(stained(PINK, 99, 99)).save(slide := tmp_path / "a.png")
    before = slide.read_bytes(), (cohort / "labels.csv").read_bytes()
    assert run("heatmap", trained, slide, "--output", slide)
    assert run("predict", trained, slide, "--output", cohort / "labels.csv")
    assert capsys.readouterr().err.count("Choose another --output") == 2
    assert (slide.read_bytes(), (cohort / "labels.csv").read_bytes()) == before


@pytest.mark.slow
def test_a_run_is_replaced_only_if_asked(trained, cohort, tmp_path, capsys):
    shutil.copytree(trained, copy := tmp_path / "run")
    (copy / "notes.txt").write_text("mine")
    for options, cause in [
        ((), "--overwrite"),
        (("--resume", "--lr", 1), "begun with --lr"),
        (("--overwrite", "--budget", "1MiB"), "budget"),
    ]:
        assert run(*training(cohort, copy, *options))
        assert cause in capsys.readouterr().err
    assert run(*training(cohort, tmp_path, "--overwrite"))
    assert "neither empty nor a run" in capsys.readouterr().err
    assert (copy / "last.safetensors").read_bytes() == (trained / "last.safetensors").read_bytes()
    assert run(*training(cohort, copy, "--overwrite", "--epochs", 1, "--mask", "none")) == 0
    assert (copy / "notes.txt").read_text() == "mine"
    assert not (copy / "masks").exists()


def test_all_problems_are_listed_before_anything_is_written(cohort, tmp_path, capsys):
    for number in range(5):
        shutil.copy(cohort / f"{number}.ome.tif", tmp_path)
    shutil.copy(cohort / "0.ome.tif", tmp_path / "copy.tif")
    (tmp_path / "cut.tif").write_bytes((cohort / "5.ome.tif").read_bytes()[:90_000])
    Image.fromarray(stained(PINK, 99, 99)).save(tmp_path / "plain.png")
    (tmp_path / "labels.csv").write_text("""slide,label,split,patient,mask
        0.OME.TIF,a,train,p
        1.ome.tif,b,train
        2.ome.tif,a,test,p
        3.ome.tif,,train
        4.ome.tif,a,train,,gone.json
        1.ome.tif,b,train
        copy.tif,a,train
        cut.tif,a,train
        gone.svs,b,train
        plain.png,b,train""")
    assert run("train", tmp_path / "labels.csv", "--output", tmp_path / "run", "--mpp", 1)
    told = capsys.readouterr().err.splitlines()[1:]
    causes = "no label", "gone.json", "of '1.ome", "of '0.OME", "cut.tif", "gone.svs", "--slide-mpp"
    for cause in *causes, "two splits", "test split has only one class":
        assert sum(cause in line for line in told) == 1, cause
    assert len(told) == 9
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(("version", "remedy"), [(1, "Train it again"), (5, "Upgrade snugfit")])
def test_a_run_of_a_version_that_is_not_read_is_named(version, remedy, tmp_path):
    (tmp_path / "run.json").write_text(json.dumps({"version": version}))
    with pytest.raises(InputError, match=f"version {version}, .* 2 to 4. {remedy}"):
        open_run(tmp_path)


def test_a_model_has_the_names_that_stored_checkpoints_have():
    model = model_of("test_resnet")
    names = {key.partition(".")[0] for key in model.state_dict()}
    assert names == {"mean", "std", "centre", "spread", "encoder", "head"}


@pytest.mark.slowest
@pytest.mark.slow
def test_folds_of_a_patch_encoder_in_bfloat16(tmp_path):
    make_cohort(tmp_path, scale=2)
    options = "--model", "test_vit", "--weights", "none", "--pool", "attention", "--folds", 2
    more = "--precision", "bf16", "--freeze", "blocks.0", "--mpp", 0.5, "--epochs", 1
    folder = tmp_path / "run"
    assert run(*training(tmp_path, folder, *options, *more)) == 0
    results = json.loads((folder / "results.json").read_text())
    assert (results["valid"]["slides"], results["test"]["slides"]) == (10, 2)
    with pytest.raises(RuntimeError, match=r"attention\.score"):  # it would average instead
        timm.create_model(
            "test_vit", num_classes=2, checkpoint_path=folder / "fold-2/best.safetensors"
        )
    assert_finds_the_spot(folder, tmp_path / "11.ome.tif", tmp_path / "heat.png")


@pytest.mark.slow
@pytest.mark.slowest
def test_killed_again_and_again_it_ends_with_the_same_weights(tmp_path):
    make_cohort(tmp_path, splits=["train"] * 4 + ["valid"] * 2)

    def start(name):
        options = "--resume", "--budget", "20MiB", "--mpp", 0.6, "--norm", "live"
        words = map(str, training(tmp_path, tmp_path / name, *options, "--accumulate", 2))
        return subprocess.Popen([sys.executable, "-m", "snugfit", "slides", *words])

    def steps():
        metrics = tmp_path / "broken/metrics.csv"
        return metrics.read_text().count("train/loss") if metrics.exists() else 0

    assert start("unbroken").wait() == 0
    for is_time in [
        (tmp_path / "broken/run.json").exists,
        lambda: len(list(tmp_path.glob("broken/features/*.npy"))) > 1,
        lambda: steps() >= 1,
        lambda: any(tmp_path.glob("broken/checkpoints/*.safetensors*")),
        lambda: steps() >= 3,
    ]:
        process = start("broken")
        while not is_time():
            assert process.poll() is None
            time.sleep(random.uniform(0, 0.01))
        process.kill()
        process.wait()
    assert start("broken").wait() == 0
    runs = [tmp_path / name for name in ("broken", "unbroken")]
    for name in "best.safetensors", "last.safetensors":
        assert_same(*(load_file(folder / name) for folder in runs))
    broken, unbroken = (rows_of(folder / "metrics.csv") for folder in runs)
    assert [r for r in broken if "loss" in r["metric"]] == [
        r for r in unbroken if "loss" in r["metric"]
    ]
    assert all(float(r["value"]) > 1 for r in unbroken if r["metric"] == "train/tiles")
