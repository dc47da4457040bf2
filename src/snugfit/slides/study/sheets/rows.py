"""A row of a label sheet, and how the text of its cells is compared."""

import re
import unicodedata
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
    label: str
    split: str  # "" if the sheet has no splits
    patient: str
    mask: str
    mpp: float | None = None  # of level 0, whatever the file says
    scene: int | None = None


class Column(NamedTuple):
    name: str
    cells: list[str]  # one for each row


def folded(text: str) -> str:
    return tidy(unicodedata.normalize("NFKC", text)).casefold()


def trimmed(text: str) -> str:
    return text.strip().strip(_INVISIBLE).strip()


def tidy(text: str) -> str:
    text = " ".join(unicodedata.normalize("NFC", trimmed(text)).split())
    return match[1] if (match := _WHOLE_NUMBER.fullmatch(text)) else text


def is_blank(text: str) -> bool:
    return folded(text) in BLANKS | DASHES


def words(text: str) -> list[str]:
    """Splits a name such as `PatientID`, `case_no.` or `P-007` into words and numbers."""
    bare = "".join(c for c in unicodedata.normalize("NFKD", text) if not unicodedata.combining(c))
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", bare)
    return re.findall(r"\d+|[^\W\d_]+", spaced.casefold())
