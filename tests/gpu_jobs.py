"""Seeded random training jobs for a GPU, and a check that each holds its budget in reserved bytes.

    python tests/cuda_stub --dry tests/gpu_jobs.py 0 200            # runs seeds 0 to 199
    python tests/cuda_stub --dry tests/gpu_jobs.py 0 200 --least    # only their least budgets

It uses only snugfit's public names, so that it can compare the least budgets of two releases.
"""

import argparse
import gc
import json
import random
import time
import warnings
from dataclasses import dataclass
from itertools import pairwise

import cuda_stub
import torch
from heap import freeze_libraries
from torch import nn
from torch.nn import functional

import snugfit

MiB = 2**20
TIERS = {"host_budget": "12GiB", "disk_budget": 0}
OPTIMIZERS = {
    "SGD": lambda weights: torch.optim.SGD(weights, 0.1, momentum=0.9),
    "AdamW": torch.optim.AdamW,
    "AdamW, one by one": lambda weights: torch.optim.AdamW(weights, foreach=False),
}


def convolution(inputs, outputs, norm, stride=1):
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, 1), norm(outputs), nn.ReLU(True))


class Cnn(nn.Module):
    def __init__(self, draw, is_small):
        super().__init__()
        first = draw.choice([24, 40, 64, 96])
        widths = [first << stage for stage in range(draw.randint(2, 4))]
        pairs = pairwise([3, *widths])
        self.down = nn.ModuleList(convolution(*pair, nn.BatchNorm2d, 2) for pair in pairs)
        self.blocks = nn.ModuleList(convolution(width, width, nn.BatchNorm2d) for width in widths)
        self.head = nn.Linear(widths[-1], draw.choice([10, 1000, 21843]) // (1 + 9 * is_small))
        self.batch, self.size = draw.randint(2, 12), draw.randint(24, 48) * 16

    def inputs(self, size):
        return torch.empty(self.batch, 3, size, size, device="cuda")

    def forward(self, x):
        for down, block in zip(self.down, self.blocks, strict=True):
            x = down(x)
            x = x + block(x)
        return self.head(x.mean((2, 3))).logsumexp(1).mean()


class UNet(nn.Module):
    def __init__(self, draw, is_small):
        super().__init__()
        first, norm = draw.choice([16, 24, 48]), lambda width: nn.GroupNorm(4, width)
        first = min(first, 24) if is_small else first
        widths = [first << level for level in range(draw.randint(2, 4))]
        self.down = nn.ModuleList(convolution(*pair, norm) for pair in pairwise([3, *widths]))
        self.up = nn.ModuleList(convolution(a + b, b, norm) for a, b in pairwise(widths[::-1]))
        self.head = nn.Conv2d(first, 2, 1)
        self.batch, self.size = draw.randint(1, 3), draw.randint(32, 60) * 16

    def inputs(self, size):
        return torch.empty(self.batch, 3, size, size, device="cuda")

    def forward(self, x):
        skips = []
        for down in self.down:
            skips.append(x := down(functional.max_pool2d(x, 2) if skips else x))
        for up, skip in zip(self.up, skips[-2::-1], strict=True):
            x = up(torch.cat([functional.interpolate(x, size=skip.shape[2:]), skip], 1))
        return self.head(x).square().mean()


class Transformer(nn.Module):
    def __init__(self, draw, is_small):
        super().__init__()
        heads, words = draw.choice([6, 9, 12, 16, 20]), draw.choice([1000, 8191, 30522])
        words = min(words, 2000) if is_small else words
        width, dropout = 64 * heads, draw.choice([0.0, 0.1])
        self.embedding, self.head = nn.Embedding(words, width), nn.Linear(width, words)
        self.layers = nn.Sequential()
        for _ in range(draw.randint(2, 4)):
            sizes = width, heads, 4 * width, dropout, "gelu"
            self.layers.append(nn.TransformerEncoderLayer(*sizes, batch_first=True))
        self.batch, self.size = draw.randint(1, 6), draw.randint(16, 64) * 16

    def inputs(self, size):
        return torch.ones(self.batch, size, dtype=torch.long, device="cuda")

    def forward(self, tokens):
        logits = self.head(self.layers(self.embedding(tokens)))
        return functional.cross_entropy(logits.flatten(0, 1), tokens.flatten())


@dataclass
class Job:
    """The budget lies `share` of the way from the least to the plain peak."""

    seed: int

    def __post_init__(self):
        draw = random.Random(self.seed)
        self.kind = (Cnn, Transformer, UNet)[self.seed % 3]
        self.optimizer = draw.choice(list(OPTIMIZERS))
        self.autocast, self.moved_by_fit = draw.random() < 0.4, draw.random() < 0.3
        self.share = draw.choice([0, 0, 0.02, 0.05, 0.1, 0.2, 0.4, 0.7, 1])
        changes = draw.random() < 0.3
        self.scales = [1, *(draw.uniform(0.5, 1) if changes else 1 for _ in range(2)), 1]

    def build(self, device="cuda"):
        is_small = self.share < 0.05  # or there would be hundreds of tiles, and minutes of Python
        with torch.device("meta"):
            model = self.kind(random.Random(-self.seed - 1), is_small)
        if is_small:
            model.batch, model.size = min(model.batch, 2), model.size // 32 * 16
        model.to_empty(device=device)
        return model, OPTIMIZERS[self.optimizer](list(model.parameters()))

    def forward(self, model, scale=1):
        with torch.autocast("cuda", torch.bfloat16, enabled=self.autocast):
            # Through the class, since the budget would cover a method of the fitted model.
            return model(type(model).inputs(model, int(model.size * scale)))

    def step(self, model, optimizer, scale=1):
        optimizer.zero_grad()
        self.forward(model, scale).backward()
        optimizer.step()

    def plain_peak(self):
        model, optimizer = self.build()
        torch.cuda.reset_peak_memory_stats()
        for _ in range(2):
            self.step(model, optimizer)
        return torch.cuda.max_memory_allocated()

    def least(self):
        """Returns the budget that a refusal names."""
        model, optimizer = self.build()
        snugfit.fit(model, MiB, optimizer=optimizer, **TIERS)
        try:
            self.forward(model)
        except snugfit.BudgetError as error:
            return error.needed
        finally:
            snugfit.release(model)
        raise AssertionError("a megabyte was enough")

    def run(self, budget):
        """Returns the most that the card had given out, and the retries of the last step."""
        model, optimizer = self.build("cpu" if self.moved_by_fit else "cuda")
        snugfit.fit(model, budget, device="cuda", optimizer=optimizer, **TIERS)
        clear()
        for scale in self.scales:
            before = retries()
            self.step(model, optimizer, scale)
        peak = max(torch.cuda.max_memory_reserved(), cuda_stub.ACTIVE and cuda_stub.peak_bytes())
        paged = any(type(weight) is not nn.Parameter for weight in model.parameters())
        tiles = snugfit.report(model).tiles
        return {"reserved": peak, "retries": retries() - before, "tiles": tiles, "paged": paged}

    def check(self, may_retry=False):
        least = self.least()
        clear()
        plain = self.plain_peak()
        clear()
        budget = int(least + self.share * max(0, plain - least))
        found = {"least": least, "plain": plain, "budget": budget} | self.run(budget)
        return found | {
            "holds": found["reserved"] <= budget and (may_retry or not found["retries"])
        }


def retries():
    return torch.cuda.memory_stats()["num_alloc_retries"]


def clear():
    gc.collect(), gc.collect()  # a paged model lets go of its memory in a finalizer
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    if cuda_stub.ACTIVE:
        cuda_stub.reset_peak()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("first", type=int)
    parser.add_argument("end", type=int)
    parser.add_argument("--least", action="store_true")
    parser.add_argument("--allow-retries", action="store_true", help="for torch's own allocator")
    options, failures = parser.parse_args(), 0
    warnings.simplefilter("error", snugfit.BudgetWarning)
    # cuBLAS's workspaces come first, or a plain run would leave them in large, empty segments.
    weight = torch.ones(2, 2, device="cuda", requires_grad=True)
    (weight @ weight).sum().backward()
    del weight
    for job in map(Job, range(options.first, options.end)):
        clear()
        freeze_libraries()
        began = time.process_time()
        try:
            found = {"least": job.least()} if options.least else job.check(options.allow_retries)
        except (torch.OutOfMemoryError, snugfit.BudgetError, snugfit.BudgetWarning) as error:
            found = {"holds": False, "error": f"{type(error).__name__}: {error}"[:300]}
        failures += not found.get("holds", True)
        about = {"seed": job.seed, "kind": job.kind.__name__}
        print(
            json.dumps(about | found | {"seconds": round(time.process_time() - began)}), flush=True
        )
    raise SystemExit(failures and f"{failures} jobs failed")


if __name__ == "__main__":
    main()
