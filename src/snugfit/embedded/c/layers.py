"""A small function for each task, which tells its kernel where its tensors are.

None is inlined, so the stack that a run takes does not grow with the model.
"""

import re
import textwrap
from collections.abc import Iterable, Iterator
from string import Template

import numpy as np

from snugfit.embedded.c.interface import Interface
from snugfit.embedded.c.library import fields_of
from snugfit.embedded.c.text import block, braced, literal, remark, wrapped
from snugfit.embedded.kernel import Struct
from snugfit.embedded.network import Array
from snugfit.embedded.schedule.routine import Call, View
from snugfit.errors import InputError
from snugfit.graph.access import Range

_MOST_LISTED = 4  # lines of a list in one function, since each tensor that they name takes stack


class Constants:
    """The arrays in flash. Equal ones are stored once."""

    def __init__(self) -> None:
        self.arrays: dict[str, Array] = {}
        self._names: dict[tuple[str, bytes], str] = {}

    def add(self, name: str, array: Array) -> str:
        if array.dtype == np.float16:  # C has no such type, and kernels only copy it
            array = array.view(np.uint16)
        name = self._names.setdefault((array.dtype.name, array.tobytes()), name)
        self.arrays[name] = array
        return name


class Function:
    """A C function that runs one statement of a kernel. It takes only the arguments that it turns
    out to need."""

    def __init__(self, name: str, call: Call, constants: Constants, interface: Interface) -> None:
        self.name, self.call, self.constants, self.interface = name, call, constants, interface
        self.arguments: dict[str, str] = {}  # their types, by name
        self.locals: dict[str, str] = {}

    def written(self, code: str) -> list[str]:
        listed = code.splitlines() if self.call.task.kernel.is_list else []
        if len(listed) <= _MOST_LISTED:
            return self._defined(code)
        definitions, calls = [], []
        for at in range(0, len(listed), _MOST_LISTED):
            some = Function(f"{self.name}_from{at}", self.call, self.constants, self.interface)
            definitions += [*some._defined("\n".join(listed[at : at + _MOST_LISTED])), ""]
            calls.append(some.invoked("y"))
            self.arguments |= some.arguments
        return [*definitions, *self._defined("\n".join(calls))]

    def _defined(self, code: str) -> list[str]:
        template = Template(textwrap.dedent(code).strip())
        values = {key: self._value(key) for key in template.get_identifiers()}
        code = template.substitute(values)
        for name in self.locals:
            code = code.replace(f"&{name}->", f"{name}.")
        lines = map(wrapped, (*self.locals.values(), code))
        arguments = ", ".join(kind + name for name, kind in sorted(self.arguments.items()))
        layer = self.call.task.layer
        made = "".join(f", {tensor.layout}" for tensor in layer.outputs[:1])
        return [
            f"/* {remark(layer.op)}{made}: {remark(layer.name)} */",
            *block(f"SF_FUNCTION void {self.name}({arguments or 'void'})", lines),
        ]

    def invoked(self, y: str = "") -> str:
        values = (y if name == "y" else name for name in sorted(self.arguments))
        return f"{self.name}({', '.join(values)});"

    def _value(self, key: str) -> str:
        call, constants = self.call, self.call.task.kernel.constants
        if match := re.fullmatch(r"(in|out)(\d+)", key):
            views = call.reads if match[1] == "in" else call.writes
            if int(match[2]) < len(views):
                return self._view(key, views[int(match[2])])
        if key == "part":
            return self._part()
        if key in ("scratch", "totals"):
            offset = call.scratch if key == "scratch" else call.totals
            return "NULL" if offset is None else f"(void *)({self._in_arena(offset)})"
        if key in self.interface.receiver and key not in constants:
            return self._argument(self.interface.receiver[key], key)
        if key not in constants:
            raise InputError(f"the kernel for {call.task.layer.op} has no value for ${key}")
        if isinstance(constant := constants[key], Struct):
            return self._local(f"static const {constant.type}", key, *self._fields(constant))
        return self.constants.add(f"{self.name}_{key}", constant)

    def _view(self, key: str, view: View) -> str:
        kind, cast = ("sf_in", "const uint8_t") if key.startswith("in") else ("sf_out", "uint8_t")
        if view.offset is not None:
            base = self._in_arena(view.offset)
        elif view.tensor.data is not None:
            base = f"({cast} *){self.constants.add(f'{self.name}_{key}', view.tensor.data)}"
        else:
            base = f"({cast} *){self._argument(*self.interface.buffers[view.tensor])}"
        left, _ = self._columns(f"{key}_columns", view.columns or ((0, 0),))
        fields = base, view.held, left, view.row_bytes, view.pixel_bytes
        return self._local(f"const {kind}", key, *fields)

    def _part(self) -> str:
        rows: tuple[object, object] = 0, self.call.task.kernel.domain[0]
        if self.call.beat:
            rows = self._argument("int32_t ", "y"), "y + 1"
        columns = self._columns("strips", self.call.columns)
        return self._local("const sf_box", "part", *rows, *columns)

    def _columns(self, name: str, strips: tuple[Range, ...]) -> tuple[object, object]:
        if len(strips) == 1:
            return strips[0]
        self._argument("int32_t ", "strip")
        table = ", ".join(map(braced, strips))
        self.locals[name] = f"static const int32_t {name}[][2] = {{{table}}};"
        return f"{name}[strip][0]", f"{name}[strip][1]"

    def _fields(self, struct: Struct) -> Iterator[str]:
        names = fields_of(struct.type, [self.call.task.kernel.definitions])
        if set(names) != set(struct.fields):
            raise InputError(f"{struct.type} has the fields {names}, not {list(struct.fields)}")
        for name in names:
            value = struct.fields[name]
            text = braced(value) if isinstance(value, Iterable) else literal(value)
            yield f"/* {name} */ {text}"

    def _in_arena(self, offset: int) -> str:
        pointer, rest = self.interface.located(offset)
        return f"{self._argument('uint8_t *', pointer)} + {rest}"

    def _argument(self, kind: str, name: str) -> str:
        self.arguments[name] = kind
        return name

    def _local(self, kind: str, name: str, *fields: object) -> str:
        self.locals[name] = f"{kind} {name} = {{{', '.join(map(str, fields))}}};"
        return f"&{name}"
