"""Shards in memory, and under a budget."""

import ctypes
import gc
import threading
from functools import partial
from unittest import mock

import pytest
import torch
from kernel_counters import linux_only, reset_high_water_mark, status
from lookups import WIDTH, Net, adagrad, adamw, embedding, loss_of, train
from ranks import on_ranks, rank, size
from tiles import assert_close, float64
from torch import nn

import snugfit
from snugfit.checkpoint.streaming import is_paged
from snugfit.distributed import full_state_dict, gather, load, parallelize, save
from snugfit.units import MiB

ROWS = 40_001  # 10 MB


def tied():
    def read(net, ids):
        return net.table(ids).sum(1) + (net.head.weight @ net.table.weight.T).tanh().mean()

    return Net(read, table=nn.Embedding(ROWS, WIDTH))


plain, sparse = partial(embedding, ROWS), partial(embedding, ROWS, sparse=True)
CASES = {  # the model, its optimizer, its budget, whether fit comes first, and whether it is paged
    "fit first": (plain, adagrad, "90MiB", True, False),
    "sparse": (sparse, adagrad, "20MiB", False, torch.__version__ < "2.14"),
    "paged first": (plain, adagrad, "14MiB", True, True),
    "paged later": (plain, adamw, "14MiB", False, True),
    "sparse and paged": (
        *(sparse, lambda model: [torch.optim.SparseAdam([model.table.weight])]),
        *("11MiB", False, True),
    ),
    "tied": (tied, adagrad, "200MiB", False, False),
    "tied and paged": (tied, adagrad, "28MiB", True, True),
}


def trained(name):
    build, make, budget, is_first, _ = CASES[name]
    with float64():
        torch.manual_seed(rank())
        model = build()
        if size() > 1 and is_first:
            (optimizer,) = make(model)
            parallelize(snugfit.fit(model, budget, optimizer=optimizer))
        else:
            (optimizer,) = make(parallelize(model))
            if size() > 1:
                snugfit.fit(model, budget, optimizer=optimizer)
        for step in range(3):
            for extra in range(1 + (step == 1)):
                loss_of(model, step + 10 * extra, ROWS).backward()
            if build is not sparse:
                nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            optimizer.zero_grad()
        with torch.no_grad():  # on one rank, while the other waits
            scores = [model(torch.tensor([[0, 1, ROWS - 1]]))] if rank() == 0 else []
        scores = gather(scores)
        return full_state_dict(model), scores, is_paged(model.table.weight)


def all_trained():
    return {name: trained(name) for name in CASES}


@pytest.mark.slow
def test_fit_before_or_after_gives_the_weights_of_one_process(subtests):
    results = on_ranks(2, all_trained)
    for name, (*_, is_to_be_paged) in CASES.items():
        with subtests.test(name):
            expected = (*trained(name)[:2], is_to_be_paged)
            assert_close([result[name] for result in results], [expected] * 2)


def with_late_releases():
    """Gloo's thread keeps a tensor for a moment after its all-reduce, if the machine is busy."""

    def all_reduce(*args, plain=torch.distributed.all_reduce, **kwargs):
        threading.Timer(0.3, id, [work := plain(*args, **kwargs)]).start()
        return work

    with mock.patch.object(torch.distributed, "all_reduce", all_reduce):
        trained("tied and paged")  # a `BudgetWarning` is an error


@pytest.mark.slow
def test_a_bucket_that_gloo_releases_late_does_not_break_the_budget():
    on_ranks(2, with_late_releases)


def resident():
    ctypes.CDLL(None).malloc_trim(0)
    return status("VmRSS")


def memory(folder, is_sparse):
    def stepped(rows, budget):
        model = parallelize(embedding(rows, sparse=is_sparse))
        held = resident()
        (optimizer,) = adagrad(model)
        snugfit.fit(model, budget, optimizer=optimizer)
        reset_high_water_mark()
        train(model, optimizer, steps=range(2), rows=rows)
        save(folder, model, optimizer)
        load(folder, model, optimizer)
        peak = status("VmHWM")
        snugfit.release(model)
        return held, peak

    stepped(ROWS * 3, "12MiB")  # which loads the code
    gc.collect()
    before = resident()
    return [nbytes - before for nbytes in stepped(2**19, "24MiB")]


@pytest.mark.slow
@linux_only
@pytest.mark.parametrize("is_sparse", [False, True])
def test_a_rank_holds_its_share_and_a_shard_above_the_budget_keeps_it(tmp_path, is_sparse):
    for held, peak in on_ranks(2, memory, tmp_path, is_sparse):
        assert held == pytest.approx(32 * MiB, rel=0.15)
        assert peak < 24 * MiB
