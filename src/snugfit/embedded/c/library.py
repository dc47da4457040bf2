"""Picks, from the kernels' C files, only the definitions that some code uses.

A file is cut into blocks at each blank line before an unindented one. C declares a name before it
uses it, so a block defines each `sf_` name that it is the first to mention.
"""

import re
from collections.abc import Iterable, Iterator
from functools import cache
from importlib.resources import files
from typing import NamedTuple

_FOLDER = files("snugfit.embedded.kernels") / "c"
_COMMENT = re.compile(r"/\*.*?\*/|//[^\n]*", re.DOTALL)
_OWN_INCLUDE = re.compile(r'^#include "(.+)"\n?', re.MULTILINE)
_NAME = re.compile(r"\b(?:sf|SF)_\w+")


class _Block(NamedTuple):
    text: str
    defines: frozenset[str]
    mentions: frozenset[str]


def definitions_for(code: str) -> list[str]:
    """Returns the library's definitions that `code` needs, in the order of the files, with the
    standard headers."""
    wanted, found = names_in(code), []
    for block in reversed(_blocks()):
        is_headers = block.text.startswith("#include")
        if is_headers or block.defines & wanted:
            wanted |= block.mentions
            found.append(block.text)
    return list(dict.fromkeys(reversed(found)))


def names() -> list[str]:
    """Returns all the names that the library defines."""
    return sorted(name for block in _blocks() for name in block.defines)


def fields_of(struct: str, own: Iterable[str] = ()) -> list[str]:
    """Returns the names of a struct's fields, in order. `own` is C from outside the library."""
    pattern = re.compile(rf"typedef\s+struct\s*\w*\s*\{{([^{{}}]*)\}}\s*{re.escape(struct)}\s*;")
    for text in (*own, *(block.text for block in _blocks() if struct in block.defines)):
        if match := pattern.search(_COMMENT.sub("", text)):
            return re.findall(r"(\w+)\s*(?:\[[^]]*\])?\s*[,;]", match[1])
    raise ValueError(f"no C has `typedef struct {{...}} {struct};`")


def names_in(code: str) -> frozenset[str]:
    return frozenset(_NAME.findall(_COMMENT.sub("", code)))


@cache
def _blocks() -> list[_Block]:
    read: set[str] = set()

    def texts(name: str) -> Iterator[str]:
        if name not in read:
            read.add(name)
            text = (_FOLDER / name).read_text(encoding="utf-8")
            for included in _OWN_INCLUDE.findall(text):
                yield from texts(included)
            yield from re.split(r"\n\n+(?=\S)", _OWN_INCLUDE.sub("", text))

    blocks, known = [], frozenset[str]()
    for name in sorted(file.name for file in _FOLDER.iterdir() if file.name.endswith(".c")):
        for text in texts(name):
            mentions = names_in(text)
            blocks.append(_Block(text.strip(), mentions - known, mentions))
            known |= mentions
    return blocks
