"""A model whose middle can be replaced after it is warm, and things to replace that with."""

from contextlib import suppress

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode
from twins import Net, stack


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x * 2

    @staticmethod
    def backward(context, gradient):
        return gradient * context.saved_tensors[0].sign()


def build():
    def run(net, x):
        hidden = net.first(x)
        return net.second(net.middle[0](net, hidden)) + hidden

    half = nn.Dropout(0.2), nn.BatchNorm1d(32)
    return Net(
        run, first=stack(*half, depth=3), second=stack(*half, depth=3), middle=[same], kept=[]
    )


def same(net, hidden):
    return hidden


def finish(model, output):
    output.cos().mean().backward()


def counting_flops(net, hidden):
    with FlopCounterMode(display=False) as counter:
        hidden = hidden @ torch.eye(32)
    return hidden * (counter.get_total_flops() / 2**22)


def catching(net, hidden):
    with suppress(RuntimeError):
        hidden = hidden @ torch.ones(3, 3)
    return hidden


MIDDLES = {
    "another op": lambda net, hidden: hidden.sin(),
    "a change in place": lambda net, hidden: hidden.mul_(0.5),
    "an item": lambda net, hidden: hidden * hidden.mean().item(),
    "a list": lambda net, hidden: hidden + hidden[0].tolist()[0],
    "a kept tensor": lambda net, hidden: net.kept.append(hidden) or hidden,
    "a detached tensor": lambda net, hidden: hidden.detach(),
    "its data": lambda net, hidden: hidden.data.mul_(0.5).mean() + hidden,
    "a larger tensor": lambda net, hidden: torch.cat([hidden, hidden]).sin()[::2],
    "an autograd function": lambda net, hidden: Doubled.apply(hidden),
    "checkpointing": lambda net, hidden: checkpoint(torch.sin, hidden, use_reentrant=False),
    "a dispatch mode": counting_flops,
    "a caught error": catching,
    "an exception": lambda net, hidden: net.kept.append(hidden) or 1 / 0,
}
