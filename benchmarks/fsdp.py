"""A Llama under `fully_shard` on two ranks of one CPU, with and without a budget.

The budget is what FSDP takes with next to no activations, plus half of what those add.
Memory is each rank's high-water mark, above the process with its libraries loaded.

    python -m benchmarks.fsdp
"""

import argparse
import ctypes
import hashlib
import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
import transformers
from torch.distributed.fsdp import fully_shard

import snugfit
from benchmarks.measuring import MiB, resident_mib

RANKS, STEPS, WORDS = 2, 3, 2048
MMAP_THRESHOLD = -3  # glibc's number for that setting


class Job(NamedTuple):
    layers: int
    width: int
    rows: int
    tokens: int
    budget: int | None = None


class Result(NamedTuple):
    mib: float
    seconds: float
    weights: str  # a digest of this rank's shards


def train(job: Job) -> tuple[float, str]:
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=WORDS,
        hidden_size=job.width,
        intermediate_size=3 * job.width,
        num_hidden_layers=job.layers,
        num_attention_heads=4,
        use_cache=False,
    )
    model = transformers.LlamaForCausalLM(config)
    mesh = dist.device_mesh.init_device_mesh("cpu", (RANKS,))
    for part in *model.model.layers, model:
        fully_shard(part, mesh=mesh)
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # the whole model was no part of training
    optimizer = torch.optim.AdamW(model.parameters())
    if job.budget:
        snugfit.fit(model, job.budget, optimizer=optimizer, methods=("offload", "recompute"))
    torch.manual_seed(dist.get_rank())
    seconds = []
    for _ in range(STEPS):
        tokens, began = torch.randint(WORDS, (job.rows, job.tokens)), time.perf_counter()
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        seconds.append(time.perf_counter() - began)
    snugfit.release(model)
    digest = hashlib.sha256()
    for weight in model.parameters():
        digest.update(weight.detach().to_local().numpy())
    return min(seconds[1:]), digest.hexdigest()


def on_a_rank(job: Job, rank: int, store: str) -> Result:
    os.environ.update(GLOO_SOCKET_IFNAME="lo", LOCAL_WORLD_SIZE=str(RANKS))
    torch.set_num_threads(1)
    ctypes.CDLL(None).mallopt(
        MMAP_THRESHOLD, 64 * 1024
    )  # or holes in the heap would inflate FSDP's
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=RANKS)
    train(Job(2, 64, 1, 64, job.budget))  # loads the libraries
    ctypes.CDLL(None).malloc_trim(0)
    before = resident_mib("VmRSS")
    seconds, weights = train(job)
    peak = resident_mib("VmHWM")
    dist.barrier()
    dist.destroy_process_group()
    return Result(peak - before, seconds, weights)


def measured(way: str, job: Job) -> list[Result]:
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(RANKS, multiprocessing.get_context("spawn")) as pool,
    ):
        ranks = [pool.submit(on_a_rank, job, rank, f"{folder}/store") for rank in range(RANKS)]
        results = [rank.result() for rank in ranks]
    mib, seconds, _ = map(max, zip(*results, strict=True))
    print(f"{way:36} {mib:6.0f} MiB {seconds:6.2f} s", flush=True)
    return results


def compare(job: Job) -> tuple[float, bool]:
    """Returns the share of FSDP's activation memory that it takes, and if the weights are equal."""
    floor = max(it.mib for it in measured("FSDP, on 8 tokens", job._replace(rows=1, tokens=8)))
    plain = measured("FSDP", job)
    activations = min(it.mib for it in plain) - floor
    budget = int(floor + 0.4 * activations)
    fitted = measured(f"FSDP in a budget of {budget} MiB", job._replace(budget=budget * MiB))
    share = (max(it.mib for it in fitted) - floor) / activations
    return share, [it.weights for it in fitted] == [it.weights for it in plain]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"layers": 8, "width": 256, "rows": 4, "tokens": 1024}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    share, is_same = compare(Job(**vars(parser.parse_args())))
    print(f"activations: {share:.2f} of FSDP's; weights: {'the same' if is_same else 'DIFFERENT'}")


if __name__ == "__main__":
    main()
