"""Measures a job from outside, in a process of its own. Needs Linux."""

import ctypes
import multiprocessing
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch

import snugfit

MiB = 2**20
STEPS = 3


class Point(NamedTuple):
    way: str
    mib: float
    seconds: float


def resident_mib(field: str) -> float:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1024


def baseline(prepare: Callable[[torch.nn.Module], object] = id) -> float:
    """Resident MiB once a toy step has loaded the libraries, which are no part of a job."""
    toy = torch.nn.Conv2d(3, 8, 3)
    prepare(toy)
    toy(torch.randn(2, 3, 32, 32)).sum().backward()
    snugfit.release(toy)
    ctypes.CDLL(None).malloc_trim(0)
    return resident_mib("VmRSS")


def point(way: str, step: Callable[[], object], before: float, steps: int = STEPS) -> Point:
    """The peak above `before`, and the best step after the first."""
    seconds = []
    for _ in range(steps):
        began = time.perf_counter()
        step()
        seconds.append(time.perf_counter() - began)
    return Point(way, resident_mib("VmHWM") - before, min(seconds[1:]))


def isolated(function: Callable[..., Any], *args: object) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def shown(name: str, found: Point) -> Point:
    print(f"{name:13} {found.way:24} {found.mib:6.0f} MiB {found.seconds:6.1f} s", flush=True)
    return found
