"""Reports of simulated slide studies."""

from dataclasses import replace

import numpy as np
from PIL import Image

from benchmarks import cohorts
from snugfit.slides import metrics
from snugfit.slides.report import Member, Picture, Report, Result, Series

TASKS = {
    "tumour": lambda rng, n: cohorts.binary(rng, n, [0.9, 0.75], slides=3, prevalence=0.4),
    "subtype": lambda rng, n: cohorts.classes(rng, n, [1.5, 1], slides=3),
    "grade": lambda rng, n: cohorts.grades(rng, n, [1.5, 1], slides=3),
    "Ki-67": lambda rng, n: cohorts.numbers(rng, n, [0.8, 0.6], slides=3),
    "survival": lambda rng, n: cohorts.survival(rng, n, [0.9, 0.5], slides=3),
    "mask": lambda rng, n: cohorts.masks(rng, n, [2, 1.5], slides=3),
}


def result(label, patients=40, sites=("Leeds", "Lyon", "Osaka"), classes=None, seed=0):
    rng = np.random.default_rng(seed)
    (valid, _), (ours, theirs) = TASKS[label](rng, 30), TASKS[label](rng, patients)
    if classes:
        valid, ours, theirs = (replace(it, classes=classes) for it in (valid, ours, theirs))
    cuts, site = valid.thresholds(), [sites[int(it) % len(sites)] for it in ours.patients]
    by = {"site": metrics.score_by(ours, site, cuts)} if len(sites) > 1 else {}
    comparison = metrics.compare(ours, theirs, cuts, cuts)
    return Result(label, "test", "slides", metrics.score(ours, cuts), by, comparison, "baseline")


def report(results, slides=120):
    rng = np.random.default_rng(0)
    image = Image.fromarray(rng.integers(120, 255, (6, 8, 3), np.uint8)).resize((400, 300))
    cohort = [
        Member(
            ("test", "train", "train", "valid")[n // 2 % 4],
            f"patient-{n // 2}",
            {"tumour": ("no", "yes", None)[n % 7 % 3], "age": 40.0 + n // 2 % 40},
        )
        for n in range(slides)
    ]
    return Report(
        "Run lung-1",
        cohort,
        results,
        [
            Series("loss", "train", [1, 2, 3, 4], [0.7, 0.5, 0.4, 0.3]),
            Series("loss", "valid", [1, 2, 3, 4], [0.7, float("nan"), 0.45, 0.5], best=3),
            Series("AUC", "valid", [1, 2, 3, 4], [None, 0.8, 0.9, 0.88], best=3),
        ],
        [Picture(f"error-{n}.svs", image, {"truth": "yes", "predicted": "no"}) for n in range(2)],
        [Picture(f"slide-{n}.svs", image) for n in range(slides)],
        {"Encoder": "resnet18", "Microns per pixel": 0.5, "Augmentation": ("flip", "turn")},
        ["2 slides state no scale."],
    )
