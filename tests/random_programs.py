"""Seeded random programs that mix torch ops with numpy aliases, `.data`, raw pointers, in-place
changes, generators and exceptions. Each runs plainly and fitted, and all that it sees is compared.

    PYTHONPATH=src python tests/random_programs.py FIRST_SEED END_SEED [--block]
"""

import copy
import ctypes
import random
import sys
import traceback
import warnings
from collections import Counter
from contextlib import ExitStack, contextmanager, nullcontext
from typing import NamedTuple
from unittest import mock

import numpy as np
import tiles
import torch
import torch.nn.functional as F
from heap import freeze_libraries
from tiles import assert_close, float64
from torch import nn
from twins import assert_same

import snugfit
from snugfit.checkpoint.streaming import is_paged
from snugfit.errors import UnsupportedError
from snugfit.planner.tiling import search
from snugfit.units import parse_bytes

MODES = "in memory", "tiled", "paged"
_SHAPES = {"in memory": (512, 32), "tiled": (24, 8), "paged": (4, 216)}
_LAYERS = 3
REFUSALS = UnsupportedError, snugfit.BudgetError


class OwnError(Exception):
    pass


class Shared(NamedTuple):
    tensor: torch.Tensor
    array: np.ndarray


def share(values, how):
    """Returns a tensor and an array on the same memory."""
    if how == "from_numpy":
        return Shared(torch.from_numpy(values), values)
    if how == "frombuffer":
        return Shared(torch.frombuffer(values, dtype=torch.float64).view(values.shape), values)
    if how == "from_dlpack":
        return Shared(torch.from_dlpack(values), values)
    if how == "slice":
        larger = np.concatenate([values, values], axis=-1)
        half = slice(values.shape[-1], None)
        return Shared(torch.from_numpy(larger)[..., half], larger[..., half])
    tensor = torch.tensor(values)
    return Shared(tensor, tensor.numpy() if how == "numpy" else np.from_dlpack(tensor))


WAYS_TO_SHARE = "from_numpy", "frombuffer", "from_dlpack", "slice", "numpy", "to_dlpack"


def at_address(address, like):
    return np.asarray((ctypes.c_double * like.numel()).from_address(address))


class RawSine(torch.autograd.Function):
    """Reads and writes through addresses, as a Triton kernel does."""

    @staticmethod
    def forward(context, x):
        x, y = x.contiguous(), x.new_empty(x.shape)
        np.sin(at_address(x.data_ptr(), x), out=at_address(y.data_ptr(), y))
        context.save_for_backward(x)
        return y

    @staticmethod
    def backward(context, gradient):
        (x,) = context.saved_tensors
        slope = x.new_empty(x.shape)
        np.cos(at_address(x.data_ptr(), x), out=at_address(slope.data_ptr(), slope))
        return gradient * slope


