"""Quantised models, against transformers' own loading and no snugfit."""

import peft
import pytest
import torch
import transformers
from language_models import gpt2, llama, tokens
from safetensors.torch import load_file, save_file
from torchao.quantization import Int8WeightOnlyConfig
from twins import assert_same

import snugfit
from snugfit.capture import paged
from snugfit.errors import InputError, UnsupportedError
from snugfit.integrations.transformers import from_pretrained

CONFIGS = {
    "bitsandbytes's Params4bit": lambda: transformers.BitsAndBytesConfig(load_in_4bit=True),
    "bitsandbytes's Int8Params": lambda: transformers.BitsAndBytesConfig(load_in_8bit=True),
    "torchao's": lambda: transformers.TorchAoConfig(Int8WeightOnlyConfig()),
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", CONFIGS)
def test_they_give_plain_results_and_are_not_saved(kind, tmp_path):
    def run(fit):
        base = transformers.LlamaForCausalLM.from_pretrained(
            tmp_path, quantization_config=CONFIGS[kind](), device_map="cpu"
        )
        torch.manual_seed(0)
        adapter = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
        model, losses = fit(peft.get_peft_model(base, adapter)).train(), []
        for _ in range(2):
            losses.append(model(tokens(), labels=tokens()).loss)
            losses[-1].backward()
        return model, (losses, [p.grad for p in model.parameters() if p.requires_grad])

    llama().save_pretrained(tmp_path)
    model, got = run(lambda model: snugfit.fit(model, "64MiB"))
    assert_same(got, run(lambda model: model)[1])
    with pytest.raises(UnsupportedError, match=rf"q_proj.* is quantised \({kind}"):
        snugfit.save(model, tmp_path / "out")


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
    with pytest.raises(InputError, match=r"4-bit weight .*1\.mlp\.up_proj"):
        from_pretrained(folder, "4MiB")
