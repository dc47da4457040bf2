"""Quantised models, against transformers' own loading and no snugfit."""

import runpy
import sys
from pathlib import Path

import peft
import pytest
import tokenizers
import torch
import transformers
from language_models import gpt2, llama, tokens
from safetensors.torch import load_file, save_file
from torchao.quantization import FqnToConfig, Int8WeightOnlyConfig, IntxWeightOnlyConfig, PerGroup
from twins import assert_same

import snugfit
from snugfit.capture import paged
from snugfit.capture.quantised import parts_of
from snugfit.checkpoint.streaming import is_paged
from snugfit.errors import InputError
from snugfit.integrations.transformers import from_pretrained
from snugfit.paging.offload_policy import is_in_a_file

CONFIGS = {
    "bitsandbytes-4": lambda: transformers.BitsAndBytesConfig(load_in_4bit=True),
    "bitsandbytes-8": lambda: transformers.BitsAndBytesConfig(load_in_8bit=True),
    "torchao-8": lambda: transformers.TorchAoConfig(Int8WeightOnlyConfig()),
    "torchao-4": lambda: transformers.TorchAoConfig(IntxWeightOnlyConfig(torch.int4, PerGroup(32))),
    "torchao-tied": lambda: transformers.TorchAoConfig(
        FqnToConfig(
            {"re:.*_proj": Int8WeightOnlyConfig(), "model.embed_tokens": IntxWeightOnlyConfig()}
        ),
        include_input_output_embeddings=True,
    ),
}


def tensors_of(model):
    return {
        name: [it.clone() for it in parts_of([tensor])]
        for name, tensor in model.state_dict().items()
    }


def lora_gradients(base):
    torch.manual_seed(0)
    adapter = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
    model = peft.get_peft_model(base, adapter).train()
    (loss := model(tokens(), labels=tokens()).loss).backward()
    return loss.detach(), [p.grad for p in model.parameters() if p.requires_grad]


@pytest.mark.parametrize(
    ("kind", "build"),
    [
        ("torchao-8", llama),
        *(
            pytest.param(kind, llama, marks=pytest.mark.slow)
            for kind in CONFIGS
            if kind != "torchao-8"
        ),
        pytest.param("bitsandbytes-8", gpt2, marks=pytest.mark.slow),
    ],
)
def test_a_model_is_quantised_saved_and_loaded_paged(kind, build, tmp_path):
    source = llama(tie_word_embeddings=True) if kind == "torchao-tied" else build()
    source.save_pretrained(full := tmp_path / "full")
    plain = plainly(full, quantization_config=CONFIGS[kind]())
    want = tensors_of(plain)
    model = from_pretrained(full, "6MiB", quantization_config=CONFIGS[kind]())
    assert all(is_paged(it) for it in model.parameters() if it.dim() == 2)
    assert_same(tensors_of(model), want)
    snugfit.save(model, tmp_path / "saved")
    model.save_pretrained(tmp_path / "shards", max_shard_size="1MB")
    for folder in "saved", "shards":
        assert_same(tensors_of(plainly(tmp_path / folder)), want)
    plain.save_pretrained(tmp_path / "theirs")
    model = from_pretrained(tmp_path / "theirs", "6MiB")
    assert all(is_in_a_file(it) for it in model.parameters() if it.dim() == 2)
    assert_same(tensors_of(model), want)
    assert_same(lora_gradients(model), lora_gradients(plain))
    assert snugfit.report(model).measured_peak <= 6 * 2**20


def four_bit(nested=True):
    return transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=nested
    )


def plainly(folder, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, device_map="cpu", **options)


def qlora(base):
    torch.manual_seed(0)
    base = peft.prepare_model_for_kbit_training(base, use_gradient_checkpointing=False)
    adapter = peft.LoraConfig(task_type="CAUSAL_LM", r=2, target_modules="all-linear")
    model = peft.get_peft_model(base, adapter).train()
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 0.01)
    for _ in range(2):
        optimizer.zero_grad()
        model(tokens(), labels=tokens()).loss.backward()
        optimizer.step()
    made = model.eval().generate(input_ids=tokens(1), max_new_tokens=2, do_sample=False)
    return {name: it.clone() for name, it in peft.get_peft_model_state_dict(model).items()}, made


@pytest.mark.parametrize(
    ("build", "nested", "is_stored"),
    [
        (llama, True, False),
        pytest.param(llama, True, True, marks=pytest.mark.slow),
        pytest.param(gpt2, False, False, marks=pytest.mark.slow),
        pytest.param(gpt2, False, True, marks=pytest.mark.slow),
    ],
)
def test_qlora_on_a_model_that_is_loaded_paged(build, nested, is_stored, tmp_path):
    build().to(torch.bfloat16).save_pretrained(folder := tmp_path / "full")
    options = {"quantization_config": four_bit(nested)}
    plain = plainly(folder, **options)
    if is_stored:
        plain.save_pretrained(folder := tmp_path / "quantised")
        plain, options = plainly(folder), {}
    model = from_pretrained(folder, "4MiB", **options)
    assert all(paged.owner_of(it) for it in model.parameters() if it.dtype is torch.uint8)
    assert_same({k: it.clone() for k, it in model.state_dict().items()}, dict(plain.state_dict()))
    assert_same(qlora(model), qlora(plain))
    assert snugfit.report(model).measured_peak <= 4 * 2**20


def test_a_quantised_file_without_its_scales_is_refused(tmp_path):
    llama().save_pretrained(tmp_path)
    plainly(tmp_path, quantization_config=four_bit()).save_pretrained(folder := tmp_path / "4")
    state = load_file(file := folder / "model.safetensors")
    save_file({k: it for k, it in state.items() if "1.mlp.up_proj.weight." not in k}, file)
    with pytest.raises(InputError, match=r"quantised weight .*1\.mlp\.up_proj"):
        from_pretrained(folder, "4MiB")


@pytest.mark.slow
def test_the_qlora_example_makes_the_adapter_of_plain_trl(tmp_path, monkeypatch, capsys):
    trl = pytest.importorskip("trl")
    llama().save_pretrained(tmp_path)
    letters = tokenizers.models.BPE({chr(code): code for code in range(128)}, [])
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(letters), eos_token="\0"
    )
    tokenizer.chat_template = "{% for it in messages %}{{ it.role }}: {{ it.content }}{% endfor %}"
    tokenizer.save_pretrained(tmp_path)
    options = f"--budget 16MiB --length 256 --steps 2 --out {tmp_path / 'adapter'}"
    monkeypatch.setattr(sys, "argv", ["qlora.py", str(tmp_path), *options.split()])
    torch.manual_seed(0)
    names = runpy.run_path(str(Path(__file__).parents[2] / "examples/qlora.py"))
    assert "LoRA of rank 16" in capsys.readouterr().out
    report = snugfit.report((fitted := names["trainer"]).model)
    assert report.measured_peak <= report.budget < report.plain_peak

    def base():
        return plainly(tmp_path, quantization_config=names["four_bit"])

    torch.manual_seed(0)
    plain = trl.SFTTrainer(
        base(), fitted.args, train_dataset=fitted.train_dataset, peft_config=names["lora"]
    )
    plain.train()
    loaded = peft.PeftModel.from_pretrained(base(), tmp_path / "adapter")
    got, want = map(peft.get_peft_model_state_dict, (loaded, plain.model))
    assert all(tensor.any() for tensor in got.values())
    torch.testing.assert_close(got, want, rtol=0, atol=0, check_dtype=False)
