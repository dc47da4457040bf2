"""`from_pretrained` and `save_pretrained`, against transformers' own."""

import copy
import json
import pickle

import pytest
import torch
import transformers
from language_models import BUDGET, assert_same_weights, gpt2, llama, mixtral, tokens
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

import snugfit
from snugfit.checkpoint.streaming import is_paged
from snugfit.errors import InputError, UnsupportedError
from snugfit.integrations.transformers import from_pretrained


def rewrite(folder, change):
    file = folder / "model.safetensors"
    state = {name: tensor.clone() for name, tensor in load_file(file).items()}
    save_file(change(state), file, {"format": "pt"})


def configure(folder, **fields):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | fields))


def files_of(folder):
    state = {k: v for file in folder.glob("*.safetensors") for k, v in load_file(file).items()}
    return state, {file.name: file.read_text() for file in folder.glob("*config.json")}


@pytest.fixture
def folder(tmp_path):
    llama().save_pretrained(tmp_path / "llama")
    return tmp_path / "llama"


@pytest.mark.parametrize("make", [llama, gpt2, mixtral])
def test_a_paged_model_computes_generates_and_saves_as_a_plain_one(make, tmp_path):
    plain = make().eval()
    plain.generation_config.max_new_tokens = 3
    plain.save_pretrained(tmp_path / "in", max_shard_size="3MB")
    (spill := tmp_path / "spill").mkdir()
    model = from_pretrained(tmp_path / "in", BUDGET, spill_dir=spill)
    assert type(model) is type(plain)
    assert not model.training
    assert [*dict(model.named_parameters())] == [*dict(plain.named_parameters())]
    with torch.no_grad():
        assert torch.equal(model(tokens()).logits, plain(tokens()).logits)
    assert torch.equal(model.generate(tokens()), plain.generate(tokens()))
    paged = [*filter(is_paged, model.parameters())]
    model.save_pretrained(tmp_path / "out", max_shard_size="3MB")
    assert paged
    assert all(map(is_paged, paged))
    (got, got_texts), (want, want_texts) = files_of(tmp_path / "out"), files_of(tmp_path / "in")
    torch.testing.assert_close(got, want, rtol=0, atol=0)
    assert got_texts == want_texts
    assert_same_weights(AutoModelForCausalLM.from_pretrained(tmp_path / "out"), plain)
    assert not [*spill.iterdir()]


def test_gpt2s_old_keys_have_no_prefix_and_include_masks(tmp_path):
    gpt2().save_pretrained(tmp_path)
    masks = {"h.0.attn.bias": torch.ones(1, 1, 4, 4)}
    rewrite(tmp_path, lambda s: {k.removeprefix("transformer."): v for k, v in s.items()} | masks)
    model = from_pretrained(str(tmp_path), BUDGET, dtype="bfloat16")
    assert model.lm_head.weight is model.transformer.wte.weight
    assert_same_weights(model, gpt2().bfloat16())


@pytest.mark.parametrize("shift", [0, 1])
def test_weights_that_are_both_in_the_file_are_tied_only_if_equal(shift, tmp_path, recwarn):
    gpt2().save_pretrained(tmp_path)
    rewrite(tmp_path, lambda s: s | {"lm_head.weight": s["transformer.wte.weight"] + shift})
    model = from_pretrained(tmp_path, BUDGET)
    assert (model.lm_head.weight is model.transformer.wte.weight) == (not shift)
    assert sum("are not tied" in str(warning.message) for warning in recwarn) == shift
    assert_same_weights(model, AutoModelForCausalLM.from_pretrained(tmp_path))


def test_a_new_head_gets_the_same_random_values(folder):
    torch.manual_seed(1)
    plain = AutoModelForSequenceClassification.from_pretrained(folder, num_labels=3)
    torch.manual_seed(1)
    model = from_pretrained(folder, model_class=AutoModelForSequenceClassification, num_labels=3)
    assert_same_weights(model, plain)


