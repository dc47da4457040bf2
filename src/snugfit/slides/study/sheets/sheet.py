"""Reads a label sheet."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from snugfit.errors import InputError
from snugfit.slides.study.sheets.patients import find_patients, has_usual_name
from snugfit.slides.study.sheets.rows import (
    Column,
    Row,
    columns_named,
    folded,
    is_blank,
    tidy,
    trimmed,
    with_one_spelling,
    words,
)
from snugfit.tables import Table, readings

_KNOWN = "slide", "split", "patient", "mask", "mpp", "scene", "channels"
_SLIDES = "slide", "slide_id"  # the second is CLAM's
_SPLITS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["valid", "val", "validation"], "valid"),
    **dict.fromkeys(["test", "testing"], "test"),
}
_SCALE = re.compile("(slide|override)?mpp|(microns?|um|\N{GREEK SMALL LETTER MU}m)(per)?(px|pixel)")
_MICRONS = re.compile(" ?(um|\N{GREEK SMALL LETTER MU}m)(/px|/pixel)?$")


class Sheet(NamedTuple):
    rows: list[Row]
    problems: list[str]
    notes: list[str]  # how it was understood


def read_sheet(
    path: Path,
    patient_column: str | None = None,
    folds: int = 1,
    *,
    labels: Sequence[str] = ("label",),
    more: Sequence[str] = (),
    uses_splits: bool = True,
) -> Sheet:
    """Reads the slides, and the columns that `labels` and `more` name."""
    try:
        numbers, columns, problems = _columns(*_find_table(path, labels))
        if not (numbers or problems):
            raise InputError("it has no rows below its header")
        asked = {name: _named(columns, name) for name in (*labels, *more)}
        known, notes = _known(columns, asked, uses_splits, problems)
        rows = _rows(numbers, known, asked, labels, problems)
        if not rows:
            return Sheet(rows, problems, notes)
        used = {id(it) for it in (*known.values(), *asked.values()) if not has_usual_name(it)}
        others = [it for it in columns if patient_column or id(it) not in used]
        is_drawn = folds > 1 or not any(row.split for row in rows)
        patients = find_patients(rows, others, patient_column, is_drawn)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    rows = [row._replace(patient=name) for row, name in zip(rows, patients.names, strict=True)]
    return Sheet(rows, problems + patients.problems, [f"patients: {patients.source}", *notes])


def column_names(path: Path) -> list[str]:
    """Returns the names of a sheet's columns, or none if the file is not a sheet of slides."""
    try:
        table, top = _find_table(path, ())
    except (InputError, OSError):
        return []
    return list(map(tidy, table[top]))


def located(sheet: Path, name: str) -> Path:
    """Returns the path that a sheet names. A sheet from Windows or macOS may spell a name with
    other capitals or other accent marks."""
    path = sheet.parent
    for part in Path(name).parts:
        try:
            if not (path / part).exists():
                alike = _listing(path.absolute(), path.stat().st_mtime_ns).get(folded(part), [])
                part = alike[0] if len(alike) == 1 else part
        except (OSError, ValueError):  # opening it will say why
            path = sheet.parent / name
            break
        path /= part
    return path.expanduser().absolute()


@lru_cache(16)
def _listing(folder: Path, changed: int) -> dict[str, list[str]]:
    """Returns the names in a folder, by their folded form. Thousands of rows may ask for it."""
    names = defaultdict(list)
    for path in folder.iterdir():
        names[folded(path.name)].append(path.name)
    return dict(names)


def _named(columns: Sequence[Column], name: str) -> Column:
    if len(found := columns_named(columns, name)) > 1:
        raise InputError(f"it has two columns named {name!r}")
    if not found:
        names = ", ".join(repr(it.name) for it in columns if it.name)
        raise InputError(f"it has no column {name!r}. Its columns are {names}.")
    return found[0]


def _known(
    columns: list[Column], asked: dict[str, Column], uses_splits: bool, problems: list[str]
) -> tuple[dict[str, Column], list[str]]:
    """Returns the columns that have a meaning of their own, and notes on them."""
    known: dict[str, Column] = {}
    for column in columns:
        name = "mpp" if _SCALE.fullmatch("".join(words(column.name))) else folded(column.name)
        if name in _KNOWN and known.setdefault(name, column) is not column:
            raise InputError(f"it has two columns named {name!r}")
    known.pop("patient", None)
    known["slide"] = columns[_slide_column([it.name for it in columns]) or 0]
    if not uses_splits:
        known.pop("split", None)
    elif not any(known.get("split", Column("", [])).cells):
        used = *known.values(), *asked.values()
        found = [it for it in columns if it not in used and _has_splits(it)]
        if len(found) > 1:
            names = " and ".join(repr(it.name) for it in found)
            problems.append(f"the columns {names} have splits. Name one of them 'split'.")
        elif found:
            return known | {"split": found[0]}, [f"splits: from the column {found[0].name!r}"]
    return known, []


