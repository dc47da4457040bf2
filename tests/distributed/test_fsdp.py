"""`fit` on a model under `fully_shard`, against FSDP alone."""

import ctypes
from functools import partial
from unittest import mock

import pytest
import sharded
import torch
import torch.distributed as dist
from kernel_counters import linux_only, reset_high_water_mark, status
from ranks import on_ranks, rank
from tiles import close_when_tiled
from twins import assert_same, same_when_fitted

import snugfit
from snugfit.capture.recorder import Recorder
from snugfit.errors import BudgetError, UnsupportedError
from snugfit.units import MiB

UNTILED = {"methods": ("offload", "recompute")}


def on_two_ranks(function, *args):
    return on_ranks(2, by_name, function.__name__, *args)


def by_name(name, *args):
    dist.init_process_group("gloo")
    return globals()[name](*args)


def compare(names, budget, methods):
    for name in names:
        program = partial(getattr(sharded, name), device="cpu")
        report = same_when_fitted(program, budget, methods=methods)
        assert report.measured_peak <= report.budget < report.plain_peak, name
        assert report.ops_recomputed or report.bytes_offloaded, name


def test_blocks_are_recomputed_while_their_weights_are_gathered():
    on_two_ranks(compare, ["defaults"], "8MiB", ("recompute",))


@pytest.mark.slow
@pytest.mark.parametrize(
    "methods", [pytest.param(("recompute",), marks=pytest.mark.slowest), ("offload", "recompute")]
)
def test_each_use_of_fsdp_gives_its_own_weights(methods):
    # With no tier, what comes before a branch on data has to stay in memory.
    names = [
        it.__name__ for it in sharded.PROGRAMS if "offload" in methods or it is not sharded.branches
    ]
    on_two_ranks(compare, names, "min" if "offload" in methods else "10.5MiB", methods)


@pytest.mark.slow
def test_meshes_of_four_ranks():
    on_ranks(4, by_name, "compare", ["hybrid", "partly_resharded"], "9MiB", ("recompute",))


@pytest.mark.slow
def test_compiled_blocks():
    on_two_ranks(compare, ["compiled"], "7MiB", ("recompute",))


def compare_tiles(names):
    for name in names:
        close_when_tiled(partial(getattr(sharded, name), device="cpu"), seed=rank())


@pytest.mark.slow
@pytest.mark.slowest
def test_each_rank_tiles_in_its_own_way():
    on_two_ranks(compare_tiles, ["all_resharded", "frozen", "branches", "hidden_states"])


def with_one_eager_rank():
    recorded, record = [], Recorder.recording

    def fit(model, **options):
        return snugfit.fit(model, "1GiB" if rank() else "8MiB", **options, **UNTILED)

    def step(model):
        recorded.append(0)
        return sharded.backward(model)

    def counted(recorder):
        recorded[-1] += 1
        return record(recorder)

    def program(fit):
        torch.manual_seed(0)
        return sharded.train(sharded.shard(sharded.Model()), fit, step)

    want = program(lambda *_, **__: None)
    with mock.patch.object(Recorder, "recording", counted):
        assert_same(program(fit), want)
    return recorded[-1]


def test_a_rank_with_room_runs_eagerly_beside_one_without():
    assert on_two_ranks(with_one_eager_rank) == [1, 0]


def refused_and_retried():
    def program(fit):
        torch.manual_seed(0)
        model = sharded.shard(sharded.Model())
        return model, sharded.train(model, fit)

    def fit(model, optimizer):
        budget = 2 * MiB
        while True:
            snugfit.fit(model, "1GiB" if rank() else budget, optimizer=optimizer, **UNTILED)
            try:
                sharded.backward(model)
                return optimizer.zero_grad()
            except BudgetError as error:
                refusals.append(str(error))
                budget = error.needed

    refusals = []
    _, want = program(lambda *_, **__: None)
    model, got = program(fit)
    assert_same(got, want)
    snugfit.release(model)
    groups = [it for part in model.blocks for it in part._get_fsdp_state()._fsdp_param_groups]
    assert not any("unshard" in vars(group) for group in groups)
    return refusals


def test_a_refusal_in_mid_call_is_raised_on_all_ranks_and_the_job_goes_on():
    first, second = on_two_ranks(refused_and_retried)
    assert "FSDP's unsharded weights" in first[0]
    assert [f"on rank 0: {text}" for text in first] == second


def changed_between_the_passes():
    model = snugfit.fit(sharded.shard(sharded.Model()), "8MiB", methods="recompute")
    loss = sharded.loss_of(model)
    for block in model.blocks:
        block.up.weight.data.to_local().mul_(2)
    with pytest.raises(UnsupportedError, match="changed in place after the forward pass"):
        loss.backward()


def test_nothing_is_recomputed_from_shards_that_have_changed():
    on_ranks(1, by_name, "changed_between_the_passes")


def in_a_block():
    def program():
        torch.manual_seed(0)
        return sharded.defaults(lambda *_, **__: None, "cpu")

    want = program()
    with snugfit.budget("9MiB", **UNTILED) as scope:
        got = program()
    assert_same(got, want)
    report = snugfit.report(scope)
    assert report.measured_peak <= report.budget < report.plain_peak


@pytest.mark.slow
def test_a_block_covers_a_sharded_model():
    on_two_ranks(in_a_block)


def high_water_mark(budget, rows):
    """Blocks of 8 MiB, so that FSDP's own memory matters."""

    def run(width, rows):
        torch.manual_seed(0)
        model = sharded.shard(sharded.Model(width=width, depth=6))
        ctypes.CDLL(None).malloc_trim(0)
        reset_high_water_mark()
        fit = partial(snugfit.fit, budget=budget, **UNTILED) if budget else lambda *_, **__: None
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        fit(model, optimizer=optimizer)
        for _ in range(2):
            sharded.loss_of(model, rows).backward()
            optimizer.step()
            optimizer.zero_grad()
        peak = status("VmHWM")
        snugfit.release(model)
        return peak, [weight.detach().to_local() for weight in model.parameters()]

    ctypes.CDLL(None).mallopt(-3, 64 * 1024)  # M_MMAP_THRESHOLD: freed tensors leave no holes
    run(64, 64)  # loads the libraries
    ctypes.CDLL(None).malloc_trim(0)
    before = status("VmRSS")
    peak, weights = run(724, rows)
    return peak - before, weights


@linux_only
@pytest.mark.slow
@pytest.mark.slowest
def test_resident_memory_has_half_of_the_activations():
    floor = max(peak for peak, _ in on_two_ranks(high_water_mark, None, 8))
    plain = on_two_ranks(high_water_mark, None, 2048)
    activations = min(peak for peak, _ in plain) - floor
    budget = floor + 2 * activations // 5
    for (peak, got), (_, want) in zip(
        on_two_ranks(high_water_mark, budget, 2048), plain, strict=True
    ):
        assert_same(got, want)
        assert peak <= budget + 24 * MiB  # for code that the larger sizes page in
        assert peak - floor <= activations / 2
