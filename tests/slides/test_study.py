"""One study: features, a head, training on from it, an export, and an external cohort."""

import json
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
import tifffile
import timm
import torch
from PIL import Image
from safetensors.torch import load_file
from sklearn.metrics import brier_score_loss, recall_score, roc_auc_score
from slide_files import PINK, PURPLE, glass, stained, write_ome
from studies import column, rows_of, run, save_for_timm, write_sheet

import snugfit
from snugfit.slides.study import extraction
from snugfit.slides.study.cohorts import digests, opening

ENCODER = "--model", "secret-folder", "--mpp", 2


def make_cohort(name, count, first_seed):
    """A patient has two slides. A tumour is a purple spot, at 40 to 104 of level 0."""
    Path(name).mkdir()
    rows = []
    for number in range(count):
        seed, patient = first_seed + number, number // 2
        pixels = glass(200, 160, seed)
        pixels[20:150, 30:190] = stained(PINK, 160, 130, seed)
        if patient % 2:
            pixels[40:104, 40:104] = stained(PURPLE, 64, 64, seed)
        write_ome(f"{name}/biopsy-{number}.tif", [pixels], mpp=1)
        row = {"slide": f"biopsy-{number}.tif", "label": ["normal", "<b>cancer"][patient % 2]}
        rows.append(row | {"patient": f"{name}-mrn{patient}", "site": "AB"[number < count / 2]})
    write_sheet(f"{name}/labels.csv", rows)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("study"))
        torch.manual_seed(1)
        model = timm.create_model("test_vit", num_classes=0, img_size=32, depth=1)
        save_for_timm(Path("secret-folder"), model, {"depth": 1}, mean=[0.5] * 3, std=[0.5] * 3)
        make_cohort("home", 16, 0)
        make_cohort("away", 8, 100)
        assert run("features", "home/labels.csv", "--output", "features", *ENCODER) == 0
        options = "--features", "features", "--bag", "patient", "--epochs", 2, "--lr", 0.02
        assert run("train", "home/labels.csv", "--output", "run", *options) == 0
    return folder


@pytest.fixture(autouse=True)
def study(original, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(original, tmp_path / "study"))


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def test_features_are_the_encoders_of_the_patches_at_their_coordinates():
    model = timm.create_model("local-dir:secret-folder", pretrained=True).eval()
    with h5py.File("features/biopsy-2.h5") as file:
        features, coords, about = file["features"][:], file["coords"][:], dict(file["coords"].attrs)
        inside = len(features) // 2
    assert (about["patch_size"], about["patch_size_level0"], about["target_magnification"]) == (
        32,
        64,
        5,
    )
    x, y = coords[inside] // 2
    slide = snugfit.slides.open("home/biopsy-2.tif", mpp=2)
    patch = slide.read((slice(1), slice(3), slice(y, y + 32), slice(x, x + 32)))
    np.testing.assert_allclose(features[inside], model(2 * patch - 1)[0].detach(), atol=1e-4)


def test_an_extraction_that_was_cut_short_ends_with_the_same_files(monkeypatch, capsys):
    write, written = extraction.write_features, []

    def dying(path, *args, **about):
        if len(written) == 5:
            Path(f"{path}.partial").write_text("half")
            raise KeyboardInterrupt
        written.append(write(path, *args, **about))

    with monkeypatch.context() as patch:
        patch.setattr(extraction, "write_features", dying)
        assert run("features", "home/labels.csv", "--output", "again", *ENCODER) == 130
    shutil.rmtree("secret-folder")
    assert run("features", "home/labels.csv", "--output", "again") == 0
    assert "11 of 16 slides to do" in capsys.readouterr().out
    assert contents("again") == contents("features")


def test_features_of_another_encoder_scale_or_slide_are_refused(capsys):
    before = contents("features")
    for words, cause in [
        (("features", "home/labels.csv", "--output", "features", "--mpp", 1), "begun with --mpp 2"),
        (("features", "away/labels.csv", "--output", "features"), "features of another slide"),
        (("features", "away/labels.csv", "--output", "home"), "neither empty nor"),
        (("evaluate", "run", "away/labels.csv", "--features", "features"), "of another slide"),
        (
            ("train", "home/labels.csv", "--output", "r", "--features", "features", "--mpp", 1),
            "another scale",
        ),
    ]:
        assert run(*words)
        assert cause in capsys.readouterr().err
    assert contents("features") == before
    assert (
        run("features", "away/labels.csv", "--output", "other", *ENCODER, "--weights", "none") == 0
    )
    assert run("evaluate", "run", "away/labels.csv", "--features", "other")
    assert capsys.readouterr().err.count("another encoder") == 8


