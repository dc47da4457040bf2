"""Fine-tuning of language models, beside the same job without snugfit.

Usage: python -m benchmarks.language [qlora | sft | compiled | experts | context ...] [--scale 0.05]

`qlora` needs 10 GB of free disk. `sft` downloads HuggingFaceTB/SmolLM2-135M-Instruct.
"""

import argparse
import tempfile
import time
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import numpy as np
import peft
import torch
import transformers

import snugfit
from benchmarks.measuring import MiB, isolated
from benchmarks.models import GPT2, Job
from benchmarks.paging import (
    LIBRARY_ALLOWANCE,
    Meter,
    llama_config,
    losses_of,
    random_tokens,
    scaled_budget,
    write_llama,
)
from snugfit.graph import Phase
from snugfit.integrations.transformers import FitCallback, from_pretrained
from snugfit.units import GiB

CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Result(NamedTuple):
    mib: float
    seconds: float  # of the best step
    values: np.ndarray


def compare(name: str, job: Any, *args: Any, budget_for: Any) -> None:
    """`budget_for` turns the MiB without snugfit into a budget."""
    plain = isolated(job, None, *args)
    print(f"{name}: {plain.mib:.0f} MiB, {plain.seconds:.1f} s a step without snugfit", flush=True)
    found = isolated(job, budget := budget_for(plain.mib), *args)
    error = np.linalg.norm(found.values - plain.values) / np.linalg.norm(plain.values)
    print(
        f"{name}: {found.mib:.0f} MiB in a budget of {budget // MiB}, {found.seconds:.1f} s, "
        f"{found.seconds / plain.seconds:.2f}x, relative error {error:.1e}",
        flush=True,
    )


def half_of(mib: float) -> int:
    return int((mib / 2 - 2 * LIBRARY_ALLOWANCE) * MiB)


def qlora_job(budget: int | None, folder: Path) -> Result:
    adapter = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear")
    meter = Meter(lambda toy: peft.get_peft_model(toy, peft.LoraConfig(task_type="CAUSAL_LM")))
    quantisation = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
    )
    options = {"quantization_config": quantisation, "use_cache": False}
    if budget:
        base = from_pretrained(folder, budget, **options)
    else:
        base = transformers.LlamaForCausalLM.from_pretrained(folder, device_map="cpu", **options)
    base = peft.prepare_model_for_kbit_training(base, use_gradient_checkpointing=False)
    torch.manual_seed(0)
    model, seconds = peft.get_peft_model(base, adapter).train(), []
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer, tokens = torch.optim.AdamW(trained), random_tokens(1, 256, base.config.vocab_size)
    for _ in range(2):
        began = time.perf_counter()
        optimizer.zero_grad()
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        seconds.append(time.perf_counter() - began)
    mib = meter.mib
    return Result(
        mib, min(seconds), np.concatenate([it.detach().flatten().tolist() for it in trained])
    )


def qlora(scale: float) -> None:
    """Two steps on 256 tokens. A Llama of 3 billion parameters is quantised as it loads."""
    with tempfile.TemporaryDirectory(dir="/var/tmp") as name:
        write_llama(Path(name), llama_config(scale, 3072, 8192, 25, 32000), torch.bfloat16)
        budget = scaled_budget(1536 - 2 * LIBRARY_ALLOWANCE, scale)
        compare("qlora", qlora_job, Path(name), budget_for=lambda _: budget)


class Clock(transformers.TrainerCallback):
    def __init__(self) -> None:
        self.seconds: list[float] = []

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._began = time.perf_counter()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.seconds.append(time.perf_counter() - self._began)


def sft_job(budget: int | None, length: int) -> Result:
    import datasets
    import trl

    meter, clock = Meter(), Clock()
    model = transformers.AutoModelForCausalLM.from_pretrained(CHAT_MODEL, dtype=torch.float32)
    words = " ".join(topics.values()).split()
    texts = [" ".join(words[at * length : (at + 1) * length]) for at in range(2)]
    with tempfile.TemporaryDirectory() as folder:
        settings = trl.SFTConfig(
            folder,
            per_device_train_batch_size=1,
            max_steps=2,
            max_length=length,
            logging_steps=1,
            save_strategy="no",
            use_cpu=True,
            bf16=False,
            disable_tqdm=True,
            report_to=[],
        )
        data, fitting = datasets.Dataset.from_dict({"text": texts}), [FitCallback(budget or "auto")]
        run = trl.SFTTrainer(
            model, settings, train_dataset=data, callbacks=[clock, *fitting * bool(budget)]
        )
        run.remove_callback(transformers.PrinterCallback)
        run.train()
    return Result(meter.mib, min(clock.seconds), np.array(losses_of(run)))


def sft(scale: float) -> None:
    """TRL's `SFTTrainer` on 4,096 tokens, with its defaults: checkpointing and a chunked loss."""
    compare("sft", sft_job, round(4096 * scale), budget_for=half_of)


def compiled_gpt2(length: int, depth: int) -> Job:
    torch.manual_seed(0)
    job = Job(GPT2(depth), (torch.randint(50257, (2, length)),))
    for block in job.model.blocks:
        block.compile()
    return job


