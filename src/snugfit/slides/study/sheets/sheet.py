"""Reads a label sheet."""

import math
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from snugfit.errors import InputError
from snugfit.slides.study.sheets.patients import find_patients
from snugfit.slides.study.sheets.rows import (
    BLANKS,
    DASHES,
    ERRORS,
    Column,
    Row,
    folded,
    is_blank,
    tidy,
    trimmed,
    words,
)
from snugfit.tables import Table, readings

_NEEDED = "slide", "label"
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


def read_sheet(path: Path, patient_column: str | None = None, folds: int = 1) -> Sheet:
    try:
        return _understood(*_find_table(path), patient_column, folds)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None


def is_label_sheet(path: Path) -> bool:
    """Returns whether a file is a sheet of labels. Predictions have the same two columns, and then
    two or more `p_`."""
    try:
        table, top = _find_table(path)
    except (InputError, OSError):
        return False
    return [name[:2] for name in table[top][2:4]] != ["p_"] * 2


def _understood(table: Table, top: int, patient_column: str | None, folds: int) -> Sheet:
    numbers, columns, problems = _columns(table, top)
    if not (numbers or problems):
        raise InputError("it has no rows below its header")
    known: dict[str, Column] = {}
    for column in columns:
        name = "mpp" if _SCALE.fullmatch("".join(words(column.name))) else folded(column.name)
        if name in Row._fields[1:] and known.setdefault(name, column) is not column:
            raise InputError(f"it has two columns named {name!r}")
    known.pop("patient", None)
    notes = []
    if not any(known.get("split", Column("", [])).cells):
        found = [it for it in columns if it not in known.values() and _has_splits(it)]
        if len(found) > 1:
            names = " and ".join(repr(it.name) for it in found)
            problems.append(f"the columns {names} have splits. Name one of them 'split'.")
        elif found:
            known["split"] = found[0]
            notes.append(f"splits: from the column {found[0].name!r}")
    cells = ({name: it.cells[at] for name, it in known.items()} for at in range(len(numbers)))
    rows = _with_one_spelling([_row(*pair, problems) for pair in zip(numbers, cells, strict=True)])
    problems += _problems(rows)
    rows = [row._replace(split=_SPLITS.get(row.split, "")) for row in rows]
    if not rows:
        return Sheet(rows, problems, notes)
    others = [it for it in columns if patient_column or it not in known.values()]
    is_drawn = folds > 1 or not any(row.split for row in rows)
    patients = find_patients(rows, others, patient_column, is_drawn)
    rows = [row._replace(patient=name) for row, name in zip(rows, patients.names, strict=True)]
    return Sheet(rows, problems + patients.problems, [f"patients: {patients.source}", *notes])


def _columns(table: Table, top: int) -> tuple[list[int], list[Column], list[str]]:
    """Returns the numbers of the rows that have content, their cells, and what is wrong."""
    header = list(map(tidy, table[top]))
    places = [[*map(folded, header)].index(name) for name in _NEEDED]
    numbers, columns, problems = [], [Column(name, []) for name in header], []
    for number, line in enumerate(table[top + 1 :], top + 2):
        cells = [*map(trimmed, line), *[""] * (len(header) - len(line))]
        if not any(cells[: len(header)]) or tuple(folded(cells[n]) for n in places) == _NEEDED:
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
    slide, label, split, mask, mpp, scene = (
        cells.get(name, "") for name in ("slide", "label", "split", "mask", "mpp", "scene")
    )
    slide, mask = (name.replace("\\", "/") for name in (slide, "" if is_blank(mask) else mask))
    row = Row(number, slide, tidy(label), folded(split), "", mask, _scale(mpp))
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


def _find_table(path: Path) -> tuple[Table, int]:
    """Returns the table, and the index of its header."""
    found, first = {}, ""
    for name, table in readings(path):
        headers = (at for at, row in enumerate(table) if {*_NEEDED} <= {*map(folded, row)})
        if (top := next(headers, None)) is not None:
            found[name] = table, top
        first = first or next((", ".join(row) for row in table if any(row)), "")
    if len(found) > 1:
        raise InputError(f"the sheets {' and '.join(map(repr, found))} both have labels; keep one")
    if not found:
        begins = f"It begins with {first[:80]!r}." if first else "It is empty."
        raise InputError(f"no row names the columns 'slide' and 'label'. {begins}")
    return found.popitem()[1]


def _with_one_spelling(rows: list[Row]) -> list[Row]:
    """Labels that differ only in case are one, spelt the commonest way. A blank one is ""."""
    counts = Counter(row.label for row in rows)
    by_rarity = sorted(counts, key=lambda label: (counts[label], label))
    spellings = {folded(label): label for label in by_rarity}
    blanks = BLANKS if "+" in counts else BLANKS | DASHES  # beside a plus, a dash is a minus
    spellings |= dict.fromkeys(blanks | ERRORS, "")
    return [row._replace(label=spellings[folded(row.label)]) for row in rows]


def _problems(rows: list[Row]) -> Iterator[str]:
    has_splits = any(row.split for row in rows)
    for row in rows:
        if not row.slide:
            yield f"row {row.number} names no slide"
        elif not row.label:
            yield f"row {row.number}: {row.slide!r} has no label"
        if has_splits and row.split not in _SPLITS:
            yield (
                f"row {row.number}: the split of {row.slide!r} is {row.split!r}, and not train, "
                "valid or test"
            )