class Program(nn.Module):
    """Every choice comes from the seed, and none from the data. A method whose name starts with
    `inside_` is a statement of `forward`, and one with `between_` precedes the backward pass."""

    def __init__(self, seed, mode):
        super().__init__()
        self.rng, self.numbers = random.Random(seed), np.random.default_rng(seed)
        self.mode, self.shape = mode, _SHAPES[mode]
        width = self.shape[1]
        self.layers = nn.ModuleList(nn.Linear(width, width) for _ in range(_LAYERS))
        self.norm, self.generator = nn.BatchNorm1d(width), torch.Generator().manual_seed(seed)
        self.shared = [self.new_shared(shape) for shape in (self.shape, self.shape[1:])]
        self.register_buffer("frame", self.shared[0].tensor)
        self.scale = self.shared[1].tensor
        self.flat, self.arrays, self.seen, self.trace = None, [], [], []
        if self.rng.random() < 0.15:
            weights = [layer.weight for layer in self.layers]
            self.flat = nn.utils.parameters_to_vector(weights).detach()
            nn.utils.vector_to_parameters(self.flat, weights)
        if self.rng.random() < 0.3:
            self.between_alias_a_weight()

    def new_shared(self, shape):
        return share(self.numbers.uniform(-1, 1, shape), self.rng.choice(WAYS_TO_SHARE))

    def statement(self, prefix):
        name = self.rng.choice([name for name in vars(Program) if name.startswith(prefix)])
        self.trace.append(name)
        return getattr(self, name)

    def weight(self):
        layer = self.rng.choice(self.layers)
        return self.rng.choice([layer.weight, layer.bias])

    def noise_shape(self):
        """A tiled draw need not give plain PyTorch's numbers, so those stay small."""
        return self.shape[1:] if self.mode == "tiled" else self.shape

    def forward(self, x):
        h = self.skip = x - 0.5 if self.rng.random() < 0.5 else x
        self.views = []
        try:
            for layer in self.layers:
                h = self.rng.choice([torch.tanh, F.gelu, torch.sin])(layer(h))
                for _ in range(self.rng.randint(0, 2)):
                    h = self.statement("inside_")(h)
            return h * 1
        finally:
            self.skip = self.views = None

    def inside_residual(self, h):
        h, self.skip = h + self.skip.cos(), h
        return h

    def inside_batch_norm(self, h):
        return self.norm(h)

    def inside_teacher(self, h):
        with torch.no_grad():
            target = self.rng.choice(self.layers)(h).tanh()
        return h * target + h

    def inside_in_place(self, h):
        h = h.clone()
        h[:, ::2].mul_(0.5)
        return h.add_(0.1)

    def inside_read_shared(self, h):
        tensor = self.rng.choice(self.shared).tensor
        return h * tensor if self.rng.random() < 0.3 else h * (tensor + 1).sin()

    def inside_refill_and_read(self, h):
        tensor, array = self.rng.choice(self.shared)
        for _ in range(2):
            array[...] = self.numbers.uniform(-1, 1, array.shape)
            h = h * (tensor / 2).exp()
        return h

    def inside_write_shared(self, h):
        tensor, array = self.rng.choice(self.shared)
        tensor.data.lerp_(h.detach().tanh() if tensor.dim() == 2 else h.detach().tanh()[0], 0.5)
        return h + array.mean()

    def inside_view_as_array(self, h):
        export = self.rng.choice([torch.Tensor.numpy, np.from_dlpack])
        self.views.append(export(h.detach()))
        return h * np.cos(self.views[-1].mean())

    def inside_write_array(self, h):
        if arrays := self.views + self.arrays:
            self.rng.choice(arrays)[...] *= 0.9
        return h

    def inside_data_of_activation(self, h):
        other = h.sin()
        h.data.mul_(0.7)
        return h + other

    def inside_change_weight(self, h):
        self.weight().data.mul_(0.9)
        return h

    def inside_raw_kernel(self, h):
        return RawSine.apply(h)

    def inside_raw_write(self, h):
        h = h.contiguous() * 2
        other = h.cos()
        at_address(h.data_ptr(), h)[:] *= 0.5
        return h * other

    def inside_item(self, h):
        return h * (1 + h.detach().mean().item() ** 2)

    def inside_dropout(self, h):
        return h * F.dropout(torch.ones(self.noise_shape()), 0.2)

    def inside_own_generator(self, h):
        if self.rng.random() < 0.5:
            self.generator.manual_seed(self.rng.randrange(9))
        return h * torch.rand(self.noise_shape(), generator=self.generator)

    def inside_same_noise_twice(self, h):
        generator = self.rng.choice([torch.default_generator, self.generator])
        own = {"generator": generator} if generator is self.generator else {}
        h, state = h * torch.rand(self.noise_shape(), **own), generator.get_state()
        h = h + torch.randn(self.noise_shape(), **own) / 8
        generator.set_state(state)
        return h * torch.randn(self.noise_shape(), **own).cos()

    def inside_seed(self, h):
        with torch.random.fork_rng([]) if self.rng.random() < 0.5 else nullcontext():
            torch.default_generator.manual_seed(self.rng.randrange(9))
            return h * torch.rand(self.noise_shape())

    def inside_caught_error(self, h):
        try:
            return h @ torch.ones(3, 3)
        except RuntimeError:
            return h * 0.9

    def inside_raise(self, h):
        if (chance := self.rng.random()) < 0.3:
            raise OwnError
        if chance < 0.5 and h.requires_grad:
            h.register_hook(_raise)
        return h

    def between_refill(self):
        array = self.rng.choice([*self.shared, *self.inputs]).array
        array[...] = self.numbers.uniform(-1, 1, array.shape)

    def between_input_in_place(self):
        tensor = self.rng.choice(self.inputs).tensor
        with self.rng.choice([torch.no_grad, torch.inference_mode])():
            tensor.mul_(0.5)

    def between_data(self):
        self.weight().data.add_(0.01)

    def between_assign_data(self):
        weight = self.weight()
        weight.data = weight.data * 0.9

    def between_bias_in_place(self):
        with self.rng.choice([torch.no_grad, torch.inference_mode])():
            self.rng.choice(self.layers).bias.mul_(0.5)

    def between_alias_a_weight(self):
        export = self.rng.choice([torch.Tensor.numpy, np.from_dlpack])
        self.arrays.append(export(self.weight().detach()))

    def between_write_alias(self):
        if self.flat is not None:
            self.flat.mul_(0.95)
        if self.arrays:
            self.rng.choice(self.arrays)[...] *= 0.9

    def between_fused_step(self):
        weights = list(self.rng.choice(self.layers).parameters())
        for weight in weights:
            weight.grad = torch.full(weight.shape, 0.1)
        torch.optim.SGD(weights, lr=0.1, fused=True).step()

    def between_draw(self):
        self.seen.append(torch.rand(2))

    def between_inference(self):
        with torch.no_grad():
            self.seen.append(self(self.new_input()).clone())

    def new_input(self):
        self.inputs.append(self.new_shared(self.shape))
        if self.rng.random() < 0.4:  # torch's own memory, which may have no version counter
            with torch.inference_mode(self.rng.random() < 0.3):
                self.inputs[-1] = self.inputs[-1]._replace(tensor=self.inputs[-1].tensor.clone())
        return self.inputs[-1].tensor

    def step(self, optimizer):
        self.inputs = []
        outputs = [self(self.new_input()) for _ in range(1 + (self.rng.random() < 0.2))]
        loss = sum(output.cos().mean() for output in outputs)
        self.seen.append(loss.detach().clone())
        del outputs
        for again in [True] * (self.rng.random() < 0.15) + [False]:
            for _ in range(self.rng.randint(0, 2)):
                self.statement("between_")()
            self.trace.append("backward")
            loss.backward(retain_graph=again)
        self.seen.append([p.grad if p.grad is None else p.grad.clone() for p in self.parameters()])
        optimizer.step()

    @contextmanager
    def noting_plain_errors(self):
        """Counts an error that plain PyTorch raises too as a result, and goes on."""
        try:
            yield
        except REFUSALS:
            raise
        except (OwnError, RuntimeError) as error:
            if not is_of_plain_pytorch(error):
                raise
            self.seen.append(type(error).__name__)

    def run(self, fit):
        """Returns all that it has seen."""
        optimizer = torch.optim.SGD(self.parameters(), lr=0.1)
        fit(self, optimizer)
        for _ in range(1 + (self.rng.random() < 0.3)):
            optimizer.zero_grad()
            self.trace.append("step")
            with self.noting_plain_errors():
                self.step(optimizer)
        arrays = [*self.arrays, *(array for _, array in self.shared)]
        states = torch.get_rng_state(), self.generator.get_state()
        weights = [tensor.clone() for tensor in self.state_dict().values()]
        flat = [] if self.flat is None else [self.flat.clone()]
        return self.seen, weights, flat, [torch.tensor(a) for a in copy.deepcopy(arrays)], states


