import json
import sys
import textwrap
import zipfile
from itertools import chain

import pytest
import torch
from torch import nn
from torch.export import Dim

from snugfit.analysis.inputs import parse_input
from snugfit.analysis.models import load, subject_of
from snugfit.errors import InputError

LLAMA = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_attention_heads": 4,
    "num_hidden_layers": 1,
    "vocab_size": 100,
}
ENCODER = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_attention_heads": 4,
    "num_hidden_layers": 1,
}
BERT = ENCODER | {"model_type": "bert", "vocab_size": 100, "max_position_embeddings": 16}
VIT = ENCODER | {"model_type": "vit", "image_size": 32, "patch_size": 8}
T5 = {"model_type": "t5", "d_model": 32, "d_ff": 64, "d_kv": 8, "num_layers": 1, "vocab_size": 100}
WHISPER = {
    "model_type": "whisper",
    "d_model": 24,
    "encoder_layers": 1,
    "decoder_layers": 1,
    "max_source_positions": 10,
    "max_target_positions": 12,
}


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    for name in [name for name in sys.modules if name.partition(".")[0] == "my_nets"]:
        del sys.modules[name]


def called(subject, *texts, dtype=None, training=True):
    return subject.call([parse_input(text) for text in texts], dtype=dtype, training=training)


def has_no_weights(subject):
    return all(t.is_meta for t in chain(subject.module.parameters(), subject.module.buffers()))


def failure(subject, *texts):
    args, kwargs = called(subject, *texts)
    with pytest.raises((RuntimeError, AssertionError)) as caught:
        subject.module(*args, **kwargs)
    return str(subject.explain(caught.value, [parse_input(text) for text in texts]))


def configured(folder, fields):
    (folder / "config.json").write_text(json.dumps(fields))
    return load(f"hf:{folder}")


def written(folder, code, name="my_nets.py"):
    (folder / name).write_text("import torch\nfrom torch import nn\n" + textwrap.dedent(code))


def test_a_timm_model_has_no_weights_and_states_its_input():
    subject = load("timm:resnet18.a1_in1k")
    (image,), kwargs = called(subject, dtype=torch.bfloat16)
    assert has_no_weights(subject)
    assert (image.shape, image.dtype, image.is_meta, kwargs) == (
        (1, 3, 224, 224),
        torch.bfloat16,
        True,
        {},
    )


def test_a_stated_batch_is_one_that_can_train():
    assert load("timm:mobilenetv4_conv_small").defaults[0].shape == (2, 3, 224, 224)


@pytest.mark.parametrize(
    ("spec", "said"),
    [
        ("timm:resnet5O", "timm:resnet50"),
        ("timm:resnet50.a1_in1", "timm:resnet50.a1_in1k"),
        ("timm:hf-hub:someone/net", "Try hf:someone/net"),
        ("resnet50", "Did you mean timm:resnet50?"),
        ("tim:resnet50", "timm"),
        ("someone/net", "hf:someone/net"),
        ("https://huggingface.co/someone/net", "Did you mean hf:someone/net?"),
        ("weights.safetensors", "a file of weights"),
        ("train.py", "train.py:NAME"),
        ("torch.nn:Identit", "Did you mean Identity"),
        ("torch.nm:Identity", "no module torch.nm. Did you mean"),
        ("torch.nn:Linear", "called with no arguments"),
        ("os:getcwd", "returned a str; expected an nn.Module"),
        ("os:sep", "is a str"),
        ("absent.py:net", "there is no file absent.py"),
        ("absent.pt2", "there is no file absent.pt2"),
        ("~no_such_user/net.pt2", "there is no file"),
        ("hf:./absent", "there is no such folder"),
        ("hf:.", "there is no config.json"),
        ("hf:", "needs a name"),
        ("", "Expected timm:NAME"),
    ],
)
def test_an_unknown_model_says_what_may_be_meant(spec, said):
    with pytest.raises(InputError) as caught:
        load(spec)
    assert said in str(caught.value)


@pytest.mark.parametrize(("spec", "name"), [("timm:resnet18", "timm"), ("hf:x", "transformers")])
def test_a_missing_library_says_what_to_install(monkeypatch, spec, name):
    monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(InputError, match=f"pip install {name}"):
        load(spec)


