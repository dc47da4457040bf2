"""Models that are larger than their budget: training, LoRA, Trainer, and inference.

Usage: python -m benchmarks.paging [adamw | lora | gpt2 | inference | cached ...] [--scale 0.05]

At full scale, adamw needs 50 GB of free disk. gpt2 downloads openai-community/gpt2.
`cached` is the half of `inference` in which the files are in the page cache.
"""

import argparse
import ctypes
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from pydoc_data.topics import topics

import accelerate
import peft
import torch
import transformers
from safetensors.torch import load_file
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

import snugfit
from benchmarks.measuring import MiB, isolated, resident_mib
from snugfit.checkpoint.folders import SHARD_BYTES, write_folder
from snugfit.checkpoint.shards import find_tensors
from snugfit.integrations.transformers import FitCallback, from_pretrained

GPT2 = "openai-community/gpt2"
PROMPT, NEW_TOKENS = 128, 8
LIBRARY_ALLOWANCE = 64  # MiB for code and Python objects, which a budget does not cover

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


class Meter:
    """Counts from the moment when a toy job has loaded the libraries."""

    def __init__(
        self, prepare: Callable[[LlamaForCausalLM], torch.nn.Module] = lambda m: m
    ) -> None:
        toy = prepare(LlamaForCausalLM(llama_config(1e-4, 2048, 8192, 1, 32000)))
        with tempfile.TemporaryDirectory() as folder:
            trainer(toy, random_tokens(2, 8, 32), folder, 2, [FitCallback("min")]).train()
        snugfit.release(toy)
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
        self._resident, self._written = resident_mib("VmRSS"), self._bytes_written()
        self._began = time.perf_counter()

    @property
    def mib(self) -> float:
        return resident_mib("VmHWM") - self._resident

    def __str__(self) -> str:
        written = (self._bytes_written() - self._written) / 2**30
        seconds = time.perf_counter() - self._began
        return f"peak {self.mib:.0f} MiB, {seconds:.1f} s, {written:.2f} GiB written"

    @staticmethod
    def _bytes_written() -> int:
        rows = dict(line.split(": ") for line in Path("/proc/self/io").read_text().splitlines())
        return int(rows["write_bytes"])


def llama_config(scale: float, width: int, inner: int, depth: int, words: int) -> LlamaConfig:
    """`scale` multiplies the number of parameters."""

    def scaled(size: int) -> int:
        return max(1, round(size * scale**0.5 / 64)) * 64

    return LlamaConfig(
        hidden_size=scaled(width),
        intermediate_size=scaled(inner),
        vocab_size=scaled(words),
        num_hidden_layers=depth,
        num_attention_heads=scaled(width) // 64,
    )


