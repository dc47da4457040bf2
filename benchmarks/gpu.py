"""On a GPU: snugfit beside plain PyTorch and checkpointing, and `snugfit.plan` beside both.

Usage: python -m benchmarks.gpu (resnet50 | gpt2 | adamw | compiled | triton | qlora) [--quick]

It fails if a step goes over its budget or its results are not plain PyTorch's, or if the plain peak
is predicted far off. Times have no target. Nor has a fitted peak below its budget, since `fit` may
choose another plan than `plan` did.
"""

import argparse
import gc
import math
import sys
import time
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch

import snugfit
from benchmarks.models import GPT2, Job, gpt2, resnet50

GiB = 2**30
STUB = sys.modules.get("cuda_stub")  # which imports itself along with torch
# The dry stub's host memory is never touched, but its disk would be written.
TIERS = {"host_budget": "64GiB", "disk_budget": 0} if STUB else {}
MOST_PEAK_ERROR = 0.10
# Of the loss and the gradient's norm. Tiles round differently, and draw other dropout masks.
WHOLE_TOLERANCE, TILED_TOLERANCE = 1e-3, 5e-2


class Case(NamedTuple):
    build: Callable[[], Job]
    divisors: tuple[int, ...] = (2, 4, 8)  # of the plain peak
    has_adamw: bool = False
    steps: int = 6  # a plan is tuned in the first four
    needs: str | None = None  # a package with kernels of its own, which the stub cannot run


class Figures(NamedTuple):
    reserved: int
    allocated: int
    seconds: float  # of the best step
    results: tuple[float, float]  # the last loss, and the norm of its gradient


def on_card(build: Callable[..., Job], *sizes: int) -> Job:
    with torch.device("cuda"):
        return build(*sizes)


def shallow_gpt2() -> Job:
    return Job(GPT2(depth=2), (torch.randint(50257, (8, 1024)),))


def wide_gpt2(depth: int) -> Job:
    """Built on the host, as a model that is too large for its card would be."""
    return Job(GPT2(depth, width=1536), (torch.randint(50257, (2, 1024)).cuda(),))


def compiled_gpt2() -> Job:
    job = on_card(gpt2, 8)
    for block in job.model.blocks:
        block.forward = torch.compile(block.forward)
    return job


def gpt2_with_triton() -> Job:
    from benchmarks.triton_silu import SiLU

    job = on_card(gpt2, 8)
    for block in job.model.blocks:
        block.mlp[2] = SiLU()
    return job


class Adapted(torch.nn.Module):
    """A frozen layer in 4 bits, beside a trained one of low rank."""

    def __init__(self, layer: torch.nn.Linear, rank: int = 16) -> None:
        from bitsandbytes.nn import Linear4bit

        super().__init__()
        self.base = Linear4bit(layer.in_features, layer.out_features, quant_type="nf4")
        self.base.load_state_dict(layer.state_dict())
        self.base.requires_grad_(False)
        self.down = torch.nn.Linear(layer.in_features, rank, bias=False)
        self.up = torch.nn.Linear(rank, layer.out_features, bias=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.base(x) + self.up(self.down(x))


def gpt2_with_qlora() -> Job:
    model, (tokens,) = gpt2(8)
    for parent in list(model.requires_grad_(False).modules()):
        for name, layer in parent.named_children():
            if isinstance(layer, torch.nn.Linear):
                setattr(parent, name, Adapted(layer))
    return Job(model.cuda(), (tokens.cuda(),))


CASES = {
    "compiled": Case(compiled_gpt2, divisors=(), needs="triton"),
    "triton": Case(gpt2_with_triton, divisors=(), needs="triton"),
    "qlora": Case(gpt2_with_qlora, divisors=(), needs="bitsandbytes"),
    "resnet50": Case(partial(on_card, resnet50, 1)),
    "gpt2": Case(partial(on_card, gpt2, 8)),
    "adamw": Case(partial(wide_gpt2, 16), divisors=(4,), has_adamw=True),
}
QUICK = {
    "gpt2": Case(partial(on_card, shallow_gpt2), divisors=(4,), steps=2),
    "adamw": Case(partial(wide_gpt2, 2), divisors=(2,), has_adamw=True, steps=2),
}


def start(case: Case) -> tuple[Job, Any]:
    """A new model and its optimizer, on a card that holds nothing else."""
    gc.collect()
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
    torch.manual_seed(0)
    job = case.build()
    return job, torch.optim.AdamW(job.model.parameters(), 1e-5) if case.has_adamw else None


def train(job: Job, optimizer: Any, steps: int) -> Figures:
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    if STUB:
        STUB.reset_peak()
    seconds = []
    for _ in range(steps):
        began = time.perf_counter()
        job.model.zero_grad()
        (loss := job.model(*job.inputs)).backward()
        if optimizer:
            optimizer.step()
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - began)
    reserved = max(torch.cuda.max_memory_reserved(), STUB.peak_bytes() if STUB else 0)
    allocated = torch.cuda.max_memory_allocated()
    trained = (weight for weight in job.model.parameters() if weight.requires_grad)
    norm = math.hypot(*(weight.grad.norm().item() for weight in trained))
    return Figures(reserved, allocated, min(seconds), (loss.item(), norm))


