"""Fine-tuning of language models, beside the same job without snugfit.

Usage: python -m benchmarks.language [qlora | sft ...] [--scale 0.05]

`qlora` needs 10 GB of free disk. `sft` downloads HuggingFaceTB/SmolLM2-135M-Instruct.
"""

import argparse
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import numpy as np
import peft
import torch
import transformers

from benchmarks.measuring import MiB, isolated
from benchmarks.paging import (
    LIBRARY_ALLOWANCE,
    Meter,
    llama_config,
    losses_of,
    random_tokens,
    scaled_budget,
    write_llama,
)
from snugfit.integrations.transformers import FitCallback, from_pretrained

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
    half = lambda mib: int((mib / 2 - 2 * LIBRARY_ALLOWANCE) * MiB)  # noqa: E731
    compare("sft", sft_job, round(4096 * scale), budget_for=half)


JOBS = {"qlora": qlora, "sft": sft}

if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.language", description=__doc__)
    parser.add_argument("jobs", nargs="*", default=[*JOBS])
    parser.add_argument("--scale", type=float, default=1.0)
    asked = parser.parse_args()
    for job in asked.jobs:
        JOBS[job](asked.scale)
