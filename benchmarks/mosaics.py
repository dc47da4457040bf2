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
from pathlib import Path

import numpy as np
from PIL import Image

from snugfit.cli import main as snugfit

PATCH, GRID, BLOCK = 96, 6, 3
SLIDES = {"train": ("train", 400), "test": ("valid", 100)}  # and the patches that they are made of
BUDGET = "256MiB"  # Adam's state, the weights and their gradients take 171; untiled, it needs 268


def assemble(archive: Path, folder: Path) -> dict[str, tuple[int, int]]:
    """Returns the corner of the tumour in each test slide that has one."""
    rng, rows, corners = random.Random(0), [("slide", "label", "split")], {}
    patches = defaultdict(list)
    with zipfile.ZipFile(archive) as file:
        for name in sorted(name for name in file.namelist() if name.endswith((".jpg", ".png"))):
            patches[Path(name).parts[-3:-1]].append(Image.open(file.open(name)).convert("RGB"))
    for split, (source, count) in SLIDES.items():
        for number in range(count):
            name, slide = f"{split}-{number}.png", Image.new("RGB", (PATCH * GRID,) * 2)
            left, top = (rng.randint(0, GRID - BLOCK) for _ in range(2))
            for x, y in np.ndindex(GRID, GRID):
                is_tumour = number % 2 and 0 <= x - left < BLOCK and 0 <= y - top < BLOCK
                slide.paste(rng.choice(patches[source, "01"[is_tumour]]), (x * PATCH, y * PATCH))
            slide.save(folder / name, compress_level=1)
            rows.append((name, "tumour" if number % 2 else "normal", split))
            if number % 2 and split == "test":
                corners[name] = left * PATCH, top * PATCH
    with (folder / "labels.csv").open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    return corners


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
