"""Data parallelism inside a block, beside the same without one."""

from contextlib import nullcontext

import pytest
import torch
from ranks import on_ranks, rank
from torch.nn.parallel import DistributedDataParallel
from twins import assert_same, batch, stack

import snugfit
from snugfit.distributed import parallelize
from snugfit.distributed.group.process_group import join


def trained_both_ways(wrap):
    join()

    def train(scope):
        torch.manual_seed(0)
        teacher, student = stack(depth=12), wrap(stack(depth=12))
        optimizer = torch.optim.AdamW(student.parameters())
        torch.manual_seed(rank())
        with scope:
            for _ in range(4):
                x = batch()
                with torch.no_grad():
                    target = teacher(x)
                optimizer.zero_grad()
                (student(x) - target).square().mean().backward()
                optimizer.step()
        return [weight.detach() for weight in student.parameters()]

    scope = snugfit.budget("5MiB", methods=["offload", "recompute"])
    assert_same(train(scope), train(nullcontext()))
    report = snugfit.report(scope)
    return report.measured_peak <= report.budget < report.plain_peak


@pytest.mark.parametrize("wrap", [DistributedDataParallel, parallelize])
def test_each_rank_keeps_its_budget_and_gets_the_same_weights(wrap):
    assert all(on_ranks(2, trained_both_ways, wrap))
