"""Tiny configs of architectures in transformers, each with a batch that it takes."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import transformers

WORDS, ROWS, LENGTH = 2048, 4, 64
IMAGE = WORDS - 1  # the token that stands for a patch
_IDS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_LAYERS = {"hidden_size": 128, "intermediate_size": 512, "num_hidden_layers": 2}
_UNTIED = {"tie_word_embeddings": False}
_ENCODER = {**_LAYERS, **_IDS, "vocab_size": WORDS, "num_attention_heads": 4}
_DECODER = {**_ENCODER, "num_key_value_heads": 2}
_WINDOW = {"sliding_window": 32, "layer_types": ["sliding_attention", "full_attention"]}
_VISION = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
_VISION |= {"num_attention_heads": 2, "image_size": 32, "patch_size": 8}
_MAMBA = {**_IDS, **_UNTIED, "vocab_size": WORDS, "hidden_size": 128, "num_hidden_layers": 2}


def text(rows=ROWS, length=LENGTH):
    """The first row is padded on the left."""
    tokens = torch.randint(3, WORDS - 8, (rows, length))
    mask = torch.ones_like(tokens)
    tokens[0, : length // 4] = mask[0, : length // 4] = 0
    return {"input_ids": tokens, "attention_mask": mask}


def short_texts():
    """For a scan that is a loop in Python."""
    return text(48, 5)


def pictured():
    batch = text()
    batch["input_ids"][:, -24:-8] = IMAGE
    return batch | {"pixel_values": torch.randn(ROWS, 3, 32, 32)}


def pictured_with_types():
    batch = pictured()
    return batch | {"token_type_ids": (batch["input_ids"] == IMAGE).long()}


def speech():
    return {"input_features": torch.randn(ROWS, 16, 2 * LENGTH)}


class Architecture(NamedTuple):
    model: str
    config: dict
    batch: Callable[[], dict] = text
    adapted: object = "all-linear"

    def build(self):
        kind = getattr(transformers, self.model)
        return kind(kind.config_class(**self.config))


A = Architecture
ARCHITECTURES = {
    "llama": A("LlamaForCausalLM", _DECODER),
    "mistral": A("MistralForCausalLM", _DECODER | {"sliding_window": 32}),
    "qwen3": A("Qwen3ForCausalLM", _DECODER | {"head_dim": 32}),
    "gemma2": A("Gemma2ForCausalLM", _DECODER | _WINDOW | {"head_dim": 32}),
    "gemma3": A("Gemma3ForCausalLM", _DECODER | _WINDOW | {"head_dim": 32}),
    "phi3": A("Phi3ForCausalLM", _DECODER),
    "olmo2": A("Olmo2ForCausalLM", _DECODER),
    "gpt2": A("GPT2LMHeadModel", _ENCODER),
    "gpt_neox": A("GPTNeoXForCausalLM", _ENCODER),
    "falcon": A("FalconForCausalLM", _ENCODER | _UNTIED),
    "bloom": A("BloomForCausalLM", _ENCODER | _UNTIED),
    "mixtral": A(
        "MixtralForCausalLM", _DECODER | {"num_local_experts": 4, "intermediate_size": 128}
    ),
    "qwen3_moe": A(
        "Qwen3MoeForCausalLM",
        _DECODER | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128},
    ),
    "deepseek_v3": A(
        "DeepseekV3ForCausalLM",
        _DECODER
        | {"num_key_value_heads": 4, "first_k_dense_replace": 1, "moe_intermediate_size": 128}
        | {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 2, "topk_group": 1}
        | {"kv_lora_rank": 32, "q_lora_rank": 64, "v_head_dim": 32}
        | {"qk_rope_head_dim": 16, "qk_nope_head_dim": 16},
    ),
    "gpt_oss": A(
        "GptOssForCausalLM",
        _DECODER | _WINDOW | {"head_dim": 32, "intermediate_size": 128}
        | {"num_local_experts": 4, "num_experts_per_tok": 2},
    ),
    "mamba": A("MambaForCausalLM", _MAMBA | {"state_size": 4}, short_texts, ["in_proj", "x_proj"]),
    "mamba2": A(
        "Mamba2ForCausalLM",
        _MAMBA | {"state_size": 8, "num_heads": 8, "head_dim": 32, "n_groups": 1, "chunk_size": 16},
        adapted=["in_proj"],
    ),
    "t5": A(
        "T5ForConditionalGeneration",
        {"vocab_size": WORDS, "d_model": 128, "d_kv": 32, "d_ff": 512, "num_layers": 1}
        | {"num_heads": 4, "decoder_start_token_id": 0},
    ),
    "whisper": A(
        "WhisperForConditionalGeneration",
        {**_IDS, "vocab_size": WORDS, "d_model": 128, "num_mel_bins": 16}
        | {"max_source_positions": LENGTH, "decoder_start_token_id": 1}
        | {"suppress_tokens": None, "begin_suppress_tokens": None}
        | {f"{side}_{name}": size for side in ("encoder", "decoder")
           for name, size in {"layers": 1, "attention_heads": 4, "ffn_dim": 512}.items()},
        speech,
    ),
    "llava": A(
        "LlavaForConditionalGeneration",
        {"text_config": _DECODER | {"model_type": "llama"}, "image_token_id": IMAGE}
        | {"vision_config": _VISION | {"model_type": "clip_vision_model"}},
        pictured,
    ),
    "gemma3_vision": A(
        "Gemma3ForConditionalGeneration",
        {"text_config": _DECODER | _WINDOW | {"head_dim": 32}, "vision_config": _VISION}
        | {"mm_tokens_per_image": 16, "image_token_index": IMAGE},
        pictured_with_types,
    ),
}  # fmt: skip
