"""Masks are made block by block: a step fits in less than one byte for each pair of tokens."""

import pytest
import torch
import transformers

import snugfit

TOKENS = 8192
POSITIONS = torch.arange(TOKENS)[None]
CASES = {
    "padding": (None, {"attention_mask": (POSITIONS < TOKENS - 1000).long()}),
    "packed sequences": (None, {"position_ids": POSITIONS % 3000}),
    "a sliding window": (1024, {}),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_no_mask_is_ever_square(case):
    (window, inputs), results = CASES[case], []
    config = transformers.MistralConfig(
        vocab_size=512,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=1,
        sliding_window=window,
        use_cache=False,
    )
    for budget in None, TOKENS * TOKENS * 3 // 4:
        torch.manual_seed(0)
        model, ids = transformers.MistralForCausalLM(config), torch.randint(512, (1, TOKENS))
        if budget:
            snugfit.fit(model, budget, disk_budget=budget // 2)
        (loss := model(ids, labels=ids, **inputs).loss).backward()
        results.append([loss.detach(), *(weight.grad for weight in model.parameters())])
    report = snugfit.report(model)
    assert report.measured_peak <= report.budget
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-6)
