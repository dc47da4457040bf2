"""Predictions with LoRA and quantisation, against models that are really loaded and trained so."""

import copy
import json

import peft
import pytest
import torch
import transformers
from language_models import gpt2, llama, tokens
from torchao.quantization import Int8WeightOnlyConfig
from twins import assert_same

import snugfit
from snugfit.capture.quantised import parts_of
from snugfit.cli import main
from snugfit.errors import InputError
from snugfit.graph import Kind
from snugfit.integrations.transformers import from_pretrained

slow = pytest.mark.slow
CONFIGS = {
    "nf4": lambda: transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
    ),
    "int8": lambda: transformers.BitsAndBytesConfig(load_in_8bit=True),
    "torchao": lambda: transformers.TorchAoConfig(Int8WeightOnlyConfig()),
    None: lambda: None,
}
X = tokens(2, 128)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    llama().save_pretrained(path := tmp_path_factory.mktemp("llama"))
    return path


def plainly(folder, kind):
    options = {"quantization_config": CONFIGS[kind]()} if kind else {}
    return transformers.AutoModelForCausalLM.from_pretrained(folder, device_map="cpu", **options)


def with_lora(base):
    return peft.get_peft_model(base, peft.LoraConfig(r=8, target_modules="all-linear")).train()


def by_name(folder, kind, **options):
    quantization = CONFIGS[kind]() if kind == "torchao" else kind
    return snugfit.plan(f"hf:{folder}", "2x128", lora=8, quantization=quantization, **options)


def trained(model, budget, kind=torch.optim.AdamW):
    optimizer = kind([weight for weight in model.parameters() if weight.requires_grad])
    snugfit.fit(model, budget, optimizer=optimizer)
    for _ in range(2):
        optimizer.zero_grad()
        model(input_ids=X, labels=X, use_cache=False).loss.backward()
        optimizer.step()
    report = snugfit.report(model)
    snugfit.release(model)
    return report


@pytest.mark.parametrize(
    "kind", ["nf4", *(pytest.param(it, marks=slow) for it in ("int8", "torchao", None))]
)
def test_a_name_is_planned_like_the_real_model_and_its_run(folder, kind):
    model, named = with_lora(plainly(folder, kind)), by_name(folder, kind, optimizer="adamw")
    before = copy.deepcopy(parts_of(model.state_dict().values())), model(X).logits.detach()
    real = snugfit.plan(model, "2x128", optimizer="adamw")
    assert_same((parts_of(model.state_dict().values()), model(X).logits.detach()), before)
    assert (named.plain_peak, named.flops) == (real.plain_peak, real.flops)
    assert named.planned_peak == pytest.approx(trained(model, "1GiB").measured_peak, rel=0.1)


@pytest.mark.parametrize(
    "kind", [pytest.param(it, marks=slow) for it in ("nf4", "int8", "torchao")]
)
def test_the_budget_that_a_refusal_names_is_enough_for_a_paged_run(folder, kind):
    options = {"optimizer": "adamw", "methods": ("offload", "recompute")}
    with pytest.raises(snugfit.BudgetError) as refusal:
        by_name(folder, kind, budget="2MiB", **options)
    analysis = by_name(folder, kind, budget=(budget := refusal.value.needed), **options)
    assert any(buffer.kind is Kind.PAGED for buffer in analysis.graph.buffers)
    model = with_lora(from_pretrained(folder, budget, quantization_config=CONFIGS[kind]()))
    snugfit.plan(model, "2x128", budget=budget, **options)
    assert trained(model, budget).measured_peak <= budget


@slow
def test_a_config_that_is_quantised_is_planned_so(folder, tmp_path):
    plainly(folder, "nf4").save_pretrained(tmp_path)
    stated = snugfit.plan(f"hf:{tmp_path}", "2x128", lora=8)
    assert stated.plain_peak == by_name(folder, "nf4").plain_peak < by_name(folder, None).plain_peak


@slow
@pytest.mark.parametrize("kind", ["nf4", "int8"])
def test_inference_and_transposed_layers(kind):
    model, options = gpt2(), {"inference": True, "device": "t4"}
    quantised = snugfit.plan(model, "1x8", quantization=kind, **options)
    assert quantised.plain_peak < 0.6 * snugfit.plan(model, "1x8", **options).plain_peak
    assert_same(model.state_dict(), gpt2().state_dict())


@slow
def test_8_bit_state_takes_a_quarter(folder):
    def peak(optimizer):
        return snugfit.plan(f"hf:{folder}", "2x128", device="t4", optimizer=optimizer).plain_peak

    assert (peak("adamw8bit") - peak("sgd")) / (peak("adamw") - peak("sgd")) < 0.27


@slow
@pytest.mark.parametrize(("what", "shape"), [("context", "1x{}"), ("batch", "{}x64")])
def test_the_command_finds_the_largest_input(folder, what, shape, capsys):
    def run(size, more=""):
        options = f"--lora 8 --quantization nf4 --budget 24MiB --methods none --json {more}"
        code = main(["plan", f"hf:{folder}", "--input", shape.format(size), *options.split()])
        return code, json.loads(capsys.readouterr().out)

    largest = run(2, f"--largest {what}")[1]["largest"]
    assert (largest["what"], largest["limit"]) == (what, "memory")
    assert not run(largest["size"])[0]
    assert run(largest["size"] * 17 // 16 + 1)[1]["fits"] is False


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lora": 0}, "lora=0: expected a rank"),
        ({"lora": True}, "lora=True: expected a rank"),
        ({"lora": peft.LoraConfig(target_modules=["nowhere"])}, "lora does not suit Llama"),
        ({"quantization": "int3"}, "quantization='int3': expected nf4, fp4, int8"),
    ],
)
def test_bad_options_are_named(folder, options, message):
    with pytest.raises(InputError, match=message):
        snugfit.plan(f"hf:{folder}", "1x8", **options)


def test_only_a_plain_model_of_transformers_is_changed(folder):
    with pytest.raises(InputError, match="are for models of transformers, which Linear is not"):
        snugfit.plan(torch.nn.Linear(4, 4), "1x4", lora=8)
    with pytest.raises(InputError, match="is quantised already"):
        snugfit.plan(plainly(folder, "nf4"), "1x4", lora=8)
