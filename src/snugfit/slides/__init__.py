"""Whole-slide images and volumes, as inputs of a fitted model."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from snugfit.slides.slide import Slide, open
    from snugfit.slides.study.runs.loading import load
    from snugfit.slides.volume import Volume, open_volume

__all__ = ["Slide", "Volume", "load", "open", "open_volume"]

_HOMES = {"Volume": "volume", "open_volume": "volume", "load": "study.runs.loading"}


def __getattr__(name: str) -> Any:
    # Lazy, so that reading a header does not import torch.
    if name in __all__:
        return getattr(import_module(f"snugfit.slides.{_HOMES.get(name, 'slide')}"), name)
    raise AttributeError(f"module 'snugfit.slides' has no attribute {name!r}")
