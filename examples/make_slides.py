"""Assembles the tutorial's slides from one real picture, of colon stained for FHL2.

scikit-image ships it, from the Center for Microscopy and Molecular Imaging, with no known
copyright restrictions. Each slide is a piece of that tissue on glass, with the brown stain taken
out. In the positive half it is left in at one spot. Some have a pen mark. A third of the patients
have two slides, and the external cohort has other scanners.

Usage: python examples/make_slides.py FOLDER
"""

import csv
import sys
from pathlib import Path

import numpy as np
import tifffile
from PIL import Image, ImageDraw
from scipy import ndimage
from skimage import color, data

WIDTH, HEIGHT = 1200, 900  # microns
SCANNERS = {"A": (1.0, (1, 1, 1)), "B": (0.8, (1, 1, 1)), "C": (1.0, (1, 0.97, 0.93))}  # mpp, tint
COHORTS = {"labels.csv": ("P", 24, "A"), "external.csv": ("X", 16, "BC")}  # IDs, patients, scanners


def blob(rng: np.random.Generator, x: float, y: float, radius: float) -> np.ndarray:
    """From 1 inside a ragged disc to 0 outside it."""
    rows, columns = np.ogrid[:HEIGHT, :WIDTH]
    angle = np.arctan2(rows - y, columns - x)
    edge = radius * (1 + sum(0.08 * np.sin(n * angle + rng.uniform(0, 7)) for n in (2, 3, 5)))
    return ((edge - np.hypot(rows - y, columns - x)) / 8).clip(0, 1)


def slide(rng: np.random.Generator, stains: np.ndarray, is_positive: bool) -> np.ndarray:
    top, left = rng.integers(0, 1024, 2)
    stains = np.pad(stains, [(top, HEIGHT), (left, WIDTH), (0, 0)], "symmetric")[:HEIGHT, :WIDTH]
    x, y = rng.uniform(450, 750), rng.uniform(400, 500)
    tissue, brown = blob(rng, x, y, rng.uniform(250, 320)), stains[..., 2].copy()
    # The spot goes where the real stain is strong.
    strength = ndimage.uniform_filter(brown, 120) * blob(rng, x, y, 150)
    centre = np.unravel_index(strength.argmax(), strength.shape)[::-1]
    spot = blob(rng, *centre, rng.uniform(35, 85)) * is_positive
    stains[..., 0] += 0.015 + 0.3 * brown * (1 - spot)
    stains[..., 2] = brown * spot
    glass = rng.normal(0.95, 0.006, (HEIGHT, WIDTH, 1))
    image = Image.fromarray((color.hed2rgb(stains * tissue[..., None]) * glass * 255).astype("u1"))
    if rng.random() < 0.4:
        start = rng.uniform(0, 360)
        around = x - 420, y - 390, x + 420, y + 390
        ImageDraw.Draw(image).arc(around, start, start + 120, fill=(40, 130, 90), width=28)
    return np.asarray(image)


def write(path: Path, pixels: np.ndarray, scanner: str) -> None:
    mpp, tint = SCANNERS[scanner]
    image = Image.fromarray((pixels * np.array(tint)).astype("u1"))
    image = image.resize((round(WIDTH / mpp), round(HEIGHT / mpp)))
    options = {"tile": (256, 256), "compression": "jpeg"}
    with tifffile.TiffWriter(path) as file:
        scale = {"PhysicalSizeX": mpp, "PhysicalSizeY": mpp}
        file.write(np.asarray(image), subifds=1, metadata=scale, **options)
        file.write(np.asarray(image.reduce(4)), subfiletype=1, **options)


def main(folder: Path) -> None:
    folder.mkdir(parents=True)
    rng, stains = np.random.default_rng(0), color.rgb2hed(data.immunohistochemistry())
    for sheet, (letter, count, scanners) in COHORTS.items():
        rows = [("slide", "patient", "label", "scanner")]
        for number in range(count):
            patient, is_positive = f"{letter}{number:02}", bool(number % 2)
            scanner = scanners[number * len(scanners) // count]
            for part in "ab" if number % 3 == 0 else "a":
                name = f"{patient}{part}.ome.tif"
                write(folder / name, slide(rng, stains, is_positive), scanner)
                rows.append((name, patient, "positive" if is_positive else "negative", scanner))
        with (folder / sheet).open("w", newline="") as file:
            csv.writer(file).writerows(rows)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
