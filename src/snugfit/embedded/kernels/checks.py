"""What a lowering asks of a layer. A file can hold anything, and the C checks nothing."""

from snugfit.embedded.network import Array, Layer, Tensor
from snugfit.errors import UnsupportedError
from snugfit.graph.access import Shape

REALS = "int8", "int16", "float32"  # the types of activations
_SUFFIXES = {"int8": "s8", "int16": "s16", "int32": "s32", "int64": "s64", "float32": "f32"}


def require(holds: object, otherwise: str) -> None:
    if not holds:
        raise UnsupportedError(otherwise)


def operands(layer: Layer, count: int) -> list[Tensor]:
    """Returns a layer's first `count` inputs."""
    found = [tensor for tensor in layer.inputs[:count] if tensor]
    require(len(found) == count, f"it has {len(found)} of the {count} inputs that it needs")
    return found


def optional(layer: Layer, index: int) -> Tensor | None:
    return layer.inputs[index] if index < len(layer.inputs) else None


def result(layer: Layer) -> Tensor:
    require(len(layer.outputs) == 1, f"it has {len(layer.outputs)} outputs, and should have one")
    return layer.outputs[0]


def constant(tensor: Tensor, role: str) -> Array:
    if tensor.data is None:
        raise UnsupportedError(f"its {role} must be constant")
    return tensor.data


def common_type(*tensors: Tensor, among: tuple[str, ...] = ("int8", "float32")) -> str:
    """Returns the one type that all the tensors have."""
    found = sorted({tensor.dtype for tensor in tensors})
    require(len(found) == 1, f"it mixes {' and '.join(found)}")
    require(found[0] in among, f"it is {found[0]}, not {' or '.join(among)}")
    return found[0]


def suffix_of(tensor: Tensor) -> str:
    """Returns how the names of C functions for its type end."""
    return _SUFFIXES[tensor.dtype]


def alike(layer: Layer, among: tuple[str, ...] = ("int8", "float32")) -> tuple[Tensor, Tensor]:
    """Returns a layer's first input and its output, which have one shape and one type."""
    (x,), y = operands(layer, 1), result(layer)
    common_type(x, y, among=among)
    require_shape(y, x.shape)
    return x, y


def is_plain(*tensors: Tensor) -> bool:
    return not any(it.quantization for it in tensors)


def require_symmetric(*tensors: Tensor) -> None:
    for it in tensors:
        has_zero = it.dtype == "int16" and it.quantization and any(it.quantization.zero_points)
        require(not has_zero, "its int16 tensors need the zero point 0")


def require_shape(tensor: Tensor, shape: Shape, role: str = "output") -> None:
    require(tensor.shape == shape, f"its {role} has the shape {tensor.shape}, and not {shape}")


def scale_and_zero(tensor: Tensor) -> tuple[float, int]:
    if (it := tensor.quantization) is None or len(it.scales) != 1:
        raise UnsupportedError(f"its {tensor.layout} tensor needs one scale and one zero point")
    return it.scales[0], it.zero_points[0]


def integers(tensor: Tensor, role: str, most: int = 64) -> list[int]:
    """Returns the items of a constant that gives sizes, axes or indices."""
    require(tensor.dtype in ("int32", "int64"), f"its {role} must be int32 or int64")
    require(tensor.size <= most, f"its {role} cannot have {tensor.size} items")
    return list(constant(tensor, role).ravel().tolist())


def axis_of(given: int, rank: int) -> int:
    """Returns an axis from 0. A negative one counts from the end."""
    require(-rank <= given < rank, f"it names axis {given} of {rank}")
    return given % rank


def one_axis(given: Tensor, tensor: Tensor) -> int:
    require(given.size == 1, f"its axis is {given.layout}, and not one number")
    return axis_of(integers(given, "axis")[0], len(tensor.shape))
