"""SiLU as Triton kernels. As in Liger's, the backward one overwrites what the forward one saved."""

import torch
import triton
import triton.language as tl

BLOCK = 2048


@triton.jit
def _forward(xs, ys, count, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(xs + at, at < count)
    tl.store(ys + at, x * tl.sigmoid(x), at < count)


@triton.jit
def _backward(xs, gradients, count, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x, gradient = tl.load(xs + at, at < count), tl.load(gradients + at, at < count)
    gate = tl.sigmoid(x)
    tl.store(xs + at, gradient * gate * (1 + x * (1 - gate)), at < count)


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x := x.contiguous())
        y = torch.empty_like(x)
        _forward[(triton.cdiv(x.numel(), BLOCK),)](x, y, x.numel(), BLOCK)
        return y

    @staticmethod
    def backward(context, gradient):
        (x,) = context.saved_tensors
        _backward[(triton.cdiv(x.numel(), BLOCK),)](x, gradient.contiguous(), x.numel(), BLOCK)
        return x


class SiLU(torch.nn.Module):
    def forward(self, x):
        return _Function.apply(x)