def test_a_wrong_shape_names_the_layer_and_what_it_expects():
    message = failure(load("timm:resnet18"), "1x224x224x3")
    assert message.startswith("--input 1x224x224x3 does not suit timm:resnet18")
    assert "layer 'conv1'" in message
    assert "It expects batch x 3 x height x width" in message
    assert "states --input 1x3x224x224" in message


@pytest.mark.parametrize(
    ("fields", "head", "inputs"),
    [
        (LLAMA, "LlamaForCausalLM", ["2x8"]),
        (LLAMA | {"architectures": ["LLaMAForCausalLM"]}, "LlamaForCausalLM", ["2x8"]),
        (BERT, "BertForMaskedLM", ["2x8", "attention_mask=2x8"]),
        (BERT | {"architectures": ["BertForPreTraining"]}, "BertForPreTraining", ["2x8"]),
        (
            BERT | {"architectures": ["BertForQuestionAnswering"]},
            "BertForQuestionAnswering",
            ["2x8"],
        ),
        (
            BERT | {"architectures": ["BertForTokenClassification"]},
            "BertForTokenClassification",
            ["2x8"],
        ),
        (
            BERT | {"architectures": ["BertForSequenceClassification"], "num_labels": 1},
            "BertForSequenceClassification",
            ["2x8"],
        ),
        (T5, "T5ForConditionalGeneration", ["2x8", "labels=2x5"]),
        (VIT, "ViTForImageClassification", []),
        (WHISPER, "WhisperForConditionalGeneration", []),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_arguments_of_a_transformer_give_a_loss(tmp_path, fields, head, inputs):
    subject = configured(tmp_path, fields)
    assert type(subject.module).__name__ == head
    assert has_no_weights(subject)
    _, kwargs = called(subject, *inputs)
    assert not kwargs.get("use_cache")
    assert next(iter(kwargs)) == subject.module.main_input_name
    real = {
        k: torch.ones_like(v, device="cpu") if torch.is_tensor(v) else v for k, v in kwargs.items()
    }
    assert type(subject.module)(subject.module.config)(**real).loss.requires_grad


def test_inference_has_no_labels(tmp_path):
    _, kwargs = called(configured(tmp_path, T5), "2x8", training=False)
    assert {name: tensor.dtype for name, tensor in kwargs.items()} == dict.fromkeys(
        ["input_ids", "decoder_input_ids"], torch.int64
    )


@pytest.mark.parametrize("key", ["dtype", "torch_dtype"])
def test_weights_and_inputs_have_the_type_of_the_configuration(tmp_path, key):
    subject = configured(tmp_path, VIT | {key: "bfloat16"})
    assert {p.dtype for p in subject.module.parameters()} == {torch.bfloat16}
    assert called(subject)[1]["pixel_values"].dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("inputs", "said"),
    [
        ([], "--input is needed"),
        (["8"], "expects a batch first"),
        (["2x17"], "has positions for at most 16 tokens"),
        (["2x8", "lables=2x8"], "Did you mean labels?"),
        (["labels=2x8", "labels=2x8"], "labels is given twice"),
    ],
)
def test_inputs_that_a_transformer_cannot_take_are_refused(tmp_path, inputs, said):
    with pytest.raises(InputError) as caught:
        called(configured(tmp_path, BERT), *inputs)
    assert said in str(caught.value)


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ('{"model_type": "llama",', "is not JSON"),
        ("[]", "expected an object"),
        ("{}", "model_type is missing"),
        (json.dumps(LLAMA | {"model_type": "lama"}), "Did you mean llama"),
        (json.dumps(LLAMA | {"hidden_size": "32"}), 'hidden_size is "32"'),
        (json.dumps(LLAMA | {"num_attention_heads": 0}), "num_attention_heads is 0"),
        (json.dumps(LLAMA | {"num_hidden_layers": 10**9}), "num_hidden_layers is"),
        (json.dumps(LLAMA | {"architectures": "LlamaModel"}), "architectures is"),
        (json.dumps(LLAMA | {"dtype": "int8"}), 'dtype is "int8"'),
        (json.dumps(LLAMA | {"rms_norm_eps": "small"}), "rms_norm_eps"),
    ],
)
def test_a_damaged_configuration_names_the_file_and_the_field(tmp_path, text, said):
    (tmp_path / "config.json").write_text(text)
    with pytest.raises(InputError, match=r"config\.json") as caught:
        load(f"hf:{tmp_path}")
    assert said in str(caught.value)


