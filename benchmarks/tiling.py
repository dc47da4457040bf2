"""Tiled steps beside plain ones, and the plan for a gigapixel slide. Needs Linux.

Usage: python -m benchmarks.tiling [JOB | slide ...]
"""

import sys
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch

import snugfit
from benchmarks import large_jobs
from benchmarks.large_jobs import LargeJob, dynunet, resnet
from benchmarks.measuring import MiB, Point, baseline, isolated, point, shown
from benchmarks.models import ResNet50


class Case(NamedTuple):
    build: Callable[[], LargeJob]
    budget: int  # MiB
    disk_budget: int | None = None
    plain: Callable[[], LargeJob] | None = None  # if plain PyTorch cannot run the job itself


CASES = {
    "resnet50": Case(resnet, 512),
    "frozen": Case(partial(resnet, frozen=True), 1024, disk_budget=0),
    "resnet50-4096": Case(partial(resnet, 4096, lazy=True), 1024, plain=resnet),
    "efficientnet": Case(large_jobs.efficientnet, 384),
    "unet": Case(large_jobs.unet, 384),
    "dynunet": Case(partial(dynunet, 160, torch.bfloat16), 384),
    "dynunet-f64": Case(partial(dynunet, 80, torch.float64), 384),
    "llama": Case(large_jobs.llama, 768),
}


def fitted(case: Case) -> Point:
    before, job = baseline(partial(snugfit.fit, budget="64MiB")), case.build()
    snugfit.fit(job.model, case.budget * MiB, criterion=job.criterion, disk_budget=case.disk_budget)
    found = point(f"snugfit in {case.budget} MiB", job.step, before)
    report = snugfit.report(job.model)
    print(f"{'':13} up to {report.tiles} tiles, {report.bytes_offloaded / 2**30:.1f} GiB written")
    return found


def _plain(case: Case) -> Point:
    before = baseline()
    return point("plain", (case.plain or case.build)().step, before)


def compare(name: str) -> None:
    ours, plain = (shown(name, isolated(run, CASES[name])) for run in (fitted, _plain))
    print(f"{name}: {ours.seconds / plain.seconds:.2f}x in {ours.mib / plain.mib:.1%} of the peak")


def slide(side: int = 80_000) -> None:
    with torch.device("meta"):
        model, inputs = ResNet50(), (torch.empty(1, 3, side, side), torch.ones(1, dtype=torch.long))
    began = time.perf_counter()
    plan = snugfit.plan(model, inputs, budget="8GiB", disk_budget="16TiB")
    print(f"slide: {side} x {side} is planned in {time.perf_counter() - began:.1f} s\n{plan}")


if __name__ == "__main__":
    for name in sys.argv[1:] or [*CASES, "slide"]:
        slide() if name == "slide" else compare(name)
