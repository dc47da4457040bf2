"""Trains on slides that are assembled from PatchCamelyon, and checks the AUC and the hot spots.

A slide is 6 x 6 patches of normal tissue. In every other one, a block of 3 x 3 is tumour.
PATCHES is a zip file of images in `train/0`, `train/1`, `valid/0` and `valid/1`; 1 is tumour.

Usage: python -m benchmarks.mosaics PATCHES FOLDER [OPTION OF snugfit slides train ...]
"""

import csv
import json
import random
import sys
import time
import zipfile
from collections import defaultdict
from collections.abc import Container
from pathlib import Path

import numpy as np
from PIL import Image

from snugfit.cli import main as snugfit
from snugfit.slides.study.models.classifier import Classifier
from snugfit.slides.study.models.encoders import create_encoder
from snugfit.slides.study.models.sources import find_model
from snugfit.slides.study.settings import RunSettings
from snugfit.slides.study.tasks.categories import Classes
from snugfit.slides.study.tasks.task import Task

PATCH, GRID, BLOCK = 96, 6, 3
SLIDES = {"train": ("train", 400), "test": ("valid", 100)}  # and the patches that they are made of
BUDGET = "256MiB"  # Adam's state, the weights and their gradients take 171; untiled, it needs 268


def read_patches(archive: Path) -> dict[tuple[str, ...], list[Image.Image]]:
    """Returns the patches by their two folders."""
    patches = defaultdict(list)
    with zipfile.ZipFile(archive) as file:
        for name in sorted(name for name in file.namelist() if name.endswith((".jpg", ".png"))):
            patches[Path(name).parts[-3:-1]].append(Image.open(file.open(name)).convert("RGB"))
    return patches


def mosaic(patches: dict, source: str, tumour: Container, rng: random.Random) -> Image.Image:
    """Returns a slide of the patches in `source`. Those at the places in `tumour` are tumour."""
    slide = Image.new("RGB", (PATCH * GRID,) * 2)
    for x, y in np.ndindex(GRID, GRID):
        slide.paste(rng.choice(patches[source, "01"[(x, y) in tumour]]), (x * PATCH, y * PATCH))
    return slide


def block(left: int, top: int) -> set[tuple[int, int]]:
    return {(left + x, top + y) for x, y in np.ndindex(BLOCK, BLOCK)}


def assemble(archive: Path, folder: Path) -> dict[str, tuple[int, int]]:
    """Returns the corner of the tumour in each test slide that has one."""
    rng, rows, corners = random.Random(0), [("slide", "label", "split")], {}
    patches = read_patches(archive)
    for split, (source, count) in SLIDES.items():
        for number in range(count):
            name = f"{split}-{number}.png"
            left, top = (rng.randint(0, GRID - BLOCK) for _ in range(2))
            slide = mosaic(patches, source, block(left, top) if number % 2 else (), rng)
            slide.save(folder / name, compress_level=1)
            rows.append((name, "tumour" if number % 2 else "normal", split))
            if number % 2 and split == "test":
                corners[name] = left * PATCH, top * PATCH
    with (folder / "labels.csv").open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    return corners


def classifier(settings: RunSettings) -> Classifier:
    """Returns the commands' model for two classes, with a pretrained encoder."""
    task = Task((Classes(("label",), ("normal", "tumour")),))
    return Classifier(create_encoder(find_model(settings.model)), task, settings)


def command(*words: object) -> None:
    if snugfit(["slides", *map(str, words), "--budget", BUDGET]):
        sys.exit(1)


def is_hit(folder: Path, name: str, corner: tuple[int, int]) -> bool:
    output = folder / "heat" / name
    command("heatmap", folder / "run", folder / name, "--output", output, "--label", "tumour")
    strongest = json.loads(output.with_suffix(".geojson").read_text())["features"][0]
    centre = np.mean(strongest["geometry"]["coordinates"][0], axis=0) - corner
    return bool(((centre >= 0) & (centre < BLOCK * PATCH)).all())


def main(archive: Path, folder: Path, *options: str) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    corners, began = assemble(archive, folder), time.perf_counter()
    command("train", folder / "labels.csv", "--output", folder / "run", "--epochs", 2, *options)
    minutes, figures = (time.perf_counter() - began) / 60, defaultdict(list)
    hits = sum(is_hit(folder, *each) for each in corners.items())
    with (folder / "run/metrics.csv").open() as file:
        for row in csv.DictReader(file):
            figures[row["metric"].removeprefix("train/")].append(float(row["value"]))
    auc = json.loads((folder / "run/results.json").read_text())["test"]["auc"]
    waited = sum(figures["input_seconds"]) / sum(figures["seconds"])
    print(f"AUC {auc:.3f}; the strongest hot spot is in the tumour in {hits} of {len(corners)}")
    print(f"{minutes:.1f} minutes; steps wait for input for {waited:.1%} of their time")
    peak = max(figures["measured_peak"]) / 2**20
    print(f"each step has {min(figures['tiles']):.0f} tiles or more, and at most {peak:.0f} MiB")
    if auc < 0.93 or hits < 0.9 * len(corners) or waited >= 0.05 or min(figures["tiles"]) == 1:
        sys.exit("it did not learn, waited too long for input, or was not tiled")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:3]), *sys.argv[3:])
