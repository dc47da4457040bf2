"""Reads shapes and types as people write them."""

import math
import re
import unicodedata
from difflib import get_close_matches
from typing import NamedTuple

import torch

from snugfit.errors import InputError

MOST_ELEMENTS = 2**44  # some hundred times the largest slide, and far from where sizes overflow
_MOST_AXES = 12
_EXAMPLE = "such as 1x3x224x224 or labels=8x1024:int64"

_SPELLINGS = {
    torch.float32: "float32 fp32 f32 float single",
    torch.float16: "float16 fp16 f16 half",
    torch.bfloat16: "bfloat16 bf16",
    torch.float64: "float64 fp64 f64 double",
    torch.int64: "int64 i64 long",
    torch.int32: "int32 i32 int",
    torch.int16: "int16 i16 short",
    torch.int8: "int8 i8",
    torch.uint8: "uint8 u8",
    torch.bool: "bool",
    torch.complex64: "complex64 cfloat",
    torch.complex128: "complex128 cdouble",
}
_DTYPES = {word: dtype for dtype, words in _SPELLINGS.items() for word in words.split()}
_BRACKETED = re.compile(r"\((.*)\)|\[(.*)\]", re.DOTALL)
_SEPARATOR = re.compile(r"\s*[,x*\N{MULTIPLICATION SIGN}]\s*|\s+")
_TYPE_AFTER_SPACE = re.compile(r"(.*[\d)\]])\s+([a-wyz][\w.]+)", re.DOTALL)


class Input(NamedTuple):
    """One tensor that a model is called with."""

    shape: tuple[int, ...]
    dtype: torch.dtype | None = None  # None leaves it to the model
    name: str | None = None  # of a keyword argument

    def __str__(self) -> str:
        """Returns the text that `parse_input` reads."""
        name = f"{self.name}=" if self.name else ""
        dtype = f":{dtype_name(self.dtype)}" if self.dtype else ""
        return f"{name}{'x'.join(map(str, self.shape)) or '()'}{dtype}"


def parse_input(text: str) -> Input:
    """Reads `[NAME=]SHAPE[:TYPE]`."""
    try:
        return _input(unicodedata.normalize("NFKC", text).strip().strip("'\""))
    except ValueError as error:
        raise InputError(f"--input {text[:80]!r}: {error}") from None


def parse_dtype(dtype: str | torch.dtype) -> torch.dtype:
    if isinstance(dtype, torch.dtype):
        return dtype
    try:
        return _dtype(str(dtype))
    except ValueError as error:
        raise InputError(f"--dtype: {error}") from None


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _input(text: str) -> Input:
    name, equals, rest = (part.strip() for part in text.rpartition("="))
    if equals and not name.isidentifier():
        raise ValueError(f"the name before = must be that of an argument, {_EXAMPLE}")
    sizes, colon, dtype = rest.lower().partition(":")
    if not colon and (spaced := _TYPE_AFTER_SPACE.fullmatch(sizes)):
        sizes, dtype = spaced.groups()
    return Input(_shape(sizes), _dtype(dtype) if colon or dtype else None, name or None)


def _shape(text: str) -> tuple[int, ...]:
    sizes = whole = text.strip().removeprefix("torch.size")
    while inner := _BRACKETED.fullmatch(sizes):
        sizes = (inner[1] or inner[2] or "").strip()
    if not sizes and not whole:
        raise ValueError(f"expected a shape, {_EXAMPLE}")
    words = _SEPARATOR.split(sizes.removesuffix(",").strip()) if sizes else []
    if len(words) > _MOST_AXES:
        raise ValueError(f"it has {len(words)} axes; expected at most {_MOST_AXES}")
    shape = tuple(_size(word, axis) for axis, word in enumerate(words, 1))
    if (count := math.prod(shape)) > MOST_ELEMENTS:
        raise ValueError(f"it has {count:.1e} elements; expected at most {MOST_ELEMENTS:.1e}")
    return shape


def _size(word: str, position: int) -> int:
    field = f"size {position} is {word[:20]!r}"
    if not word:
        raise ValueError(f"size {position} is missing; expected a shape {_EXAMPLE}")
    if word in ("-1", "none", "?") or (word.isalpha() and len(word) == 1):
        raise ValueError(f"{field}; expected a number, since a plan is for one fixed shape")
    if not re.fullmatch(r"\d+(_\d+)*", word, re.ASCII) or not word.strip("0_"):
        raise ValueError(f"{field}; expected whole numbers above 0, {_EXAMPLE}")
    if word.startswith("0"):  # 1,024 would be two sizes
        raise ValueError(f"{field}; expected no leading zero, and no comma within a number")
    if len(word) > 20 or int(word) > MOST_ELEMENTS:
        raise ValueError(f"{field}; expected at most {MOST_ELEMENTS}")
    return int(word)


def _dtype(text: str) -> torch.dtype:
    word = text.strip().lower().removeprefix("torch.")
    if word in _DTYPES:
        return _DTYPES[word]
    near = get_close_matches(word, _DTYPES, n=1)
    guess = f" (did you mean {near[0]}?)" if near else ""
    known = ", ".join(map(dtype_name, _SPELLINGS))
    raise ValueError(f"{text.strip()[:40]!r} is not a type{guess}; expected one of {known}")
