"""Counts what a program's C puts in flash."""

import re

from snugfit.embedded.c.library import definitions_for, names_in
from snugfit.embedded.c.source import Source
from snugfit.embedded.estimates.tally import Tally
from snugfit.embedded.lowering import aligned

_FIXED_PART = r"const sf_box part = {[\d, ]*}"  # gcc keeps a copy among the constants
# What takes instructions in the functions that are written for a model.
_PIECES = {
    "function": r"\A",
    "call": r"\w\(.*\);$",
    "argument": r", (?=[^{}]*\);)",
    "view": r"const sf_(?:in|out) ",
    "part": r"const sf_box ",
    "fixed part": _FIXED_PART,
    "large number": r"[ (]\d{3,}\b",
    "constant": r"\bnet\d*_layer\w+(?=[,)])",
    "offset": r"arena \+ [1-9]",
    "callback": r", sf_\w+(?=[,)])",
    "totals": r"totals[;[]",
    "strip": r"\[strip\]",
    "loop": r"\bfor \(",
    "condition": r"\bif \(|&&",
    "period": r" % ",
    "case": r"\bcase ",
}
_COMMENT = re.compile(r"/\*.*?\*/", re.DOTALL)
_STRUCT = re.compile(r"static const [^=]*=([^;]*);")


def pieces_of(function: str) -> Tally:
    """Returns the pieces of one function that is not the library's."""
    text = _STRUCT.sub("static const", _COMMENT.sub("", function)).replace(",\n", ",")
    kind = "layer" if "SF_FUNCTION" in text else "run"
    found = {what: len(re.findall(it, text, re.MULTILINE)) for what, it in _PIECES.items()}
    # Views with the same sizes share their literals.
    found["layout"] = len(set(re.findall(r"const sf_(?:in|out) [^,]*(.*)", text)))
    found["struct"] = text.count("static const")
    return Tally({(kind, f"{what} bytes"): count for what, count in found.items() if text})


def library_pieces(code: str) -> Tally:
    return Tally((name, "bytes") for name in names_in("\n".join(definitions_for(code))))


def constant_bytes(source: Source) -> int:
    """Returns the bytes of its arrays, and of its structs, whose fields take a word each."""
    arrays = source.constants.arrays.values()
    code = _COMMENT.sub("", "\n".join(line for lines in source.functions for line in lines))
    words = sum(fields.count(",") + 1 for fields in _STRUCT.findall(code))
    words += 4 * len(re.findall(_FIXED_PART, code))
    return sum(aligned(it.nbytes) for it in arrays) + 4 * words