def write_llama(folder: Path, config: LlamaConfig, dtype: torch.dtype) -> str:
    def random(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
        for part in tensor.flatten().split(2**22):
            values = torch.ones(len(part)) if tensor.ndim == 1 else 0.02 * torch.randn(len(part))
            yield values.to(dtype).view(torch.uint8)

    torch.manual_seed(0)
    with torch.device("meta"):
        model = LlamaForCausalLM(config).to(dtype)
    config.architectures, config.dtype = ["LlamaForCausalLM"], dtype
    state = model.state_dict()
    write_folder(folder, state, config.save_pretrained, shard_bytes=SHARD_BYTES, pieces=random)
    count = model.num_parameters()
    return f"{count / 1e9:.2f} billion parameters, {count * dtype.itemsize / MiB:.0f} MiB"


def random_tokens(rows: int, length: int, words: int) -> torch.Tensor:
    return torch.randint(words, (rows, length), generator=torch.Generator().manual_seed(0))


def trainer(model, tokens, folder, steps: int, callbacks: list, batch: int = 1) -> Trainer:
    arguments = TrainingArguments(
        folder,
        max_steps=steps,
        per_device_train_batch_size=batch,
        logging_steps=1,
        save_strategy="no",
        use_cpu=True,
        disable_tqdm=True,
    )
    rows = [{"input_ids": row, "labels": row} for row in tokens]
    found = Trainer(model, arguments, train_dataset=rows, callbacks=callbacks)
    found.remove_callback(transformers.PrinterCallback)
    return found


def losses_of(done: Trainer) -> list[float]:
    return [row["loss"] for row in done.state.log_history if "loss" in row]


def scaled_budget(mib: int, scale: float) -> int:
    return int(max(mib * scale, 192) * MiB)


def adamw(folder: Path, scale: float) -> None:
    size = write_llama(folder / "in", llama_config(scale, 2048, 8192, 28, 32000), torch.float32)
    budget = scaled_budget(4096, scale)
    print(f"adamw: {size}, budget {budget // MiB} MiB", flush=True)
    isolated(adamw_job, folder, budget, round(1024 * scale**0.5))


def adamw_job(folder: Path, budget: int, length: int) -> None:
    meter = Meter()
    with torch.device("meta"):
        model = LlamaForCausalLM(LlamaConfig.from_pretrained(folder / "in", use_cache=False))
    snugfit.load(snugfit.fit(model, budget), folder / "in")
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    snugfit.fit(model, budget, optimizer=optimizer)
    print(f"  loaded: {meter}", flush=True)
    tokens = random_tokens(1, length, model.config.vocab_size)
    for step in 1, 2:
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"  step {step} of {length} tokens, loss {loss.item():.4f}: {meter}", flush=True)
    snugfit.save(model, folder / "out")
    print(f"  saved: {meter}", flush=True)


def lora(folder: Path, scale: float) -> None:
    config = llama_config(scale, 3072, 8192, 25, 32000)
    size, budget = write_llama(folder / "in", config, torch.bfloat16), scaled_budget(3072, scale)
    print(f"lora: {size}, budget {budget // MiB} MiB", flush=True)
    isolated(lora_job, folder, budget)
    names = find_tensors(folder / "out")
    assert all(".lora_" in name for name in names)
    nbytes = sum(file.stat().st_size for file in (folder / "out").iterdir())
    print(f"  the folder has only the adapter: {len(names)} tensors, {nbytes / MiB:.1f} MiB")


def lora_job(folder: Path, budget: int) -> None:
    def adapted(model: LlamaForCausalLM) -> peft.PeftModel:
        return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM"))

    meter = Meter(lambda toy: adapted(toy.bfloat16()))
    model = adapted(from_pretrained(folder / "in", budget))
    tokens = random_tokens(1, 32, model.config.vocab_size)
    run = trainer(model, tokens, folder / "out", 2, [FitCallback()])
    run.train()
    run.save_model()
    print(f"  two steps of 32 tokens, losses {losses_of(run)}: {meter}", flush=True)


