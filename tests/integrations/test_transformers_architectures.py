"""LoRA and `generate` on many architectures, with steps that are both tiled and paged."""

import copy

import peft
import pytest
import torch
from architectures import ARCHITECTURES, LENGTH, WORDS

import snugfit
from snugfit.checkpoint.streaming import is_paged
from snugfit.engine import tiler
from snugfit.units import KiB, MiB

QUICK = "qwen3", "mixtral"
BUDGET = 4 * MiB
GRAIN = 64 * KiB  # or only the logits of such a small model would be worth cutting
TOLERANCE = 1e-4  # of each tensor's largest element, for another order of sums in float32


def trained(model, architecture, optimizer):
    torch.manual_seed(1)
    seen = []
    for _ in range(2):
        batch = architecture.batch()
        shape = batch["input_ids"].shape if "input_ids" in batch else (4, LENGTH)
        optimizer.zero_grad()
        loss = model.train()(**batch, labels=torch.randint(WORDS, shape), use_cache=False).loss
        loss.backward()
        optimizer.step()
        adapter = {name: it for name, it in model.named_parameters() if it.grad is not None}
        seen.append({"loss": loss.detach()} | {n: it.grad.clone() for n, it in adapter.items()})
    return [*seen, {name: it.detach().clone() for name, it in adapter.items()}]


def generated(model, architecture):
    torch.manual_seed(2)
    prompts = {name: it[:2] for name, it in architecture.batch().items()}
    return model.eval().generate(**prompts, min_new_tokens=4, max_new_tokens=4, do_sample=False)


def sgd(model):
    return torch.optim.SGD([it for it in model.parameters() if it.requires_grad], 0.1, momentum=0.9)


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize(
    "name",
    [it if it in QUICK else pytest.param(it, marks=pytest.mark.slow) for it in ARCHITECTURES],
)
def test_lora_in_tiles_and_pages_trains_and_generates_as_plain(name, monkeypatch):
    monkeypatch.setattr(tiler, "GRAIN", GRAIN)
    monkeypatch.setattr(tiler, "_EFFORT", 0)
    architecture = ARCHITECTURES[name]
    torch.manual_seed(0)
    # With peft's zeros in B, no gradient would reach A in the first step.
    config = peft.LoraConfig(r=4, target_modules=architecture.adapted, init_lora_weights=False)
    plain = peft.get_peft_model(architecture.build(), config)
    model = copy.deepcopy(plain)
    want, tokens = trained(plain, architecture, sgd(plain)), generated(plain, architecture)

    snugfit.fit(model, BUDGET, optimizer=(optimizer := sgd(model)))
    try:
        got, report = trained(model, architecture, optimizer), snugfit.report(model)
        assert report.tiles > 1
        assert report.measured_peak <= BUDGET
        assert any(map(is_paged, model.parameters()))
        for mine, theirs in zip(got, want, strict=True):
            assert mine.keys() == theirs.keys()
            for key, tensor in theirs.items():
                assert (mine[key] - tensor).abs().max() <= TOLERANCE * tensor.abs().max(), key
        assert torch.equal(generated(model, architecture), tokens)
        assert any(map(is_paged, model.parameters()))
    finally:
        snugfit.release(model)
