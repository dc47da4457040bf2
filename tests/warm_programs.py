"""Seeded random programs that repeat one step until it is warm, and then change its path, its
shapes or its hooks at some point in the middle. Each is compared with plain PyTorch.

    PYTHONPATH=src python tests/warm_programs.py FIRST_SEED END_SEED [WAY ...]
"""

import random
import sys
import traceback
import warnings
from collections import Counter
from contextlib import nullcontext
from unittest import mock

import random_programs
import torch
from heap import freeze_libraries
from random_programs import REFUSALS, Program, few_random_tiles
from tiles import assert_close, float64
from traces import watched_traces, without_compiler
from twins import assert_same

import snugfit
from snugfit.engine.step_cache import StepCache

ROWS, WIDTH = 512, 32
# With no C++, a call that is not tiled or paged runs on its cached plan too.
WAYS = "native", "in memory", "tiled", "paged", "many calls"
_USUAL = [
    *("residual", "batch_norm", "teacher", "in_place", "read_shared", "data_of_activation"),
    *("dropout", "dropout", "own_generator"),
]
_CHANGES = ["inside"] * 4 + ["between"] * 3 + ["rows", "hook", "backward", "backward"]


class WarmProgram(Program):
    def __init__(self, seed, mode, calls):
        super().__init__(seed, mode)
        self.rows, self.calls = self.shape[0], calls
        self.seeds, self.kept = [seed], []  # in lists, so that they are no part of a call's kind
        self.plan = random.Random(seed + 0.25)
        self.countdown = [None]

    def statement(self, prefix):
        """Once the countdown ends, any statement may come, and with other choices."""
        if self.countdown[0] == 0:
            self.rng = random.Random(self.plan.random())
        if self.countdown[0] is not None:
            self.countdown[0] -= 1
        if prefix == "between_" or (self.countdown[0] or 0) < 0:
            return super().statement(prefix)
        self.trace.append(name := f"inside_{self.rng.choice(_USUAL)}")
        return getattr(self, name)

    def inside_read_shared(self, h):
        tensor = self.rng.choice(self.shared).tensor
        return h * ((tensor[: len(h)] if tensor.dim() == 2 else tensor) + 1).sin()

    def add_hook(self):
        """Its module's hooks stay as many, so only the step itself can tell."""
        layer, kind = self.plan.choice(self.layers), self.plan.randrange(4)

        def hook(output):
            if kind == 0:
                self.kept.append(output)
            elif kind == 1 and output.requires_grad:
                output.register_hook(lambda gradient: gradient * 0.5)
            elif kind == 2 and output.requires_grad:
                output.register_hook(lambda _: self.seen.append(_read(layer.weight)))
            return output.cos() if kind == 3 else output

        self.hooks[layer] = hook

    def _backward(self, output, how):
        loss = output.cos().mean()
        self.seen.append(loss.detach().clone())
        if how == 1:
            loss.backward(retain_graph=True)
        if how == 2:
            self.seen.append(torch.autograd.grad(loss, [self.layers[-1].weight]))
        elif how == 3:
            output.register_hook(lambda _: self.between_data())
            loss.backward()
        elif how != 4:  # or the graph is dropped
            loss.backward()

    def _one_step(self, change):
        self.rng, self.inputs, self.hooks = random.Random(self.seeds[0]), [], {}
        self.countdown[0] = self.plan.randrange(4) if change == "inside" else None
        fewer = self.plan.randint(-(-2 * self.rows // 3), self.rows)
        self.shape = (fewer if change == "rows" else self.rows), self.shape[1]
        if change == "hook":
            self.add_hook()
        output, moment = 0, self.plan.randrange(self.calls)
        for call in range(self.calls):
            self.rng = random.Random(self.seeds[0])
            output = output + self(self.new_input())
            self.rng = random.Random(self.plan.random())
            for _ in range(self.plan.randint(1, 2) * (change == "between" and call == moment)):
                self.statement("between_")()
        self._backward(output, self.plan.randint(1, 4) if change == "backward" else 0)
        self.seen.append([tensor.detach().clone() for tensor in self.kept])
        self.seen.append([p.grad if p.grad is None else p.grad.clone() for p in self.parameters()])

    def run(self, fit):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.1)
        for layer in self.layers:
            layer.register_forward_hook(lambda it, _, out: self.hooks.get(it, lambda x: x)(out))
        fit(self, optimizer)
        changes = self.plan.choices(_CHANGES, k=2)
        for change in None, None, None, changes[0], None, changes[1], None:
            optimizer.zero_grad()
            self.kept.clear()
            self.trace.append(f"step with {change}")
            with self.noting_plain_errors():
                self._one_step(change)
                optimizer.step()
        states = torch.get_rng_state(), self.generator.get_state()
        return self.seen, [tensor.clone() for tensor in self.state_dict().values()], states


def _read(weight):
    return torch.tensor(float(weight.detach().sum()))


def options_for(seed, way):
    if way in ("tiled", "paged"):
        return random_programs.options_for(seed, way)
    rng = random.Random(seed + 0.5)
    methods = rng.choice([["offload"], ["offload", "recompute"], ["offload", "recompute"]])
    budget = (rng.randint(11, 12) + 16 * (way == "many calls")) * 8 * ROWS * WIDTH
    return {"budget": budget, "methods": methods, "write_price": rng.choice([0.02, 1000, 1000])}


def check(seed, way="native"):
    """Raises unless the fitted program sees what the plain one does. Counts what has happened."""

    def fit(model, optimizer):
        snugfit.fit(model, optimizer=optimizer, **options_for(seed, way))

    shapes = way if way in random_programs.MODES else "in memory"
    settings = seed, shapes, 6 if way == "many calls" else 1
    with (
        float64(),
        nullcontext() if way == "native" else without_compiler(),
        warnings.catch_warnings(record=True) as caught,
        watched_traces() as traces,
        mock.patch.object(StepCache, "learn"),  # so a step that fits as it is follows a trace too
    ):
        warnings.simplefilter("always", snugfit.BudgetWarning)
        torch.manual_seed(seed)
        want = WarmProgram(*settings).run(lambda *_: None)
        torch.manual_seed(seed)
        program, counts = WarmProgram(*settings), Counter()
        try:
            with few_random_tiles(seed) if way == "tiled" else nullcontext():
                got = program.run(fit)
            (assert_close if way == "tiled" else assert_same)(got, want)
        except REFUSALS as error:
            counts["refused"] += 1
            print(f"{seed}, {way}: {str(error)[:120]!r}", flush=True)
        except Exception as error:
            error.add_note(
                f"Seed {seed}, {way}, {options_for(seed, way)}: {program.trace}, {traces}"
            )
            raise
        finally:
            snugfit.release(program)
    if any(issubclass(it.category, snugfit.BudgetWarning) for it in caught):
        counts["over the budget"] += 1
        print(f"{seed}, {way}: over the budget, {traces}", flush=True)
    return counts + Counter(followed=traces.followed, left=len(traces.left), **traces.speculations)


def main(first, end, ways):
    counts = Counter()
    freeze_libraries()
    for seed in range(first, end):
        try:
            counts += check(seed, ways[seed % len(ways)])
        except Exception as error:
            counts["wrong"] += 1
            print(f"WRONG {seed}: {''.join(traceback.format_exception(error, limit=-4))}")
    print(f"seeds {first} to {end}: {dict(counts)}")
    return bool(counts["wrong"] or counts["over the budget"])


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:3]), sys.argv[3:] or WAYS))
