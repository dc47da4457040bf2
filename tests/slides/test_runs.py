"""The commands keep the user's files, read each slide at its true scale, and open older runs."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import tifffile
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from slide_files import PINK, PURPLE, stained, write_ome, write_scn
from studies import run
from twins import assert_same

from snugfit.slides.study.runs.run import open_run

QUICK = "--model", "test_resnet", "--weights", "none", "--epochs", 1, "--budget", "1GiB"
SETTINGS_OF_VERSION_2 = (
    *("model", "weights", "mpp", "slide_mpp", "mask", "epochs", "lr", "accumulate", "patience"),
    *("precision", "freeze", "pool", "norm", "augment", "folds", "seed"),
)
SQUARE = '{"type": "Polygon", "coordinates": [[[0, 0], [64, 0], [64, 64], [0, 64]]]}'


def train(*options):
    return run("train", "labels.csv", "--output", "run", *QUICK, *options)


def predicted(*words):
    assert run("predict", "run", *words, "--output", "p.csv") == 0
    return [float(row["p_b"]) for row in csv.DictReader(Path("p.csv").read_text().splitlines())]


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """Slides 4 and 5 state 4 microns per pixel, and the sheet corrects that to 1."""
    lines = ["slide,label,split,case_id,mpp"]
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("study"))
        for n in range(6):
            write_ome(f"{n}.tif", [stained([PINK, PURPLE][n % 2], 96, 96, n)], 4 if n > 3 else 1)
            lines.append(
                f"{n}.tif,{'ab'[n % 2]},{'test' if n > 3 else 'train'},c{n},{'1' * (n > 3)}"
            )
        Path("labels.csv").write_text("\n".join(lines))
        assert train() == 0
    return folder


@pytest.fixture(autouse=True)
def study(original, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(original, tmp_path / "study"))


def test_predict_never_guesses_a_scale(capsys):
    during = [
        float(row["p_b"])
        for row in csv.DictReader(Path("run/predictions.csv").read_text().splitlines())
    ]
    assert predicted("4.tif", "5.tif") == pytest.approx(during, rel=1e-4)
    shutil.copy("5.tif", "other.tif")
    tifffile.imwrite("bare.tif", tifffile.imread("5.tif"))
    for name, option in ("other.tif", "--override-mpp"), ("bare.tif", "--slide-mpp"):
        for command, output in ("predict", "p.csv"), ("heatmap", "h.png"):
            assert run(command, "run", name, "--output", output)
            assert option in capsys.readouterr().err
        assert predicted(name, option, 1) == pytest.approx(during[1:], rel=1e-4)


def test_a_model_that_gives_nan_predicts_no_class(capsys):
    with safe_open(path := "run/checkpoints/last.safetensors", "pt") as file:
        metadata = file.metadata()
    save_file(load_file(path) | {"model.head.bias": torch.full([2], torch.nan)}, "nan", metadata)
    Path("nan").replace("run/checkpoints/best.safetensors")
    assert run("predict", "run", "0.tif", "--output", "p.csv")
    assert "not a finite number" in capsys.readouterr().err


def test_train_does_not_mix_a_scale_with_none(capsys):
    tifffile.imwrite("0.tif", tifffile.imread("0.tif"))
    assert train("--overwrite")
    assert "--slide-mpp" in capsys.readouterr().err


def test_heatmap_replaces_only_its_own_unedited_hot_spots(capsys):
    Path("1.geojson").write_text(SQUARE)
    for _ in range(2):
        assert run("heatmap", "run", "1.tif", "--output", "1.png") == 0
        assert "1.hot-spots.geojson has" in capsys.readouterr().out
    spots = json.loads(Path("1.hot-spots.geojson").read_text())
    spots["features"][0]["geometry"]["coordinates"][0][1][0] += 1
    Path("1.hot-spots.geojson").write_text(edited := json.dumps(spots))
    assert run("heatmap", "run", "1.tif", "--output", "1.png", "--mask", "1.geojson") == 0
    texts = [path.read_text() for path in sorted(Path().glob("*.geojson"))]
    assert (len(texts), texts[0], texts[2]) == (3, SQUARE, edited)


def test_hot_spots_count_from_the_bounds():
    pixels = stained(PINK, 512, 384)
    pixels[200:330, 300:430] = stained(PURPLE, 130, 130)
    write_scn("a.scn", pixels, (1500, 1200), (700, 600))
    assert run("heatmap", "run", "a.scn", "--output", "a.png", "--label", "b") == 0
    (ring,) = json.loads(Path("a.geojson").read_text())["features"][0]["geometry"]["coordinates"]
    assert np.mean(ring, 0) == pytest.approx([365, 265], abs=50)


def test_predict_writes_over_nothing_that_it_reads_and_no_slide():
    Path("link.csv").hardlink_to("0.tif")
    before = contents()
    for output in "link.csv", "1.tif", "run/run.json", "run/checkpoints/last.safetensors":
        assert run("predict", "run", "0.tif", "--output", output)
    assert contents() == before


def test_overwrite_keeps_the_users_files_in_its_folders():
    names = "masks/0.geojson", "features/umap.npy", "checkpoints/keep.safetensors", "fold-1-notes"
    for name in (*names, "fold-2/metrics.csv"):
        Path("run", name).parent.mkdir(exist_ok=True)
        Path("run", name).write_text("mine")
    before = contents()
    assert train("--overwrite", "--weights", "run/best.safetensors")
    assert train("--overwrite", "--folds", 2)
    assert contents() == before
    assert train("--overwrite", "--mask", "none") == 0
    assert all(Path("run", name).read_text() == "mine" for name in names)
    assert [path.name for path in Path("run/masks").iterdir()] == ["0.geojson"]


def test_another_programs_folder_is_not_a_run(capsys):
    Path("run/run.json").write_text('{"experiment": "mine"}')
    before = contents()
    assert train("--overwrite")
    assert "not snugfit's" in capsys.readouterr().err
    assert contents() == before


def test_a_run_of_version_2_resumes_with_its_own_splits_and_masks(capsys):
    record = json.loads(Path("run/run.json").read_text())
    record = {name: record[name] for name in ("settings", "classes", "mpp", "limits", "slides")}
    record["settings"] = {name: record["settings"][name] for name in SETTINGS_OF_VERSION_2}
    for row in record["slides"]:
        del row["mpp"], row["scene"], row["stated_mpp"], row["digests"]
        row["label"], row["patient"] = row.pop("labels")[0], ""  # it passed over `case_id`
    Path("run/run.json").write_text(json.dumps(record | {"version": 2}))
    assert run("evaluate", "run", "labels.csv", "--override-mpp", 1)
    assert capsys.readouterr().err.count("was trained or validated on") == 4
    assert train("--resume")
    assert "patients.csv, which it did not write" in capsys.readouterr().err
    for name in "patients.csv", "report.html":
        Path("run", name).unlink()
    weights = load_file("run/last.safetensors")
    for _ in range(2):  # the first time migrates it
        assert train("--resume", "--mask", "tissue") == 0
        assert "the sheet now gives others" in capsys.readouterr().err
    found = open_run(Path("run"))
    assert found.settings.mask == "stained"
    assert all(row["digests"] and not row["patient"] for row in found.slides)
    assert_same(load_file("run/last.safetensors"), weights)
