"""FSDP with its own streams, on two ranks that share a card and exchange through Gloo."""

from functools import partial

import cuda_stub
import gpu_jobs
import pytest
import sharded
import torch
import torch.distributed as dist
from devices import room_of
from ranks import on_ranks
from torch.distributed.fsdp import FSDPModule
from torch.testing._internal.distributed.fake_pg import FakeStore
from twins import WAYS, assert_same, same_when_fitted

import snugfit
from snugfit.errors import BudgetError, UnsupportedError
from snugfit.units import MiB

pytestmark = [pytest.mark.gpu, pytest.mark.slow]


def without_races(name, *args):
    dist.init_process_group("gloo")
    result = globals()[name](*args)
    assert not (cuda_stub.ACTIVE and cuda_stub.take_faults())
    return result


def compare(ways):
    for name, way in ways.items():
        program = partial(getattr(sharded, name), device="cuda")
        report = same_when_fitted(program, room_of("9MiB", "cuda"), **WAYS[way])
        assert report.ops_recomputed if way == "recompute" else report.bytes_offloaded, name


def test_results_are_those_of_fsdp_alone():
    ways = dict.fromkeys(("defaults", "all_resharded", "offloaded_shards"), "recompute")
    ways |= dict.fromkeys(("accumulation", "prefetching", "listed"), "offload")
    on_ranks(2, without_races, "compare", ways)


def peak_on_the_card(budget, rows):
    """The root is as large as a block, and is gathered before the call begins."""
    gpu_jobs.clear()
    before = cuda_stub.used_bytes()
    with torch.device("cuda"):
        model = sharded.Model(width=2048, depth=6)
        model.head = torch.nn.Linear(2048, 8192)
    optimizer = torch.optim.AdamW(sharded.shard(model, "cuda").parameters())
    torch.cuda.empty_cache()
    cuda_stub.reset_peak()
    if budget:
        snugfit.fit(model, budget, optimizer=optimizer, methods="recompute")
    for _ in range(3):
        model(sharded.batch(model, rows)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    snugfit.release(model)
    return cuda_stub.peak_bytes() - before


def test_the_buffers_of_its_streams_are_within_the_budget(stub, dry):
    dist.init_process_group("fake", rank=0, world_size=4, store=FakeStore())
    try:
        plain, budget, peak = peak_on_the_card(None, 4096), 1000 * MiB, None
        while peak is None:  # up to the least budget that is not refused
            try:
                peak = peak_on_the_card(budget, 4096)
            except BudgetError as error:
                budget = error.needed
    finally:
        dist.destroy_process_group()
    assert peak <= budget < 0.6 * plain


def trainers(folder):
    import peft
    from language_models import llama, tokens
    from transformers import Trainer, TrainingArguments

    from snugfit.integrations.transformers import FitCallback

    def trainer(model, callbacks, config=(), **changes):
        rows = [{"input_ids": row, "labels": row} for row in tokens(16, 256)]
        sharding = {
            "version": 2,
            "state_dict_type": "SHARDED_STATE_DICT",
        }  # Gloo cannot join shards
        arguments = {
            **{"max_steps": 2, "per_device_train_batch_size": 2, "per_device_eval_batch_size": 2},
            **{"logging_steps": 1, "save_steps": 1, "disable_tqdm": True, "ddp_backend": "gloo"},
            **{"fsdp": True, "fsdp_config": sharding | dict(config), "learning_rate": 1e-3},
        }
        arguments = TrainingArguments(f"{folder}/{len(callbacks)}", **arguments | changes)
        return Trainer(model, arguments, None, rows, rows[:4], callbacks=callbacks)

    def results(run):
        for part in (it for it in run.model.modules() if isinstance(it, FSDPModule)):
            part.reshard()
        rows = run.state.log_history
        logged = [
            row[key] for row in rows for key in ("loss", "grad_norm", "eval_loss") if key in row
        ]
        return logged, [weight.detach().to_local() for weight in run.model.parameters()]

    def program(*callbacks):
        sizes = {
            "hidden_size": 64,
            "intermediate_size": 256,
            "vocab_size": 1024,
            "num_hidden_layers": 4,
        }
        run = trainer(llama(**sizes), [it() for it in callbacks], gradient_accumulation_steps=2)
        run.train()
        found = [results(run)]
        if callbacks:
            assert run.state.log_history[0]["snugfit/ops_recomputed"]
        run.accelerator.free_memory()
        adapted = peft.get_peft_model(llama(**sizes, tie_word_embeddings=True), peft.LoraConfig())
        run = trainer(adapted, [it() for it in callbacks], save_strategy="no")
        run.train()
        found.append(results(run))
        run = trainer(llama(**sizes), [it() for it in callbacks], gradient_accumulation_steps=2)
        run.train(f"{folder}/{len(callbacks)}/checkpoint-1")
        found.append(results(run))
        run = trainer(llama(**sizes), [it() for it in callbacks])
        run.evaluate()
        if callbacks:
            assert snugfit.report(run.model).measured_peak
        return *found, results(run)

    callback = partial(FitCallback, room_of("16MiB", "cuda"), methods="recompute")
    assert_same(program(callback), program())
    with pytest.raises(UnsupportedError, match="version 2"):
        trainer(llama(), [callback()], {"version": 1})


@pytest.mark.slowest
def test_a_trainer_with_the_callback_is_the_trainer_without(stub, tmp_path):
    on_ranks(2, without_races, "trainers", tmp_path)
