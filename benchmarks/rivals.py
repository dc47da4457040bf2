"""Time against measured memory: snugfit beside what PyTorch itself offers. Needs Linux.

Usage: python -m benchmarks.rivals [JOB ...]
"""

import json
import multiprocessing
import os
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from math import inf
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch

import snugfit
from benchmarks.models import JOBS
from benchmarks.picture import draw

MiB = 2**20
STEPS = 3
RIVALS = ("plain", "plain, huge pages", "checkpoint", "checkpoint, huge pages", "compile 0.1")
SMALLER_BUDGETS = {"resnet50": 1536, "gpt2": 2048}  # MiB; below what any rival reaches
LIBRARY_ALLOWANCE = 128  # MiB left out of a budget, so that the measured peak is no higher
RESULTS = Path("build/bench")


class Point(NamedTuple):
    way: str
    mib: float
    seconds: float


def _resident_mib(field: str) -> float:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1024


def _run(name: str, way: str, budget: int | None) -> Point:
    toy = torch.nn.Conv2d(3, 8, 3)  # loads the libraries, whose memory is no part of the job
    if budget:
        snugfit.fit(toy, "64MiB")
    elif "compile" in way:
        toy.compile()
    toy(torch.randn(2, 3, 32, 32)).sum().backward()
    snugfit.release(toy)
    before = _resident_mib("VmRSS")

    job = JOBS[name]()
    if budget:
        snugfit.fit(job.model, budget * MiB, disk_budget=0 if "no disk" in way else None)
    elif "checkpoint" in way:
        job.checkpoint_each_block()
    elif "compile" in way:
        torch._functorch.config.activation_memory_budget = float(way.split()[1])
        job.model.compile()
    seconds = []
    for _ in range(STEPS):
        began = time.perf_counter()
        job.step()
        seconds.append(time.perf_counter() - began)
    return Point(way, _resident_mib("VmHWM") - before, min(seconds[1:]))


def measure(name: str, way: str, budget: int | None = None) -> Point:
    """In a process of its own."""
    environment = {"THP_MEM_ALLOC_ENABLE": "1"} if "huge pages" in way else {}
    spawn = multiprocessing.get_context("spawn")
    with mock.patch.dict(os.environ, environment), ProcessPoolExecutor(1, spawn) as pool:
        point = pool.submit(_run, name, way, budget).result()
    print(f"{name:9} {way:24} {point.mib:6.0f} MiB {point.seconds:6.1f} s", flush=True)
    return point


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
