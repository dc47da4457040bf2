"""One ResNet-50 step on a pyramidal slide of 21,500 x 21,500 pixels. Needs Linux.

The slide is a square of real tissue, mirrored over and over, with no glass to skip.

Usage: python -m benchmarks.gigapixel [SIDE [SLIDE X Y WIDTH]]   (default: scikit-image's colon)
"""

import contextlib
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import skimage.data
import tifffile
import torch

import snugfit
from benchmarks.measuring import isolated, resident_mib
from benchmarks.mosaics import classifier
from snugfit.slides.study.settings import RunSettings
from snugfit.slides.study.training.models import new_optimizer

TILE = 256
RAM, DISK = 4, 40  # GiB
BUDGET = "3GiB"  # so that the whole process, with Python and the libraries, is within RAM


def write_slide(path: Path, side: int, tissue: np.ndarray) -> None:
    mirrored = np.pad(tissue, [(0, len(tissue)), (0, len(tissue)), (0, 0)], "symmetric")

    def tiles(step: int) -> Iterator[np.ndarray]:
        for y, x in np.ndindex(*[-(-(side // step) // TILE)] * 2):
            rows, columns = ((at * TILE + np.arange(TILE)) * step % len(mirrored) for at in (y, x))
            yield mirrored[rows][:, columns]

    options = {"dtype": "uint8", "tile": (TILE, TILE), "compression": "jpeg"}
    with tifffile.TiffWriter(path, bigtiff=True) as file:
        for step in 1, 4, 16:
            shape = side // step, side // step, 3
            file.write(
                tiles(step), shape=shape, subfiletype=int(step > 1), metadata=None, **options
            )


def watch_disk(folder: Path, most: list[int]) -> None:
    """A spill file has no name, but the kernel lists it among the open ones."""
    while True:
        with contextlib.suppress(OSError):
            links = (p for p in Path("/proc/self/fd").iterdir() if p.is_symlink())
            spilled = (link.stat() for link in links if link.readlink().is_relative_to(folder))
            most[0] = max(most[0], sum(found.st_blocks * 512 for found in spilled))
        time.sleep(1)


def step(path: Path, spill: Path) -> bool:
    settings, disk = RunSettings(model="resnet50.a1_in1k", pool="max", norm="frozen"), [0]
    threading.Thread(target=watch_disk, args=(spill, disk), daemon=True).start()
    model, slide = classifier(settings), snugfit.slides.open(path)
    inputs, events = model.inputs(slide.augmented(seed=0)), []
    first = model.encoder.conv1.weight.detach().clone()
    with snugfit.Runner(
        *(model, BUDGET),
        criterion=torch.nn.CrossEntropyLoss(),
        optimizer=new_optimizer(model, settings.lr),
        workers=0,
        spill_dir=spill,
        disk_budget=f"{DISK}GiB",
    ) as runner:
        print(slide, runner.plan(inputs), sep="\n", flush=True)
        runner.train([(inputs, torch.tensor([1]))], steps=1, callbacks=[events.append])
    found, ram = events[0].metrics, resident_mib("VmHWM") / 1024
    waited, moved = found["input_seconds"] / found["seconds"], model.encoder.conv1.weight != first
    print(f"{found['seconds']:.0f} s, of which {waited:.1%} waiting for the decoder")
    print(f"{ram:.2f} GiB of RAM for the whole process, and {disk[0] / 2**30:.1f} GiB of disk")
    print(f"{found['bytes_offloaded'] / 2**30:.1f} GiB written, up to {found['tiles']:.0f} tiles")
    print(
        f"loss {found['loss']:.3f}; {moved.float().mean():.0%} of the first layer's weights moved"
    )
    return ram <= RAM and disk[0] <= DISK * 2**30 and waited < 0.05


def main(side: str = "21500", source: str | None = None, *square: str) -> None:
    tissue = skimage.data.immunohistochemistry()
    if source:
        x, y, width = map(int, square)
        box = slice(1), slice(3), slice(y, y + width), slice(x, x + width)
        region = snugfit.slides.open(source).read(box)
        tissue = (region[0].permute(1, 2, 0) * 255).round().byte().numpy()
    with tempfile.TemporaryDirectory() as folder:
        write_slide(path := Path(folder, "slide.tif"), int(side), tissue)
        Path(folder, "spill").mkdir()
        if not isolated(step, path, Path(folder, "spill")):
            sys.exit(
                f"it took over {RAM} GiB of RAM or {DISK} of disk, or waited for 5% of the step"
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