def test_code_beside_a_configuration_is_never_run(tmp_path):
    marker = tmp_path / "ran"
    (tmp_path / "custom.py").write_text(f"open({str(marker)!r}, 'w').close()")
    code = {"auto_map": {"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.Net"}}
    for unknown in {"model_type": "custom"}, {"architectures": ["Net"]}:
        with pytest.raises(InputError, match=r"custom\.Net.*runs no code from a model hub"):
            configured(tmp_path, LLAMA | code | unknown)
    with pytest.warns(UserWarning, match="auto_map is not run"):
        assert type(configured(tmp_path, LLAMA | code).module).__name__ == "LlamaForCausalLM"
    assert not marker.exists()


@pytest.mark.parametrize("key", ["attn_implementation", "_attn_implementation_internal"])
def test_a_configuration_cannot_ask_for_kernels_from_a_hub(tmp_path, key):
    kernel = {key: "someone/attention"}
    fields = {"model_type": "clip", "text_config": ENCODER | kernel, "vision_config": ENCODER}
    with pytest.warns(UserWarning, match="someone/attention' is ignored"):
        config = configured(tmp_path, fields | kernel).module.config
    assert {config._attn_implementation, config.text_config._attn_implementation} == {"sdpa"}


def test_a_constructor_cannot_fetch_a_kernel(tmp_path, monkeypatch):
    from transformers import LlamaForCausalLM
    from transformers.integrations import hub_kernels

    fetched = []
    monkeypatch.setattr(hub_kernels, "is_kernels_available", lambda: True)
    monkeypatch.setattr(hub_kernels, "get_kernel_hub", lambda *a, **k: fetched.append(a), False)
    monkeypatch.setattr(LlamaForCausalLM, "post_init", lambda _: hub_kernels.get_kernel("a/b"))
    with pytest.raises(InputError, match="runs no code from a model hub"):
        configured(tmp_path, LLAMA)
    assert not fetched


@pytest.mark.parametrize(
    "spec", ["my_nets:Net", "my_nets.py:Net", "./my_nets.py:build", "my_nets:made"]
)
def test_the_users_own_code_is_found_in_the_current_folder(tmp_path, spec):
    written(
        tmp_path,
        """
        class Net(nn.Linear):
            def __init__(self):
                super().__init__(4, 2)
                self.rates = [rate.item() for rate in torch.linspace(0, 1, 3)]
                self.scale = torch.ones(2)
        def build():
            return Net().to("cuda").cuda().to(device="cpu")
        made = Net()
        """,
    )
    subject = load(spec)
    assert has_no_weights(subject)
    assert subject.module.rates == [0, 0.5, 1]
    assert "scale" in dict(subject.module.named_buffers())
    with pytest.raises(InputError, match="--input is needed, as in --input 8x4"):
        called(subject)
    with pytest.raises(InputError, match="too many positional arguments"):
        called(subject, "1x4", "1x4")


def test_a_file_in_a_package_can_import_its_neighbours(tmp_path):
    (package := tmp_path / "src" / "my_nets").mkdir(parents=True)
    written(package, "WIDTH = 7", "__init__.py")
    written(package, "from . import WIDTH\ndef net(): return nn.Linear(WIDTH, 1)", "small.py")
    assert load("src/my_nets/small.py:net").module.in_features == 7


@pytest.mark.parametrize(
    ("code", "said"),
    [
        ("def net(:", "SyntaxError"),
        ("import absent_library", "needs absent_library"),
        ("raise SystemExit(2)", "importing my_nets.py failed"),
        ("def net(): return 1 / 0", "my_nets.py:3): ZeroDivisionError"),
        ("def net(): return nn.LazyLinear(3)", "weight has no shape before the first call"),
        ("def make_it(): pass", "It has make_it"),
    ],
)
def test_a_fault_in_the_users_code_is_told(tmp_path, code, said):
    written(tmp_path, code)
    with pytest.raises(InputError) as caught:
        load("my_nets.py:net")
    assert said in str(caught.value)


