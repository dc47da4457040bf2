"""Turns the flatbuffer into records. Whatever it points at, the work stays within the limits."""

import struct
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np
import tflite
from flatbuffers.number_types import Int32Flags
from flatbuffers.table import Table

from snugfit.embedded.network import Array, Quantization
from snugfit.embedded.tflite.limits import NAME_LENGTH, Total
from snugfit.embedded.tflite.records import CALLS, OpRecord, Subgraph, TensorRecord, damaged
from snugfit.embedded.tflite.schema import ENUMS, getters, name_in, snake_case
from snugfit.errors import InputError

_VERSION = 3
_NOTHING = np.zeros(0, np.uint8)
# Places in vtables. `tflite` 2.18 predates the first, and reads the second only from 127 up.
_EXTERNAL_BUFFER, _BUILTIN_CODE = 24, 10

_Vector = Array | int  # a generated class gives 0 for one that is absent


def decode(content: bytes) -> dict[int, Subgraph]:
    """Returns the first subgraph, and all that it calls."""
    calls = {**CALLS, "CALL_ONCE": ("init_subgraph_index",)}
    try:
        file, found, wanted = _File(content), dict[int, Subgraph](), [0]
        while wanted:
            if (number := wanted.pop()) not in found:
                found[number] = file.subgraph(number)
                ops = found[number].ops
                wanted += (op.options.get(key, 0) for op in ops for key in calls.get(op.op, ()))
        return found
    except InputError:
        raise
    except (struct.error, TypeError, ValueError):  # each is how `flatbuffers` meets a bad offset
        raise InputError(
            f"it is truncated or damaged: it points outside its own {len(content):,} bytes"
        ) from None


class _Content(bytes):
    """Bytes that refuse a slice past their end. `flatbuffers` takes a string as a slice, which
    would stop there quietly."""

    def __getitem__(self, where: Any) -> Any:
        if where.stop > len(self):
            raise ValueError("a string runs past the end")
        return super().__getitem__(where)


