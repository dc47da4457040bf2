"""Measures the steps of a slide study, on slides that are assembled from PatchCamelyon.

A slide is 6 x 6 patches. Test slides are made of patches that no other slide has.
PATCHES is as for `benchmarks.mosaics`. Each check prints its figures, and exits with 1 if it misses
its bar. FOLDER keeps slides and features for the next.

Usage: python -m benchmarks.study PATCHES FOLDER CHECK ...

    head        attention on the cached features of DINOv2, for 400 slides
    tuning      --from that run: its first predictions, and its AUC after LoRA
    speed       feature extraction, beside the bare encoder
    killing     the files of an extraction that is killed, beside those of an unbroken one
    survival    the C-index, where the share of tumour sets the hazard
    bag         a patient's eight slides in the budget of one, beside plain PyTorch
    start-up    the time and the memory to start on 1,000 slides and on 10,000
    tutorial    the commands of docs/tutorial.md, as they are written
"""

import csv
import json
import os
import random
import re
import shlex
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

from benchmarks.mosaics import BLOCK, GRID, block, classifier, mosaic, read_patches

ENCODER = "hf-hub:facebook/dinov2-small"
COARSE = "--slide-mpp", 0.97, "--mpp", 1.25  # so that a slide is 2 x 2 patches of 224 pixels
SPLITS = ["train"] * 240 + ["valid"] * 60 + ["test"] * 100
SNUGFIT = sys.executable, "-m", "snugfit", "slides"
ROOT = Path(__file__).parents[1]


def command(*words: object) -> float:
    """Runs a command in a process of its own, and returns its seconds."""
    began = time.perf_counter()
    subprocess.run([*SNUGFIT, *map(str, words)], check=True)
    return time.perf_counter() - began


def write_sheet(path: Path, rows: list[dict]) -> Path:
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)
    return path


def read_sheet(path: Path, **only: str) -> list[dict]:
    with path.open() as file:
        return [row for row in csv.DictReader(file) if only.items() <= row.items()]


def figure(run: Path, key: str) -> tuple[float, str]:
    found = json.loads((run / "results.json").read_text())["test"]
    return found[key], "{:.3f} ({:.3f} to {:.3f})".format(found[key], *found[f"{key}_95"])


def cohort(archive: Path, folder: Path, draw) -> Path:
    """Returns the sheet of 400 slides. `draw` gives the places of tumour, and the labels."""
    if (sheet := folder / "labels.csv").exists():
        return sheet
    folder.mkdir(parents=True, exist_ok=True)
    patches, rng, rows = read_patches(archive), random.Random(0), []
    for number, split in enumerate(SPLITS):
        tumour, labels = draw(number, rng)
        slide = mosaic(patches, "valid" if split == "test" else "train", tumour, rng)
        slide.save(folder / f"{number}.png", compress_level=1)
        rows.append({"slide": f"{number}.png", "split": split} | labels)
    return write_sheet(sheet, rows)


def with_a_block(number: int, rng: random.Random):
    corner = (rng.randint(0, GRID - BLOCK) for _ in range(2))
    return (block(*corner), {"label": "tumour"}) if number % 2 else ((), {"label": "normal"})


def with_a_hazard(number: int, rng: random.Random):
    """The hazard grows 20-fold from no tumour to all tumour, and censoring is independent of it."""
    count = rng.randint(0, GRID**2)
    death, end = rng.expovariate(20 ** (count / GRID**2) / 2000), rng.uniform(0, 2000)
    labels = {
        "time": round(min(death, end), 2),
        "event": int(death < end),
        "share": count / GRID**2,
    }
    return rng.sample(list(np.ndindex(GRID, GRID)), count), labels


def some(archive: Path, folder: Path, count: int) -> Path:
    rows = read_sheet(cohort(archive, folder / "blocks", with_a_block))
    return write_sheet(folder / f"blocks/first-{count}.csv", rows[:count])


def head(archive: Path, folder: Path) -> bool:
    sheet, features = cohort(archive, folder / "blocks", with_a_block), folder / "features"
    command("features", sheet, "--output", features, "--model", ENCODER, "--slide-mpp", 0.97)
    options = "--features", features, "--pool", "attention", "--overwrite"
    seconds = command("train", sheet, "--output", folder / "head", *options)
    auc, told = figure(folder / "head", "auc")
    print(f"test AUC {told}; the whole command took {seconds:.0f} s")
    return auc >= 0.95 and seconds < 60


