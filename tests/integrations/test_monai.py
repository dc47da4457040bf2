"""The MONAI example, on a small volume."""

import runpy
import sys
from pathlib import Path

import pytest
import torch
from monai.networks.nets import UNet
from monai.transforms import LoadImage

import snugfit

EXAMPLE = Path(__file__).parents[2] / "examples/monai_unet.py"


@pytest.mark.slow
def test_nifti_sources_and_meta_tensors_train_as_in_plain_monai(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["", "--side", "64", "--steps", "2", "--budget", "80MiB"])
    names = runpy.run_path(str(EXAMPLE))
    reports = [snugfit.report(names["model"])]
    snugfit.release(names["model"])
    image, labels = (
        LoadImage(ensure_channel_first=True)(it)[None] for it in names["options"].files
    )
    assert type(image).__name__ == "MetaTensor"

    def train(fit):
        torch.manual_seed(0)
        model = UNet(3, 1, 1, channels=(16, 32, 64, 128), strides=(2, 2, 2), num_res_units=2)
        optimizer = torch.optim.Adam(model.parameters(), 3e-3)
        fit(model, "80MiB", optimizer=optimizer, criterion=names["criterion"])
        for _ in range(2):
            optimizer.zero_grad()
            (loss := names["criterion"](model(image), labels)).backward()
            optimizer.step()
        return model, loss.item()

    (_, want), (model, loss) = train(lambda *_, **__: None), train(snugfit.fit)
    assert [loss, names["loss"].item()] == pytest.approx([want] * 2, rel=1e-4)
    for report in *reports, snugfit.report(model):
        assert report.measured_peak <= report.budget < report.plain_peak
