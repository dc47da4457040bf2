"""Finds out whose each slide is, so that no patient ends up in two splits."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from snugfit.errors import InputError
from snugfit.slides.study.sheets.numbers import is_number
from snugfit.slides.study.sheets.rows import (
    ERRORS,
    Column,
    Row,
    columns_named,
    folded,
    is_blank,
    words,
)

_PERSON = (
    "patient(?:en|s)?|subject|subj|participant|donor|individual|person|animal|mouse|"
    "paciente|paziente|pacjent|sujet|sujeto|proband(?:en)?|患者"
)
_PERSON_IDS = "pid|mrn|usubjid"
_SHORT = "pt|pat"  # alone, they may be a tumour's stage or a pathologist
_CASE = "case|fall|caso|病例"  # a patient may have several
_PART = "specimen|sample|accession|block|biopsy|lesion|family|group"
_ID = "id|identifier|no|nr|n|num|number|nummer|code|barcode|name|uuid|uid|key|ref|编号"
_FILLER = f"{_ID}|submitter|bcr|tcga|study|unique|anon|anonymi[sz]ed|deid|pseudo|de|du|del"
_USUAL = [
    re.compile(f"({_FILLER})*({_PERSON}|{_PERSON_IDS}|({_SHORT})({_ID}))({_FILLER})*"),
    re.compile(f"({_FILLER})*({_CASE})({_FILLER})*"),
]
_TRAITS = re.compile(
    "age|sex|gender|race|ethnicity|type|status|stage|grade|diagnosis|label|class|outcome|site|"
    "cent(er|re)|scanner|stain|batch|fold|date|year|notes?|comments?|count|size|weight|height"
)
_FLAGS = {"0", "1", "yes", "no", "y", "n", "true", "false", "case", "control"}
_DITTOS = {'"', "''", "\N{DITTO MARK}", "\N{RIGHT DOUBLE QUOTATION MARK}", "ditto", "same"}
_TCGA = re.compile(r"tcga-[a-z0-9]{2}-[a-z0-9]{4}(?![a-z0-9])")
_CHOICE = "Name the column of patients with --patient-column, or give --patient-column none."


class Patients(NamedTuple):
    names: list[str]  # for each row; "" for a patient who has no other slide
    source: str  # where they came from, for the user
    problems: list[str]


def find_patients(
    rows: Sequence[Row], columns: Sequence[Column], chosen: str | None, is_drawn: bool
) -> Patients:
    """Returns the patient of each row. `is_drawn` tells that the validation slides are drawn, and
    not given by the sheet."""
    if chosen and folded(chosen) == "none":
        return Patients([""] * len(rows), "each slide counts as one", [])
    used = _named(columns, chosen) if chosen else _usual(rows, columns)
    problems: list[str] = []
    if used:
        names, source = _filled(used.cells), f"from the column {used.name!r}"
        names, problems = _checked(rows, used, names)
        if joined := sum(bool(n) and not c for n, c in zip(names, used.cells, strict=True)):
            source += f"; {joined} empty cells count as the patient above"
        if unknown := names.count(""):
            source += f"; {unknown} slides have none, and each counts as one"
    else:
        barcodes = (_TCGA.search(folded(row.slide)) for row in rows)
        names = [match[0] if match else "" for match in barcodes]
        source = "no column names them, so each slide counts as one"
        source = "from the TCGA barcodes in the files' names" if any(names) else source
    if not chosen:
        problems += _unused(rows, columns, used, names, is_drawn)
    count = len({name or f"/{row.slide}" for name, row in zip(names, rows, strict=True)})
    return Patients(names, f"{count}, {source}" if any(names) else source, problems)


def _named(columns: Sequence[Column], name: str) -> Column:
    found = columns_named(columns, name)
    if len(found) != 1:
        names = ", ".join(repr(it.name) for it in columns if it.name)
        raise InputError(f"--patient-column {name}: that must be one of its columns, {names}")
    if all(map(is_blank, found[0].cells)):
        raise InputError(f"--patient-column {name}: that column is empty")
    return found[0]


def has_usual_name(column: Column) -> bool:
    return _rank(column) is not None


def _rank(column: Column) -> int | None:
    """Returns 0 for a usual name of patients, and 1 for one of cases."""
    joined = "".join(words(column.name))
    return next((rank for rank, name in enumerate(_USUAL) if name.fullmatch(joined)), None)


def _usual(rows: Sequence[Row], columns: Sequence[Column]) -> Column | None:
    """Returns the patient column with a usual name. Of several, it takes the one that holds the
    most slides together."""

    def preference(column: Column) -> tuple[object, ...]:
        names = _filled(column.cells)
        groups = len({*names} - {""}) + names.count("")
        return _rank(column), folded(column.name) != "patient", groups, folded(column.name)

    found = (it for it in columns if _rank(it) is not None and _has_identifiers(rows, it))
    return min(found, key=preference, default=None)


def _has_identifiers(rows: Sequence[Row], column: Column) -> bool:
    """Returns whether a column holds identifiers. A column `case` may also tell cases from
    controls."""
    values = {folded(cell) for cell in column.cells if not is_blank(cell)}
    labels = {folded(label) for row in rows for label in row.labels}
    is_flag = len(values) <= 2 and values <= _FLAGS | labels
    return bool(values) and not (is_flag and folded(column.name) in ("case", "subject"))


def _filled(cells: Sequence[str]) -> list[str]:
    """Returns one spelling of each patient, also for the empty cells that continue one.

    Merged cells are saved as text with their value in the first row alone. Below a patient who is
    written out in each row, an empty cell is an unknown patient instead.
    """
    keys = [patient_key(cell) for cell in cells]
    spellings = dict(sorted(zip(keys, map(folded, cells), strict=True), reverse=True))
    names: list[str] = []
    above = continued = ""
    for cell, key in zip(cells, keys, strict=True):
        if folded(cell) in _DITTOS or cell in _DITTOS:
            name = continued = above
        elif not cell:
            name = continued
        else:
            name = "" if is_blank(cell) else re.sub(r"^0+(?=\d+$)", "", spellings[key])
            continued = "" if name == above else name
        names.append(above := name)
    return names


def patient_key(cell: str) -> tuple[str, ...]:
    """Returns a key for comparing patients. `P-007` is `p7`: spreadsheets drop zeros, and to merge
    two patients is the safer mistake."""
    return tuple(word.lstrip("0") or "0" for word in words(folded(cell))) or (cell,)


def _checked(rows: Sequence[Row], column: Column, names: list[str]) -> tuple[list[str], list[str]]:
    """Returns the names less those that are in doubt, and the reasons for that."""
    kept, problems, above = [], [], rows[0]
    for row, cell, name in zip(rows, column.cells, names, strict=True):
        above = row if cell else above
        is_doubtful = bool(name) and not cell and row.split != above.split
        if is_doubtful:
            problems.append(
                f"row {row.number} has no {column.name!r}. If it is that of row {above.number}, as "
                f"with merged cells, then {name!r} is in two splits. Fill it in, or write NA."
            )
        kept.append("" if is_doubtful else name)
    if errors := ERRORS & {*map(folded, column.cells)}:
        problems.append(
            f"the column {column.name!r} has formulas that failed or were never computed "
            f"({min(errors).upper()}). Mend them in a spreadsheet program, and save the sheet."
        )
    return kept, problems


def _unused(
    rows: Sequence[Row],
    columns: Sequence[Column],
    used: Column | None,
    names: list[str],
    is_drawn: bool,
) -> Iterator[str]:
    """Yields a problem for each likely column that joins slides which may be split up."""
    for column in columns:
        if column is used or not _has_identifiers(rows, column):
            continue
        groups = defaultdict(list)
        for at, value in enumerate(_filled(column.cells)):
            groups[value].append(at)
        groups.pop("", None)
        if _rank(column) is None and not _is_likely(rows, column, groups):
            continue
        # A case or a block may be numbered within its patient.
        is_finer = used is not None and not _is_of_persons(column)
        for value, members in groups.items():
            patients = {names[at] or f"/{rows[at].slide}" for at in members}
            may_part = is_drawn or len({rows[at].split for at in members}) > 1
            if len(patients) > 1 and may_part and not (is_finer and all(names[n] for n in members)):
                numbers = ", ".join(str(rows[at].number) for at in members[:5])
                yield (
                    f"the column {column.name!r} may name patients, but is not used, so rows "
                    f"{numbers} of {value!r} could be in different splits. {_CHOICE}"
                )
                break


def _is_of_persons(column: Column) -> bool:
    return _rank(column) == 0 or _has_word(column, f"{_PERSON}|{_PERSON_IDS}")


def _has_word(column: Column, choices: str) -> bool:
    return any(re.fullmatch(f"({choices})({_ID})?", word) for word in words(column.name))


def _is_likely(rows: Sequence[Row], column: Column, groups: dict[str, list[int]]) -> bool:
    """Returns whether a column with an unusual name has identifiers, by that name or by
    its values."""
    if len(groups) < max(3, min(10, len(rows) / 10)) or any(
        map(_TRAITS.fullmatch, words(column.name))
    ):
        return False
    if _has_word(column, f"{_PERSON}|{_PERSON_IDS}|{_SHORT}|{_CASE}|{_PART}"):
        return True
    shared = [
        {rows[at].labels for at in members} for members in groups.values() if len(members) > 1
    ]
    has_one_label_each = sum(len(labels) == 1 for labels in shared) >= 0.8 * len(shared)
    # It may name the classes again. Measurements and times, though, differ for each patient.
    if len(groups) <= len({row.labels for row in rows if not any(map(is_number, row.labels))}):
        return False
    is_in_file_names = all(
        f" {' '.join(patient_key(value))} " in f" {' '.join(patient_key(rows[at].slide))} "
        for value, members in groups.items()
        for at in members
    )
    is_id = _has_word(column, _ID)
    return (has_one_label_each and (is_id or is_in_file_names)) or (is_id and is_in_file_names)