_OF_PLAIN_PYTORCH = "OwnError", "modified by an inplace", "modified inplace", "nference tensor"


def is_of_plain_pytorch(error):
    return any(word in repr(error) for word in _OF_PLAIN_PYTORCH)


def _raise(_):
    raise OwnError


def options_for(seed, mode):
    """Budgets are well under the plain peak, which is some 20 to 40 activations."""
    rng = random.Random(seed + 0.5)
    if mode == "tiled":
        return {"budget": "256MiB"}  # `random_tiles` tiles whatever the budget
    if mode == "paged":
        return {"budget": rng.choice(["1.9MiB", "2.2MiB"]), "methods": ["offload", "recompute"]}
    methods = rng.choice([["offload"], ["recompute"], ["offload", "recompute"]])
    activation = 8 * _SHAPES[mode][0] * _SHAPES[mode][1]
    is_least = methods == ["recompute"] or rng.random() < 0.3
    budget = "min" if is_least else rng.randint(11, 14) * activation
    return {"budget": budget, "methods": methods, "write_price": rng.choice([0.02, 1000])}


@contextmanager
def few_random_tiles(seed):
    """The first plan is as random as any, so the search stops there."""
    with (
        mock.patch.object(tiles, "MOST_TILES", 4),
        mock.patch.object(search._Search, "spent", 1e-9),
        tiles.random_tiles(seed),
    ):
        yield


