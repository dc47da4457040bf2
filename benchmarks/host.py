"""The host's time for a step, which a GPU would wait for, beside plain PyTorch and checkpointing.

The models have their real depth and almost no width, so their kernels take next to no time.

Usage: python -m benchmarks.host [gpt2 | llama | llama-lengths | resnet50 | scopes | generate ...]
       python tests/cuda_stub --dry -m benchmarks.host tiled
"""

import copy
import sys
import time
import warnings
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from itertools import pairwise
from statistics import mean, median
from typing import Any

import timm
import torch
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import snugfit

WARM, TIMED = 4, 21  # steps
PRODUCTS = [
    torch.ops.aten.mm.default,
    torch.ops.aten.addmm.default,
    torch.ops.aten.convolution.default,
]
Loss = Callable[[nn.Module, int], torch.Tensor]


def gpt2() -> nn.Module:
    config = transformers.GPT2Config(n_embd=32, n_head=2, vocab_size=64, use_cache=False)
    config.bos_token_id = config.eos_token_id = 0
    return transformers.GPT2LMHeadModel(config).train()


def llama(width: int = 32, use_cache: bool = False) -> nn.Module:
    sizes = {"hidden_size": width, "intermediate_size": 2 * width, "vocab_size": 64}
    config = transformers.LlamaConfig(num_attention_heads=2, use_cache=use_cache, **sizes)
    return transformers.LlamaForCausalLM(config).train()


def resnet50() -> nn.Module:
    return timm.create_model(
        "resnet50", channels=(8,) * 4, stem_type="deep", stem_width=4, num_classes=2
    )


def on_text(model: nn.Module, step: int, lengths: int = 1) -> torch.Tensor:
    tokens = torch.randint(64, (1, 64 - step * 7 % lengths))
    return model(input_ids=tokens, labels=tokens).loss


def on_images(model: nn.Module, step: int) -> torch.Tensor:
    return model(torch.randn(2, 3, 64, 64)).square().mean()


def checkpointed(model: nn.Module, **options: Any) -> nn.Module:
    for block in model.modules():
        if type(block).__name__ in ("GPT2Block", "LlamaDecoderLayer", "Bottleneck"):
            block.forward = partial(checkpoint, block.forward, use_reentrant=False, **options)
    return model


def selectively_checkpointed(model: nn.Module) -> nn.Module:
    """Keeps the results of products. torch refuses that where a later op changes them in place."""
    for module in model.modules():
        if hasattr(module, "inplace"):
            module.inplace = False
    return checkpointed(model, context_fn=partial(create_selective_checkpoint_contexts, PRODUCTS))


def seconds(model: nn.Module, loss: Loss, step: int) -> float:
    began = time.process_time()
    model.zero_grad()
    loss(model, step).backward()
    return time.process_time() - began


def training(name: str, build: Callable[[], nn.Module], loss: Loss) -> None:
    plain, fitted = build(), snugfit.fit(build(), "1GiB")
    seconds(fitted, loss, 0)
    snugfit.fit(fitted, snugfit.report(fitted).plain_peak * 6 // 10, methods=["recompute"])
    ways = {
        "snugfit": fitted,
        "checkpointing": checkpointed(build()),
        "selective checkpointing": selectively_checkpointed(build()),
    }
    rows = [
        [seconds(it, loss, step) for it in (plain, *ways.values())] for step in range(WARM + TIMED)
    ]
    ratios = (median(row[at] / row[0] for row in rows[WARM:]) for at in range(1, len(rows[0])))
    figures = ", ".join(f"{way} {ratio:.2f}x" for way, ratio in zip(ways, ratios, strict=True))
    print(f"{name}: plain {1e3 * median(row[0] for row in rows[WARM:]):.0f} ms, {figures}")
    snugfit.release(fitted)


def scopes() -> None:
    """Steps under `fit` and in a block, with room to spare and with 0.6 of the plain peak."""

    def ratio(
        plain: nn.Module, model: nn.Module, loss: Loss, size: int | None, **options: Any
    ) -> float:
        ratios = []
        for _ in range(3):  # in turns, since the plain steps have to run outside the block
            with snugfit.budget(size, model, **options) if size else nullcontext():
                ours = [seconds(model, loss, step) for step in range(WARM + 7)][WARM:]
            ratios.append(median(ours) / median(seconds(plain, loss, step) for step in range(7)))
        return median(ratios)

    for name, (build, loss) in MODELS.items():
        plain, fitted = build(), snugfit.fit(build(), 2**30)
        under_fit, tight = (
            ratio(plain, fitted, loss, None),
            snugfit.report(fitted).plain_peak * 6 // 10,
        )
        in_block = ratio(plain, build(), loss, 2**30)
        planned = ratio(plain, build(), loss, tight, methods=["recompute"])
        print(
            f"{name}: with room, {under_fit:.2f}x under fit and {in_block:.2f}x in a block; "
            f"planned in a block, {planned:.2f}x"
        )
        snugfit.release(fitted)


def generate(tokens: int = 64) -> None:
    """The calling thread's time for a token, with half of the weights on the disk."""

    def times(model: nn.Module) -> list[float]:
        ends: list[float] = []
        model.register_forward_hook(lambda *_: ends.append(time.thread_time()))
        lengths = {"min_new_tokens": tokens, "max_new_tokens": tokens, "pad_token_id": 0}
        model.generate(torch.arange(16)[None], **lengths)
        return [later - earlier for earlier, later in pairwise(ends)]

    plain = llama(96, use_cache=True).eval()
    paged = snugfit.fit(copy.deepcopy(plain), sum(it.nbytes for it in plain.parameters()) // 2)
    ours, token = times(paged), median(times(plain))
    print(
        f"generate: plain {1e3 * token:.0f} ms a token, snugfit {median(ours) / token:.1f}x as the "
        f"median, and {mean(ours) / token:.1f}x with the tokens that are recorded"
    )
    snugfit.release(paged)


def tiled() -> None:
    """A ResNet-50 of full width in a seventh of its memory. The dry stub's kernels do nothing."""
    images = torch.ones(16, 3, 512, 512, device="cuda")

    def best(model: nn.Module) -> float:
        return min(seconds(model, lambda it, _: it(images).sum(), 0) for _ in range(TIMED))

    model = timm.create_model("resnet50").cuda()
    plain = best(model)
    model.zero_grad()
    ours = best(snugfit.fit(model, "768MiB", host_budget="12GiB", disk_budget=0))
    tiles = snugfit.report(model).tiles
    print(f"tiled: plain {1e3 * plain:.0f} ms, snugfit {ours / plain:.1f}x, with {tiles} tiles")
    snugfit.release(model)


MODELS: dict[str, tuple[Callable[[], nn.Module], Loss]] = {
    "gpt2": (gpt2, on_text),
    "llama": (llama, on_text),
    "llama-lengths": (llama, partial(on_text, lengths=17)),
    "resnet50": (resnet50, on_images),
}
JOBS: dict[str, Callable[[], None]] = {
    **{name: partial(training, name, *job) for name, job in MODELS.items()},
    "scopes": scopes,
    "generate": generate,
}

if __name__ == "__main__":
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "The records of")  # they outweigh tensors this narrow
    for job in sys.argv[1:] or JOBS:
        (JOBS | {"tiled": tiled})[job]()
