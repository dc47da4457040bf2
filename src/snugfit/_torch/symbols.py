"""Finds functions that torch's library has and does not export, in its table of symbols (ELF)."""

import ctypes
import re
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np
import torch

_LIBRARY = Path(torch.__file__).parent / "lib/libtorch_cpu.so"
_HEADER, _SECTION = struct.Struct("<5s35xQ10xHH"), struct.Struct("<4xI16xQQI20x")
_SYMBOL = np.dtype([("name", "<u4"), ("kind", "<u4"), ("address", "<u8"), ("size", "<u8")])
_SYMBOL_TABLE = 2
_CHUNK = _SYMBOL.itemsize * 2**15  # the tables take 90 MB, for which a budget has no room


def addresses_of(pattern: bytes) -> dict[bytes, int]:
    """Returns the address of each symbol whose name matches. A stripped library has none."""
    with _LIBRARY.open("rb") as file:
        magic, start, size, count = _HEADER.unpack(file.read(_HEADER.size))
        if magic != b"\x7fELF\x02" or size != _SECTION.size:
            return {}
        file.seek(start)
        sections = list(_SECTION.iter_unpack(file.read(size * count)))
        if not (table := next((it for it in sections if it[0] == _SYMBOL_TABLE), None)):
            return {}
        names, whole_name = dict[int, bytes](), re.compile(b"\0(" + pattern + b")(?=\0)")
        _, strings, nbytes, _ = sections[table[3]]
        for at, chunk in _chunks(file, strings, nbytes, overlap=1024):
            names |= {at + match.start(1): match[1] for match in whole_name.finditer(chunk)}
        # A handle points to the library's `link_map`, which begins with its load address.
        base = ctypes.c_size_t.from_address(ctypes.CDLL(str(_LIBRARY))._handle).value
        found = {}
        for _, chunk in _chunks(file, *table[1:3]):
            symbols = np.frombuffer(chunk, _SYMBOL)
            for symbol in symbols[np.isin(symbols["name"], list(names))]:
                found[names[int(symbol["name"])]] = base + int(symbol["address"])
        return found


def _chunks(file: BinaryIO, start: int, size: int, overlap: int = 0) -> Iterator[tuple[int, bytes]]:
    for at in range(0, size, _CHUNK):
        file.seek(start + at)
        yield at, file.read(min(_CHUNK + overlap, size - at))
