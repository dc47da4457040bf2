"""Lets some heads of a fused attention draw the dropout mask that the whole call would give them.

Flash and memory-efficient attention draw each head's mask from a stretch of the Philox stream of
its own, so a call for later heads only has to start further on. No API promises that. It is tried
once on each device, and a kernel that draws otherwise runs whole.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache, partial
from math import prod
from typing import Any

import torch
from torch import Tensor

from snugfit._torch import settings
from snugfit.backends import backend_for
from snugfit.capture import cuda_emulation, randomness
from snugfit.capture.kernel import Kernel
from snugfit.capture.rules.hashed_draws import signed
from snugfit.capture.rules.lowering import Lowering, WholeError
from snugfit.capture.values import Value

STEP = 4  # a generator's offset is a multiple of this
_FLASH_DRAWS = 32
_TRIED = {f"_scaled_dot_product_{kind}_attention": kind for kind in ("flash", "efficient")}
_TRIAL_SEED = 1
_TRIAL = 2, 2, 16, 16  # batch, heads, queries and keys


def draws_per_head(cut: Lowering, kind: str) -> int:
    """Returns by how much the offset moves from one head to the next."""
    query, key = cut.args.query.layout, cut.args.key.layout
    if kind == "cudnn" or not (
        cuda_emulation.is_on() or _draws_by_head(kind, query.dtype, query.device)
    ):
        raise WholeError
    return _draws(kind, query.shape[2], key.shape[2])


def reserve(
    cut: Lowering, seeds: Sequence[Value], draws: int
) -> Callable[[list[Tensor], int], AbstractContextManager[None]]:
    """Adds a kernel that moves the generator on as the whole op would, and makes its `seeds`.

    Returns a context manager of those and of a head's number, in which to run a tile.
    """
    kernel, total = cut.kernel, draws * prod(cut.args.query.layout.shape[:2])
    generator, start = kernel.generator, list[int]()  # on the host, so that no tile has to wait
    assert generator

    def draw() -> list[Tensor | None]:
        shared = generator.graphsafe_get_state()
        start[:] = signed(shared.initial_seed()), shared.get_offset()
        shared.set_offset(start[1] + total)
        state = torch.empty(2, dtype=torch.int64, device=seeds[0].layout.device)
        for element, number in zip(state, start, strict=True):
            element.fill_(number)
        return [state.view(torch.uint64), None] if seeds[0].layout.shape else [*state]

    def drawing(state: list[Tensor], head: int) -> AbstractContextManager[None]:
        if not start:  # the op has already run whole
            start[:] = _numbers(state)
        return _drawing_at(generator, start[0], start[1] + head * draws)

    cut.whole(draw, seeds, operator=kernel.operator, generator=generator, draw=kernel.draw)
    return drawing


def idling(cut: Lowering, kind: str) -> Callable[[], AbstractContextManager[None]]:
    """Returns a context manager for tiles without dropout, which leaves the generator alone.

    If the kernel moves it even then, this adds a kernel that does so once, whatever the tiles.
    """
    kernel, query = cut.kernel, cut.args.query.layout
    if not (generator := kernel.generator) or kind == "cudnn" or cuda_emulation.is_on():
        return nullcontext
    if not (count := _idle_draws(kind, query.dtype, query.device)):
        return nullcontext

    def draw() -> None:
        shared = generator.graphsafe_get_state()
        shared.set_offset(shared.get_offset() + count)

    random = {"operator": kernel.operator, "generator": generator, "draw": kernel.draw}
    cut.whole(draw, [cut.temporary((), torch.bool)], **random)
    return partial(_drawing_at, generator, 0, 0)


def moves_generator(kernel: Kernel) -> bool:
    """Returns False for a kernel of any kind that is known to leave its generator as it is."""
    if not (kernel.generator and kernel.is_attention_without_dropout):
        return bool(kernel.generator)
    is_backward = kernel.operator.name.endswith("_backward")  # it gets its forward op's seed
    if is_backward or kernel.generator.device.type == "cpu" or cuda_emulation.is_on():
        return False
    kind, query = _TRIED.get(kernel.operator.name), kernel.args[0].layout
    return not kind or bool(_idle_draws(kind, query.dtype, query.device))


def advanced(state: list[Tensor], count: int) -> list[Tensor]:
    """Returns the seed and offset for a backward op. Flash attention has both in the first."""
    seed, offset = state
    if not count:
        return state
    if not seed.dim():
        return [seed, offset + count]
    both = seed.view(torch.int64).clone()
    both[1].add_(count)
    return [both.view(seed.dtype), offset]


def _draws(kind: str, queries: int, keys: int) -> int:
    return _FLASH_DRAWS if kind == "flash" else queries * keys


def _numbers(state: Sequence[Tensor]) -> list[int]:
    return [n for tensor in state for n in tensor.reshape(-1).view(torch.int64).tolist()][:2]


@contextmanager
def _drawing_at(generator: torch.Generator, seed: int, offset: int) -> Iterator[None]:
    """Lends the default generator another state, since these ops take no generator."""
    own = torch.Generator(generator.device)
    own.manual_seed(seed)
    own.set_offset(offset)
    with randomness.lock:
        users = randomness.get_state(generator)
        randomness.set_state(generator, randomness.get_state(own))
        try:
            yield
        finally:
            randomness.set_state(generator, users)


@cache
def _draws_by_head(kind: str, dtype: torch.dtype, device: torch.device) -> bool:
    """Returns whether the kernel draws as `_draws` says."""
    heads, draws, first = prod(_TRIAL[:2]), _draws(kind, *_TRIAL[2:]), 8
    with settings.bare():
        zeros = torch.zeros(_TRIAL, dtype=dtype, device=device)
        masks, state, end = _trial(kind, zeros, 0.5, first)
        last, *_ = _trial(kind, zeros[:1, :1], 0.5, first + (heads - 1) * draws)
        has_state = _numbers(state) == [_TRIAL_SEED, first] and end == first + heads * draws
        return has_state and masks[-1, -1].equal(last[0, 0])


@cache
def _idle_draws(kind: str, dtype: torch.dtype, device: torch.device) -> int:
    """Returns by how much a call without dropout moves the offset."""
    with settings.bare():
        return _trial(kind, torch.zeros(_TRIAL, dtype=dtype, device=device), 0.0, 0)[2]


def _trial(kind: str, zeros: Tensor, dropout: float, offset: int) -> tuple[Tensor, Any, int]:
    """Returns a call's mask, the seeds that it leaves for its backward op, and the next offset."""
    op = getattr(torch.ops.aten, f"_scaled_dot_product_{kind}_attention")
    generator = backend_for(zeros.device).generator()
    value = zeros + torch.eye(zeros.shape[2], dtype=zeros.dtype, device=zeros.device)
    with _drawing_at(generator, _TRIAL_SEED, offset):
        results = op(zeros, zeros, value, *[None, True] * (kind != "flash"), dropout)
        return results[0], results[6:8] if kind == "flash" else results[2:], generator.get_offset()
