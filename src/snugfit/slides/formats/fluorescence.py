"""Tells fluorescence from a colour picture that is stored in planes, and chooses its channels."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from snugfit.errors import InputError
from snugfit.slides.formats import samples
from snugfit.slides.formats.pyramid import BLACK, Choice, Header, Pixels

OPTION = "--channels (in Python, channels=)"

_NO_MARKER = re.compile(
    r"[rgb]|red|green|blue|rgb|gr[ae]y|bf|.*bright ?field.*|(c|ch|channel)?[\W\d_]{0,4}", re.I
)
_MOST_CHANNELS = 1024
_MOST_LISTED = 60


def described(
    header: Header,
    dtype: np.dtype[Any],
    names: Sequence[str],
    choice: Choice,
    bits: int | None,
    stated_bits: int | None,
    sample: Callable[[], NDArray[Any]],
) -> Header:
    """Returns the header of an image whose channels are separate, with their depth and choice.

    Args:
        header: its `bits` are those that the file stores.
        names: one for each of the file's channels, which is "" if it has none.
        bits: what the user says of a file that states no depth.
        sample: returns pixels x channels, from all over the image.
    """
    if len(names) > _MOST_CHANNELS:
        raise InputError(f"it has {len(names):,} channels, and the limit is {_MOST_CHANNELS:,}")
    if dtype.kind not in "buif":
        raise InputError(f"its pixels are {dtype}; export integers or floats")
    stored, is_scaled = header.bits, dtype.kind in "bu" and header.bits <= 16
    may_be_colour = is_scaled and not choice and len(names) in (1, 3)
    if may_be_colour and _are_markers(names) and not samples.shows_glass(sample()):
        may_be_colour = False
    if is_scaled and stored > 8:
        if stated_bits or (may_be_colour and not bits):
            bits = samples.depth_of(header.path, sample(), stored, stated_bits)
        header = header._replace(bits=min(bits or stored, stored))
    if may_be_colour and (stored <= 8 or not samples.is_dark(sample(), header.bits)):
        return header
    # One channel is repeated as a grey picture is, so that any model for colours takes it.
    channels = chosen(names, choice) if choice else (0,) * 3 if len(names) == 1 else None
    return header._replace(
        channels=channels or tuple(range(len(names))),
        names=tuple(names),
        dtype="float32" if not is_scaled else "uint16" if stored > 8 else "uint8",
        background=BLACK,
    )


def chosen(names: Sequence[str], choice: Choice) -> tuple[int, ...]:
    """Returns the indices of channels that are given by name, or by number from 1."""
    folded = [name.casefold() for name in names]
    if [str(item).casefold() for item in choice] == ["all"]:
        return tuple(range(len(names)))
    found, faults = [], []
    for item in choice:
        text = str(item).strip()
        is_name = isinstance(item, str) and text
        places = [at for at, name in enumerate(folded) if is_name and name == text.casefold()]
        if not places and text.isdecimal() and 1 <= int(text) <= len(names):
            places = [int(text) - 1]
        if len(places) != 1:
            count = f"{len(places)} channels named" if places else "no channel"
            faults.append(f"{count} {text!r}")
        found += places
    if faults:
        raise InputError(f"it has {' and '.join(faults)}. Its channels are {listed(names)}.")
    return tuple(found)


def listed(names: Sequence[str]) -> str:
    if not any(names):
        return f"1 to {len(names)}, with no names"
    parts = [f"{number}: {name!r}" for number, name in enumerate(names[:_MOST_LISTED], 1)]
    return ", ".join(parts + ["..."] * (len(names) > _MOST_LISTED))


def checked_names(names: Sequence[object], count: int) -> list[str]:
    """Returns a name for each channel, from the list in a file's metadata."""
    texts = ["" if name is None else str(name).strip() for name in names]
    if any(texts) and len(texts) != count:
        raise InputError(f"its metadata lists {len(texts)} channels, but its pixels have {count}")
    return texts if any(texts) else [""] * count


def check_no_choice(choice: Choice) -> None:
    if choice:
        raise InputError(f"it is read as a colour picture, so {OPTION} has nothing to choose")


def as_pixels(values: NDArray[Any], header: Header) -> Pixels:
    """Returns the stored values of the channels that are read, in the header's type."""
    if not header.channels:
        return np.broadcast_to(samples.to_8_bits(values, header.bits), (*values.shape[:2], 3))
    if header.dtype == "float32":
        return np.nan_to_num(values.astype(np.float32), copy=False, posinf=0, neginf=0)
    return samples.within_depth(values, header.bits).astype(header.dtype, copy=False)


def _are_markers(names: Sequence[str]) -> bool:
    return not all(map(_NO_MARKER.fullmatch, names))
