"""From annotations to a segmented slide, through the command line."""

import csv
import json
import shutil

import numpy as np
import pytest
import tifffile
import timm
import torch
import torch.nn.functional as F
from PIL import Image
from safetensors.torch import load_file
from sklearn.metrics import f1_score
from slide_files import PINK, PURPLE, glass, stained, write_channels, write_ome, write_zarr
from twins import assert_same

import snugfit
from snugfit.cli import main
from snugfit.slides.segmentation import training
from snugfit.slides.segmentation.label_image import IGNORED, LabelImage
from snugfit.slides.segmentation.network import Segmenter, mean_dice
from snugfit.slides.segmentation.prediction import segmented
from snugfit.slides.segmentation.regions import Regions, Truth, regions_of
from snugfit.slides.segmentation.run import open_run

pytestmark = pytest.mark.slow

CLASSES = ["background", "<b>stroma", "tumour"]
COLOURS = PINK, (170, 110, 60), PURPLE
RENAMED = "--rename", "1=<b>stroma", "--rename", "2=tumour"


def segment(*words):
    return main(["slides", "segment", *map(str, words)])


def train(sheet, output, *options):
    model = "--model", "test_resnet", "--weights", "none", "--budget", "1GiB"
    return segment("train", sheet, "--output", output, *model, *options)


def labels_for(number):
    labels, (x, y) = np.zeros((150, 180), "u1"), np.random.default_rng(number).integers(0, 20, 2)
    labels[30 + y : 100 + y, 40 + x : 80 + x] = 1
    labels[40 + x : 90 + x, 100 + y : 140 + y] = 2
    return labels


def add_slide(folder, number):
    labels, pixels = labels_for(number), glass(180, 150, number)
    tissue = np.choose(labels[..., None], [stained(it, 180, 150, number) for it in COLOURS])
    pixels[20:, 30:] = tissue[20:, 30:]
    write_ome(folder / f"slide-{number}.ome.tif", [pixels], mpp=1)
    Image.fromarray(labels).save(folder / f"{number}.png")
    return f"slide-{number}.ome.tif,{number}.png"