def test_copies_and_pickles_save_themselves(folder, tmp_path):
    model = from_pretrained(folder, BUDGET)
    pickled = pickle.dumps(model)
    assert b"snugfit." not in pickled
    for twin in copy.deepcopy(model), pickle.loads(pickled):
        twin.lm_head.weight.data.zero_()
        twin.save_pretrained(tmp_path / "twin")
        assert not load_file(tmp_path / "twin/model.safetensors")["lm_head.weight"].any()
    assert_same_weights(model, llama())


def test_load_rebuilds_rotary_buffers_and_save_writes_the_config(folder, tmp_path):
    plain = llama()
    with torch.device("meta"):
        model = torch.nn.ModuleDict({"inner": transformers.LlamaForCausalLM(plain.config)})
    rewrite(folder, lambda state: {f"inner.{name}": value for name, value in state.items()})
    random_state = torch.get_rng_state()
    snugfit.load(model, folder)
    assert torch.equal(random_state, torch.get_rng_state())
    assert torch.equal(model.inner(tokens()).logits, plain(tokens()).logits)
    snugfit.save(model.inner, tmp_path / "out")
    assert_same_weights(AutoModelForCausalLM.from_pretrained(tmp_path / "out"), plain)


def test_load_names_a_buffer_that_transformers_cannot_rebuild(folder):
    with torch.device("meta"):
        model = llama()
        model.model.register_buffer("mine", torch.ones(2), persistent=False)
    with pytest.raises(InputError, match=r"no file holds model\.mine, which"):
        snugfit.load(model, folder)


def weights(folder):
    return folder / "model.safetensors"


BAD_FOLDERS = {
    "model.safetensors is truncated": lambda f: weights(f).write_bytes(
        weights(f).read_bytes()[:-1]
    ),
    "only pytorch_model.bin": lambda f: weights(f).rename(f / "pytorch_model.bin"),
    "no config.json": lambda f: (f / "config.json").unlink(),
    "not a valid JSON": lambda f: (f / "config.json").write_text("{"),
    "holds an adapter": lambda f: (f / "adapter_config.json").touch(),
    "no folder": lambda f: f.rename(f.with_name("moved")),
    r"lm_head.weight is \[1024, 256\] and not \[9, 256\]": lambda f: configure(f, vocab_size=9),
    "no weights for LlamaForCausalLM": lambda f: rewrite(f, lambda _: {"x": torch.ones(1)}),
    "give snugfit a model_class": lambda f: configure(
        f, model_type="mine", auto_map={"AutoConfig": "code.Config"}
    ),
}


@pytest.mark.parametrize("message", BAD_FOLDERS)
def test_a_bad_folder_is_explained(message, folder):
    BAD_FOLDERS[message](folder)
    with pytest.raises(InputError, match=message):
        from_pretrained(folder, BUDGET)


def test_new_weights_beyond_the_budget_are_refused_and_transformers_is_left_alone(folder):
    configure(folder, num_hidden_layers=6)
    with pytest.raises(snugfit.BudgetError, match=r"no weights for model\.layers\.2"):
        from_pretrained(folder, BUDGET)
    assert not AutoModelForCausalLM.from_pretrained(folder).lm_head.weight.is_meta


def test_experts_that_cannot_be_fused_are_named(tmp_path):
    mixtral().save_pretrained(tmp_path)
    rewrite(tmp_path, lambda state: {k: v for k, v in state.items() if "3.w1" not in k})
    with pytest.raises(UnsupportedError, match=r"experts\.gate_up_proj.* cannot be made from"):
        from_pretrained(tmp_path, BUDGET)


def test_quantisation_and_bad_options_are_refused_by_name(folder):
    with pytest.raises(TypeError, match="model_class='LlamaModel': give a class"):
        from_pretrained(folder, model_class="LlamaModel")
    with pytest.raises(ValueError, match="methods: 'page'"):
        from_pretrained(folder / "not looked for", methods="page")
    with pytest.raises(UnsupportedError, match="device_map cannot be used"):
        from_pretrained(folder, device_map="auto")
    with pytest.raises(UnsupportedError, match=r"quantised weights \(gptq\)"):
        from_pretrained(folder, quantization_config=transformers.GPTQConfig(4))
    configure(folder, quantization_config={"quant_method": "awq"})
    with pytest.raises(UnsupportedError, match=r"quantised weights \(awq\)"):
        from_pretrained(folder)
