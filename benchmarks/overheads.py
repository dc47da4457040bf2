"""What snugfit itself costs: planning, new shapes, and a model that needs no help.

Usage: python -m benchmarks.overheads [planning | fits | shapes ...]
"""

import copy
import random
import sys
import time
from collections.abc import Callable
from statistics import median

import torch

import snugfit
from benchmarks.models import GPT2, Job, gpt2, resnet50


def timed(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def planning() -> None:
    """Capture, search and proof, for a GPT-2 made deeper until it has enough ops."""

    def plan(depth: int) -> None:
        with torch.device("meta"):
            model, tokens = GPT2(depth, width=128), torch.zeros(8, 512, dtype=torch.long)
        began = time.perf_counter()
        plan = snugfit.plan(model, tokens, budget=(2700 + 16 * depth) * 2**20)
        print(
            f"planning: {len(plan.graph.ops)} ops in {time.perf_counter() - began:.1f} s, to "
            f"{plan.planned_peak / plan.plain_peak:.0%} of the plain peak"
        )

    snugfit.plan(torch.nn.Linear(2, 2), torch.ones(2))  # loads the libraries
    for depth in 70, 700:
        plan(depth)


def fits() -> None:
    for name, job in ("resnet50", resnet50(4, 224)), ("gpt2", gpt2(2, 128)):
        fitted = Job(snugfit.fit(copy.deepcopy(job.model), "4GiB"), job.inputs)
        for warming in (job, fitted) * 2:
            warming.step()
        ratios = []
        for pair in range(20):
            order = [job, fitted][:: -1 if pair % 2 else 1]
            seconds = {id(one): timed(one.step) for one in order}
            ratios.append(seconds[id(fitted)] / seconds[id(job)])
        print(f"fits: {name} takes {median(ratios):.3f}x plain, as the median of 20 pairs")
        snugfit.release(fitted.model)


def shapes() -> None:
    """200 lengths, of which every fourth runs twice: new, and then known."""
    model, tight = snugfit.fit(GPT2(), "1.5GiB"), []

    def accumulate(length: int) -> float:
        # The gradients stay in memory, so that most lengths need a plan that evicts.
        return timed(lambda: model(torch.randint(50257, (1, length))).backward())

    new, known = [], []
    for step, length in enumerate(random.Random(0).sample(range(250, 450), 200), 1):
        seconds, report = accumulate(length), snugfit.report(model)
        tight.append(report.plain_peak > report.budget)
        if step % 4 == 0:
            new.append(seconds)
            known.append(accumulate(length))
    print(
        f"shapes: a new length takes {sum(new) / sum(known):.3f}x a known one "
        f"({median(known):.2f} s); {sum(tight)} of 200 would not have fitted"
    )


if __name__ == "__main__":
    benchmarks = {benchmark.__name__: benchmark for benchmark in (planning, fits, shapes)}
    for name in sys.argv[1:] or benchmarks:
        benchmarks[name]()
