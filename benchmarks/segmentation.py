"""Segments the tumour blocks of slides that are assembled from PatchCamelyon. Needs Linux.

`train` scores a run on slides of patches that it has not seen. `seams` compares that run's tiled
output with plain PyTorch's of a whole slide. `large` segments a slide of 20,000 x 20,000 pixels,
all of it tissue, and watches the process from outside. PATCHES is as for `benchmarks.mosaics`.

Usage: python -m benchmarks.segmentation PATCHES FOLDER [train] [seams] [large]
"""

import csv
import json
import random
import re
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import tifffile
import torch

import snugfit
from benchmarks.mosaics import BLOCK, GRID, PATCH, block, mosaic, read_patches
from snugfit.cli import main as snugfit_command
from snugfit.slides.segmentation.prediction import segmented
from snugfit.slides.segmentation.run import open_run

SLIDES = {"train": 64, "valid": 12, "test": 60}  # three in four have a block of tumour
EPOCHS, BUDGET = 3, "256MiB"
SEAMS, SEAMS_BUDGET = 2304, "128MiB"
LARGE, LARGE_BUDGET, RAM = 20_000, "1GiB", 2  # GiB, for the whole process
TILE = 4  # patches on a side


def with_validation(patches: dict) -> dict:
    """Returns patches for each split. Those of the test come from the archive's `valid`."""
    found = {}
    for label in "01":
        found["train", label] = patches["train", label][200:]
        found["valid", label] = patches["train", label][:200]
        found["test", label] = patches["valid", label]
    return found


def train(patches: dict, folder: Path) -> bool:
    rng, rows = random.Random(0), [("slide", "annotation", "split")]
    for split, count in SLIDES.items():
        for number in range(count):
            name, corner = f"{split}-{number}", [rng.randint(0, GRID - BLOCK) for _ in range(2)]
            slide = mosaic(patches, split, block(*corner) if number % 4 else (), rng)
            slide.save(folder / f"{name}.png", compress_level=1, dpi=(25_400, 25_400))
            ring = (np.array([[0, 0], [1, 0], [1, 1], [0, 1], [0, 0]]) * BLOCK + corner) * PATCH
            feature = {"properties": {"classification": {"name": "tumour"}}}
            feature["geometry"] = {"type": "Polygon", "coordinates": [ring.tolist()]}
            (folder / f"{name}.geojson").write_text(json.dumps([feature] * bool(number % 4)))
            rows.append((f"{name}.png", f"{name}.geojson", split))
    with (folder / "sheet.csv").open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    words = folder / "sheet.csv", "--output", folder / "run", "--overwrite", "--mpp", 1
    words += "--epochs", EPOCHS, "--budget", BUDGET
    began = time.process_time()
    if snugfit_command(["slides", "segment", "train", *map(str, words)]):
        return False
    dice = json.loads((folder / "run/results.json").read_text())["test"]["dice"]
    print(f"test Dice {dice:.3f}, after {(time.process_time() - began) / 60:.1f} CPU minutes")
    return dice >= 0.8


def write_slide(patches: dict, path: Path, side: int) -> np.ndarray:
    """Writes a pyramid of test patches, and returns which are tumour. A quarter of them are."""
    rng, count = np.random.default_rng(0), -(-side // (PATCH * TILE)) * TILE
    is_tumour = np.zeros((count + GRID,) * 2, int)
    for y, x in np.ndindex(*[-(-count // GRID)] * 2):
        top, left = np.array([y, x]) * GRID + rng.integers(0, GRID - BLOCK + 1, 2)
        is_tumour[top : top + BLOCK, left : left + BLOCK] = 1
    choices = rng.integers(0, min(len(patches["test", it]) for it in "01"), is_tumour.shape)
    with tifffile.TiffWriter(path, bigtiff=True) as file:
        for step in 1, 4:
            pool = np.array([[it.reduce(step) for it in patches["test", label]] for label in "01"])
            edge = PATCH * TILE // step
            corners = np.ndindex(count // TILE, count // TILE)
            places = (
                np.s_[y * TILE : (y + 1) * TILE, x * TILE : (x + 1) * TILE] for y, x in corners
            )
            file.write(
                (
                    pool[is_tumour[at], choices[at]].swapaxes(1, 2).reshape(edge, edge, 3)
                    for at in places
                ),
                shape=(side // step, side // step, 3),
                dtype="uint8",
                tile=(edge, edge),
                compression="jpeg",
                **{"subifds": 1, "metadata": {"PhysicalSizeX": 1, "PhysicalSizeY": 1}}
                if step == 1
                else {"subfiletype": 1},
            )
    return is_tumour


def seams(patches: dict, folder: Path) -> bool:
    write_slide(patches, path := folder / "seams.ome.tif", SEAMS)
    slide, model = snugfit.slides.open(path), open_run(folder / "run").best_model()
    with torch.no_grad():
        scores = model.scores(slide.read((slice(None),) * 4))[0]
    with snugfit.Runner(model, SEAMS_BUDGET), segmented(model, slide, "float32", None) as image:
        differs = image.read(image.whole) != scores.argmax(0).numpy()
        tiles = snugfit.report(model).tiles
    tie = (scores[0] - scores[1]).abs().numpy()[differs].max(initial=0)
    print(f"in {tiles} tiles, {differs.sum()} of {differs.size:,} pixels differ from the whole's")
    print(f"the two classes' scores there differ by at most {tie:.1e}")
    return tiles > 1 and tie < 1e-4


def large(patches: dict, folder: Path) -> bool:
    is_tumour = write_slide(patches, path := folder / "large.ome.tif", LARGE)
    words = folder / "run", path, "--output", folder, "--overwrite", "--budget", LARGE_BUDGET
    command = [sys.executable, "-m", "snugfit", "slides", "segment", "predict", *map(str, words)]
    began, peak = time.perf_counter(), 0.0
    with subprocess.Popen(command) as process:
        while process.poll() is None:
            if found := re.search(
                r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text()
            ):
                peak = int(found[1]) / 2**20
            time.sleep(0.1)
    print(f"{(time.perf_counter() - began) / 60:.1f} minutes; the process's peak is {peak:.2f} GiB")
    if process.returncode:
        return False
    predicted = tifffile.imread(folder / "large.labels.ome.tif") == 1
    truth = is_tumour.astype(bool).repeat(PATCH, 0)[:LARGE].repeat(PATCH, 1)[:, :LARGE]
    print(f"Dice {2 * (predicted & truth).sum() / (predicted.sum() + truth.sum()):.3f}")
    return peak <= RAM


def main(archive: str, folder: str, *names: str) -> None:
    Path(folder).mkdir(parents=True, exist_ok=True)
    patches, checks = with_validation(read_patches(Path(archive))), (train, seams, large)
    chosen = [check for check in checks if check.__name__ in names or not names]
    if missed := [check.__name__ for check in chosen if not check(patches, Path(folder))]:
        sys.exit(f"missed: {', '.join(missed)}")


if __name__ == "__main__":
    main(*sys.argv[1:])
