"""What is known of other libraries' ops beyond their schemas. A test checks each entry.

An op that is listed here has no hidden state and draws no random numbers. So it can run later than
it is called, and run again.
"""

from collections.abc import Callable
from math import prod
from types import SimpleNamespace
from typing import Any, NamedTuple

from snugfit._torch.dispatch import Autocast, OpOverload, named_arguments, overload_name, schema_of
from snugfit.capture import launches

Estimate = Callable[[Any], int]  # of the arguments by name, with a `Layout` for each tensor


class LibraryOp(NamedTuple):
    workspace: Estimate = lambda _: 0
    flops: Estimate = lambda _: 0
    only_reads: tuple[str, ...] = ()  # arguments that its schema wrongly says that it changes
    multiplies: bool = False  # some of its kernels call a product that autocast would cast


def _unpacked(a: Any) -> int:
    """Returns the bytes of a dequantised weight, and of its dequantised scales."""
    elements = prod(a.shapeB)
    return int(elements * a.A.dtype.itemsize + 8 * elements // a.blocksize + a.A.nbytes)


def _in_float32(copies: int) -> Estimate:
    """bitsandbytes' updates are fused on a GPU, and made of torch's ops on a CPU."""
    return lambda a: 4 * copies * max(a.p.numel, a.state1.numel) * (a.p.device.type == "cpu")


def _in_bfloat16(a: Any) -> int:
    """A CPU with AVX-512 infers in that type, on a weight that its layer has packed anew."""
    return int(2 * (a.A.numel + a.A.numel // a.A.shape[-1] * a.shapeB[0]))


def _widened(rows: Any, weight: Any) -> int:
    """Returns the bytes of an 8-bit product's sums. A CPU also copies those, and its operands."""
    sums = rows.numel // rows.shape[-1] * weight.shape[0]
    return 4 * int(3 * sums + rows.numel + weight.numel if rows.device.type == "cpu" else sums)


def _with_outliers(a: Any) -> int:
    """Adds the weight's columns that meet outliers, as bytes and twice in float32."""
    columns = getattr(a, "outlier_cols", None)
    return _widened(a.CA, a.CB) + int(9 * columns.numel * a.CB.shape[0] if columns else 0)


_PRODUCT = LibraryOp(_unpacked, lambda a: 2 * a.A.numel * a.shapeB[0], multiplies=True)
_OPS = {
    launches.NAME: LibraryOp(launches.workspace),
    "bitsandbytes::gemm_4bit": _PRODUCT,
    "bitsandbytes::int8_scaled_mm": LibraryOp(
        lambda a: _widened(a.A, a.B), lambda a: 2 * a.A.numel * a.B.shape[0]
    ),
    "bitsandbytes::int8_mixed_scaled_mm": LibraryOp(_with_outliers),
    "bitsandbytes::gemv_4bit": LibraryOp(_in_bfloat16, _PRODUCT.flops),
    "bitsandbytes::dequantize_4bit": LibraryOp(),
    "bitsandbytes::dequantize_blockwise": LibraryOp(),
    "bitsandbytes::optimizer_update_32bit": LibraryOp(_in_float32(5)),
    "bitsandbytes::optimizer_update_8bit_blockwise": LibraryOp(
        _in_float32(7), only_reads=("qmap1", "qmap2")
    ),
}


def library_op(op: OpOverload) -> LibraryOp | None:
    return _OPS.get(schema_of(op).name) if overload_name(op) == "default" else None


def by_name(op: OpOverload, args: tuple[Any, ...]) -> SimpleNamespace:
    return SimpleNamespace(**named_arguments(op, args, {}))


def has_unknown_dtype(op: OpOverload, args: tuple[Any, ...], autocast: Autocast) -> bool:
    """Returns whether the type of an op's result depends on which of its kernels is chosen."""
    if not (autocast and (known := library_op(op)) and known.multiplies):
        return False
    return bool(dict(autocast).get(args[0].device.type, args[0].dtype) != args[0].dtype)
