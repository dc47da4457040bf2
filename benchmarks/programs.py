"""Whole programs in one block of `snugfit.budget`, beside plain PyTorch.

Usage: python -m benchmarks.programs [vae | pipeline | dpo | wgan | pinn | long ...]

Each side runs in a process of its own. All weights are random, but for `dpo`, which downloads
HuggingFaceTB/SmolLM2-135M-Instruct.
"""

import ctypes
import gc
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from statistics import median
from typing import Any, NamedTuple

import diffusers
import torch
import transformers
from torch import Tensor, nn

import snugfit
from benchmarks.measuring import MiB, isolated, resident_mib
from snugfit.integrations.diffusers import from_pretrained

Program = Callable[[], Tensor]
Build = Callable[[bool], tuple[tuple[object, ...], Program]]  # told whether to build a toy


class Result(NamedTuple):
    mib: float
    seconds: float
    values: Any  # an array, since a tensor would not outlive its process


def measure(build: Build, mib: float | None, runs: int = 1) -> Result:
    """Returns the peak above what the process held before the models were built, and the best time.
    A toy of the same program first loads the libraries."""

    def run(is_toy: bool) -> Result:
        gc.collect()
        ctypes.CDLL(None).malloc_trim(0)
        before, seconds = resident_mib("VmRSS"), []
        torch.manual_seed(0)
        models, program = build(is_toy)
        Path("/proc/self/clear_refs").write_text("5")
        with snugfit.budget(int(mib * MiB), *models) if mib else nullcontext():
            for _ in range(1 if is_toy else runs):
                began = time.perf_counter()
                values = program().detach().numpy()
                seconds.append(time.perf_counter() - began)
            return Result(resident_mib("VmHWM") - before, min(seconds), values)

    run(is_toy=True)
    return run(is_toy=False)


def shown(name: str, way: str, found: Result, plain: Result | None = None) -> Result:
    line = f"{name:9} {way:26} {found.mib:6.0f} MiB {found.seconds:7.1f} s"
    if plain:
        got, want = torch.from_numpy(found.values), torch.from_numpy(plain.values)
        line += f", {found.mib / plain.mib:.2f} of the memory, {found.seconds / plain.seconds:.2f}x"
        line += f", relative error {(got - want).norm() / want.norm():.1e}"
    print(line, flush=True)
    return found


def beside_plain(name: str, build: Build, share: float, runs: int = 1) -> None:
    """The budget is a little under `share` of the plain peak, which includes library code."""
    plain = shown(name, "plain", isolated(measure, build, None, runs))
    mib = share * plain.mib - 96
    shown(name, f"snugfit in {mib:.0f} MiB", isolated(measure, build, mib, runs), plain)


def _autoencoder(widths: tuple[int, ...]) -> Any:
    blocks = {
        "down_block_types": ["DownEncoderBlock2D"] * 4,
        "up_block_types": ["UpDecoderBlock2D"] * 4,
    }
    return diffusers.AutoencoderKL(
        block_out_channels=widths, layers_per_block=2, sample_size=512, **blocks
    ).eval()


def _vae(tiles: bool, is_toy: bool) -> tuple[tuple[object, ...], Program]:
    model = _autoencoder((32,) * 4 if is_toy else (128, 256, 512, 512))
    model.enable_tiling() if tiles else None
    latents = torch.randn(1, 4, *[32 if is_toy else 128] * 2)
    return (model,), torch.no_grad()(lambda: model.decode(latents).sample)


def vae() -> None:
    """Stable Diffusion's VAE decodes 1024 x 1024."""
    plain = shown("vae", "plain", isolated(measure, partial(_vae, False), None))
    shown("vae", "enable_tiling", isolated(measure, partial(_vae, True), None), plain)
    shown("vae", "snugfit in 512 MiB", isolated(measure, partial(_vae, False), 512), plain)


