"""Sizes, rates and times, to and from text."""

import re
import unicodedata
from fractions import Fraction

KiB, MiB, GiB, TiB = 2**10, 2**20, 2**30, 2**40

_UNITS: dict[str, int] = {
    **dict.fromkeys(["", "b", "byte", "bytes"], 1),
    **{f"{prefix}b": 1000**power for power, prefix in enumerate("kmgt", 1)},
    **{f"{prefix}{i}": 1024**power for power, prefix in enumerate("kmgt", 1) for i in ("i", "ib")},
}
_SIZE = re.compile(r"(\d+(?:_\d+)*\.?\d*|\.\d+)(e\+?\d{1,2})?\s*([a-z]*)", re.ASCII)
_QUANTITY = re.compile(r"((?:\d+(?:_\d+)*\.?\d*|\.\d+)(?:[eE][+-]?\d{1,2})?)\s*(\D*)", re.ASCII)
_RATE = re.compile(r"([kmgt]i?|)(b|bytes?|bits?) ?(?:/ ?s|/ ?sec|ps)", re.IGNORECASE | re.ASCII)
_FLOP_RATE = re.compile(r"(k|m|g|t|p|kilo|mega|giga|tera|peta|) ?(?:fl)?op(?:s|s?/s)")
_PREFIXES = {"": 1.0, "k": 1e3, "m": 1e6, "g": 1e9, "t": 1e12, "p": 1e15}
_TIMES = {"s": 1, "ms": 1e3, "us": 1e6, "\N{GREEK SMALL LETTER MU}s": 1e6, "ns": 1e9}


def parse_bytes(text: str) -> int:
    """Reads "8GiB" or "500 MB". Raises a `ValueError` that says what is wrong with the text."""
    tidy = " ".join(text.lower().split())
    if re.fullmatch("0x[0-9a-f]{1,16}", tidy):  # as in a linker script
        return int(tidy, 16)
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
    """Writes a size, rounded up so that a budget copied from a message is never too small."""
    for name, unit in ("TiB", TiB), ("GiB", GiB), ("MiB", MiB), ("KiB", KiB):
        if nbytes >= unit:
            return f"{-(-nbytes * 100 // unit) / 100:.2f} {name}"
    return f"{nbytes} B"


def parse_rate(text: str) -> float:
    """Reads bytes a second from "3.35 TB/s" or, in bits, "400 Gb/s"."""
    number, unit = _quantity(text, '"3.35 TB/s" or "400 Gb/s"')
    if not (match := _RATE.fullmatch(unit)):
        raise ValueError("expected a unit of bytes or bits a second, such as GB/s, GiB/s or Gb/s")
    prefix, counted = match.groups()
    if counted == "b" and prefix.islower() and prefix != "k":  # typed with no care for case
        upper = prefix.capitalize()
        raise ValueError(f"{unit} could mean {upper}B/s (bytes) or {upper}b/s (bits); write one")
    is_bits = counted == "b" or counted.lower().startswith("bit")
    return number * _UNITS[f"{prefix.lower()}b"] / (8 if is_bits else 1)


def parse_flop_rate(text: str) -> float:
    """Reads operations a second from "989 TFLOP/s", "67 teraFLOPS" or "624 TOPS"."""
    number, unit = _quantity(text, '"989 TFLOP/s"')
    if not (match := _FLOP_RATE.fullmatch(unit.lower())):
        raise ValueError("expected a unit such as MFLOP/s, GFLOP/s, TFLOP/s or TOP/s")
    return number * _PREFIXES[match[1][:1]]


def parse_seconds(text: str) -> float:
    """Reads "5 us" or "0.1 ms"."""
    number, unit = _quantity(text, '"5 us" or "0.1 ms"')
    if unit.lower() not in _TIMES:
        raise ValueError("expected a unit of time: s, ms, us or ns")
    return number / _TIMES[unit.lower()]


def _quantity(text: str, examples: str) -> tuple[float, str]:
    # Text from a data sheet has micro signs and narrow spaces.
    tidy = " ".join(unicodedata.normalize("NFKC", text).split())
    if "," in tidy:
        raise ValueError("a comma could mark decimals or thousands; write 1.5 or 1500")
    if not (match := _QUANTITY.fullmatch(tidy)):
        raise ValueError(f"expected a positive number and a unit, such as {examples}")
    return float(match[1]), match[2]
