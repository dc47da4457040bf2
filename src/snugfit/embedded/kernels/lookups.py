"""Ops whose operands say which items to take: by indices, or by bools."""

from math import prod
from typing import NamedTuple

import numpy as np

from snugfit.embedded.kernel import Kernel, Read, Struct, grid_axes
from snugfit.embedded.kernels.checks import (
    axis_of,
    common_type,
    constant,
    operands,
    require,
    require_shape,
    result,
)
from snugfit.embedded.kernels.folding import is_foldable
from snugfit.embedded.kernels.lines import Walk, broadcast_shape, domain_of, nest_of, shared_axes
from snugfit.embedded.kernels.table import register_folding, register_kernel
from snugfit.embedded.network import Array, Layer, Tensor
from snugfit.graph.access import Shape

_GATHERS = "GATHER", "GATHER_ND", "EMBEDDING_LOOKUP"
_SELECTS = "SELECT", "SELECT_V2"
_INDICES = "int32", "int64"
_MOST_AXES = 8  # of the lists in the C's structs


class _Lookup(NamedTuple):
    """Indices into `depth` axes of `x`, from `axis` on. Both have the first `batch_axes` axes."""

    x: Tensor
    indices: Tensor
    axis: int = 0
    depth: int = 1
    batch_axes: int = 0

    @property
    def sizes(self) -> Shape:
        return self.x.shape[self.axis : self.axis + self.depth]

    @property
    def batches(self) -> int:
        return prod(self.x.shape[: self.batch_axes])

    @property
    def slice_shape(self) -> Shape:
        return self.x.shape[self.axis + self.depth :]


@register_kernel(*_GATHERS)
def gather(layer: Layer) -> Kernel:
    it, y = _lookup(layer), result(layer)
    constants: dict[str, Array | Struct] = {}
    if _is_hybrid(layer, it):
        constants["scales"] = _scales(it.x)
    # With rows before the axis, those stream through. Otherwise only the result's do.
    before = [axis for axis in grid_axes(y) if axis < it.axis]
    outside = [axis for axis in grid_axes(y) if axis < len(y.shape) - len(it.slice_shape)]
    domain, run = domain_of(y, before or outside), prod(it.slice_shape)
    constants["lookup"] = Struct(
        "sf_lookup",
        {
            "slices": prod(it.sizes),
            "run": run * it.x.itemsize,
            "count": it.indices.size // (it.batches * it.depth),
            "shared": prod(it.x.shape[it.batch_axes : it.axis]),
            "index_type": it.indices.itemsize,
            "depth": it.depth,
            "sizes": _listed(it.sizes),
            "per_pixel": y.size // (run * prod(domain)),
            "columns": domain[1],
            "streams": int(bool(before)),
        },
    )
    scales = "$scales" if "scales" in constants else "NULL"
    return Kernel(
        f"sf_gather($in0, $in1, $out0, $part, $lookup, {scales});",
        (Read.pointwise(it.x, domain) if before else Read(it.x), Read(it.indices)),
        (y,),
        domain,
        constants,
        flops=y.size // run,
    )


@register_folding(*_GATHERS)
def gathered(layer: Layer) -> list[Array] | None:
    if not is_foldable(layer) or _is_hybrid(layer, it := _lookup(layer)):
        return None
    indices = constant(it.indices, "indices").reshape(-1, it.depth)
    slices = np.ravel_multi_index(tuple(indices.T), it.sizes).reshape(it.batches, 1, -1, 1)
    table = constant(it.x, "input").reshape(it.batches, -1, prod(it.sizes), prod(it.slice_shape))
    return [np.take_along_axis(table, slices, 2).reshape(result(layer).shape)]


@register_kernel("DYNAMIC_UPDATE_SLICE")
def update_slice(layer: Layer) -> Kernel:
    (x, update, starts), y = operands(layer, 3), result(layer)
    common_type(x, update, y, among=(y.dtype,))
    common_type(starts, among=_INDICES)
    rank = len(x.shape)
    require_shape(y, x.shape)
    require(len(update.shape) == starts.size == rank, "it needs a size and a start for each axis")
    lasts = [whole - part for whole, part in zip(x.shape, update.shape, strict=True)]
    fits = min(lasts, default=0) >= 0 and update.size
    require(fits, f"its update, {update.layout}, does not fit into {x.layout}")
    fields = {
        "rank": rank,
        "index_type": starts.itemsize,
        "runs": prod(update.shape[:-1]),
        "run": prod(update.shape[-1:]) * x.itemsize,
    }
    strides = [prod(x.shape[axis + 1 :]) * x.itemsize for axis in range(rank)]
    lists = {"sizes": _listed(update.shape), "lasts": _listed(lasts), "strides": _listed(strides)}
    return Kernel(
        "sf_update_slice($in0, $in1, $in2, $out0, $update);",
        (Read(x, itemwise=True), Read(update), Read(starts)),
        (y,),
        constants={"update": Struct("sf_update", {**fields, **lists})},
        flops=fields["runs"],
    )


