"""Reads a column of numbers, with either decimal mark."""

import math
import re
from collections.abc import Sequence

from snugfit.slides.study.sheets.rows import Row, is_blank

_SIGN, _EXPONENT = "[+-]?", r"([eE][+-]?\d+)?"
_WITH_MARK = {
    mark: re.compile(
        rf"{_SIGN}((\d+|[1-9]\d{{0,2}}([{group}]\d{{3}})+)([{mark}]\d*)?|[{mark}]\d+){_EXPONENT}%?"
    )
    for mark, group in (".,", ",.")
}
_SPACES = re.compile(r"(?<=\d)[\s'\N{RIGHT SINGLE QUOTATION MARK}](?=\d{3}\b)|\s(?=%)")


def is_number(text: str) -> bool:
    return bool(_marks_of(_bare(text)))


def read_numbers(rows: Sequence[Row], column: str, problems: list[str]) -> list[float]:
    """Returns a number for each row, or NaN. The whole column tells what `1,234` means."""
    cells = [_bare(row.others[column]) for row in rows]
    marks = list(map(_marks_of, cells))
    certain = {possible for possible in marks if len(possible) == 1}
    has_hundreds = any(re.fullmatch(r"\d{3}", cell) for cell in cells)
    numbers = []
    for row, cell, possible in zip(rows, cells, marks, strict=True):
        told = f"row {row.number}: its {column} is {row.others[column]!r}"
        mark = min(certain) if len(possible) > 1 and len(certain) == 1 else possible[:1]
        is_doubtful = "," in cell or ("." in cell and (has_hundreds or bool(certain)))
        if len(possible) > 1 and len(certain) != 1 and is_doubtful:
            problems.append(
                f"{told}, in which the mark may be for thousands or for decimals. Save the column "
                "with no mark for thousands, and with other than three decimals."
            )
        number = math.nan
        if mark:
            number = float(re.sub(f"[^-+eE{mark}\\d]", "", cell).replace(",", "."))
        if not (is_blank(cell) or math.isfinite(number)):
            problems.append(f"{told}, and not a number")
        numbers.append(number if math.isfinite(number) else math.nan)
    return numbers


def _bare(text: str) -> str:
    return _SPACES.sub("", text.replace("\N{MINUS SIGN}", "-"))


def _marks_of(text: str) -> str:
    """Returns the decimal marks with which the text is a number."""
    return "".join(mark for mark, pattern in _WITH_MARK.items() if pattern.fullmatch(text))
