"""A cache of keys and values is paged like any other tensor."""

import pytest
import torch
import transformers
from blocks import same_in_a_block
from twins import same_when_fitted

pytestmark = pytest.mark.any_device
UNTILED = {"methods": ("offload", "recompute")}


def llama():
    sizes = {"hidden_size": 64, "intermediate_size": 64, "vocab_size": 64, "head_dim": 256}
    config = transformers.LlamaConfig(num_hidden_layers=12, num_attention_heads=1, **sizes)
    return transformers.LlamaForCausalLM(config).eval()


def generate(model):
    lengths = {"min_new_tokens": 4, "max_new_tokens": 4, "pad_token_id": 0}
    return model.generate(torch.randint(1, 64, (4, 200)), do_sample=False, **lengths)


@pytest.mark.parametrize("in_a_block", [False, True])
def test_a_cache_that_is_larger_than_the_budget(in_a_block):
    if in_a_block:
        build = lambda: ((model := llama(),), lambda: generate(model))  # noqa: E731
        report = same_in_a_block(build, "14MiB", **UNTILED)
    else:
        report = same_when_fitted(lambda fit: generate(fit(llama())), "14MiB", **UNTILED)
    assert report.measured_peak <= report.budget
    assert report.bytes_offloaded > 18 * 2**20  # the cache's own size
