"""MONAI's stock DynUNet with deep supervision, and its Dice loss as the criterion."""

import pytest
import torch
from tiles import assert_close, float64
from torch import nn
from twins import state_of

import snugfit

monai = pytest.importorskip("monai")
pytestmark = pytest.mark.slow


def step(side, budget=None, autocast=False):
    torch.manual_seed(0)
    model = monai.networks.nets.DynUNet(
        *(3, 1, 4, [3] * 4, [1, 2, 2, 2], [2] * 3, [8, 16, 16, 16]),
        deep_supervision=True,
        deep_supr_num=2,
    )
    criterion = monai.losses.DiceCELoss(to_onehot_y=True, softmax=True)
    x, y = torch.randn(1, 1, *[side] * 3), torch.randint(4, (1, 1, *[side] * 3))
    if budget:
        snugfit.fit(model, budget, criterion=criterion)
    with torch.autocast("cpu", enabled=autocast):
        heads = model(x).unbind(1)
        loss = sum(0.5**level * criterion(head, y) for level, head in enumerate(heads))
    loss.backward()
    report = budget and snugfit.report(model)
    snugfit.release(model)
    gradients = nn.utils.parameters_to_vector(p.grad for p in model.parameters())
    return loss, gradients, state_of(model), report


@pytest.mark.slowest
def test_in_float64_it_is_plain_pytorch_in_a_tenth_of_the_memory():
    with float64():
        *got, report = step(64, "40MiB")
        assert_close(got, step(64)[:3])
    assert report.measured_peak <= report.budget <= report.plain_peak / 10


@pytest.mark.slowest
def test_under_autocast_it_is_as_near_to_float32_as_plain_pytorch_is():
    (_, exact, *_), (want, plain, *_) = step(112), step(112, autocast=True)
    loss, tiled, _, report = step(112, "48MiB", autocast=True)
    assert loss.item() == pytest.approx(want.item(), rel=1e-3)
    assert (tiled - exact).norm() < 1.5 * (plain - exact).norm()
    assert report.measured_peak <= report.budget <= report.plain_peak / 10
