"""Paged inference follows a trace too, while its cache of keys and values grows."""

import copy

import devices
import pytest
import torch
import transformers
from traces import watched_traces
from twins import assert_same

import snugfit
from snugfit.checkpoint.streaming import is_paged

pytestmark = pytest.mark.any_device


@pytest.fixture
def twins():
    torch.manual_seed(0)
    sizes = {"hidden_size": 192, "intermediate_size": 384, "vocab_size": 256}
    config = transformers.LlamaConfig(num_hidden_layers=4, num_attention_heads=2, **sizes)
    plain = transformers.LlamaForCausalLM(config).to(devices.DEVICE).eval()
    paged = snugfit.fit(copy.deepcopy(plain), devices.room_of("3MiB"))
    assert any(map(is_paged, paged.parameters()))
    yield plain, paged
    snugfit.release(paged)


def generate(model, tokens, length=16):
    prompt = torch.arange(3, 3 + length)[None]
    lengths = {"min_new_tokens": tokens, "max_new_tokens": tokens, "pad_token_id": 0}
    found = model.generate(prompt, output_logits=True, return_dict_in_generate=True, **lengths)
    return found.sequences, found.logits


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_most_tokens_follow_a_trace(twins, mode):
    plain, paged = twins
    with watched_traces() as traces, mode():
        assert_same(generate(paged, 30), generate(plain, 30))
    assert traces.followed >= 27
    assert not traces.left


def test_later_prompts_follow_the_same_traces(twins):
    plain, paged = twins
    generate(paged, 5), generate(paged, 2)
    with watched_traces() as traces:
        for length in 14, 5:
            assert_same(generate(paged, 3, length), generate(plain, 3, length))
    assert traces.followed == 6


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_token_that_takes_another_path_is_exact(twins, mode):
    def hook(module, _, output):
        calls.append(None)
        return output.sin() if len(calls) == 7 else output

    results = []
    with watched_traces() as traces, mode():
        for model in twins:
            calls = []
            model.model.layers[2].mlp.register_forward_hook(hook)
            results.append(generate(model, 10))
    assert_same(*results)
    assert len(traces.left) == 1


def test_inference_mode_with_autocast_is_exact(twins):
    plain, paged = twins
    with watched_traces() as traces, torch.inference_mode(), torch.autocast(plain.device.type):
        assert_same(generate(paged, 6), generate(plain, 6))
    assert traces.followed == 3


def test_a_weight_that_changes_between_two_tokens_is_read_anew(twins):
    results = []
    for model in twins:
        generate(model, 6)
        with torch.no_grad():
            for layer in model.model.layers:
                layer.mlp.up_proj.weight.mul_(2)
        results.append(generate(model, 6))
    assert_same(*results)
