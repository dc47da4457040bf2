"""Teaches a chat model Python's manual with QLoRA and TRL, in a budget that a plan has checked.

Usage: python examples/qlora.py [MODEL] [--budget 1GiB] [--length 1024] [--steps 10] [--out DIR]

It needs `pip install trl peft bitsandbytes`. Only the adapter is written, which plain peft loads.
"""

import argparse
from pydoc_data.topics import topics

import datasets
import peft
import torch
import transformers
import trl

import snugfit
from snugfit.integrations.transformers import FitCallback, from_pretrained

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--budget", default="1GiB")
parser.add_argument("--length", type=int, default=1024, help="in tokens")
parser.add_argument("--steps", type=int, default=10)
parser.add_argument("--out", default="adapter")
options = parser.parse_args()

has_gpu = torch.cuda.is_available()
device = "cuda" if has_gpu else "cpu"
dtype = torch.bfloat16 if has_gpu and torch.cuda.is_bf16_supported(False) else torch.float32
lora = peft.LoraConfig(task_type="CAUSAL_LM", r=16, target_modules="all-linear")
four_bit = transformers.BitsAndBytesConfig(
    load_in_4bit=True,
    bnb_4bit_quant_type="nf4",
    bnb_4bit_use_double_quant=True,
    bnb_4bit_compute_dtype=dtype,
)

# A budget that is too small is refused here, before any weight is downloaded.
step = {"budget": options.budget, "device": device, "dtype": dtype}
shape = f"1x{options.length}"
name = f"hf:{options.model}"
print(snugfit.plan(name, shape, quantization=four_bit, lora=lora, optimizer="adamw", **step))

model = from_pretrained(options.model, quantization_config=four_bit, **step)
questions = (
    [{"role": "user", "content": f"Explain {topic}."}, {"role": "assistant", "content": text}]
    for topic, text in topics.items()
)
trainer = trl.SFTTrainer(
    model,
    trl.SFTConfig(
        options.out,
        max_length=options.length,
        max_steps=options.steps,
        per_device_train_batch_size=1,
        learning_rate=2e-4,
        bf16=dtype is torch.bfloat16,
        use_cpu=not has_gpu,
        logging_steps=1,
        save_strategy="no",
    ),
    train_dataset=datasets.Dataset.from_dict({"messages": [*questions]}),
    peft_config=lora,
    callbacks=[FitCallback()],  # keeps the model's budget, and adds the optimizer to it
)
trainer.train()
trainer.save_model()

print(f"\n{snugfit.report(trainer.model)}\n\nThe adapter is in {options.out}")
