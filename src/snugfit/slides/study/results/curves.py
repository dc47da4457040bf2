"""Learning curves, from a Runner's `metrics.csv`."""

import csv
from collections import defaultdict
from math import ceil
from pathlib import Path
from statistics import fmean

from snugfit.runner.checkpoints import Checkpoint
from snugfit.slides import metrics, report


def learning_curves(folder: Path, steps_per_epoch: int, prefix: str = "") -> list[report.Series]:
    """Returns the training loss and each validation metric, by epoch."""
    if not (path := folder / "metrics.csv").exists():
        return []
    found: dict[str, dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
    with path.open(encoding="utf-8", newline="") as file:
        for row in csv.DictReader(file):
            if row["metric"] == "train/loss" or row["metric"].startswith("valid/"):
                epoch = ceil(int(row["step"]) / steps_per_epoch)
                found[row["metric"]][epoch].append(float(row["value"]))
    best, curves = None, []
    if (path := folder / "checkpoints/best.safetensors").exists():
        best = ceil(Checkpoint(path)["standing"]["step"] / steps_per_epoch)
    for metric, epochs in found.items():
        split, _, name = metric.partition("/")
        values, chart = list(map(fmean, epochs.values())), metrics.NAMES.get(name, name)
        chosen = best if split == "valid" else None
        curves.append(report.Series(chart, prefix + split, list(epochs), values, chosen))
    return curves
