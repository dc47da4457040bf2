"""Kernels that snugfit cannot see into get a paged weight for as long as they need it."""

import ctypes

import numpy as np
import pytest
import torch
from torch import nn
from twins import assert_same, state_of

import snugfit

WIDTH, DEPTH = 512, 16


def array_at(tensor):
    """Reaches a tensor by its address alone, as Triton's launcher does."""
    memory = (ctypes.c_float * tensor.numel()).from_address(tensor.data_ptr())
    return np.ctypeslib.as_array(memory).reshape(tensor.shape)


def by_address(x, weight, out):
    np.multiply(array_at(x), array_at(weight)[: len(x)], out=array_at(out))


@torch.library.custom_op("opaque_kernels::scale", mutates_args=["out"])
def by_custom_op(x: torch.Tensor, weight: torch.Tensor, out: torch.Tensor) -> None:
    torch.mul(x, weight[: len(x)], out=out)


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(context, x, weight, kernel):
        context.kernel = kernel
        context.save_for_backward(x, weight)
        kernel(x, weight, out := torch.empty_like(x))
        return out

    @staticmethod
    def backward(context, gradient):
        x, weight = context.saved_tensors
        context.kernel(gradient.contiguous(), weight, out := torch.empty_like(x))
        return out, nn.functional.pad(gradient * x, (0, 0, 0, WIDTH - len(x))), None


class Layer(nn.Module):
    def __init__(self, kernel):
        super().__init__()
        self.weight, self.kernel = nn.Parameter(1 + torch.rand(WIDTH, WIDTH) / 8), kernel

    def forward(self, x):
        return Scale.apply(x, self.weight, self.kernel).tanh()


@pytest.mark.slow
@pytest.mark.parametrize("kernel", [by_address, by_custom_op], ids=["address", "custom op"])
def test_weights_are_paged_out_again_after_such_a_kernel(kernel):
    results = []
    for budget in None, "12MiB":
        torch.manual_seed(0)
        model = nn.Sequential(*(Layer(kernel) for _ in range(DEPTH)))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        if budget:
            snugfit.fit(model, budget, optimizer=optimizer)
        for _ in range(2):
            optimizer.zero_grad()
            model(torch.randn(64, WIDTH)).sum().backward()
            optimizer.step()
        report = budget and snugfit.report(model)
        snugfit.release(model)
        results.append(state_of(model))
    assert_same(*results)
    assert report.measured_peak <= report.budget
