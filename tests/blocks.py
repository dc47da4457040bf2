"""Runs one program with and without a block of `snugfit.budget`, and compares what it returns."""

import torch
from devices import DEVICE, room_of
from twins import assert_same

import snugfit


def size_of(budget):
    return budget if DEVICE == "cpu" or budget == "min" else room_of(budget)


def close(got, want):
    torch.testing.assert_close(got, want, rtol=1e-9, atol=1e-11)


def same_in_a_block(build, budget, compare=assert_same, **options):
    """`build` returns the models to name, and the program. Returns the block's report."""
    torch.manual_seed(0)
    want = build()[1]()
    torch.manual_seed(0)
    models, program = build()
    with snugfit.budget(size_of(budget), *models, device=DEVICE, **options) as scope:
        got = program()
    compare(got, want)
    report = snugfit.report(scope)
    assert 0 < report.measured_peak <= report.budget
    return report


def gradients(*models):
    return [weight.grad for model in models for weight in model.parameters()]


def weights(*models):
    return [weight.detach() for model in models for weight in model.parameters()]
