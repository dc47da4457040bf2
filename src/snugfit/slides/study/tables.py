"""Tables as spreadsheets save and open them."""

import csv
import io
import re
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from snugfit.errors import InputError
from snugfit.units import MiB

Table = list[list[str]]

_LARGEST_FILE, _LARGEST_UNPACKED = 16 * MiB, 128 * MiB
_MOST_ROWS, _MOST_COLUMNS = 100_000, 256
_NUMBER = re.compile(r"[+-]?\d+(\.\d+)?(e[+-]?\d+)?")


def readings(path: Path) -> Iterator[tuple[str, Table]]:
    """Each sheet of a workbook, or the text cut at each separator. With the sheet's name."""
    if path.stat().st_size > _LARGEST_FILE:
        raise InputError(f"it is larger than {_LARGEST_FILE // MiB} MiB, the limit for a sheet")
    if zipfile.is_zipfile(path):
        yield from _sheets(path)
        return
    try:
        text = path.read_bytes().decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(
            f'line {line} is not UTF-8 text. Save the sheet as "CSV UTF-8" or as .xlsx.'
        ) from None
    if "\0" in text:
        raise InputError('it is not UTF-8 text. Save the sheet as "CSV UTF-8" or as .xlsx.')
    for separator in ",;\t|":
        lines = io.StringIO(text, newline="")
        try:
            yield "", _limited(csv.reader(lines, delimiter=separator, skipinitialspace=True))
        except csv.Error as error:
            raise InputError(f"it is not a table: {error}") from None


def _sheets(path: Path) -> list[tuple[str, Table]]:
    import openpyxl  # slow to import

    try:
        with path.open("rb") as file:
            if sum(part.file_size for part in zipfile.ZipFile(file).filelist) > _LARGEST_UNPACKED:
                raise InputError(f"it unpacks to more than {_LARGEST_UNPACKED // MiB} MiB")
            found = []
            for sheet in openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets:
                sheet.reset_dimensions()  # some programs state them wrongly
                rows = sheet.iter_rows(values_only=True)
                found.append((sheet.title, _limited(row[:_MOST_COLUMNS] for row in rows)))
            return found
    except InputError:
        raise
    except Exception as error:  # openpyxl passes on those of its XML and zip readers
        raise InputError(
            f"it is not a workbook that can be read ({error}). Save it as .xlsx."
        ) from None


def _limited(rows: Iterable[Sequence[Any]]) -> Table:
    rows = iter(rows)
    table = [["" if c is None else str(c) for c in row] for row in islice(rows, _MOST_ROWS)]
    if any(any(row) for row in rows):
        raise InputError(f"it has more than {_MOST_ROWS:,} rows, the limit for a sheet")
    return table


def csv_line(cells: Iterable[object]) -> str:
    line = io.StringIO()
    csv.writer(line).writerow(_as_text(cell) if isinstance(cell, str) else cell for cell in cells)
    return line.getvalue()


def _as_text(cell: str) -> str:
    """A spreadsheet would run it as a formula."""
    is_formula = cell.lstrip(" ").startswith(tuple("=+-@\t\r\n")) and not _NUMBER.fullmatch(cell)
    return f"'{cell}" if is_formula else cell
