"""Numbers of bytes, to and from text."""

import re
from fractions import Fraction

KiB, MiB, GiB, TiB = 2**10, 2**20, 2**30, 2**40

_UNITS = {
    **dict.fromkeys(["", "b", "byte", "bytes"], 1),
    **{f"{prefix}b": 1000**power for power, prefix in enumerate("kmgt", 1)},
    **{f"{prefix}{i}": 1024**power for power, prefix in enumerate("kmgt", 1) for i in ("i", "ib")},
}
_SIZE = re.compile(r"(\d+(?:_\d+)*\.?\d*|\.\d+)(e\+?\d{1,2})?\s*([a-z]*)", re.ASCII)


def parse_bytes(text: str) -> int:
    """Reads "8GiB" or "500 MB". Raises a `ValueError` that says what is wrong with the text."""
    tidy = " ".join(text.lower().split())
    if "," in tidy:
        raise ValueError("a comma could mark decimals or thousands; write 1.5 or 1500")
    if not (match := _SIZE.fullmatch(tidy)):
        raise ValueError('expected a positive number and a unit, such as "8GiB" or "500 MB"')
    digits, exponent, unit = match.groups("")
    if unit in ("k", "m", "g", "t"):
        prefix = unit.upper()
        raise ValueError(f"{prefix} could mean {prefix}iB or {prefix}B; write one of them")
    if unit not in _UNITS:
        raise ValueError(f"{unit!r} is not one of B, KB, MB, GB, TB, KiB, MiB, GiB and TiB")
    nbytes = Fraction(digits + exponent) * _UNITS[unit]
    if _UNITS[unit] == 1 and nbytes.denominator != 1:
        raise ValueError('that is not a whole number of bytes; add a unit, as in "1.5GiB"')
    return int(nbytes)


def format_bytes(nbytes: int) -> str:
    """Rounds up, so that a budget copied from a message is never too small."""
    for name, unit in ("TiB", TiB), ("GiB", GiB), ("MiB", MiB), ("KiB", KiB):
        if nbytes >= unit:
            return f"{-(-nbytes * 100 // unit) / 100:.2f} {name}"
    return f"{nbytes} B"
