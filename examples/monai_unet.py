"""Trains MONAI's 3-D U-Net on a whole NIfTI volume, with no patches and no sliding window.

The volume and its labels are read box by box, so neither has to fit in memory. Their sides are
multiples of 8, as this network needs. With no files, it makes a volume of spheres.

Usage: python examples/monai_unet.py [IMAGE.nii.gz LABELS.nii.gz] [--side 192] [--budget 512MiB]
"""

import argparse
import tempfile
from pathlib import Path

import nibabel
import numpy as np
import torch
from monai.data import create_test_image_3d
from monai.losses import DiceLoss
from monai.networks.nets import UNet

import snugfit

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("files", nargs="*", help="an image, and its labels of 0 and 1")
parser.add_argument("--side", type=int, default=192, help="of the volume of spheres")
parser.add_argument("--budget", default="512MiB")
parser.add_argument("--steps", type=int, default=5)
options = parser.parse_args()
if len(options.files) not in (0, 2):
    parser.error("give an image and its labels, or neither")

if not options.files:
    side, folder = options.side, tempfile.TemporaryDirectory()
    spheres = {"rad_min": side // 16, "rad_max": side // 5, "num_seg_classes": 1, "noise_max": 0.5}
    made = create_test_image_3d(side, side, side, random_state=np.random.RandomState(0), **spheres)
    options.files = [Path(folder.name, f"{name}.nii.gz") for name in ("image", "labels")]
    for voxels, path in zip(made, options.files, strict=True):
        nibabel.save(nibabel.Nifti1Image(voxels.astype(np.float32), np.eye(4)), path)

image, labels = map(snugfit.slides.open_volume, options.files)

torch.manual_seed(0)
model = UNet(3, image.shape[1], 1, channels=(16, 32, 64, 128), strides=(2, 2, 2), num_res_units=2)
criterion = DiceLoss(sigmoid=True)
optimizer = torch.optim.Adam(model.parameters(), 3e-3)

# The loss works on whole volumes too, so it is planned as well.
snugfit.fit(model, options.budget, optimizer=optimizer, criterion=criterion)

for step in range(1, options.steps + 1):
    optimizer.zero_grad()
    loss = criterion(model(image), labels)
    loss.backward()
    optimizer.step()
    print(f"step {step}: loss {loss.item():.4f} on {image}", flush=True)

print(f"\n{snugfit.report(model)}")