def gpt2(folder: Path, scale: float) -> None:
    """`scale` shortens only the run."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(GPT2)
    steps, batch, length = max(2, round(20 * scale)), 2, 256
    text = torch.tensor(tokenizer("\n".join(topics.values()))["input_ids"])
    tokens = text[: steps * batch * length].view(-1, length).numpy()
    print(f"gpt2: {steps} steps of {batch} x {length} tokens of Python's manual", flush=True)
    peak, plain = isolated(gpt2_job, folder / "plain", tokens, batch, None)
    budget = int(peak / 4 - LIBRARY_ALLOWANCE) * MiB
    _, paged = isolated(gpt2_job, folder / "paged", tokens, batch, budget)
    gap = max(abs(a - b) for a, b in zip(plain, paged, strict=True))
    print(f"  losses go from {paged[0]:.4f} to {paged[-1]:.4f}, and differ by at most {gap:.1e}")
    load = transformers.AutoModelForCausalLM.from_pretrained
    pairs = zip(*(load(folder / way).parameters() for way in ("plain", "paged")), strict=True)
    gap = max((a - b).abs().max().item() for a, b in pairs)
    print(f"  plain transformers loads both folders; weights differ by at most {gap:.1e}")


def gpt2_job(folder: Path, tokens, batch: int, budget: int | None) -> tuple[float, list[float]]:
    meter = Meter()
    if budget:
        model, callbacks = from_pretrained(GPT2, budget), [FitCallback()]
    else:
        model, callbacks = transformers.AutoModelForCausalLM.from_pretrained(GPT2), []
    run = trainer(model, torch.tensor(tokens), folder, len(tokens) // batch, callbacks, batch)
    run.train()
    run.save_model()
    print(f"  {f'budget {budget // MiB} MiB' if budget else 'plain'}: {meter}", flush=True)
    return meter.mib, losses_of(run)


def inference(folder: Path, scale: float, colds: tuple[bool, ...] = (False, True)) -> None:
    size = write_llama(folder / "in", llama_config(scale, 2048, 8192, 13, 32000), torch.float32)
    print(f"inference: {size}; a prompt of {PROMPT} tokens, and {NEW_TOKENS} new ones", flush=True)
    isolated(write_offload_folder, folder)
    os.sync()
    runs = [isolated(inference_job, folder, None, is_cold) for is_cold in colds]
    budget = int(min(peak for peak, _ in runs) * MiB)
    runs += [isolated(inference_job, folder, budget, is_cold) for is_cold in colds]
    assert all(tokens == runs[0][1] for _, tokens in runs), "the generated tokens differ"


def cached(folder: Path, scale: float) -> None:
    inference(folder, scale, colds=(False,))


def write_offload_folder(folder: Path) -> None:
    shards = [*(folder / "in").glob("*.safetensors")]
    state = {name: tensor for shard in shards for name, tensor in load_file(shard).items()}
    accelerate.utils.offload_state_dict(folder / "offload", state)


def inference_job(folder: Path, budget: int | None, is_cold: bool) -> tuple[float, list[int]]:
    """Cold files leave the page cache before each pass, as those of a model beyond RAM would."""
    meter, files = Meter(), [*(folder / ("in" if budget else "offload")).iterdir()]
    if budget:
        model = from_pretrained(folder / "in", budget)
    else:
        with accelerate.init_empty_weights():
            model = LlamaForCausalLM(LlamaConfig.from_pretrained(folder / "in")).eval()
        accelerate.disk_offload(model, folder / "offload", "cpu")
    torch.set_grad_enabled(False)
    untimed = 0.0

    def evict(*_: object) -> None:
        nonlocal untimed
        began = time.perf_counter()
        for path in files:
            with path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        untimed += time.perf_counter() - began

    def timed(work) -> tuple[float, torch.Tensor]:
        for path in () if is_cold else files:  # each time, since a host may reclaim idle pages
            with path.open("rb") as file:
                while file.read(MiB):
                    pass
        began = time.perf_counter() - untimed
        result = work()
        return time.perf_counter() - untimed - began, result

    if is_cold:
        model.register_forward_pre_hook(evict)
    prompt = random_tokens(1, PROMPT, model.config.vocab_size)
    forward = min(timed(lambda: model(prompt).logits.argmax(-1))[0] for _ in range(3))
    lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
    seconds, tokens = timed(lambda: model.generate(prompt, do_sample=False, **lengths))
    way = f"{'snugfit' if budget else 'accelerate'}, {'out of' if is_cold else 'in'} the page cache"
    print(f"  {way:34} {meter.mib:5.0f} MiB, forward {forward:.2f} s, generate {seconds:.2f} s")
    return meter.mib, tokens[0].tolist()


if __name__ == "__main__":
    benchmarks = {benchmark.__name__: benchmark for benchmark in (adamw, lora, gpt2, inference)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="|".join(benchmarks))
    parser.add_argument("--scale", type=float, default=1.0, help="of the weights and the budget")
    parser.add_argument("--folder", help="on a disk, for scratch; by default the temporary one")
    options = parser.parse_args()
    known = benchmarks | {"cached": cached}
    for benchmark in [known[name] for name in options.names or benchmarks]:
        with tempfile.TemporaryDirectory(dir=options.folder) as scratch:
            benchmark(Path(scratch), options.scale)