@register_kernel(*_SELECTS)
def select(layer: Layer) -> Kernel:
    """Lowers it to a copy of one operand, which may be in place, and then of items of the other."""
    condition, first, second, y = _selection(layer)
    require(y.size, "its output is empty")
    keeps_first = first.size == y.size and first.data is None
    pair = (first, second) if keeps_first else (second, first)
    walks = [Walk.broadcast(it, len(y.shape)) for it in (*pair, condition)]
    if layer.op == "SELECT" and len(condition.shape) == 1:  # it is for the first axis
        walks[2] = walks[2]._replace(moves=walks[2].moves[::-1])
    axes = shared_axes([y])
    nest, tracks = nest_of(y.shape, Walk.straight(y), walks, axes)
    (kept, *others), structs = zip(*tracks, strict=True)
    return Kernel(
        "sf_each_line($in0, $kept, $in0, $kept, $out0, $nest, $part, sf_keep_line, NULL);\n"
        "sf_each_line($in1, $other, $in2, $mask, $out0, $nest, $part, sf_select_line, $when);",
        (kept._replace(itemwise=kept.tensor.size == y.size), *others),
        (y,),
        domain_of(y, axes),
        {
            **dict(zip(("kept", "other", "mask"), structs, strict=True)),
            "nest": nest,
            "when": np.array([not keeps_first], np.uint8),
        },
        flops=y.size,
    )


@register_folding(*_SELECTS)
def selected(layer: Layer) -> list[Array] | None:
    if not is_foldable(layer):
        return None
    *tensors, y = _selection(layer)
    condition, first, second = (constant(it, "inputs") for it in tensors)
    if layer.op == "SELECT" and condition.ndim == 1:
        condition = condition.reshape(-1, *[1] * (len(y.shape) - 1))
    return [np.asarray(np.where(condition, first, second))]


@register_kernel("BROADCAST_ARGS")
def broadcast_args(layer: Layer) -> Kernel:
    a, b, y = _shapes(layer)
    code = f"sf_broadcast_shapes($in0, $in1, $out0, {y.itemsize});"
    return Kernel(code, (Read(a), Read(b)), (y,), flops=y.size)


@register_folding("BROADCAST_ARGS")
def broadcast_constants(layer: Layer) -> list[Array] | None:
    if not is_foldable(layer):
        return None
    *shapes, y = _shapes(layer)
    found = broadcast_shape(*(tuple(constant(it, "inputs").ravel().tolist()) for it in shapes))
    return [np.array(found, y.dtype)]


def _lookup(layer: Layer) -> _Lookup:
    (x, indices), y = operands(layer, 2), result(layer)
    if layer.op == "GATHER":
        axis, batch_axes = (layer.options.get(it, 0) for it in ("axis", "batch_dims"))
        batch_axes += len(indices.shape) * (batch_axes < 0)
        it = _Lookup(x, indices, axis_of(axis, len(x.shape)), 1, batch_axes)
        is_shared = x.shape[:batch_axes] == indices.shape[:batch_axes]
        require(0 <= batch_axes <= it.axis and is_shared, "its batch_dims do not fit its inputs")
        listed = indices.shape[batch_axes:]
    elif layer.op == "GATHER_ND":
        require(indices.shape, "its indices are a scalar")
        it, listed = _Lookup(x, indices, depth=indices.shape[-1]), indices.shape[:-1]
    else:
        it, listed = _Lookup(indices, x), x.shape
    require(0 < it.depth <= len(it.x.shape), f"it indexes {it.depth} axes of {it.x.layout}")
    common_type(it.indices, among=_INDICES)
    if not _is_hybrid(layer, it):
        common_type(it.x, y, among=(y.dtype,))
    require_shape(y, (*it.x.shape[: it.axis], *listed, *it.slice_shape))
    require(y.size and it.x.size, "it has an empty tensor")
    if (given := it.indices.data) is not None:
        is_inside = (given >= 0) & (given < np.array(it.sizes))
        require(is_inside.all(), "it has an index that is out of range")
    return it


def _is_hybrid(layer: Layer, it: _Lookup) -> bool:
    types = it.x.dtype, result(layer).dtype
    return layer.op == "EMBEDDING_LOOKUP" and types == ("int8", "float32")


def _scales(table: Tensor) -> Array:
    scales, zeros, axis = table.quantization or ((), (), 0)
    is_by_row = scales and axis == 0 and len(scales) in (1, table.shape[0]) and not any(zeros)
    require(is_by_row, "its table needs one scale, or one for each row, and no zero point")
    return np.resize(np.array(scales, np.float32), table.shape[0])


def _selection(layer: Layer) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    (condition, first, second), y = operands(layer, 3), result(layer)
    require(condition.dtype == "bool", f"its condition is {condition.dtype}, not bool")
    common_type(first, second, y, among=(y.dtype,))
    shape = condition.shape
    if layer.op == "SELECT" and len(shape) == 1:
        shape += (1,) * (len(y.shape) - 1)
    require_shape(y, broadcast_shape(shape, first.shape, second.shape))
    return condition, first, second, y


def _shapes(layer: Layer) -> tuple[Tensor, Tensor, Tensor]:
    (a, b), y = operands(layer, 2), result(layer)
    common_type(a, b, y, among=_INDICES)
    require_shape(y, (max(a.size, b.size),))
    return a, b, y


def _listed(values: Shape | list[int]) -> list[int]:
    require(len(values) <= _MOST_AXES, f"it has more than {_MOST_AXES} axes")
    return [*values, *[0] * (_MOST_AXES - len(values))]
