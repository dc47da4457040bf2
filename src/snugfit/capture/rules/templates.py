"""Caches what a rule makes of a kernel, so that equal layers and later steps do not apply it again.

The rule is applied to a copy of the kernel whose values have layouts and no memory. The parts that
it makes of that are a template, which holds no tensor of any step.
"""

import dataclasses
from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping
from functools import cache
from operator import attrgetter
from typing import Any, NamedTuple

from snugfit.capture import cuda_emulation
from snugfit.capture.kernel import Change, Kernel
from snugfit.capture.operators import mapped
from snugfit.capture.values import Ref, Value

_CACHED = 256  # templates, of about 15 KiB each


class _Template(NamedTuple):
    values: list[Value]  # stand-ins for the kernel's own, in the order of its signature
    temporaries: list[Value]
    parts: list[Kernel]


_templates: OrderedDict[Hashable, _Template] = OrderedDict()


def from_template(
    kernel: Kernel, lower: Callable[[Kernel], list[Kernel]], rule: Hashable
) -> list[Kernel]:
    """Returns `lower(kernel)`, and calls that only once for equal kernels and an equal `rule`."""
    signature, values = _signature(kernel)
    key = rule, signature
    cached = _templates.pop(key, None)
    template = _templates[key] = cached or _template(kernel, values, lower)
    if len(_templates) > _CACHED:
        _templates.popitem(last=False)
    real = dict(zip(template.values, values, strict=True))
    for stand_in, value in real.items():
        if value.layout != stand_in.layout:  # a rule chooses it for what is written in place
            value.layout = stand_in.layout
    for stand_in in template.temporaries:
        real[stand_in] = Value(stand_in.nbytes, stand_in.kind, stand_in.layout, kernel.site)
    own: Any = {"site": kernel.site, "settings": kernel.settings, "sequence": kernel.sequence}
    return [
        _rebound(part, real, changes=kernel.changes if part.changes else [], parts=[], **own)
        for part in template.parts
    ]


def _signature(kernel: Kernel) -> tuple[Hashable, list[Value]]:
    """Returns all that a rule may depend on, and the kernel's values in the order of that."""
    numbers: dict[Value, int] = {}
    changes = [(change.old, change.new) for change in kernel.changes]
    call = _described(numbers, (kernel.args, [*kernel.kwargs.items()], kernel.results, changes))
    sizes = tuple([(value.nbytes, value.kind, value.layout) for value in numbers])
    costs = kernel.prediction.key, kernel.prediction.workspace, cuda_emulation.is_on()
    return (kernel.op, call, sizes, costs, kernel.done, kernel.backward, kernel.paging), [*numbers]


def _described(numbers: dict[Value, int], item: Any) -> Any:
    kind = type(item)
    if kind is Ref:
        return numbers.setdefault(item.value, len(numbers)), item.layout
    if kind is int:
        return item
    if kind is Value:
        return numbers.setdefault(item, len(numbers))
    if kind is tuple or kind is list:
        return tuple([_described(numbers, inner) for inner in item])
    # Equality would confuse 1 with 1.0 and True, and 0.0 with -0.0.
    return (kind, repr(item)) if isinstance(item, (bool, float, complex)) else item


def _template(
    kernel: Kernel, values: list[Value], lower: Callable[[Kernel], list[Kernel]]
) -> _Template:
    stand_ins = {value: Value(value.nbytes, value.kind, value.layout) for value in values}
    changes = [Change(stand_ins[it.old], stand_ins[it.new], False) for it in kernel.changes]
    parts = lower(_rebound(kernel, stand_ins, changes=changes))
    used = dict.fromkeys(value for part in parts for value in (*part.reads, *part.results) if value)
    known = {*stand_ins.values()}
    return _Template([*stand_ins.values()], [value for value in used if value not in known], parts)


def _rebound(kernel: Kernel, values: Mapping[Value, Value], **fields: Any) -> Kernel:
    """Returns a copy of a kernel that reads and makes other values."""

    def rebound(ref: Ref) -> Ref:
        return Ref(values[ref.value], ref.layout)

    kind: type = type(kernel)
    names, get = _fields_of(kind)  # `dataclasses.replace` is several times as slow
    state = dict(zip(names, get(kernel), strict=True))
    state.update(
        args=mapped(rebound, Ref, kernel.args),
        kwargs={name: mapped(rebound, Ref, item) for name, item in kernel.kwargs.items()},
        reads=[values[value] for value in kernel.reads if value in values],
        results=[value and values[value] for value in kernel.results],
        guards=[],
        **fields,
    )
    return type(kernel)(**state)


@cache
def _fields_of(kind: type) -> tuple[list[str], Callable[[Kernel], tuple[Any, ...]]]:
    names = [field.name for field in dataclasses.fields(kind)]
    return names, attrgetter(*names)
