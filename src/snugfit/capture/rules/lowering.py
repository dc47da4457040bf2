"""The builder with which a rule turns one kernel into kernels for tiles, and small whole ones."""

from collections.abc import Callable, Collection, Iterable, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from snugfit._torch.dispatch import named_arguments, overload_name, schema_if_any
from snugfit.backends import backend_for
from snugfit.capture import cuda_emulation
from snugfit.capture.kernel import Kernel
from snugfit.capture.operators import Treatment, leaves, mapped, without_out
from snugfit.capture.prediction import Fresh, Prediction
from snugfit.capture.rules.boxes import shifted, within
from snugfit.capture.strands import as_box, is_dense, strands_of
from snugfit.capture.tensors import Layout
from snugfit.capture.tile_kernel import Merge, TileKernel, add_up
from snugfit.capture.values import Ref, Value
from snugfit.graph import Kind
from snugfit.graph.access import Access, Operand, Result, Shape, Span, Tile, overlap, volume

Axes = Iterable[int | Span | None]  # a number is short for a pointwise span
FIRST = ((0,),)  # gates: it is zero wherever its first operand is
EITHER = ((0,), (1,))


class WholeError(Exception):
    """Is raised by a rule that does not cover a call, which then runs untiled."""


class Lowering:
    def __init__(self, kernel: Kernel, grain: int) -> None:
        self.kernel, self.grain = kernel, grain
        self.name = kernel.operator.name.removesuffix("_")
        self.op, keywords = kernel.op, dict(kernel.kwargs)
        self._out: Ref | None = None
        if plain := without_out(kernel.op):
            self.op, self._out = plain, keywords.pop(kernel.operator.writes[0][1])
        self._schema = schema_if_any(self.op)
        self._named = named_arguments(self.op, kernel.args, keywords) if self._schema else keywords
        self.args = SimpleNamespace(**self._named)
        self.refs = [item for item in leaves(list(self._named.values())) if isinstance(item, Ref)]
        self.results: list[Any] = list(kernel.results)
        self._parts: list[Kernel] = []
        self._in_place = bool(kernel.changes) and "batch_norm" not in self.name
        if self._in_place:
            self._prepare_in_place()
        values = [value for value in self.results if value and value.nbytes]
        if not (values and all(is_dense(value.layout) for value in values)):
            raise WholeError
        self.device = values[0].layout.device
        self.backend = backend_for(cuda_emulation.apparent(self.device))

    @property
    def result(self) -> Value:
        return self.results[0]  # type: ignore[no-any-return]

    def get(self, name: str, default: Any = None) -> Any:
        return self._named.get(name, default)

    def temporary(self, shape: Sequence[int], dtype: torch.dtype) -> Value:
        layout = Layout.contiguous(shape, dtype, self.device)
        return Value(layout.nbytes, Kind.ACTIVATION, layout, self.kernel.site)

    def again(self, **changed: Any) -> Callable[..., Any]:
        """Returns the op as a function of a `Tile` and of tiles for its tensor arguments."""
        op: Any = self.op
        named = {**self._named, **changed}
        assert self._schema
        keywords = [a.name for a in self._schema.arguments if a.kwarg_only]
        if self._in_place and not self._out:
            plain = getattr(torch.ops.aten, self.name, None)
            op = getattr(plain, overload_name(op), plain)
            if op is None:
                raise WholeError

        places = [name for name, item in named.items() if Ref in map(type, leaves(item))]

        def compute(_: Tile, *tiles: Tensor, **more: Any) -> Any:
            feed, args = iter(tiles), named.copy()
            for name in places:
                args[name] = mapped(lambda _: next(feed), Ref, args[name])
            args.update(more)
            kwargs = {name: args.pop(name) for name in keywords}
            return op(*args.values(), **kwargs)

        return compute

    def tile(
        self,
        compute: Callable[..., Any],
        domain: Sequence[int],
        operands: Iterable[tuple[Ref | Value, Axes]],
        results: Iterable[tuple[Value, Iterable[int | None]]],
        *,
        whole: Collection[int] = (),
        merge: Merge = add_up,
        gates: tuple[tuple[int, ...], ...] = (),
        flops: int = 0,
        workspace: int = 0,
        overhead: int = 0,
        copies: int = 1,
        unfolds: int | None = None,
        margins: tuple[int, ...] = (),
        selects: bool = False,
        once: bool = False,
        dense: bool = False,
        converts: bool = True,
        uniform: bool | Collection[int] = (),
        spare: tuple[int, ...] = (),
        alone: bool = False,
        outer: int | None = None,
    ) -> None:
        """Adds a kernel for tiles. `flops` and `workspace` are for all of the `domain`.

        With `once`, its results are stored for as long as they are needed, never recomputed.
        `uniform` names the axes of `Access.uniform`, or is true for all. `selects`, `dense` and
        `converts` are as in `TileKernel`.
        """
        domain = tuple(domain)
        cuttable = tuple(a for a, size in enumerate(domain) if size > 1 and a not in whole)

        def span(axis: int | Span | None, size: int) -> Span | None:
            if isinstance(axis, int):
                return Span(axis) if axis in cuttable and size > 1 else None
            return axis if axis and axis.axis in cuttable else None

        refs, described = [], []
        for source, axes in operands:
            refs.append(ref := as_ref(source))
            spans = tuple(span(*pair) for pair in zip(axes, ref.layout.shape, strict=True))
            described.append(_operand(ref, spans))
        values, made = [], []
        for value, places in results:
            shape = tuple(value.layout.shape)
            kept = (s and s.axis for s in (span(*pair) for pair in zip(places, shape, strict=True)))
            values.append(value)
            made.append(Result(shape, value.layout.dtype.itemsize, tuple(kept)))
        gates = gates if self.kernel.backward else ()
        alike = tuple(a for a in cuttable if uniform is True or a in (uniform or ()))
        traits = gates, copies, overhead, alike, unfolds, spare, margins, alone, outer
        access = Access(domain, cuttable, (*described,), (*made,), *traits)
        fields = self._fields(compute, tuple(refs), values, flops, workspace)
        fields["replayable"] = self.kernel.done or not once
        fields |= {"access": access, "merge": merge, "selects": selects, "is_dense": dense}
        self._parts.append(TileKernel(**fields, converts=converts))

    def map(
        self,
        function: Callable[..., Any],
        results: Sequence[Value],
        *operands: Ref | Value,
        **more: Any,
    ) -> None:
        """Adds a function of operands that are broadcast together. It is told no `Tile`, and it
        sums, keeping the axis, over each axis that a result lacks."""
        shapes = [tensor.layout.shape for tensor in (*operands, *results)]
        domain = tuple(torch.broadcast_shapes(*shapes))
        self.tile(
            lambda _, *tiles: function(*tiles),
            domain,
            [(operand, trailing(operand, domain)) for operand in operands],
            [(result, trailing(result, domain)) for result in results],
            **more,
        )

    def whole(
        self, function: Callable[..., Any], results: Sequence[Value | None], *args: Any, **more: Any
    ) -> None:
        """Adds a kernel for small tensors. `more` are fields of the kernel."""

        def compute(*tensors: Any) -> list[Tensor | None]:
            made = zip(leaves(function(*tensors)), results, strict=False)
            return [_laid_out(tensor, value.layout) if value else None for tensor, value in made]

        refs = tuple(as_ref(item) if isinstance(item, Value) else item for item in args)
        self._parts.append(Kernel(**self._fields(compute, refs, results, 0, 0) | more))

    def finished(self) -> list[Kernel]:
        if self._in_place:
            self._finish_in_place()
        # The parts refer to this object. A cycle would keep their inputs alive after the step.
        parts = self._parts
        del self._parts, self.kernel
        return parts

    def _fields(
        self,
        op: Any,
        args: tuple[Any, ...],
        results: Sequence[Value | None],
        flops: int,
        workspace: int,
    ) -> dict[str, Any]:
        kernel, refs = self.kernel, [item for item in args if isinstance(item, Ref)]
        made: Any = [value and Fresh(value.layout, value.nbytes) for value in results]
        traffic = sum(min(ref.layout.nbytes, ref.layout.span) for ref in refs)
        traffic += sum(value.nbytes for value in results if value)
        key = hash((kernel.prediction.key, len(self._parts)))
        whole = kernel.prediction
        kind = whole.family, whole.precision, whole.call, len(self._parts)
        return {
            "op": op,
            "operator": kernel.operator._replace(treatment=Treatment.KERNEL, random=False),
            "prediction": Prediction(key, made, None, flops, traffic, workspace, *kind),
            "args": args,
            "kwargs": {},
            "reads": list(dict.fromkeys(ref.value for ref in refs)),
            "site": kernel.site,
            "settings": kernel.settings,
            "replayable": True,
            "generator": None,
            "sequence": kernel.sequence,
            "results": list(results),
            "done": kernel.done,
            "parts": [],
        }

    def _prepare_in_place(self) -> None:
        """Makes the op write a new tensor. One for a slice is inserted afterwards."""
        (change, *others), target = self.kernel.changes, self._out or self.refs[0]
        if self._out:  # of another type, it may decide the type of the arithmetic
            is_covered = all(ref.layout.dtype == target.layout.dtype for ref in self.refs)
            is_covered &= not self.kernel.operator.random
        else:
            is_covered = self.kernel.operator.writes[0][0] == 0
        if others or change.old.external or not is_covered:
            raise WholeError
        self.device = target.layout.device
        if is_dense(target.layout) and target.layout.nbytes == change.new.nbytes:
            change.new.layout = target.layout
            self.results = [change.new]
        elif as_box(target.layout, change.new.nbytes // target.layout.dtype.itemsize):
            self.results = [self.temporary(target.layout.shape, target.layout.dtype)]
        else:
            raise WholeError

    def _finish_in_place(self) -> None:
        change, target = self.kernel.changes[0], (self._out or self.refs[0]).layout
        if self.result is change.new:
            return
        layout, box, places = as_box(target, change.new.nbytes // target.dtype.itemsize)  # type: ignore[misc]
        change.new.layout = layout

        def insert(tile: Tile, old: Tensor, part: Tensor) -> Tensor:
            new = old.clone()
            if volume(common := overlap(tile.box, box)):
                there = within(new, common, tile.box)
                there.copy_(part.reshape(there.shape))
            return new

        spans = [None if axis is None else shifted(axis, box[axis][0]) for axis in places]
        everywhere = range(len(box))
        operands: Any = [(Ref(change.old, layout), everywhere), (self.result, spans)]
        self.tile(insert, layout.shape, operands, [(change.new, everywhere)], copies=0)


def as_ref(source: Ref | Value) -> Ref:
    return source if isinstance(source, Ref) else Ref(source, source.layout)


def reshaped(source: Ref | Value, shape: Sequence[int]) -> Ref:
    ref = as_ref(source)
    meta = torch.empty_strided(ref.layout.shape, ref.layout.stride, device="meta")
    try:
        meta = meta.view(tuple(shape))
    except RuntimeError:
        raise WholeError from None
    return Ref(ref.value, ref.layout._replace(shape=meta.shape, stride=meta.stride()))


def trailing(tensor: Ref | Value, domain: Shape) -> range:
    """Returns the axes of the domain that a tensor is broadcast to."""
    return range(len(domain) - len(tensor.layout.shape), len(domain))


def _operand(ref: Ref, spans: tuple[Span | None, ...]) -> Operand:
    view, base = ref.layout, ref.value.layout
    operand = Operand(tuple(view.shape), view.dtype.itemsize, spans, None)
    is_plain = view.dtype == base.dtype and not (view.conjugate or view.negative)
    if ref.value.external or not (is_plain and is_dense(base) and base.nbytes == ref.value.nbytes):
        return operand
    strands = None if view.same_addresses(base) else strands_of(view, base)
    return operand._replace(base=tuple(base.shape), view=strands)


def _laid_out(tensor: Tensor | None, layout: Layout) -> Tensor:
    result = torch.empty_strided(
        layout.shape, layout.stride, dtype=layout.dtype, device=layout.device
    )
    return (
        result.zero_()
        if tensor is None or not layout.numel
        else result.copy_(tensor.reshape(layout.shape))
    )