def test_a_slide_is_checked_once_until_it_changes(monkeypatch):
    assert run("features", "home/labels.csv", "--output", "features") == 0
    calls = []
    for module, name in (opening, "find_mask"), (digests, "_of_pixels"):
        real = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *args, real=real: calls.append(1) or real(*args))
    assert run("features", "home/labels.csv", "--output", "features") == 0
    assert not calls
    shutil.copy2("away/biopsy-0.tif", "home/biopsy-0.tif")
    assert run("features", "home/labels.csv", "--output", "features")
    assert len(calls) == 2


def test_an_external_cohort_is_scored_at_the_threshold_of_validation():
    assert run("evaluate", "run", "away/labels.csv", "--by", "site") == 0
    results = json.loads(Path("run-on-labels/results.json").read_text())["labels"]["label"]
    for unit, name, count in ("slides", "predictions", 8), ("patients", "patients", 4):
        found, path = results[unit], f"run-on-labels/{name}.csv"
        shares = column(path, "p_<b>cancer")
        truth = [row["truth"] == "<b>cancer" for row in rows_of(path)]
        threshold, valid = (
            found["thresholds"]["<b>cancer"],
            column(f"run/{name}.csv", "p_<b>cancer"),
        )
        assert valid.min() <= threshold <= valid.max()
        assert (len(truth), sorted(found["by"]["site"])) == (count, ["A", "B"])
        for key, want in [
            ("auc", roc_auc_score(truth, shares)),
            ("brier", brier_score_loss(truth, shares)),
            ("sensitivity", recall_score(truth, shares >= threshold)),
        ]:
            assert found["figures"][key]["value"] == pytest.approx(want)
    assert "<b>cancer" not in Path("run-on-labels/report.html").read_text()


def test_all_leaks_and_unknown_classes_are_listed_before_any_work(capsys):
    rows = rows_of("away/labels.csv")
    shutil.copy("home/biopsy-0.tif", "away/biopsy-0.tif")
    Image.fromarray(tifffile.imread("home/biopsy-1.tif")).save("away/other.png", dpi=(25400,) * 2)
    rows[1]["slide"], rows[2]["patient"], rows[3]["label"] = "other.png", "HOME mrn 003", "unsure"
    write_sheet("away/labels.csv", rows)
    assert run("evaluate", "run", "away/labels.csv")
    causes = [
        "'unsure', which training never saw",
        "on 'biopsy-0.tif'",
        "--different-patients",
        "as 'biopsy-1.tif'",
    ]
    told = capsys.readouterr().err.splitlines()[1:]
    assert [cause in line for cause, line in zip(causes, told, strict=True)] == [True] * 4
    assert run("evaluate", "run", "away/labels.csv", "--different-patients")
    assert len(capsys.readouterr().err.splitlines()[1:]) == 3
    assert not Path("run-on-labels").exists()


def test_an_export_predicts_alone_and_names_nobody(capsys):
    slides = [f"home/{row['slide']}" for row in rows_of("run/predictions.csv")]
    want, bags = (column(f"run/{name}.csv", "p_normal") for name in ("predictions", "patients"))
    assert run("export", "run", "--output", "run/encoder.safetensors")
    assert run("export", "run", "--output", "model.safetensors") == 0
    for folder in "run", "features", "secret-folder":
        shutil.rmtree(folder)
    stored = Path("model.safetensors").read_bytes()
    assert not [word for word in (b"biopsy", b"mrn", b"home", b"secret", b"/tmp") if word in stored]
    assert run("predict", "model.safetensors", *slides, "--output", "p.csv") == 0
    np.testing.assert_allclose(column("p.csv", "p_normal"), want, rtol=1e-4)
    model = snugfit.fit(snugfit.slides.load("model.safetensors"), "200MiB")
    assert model.attention.score.weight.any()
    bag = [snugfit.slides.open(name, mpp=model.mpp).masked() for name in slides[:2]]
    with torch.no_grad():
        assert model(**model.inputs(*bag)).softmax(1)[0, 1] == pytest.approx(bags[0], rel=1e-4)
    snugfit.release(model)
    assert run("evaluate", "model.safetensors", "home/labels.csv")
    assert capsys.readouterr().err.count("was trained or validated on") == 16