class _File:
    def __init__(self, content: bytes) -> None:
        self._content = _Content(content)
        self._model = model = tflite.Model.GetRootAs(self._content)
        self._spent = Counter[Total]()
        if (version := model.Version()) != _VERSION:
            raise InputError(f"its schema has version {version}, and only {_VERSION} is known")
        for entry in self._tables(model.Metadata, model.MetadataLength(), Total.OPERANDS):
            if self._text(entry.Name()) == "COMPRESSION_METADATA":
                raise InputError("its weights are compressed. Give the model as it was before that")

    def subgraph(self, number: int) -> Subgraph:
        it = self._item("Subgraphs", number)
        graph = Subgraph(
            tuple(map(self._tensor, self._tables(it.Tensors, it.TensorsLength(), Total.TENSORS))),
            tuple(map(self._op, self._tables(it.Operators, it.OperatorsLength(), Total.OPS))),
            self._numbers(it.InputsAsNumpy(), Total.OPERANDS),
            self._numbers(it.OutputsAsNumpy(), Total.OPERANDS),
        )
        uses = Counter((*graph.inputs, *graph.outputs))
        for op in graph.ops:
            uses.update((*(index for index in op.inputs if index != -1), *op.outputs))
        for index in uses:
            if not 0 <= index < len(graph.tensors):
                raise damaged(f"it needs tensor {index}, and has {len(graph.tensors)} of them")
        for index, tensor in enumerate(graph.tensors):
            self._spend(Total.WEIGHTS, len(tensor.content) * max(1, uses[index]))
        return graph

    def _tensor(self, it: Any) -> TensorRecord:
        quantization, encoding = None, ""
        if stored := it.Quantization():
            if scales := self._numbers(stored.ScaleAsNumpy()):
                zero_points = self._numbers(stored.ZeroPointAsNumpy())
                quantization = Quantization(scales, zero_points, stored.QuantizedDimension())
            if stored.DetailsType():
                encoding = "blocks"
        if it.Sparsity():
            encoding = "sparse"
        if it._tab.GetSlot(_EXTERNAL_BUFFER, 0, Int32Flags):
            encoding = "external"
        return TensorRecord(
            self._text(it.Name())[:NAME_LENGTH],
            name_in(tflite.TensorType, it.Type()),
            self._numbers(it.ShapeAsNumpy()),
            self._numbers(it.ShapeSignatureAsNumpy()),
            quantization,
            self._buffer(it.Buffer()),
            it.IsVariable(),
            encoding,
        )

    def _buffer(self, number: int) -> Array:
        if number == 0 and not self._model.BuffersLength():
            return _NOTHING
        it = self._item("Buffers", number)
        return self._bytes(it.DataAsNumpy(), it.Offset(), it.Size())

    def _bytes(self, inside: _Vector, offset: int, size: int) -> Array:
        """Returns a buffer's bytes, from inside the flatbuffer or after it. An offset of 1 is a
        placeholder."""
        if offset <= 1:
            return _NOTHING if isinstance(inside, int) else inside
        if offset + size > len(self._content):
            raise ValueError("a buffer runs past the end")
        return np.frombuffer(self._content, np.uint8, size, offset)

    def _op(self, it: Any) -> OpRecord:
        code = self._item("OperatorCodes", it.OpcodeIndex())
        number = max(code.DeprecatedBuiltinCode(), code._tab.GetSlot(_BUILTIN_CODE, 0, Int32Flags))
        op = name_in(tflite.BuiltinOperator, number)
        if op == "CUSTOM":
            op = self._text(code.CustomCode())[:NAME_LENGTH] or op
            if hasattr(tflite.BuiltinOperator, op):  # it must not get the builtin's kernel
                op = f"CUSTOM_{op}"
            where = it.LargeCustomOptionsOffset(), it.LargeCustomOptionsSize()
            custom = self._bytes(it.CustomOptionsAsNumpy(), *where)
            self._spend(Total.TEXT, len(custom))
            options = {"custom_options": custom.tobytes()}
        else:
            first = name_in(tflite.BuiltinOptions, it.BuiltinOptionsType()), it.BuiltinOptions()
            second = name_in(tflite.BuiltinOptions2, it.BuiltinOptions2Type()), it.BuiltinOptions2()
            options = self._options(*first) | self._options(*second)
        inputs = self._numbers(it.InputsAsNumpy(), Total.OPERANDS)
        return OpRecord(op, inputs, self._numbers(it.OutputsAsNumpy(), Total.OPERANDS), options)

    def _options(self, name: str, table: Table | None) -> dict[str, Any]:
        if table is None or not hasattr(tflite, name):
            return {}
        it, options = getattr(tflite, name)(), {}
        it.Init(table.Bytes, table.Pos)
        for key, get in getters(name).items():
            value = get(it)
            if get.__name__.endswith("AsNumpy"):
                value = self._numbers(value)
            elif value is None or isinstance(value, bytes):
                value = self._text(value)
            elif key in ENUMS:
                value = name_in(ENUMS[key], value)
            options[key] = value
        return options

    def _item(self, vector: str, index: int) -> Any:
        count = getattr(self._model, f"{vector}Length")()
        if not 0 <= index < count:
            noun = snake_case(vector).replace("_", " ").removesuffix("s")
            raise damaged(f"it needs {noun} {index}, and has {count} of them")
        return getattr(self._model, vector)(index)

    def _tables(self, item: Callable[[int], Any], count: int, total: Total) -> list[Any]:
        if count:
            item(count - 1)  # A count that is only damaged is not past a limit.
        self._spend(total, count)
        return list(map(item, range(count)))

    def _numbers(self, vector: _Vector, total: Total = Total.NUMBERS) -> tuple[Any, ...]:
        if isinstance(vector, int):
            return ()
        self._spend(total, len(vector))
        return tuple(vector.tolist())

    def _text(self, string: bytes | None) -> str:
        self._spend(Total.TEXT, len(string or b""))
        return (string or b"").decode(errors="replace")

    def _spend(self, total: Total, count: int) -> None:
        self._spent[total] += count
        most, what = total.value
        if self._spent[total] > most:
            raise InputError(f"it has more {what} than the limit of {most:,}")
