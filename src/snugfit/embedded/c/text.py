"""Values and names, as C."""

import math
import re
import textwrap
from collections.abc import Iterable
from functools import partial

import numpy as np

from snugfit.embedded.network import Array
from snugfit.errors import InputError

_WIDTH = 100
_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_]{0,39}")
# With the folder on the include path, NAME.h would hide these from the C that needs them.
_HEADERS = {
    *("assert", "ctype", "errno", "features", "float", "inttypes", "limits", "math", "newlib"),
    *("stdarg", "stdbool", "stddef", "stdint", "stdio", "stdlib", "string", "strings", "time"),
}


def check_name(name: str) -> None:
    if not _NAME.fullmatch(name):
        raise InputError(
            f"the name {name!r} has to be one in C: a letter, then at most 39 letters, digits and "
            "underscores"
        )
    if name.lower() in _HEADERS:
        raise InputError(f"the name {name!r} is that of a standard header; choose another")


def remark(text: str) -> str:
    """Returns a user's text for a C comment. With no star, backslash or trigraph, it cannot end
    one."""
    plain = re.sub(r"[^\w ./:;,+()-]", "_", text, flags=re.ASCII)
    return plain if len(plain) <= 60 else f"{plain[:57]}..."


def type_of(dtype: str) -> str:
    return {"float32": "float", "float64": "double", "bool": "uint8_t"}.get(dtype, f"{dtype}_t")


def literal(value: float, is_double: bool = False) -> str:
    """Returns a C literal. A float has the fewest digits that give its bits."""
    if not isinstance(value, float | np.floating):
        return str(int(value))
    if math.isfinite(value):
        return repr(value) if is_double else f"{np.float32(value)!s}f"
    return "NAN" if math.isnan(value) else "INFINITY" if value > 0 else "-INFINITY"


def braced(values: Iterable[float]) -> str:
    return f"{{{', '.join(map(literal, values))}}}"


def declarator(name: str, array: Array) -> str:
    return f"const {type_of(array.dtype.name)} {name}[{max(array.size, 1)}]"


def in_section(section: str | None) -> str:
    """Returns what follows a declarator to put it in a section for the linker."""
    return f' __attribute__((section("{section}")))' if section else ""


def definition(name: str, array: Array, section: str | None = None) -> str:
    show = str if array.dtype.kind in "iu" else partial(literal, is_double=array.itemsize == 8)
    items = list(map(show, array.ravel().tolist())) or ["0"]
    each = (_WIDTH - 2) // (max(map(len, items)) + 2)
    lines = (", ".join(items[at : at + each]) for at in range(0, len(items), each))
    return "{} = {{\n  {}\n}};".format(
        declarator(name, array) + in_section(section), ",\n  ".join(lines)
    )


def indented(lines: Iterable[str]) -> list[str]:
    return textwrap.indent("\n".join(lines), "  ").splitlines()


def block(head: str, lines: Iterable[str]) -> list[str]:
    return [f"{head} {{", *indented(lines), "}"]


def wrapped(line: str) -> str:
    """Breaks one long statement after its commas."""
    if any(mark in line for mark in ("\n", "//", '"')):
        return line
    parts = line.replace(" ", "\0").replace(",\0", ", ")
    lines = textwrap.wrap(
        parts, _WIDTH - 2, subsequent_indent="    ", break_long_words=False, break_on_hyphens=False
    )
    return "\n".join(lines).replace("\0", " ")


def guarded(name: str, lines: Iterable[str], includes: Iterable[str] = ("stdint.h",)) -> list[str]:
    """Returns the lines of a header, for C and for C++."""
    guard = f"{name.upper()}_H_INCLUDED"
    return [
        *(f"#ifndef {guard}", f"#define {guard}", ""),
        *(f"#include <{header}>" for header in includes),
        *("", "#ifdef __cplusplus", 'extern "C" {', "#endif", ""),
        *lines,
        *("", "#ifdef __cplusplus", "}", "#endif", "", "#endif"),
    ]
