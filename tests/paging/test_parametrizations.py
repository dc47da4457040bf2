"""A parametrization that is registered in each call, as peft does for a stack of experts."""

import torch
from pages import UNTILED, same_when_paged
from torch import nn
from torch.nn.utils import parametrize
from twins import Net, train


def test_it_leaves_the_weight_paged():
    def forward(net, x):
        for layer in net.layers:
            parametrize.register_parametrization(layer, "weight", nn.Tanh())
            x = layer(x).sin()
            parametrize.remove_parametrizations(layer, "weight", leave_parametrized=False)
        return x

    def program(fit):
        model = fit(Net(forward, layers=nn.ModuleList(nn.Linear(256, 256) for _ in range(12))))
        return [train(model, torch.randn(16, 256)) for _ in range(2)]

    same_when_paged(program, **UNTILED)
