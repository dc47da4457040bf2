"""A stock diffusers pipeline in a block, loaded paged, gives the picture that it gives without."""

import json
import runpy
from pathlib import Path

import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file

import snugfit
from snugfit.checkpoint.streaming import has_pages
from snugfit.errors import InputError, UnsupportedError

diffusers = pytest.importorskip("diffusers")
from snugfit.integrations.diffusers import from_pretrained  # noqa: E402

ABSENT = dict.fromkeys(("safety_checker", "feature_extractor"))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    torch.manual_seed(0)
    unet = diffusers.UNet2DConditionModel(
        8,
        block_out_channels=(64, 128),
        layers_per_block=1,
        cross_attention_dim=96,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
    )
    vae = diffusers.AutoencoderKL(
        down_block_types=["DownEncoderBlock2D"] * 2,
        up_block_types=["UpDecoderBlock2D"] * 2,
        block_out_channels=(32, 32),
    )
    sizes = {"hidden_size": 96, "intermediate_size": 192, "num_attention_heads": 2}
    tokens = {"vocab_size": 100, "bos_token_id": 0, "eos_token_id": 1}
    text = transformers.CLIPTextConfig(num_hidden_layers=1, **sizes, **tokens)
    scheduler = diffusers.DDIMScheduler(steps_offset=1, clip_sample=False)
    words = {"<|startoftext|>": 0, "<|endoftext|>": 1, "a</w>": 2}
    tokenizer = transformers.CLIPTokenizer(words, [], model_max_length=8)
    parts = vae, transformers.CLIPTextModel(text), tokenizer, unet, scheduler, None, None
    path = tmp_path_factory.mktemp("pipeline")
    diffusers.StableDiffusionPipeline(*parts, requires_safety_checker=False).save_pretrained(path)
    return path


@torch.no_grad()
def picture(pipe):
    pipe.set_progress_bar_config(disable=True)
    prompt, other = pipe.text_encoder(torch.arange(16).view(2, 8))[0].chunk(2)
    noise = torch.Generator().manual_seed(1)
    given = {"prompt_embeds": prompt, "negative_prompt_embeds": other, "generator": noise}
    return torch.from_numpy(pipe(**given, num_inference_steps=4, output_type="np").images)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_pipeline_with_weights_of_three_times_the_budget(folder, dtype):
    options = {"dtype": dtype, **ABSENT}
    plain = diffusers.DiffusionPipeline.from_pretrained(folder, **options)
    # Weights that are mapped from a file lie at other addresses, and then products round otherwise.
    for model in plain.unet, plain.vae, plain.text_encoder:
        model._apply(torch.Tensor.clone)
    pipe = from_pretrained(folder, **options)
    size = sum(weight.nbytes for weight in plain.unet.parameters()) // 3
    with snugfit.budget(size, pipe, methods=["offload", "recompute"]) as scope:
        got = picture(pipe)
    torch.testing.assert_close(got, picture(plain), rtol=0, atol=0)
    assert snugfit.report(scope).measured_peak <= size
    assert has_pages(pipe.unet)
    assert has_pages(pipe.text_encoder)
    for model in pipe.unet, pipe.vae, pipe.text_encoder:
        snugfit.release(model)


def test_a_vae_is_tiled_with_no_seams():
    torch.manual_seed(0)
    blocks = {
        "down_block_types": ["DownEncoderBlock2D"] * 3,
        "up_block_types": ["UpDecoderBlock2D"] * 3,
    }
    vae = diffusers.AutoencoderKL(block_out_channels=(32, 32, 32), **blocks).double().eval()
    latents = torch.randn(1, 4, 32, 32, dtype=torch.float64)
    with torch.no_grad():
        want = vae.decode(latents).sample
        with snugfit.budget("14MiB", vae) as scope:
            got = vae.decode(latents).sample
    torch.testing.assert_close(got, want, rtol=1e-9, atol=1e-11)
    assert snugfit.report(scope).tiles > 1


def test_one_model_with_the_older_names_of_attention(folder, tmp_path):
    (tmp_path / "config.json").write_text((folder / "vae/config.json").read_text())
    name = "diffusion_pytorch_model.safetensors"
    weights = load_file(folder / "vae" / name)
    save_file({key.replace("to_q", "query"): it for key, it in weights.items()}, tmp_path / name)
    vae = from_pretrained(tmp_path, pipeline_class=diffusers.AutoencoderKL)
    assert has_pages(vae)
    snugfit.release(vae)
    torch.testing.assert_close(dict(vae.state_dict()), weights, rtol=0, atol=0)


def test_what_cannot_be_loaded_is_named(folder, tmp_path):
    with pytest.raises(UnsupportedError, match="device_map"):
        from_pretrained(folder, device_map="balanced")
    with pytest.raises(InputError, match=r"model_index\.json"):
        from_pretrained(tmp_path)
    config = json.loads((folder / "vae/config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"latent_channels": 8}))
    name = "diffusion_pytorch_model.safetensors"
    (tmp_path / name).symlink_to(folder / "vae" / name)
    with pytest.raises(InputError, match="wrong shape"):
        from_pretrained(tmp_path, pipeline_class=diffusers.AutoencoderKL)
    assert type(diffusers.AutoencoderKL.from_pretrained(folder / "vae").quant_conv.weight) is (
        torch.nn.Parameter
    )


def test_the_example(folder, tmp_path, monkeypatch, capsys):
    options = "--budget", "8MiB", "--steps", "2", "--output", str(tmp_path / "picture.png")
    monkeypatch.setattr("sys.argv", ["diffusion.py", str(folder), "a", *options])
    runpy.run_path(str(Path(__file__).parents[2] / "examples/diffusion.py"))
    assert Image.open(tmp_path / "picture.png").size == (16, 16)
    assert "measured peak" in capsys.readouterr().out
