"""Whole numbers as spreadsheets write them."""

import re
import unicodedata
from collections.abc import Iterable
from decimal import Decimal

from snugfit.planner.placement import LARGEST

_GROUPED = re.compile(
    r"([+-]?[1-9]\d{0,2}([,. '\u2019])\d{3}(?:\2\d{3})*)(?:(?!\2)[.,]0+)?", re.ASCII
)
_DECIMAL = re.compile(r"[+-]?\d+([.,]\d*)?(e[+-]?\d{1,3})?", re.ASCII | re.IGNORECASE)
_LONGEST = 60  # characters


def thousands_marks(times: Iterable[str], sizes: Iterable[str]) -> set[str]:
    """Returns the marks that cannot be decimal points in this file. Alone, 1.000 could be one."""
    marks = {" ", "'", "\u2019"}
    for cells, are_bytes in (times, False), (sizes, True):
        for cell in cells:
            if not cell.isdigit() and (match := _GROUPED.fullmatch(cell)):
                digits, mark = match.groups()
                is_whole_only_so = are_bytes and mark == "," and not digits.endswith("000")
                if digits.count(mark) > 1 or digits != cell or is_whole_only_so:
                    marks.add(mark)
    return marks


def whole_number(cell: str, marks: set[str]) -> int:
    """Reads a cell's number, or raises a `ValueError` that completes a sentence about it."""
    if cell.isascii() and cell.isdigit() and len(cell) < 19:
        return int(cell)
    text = unicodedata.normalize("NFKC", cell).replace("\N{MINUS SIGN}", "-")
    if match := _GROUPED.fullmatch(text):
        digits, mark = match.groups()
        if mark not in marks:
            raise ValueError(f"has a {mark!r} that could mark decimals or thousands; remove it")
        text = digits.replace(mark, "")
    if len(text) > _LONGEST or not (match := _DECIMAL.fullmatch(text)):
        raise ValueError("is not a whole number")
    number = Decimal(text.replace(",", "."))
    if abs(number) > LARGEST:
        raise ValueError("is past the limit of 2^60")
    if number and int(number.as_tuple().exponent) > 0:
        raise ValueError("may have been rounded; format the column to show all digits")
    if number != int(number):
        raise ValueError("is not a whole number")
    return int(number)
