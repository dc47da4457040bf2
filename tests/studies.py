"""Runs `snugfit slides`, and makes its models and small cohorts."""

import csv
import json
from pathlib import Path

import h5py
import numpy as np
import torch
from safetensors.torch import save_file

from snugfit.cli import main
from snugfit.slides.study.models.classifier import Classifier
from snugfit.slides.study.models.encoders import create_encoder, freeze
from snugfit.slides.study.models.sources import find_model
from snugfit.slides.study.settings import RunSettings
from snugfit.slides.study.tasks.categories import Classes
from snugfit.slides.study.tasks.task import Task


def run(*words):
    return main(["slides", *map(str, words)])


def rows_of(path):
    with Path(path).open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def column(path, name, **only):
    return np.array([float(row[name]) for row in rows_of(path) if only.items() <= row.items()])


def write_sheet(path, rows):
    with Path(path).open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)


def write_as_trident(path, features, encoder="uni_v1", power=20):
    """With no encoder, the file is as CLAM writes it: it has no attributes."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        file["features"] = features
        file["coords"] = np.stack(np.divmod(np.arange(len(features)), 4), 1) * 512
        if encoder:
            file["features"].attrs.update(name=Path(path).stem, encoder=encoder, savetodir="/data")
            scales = {"target_magnification": power, "level0_magnification": 40}
            file["coords"].attrs.update(scales, patch_size=256, patch_size_level0=256 * 40 // power)


def save_for_timm(folder, model, arguments, **colours):
    """Saves a `test_vit` of 32 pixels, as a repository of the hub has it."""
    folder.mkdir(exist_ok=True)
    sizes = {"input_size": [3, 32, 32], "fixed_input_size": True}
    config = {"architecture": "test_vit", "num_classes": 0, "model_args": arguments}
    (folder / "config.json").write_text(json.dumps(config | {"pretrained_cfg": sizes | colours}))
    save_file(model.state_dict(), folder / "model.safetensors")


def model_of(name, **given):
    """Returns a model of three classes."""
    torch.manual_seed(0)
    settings, task = RunSettings(**given), Task((Classes(("label",), ("a", "b", "c")),))
    encoder = create_encoder(find_model(name), "none")
    freeze(encoder.module, settings.freeze)
    model = Classifier(encoder, task, settings)
    with torch.no_grad():
        for tensor in model.parameters():  # or residual branches and attention would be zero
            tensor.add_(0.02 * torch.randn_like(tensor))
    return model


def whole(source):
    return source.read(tuple(slice(0, n) for n in source.shape))
