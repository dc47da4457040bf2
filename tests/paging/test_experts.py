"""Of a paged mixture of experts, a token reads only the experts that it uses."""

import copy

import pytest
import torch
import transformers
from twins import assert_same

import snugfit
from snugfit.runtime.disk import Disk

IMPLEMENTATIONS = ["eager", "grouped_mm", "batched_mm"]
EXPERTS, USED = 16, 2


def mixtral(implementation):
    torch.manual_seed(0)
    config = transformers.MixtralConfig(
        vocab_size=256,
        hidden_size=128,
        intermediate_size=512,
        num_hidden_layers=8,
        num_attention_heads=4,
        num_key_value_heads=2,
        num_local_experts=EXPERTS,
        num_experts_per_tok=USED,
        experts_implementation=implementation,
    )
    return transformers.MixtralForCausalLM(config)


def fitted_twin(plain, share=4):
    return snugfit.fit(copy.deepcopy(plain), sum(it.nbytes for it in plain.parameters()) // share)


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
def test_a_token_reads_its_own_experts(implementation, monkeypatch):
    plain, loaded, load = mixtral(implementation).eval(), [], Disk.load

    def counting(disk, pairs):
        loaded.extend(storage.nbytes() for storage, _ in pairs)
        return load(disk, pairs)

    monkeypatch.setattr(Disk, "load", counting)
    model = fitted_twin(plain)
    experts = sum(it.nbytes for it in plain.parameters() if it.dim() == 3)
    with torch.no_grad():
        for token in torch.arange(3).view(-1, 1, 1):
            loaded.clear()
            assert_same(model(token).logits, plain(token).logits)
    assert 0 < sum(loaded) <= experts * USED // EXPERTS
    assert snugfit.report(model).measured_peak <= snugfit.report(model).budget


@pytest.mark.slow
@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
def test_generating_and_training_equal_plain(implementation):
    plain = mixtral(implementation)
    results, prompt = [], torch.arange(3, 5).view(1, -1)
    for model in plain, fitted_twin(plain, 2):
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(2):
            optimizer.zero_grad()
            (loss := model(prompt, labels=prompt).loss).backward()
            optimizer.step()
        tokens = model.eval().generate(prompt, max_new_tokens=6, do_sample=False)
        results.append((loss.item(), tokens, [it.sum().item() for it in model.parameters()]))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-3)