def write_sheet(path, header, *lines):
    path.write_text("\n".join([f"slide,annotation,{header}", *lines]))
    return path


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Has a sheet of five patients with two slides each, and a run on it."""
    folder = tmp_path_factory.mktemp("segmentation")
    lines = (f"{add_slide(folder, n)},patient-{n // 2}" for n in range(10))
    sheet = write_sheet(folder / "sheet.csv", "patient", *lines)
    assert train(sheet, folder / "run", *RENAMED, "--epochs", 6, "--augment", "flip") == 0
    return folder


def test_a_run_learns_and_keeps_patients_apart(folder):
    run, figures = open_run(folder / "run"), json.loads((folder / "run/results.json").read_text())
    assert run.classes == CLASSES
    assert len({it["patient"] for it in run.slides if it["split"] == "valid"}) == 1
    assert figures["valid"]["dice"] > 0.85
    with (folder / "run/metrics.csv").open() as file:
        dice = [float(it["value"]) for it in csv.DictReader(file) if it["metric"] == "valid/dice"]
    assert figures["valid"]["dice"] == pytest.approx(max(dice), abs=1e-3)
    assert "<b>stroma" not in (page := (folder / "run/report.html").read_text())
    assert "&lt;b&gt;stroma" in page


def test_an_export_predicts_and_is_scored_as_scikit_learn_does(folder, tmp_path):
    export = tmp_path / "a.safetensors"
    assert segment("export", folder / "run", "--output", export) == 0
    for private in b"patient-", b"slide-", b".png", bytes(folder.parent):
        assert private not in export.read_bytes()
    lines = [f"{add_slide(tmp_path, n)},{n // 2},{'AB'[n % 2]}" for n in range(20, 24)]
    paths = sorted(tmp_path.glob("slide-*"))
    assert segment("predict", export, *paths, tmp_path / "gone.svs", "--output", tmp_path) == 1
    found = np.stack([tifffile.imread(it) for it in sorted(tmp_path.glob("*.labels.ome.tif"))])
    truth = np.stack([labels_for(n) for n in range(20, 24)])
    # One slide is annotated by its own prediction.
    lines[0], truth[0] = lines[0].replace("20.png", "slide-20.labels.geojson"), found[0]
    sheet = write_sheet(tmp_path / "external.csv", "patient,site", *lines)
    moved = shutil.copytree(folder / "run", tmp_path / "moved")
    options = "--output", tmp_path / "out", "--by", "site", "--compare", export
    assert segment("evaluate", moved, sheet, *options) == 0
    figures = json.loads((tmp_path / "out/results.json").read_text())
    for own, rows in (
        (figures["patients"], np.s_[:]),
        (figures["slides"]["by"]["site"]["B"], np.s_[1::2]),
    ):
        want = f1_score(truth[rows].ravel(), found[rows].ravel(), labels=[1, 2], average="macro")
        assert own["figures"]["dice"]["value"] == pytest.approx(want)
    assert figures["dice"] > 0.85
    assert (figures["patients"]["rows"], figures["slides"]["comparison"]["dice"]["value"]) == (2, 0)
    assert (tmp_path / "out/report.html").exists()


def test_no_result_replaces_a_file_unasked(folder, tmp_path, capsys):
    (mine := tmp_path / "slide-0.labels.geojson").write_text("corrected")
    twin = shutil.copy(folder / "slide-1.ome.tif", tmp_path)
    slides = folder / "slide-0.ome.tif", folder / "slide-1.ome.tif", twin
    assert segment("predict", folder / "run", *slides, "--output", tmp_path) == 1
    told = capsys.readouterr().err
    assert "slide-0.labels.geojson exists" in told
    assert "would both be" in told
    assert mine.read_text() == "corrected"


def test_an_evaluation_lists_leaks_and_unknown_classes(folder, tmp_path, capsys):
    shutil.copy(folder / "slide-0.ome.tif", tmp_path / "copy.tif")
    lines = (
        "copy.tif,none,a",
        f"{add_slide(tmp_path, 20)},Patient 01",
        f"{add_slide(tmp_path, 21)},b",
    )
    Image.fromarray(labels_for(21) * 2).save(tmp_path / "21.png")
    sheet = write_sheet(tmp_path / "external.csv", "patient", *lines)
    assert segment("evaluate", folder / "run", sheet, "--output", tmp_path / "out") == 1
    told = capsys.readouterr().err
    for fault in "on 'copy.tif'", "--different-patients", "'4', which training never saw":
        assert fault in told
    assert not (tmp_path / "out").exists()


def test_all_faults_of_a_sheet_are_listed_before_any_work(tmp_path, capsys):
    lines = [f"{add_slide(tmp_path, n)},train,{n}" for n in range(6)]
    Image.fromarray(labels_for(0)[:70]).save(tmp_path / "0.png")
    Image.fromarray(np.pad(np.ones((5, 5), "u1"), [(0, 145), (0, 175)])).save(tmp_path / "1.png")
    (tmp_path / "2.png").unlink()
    (tmp_path / "a.json").write_text(
        '{"type": "Polygon", "coordinates": [[[50,50], [99,50], [99,99]]]}'
    )
    lines[3:5] = lines[3].replace("3.png", ""), lines[4].replace("4.png", "a.json")
    sheet = write_sheet(tmp_path / "a.csv", "split,patient", *lines, "gone.svs,none,test,5")
    assert train(sheet, tmp_path / "run") == 1
    told = capsys.readouterr().err
    faults = "not the shape of its slide", "only 0% of what it marks", "2.png: there is no such"
    faults += "has no annotation", "contours with no class", "gone.svs", "'5' is in two splits"
    assert [fault for fault in faults if fault not in told] == []
    assert not (tmp_path / "run").exists()


def interrupted(step, steps, rate=training.rate):
    if step == 11:  # in the second epoch
        raise KeyboardInterrupt
    return rate(step, steps)


def test_fluorescence_trains_and_a_broken_run_ends_as_an_unbroken_one(
    tmp_path, monkeypatch, capsys
):
    names, lines = ["DAPI", "CD3", "CD8", "PanCK"], []
    for number, (write, order) in enumerate([(write_channels, 1), (write_zarr, -1)] * 2):
        planes = np.random.default_rng(number).integers(0, 900, (4, 150, 180), "u2")
        planes[3] += labels_for(number).astype("u2") * 300
        write(tmp_path / f"{number}.ome", planes[::order], names[::order])
        Image.fromarray(labels_for(number)).save(tmp_path / f"{number}.png")
        lines.append(f"{number}.ome,{number}.png,train")
    sheet = write_sheet(tmp_path / "a.csv", "split", *lines)
    options = "--epochs", 2, "--mpp", 0.5, "--mask", "none", "--region", 150
    assert train(sheet, tmp_path / "whole", *options) == 0
    run = open_run(tmp_path / "whole")
    assert np.argmax(run.architecture.mean) == run.channels.index("PanCK")
    with monkeypatch.context() as patch:
        patch.setattr(training, "rate", interrupted)
        assert train(sheet, tmp_path / "broken", *options) == 130
    assert train(sheet, tmp_path / "broken", "--resume") == 0
    assert_same(
        *(load_file(tmp_path / it / "checkpoints/last.safetensors") for it in ("whole", "broken"))
    )
    Image.fromarray(labels_for(9)).save(tmp_path / "0.png")
    assert train(sheet, tmp_path / "broken", "--resume") == 1
    assert "annotations are not those" in capsys.readouterr().err
    (mine := tmp_path / "broken/masks/mine.png").write_text("mine")
    assert train(sheet, tmp_path / "broken", "--overwrite", *options[2:], "--epochs", 1) == 0
    assert mine.exists()


@pytest.mark.parametrize("name", ["test_convnext", "test_efficientnet"])
def test_other_encoders_use_every_weight_that_they_keep(name):
    model = Segmenter(timm.create_model(name, num_classes=0), [0.5] * 3, [0.2] * 3, 2, 16)
    model(torch.rand(1, 3, 64, 96), torch.ones(1, 64, 96, dtype=torch.uint8)).backward()
    assert [name for name, weight in model.named_parameters() if weight.grad is None] == []


def test_tiles_give_the_labels_and_the_gradients_of_plain_pytorch(tmp_path):
    rows, columns = np.ogrid[:700, :900]
    on_mask, pixels = np.hypot(rows - 370, columns - 620) < 300, stained(PINK, 900, 700)
    Image.fromarray(on_mask).save(mask := tmp_path / "mask.png")
    slide = snugfit.slides.open(write_ome(tmp_path / "a.ome.tif", [pixels])).masked(mask)
    torch.manual_seed(0)
    model = Segmenter(timm.create_model("test_resnet"), [0.7] * 3, [0.05] * 3, 3, 16)
    torch.nn.init.normal_(model.head.weight)
    (image := LabelImage(slide.extent)).write(0, 0, np.kron(labels_for(0), np.ones((4, 5), "u1")))
    regions = list(regions_of(slide, Truth(image, np.uint8([0, IGNORED, 2])), None))
    inputs, _ = Regions(regions, 16)[0]
    labels = torch.from_numpy(inputs["labels"].read((slice(None),) * 3)).long()
    with torch.no_grad():  # so that all classes are predicted
        model.head.bias -= model.scores(whole := inputs["pixels"].read((slice(None),) * 4)).mean(
            (0, 2, 3)
        )
    scores = model.scores(whole)
    F.cross_entropy(scores, labels, ignore_index=IGNORED, reduction="sum").backward()
    want = [it.grad for it in model.parameters()]
    model.zero_grad()

    with snugfit.Runner(model, "32MiB"):
        model(**inputs)[0, 0].backward()
        assert snugfit.report(model).tiles > 1
        with torch.no_grad():
            dice = mean_dice(model.eval()(**inputs))
        with segmented(model, slide, "float32", None) as predicted:
            found = predicted.read(predicted.whole)
        assert snugfit.report(model).tiles > 1
    for weight, gradient in zip(model.parameters(), want, strict=True):
        assert (weight.grad - gradient).norm() <= 1e-3 * gradient.norm()
    counted, (best, second, _) = labels != IGNORED, scores[0].detach().sort(0, descending=True)[0]
    classes = scores.argmax(1)
    assert dice == pytest.approx(
        f1_score(labels[counted], classes[counted], labels=[1, 2], average="macro"), abs=1e-4
    )
    left, top = slide.view.to_slide[:2, 2].astype(int)
    placed, is_clear = (
        np.pad(it.numpy(), [(top, 99), (left, 99)])[:700, :900]
        for it in (classes[0], best - second > 1e-4)
    )
    assert len(np.unique(found)) == 3
    assert not found[~on_mask].any()
    np.testing.assert_array_equal(found[on_mask & is_clear], placed[on_mask & is_clear])
