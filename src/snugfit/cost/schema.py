"""Checks data from a file against a shape, and says which field is wrong and what was expected.

A shape is a type that pydantic understands. Import this module where it is used, since pydantic
is slow to import and a fitted model never needs it.
"""

import difflib
import json
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import reduce
from operator import or_
from typing import Annotated, Any, NotRequired

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Discriminator,
    Field,
    Tag,
    TypeAdapter,
    ValidationError,
)
from pydantic_core import ErrorDetails
from typing_extensions import TypedDict

from snugfit.errors import InputError

TEXT = Annotated[str, Field(strict=True)]
FLAG = Annotated[bool, Field(strict=True)]

_UNNAMED = "\0"  # starts the tag of a union's member, which is no part of a field's name
_EXPECTED = {
    "int_type": "a whole number",
    "float_type": "a number",
    "finite_number": "a finite number",
    "string_type": "text in quotes",
    "bool_type": "true or false",
    "tuple_type": "a list",
    "too_long": "a list of {max_length}",
    "dict_type": "keys and values",
    "enum": "{expected}",
    "greater_than": "more than {gt}",
    "greater_than_equal": "{ge:g} or more",
    "less_than_equal": "at most {le:g}",
}


class Checker:
    def __init__(self, shape: Any) -> None:
        self._adapter: TypeAdapter[Any] = TypeAdapter(shape)

    def __call__(self, data: object, *within: str) -> Any:
        """Returns the value that `data` stands for. `within` is the field that it was found in."""
        try:
            return self._adapter.validate_python(data)
        except ValidationError as error:
            first = error.errors()[0]
            field = _field_name((*within, *first["loc"]))
            raise InputError(_complaint(field, first)) from None


def table(
    fields: Mapping[str, Any], required: Collection[str] = (), build: Callable[..., Any] = dict
) -> Any:
    """Returns the shape of an object that has no keys but these, and is passed to `build`."""

    def refuse_strangers(data: object) -> object:
        if isinstance(data, dict) and not data.keys() <= fields.keys():
            key = next(key for key in data if key not in fields)
            raise _WrongKeyError(f"unknown key {shown(key)}; {_suggestion(str(key), fields)}")
        return data

    keys = {key: it if key in required else NotRequired[it] for key, it in fields.items()}
    typed = TypedDict("Table", keys)  # type: ignore[misc]
    builder = AfterValidator(lambda values: build(**values))
    return Annotated[typed, BeforeValidator(refuse_strangers), builder]


def tagged(key: str, shapes: Mapping[str, Any]) -> Any:
    """Returns the shape of an object whose `key` names the shape of the rest of it."""

    def check_tag(data: object) -> object:
        if not isinstance(data, dict):
            raise ValueError(f"expected {_EXPECTED['dict_type']}")
        if not isinstance(name := data.get(key), str) or name not in shapes:
            found = shown(name) if key in data else "missing"
            raise _WrongKeyError(f'"{key}" is {found}; expected one of {", ".join(shapes)}')
        return data

    rest = BeforeValidator(lambda data: {name: data[name] for name in data if name != key})
    members = (Annotated[shape, rest, Tag(_UNNAMED + name)] for name, shape in shapes.items())
    chooser = Discriminator(lambda data: _UNNAMED + data[key])
    return Annotated[reduce(or_, members), chooser, BeforeValidator(check_tag)]


def number(kind: type, most: float, positive: bool) -> Any:
    """Returns the shape of an int or a float that is finite, and not negative."""
    finite = Field(allow_inf_nan=False) if kind is float else Field()
    least = Field(ge=1 if kind is int else 1 / most) if positive else Field(ge=0)
    return Annotated[kind, finite, least, Field(strict=True, le=most)]


class _WrongKeyError(ValueError):
    """Its message needs no copy of the table that has the key."""


def _suggestion(typed: str, known: Collection[str]) -> str:
    near = difflib.get_close_matches(typed.lower()[:100], known)
    listed = f"one of {', '.join(known)}"
    return f"did you mean {' or '.join(near)}? Expected {listed}" if near else f"expected {listed}"


def shown(value: object) -> str:
    """Returns a value from a file as text that is short enough for a message."""
    if isinstance(value, dict | list):
        return "{...}" if isinstance(value, dict) else "[...]"
    if isinstance(value, int) and abs(value) > 10**40:
        return "a huge number"
    is_printable = isinstance(value, str) and value.isprintable()
    text = json.dumps(value, ensure_ascii=not is_printable, default=str)
    return text if len(text) <= 60 else f"{text[:57]}..."


def _field_name(path: Sequence[str | int]) -> str:
    named = (part for part in path if not str(part).startswith(_UNNAMED))
    return "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in named)[1:]


def _complaint(field: str, error: ErrorDetails) -> str:
    kind, context = error["type"], error.get("ctx", {})
    cause = context.get("error")
    if kind == "missing":
        return f"{field} is missing"
    if isinstance(cause, _WrongKeyError):
        return f"{field}: {cause}" if field else str(cause)
    if kind in _EXPECTED:
        cause = f"expected {_EXPECTED[kind].format_map(context)}"
    return f"{field or 'its content'} is {shown(error['input'])}: {cause or error['msg']}"
