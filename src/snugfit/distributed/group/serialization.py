"""Serializes what ranks send each other, as JSON and raw tensors. Reading it runs no sender's code.

A message is the length of its JSON, that JSON, and then the bytes of its tensors and arrays.
"""

import dataclasses
import io
import json
import sys
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import date, datetime
from enum import Enum
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from snugfit._torch.tensors import sparse_indices, sparse_values

_HEAD = 8  # bytes
_SEQUENCES: dict[str, Any] = {
    kind.__name__: kind for kind in (torch.Size, tuple, set, frozenset, deque)
}
_MAPPINGS: dict[str, Any] = {kind.__name__: kind for kind in (Counter, OrderedDict, dict)}
# Each is written with `str`, and read with its function.
_TEXTS: dict[str, tuple[type, Callable[[str], Any]]] = {
    "path": (Path, Path),
    "complex": (complex, complex),
    "datetime": (datetime, datetime.fromisoformat),
    "date": (date, date.fromisoformat),
    "device": (torch.device, torch.device),
    "dtype": (torch.dtype, lambda text: _dtype(text)),
}
_ERROR_SLOTS = "errno", "name"  # attributes of built-in errors that are not in `vars`


def dumps(item: Any) -> bytearray:
    """Returns the message for an item, or raises a `TypeError` that names what cannot be sent."""
    writer = _Writer()
    text = json.dumps(writer.write(item)).encode()
    return bytearray().join([len(text).to_bytes(_HEAD, "little"), text, *writer.blobs])


def loads(message: Any) -> Any:
    """Returns the item in a buffer. Its tensors are on the CPU, and own their memory."""
    data = memoryview(message)
    end = _HEAD + int.from_bytes(data[:_HEAD], "little")
    return _Reader(data[end:]).read(json.loads(bytes(data[_HEAD:end])))


def describe_error(error: Exception) -> dict[str, Any]:
    """Returns an error's classes, its text, and those of its attributes that can be sent."""
    slots = {name: getattr(error, name, None) for name in _ERROR_SLOTS}
    attributes = {}
    for name, value in ({n: v for n, v in slots.items() if v is not None} | vars(error)).items():
        with suppress(TypeError, RecursionError):
            loads(dumps(value))
            attributes[name] = value
    classes = [_name_of(kind) for kind in type(error).__mro__]
    return {"classes": classes, "text": str(error), "attributes": attributes}


def rebuild_error(described: Mapping[str, Any], prefix: str) -> Exception:
    """Returns an error of the nearest class that this process has, without running `__init__`."""
    text = described["text"]
    for name in described["classes"]:
        # A class may be missing here, or may need more than attributes to give its text.
        with suppress(Exception):
            kind = _loaded_class(name)
            if issubclass(kind, Exception):
                error: Exception = kind.__new__(kind)
                error.args = (prefix + text,)
                for key, value in described["attributes"].items():
                    if key in _ERROR_SLOTS:
                        setattr(error, key, value)
                    else:
                        vars(error)[key] = value
                if prefix in str(error) or text in str(error):
                    return error
    return RuntimeError(prefix + text)


class _Writer:
    def __init__(self) -> None:
        self.blobs: list[Any] = []

    def write(self, item: Any) -> Any:
        """Returns JSON's own values as they are, and anything else as an object with one key."""
        if item is None or type(item) in (bool, int, float, str):
            return item
        if isinstance(item, Tensor):
            return self._tensor(item.detach())
        if isinstance(item, np.ndarray | np.generic) and not item.dtype.hasobject:
            np.save(file := io.BytesIO(), item, allow_pickle=False)
            return {"array": [self._blob(file.getbuffer()), isinstance(item, np.generic)]}
        if isinstance(item, bytes | bytearray):
            return {"bytes": self._blob(item)}
        if isinstance(item, Mapping):
            tag = next((tag for tag, kind in _MAPPINGS.items() if isinstance(item, kind)), "dict")
            return {tag: [[self.write(key), self.write(value)] for key, value in item.items()]}
        fields, name = _fields_of(type(item)), _name_of(type(item))
        if fields is not None and _loaded_class(name) is type(item):
            return {"record": [name, [self.write(getattr(item, it)) for it in fields]]}
        if isinstance(item, list):
            return list(map(self.write, item))
        if isinstance(item, range):
            return {"range": [item.start, item.stop, item.step]}
        if isinstance(item, int | float | str):
            return item
        for tag, kind in _SEQUENCES.items():
            if isinstance(item, kind):
                return {tag: list(map(self.write, item))}
        for tag, (kind, _) in _TEXTS.items():
            if isinstance(item, kind):
                return {tag: str(item)}
        raise TypeError(
            f"a {type(item).__name__} cannot be sent to another rank, since ranks do not unpickle. "
            "Send tensors, arrays, numbers, text or paths, in containers or dataclasses."
        )

    def _tensor(self, tensor: Tensor) -> Any:
        if tensor.is_sparse:
            ids, rows = sparse_indices(tensor), sparse_values(tensor)
            parts = ids, rows, tensor.shape, tensor.is_coalesced()
            return {"sparse": list(map(self.write, parts))}
        if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested:
            raise TypeError("only dense and sparse COO tensors can be sent to another rank")
        flat = torch.empty(tensor.numel(), dtype=tensor.dtype, device="cpu")
        flat.view(tensor.shape).copy_(tensor)
        self._blob(flat.view(torch.uint8).numpy().data)
        return {"tensor": [str(tensor.dtype), list(tensor.shape)]}

    def _blob(self, data: Any) -> int:
        self.blobs.append(data)
        return len(data)


