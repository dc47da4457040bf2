"""One draw of each augmentation, for a whole slide."""

from collections.abc import Collection
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ImageFilter

from snugfit.errors import InputError
from snugfit.slides.formats.pyramid import Rect
from snugfit.slides.views import View

KINDS = "flip", "turn", "rotate", "shift", "colour", "stain"
USUAL = "flip", "turn", "shift", "colour", "stain"  # a rotation can double the canvas

_SHIFT = 16  # pixels each way: all phases of a network whose stride is 32
_BRIGHTNESS = _CONTRAST = _STAIN = 0.05
_SATURATION, _HUE = 0.1, 0.05  # the hue in radians
_MARKER = 0.1  # of each fluorescence channel's gain
_KNOTS = 17  # of the colour table, on each axis
# Optical densities of haematoxylin, eosin and DAB (Ruifrok and Johnston, 2001).
_STAINS = np.array([[0.65, 0.70, 0.29], [0.07, 0.99, 0.11], [0.27, 0.57, 0.78]])
_TO_YIQ = np.array([[0.299, 0.587, 0.114], [0.596, -0.274, -0.322], [0.211, -0.523, 0.312]])

Tint = NDArray[np.float32]  # for a lattice of colours, what becomes of each
Gains = NDArray[np.float64]  # a factor for each channel


def check_kinds(kinds: Collection[str]) -> None:
    if unknown := [kind for kind in kinds if kind not in KINDS]:
        raise InputError(f"{unknown[0]!r} is not an augmentation; they are {', '.join(KINDS)}")


def moved(view: View, kinds: Collection[str], rng: np.random.Generator) -> View:
    linear = np.diag(rng.choice([-1, 1], 2) if "flip" in kinds else [1, 1])
    if "turn" in kinds:
        linear = linear @ np.linalg.matrix_power([[0, -1], [1, 0]], int(rng.integers(4)))
    if "rotate" in kinds:
        linear = linear @ _rotation(rng.uniform(-np.pi, np.pi))
    view = view.turned(linear)
    x, y = rng.integers(-_SHIFT, _SHIFT, 2).tolist() if "shift" in kinds else (0, 0)
    return view.cropped(Rect(x, y, *view.size))


def tinted(tint: Tint | None, kinds: Collection[str], rng: np.random.Generator) -> Tint | None:
    if not {"stain", "colour"} & {*kinds}:
        return tint

    def factor(spread: float, *shape: int) -> Any:
        return rng.uniform(1 - spread, 1 + spread, shape)

    knots = np.linspace(0, 1, _KNOTS)
    lattice = np.stack(np.meshgrid(knots, knots, knots, indexing="ij")[::-1], -1)
    rgb = lattice if tint is None else tint
    if "stain" in kinds:
        amounts = -np.log(rgb.clip(1 / 255)) @ np.linalg.inv(_STAINS)
        rgb = np.exp(-(amounts * factor(_STAIN, 3)) @ _STAINS)
    if "colour" in kinds:
        yiq = rgb @ _TO_YIQ.T
        yiq[..., 1:] = yiq[..., 1:] @ _rotation(rng.uniform(-_HUE, _HUE)) * factor(_SATURATION)
        rgb = ((yiq @ np.linalg.inv(_TO_YIQ).T - 0.5) * factor(_CONTRAST) + 0.5) * factor(
            _BRIGHTNESS
        )
    return rgb.clip(0, 1).astype(np.float32)


def amplified(gains: Gains, kinds: Collection[str], rng: np.random.Generator) -> Gains:
    """Returns new gains for fluorescence, in which each channel is a stain of its own."""
    if "stain" in kinds:
        gains = gains * rng.uniform(1 - _MARKER, 1 + _MARKER, len(gains))
    if "colour" in kinds:
        gains = gains * rng.uniform(1 - _BRIGHTNESS, 1 + _BRIGHTNESS)
    return gains


def as_filter(tint: Tint) -> ImageFilter.Color3DLUT:
    return ImageFilter.Color3DLUT(_KNOTS, tint)


def _rotation(angle: float) -> NDArray[np.float64]:
    return np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