def save_pipeline(folder: Path, width: int) -> None:
    """Saves a text-to-image pipeline in Stable Diffusion's form, which takes embeddings."""
    torch.manual_seed(0)
    unet = diffusers.UNet2DConditionModel(
        32,
        block_out_channels=(width, 2 * width, 4 * width, 4 * width),
        cross_attention_dim=768,
    )
    scheduler = diffusers.DDIMScheduler(steps_offset=1, clip_sample=False)
    parts = _autoencoder((32, 64, 64, 64)), None, None, unet, scheduler, None, None
    diffusers.StableDiffusionPipeline(*parts, requires_safety_checker=False).save_pretrained(folder)


def _pipeline(folder: Path, way: str, is_toy: bool) -> tuple[tuple[object, ...], Program]:
    load = from_pretrained if way == "snugfit" else diffusers.DiffusionPipeline.from_pretrained
    absent = dict.fromkeys(("text_encoder", "tokenizer", "safety_checker", "feature_extractor"))
    pipe = load(folder / ("toy" if is_toy else "full"), **absent)
    pipe.set_progress_bar_config(disable=True)
    if way == "group offloading":
        cpu, disk = torch.device("cpu"), tempfile.mkdtemp(dir=folder)
        pipe.enable_group_offload(cpu, cpu, "leaf_level", offload_to_disk_path=disk)
    prompts = {key: torch.randn(1, 77, 768) for key in ("prompt_embeds", "negative_prompt_embeds")}

    def program() -> Tensor:
        noise = torch.Generator().manual_seed(1)
        return pipe(**prompts, num_inference_steps=4, generator=noise, output_type="pt").images

    return (pipe,), program


def pipeline() -> None:
    """Stable Diffusion's U-Net, with weights of four times the budget, makes 256 x 256."""
    with tempfile.TemporaryDirectory(dir="/var/tmp") as name:
        folder = Path(name)
        isolated(save_pipeline, folder / "toy", 32)
        isolated(save_pipeline, folder / "full", 320)
        mib = sum(file.stat().st_size for file in folder.glob("full/*/*.safetensors")) / MiB / 4
        plain = None
        for way in "plain", "group offloading", "snugfit":
            budget = mib if way == "snugfit" else None
            found = isolated(measure, partial(_pipeline, folder, way), budget, 2)
            shown("pipeline", f"snugfit in {mib:.0f} MiB" if budget else way, found, plain)
            plain = plain or found


def _dpo(is_toy: bool) -> tuple[tuple[object, ...], Program]:
    import datasets
    import trl

    transformers.logging.set_verbosity_error()

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    config = transformers.AutoConfig.from_pretrained(name, num_hidden_layers=1 if is_toy else 30)
    model, reference = (
        transformers.AutoModelForCausalLM.from_pretrained(name, config=config, dtype=torch.float32)
        for _ in range(2)
    )
    text = " ".join(topics.values()).split()
    parts = [" ".join(text[400 * at : 400 * at + 400]) for at in range(12)]
    pairs = {"prompt": ["Explain."] * 6, "chosen": parts[:6], "rejected": parts[6:]}
    settings = trl.DPOConfig(
        tempfile.mkdtemp(),
        per_device_train_batch_size=2,
        max_steps=1 if is_toy else 3,
        max_length=32 if is_toy else 512,
        logging_steps=1,
        save_strategy="no",
        use_cpu=True,
        bf16=False,
        disable_tqdm=True,
        report_to=[],
    )
    data = datasets.Dataset.from_dict(pairs)
    trainer = trl.DPOTrainer(
        model, reference, settings, train_dataset=data, processing_class=tokenizer
    )
    trainer.remove_callback(transformers.PrinterCallback)

    def program() -> Tensor:
        trainer.train()
        return torch.tensor([it["loss"] for it in trainer.state.log_history if "loss" in it])

    return (model, reference), program


def _gradients(*models: nn.Module) -> Tensor:
    weights = (weight for model in models for weight in model.parameters())
    return torch.cat([weight.grad.flatten() for weight in weights if weight.grad is not None])


def _slope(y: Tensor, x: Tensor) -> Tensor:
    return torch.autograd.grad(y.sum(), x, create_graph=True)[0]