def test_example_inputs_are_the_default_and_give_their_types(tmp_path):
    written(
        tmp_path,
        "def net(): return nn.Identity(), (torch.zeros(2, 5).long(), 3), {'y': torch.zeros(2)}",
    )
    subject = load("my_nets:net")
    assert list(map(str, subject.defaults)) == ["2x5:int64", "y=2"]
    (ids, number), kwargs = called(subject, "y=4", "4x9", dtype=torch.float16)
    assert (ids.shape, ids.dtype, number) == ((4, 9), torch.int64, 3)
    assert (kwargs["y"].shape, kwargs["y"].dtype) == ((4,), torch.float16)


class Tagger(nn.Module):
    def __init__(self, shift=0):
        super().__init__()
        self.words, self.head, self.shift = nn.Embedding(10, 4), nn.Linear(4, 10), shift
        self.head.weight, self.calls = self.words.weight, 0
        self.scale = torch.ones(4)

    def forward(self, ids, extra):
        self.calls += 1
        ids = ids + self.shift if self.shift else ids[:, :-1]
        steps = torch.arange(ids.shape[1], device=ids.device).float()[:, None]
        return self.head(self.words(ids) * self.scale.to(ids.device) + extra + steps)


def test_what_goes_into_an_embedding_is_int64():
    model = Tagger()
    (ids,), kwargs = called(subject_of(model), "2x5", "extra=4")
    assert (ids.dtype, kwargs["extra"].dtype) == (torch.int64, torch.float32)
    assert model.calls == 0
    assert not model.words.weight.is_meta


@pytest.mark.skipif(torch.__version__ < "2.14", reason="its meta kernel takes any indices")
def test_indices_that_are_computed_need_their_type():
    assert "--input 2x5:int64" in failure(subject_of(Tagger(shift=1).to("meta")), "2x5", "4")


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    path = tmp_path_factory.mktemp("exported") / "tagger.pt2"
    sizes = {"ids": {0: Dim("batch", max=64), 1: 2 * Dim("half", min=3, max=99)}, "extra": None}
    example = (torch.ones(2, 6, dtype=torch.int64),), {"extra": torch.ones(4)}
    torch.export.save(torch.export.export(Tagger(1), *example, dynamic_shapes=sizes), path)
    return path


def test_an_exported_program_keeps_its_layers_and_ties_and_has_no_weights(program):
    subject = load(program)
    assert has_no_weights(subject)
    assert list(map(str, subject.defaults)) == ["2x6:int64", "extra=4"]
    assert subject.module.head.weight is subject.module.words.weight
    args, kwargs = called(subject, "64x10", "4")
    assert subject.module.train()(*args, **kwargs).shape == (64, 10, 10)


@pytest.mark.parametrize(
    ("inputs", "said"),
    [
        (["65x6", "4"], "size 1 is 65; expected at most 64"),
        (["2x7", "4"], "size 2 is 7; expected a multiple of 2"),
        (["2x4", "4"], "size 2 is 4; expected at least 6"),
        (["2x6", "5"], "size 1 is 5; expected 4"),
        (["2", "4"], "it has 1 sizes; expected 2"),
        (["2x6"], "as in --input 2x6:int64 --input extra=4"),
    ],
)
def test_an_exported_program_takes_only_its_own_sizes(program, inputs, said):
    with pytest.raises(InputError) as caught:
        called(load(program), *inputs)
    assert said in str(caught.value)


def test_the_data_of_an_exported_program_is_not_read(program, monkeypatch):
    opened, real_open = [], zipfile.ZipFile.open

    def spy(archive, name, mode="r", *args, **kwargs):
        opened.extend([name] * (mode == "r"))
        return real_open(archive, name, mode, *args, **kwargs)

    monkeypatch.setattr(zipfile.ZipFile, "open", spy)
    load(program)
    assert {name.rpartition(".")[2] for name in opened if "/data/" in name} == {"json"}


def test_another_kind_of_file_is_not_an_exported_program(program, tmp_path):
    (tmp_path / "cut.pt2").write_bytes(program.read_bytes()[:2000])
    torch.save({}, tmp_path / "state.pt2")
    for name in "cut.pt2", "state.pt2":
        with pytest.raises(InputError, match=rf"{name} .*torch\.export\.save"):
            load(name)