def tuning(archive: Path, folder: Path) -> bool:
    """Goes on with 40 of the training slides, and tests on all 100."""
    rows, start = (
        read_sheet(folder / "blocks/labels.csv"),
        ("--from", folder / "head", "--overwrite"),
    )
    sheet = write_sheet(folder / "blocks/ten.csv", rows[:2] + rows[-10:])
    command("train", sheet, "--output", folder / "start", *start, "--epochs", 0)
    before, after = (
        {it["slide"]: float(it["p_tumour"]) for it in read_sheet(folder / name / "predictions.csv")}
        for name in ("head", "start")
    )
    change = max(abs(before[name] - after[name]) for name in after)
    print(f"{len(after)} first predictions differ by at most {change:.1e}")
    sheet = write_sheet(folder / "blocks/fewer.csv", rows[:40] + rows[-100:])
    command("train", sheet, "--output", folder / "lora", *start, "--lora", 8, "--epochs", 1)
    print(f"test AUC {figure(folder / 'head', 'auc')[1]}, then {figure(folder / 'lora', 'auc')[1]}")
    return change < 1e-4


def speed(archive: Path, folder: Path) -> bool:
    """Compares patches a second, with models loaded on both sides. The clock of the extraction runs
    from its first file to its last."""
    import torch
    import transformers

    from snugfit.cli import main

    model = transformers.AutoModel.from_pretrained(ENCODER.removeprefix("hf-hub:")).eval()

    def bare(batch: int, count: int) -> float:
        pixels = torch.randn(batch, 3, 224, 224)
        with torch.inference_mode():
            model(pixels)
            began = time.perf_counter()
            for _ in range(count // batch):
                model(pixels)
        return count / (time.perf_counter() - began)

    rates, output = {batch: bare(batch, 32) for batch in (4, 8, 32)}, folder / "speed"
    shutil.rmtree(output, ignore_errors=True)
    words = "features", some(archive, folder, 60), "--output", output, "--model", ENCODER, *COARSE
    began = time.perf_counter()
    main(["slides", *map(str, words)])
    whole, ends = (
        time.perf_counter() - began,
        sorted(it.stat().st_mtime for it in output.glob("*.h5")),
    )
    rate = 4 * (len(ends) - 1) / (ends[-1] - ends[0])
    rates = {batch: max(before, bare(batch, 32)) for batch, before in rates.items()}
    print("bare, by batch size:", {batch: round(it, 2) for batch, it in rates.items()})
    print(f"extraction: {rate:.2f} patches a second, {rate / max(rates.values()):.2f} of the best")
    print(f"loading, checks and previews took {whole - 4 * len(ends) / rate:.1f} s more")
    return rate >= 0.9 * max(rates.values())


def killing(archive: Path, folder: Path) -> bool:
    sheet, rng = some(archive, folder, 12), random.Random(0)
    broken, unbroken = outputs = folder / "broken", folder / "unbroken"
    options = "features", sheet, "--model", ENCODER, *COARSE, "--output"
    for output in outputs:
        shutil.rmtree(output, ignore_errors=True)
    command(*options, unbroken)
    for awaited in "features.json", "10.h5", "5.h5":
        process = subprocess.Popen([*SNUGFIT, *map(str, (*options, broken))])
        while not (broken / awaited).exists() and process.poll() is None:
            time.sleep(0.005)
        time.sleep(rng.uniform(0, 0.05))
        process.kill()
        if process.wait() != -9:
            sys.exit("it ended before it was killed")
    command(*options, broken)
    one, two = (
        {it.relative_to(output): it.read_bytes() for it in output.rglob("*") if it.is_file()}
        for output in outputs
    )
    same = sum(one.get(name) == two[name] for name in two)
    print(f"killed 3 times: {same} of {len(two)} files are the same")
    return one == two


def survival(archive: Path, folder: Path) -> bool:
    import torch
    from torchsurv.metrics.cindex import ConcordanceIndex

    sheet, features = cohort(archive, folder / "shares", with_a_hazard), folder / "shares-features"
    command("features", sheet, "--output", features, *COARSE)
    options = "--features", features, "--task", "survival", "--overwrite"
    command("train", sheet, "--output", folder / "survival", *options)
    rows = read_sheet(sheet, split="test")
    share, event, times = (
        torch.tensor([float(it[n]) for it in rows]) for n in ("share", "event", "time")
    )
    true, (found, told) = (
        float(ConcordanceIndex()(share, event.bool(), times)),
        figure(folder / "survival", "c_index"),
    )
    print(f"C-index {told}, true hazard's {true:.3f}; {event.sum():.0f} events in {len(rows)}")
    return abs(found - true) <= 0.05


def bag(archive: Path, folder: Path) -> bool:
    import torch

    import snugfit
    from snugfit.slides.study.settings import RunSettings

    rows = read_sheet(sheet := some(archive, folder, 8))
    slides = [snugfit.slides.open(sheet.parent / row["slide"]) for row in rows]
    model = classifier(RunSettings(pool="attention"))
    torch.nn.init.normal_(model.attention.score.weight, std=0.3)

    def gradient(inputs: dict) -> torch.Tensor:
        model.zero_grad()
        torch.nn.functional.cross_entropy(model(**inputs), torch.tensor([1])).backward()
        return torch.cat([it.grad.flatten() for it in model.parameters()])

    def whole(source):
        return source.read(tuple(slice(0, n) for n in source.shape))

    inputs = model.inputs(*slides)
    inputs = {name: whole(it) if "pixels" in name else it for name, it in inputs.items()}
    plain = gradient(inputs)
    model.double()
    exact = gradient({name: it.double() for name, it in inputs.items()})
    model.float().zero_grad()
    found, budget = {}, 160 * 2**20
    for count in 1, 8:
        snugfit.fit(model, budget)
        found[count], report = gradient(model.inputs(*slides[:count])), snugfit.report(model)
        model.zero_grad()
        snugfit.release(model)
        sizes = report.measured_peak, budget, report.plain_peak
        print(
            "{} slides: {:.0f} MiB of {:.0f} (plain: {:.0f})".format(
                count, *(n / 2**20 for n in sizes)
            )
        )
    error, own, theirs = (
        float((one - other).norm() / other.norm())
        for one, other in ((found[8], plain), (found[8], exact), (plain, exact))
    )
    print(f"the gradient differs from plain PyTorch's by {error:.1e} of its norm")
    print(f"from float64's, it differs by {own:.1e}, and plain PyTorch's by {theirs:.1e}")
    return own <= max(1e-4, 2 * theirs) and report.measured_peak <= budget


def start_up(archive: Path, folder: Path) -> bool:
    """Measures `train` until it has written the last mask's preview, and begins on the model."""
    import psutil

    patches, rng, figures = read_patches(archive), random.Random(0), {}
    (slides := folder / "many").mkdir(parents=True, exist_ok=True)
    rows = [
        {"slide": f"{n}.png", "label": "ab"[n % 2], "patient": n // 4 * 2 + n % 2}
        for n in range(10_000)
    ]
    for row in (row for row in rows if not (slides / row["slide"]).exists()):
        slide = rng.choice(patches["train", "1"]).copy()
        slide.paste(rng.choice(patches["train", "1"]), (rng.randint(20, 70), rng.randint(20, 70)))
        slide.save(slides / row["slide"], compress_level=1)
    cache = folder / "cache"
    for count in 100, 1000, 10_000:
        sheet = write_sheet(slides / f"first-{count}.csv", rows[:count])
        shutil.rmtree(cache, ignore_errors=True)
        for state in "cold", "cached":
            shutil.rmtree(run := folder / "started", ignore_errors=True)
            words = "train", sheet, "--output", run, "--model", "test_resnet", "--weights", "none"
            process = psutil.Popen(
                [*SNUGFIT, *map(str, words)],
                env=os.environ | {"TORCH_HOME": str(cache)},
                stdout=subprocess.DEVNULL,
            )
            while not (run / "features").exists():
                if process.poll() is not None:
                    sys.exit("it did not start")
                time.sleep(0.02)
            seconds, mib = sum(process.cpu_times()[:2]), process.memory_info().rss / 2**20
            process.kill()
            process.wait()
            figures[count, state] = np.array([seconds, mib])
            print(
                f"{count:,} slides, {state}: {seconds:.1f} CPU seconds, {mib:.0f} MiB", flush=True
            )
    return bool((figures[10_000, "cold"] <= 10 * figures[1000, "cold"]).all())


def tutorial(archive: Path, folder: Path) -> bool:
    """Runs all but the installation, in an empty folder."""
    shutil.rmtree(folder := folder / "tutorial", ignore_errors=True)
    shutil.copytree(ROOT / "examples", folder / "examples")
    text, began = (ROOT / "docs/tutorial.md").read_text().replace("\\\n", ""), time.perf_counter()
    for line in re.findall(r"^(?:\$ )?((?:snugfit slides|python|head) .*)", text, re.MULTILINE):
        print(f"$ {line}", flush=True)
        python = shlex.quote(sys.executable)
        line = re.sub("^python", python, re.sub("^snugfit", "python -m snugfit", line))
        subprocess.run(line, shell=True, cwd=folder, check=True)
    minutes, used = (time.perf_counter() - began) / 60, os.times()
    print(
        f"{minutes:.1f} minutes, and {(used.children_user + used.children_system) / 60:.1f} of CPU"
    )
    return minutes < 20


CHECKS = head, tuning, speed, killing, survival, bag, start_up, tutorial

if __name__ == "__main__":
    by_name = {check.__name__.replace("_", "-"): check for check in CHECKS}
    if len(sys.argv) < 4 or not {*sys.argv[3:]} <= by_name.keys():
        sys.exit(__doc__)
    paths = [Path(name).absolute() for name in sys.argv[1:3]]
    missed = [name for name in sys.argv[3:] if not by_name[name](*paths)]
    sys.exit(f"missed: {', '.join(missed)}" if missed else 0)