def compiled_job(budget: int | None, length: int, memory_budget: float = 1.0) -> Result:
    """The compiler's own memory is left out: it has done its work before the count begins."""
    torch._functorch.config.activation_memory_budget = memory_budget

    compiled_gpt2(length, depth=2).step()
    meter, job, seconds = Meter(), compiled_gpt2(length, depth=12), []
    if budget:
        snugfit.fit(job.model, budget)
    for _ in range(4):
        began = time.perf_counter()
        job.step()
        seconds.append(time.perf_counter() - began)
    mib, gradients = meter.mib, (it.grad.flatten()[::97] for it in job.model.parameters())
    return Result(mib, min(seconds), torch.cat([*gradients]).numpy())


def compiled(scale: float) -> None:
    """GPT-2 with compiled blocks, on 2 x 1,024 tokens, beside the compiler's own recomputation."""
    length = round(1024 * scale)
    compare("compiled", compiled_job, length, budget_for=half_of)
    for share in 0.1, 0.5:
        rival = isolated(compiled_job, None, length, share)
        found = isolated(compiled_job, int((rival.mib - LIBRARY_ALLOWANCE) * MiB), length)
        print(
            f"compiled: {rival.mib:.0f} MiB, {rival.seconds:.1f} s with activation_memory_budget="
            f"{share}; snugfit {found.mib:.0f} MiB, {found.seconds:.1f} s, "
            f"{found.seconds / rival.seconds:.2f}x",
            flush=True,
        )


def bytes_read() -> int:
    """Counts what the process has asked of any file, whether it was cached or not."""
    return int(Path("/proc/self/io").read_text().split("rchar:")[1].split()[0])


def experts_job(budget: int | None, folder: Path) -> tuple[Result, float]:
    """Also returns the bytes read for each token after the first."""
    meter, marks = Meter(), []
    load = transformers.AutoModelForCausalLM.from_pretrained
    model = from_pretrained(folder, budget) if budget else load(folder)

    def mark(_: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        marks.append((time.perf_counter(), bytes_read()))
        return scores

    prompt = random_tokens(1, 8, model.config.vocab_size)
    tokens = model.generate(prompt, max_new_tokens=17, do_sample=False, logits_processor=[mark])
    seconds, nbytes = np.subtract(marks[-1], marks[0]) / (len(marks) - 1)
    return Result(meter.mib, seconds, tokens.numpy()), nbytes


def experts(scale: float) -> None:
    """A Mixtral of 16 experts, two to a token, generates in a quarter of its weights."""
    config = transformers.MixtralConfig(
        vocab_size=8000,
        hidden_size=1024,
        intermediate_size=max(1, round(16 * scale)) * 128,
        num_hidden_layers=12,
        num_attention_heads=16,
        num_key_value_heads=4,
        num_local_experts=16,
        eos_token_id=None,
    )
    with tempfile.TemporaryDirectory(dir="/var/tmp") as name:
        (model := transformers.MixtralForCausalLM(config)).save_pretrained(name)
        total = sum(it.nbytes for it in model.parameters())
        active = total - sum(it.nbytes for it in model.parameters() if it.dim() == 3) * 14 / 16
        del model
        plain, _ = isolated(experts_job, None, Path(name))
        found, nbytes = isolated(experts_job, total // 4, Path(name))
    print(
        f"experts: {total / MiB:.0f} MiB of weights, {found.mib:.0f} MiB in a budget of "
        f"{total // 4 // MiB}; a token reads {nbytes / MiB:.0f} MiB, {nbytes / active:.2f}x its "
        f"active weights, in {found.seconds:.2f} s ({plain.seconds:.2f} s in memory); "
        f"the same tokens: {np.array_equal(found.values, plain.values)}",
        flush=True,
    )


def context(scale: float) -> None:
    """Predicts a frozen Llama 8B on a virtual H100, in the memory that checkpointing takes."""
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "vocab_size": 128256}
    config = transformers.LlamaConfig(
        **sizes, num_key_value_heads=8, max_position_embeddings=2**17, use_cache=False
    )
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(config).bfloat16()
        tokens = torch.ones(1, round(16384 * scale), dtype=torch.long)
    for name, weight in model.named_parameters():
        weight.requires_grad_("norm" in name)
    plan = partial(snugfit.plan, model, (), {"input_ids": tokens, "labels": tokens}, device="h100")
    model.gradient_checkpointing_enable()
    budget = plan().plain_peak
    model.gradient_checkpointing_disable()
    found = plan(budget=budget)
    forward = (op for op in found.plain.ops if op.phase is Phase.FORWARD)
    again = sum(op.seconds for op in forward if ".layers." in op.site.module)
    print(
        f"context, predicted for {tokens.numel()} tokens: plain {found.plain_peak / GiB:.1f} GiB, "
        f"{found.plain_step_seconds:.2f} s; in {budget / GiB:.1f} GiB, checkpointing "
        f"{found.plain_step_seconds + again:.2f} s and snugfit {found.step_seconds:.2f} s",
        flush=True,
    )


JOBS = {job.__name__: job for job in (qlora, sft, compiled, experts, context)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.language", description=__doc__)
    parser.add_argument("jobs", nargs="*", default=[*JOBS])
    parser.add_argument("--scale", type=float, default=1.0)
    asked = parser.parse_args()
    for job in asked.jobs:
        JOBS[job](asked.scale)
