"""Layers whose weights are quantised by bitsandbytes or torchao."""

import pytest
import torch
from torch import nn
from twins import Net

bnb = pytest.importorskip("bitsandbytes")
ao = pytest.importorskip("torchao.quantization")
WIDTH = 512


def _of_torchao(config):
    ao.quantize_(layer := nn.Linear(WIDTH, WIDTH, bias=False), config)
    return layer


def _nf4():
    from torchao.quantization.quantize_.workflows.nf4.nf4_tensor import linear_nf4, to_nf4

    weight = nn.Parameter(to_nf4(torch.randn(WIDTH, WIDTH) / WIDTH**0.5), requires_grad=False)
    return Net(lambda net, x: linear_nf4(x, net.weight), weight=weight)


def _int8(threshold):
    return bnb.nn.Linear8bitLt(WIDTH, WIDTH, False, False, threshold)


def _on_cpu(layer):
    """bitsandbytes quantises a layer as it moves it."""
    return layer if layer.weight.is_meta else layer.to("cpu")


LAYERS = {
    "bitsandbytes-4": lambda: _on_cpu(bnb.nn.Linear4bit(WIDTH, WIDTH, False, quant_type="nf4")),
    "bitsandbytes-8": lambda: _on_cpu(_int8(0.0)),
    "bitsandbytes-8-outliers": lambda: _on_cpu(_int8(4.0)),
    "torchao-8": lambda: _of_torchao(ao.Int8WeightOnlyConfig()),
    "torchao-8-dynamic": lambda: _of_torchao(ao.Int8DynamicActivationInt8WeightConfig()),
    "torchao-4": lambda: _of_torchao(ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32))),
    "torchao-nf4": _nf4,
}


def adapted(layer, depth):
    """Returns a stack of frozen layers, each with an adapter beside it."""

    def block():
        lora = nn.Sequential(nn.Linear(WIDTH, 4), nn.Linear(4, WIDTH))
        return Net(lambda net, x: x + (net.base(x) + net.lora(x)).sin(), base=layer(), lora=lora)

    return nn.Sequential(*(block() for _ in range(depth)))