def _rows(
    numbers: list[int],
    known: dict[str, Column],
    asked: dict[str, Column],
    labels: Sequence[str],
    problems: list[str],
) -> list[Row]:
    spelt, rows = [with_one_spelling(asked[name].cells) for name in labels], []
    for at, number in enumerate(numbers):
        row = _row(number, {name: it.cells[at] for name, it in known.items()}, problems)
        others = {name: it.cells[at] for name, it in asked.items()}
        rows.append(row._replace(labels=tuple(cells[at] for cells in spelt), others=others))
    problems += _problems(rows)
    return [row._replace(split=_SPLITS.get(row.split, "")) for row in rows]


def _columns(table: Table, top: int) -> tuple[list[int], list[Column], list[str]]:
    """Returns the numbers of the rows that have content, their cells, and what is wrong."""
    header = list(map(tidy, table[top]))
    place = _slide_column(header) or 0
    numbers, columns, problems = [], [Column(name, []) for name in header], []
    for number, line in enumerate(table[top + 1 :], top + 2):
        cells = [*map(trimmed, line), *[""] * (len(header) - len(line))]
        if not any(cells[: len(header)]) or folded(cells[place]) == folded(header[place]):
            continue
        if any(cells[len(header) :]):
            problems.append(f"row {number} has more cells than the header. Is a quote missing?")
            continue
        numbers.append(number)
        for column, cell in zip(columns, cells, strict=False):
            column.cells.append(cell)
    # Under a header of two rows, a column's name may be in the upper one.
    above = table[top - 1] if top else []
    for at, name in enumerate(above[: len(header)]):
        if not header[at]:
            columns[at] = columns[at]._replace(name=tidy(name))
    return numbers, columns, problems


def _has_splits(column: Column) -> bool:
    """Returns whether a column with another name, such as `set`, holds a test set or the like
    apart."""
    found = {_SPLITS.get(folded(cell)) for cell in column.cells}
    return "train" in found and len(found - {None}) > 1


def _row(number: int, cells: dict[str, str], problems: list[str]) -> Row:
    slide, split, _, mask, mpp, scene, channels = (cells.get(name, "") for name in _KNOWN)
    slide, mask = (name.replace("\\", "/") for name in (slide, "" if is_blank(mask) else mask))
    row = Row(number, slide, (), folded(split), "", mask, _scale(mpp))
    if not is_blank(channels):
        row = row._replace(channels=tuple(map(trimmed, re.split("[,;]", channels))))
    if row.mpp is None and not is_blank(mpp):
        problems.append(f"row {number}: its mpp is {mpp!r}, and not a number such as 0.25")
    if re.fullmatch(r"0*[1-9]\d{0,5}", folded(scene)):
        return row._replace(scene=int(folded(scene)))
    if not is_blank(scene):
        problems.append(f"row {number}: its scene is {scene!r}, and not a number from 1")
    return row


def _scale(text: str) -> float | None:
    """Parses a scale. It has no thousands, so a comma is a decimal mark."""
    try:
        number = float(_MICRONS.sub("", folded(text)).replace(",", "."))
    except ValueError:
        return None
    return number if 0 < number < math.inf else None


def _slide_column(header: Sequence[str]) -> int | None:
    names = list(map(folded, header))
    return next((names.index(name) for name in _SLIDES if name in names), None)


def _find_table(path: Path, labels: Sequence[str]) -> tuple[Table, int]:
    """Returns the table, and the index of its header. One that has the labels goes first."""
    found, unlabelled, first = {}, {}, ""
    for name, table in readings(path):
        headers = [at for at, row in enumerate(table) if _slide_column(row) is not None]
        for top in headers:
            columns = [Column(cell, []) for cell in table[top]]
            if all(columns_named(columns, label) for label in labels):
                found[name] = table, top
                break
        if headers:
            unlabelled[name] = table, headers[0]
        first = first or next((", ".join(row) for row in table if any(row)), "")
    if len(found) > 1:
        raise InputError(f"the sheets {' and '.join(map(repr, found))} both have labels; keep one")
    if not unlabelled:
        begins = f"It begins with {first[:80]!r}." if first else "It is empty."
        raise InputError(f"no row names the column 'slide'. {begins}")
    return max((found or unlabelled).values(), key=lambda it: len(it[0][it[1]]))


def _problems(rows: list[Row]) -> Iterator[str]:
    has_splits = any(row.split for row in rows)
    for row in rows:
        if not row.slide:
            yield f"row {row.number} names no slide"
        elif row.labels and not any(row.labels):
            yield f"row {row.number}: {row.slide!r} has no label"
        if has_splits and row.split not in _SPLITS:
            yield (
                f"row {row.number}: the split of {row.slide!r} is {row.split!r}, and not train, "
                "valid or test"
            )
