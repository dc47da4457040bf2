"""A row of a label sheet, and how the text of its cells is compared."""

import re
import unicodedata
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from snugfit.tables import UNCOMPUTED

BLANKS = {"", "na", "n/a", "nan", "null", "?", "#n/a"}
ERRORS = {"#ref!", "#value!", "#name?", "#div/0!", "#num!", UNCOMPUTED.casefold()}  # of formulas
DASHES = {"-", "\N{EN DASH}", "\N{EM DASH}"}

_WHOLE_NUMBER = re.compile(r"(-?\d+)[.,]0+")
_INVISIBLE = "\N{ZERO WIDTH SPACE}\N{ZERO WIDTH NO-BREAK SPACE}"


class Row(NamedTuple):
    number: int  # as a spreadsheet counts
    slide: str  # relative to the sheet, like `mask`
    labels: tuple[str, ...]  # one for each column of labels; "" if it is missing
    split: str  # "" if the sheet has no splits
    patient: str
    mask: str
    mpp: float | None = None  # of level 0, whatever the file says
    scene: int | None = None
    channels: tuple[str, ...] | None = None
    others: Mapping[
        str, str
    ] = {}  # as written, of the labels and other columns that were asked for


class Column(NamedTuple):
    name: str
    cells: list[str]  # one for each row


def patient_of(row: Row) -> str:
    return row.patient or f"/{row.slide}"


def columns_named(columns: Sequence[Column], name: str) -> list[Column]:
    """Returns the columns with a name, which may be spelt `OS time` for `os_time`."""
    return [it for it in columns if folded(it.name) == folded(name)] or [
        it for it in columns if it.name and "".join(words(it.name)) == "".join(words(name))
    ]


def folded(text: str) -> str:
    return tidy(unicodedata.normalize("NFKC", text)).casefold()


def trimmed(text: str) -> str:
    return text.strip().strip(_INVISIBLE).strip()


def tidy(text: str) -> str:
    text = " ".join(unicodedata.normalize("NFC", trimmed(text)).split())
    return match[1] if (match := _WHOLE_NUMBER.fullmatch(text)) else text


def is_blank(text: str) -> bool:
    return folded(text) in BLANKS | DASHES


def with_one_spelling(cells: Sequence[str]) -> list[str]:
    """Returns labels, of which those that differ only in capitals are spelt the commonest way. A
    blank one is ""."""
    counts = Counter(map(tidy, cells))
    by_rarity = sorted(counts, key=lambda label: (counts[label], label))
    spellings = {folded(label): label for label in by_rarity}
    blanks = BLANKS if "+" in counts else BLANKS | DASHES  # beside a plus, a dash is a minus
    spellings |= dict.fromkeys(blanks | ERRORS, "")
    return [spellings[folded(tidy(cell))] for cell in cells]


def words(text: str) -> list[str]:
    """Splits a name such as `PatientID`, `case_no.` or `P-007` into words and numbers."""
    bare = "".join(c for c in unicodedata.normalize("NFKD", text) if not unicodedata.combining(c))
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", bare)
    return re.findall(r"\d+|[^\W\d_]+", spaced.casefold())