def test_a_heat_map_from_cached_features_is_that_from_the_slide():
    for name, more in ("slide", ()), ("cached", ("--features", "features")):
        assert run("heatmap", "run", "home/biopsy-2.tif", "--output", f"{name}.png", *more) == 0
    assert Path("slide.png").read_bytes() == Path("cached.png").read_bytes()
    (ring,) = json.loads(Path("slide.geojson").read_text())["features"][0]["geometry"][
        "coordinates"
    ]
    assert np.mean(ring, 0) == pytest.approx([72, 72], abs=32)


@pytest.mark.slow
def test_training_goes_on_from_the_heads_predictions_and_two_runs_are_compared(capsys):
    shutil.rmtree("secret-folder")

    def go_on(start, output, *options):
        return run("train", "home/labels.csv", "--from", start, "--output", output, *options)

    def shares(name):
        return column(f"{name}/patients.csv", "p_normal")

    assert go_on("run", "same", "--epochs", 0) == 0
    np.testing.assert_allclose(shares("same"), shares("run"), rtol=1e-4)
    assert go_on("run", "lora", "--epochs", 1, "--lora", 2, "--lr", 0.01) == 0
    before, after = load_file("run/encoder.safetensors"), load_file("lora/best.safetensors")
    assert torch.equal(before["encoder.norm.weight"], after["norm.weight"])
    name = "blocks.0.mlp.fc1.weight"
    assert torch.linalg.matrix_rank(before[f"encoder.{name}"] - after[name], 1e-5) == 2
    assert go_on("lora", "merged", "--epochs", 0) == 0
    np.testing.assert_allclose(shares("merged"), shares("lora"), rtol=1e-4)
    assert go_on("run", "leaky", "--seed", 1)
    assert "held out now" in capsys.readouterr().err
    assert go_on("run", "run", "--overwrite")
    assert "--overwrite would delete" in capsys.readouterr().err
    assert run("evaluate", "lora", "away/labels.csv", "--compare", "run", "--output", "both") == 0
    assert run("evaluate", "run", "away/labels.csv", "--output", "one") == 0
    both, one = (
        json.loads(Path(name, "results.json").read_text())["labels"]["label"]["slides"]
        for name in ("both", "one")
    )
    difference = both["comparison"]["brier"]
    want = [it["figures"]["brier"]["value"] for it in (both, one)]
    assert [difference["first"], difference["second"]] == pytest.approx(want)


@pytest.mark.slow
def test_a_model_trains_on_any_number_of_channels_in_any_order(capsys):
    rng, names = np.random.default_rng(0), ["DAPI", "CD3", "CD8", "PanCK", "Ki67"]

    def write(name, planes, order):
        about = {"axes": "CYX", "Channel": {"Name": [names[at] for at in order]}}
        tifffile.imwrite(name, planes[order].astype("u2"), metadata=about, photometric="minisblack")

    for number in range(6):
        planes = rng.integers(100, 900, (5, 64, 64))
        planes[4] += 2000 * (number % 2)
        write(f"{number}.ome.tif", planes, [0, 1, 2, 3, 4])
    write("turned.ome.tif", planes, [4, 3, 2, 1, 0])
    write("fewer.ome.tif", planes, [0, 1, 2, 3])
    splits = ["train"] * 4 + ["test"] * 2
    write_sheet(
        "if.csv",
        [{"slide": f"{n}.ome.tif", "label": n % 2, "split": it} for n, it in enumerate(splits)],
    )
    options = "--model", "test_resnet", "--weights", "none", "--mask", "none", "--epochs", 1
    assert (
        run("train", "if.csv", "--output", "if", *options, "--bits", 12, "--channels", "all") == 0
    )
    assert json.loads(Path("if/results.json").read_text())["test"]["auc"] == 1
    assert run("predict", "if", "turned.ome.tif", "fewer.ome.tif", "--output", "p.csv")
    assert "Choose the same with --channels" in capsys.readouterr().err
    np.testing.assert_allclose(
        column("p.csv", "p_1"), column("if/predictions.csv", "p_1")[1:], 1e-5
    )