def unfitted(case: Case, checkpoints: bool) -> Figures:
    job, optimizer = start(case)
    job.model.cuda()
    if checkpoints:
        job.checkpoint_each_block()
    return train(job, optimizer, case.steps)


def fitted(case: Case, budget: int) -> tuple[Figures, Any, Any]:
    """Also gives its report, and what `snugfit.plan` said beforehand."""
    job, optimizer = start(case)
    options = {"device": "cuda", "optimizer": optimizer, **TIERS}
    predict = partial(snugfit.plan, job.model, job.inputs, budget=budget, **options)
    analysis = None if case.needs else predict()  # it does not see into such kernels
    snugfit.fit(job.model, budget, **options)
    return train(job, optimizer, case.steps), snugfit.report(job.model), analysis


def show(way: str, text: str) -> None:
    print(f"  {way:<14}{text}", flush=True)


def beside(figures: Figures, plain: Figures) -> str:
    slowdown = figures.seconds / plain.seconds
    return f"{figures.reserved / GiB:6.2f} GiB reserved {figures.seconds:7.3f} s {slowdown:5.2f}x"


def show_prediction(way: str, peak: int, seconds: float, measured: Figures) -> None:
    errors = f"{peak / measured.allocated - 1:+.1%} and {seconds / measured.seconds - 1:+.0%}"
    show("  predicted", f"{peak / GiB:6.2f} GiB allocated {seconds:6.3f} s: {errors} for {way}")


def check_budget(case: Case, way: str, budget: int, plain: Figures, is_first: bool) -> list[str]:
    """Prints the rows for one budget, and returns what went wrong in it."""
    try:
        figures, report, analysis = fitted(case, budget)
    except (snugfit.BudgetError, torch.OutOfMemoryError) as error:
        show(way, f"{type(error).__name__}: {error}")
        return [f"{way} did not run"]
    show(way, f"{beside(figures, plain)}  budget {budget / GiB:.2f} GiB, {report.tiles} tiles")
    misses = [f"{way} went over its budget"] * (figures.reserved > budget)
    if not STUB:  # which computes nothing at these sizes
        errors = [abs(a / b - 1) for a, b in zip(figures.results, plain.results, strict=True)]
        show("  difference", "{:.1e} in the loss, {:.1e} in the gradient's norm".format(*errors))
        tolerance = TILED_TOLERANCE if report.tiles > 1 else WHOLE_TOLERANCE
        misses += [f"{way} gave other results"] * (not all(e <= tolerance for e in errors))
    if not analysis:
        return misses
    show_prediction(way, analysis.planned_peak, analysis.step_seconds, figures)
    if is_first:
        show_prediction("plain", analysis.plain_peak, analysis.plain_step_seconds, plain)
        if abs(analysis.plain_peak / plain.allocated - 1) > MOST_PEAK_ERROR:
            misses.append("the plain peak was predicted far off")
    return misses


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("job", choices=CASES)
    parser.add_argument("--quick", action="store_true", help="fewer layers and steps")
    asked = parser.parse_args()
    case = (CASES | QUICK if asked.quick else CASES)[asked.job]
    if case.needs and (STUB or not find_spec(case.needs)):
        why = "the stub cannot run its kernels" if STUB else f"{case.needs} is not installed"
        print(f"{asked.job} is skipped: {why}")
        return
    print(f"{asked.job} on {torch.cuda.get_device_name()}, torch {torch.__version__}", flush=True)
    plain = unfitted(case, checkpoints=False)
    show("plain", beside(plain, plain))
    show("checkpointing", beside(checkpointing := unfitted(case, checkpoints=True), plain))
    budgets = {"snugfit, same": checkpointing.reserved} if not case.has_adamw else {}
    budgets |= {f"snugfit 1/{divisor}": plain.reserved // divisor for divisor in case.divisors}
    rows = enumerate(budgets.items())
    if misses := [miss for at, row in rows for miss in check_budget(case, *row, plain, not at)]:
        sys.exit("\n".join(f"MISSED: {miss}" for miss in misses))


if __name__ == "__main__":
    main()
