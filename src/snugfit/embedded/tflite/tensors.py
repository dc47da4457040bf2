"""Makes a `Tensor` of a record, and says in its `flaw` if no kernel could use it."""

from dataclasses import replace
from math import inf, prod

import numpy as np

from snugfit.embedded.network import Array, Quantization, Tensor
from snugfit.embedded.tflite.limits import RANK, TENSOR_BYTES
from snugfit.embedded.tflite.records import TensorRecord
from snugfit.units import MiB

_DTYPES = {
    **{it.upper(): it for it in ("bool", "float16", "float32", "float64")},
    **{it.upper(): it for it in ("complex64", "complex128")},
    **{f"{u}int{bits}".upper(): f"{u}int{bits}" for u in ("", "u") for bits in (8, 16, 32, 64)},
}
_ENCODINGS = {
    "sparse": "is stored sparse. Convert the model without Optimize.EXPERIMENTAL_SPARSITY",
    "external": "is stored in an external file. Convert the model with its weights inside",
    "blocks": "is quantised in blocks or in a custom way, and not by tensor or by channel",
}
_SHOWN = 60  # characters of a name


class _FlawError(Exception):
    """A flaw in a tensor, as text that follows the tensor's name."""


def tensor_of(record: TensorRecord, *, is_written: bool) -> Tensor:
    """Returns the tensor for a record. What is written when the model runs is no constant, whatever
    the file stores for it."""
    is_constant = not (is_written or record.is_variable)
    dtype = "int8" if record.type == "INT4" and is_constant else _DTYPES.get(record.type, "void")
    shape = tuple(1 if size == -1 else size for size in record.shape[: RANK + 1])
    tensor = Tensor(record.name, shape, dtype)
    try:
        _require(not record.encoding, _ENCODINGS.get(record.encoding, ""))
        _require(dtype != "void", f"has the type {record.type.lower()}")
        _require(len(shape) <= RANK, f"has more axes than the limit of {RANK}")
        _require(min(shape, default=0) >= 0, f"has a negative size in its shape {shape}")
        # A scalar's shape, and a list of no axes, are constants with no items.
        _require(tensor.size or (is_constant and shape == (0,)), f"is empty: its shape is {shape}")
        if is_constant and (len(record.content) or not tensor.size):
            tensor = replace(tensor, data=_data(tensor, record), is_int4=record.type == "INT4")
        else:
            limit = f"the limit of {TENSOR_BYTES // MiB} MiB"
            _require(tensor.nbytes <= TENSOR_BYTES, f"is {tensor.layout}, which is over {limit}")
        tensor = replace(tensor, quantization=_quantization(tensor, record.quantization))
    except _FlawError as flaw:
        return flawed(tensor, f"{called(tensor.name)} {flaw}")
    return replace(tensor, initial=reset_value(tensor)) if record.is_variable else tensor


def flawed(tensor: Tensor, flaw: str) -> Tensor:
    """Returns a stand-in that is safe to compute with. Its first flaw is the one that it keeps."""
    shape = tensor.shape
    if len(shape) > RANK or min(shape, default=1) < 1 or prod(shape) > TENSOR_BYTES:
        shape = ()
    return Tensor(tensor.name, shape, tensor.dtype, flaw=tensor.flaw or flaw)


def called(name: str, noun: str = "tensor") -> str:
    short = name if len(name) <= _SHOWN else f"{name[: _SHOWN - 3]}..."
    return f"the {noun} {short!r}" if name else f"an unnamed {noun}"


def reset_value(tensor: Tensor) -> Array:
    """Returns what TFLite Micro starts state with. It takes no memory."""
    quantization = tensor.quantization if tensor.dtype == "int8" else None
    zero = quantization.zero_points[0] if quantization else 0
    return np.broadcast_to(np.array(zero, tensor.dtype), tensor.shape)


def _data(tensor: Tensor, record: TensorRecord) -> Array:
    is_packed, stored = record.type == "INT4", len(record.content)
    needed = (tensor.size + 1) // 2 if is_packed else tensor.nbytes
    _require(stored >= needed, f"is damaged: it has {stored:,} of the bytes of {tensor.layout}")
    items = record.content[:needed].view(tensor.dtype)
    if is_packed:  # two in a byte, the first in its low half
        items = np.stack([items << 4, items], axis=1).ravel()[: tensor.size] >> 4
    return items.reshape(tensor.shape)


def _quantization(tensor: Tensor, stored: Quantization | None) -> Quantization | None:
    if stored is None or np.dtype(tensor.dtype).kind not in "iu":
        return None
    try:
        return _checked(tensor, *stored)
    except _FlawError:
        if tensor.itemsize < 4:
            raise
        return None  # Indices have no scale, and that of a bias follows from the others.


def _checked(
    tensor: Tensor, scales: tuple[float, ...], zero_points: tuple[int, ...], axis: int
) -> Quantization:
    count, shape = len(scales), tensor.shape
    if len(zero_points) <= 1:
        zero_points = (zero_points or (0,)) * count
    _require(len(zero_points) == count, f"has {count} scales and {len(zero_points)} zero points")
    if count == 1 or len(shape) == 1:  # Old converters give a bias the axis of its weights.
        axis = 0
    _require(
        count == 1 or (0 <= axis < len(shape) and shape[axis] == count),
        f"has {count} scales along axis {axis} of the shape {shape}",
    )
    # Weights that training has left all 0, as in a dead channel, can get the scale 0.
    may_be_dead = tensor.data is not None and (count > 1 or scales[0] > 0 or not tensor.data.any())
    for scale in scales:
        if not (0 < scale < inf or (scale == 0 and may_be_dead)):
            raise _FlawError(f"has the scale {scale:g}, which must be finite and above 0")
    bounds = np.iinfo(tensor.dtype)
    for zero in min(zero_points), max(zero_points):
        _require(
            bounds.min <= zero <= bounds.max,
            f"has the zero point {zero}, which is out of range for {tensor.dtype}",
        )
    return Quantization(scales, zero_points, axis)


def _require(holds: object, otherwise: str) -> None:
    if not holds:
        raise _FlawError(otherwise)