class Outcome(NamedTuple):
    refusal: str | None
    was_planned: bool  # something was recomputed, offloaded, tiled or paged
    went_over: bool


def check(seed, in_a_block=False):
    """Raises unless the fitted program sees what the plain one does, or is refused by name.

    `in_a_block`, its `forward` is tensor code like the rest of it.
    """
    mode, planned, scopes = MODES[seed % len(MODES)], [], []

    def fit(model, optimizer):
        options = options_for(seed, mode)
        if in_a_block:
            model._compiled_call_impl = model.forward
            size = options.pop("budget")
            if size != "min":  # the program's own tensors count too
                size = int(2.3 * (parse_bytes(size) if isinstance(size, str) else size))
            scopes.append(stack.enter_context(snugfit.budget(size, **options)))
        else:
            snugfit.fit(model, optimizer=optimizer, **options)
            model.register_forward_hook(lambda *_: planned.append(_is_planned(model)))

    with float64(), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", snugfit.BudgetWarning)
        torch.manual_seed(seed)
        want = Program(seed, mode).run(lambda *_: None)
        torch.manual_seed(seed)
        program, refusal = Program(seed, mode), None
        try:
            with few_random_tiles(seed) if mode == "tiled" else nullcontext(), ExitStack() as stack:
                got = program.run(fit)
            (assert_close if mode == "tiled" else assert_same)(got, want)
        except REFUSALS as error:
            refusal = str(error)
        except Exception as error:
            error.add_note(f"Seed {seed}, {mode}, {options_for(seed, mode)}: {program.trace}")
            raise
        finally:
            planned += map(_has_saved_memory, scopes or [program])
            snugfit.release(program)
    went_over = any(issubclass(it.category, snugfit.BudgetWarning) for it in caught)
    return Outcome(refusal, any(planned), went_over)


def _is_planned(model):
    return any(map(is_paged, model.parameters())) or _has_saved_memory(model)


def _has_saved_memory(model):
    try:
        report = snugfit.report(model)
    except RuntimeError:  # every step has ended in an exception
        return False
    return bool(report.ops_recomputed or report.bytes_offloaded or report.tiles > 1)


def main(first, end, in_a_block=False):
    counts = Counter()
    freeze_libraries()
    for seed in range(first, end):
        try:
            outcome = check(seed, in_a_block)
        except Exception as error:
            counts["wrong"] += 1
            lines = traceback.format_exception(error, limit=-3)
            print(f"WRONG {seed}: {''.join(lines)}", flush=True)
            continue
        counts.update({"refused" if outcome.refusal else "as plain": 1})
        counts.update(planned=outcome.was_planned, over_budget=outcome.went_over)
        if outcome.refusal or outcome.went_over:
            said = outcome.refusal or "over the budget"
            print(f"{seed}, {MODES[seed % len(MODES)]}: {said[:120]!r}", flush=True)
    print(f"seeds {first} to {end}: {dict(counts)}")
    return bool(counts["wrong"] or 20 * counts["refused"] > end - first)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:3]), "--block" in sys.argv))
