"""Reads weights from a safetensors file."""

from pathlib import Path

from safetensors import safe_open
from torch import Tensor

from snugfit.slides.formats import reading


def read_tensors(path: Path, prefix: str = "") -> dict[str, Tensor]:
    """Returns the tensors whose names start with `prefix`, without it."""
    with reading(path), safe_open(path, "pt") as file:
        names = [name for name in file.keys() if name.startswith(prefix)]  # noqa: SIM118 (no dict)
        return {name.removeprefix(prefix): file.get_tensor(name) for name in names}
