"""Reads and writes problems and solutions in MiniMalloc's format."""

import re
import reprlib
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from snugfit.cli.packing_numbers import thousands_marks, whole_number
from snugfit.errors import InputError
from snugfit.planner.placement import Block
from snugfit.tables import SEPARATORS, Table, as_text, csv_line, readings
from snugfit.units import MiB

_LARGEST_FILE, _MOST_ROWS, _MOST_COLUMNS = 64 * MiB, 1_000_000, 64
_MOST_TITLES = 20  # rows above the header
_MOST_LISTED = 10
_TOTAL = re.compile(r"\b(totals?|sum)\b", re.IGNORECASE)
_NEEDED = "id", "lower", "upper", "size"
_NUMBERS = (*Block._fields, "offset")
_LEAST = {"size": 0, "alignment": 1}
_NAMES = {name: name for name in ("id", *_NUMBERS, "gaps")} | {
    **dict.fromkeys(["buffer", "buffer_id"], "id"),
    **dict.fromkeys(["start", "begin"], "lower"),
}


class BufferRow(NamedTuple):
    line: int
    id: str
    block: Block
    offset: int | None
    cells: list[str]

    def __str__(self) -> str:
        return f"line {self.line} (id {reprlib.repr(self.id)})"


class BufferSheet(NamedTuple):
    header: list[str]  # the columns that mean something have their usual names
    rows: list[BufferRow]

    @property
    def blocks(self) -> list[Block]:
        return [row.block for row in self.rows]


def read_sheet(path: Path, is_solution: bool) -> BufferSheet:
    """Reads a problem, whose rows have no offsets, or a solution, whose rows all have one."""
    try:
        table, top = _find_table(path)
        header = _header(table[top], is_solution)
        return BufferSheet(header, _rows(table, top, header, is_solution))
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    except ModuleNotFoundError:
        raise InputError(f"{path}: a workbook needs openpyxl. Install it, or save a CSV.") from None


def solution_text(sheet: BufferSheet, offsets: Sequence[int]) -> str:
    header = sheet.header if "offset" in sheet.header else [*sheet.header, "offset"]
    lines = [csv_line(header, "\n")]  # MiniMalloc would take a CR for a part of the last cell
    for row, offset in zip(sheet.rows, offsets, strict=True):
        numbers = dict(zip(_NUMBERS, (*row.block, offset), strict=True))
        lines.append(csv_line(map(numbers.get, header, [*row.cells, ""]), "\n"))
    return "".join(lines)


def listed(problems: Sequence[str]) -> str:
    more = [f"and {len(problems) - _MOST_LISTED:,} more"] if len(problems) > _MOST_LISTED else []
    return "\n  ".join([*problems[:_MOST_LISTED], *more])


def _find_table(path: Path) -> tuple[Table, int]:
    """Returns the reading with a header, and the header's place in it."""
    nearest: set[str | None] = set()
    for _, table in readings(path, _LARGEST_FILE, _MOST_ROWS + _MOST_TITLES):
        for top, cells in islice(
            ((i, row) for i, row in enumerate(table) if any(row)), _MOST_TITLES
        ):
            words = {cell.strip().casefold() for cell in cells}
            names = {_NAMES.get(word) for word in words}
            if names.issuperset(_NEEDED):
                return table, top
            if "end" in words and "lower" in names and "upper" not in names:
                raise InputError(
                    "files differ on whether a buffer is still held at its `end`. Name that column "
                    "`upper`, and give in it the first time when the buffer is free."
                )
            nearest = max(nearest, names.intersection(_NEEDED), key=len)
    missing = ", ".join(name for name in _NEEDED if name not in nearest)
    raise InputError(f"it needs a header with id, lower, upper and size; not found: {missing}")


def _header(cells: list[str], is_solution: bool) -> list[str]:
    words = [cell.strip() for cell in cells]
    while not words[-1]:
        words.pop()
    if len(words) > _MOST_COLUMNS:
        raise InputError(f"it has more than {_MOST_COLUMNS} columns, the limit")
    header = [_NAMES.get(word.casefold(), word) for word in words]
    for name in _NAMES:
        if header.count(name) > 1:
            raise InputError(f"two of its columns give the {name}")
    if is_solution and "offset" not in header:
        raise InputError("it has no column named offset, so it is not a solution")
    return header


def _rows(table: Table, top: int, header: list[str], is_solution: bool) -> list[BufferRow]:
    lines = [*_filled_lines(table, top)]
    if not lines:
        raise InputError("it has no rows below its header")
    if len(lines) > _MOST_ROWS:
        raise InputError(f"it has more than {_MOST_ROWS:,} rows, the limit")

    def cells_of(*names: str) -> Iterator[str]:
        columns = [at for at, name in enumerate(header) if name in names]
        return (cells[at] for _, cells in lines for at in columns if at < len(cells))

    marks = thousands_marks(cells_of("lower", "upper"), cells_of("size", "alignment", "offset"))
    rows: dict[str, BufferRow] = {}
    problems = []
    for line, cells in lines:
        try:
            row = _row(line, cells, header, marks, is_solution)
            if (first := rows.setdefault(as_text(row.id), row)) is not row:
                raise ValueError(f"its id is that of {first} too")
        except ValueError as error:
            problems.append(f"line {line}: {error}")
    if problems:
        raise InputError(listed(problems))
    *others, last = rows.values()
    if _TOTAL.search(last.id) and last.block.size == sum(row.block.size for row in others):
        raise InputError(f"{last} looks like a row of totals. Delete it, or give it another id.")
    return [*others, last]


def _filled_lines(table: Table, top: int) -> Iterator[tuple[int, list[str]]]:
    """Yields the rows below the header, each with the line that it starts on."""
    line = 1
    for index, cells in enumerate(table):
        text = "".join(cells)
        if "\n" in text and any(map(_has_swallowed_rows, cells)):
            raise InputError(f"line {line}: a cell runs on into other rows. Is a quote missing?")
        if index > top and text.strip() and cells != table[top]:
            yield line, [cell.strip() for cell in cells]
        line += 1 + text.count("\n")


def _has_swallowed_rows(cell: str) -> bool:
    later_lines = cell.split("\n")[1:]
    return any(line.count(mark) >= len(_NEEDED) - 1 for line in later_lines for mark in SEPARATORS)


def _row(
    line: int, cells: list[str], header: list[str], marks: set[str], is_solution: bool
) -> BufferRow:
    if any(cells[len(header) :]):
        raise ValueError("it has more cells than the header")
    cells = cells[: len(header)] + [""] * (len(header) - len(cells))
    named = dict(zip(header, cells, strict=True))
    for name in (*_NEEDED, "offset") if is_solution else _NEEDED:
        if not named[name]:
            raise ValueError(f"it has no {name}")
    if named.get("gaps"):
        raise ValueError("gaps are not supported; empty the cell to hold the buffer throughout")
    if named.get("offset") and not is_solution:
        raise ValueError("fixed offsets are not supported; empty the cell, or use --check")
    numbers = {}
    for name in _NUMBERS:
        if cell := named.get(name):
            try:
                numbers[name] = whole_number(cell, marks)
            except ValueError as error:
                raise ValueError(f"{name} {reprlib.repr(cell)} {error}") from None
    for name, least in _LEAST.items():
        if numbers.get(name, least) < least:
            raise ValueError(f"{name} {numbers[name]} is below {least}")
    offset = numbers.pop("offset", None)
    block = Block(**numbers)
    if block.upper < block.lower:
        raise ValueError(f"upper {block.upper} is before lower {block.lower}")
    return BufferRow(line, named["id"], block, offset, cells)
