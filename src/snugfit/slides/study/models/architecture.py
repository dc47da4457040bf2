"""What it takes to build an encoder again, with no hub and no folder."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Architecture:
    library: str  # "timm" or "transformers"
    name: str  # timm's architecture, or transformers' model type
    arguments: dict[str, Any]  # of `timm.create_model`, or transformers' config
    mean: list[float]  # of each channel, for values from 0 to 1
    std: list[float]
    patch: list[int] | None  # height and width, or None if it runs on the whole slide
    width: int = 0  # of the vector that it gives for a patch or a slide
