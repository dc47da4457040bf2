"""A first step has only estimates of its tiles' workspace. The allocator is the judge."""

import pytest
import torch
from torch import nn

import snugfit

pytestmark = pytest.mark.slow

LAYERS = {
    "volume": (lambda: nn.Conv3d(32, 8, 3, padding=1), (1, 32, 40, 48, 48), torch.bfloat16),
    "transposed": (lambda: nn.ConvTranspose3d(16, 16, 2, 2), (1, 16, 40, 48, 48), torch.bfloat16),
    "image": (lambda: nn.Conv2d(16, 4, 7, padding=3), (1, 16, 96, 512), torch.float64),
}


@pytest.mark.parametrize("budget", ["32MiB", "40MiB"])
@pytest.mark.parametrize("name", LAYERS)
def test_tiles_that_unfold_their_windows_stay_in_the_planned_peak(name, budget, monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)  # as on a CPU with no bfloat16
    make, shape, dtype = LAYERS[name]
    layer, x = make().to(dtype), torch.randn(shape, dtype=dtype, requires_grad=True)
    snugfit.fit(layer, budget)
    layer(x).square().sum().backward()
    report = snugfit.report(layer)
    snugfit.release(layer)
    assert report.tiles > 1
    assert report.measured_peak <= report.planned_peak <= report.budget
