"""Takes a small CNN and a GRU from PyTorch to a Cortex-M4 in qemu, with their accuracy on the way.

Usage: python examples/digits.py [--out digits] [--precision int8]

It needs `pip install ".[litert]" scikit-learn`, and Debian's gcc-arm-none-eabi,
libnewlib-arm-none-eabi and qemu-system-arm. The data is scikit-learn's copy of UCI's handwritten
digits (Alpaydin and Kaynak), of 8 x 8 pixels. The GRU reads them row by row.
"""

import argparse
import subprocess
from pathlib import Path

import numpy as np
import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn

from snugfit.integrations.litert import emit


class Gru(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru, self.head = nn.GRU(8, 32, batch_first=True), nn.Linear(32, 10)

    def forward(self, pictures):
        return self.head(self.gru(pictures[:, 0])[0][:, -1])


def cnn():
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(16, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(128, 10)),
    )


def trained(model, pictures, labels, epochs=20):
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(epochs):
        for batch in torch.randperm(len(pictures)).split(64):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(pictures[batch]), labels[batch]).backward()
            optimizer.step()
    return model.eval()


def classes_in_qemu(folder, pictures):
    """Builds the firmware in digits.c around the C in `folder`, and shows it the pictures."""
    pictures.numpy().tofile(folder / "pictures")
    gcc = "arm-none-eabi-gcc -mcpu=cortex-m4 -mthumb -O2 -I. --specs=rdimon.specs"
    linking = "net.c -lm -Wl,--section-start=.vectors=0 -o digits.elf"
    firmware = Path(__file__).resolve().with_suffix(".c")
    subprocess.run([*gcc.split(), firmware, *linking.split()], cwd=folder, check=True)
    qemu = "qemu-system-arm -machine mps2-an386 -display none -semihosting -kernel digits.elf"
    subprocess.run(qemu.split(), cwd=folder, check=True)
    return torch.from_numpy(np.fromfile(folder / "classes", np.uint8))


parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--out", type=Path, default="digits")
parser.add_argument("--precision", default="int8", choices=["int8", "int16", "int4"])
options = parser.parse_args()

torch.manual_seed(0)
digits = load_digits()
images, truth = torch.tensor(digits.images[:, None] / 16).float(), torch.tensor(digits.target)
x, x_test, y, y_test = train_test_split(images, truth, test_size=0.3, random_state=0)

for kind, build in {"CNN": cnn, "GRU": Gru}.items():
    model, folder = trained(build(), x, y), options.out / kind.lower()
    emit(model, x[:200], folder, "net", test=x_test, targets=y_test, precision=options.precision)
    before = (model(x_test).argmax(1) == y_test).float().mean()
    after = (classes_in_qemu(folder, x_test) == y_test).float().mean()
    print(f"{kind}: {before:.2%} right in PyTorch, and {after:.2%} on the Cortex-M4\n")