def _wgan(is_toy: bool) -> tuple[tuple[object, ...], Program]:
    def network(outputs: int) -> nn.Module:
        blocks = ((nn.Conv2d(32, 32, 3, padding=1), nn.LeakyReLU(0.2)) for _ in range(12))
        body = (layer for block in blocks for layer in block)
        return nn.Sequential(nn.Conv2d(3, 32, 1), *body, nn.Conv2d(32, outputs, 1))

    generator, critic, side = network(3), network(1), 16 if is_toy else 128
    optimizers = [torch.optim.Adam(model.parameters(), 1e-4) for model in (generator, critic)]

    def program() -> Tensor:
        real = torch.randn(16, 3, side, side)
        fake, share = generator(torch.randn_like(real)), torch.rand(16, 1, 1, 1)
        mixed = (share * real + (1 - share) * fake.detach()).requires_grad_()
        penalty = (_slope(critic(mixed), mixed).flatten(1).norm(dim=1) - 1).square().mean()
        critic.zero_grad()
        (critic(fake.detach()).mean() - critic(real).mean() + 10 * penalty).backward()
        optimizers[1].step()
        generator.zero_grad()
        (-critic(fake).mean()).backward()
        optimizers[0].step()
        return _gradients(generator, critic)

    return (), program


def _pinn(is_toy: bool) -> tuple[tuple[object, ...], Program]:
    """Burgers' equation, on 100,000 collocation points."""
    body = (layer for _ in range(8) for layer in (nn.Linear(64, 64), nn.Tanh()))
    model = nn.Sequential(nn.Linear(2, 64), nn.Tanh(), *body, nn.Linear(64, 1))
    optimizer = torch.optim.Adam(model.parameters())

    def program() -> Tensor:
        points = torch.rand(100 if is_toy else 100_000, 2, requires_grad=True)
        u = model(points)[:, 0]
        u_t, u_x = _slope(u, points).unbind(1)
        optimizer.zero_grad()
        (u_t + u * u_x - 0.01 * _slope(u_x, points)[:, 1]).square().mean().backward()
        optimizer.step()
        return _gradients(model)

    return (), program


def _long(size: str) -> None:
    layers = (layer for _ in range(12) for layer in (nn.Linear(64, 64), nn.GELU(), nn.Dropout(0.1)))
    model, losses, seconds, mibs = nn.Sequential(*layers), [], [], []
    optimizer = torch.optim.AdamW(model.parameters())
    with snugfit.budget(size) as scope:
        for _ in range(1000):
            began = time.perf_counter()
            optimizer.zero_grad()
            output = model(torch.randn(1024, 64))
            (loss := nn.functional.cross_entropy(output, torch.randint(64, (1024,)))).backward()
            optimizer.step()
            losses.append(loss.item())
            seconds.append(time.perf_counter() - began)
            mibs.append(resident_mib("VmRSS"))
    print(
        f"long      {size}: steps 100 to 200 take {1e3 * median(seconds[100:200]):.1f} ms, and the "
        f"last 100 take {1e3 * median(seconds[-100:]):.1f} ms. Memory grows by "
        f"{max(mibs[-100:]) - max(mibs[100:200]):.2f} MiB between them. "
        f"{snugfit.report(scope).ops_recomputed} ops were recomputed."
    )


def long() -> None:
    """A thousand steps in one block, with room to spare and without."""
    for size in "1GiB", "5MiB":
        isolated(_long, size)


JOBS: dict[str, Callable[[], None]] = {
    "vae": vae,
    "pipeline": pipeline,
    "dpo": partial(beside_plain, "dpo", _dpo, 1 / 3),
    "wgan": partial(beside_plain, "wgan", _wgan, 1 / 4, runs=3),
    "pinn": partial(beside_plain, "pinn", _pinn, 1 / 4, runs=3),
    "long": long,
}

if __name__ == "__main__":
    for job in sys.argv[1:] or JOBS:
        JOBS[job]()
