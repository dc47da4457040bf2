"""Whole-slide images, as inputs of a fitted model."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from snugfit.slides.slide import Slide, open

__all__ = ["Slide", "open"]


def __getattr__(name: str) -> Any:
    # Lazy, so that reading a header does not import torch.
    if name in __all__:
        return getattr(import_module("snugfit.slides.slide"), name)
    raise AttributeError(f"module 'snugfit.slides' has no attribute {name!r}")