class _Reader:
    def __init__(self, blobs: memoryview) -> None:
        self._blobs = blobs

    def read(self, item: Any) -> Any:
        if isinstance(item, list):
            return list(map(self.read, item))
        if not isinstance(item, dict):
            return item
        ((tag, content),) = item.items()
        match tag, self.read(content):
            case "tensor", [dtype, shape]:
                data = self._blob(prod(shape) * _dtype(dtype).itemsize)
                tensor = torch.empty(shape, dtype=_dtype(dtype), device="cpu")
                if len(data):
                    raw = torch.frombuffer(data, dtype=torch.uint8)
                    tensor.view(-1).view(torch.uint8).copy_(raw)
                return tensor
            case "sparse", [ids, rows, shape, is_sorted]:
                return torch.sparse_coo_tensor(
                    ids, rows, shape, device="cpu", is_coalesced=is_sorted, check_invariants=True
                )
            case "array", [length, is_scalar]:
                array = np.load(io.BytesIO(self._blob(length)), allow_pickle=False)
                return array[()] if is_scalar else array
            case "bytes", length:
                return bytes(self._blob(length))
            case "range", bounds:
                return range(*bounds)
            case "record", [name, values]:
                return _record(name, values)
            case _, pairs if tag in _MAPPINGS:
                return _MAPPINGS[tag](dict(pairs))
            case _, members if tag in _SEQUENCES:
                return _SEQUENCES[tag](members)
            case _, text if tag in _TEXTS:
                return _TEXTS[tag][1](text)
        raise ValueError(f"a message has a part of the unknown kind {tag!r}")

    def _blob(self, length: int) -> memoryview:
        if not 0 <= length <= len(self._blobs):
            raise ValueError("a message is cut short")
        blob, self._blobs = self._blobs[:length], self._blobs[length:]
        return blob


def _fields_of(kind: Any) -> list[str] | None:
    """Returns the attributes that make up a dataclass, a named tuple or a member of an enum."""
    if not isinstance(kind, type):
        return None
    if issubclass(kind, Enum):
        return ["name"]
    if dataclasses.is_dataclass(kind):
        return [field.name for field in dataclasses.fields(kind)]
    return list(kind._fields) if issubclass(kind, tuple) and hasattr(kind, "_fields") else None


def _record(name: str, values: list[Any]) -> Any:
    """Fills in the fields of an instance, and calls none of its class's methods."""
    kind = _loaded_class(name)
    if (fields := _fields_of(kind)) is None or len(fields) != len(values):
        raise ValueError(f"another rank has sent a {name}, and this one has no such record type")
    if issubclass(kind, Enum):
        return kind[values[0]]
    if issubclass(kind, tuple):
        return tuple.__new__(kind, values)
    record = object.__new__(kind)
    for field, value in zip(fields, values, strict=True):
        object.__setattr__(record, field, value)
    return record


def _name_of(kind: type) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"


def _loaded_class(name: str) -> Any:
    """Finds a class in the modules that are loaded, past any `__getattr__` that would import."""
    module, _, path = name.partition(":")
    found = sys.modules.get(module)
    for part in path.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    return found


def _dtype(text: str) -> torch.dtype:
    if not isinstance(found := vars(torch).get(text.removeprefix("torch.")), torch.dtype):
        raise ValueError(f"a message has the unknown dtype {text!r}")
    return found
