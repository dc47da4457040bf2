"""Dataclasses and named tuples as JSON's values, and back. Both ways follow from their types."""

import dataclasses
import inspect
from collections.abc import Mapping
from functools import cache, partial, reduce
from operator import or_
from types import UnionType
from typing import Annotated, Any, get_args, get_origin, get_type_hints

from snugfit.graph import Site, Step

_STEPS = {step.__name__.lower(): step for step in get_args(Step)}
# The fields that something is divided by, or that count at least one thing.
_POSITIVE = ("rate", "rates", "hosts", "devices_per_host", "most_elements")
_LARGEST = 10**30  # sums and products of such numbers stay finite


@cache
def field_names(record: type) -> tuple[str, ...]:
    """Returns the fields that are stored: all but those marked as `derived` in their metadata."""
    fields = dataclasses.fields(record) if dataclasses.is_dataclass(record) else ()
    derived = {field.name for field in fields if field.metadata.get("derived")}
    return tuple(name for name in inspect.signature(record).parameters if name not in derived)


def fields_to_data(record: object, names: tuple[str, ...]) -> dict[str, Any]:
    return {name: _to_data(getattr(record, name)) for name in names}


def _to_data(value: Any) -> Any:
    if value is None or isinstance(value, int | float | str):
        return value
    if isinstance(value, Mapping):
        return {key: _to_data(item) for key, item in value.items()}
    kind: type = type(value)
    if not _is_record(kind) or kind is Site:
        return [_to_data(item) for item in value]
    tag = {"do": kind.__name__.lower()} if isinstance(value, Step) else {}
    return {**tag, **fields_to_data(value, field_names(kind))}


def _is_record(kind: Any) -> bool:
    return dataclasses.is_dataclass(kind) or hasattr(kind, "_fields")


def field_shapes(record: type) -> dict[str, Any]:
    hints = get_type_hints(record)
    return {name: _shape(hints[name], name) for name in field_names(record)}


def required_fields(record: type) -> list[str]:
    parameters = inspect.signature(record).parameters
    return [name for name, it in parameters.items() if it.default is it.empty]


def _shape(kind: Any, field: str = "") -> Any:
    """Returns a strict form of a type: "3" and true are no numbers, and none is negative."""
    from pydantic import AfterValidator

    from snugfit.cost import schema

    origin, members = get_origin(kind), get_args(kind)
    if kind in (int, float):
        return schema.number(kind, _LARGEST, positive=field.endswith(_POSITIVE))
    if kind in (str, bool):
        return schema.TEXT if kind is str else schema.FLAG
    if kind is Site:
        return Annotated[_shape(tuple[str, str]), AfterValidator(Site._make)]
    if kind == Step:
        return schema.tagged("do", {name: _shape(step) for name, step in _STEPS.items()})
    if _is_record(kind):
        return schema.table(field_shapes(kind), required_fields(kind), build=kind)
    shapes = tuple(map(partial(_shape, field=field), members))
    if origin is UnionType:
        return reduce(or_, shapes)
    if origin is not None:
        return (dict if origin is Mapping else origin)[shapes]
    return kind  # an enum, None or the dots of a tuple
