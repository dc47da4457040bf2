"""Time against measured memory: snugfit beside what PyTorch itself offers. Needs Linux.

Usage: python -m benchmarks.rivals [JOB ...]
"""

import json
import os
import sys
from math import inf
from pathlib import Path
from unittest import mock

import torch

import snugfit
from benchmarks.measuring import MiB, Point, baseline, isolated, point, shown
from benchmarks.models import JOBS
from benchmarks.picture import draw

RIVALS = ("plain", "plain, huge pages", "checkpoint", "checkpoint, huge pages", "compile 0.1")
SMALLER_BUDGETS = {"resnet50": 1536, "gpt2": 2048}  # MiB; below what any rival reaches
LIBRARY_ALLOWANCE = 128  # MiB left out of a budget, so that the measured peak is no higher
RESULTS = Path("build/bench")


def _run(name: str, way: str, budget: int | None) -> Point:
    def prepare(model: torch.nn.Module) -> None:
        if budget:
            snugfit.fit(model, budget * MiB, disk_budget=0 if "no disk" in way else None)
        elif "compile" in way:
            torch._functorch.config.activation_memory_budget = float(way.split()[1])
            model.compile()

    before, job = baseline(prepare), JOBS[name]()
    prepare(job.model)
    if "checkpoint" in way:
        job.checkpoint_each_block()
    return point(way, job.step, before)


def measure(name: str, way: str, budget: int | None = None) -> Point:
    environment = {"THP_MEM_ALLOC_ENABLE": "1"} if "huge pages" in way else {}
    with mock.patch.dict(os.environ, environment):
        return shown(name, isolated(_run, name, way, budget))


def compare(name: str) -> tuple[list[Point], bool]:
    """Also returns whether snugfit was faster than each rival, in no more memory."""
    rivals, ratios, ours = [], [], [measure(name, "snugfit", SMALLER_BUDGETS[name])]
    for way in RIVALS:
        rivals.append(rival := measure(name, way))
        # A shared machine's speed drifts, so only runs that are next to each other are compared.
        if "huge pages" not in way or ours[-1].mib > rival.mib:
            ours.append(measure(name, "snugfit", int(rival.mib) - LIBRARY_ALLOWANCE))
        ratios.append(ours[-1].seconds / rival.seconds if ours[-1].mib <= rival.mib else inf)
        print(f"{name}: {ratios[-1]:.2f}x the time of {way}, in {ours[-1].mib:.0f} MiB")
    least = int(min(rival.mib for rival in rivals))
    no_disk = measure(name, "snugfit, no disk", least - LIBRARY_ALLOWANCE)
    return [*rivals, *ours, no_disk], max(ratios) < 1


def main() -> None:
    results = {name: compare(name) for name in sys.argv[1:] or JOBS}
    points = {name: points for name, (points, _) in results.items()}
    RESULTS.mkdir(parents=True, exist_ok=True)
    (RESULTS / "rivals.json").write_text(json.dumps(points))
    draw(points, RESULTS / "time-against-memory.svg")
    print(f"The figures and the picture are in {RESULTS}")
    if not all(won for _, won in results.values()):
        sys.exit("snugfit was not the fastest at every memory")


if __name__ == "__main__":
    main()
