"""Tells from a file's values what its header leaves open: their depth, and what is opacity."""

import warnings
from collections.abc import Callable
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from snugfit.errors import InputError
from snugfit.slides.formats.pyramid import Level, Pixels, Rect

_GRID = 12  # cells on a side that are sampled, at most
_MOST_SAMPLES = 2**24  # pixels, of up to four channels
_DEPTHS = 8, 10, 12, 14  # of cameras whose values are stored in 16 bits
_ASK = "Give its bit depth with --bits (in Python, bits=)."


def sampled(level: Level, read: Callable[[Rect], NDArray[Any]], channels: int = 3) -> NDArray[Any]:
    """Returns pixels x channels, from cells that are spread over a level."""
    (width, height), (across, down) = level
    lefts, tops = range(0, width, across), range(0, height, down)
    most = _MOST_SAMPLES * 4 // max(4, channels)
    count = max(1, min(_GRID**2, most // (min(across, width) * min(down, height))))
    columns = _spread(lefts, max(1, int(count**0.5)))
    parts = [
        read(Rect(x, y, min(across, width - x), min(down, height - y)))
        for x, y in product(columns, _spread(tops, count // len(columns)))
    ]
    return np.concatenate([part.reshape(-1, part.shape[2]) for part in parts])


def _spread(places: range, count: int) -> list[int]:
    return sorted({places[int((n + 0.5) * len(places) / count)] for n in range(count)})


def depth_of(path: Path, colours: NDArray[Any], stored: int, stated: int | None) -> int:
    """Returns the bits that the values use, of the `stored` ones.

    Under transmitted light the glass is near full scale, which tells the depth. A dark field has
    no such reference, and a guess would give each slide of a study another gain.
    """
    peak, below_white = int(colours.max()), _peak_below_white(colours)
    if stated:
        return stated if below_white < 2**stated else stored  # they were shifted to the high bits
    if below_white.bit_length() == 12 and not is_dark(colours[colours.max(1) <= below_white], 12):
        return 12
    used = next((bits for bits in _DEPTHS if peak < 2**bits), stored)
    if not peak or used >= stored or stored < 16:
        return stored
    if not is_dark(colours, used):
        return used
    doubt = f"its brightest value is {peak}, so it may use fewer than the {stored} bits it stores"
    if used <= 12:
        raise InputError(f"{doubt}, and would be read as nearly black. {_ASK}")
    warnings.warn(f"{path}: {doubt}. It is read as {stored} bits. {_ASK}", stacklevel=2)
    return stored


def _peak_below_white(samples: NDArray[Any]) -> int:
    """Programs fill margins and bad pixels with the white of 16 bits, whatever the depth."""
    return int(samples.max(where=samples != np.uint16(2**16 - 1), initial=0))


def is_dark(colours: NDArray[Any], bits: int) -> bool:
    """Returns whether it is a dark field. Zeros may be areas that were not scanned, and do not
    count."""
    brightest = colours.max(1)
    return not brightest.any() or bool(np.median(brightest[brightest > 0]) < 2**bits / 3)


def shows_glass(colours: NDArray[Any]) -> bool:
    """Returns whether much of it is near the brightest value in all channels."""
    return bool((colours.min(1) > 0.85 * _peak_below_white(colours)).mean() > 0.25)


def is_opacity(samples: NDArray[Any]) -> bool:
    """Returns whether the last channel is alpha. Some writers call any fourth one so."""
    alpha = samples[:, -1]
    peak = int(alpha.max())
    opaque = np.count_nonzero(alpha == peak) if is_full_scale(peak) else 0
    is_hidden = not opaque and np.ptp(samples[:, :-1], axis=0).any()
    return not (is_hidden or np.count_nonzero(alpha) > 2 * opaque)


def is_full_scale(value: int) -> bool:
    return value >= 255 and not value & (value + 1)


def within_depth(samples: NDArray[Any], bits: int) -> NDArray[Any]:
    if bits >= 8 * samples.itemsize or int(samples.max()) < 2**bits:
        return samples
    if (peak := _peak_below_white(samples)) >= 2**bits:
        raise InputError(f"it has the value {peak}, more than {bits} bits hold. {_ASK}")
    return samples.clip(max=2**bits - 1)


def to_8_bits(samples: NDArray[Any], bits: int) -> Pixels:
    if bits == 8 and samples.dtype == np.uint8:
        return samples
    return np.rint(within_depth(samples, bits) * np.float32(255 / (2**bits - 1))).astype(np.uint8)  # type: ignore[no-any-return]


def to_opacity(alpha: NDArray[Any], bits: int, stored: int) -> Pixels:
    """Returns alpha in 8 bits. Alpha has the depth of the colours, or all of the stored bits."""
    return to_8_bits(alpha, stored if int(alpha.max()) >= 2**bits else bits)
