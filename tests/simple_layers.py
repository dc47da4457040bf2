"""Random layers of the ops that have no weights. TFLite Micro can run each of them."""

from itertools import cycle

import numpy as np
from tflite_files import constant, random_array, tensor

from snugfit.embedded.network import Layer

FUSED = "NONE", "RELU", "RELU6", "RELU_N1_TO_1"
BOTH = "int8", "float32"
CONVERSIONS = {
    "float32": ("int8", "int16"),
    "int8": ("int8", "uint8", "int16", "int32"),
    "uint8": ("int8",),
    "int16": ("int8", "int16", "int32"),
    "int32": ("int8", "int16"),
}


def pick(rng, options):
    return options[rng.integers(len(options))]


def some_shape(rng, least=1, most=4):
    """Often that of an image, and often with axes of 1."""
    shape = [pick(rng, (1, 2, 3, 4, 5, 7)) for _ in range(rng.integers(least, most + 1))]
    if rng.random() < 0.5 and most >= 4:
        shape = [1, *rng.integers(2, 8, 2).tolist(), pick(rng, (1, 3, 4))]
    return shape if np.prod(shape) >= 12 or not least else some_shape(rng, least, most)


def some_scale(rng, dtype="int8", around=0.05, spread=4):
    """Options for `tensor`. Powers of two make the ties that tell roundings apart."""
    if dtype == "float32":
        return {}
    exponent = np.log2(around) + rng.uniform(-spread, spread)
    zeros = {"int8": (-128, 128), "uint8": (0, 256)}.get(dtype, (0, 1))
    return {
        "scale": 2 ** pick(rng, (exponent, exponent, round(exponent))),
        "zero": rng.integers(*zeros),
    }


def maker(rng, dtype):
    """Makes tensors that are alike but for their shapes."""
    options = some_scale(rng, dtype) if dtype in ("int8", "int16") else {}
    return lambda shape, **fields: tensor(shape, dtype, **options, **fields)


def either_end(rng, axis, rank):
    return int(axis - rank * rng.integers(2))


def binary(rng, op, dtype, shapes=None):
    shape = some_shape(rng)
    if shapes is None:
        thinned = [[n if rng.random() < 0.6 else 1 for n in shape] for _ in range(2)]
        shapes = pick(rng, [(shape, shape), (shape, shape[-1:]), ([], shape), *[thinned] * 3])
    if op == "PRELU":
        shapes = shape, [n if rng.random() < 0.6 else 1 for n in shape[1:]]
    quantized = "float32" if dtype == "int32" else dtype
    scales = [some_scale(rng, quantized) for _ in range(2)]
    if dtype == "int8":
        scales[1] = pick(rng, [scales[0], scales[1], scales[1]])
        a, b = (it["scale"] for it in scales)
        around = {"MUL": 100 * a * b, "PRELU": a * max(1, 50 * b)}.get(op, a + b)
        scales.append(some_scale(rng, around=around, spread=1))
    else:
        scales.append({})
    shapes = *shapes, np.broadcast_shapes(*shapes)
    *inputs, y = (tensor(it, dtype, **scale) for it, scale in zip(shapes, scales, strict=True))
    if (at := rng.integers(6)) < 2 and shapes[at] != shapes[2]:
        inputs[at] = constant(random_array(rng, shapes[at], dtype), **scales[at])
    has_fused = op in ("SUB", "MUL") or (op == "ADD" and dtype != "int32")
    options = {"fused_activation_function": pick(rng, (*FUSED, "NONE", "NONE"))}
    return Layer(op, tuple(inputs), (y,), options if has_fused else {})


def activation(rng, op, dtype, shape=None):
    shape, scale = shape or some_shape(rng), some_scale(rng, dtype)
    x = tensor(shape, dtype, **scale)
    if dtype == "int8":
        fixed = {"LOGISTIC": {"scale": 1 / 256, "zero": -128}, "TANH": {"scale": 1 / 128}}
        scale = fixed.get(op) or some_scale(rng, around=scale["scale"], spread=2)
    options = {"alpha": rng.uniform(-0.5, 1.5)} if op == "LEAKY_RELU" else {}
    return Layer(op, (x,), (tensor(shape, dtype, **scale),), options)


def conversion(rng, source, target, shape=None):
    shape, steps = shape or some_shape(rng), {"int16": 2**-8, "int32": 2**-24}
    x, y = (
        tensor(shape, it, **some_scale(rng, it, 0.02 * steps.get(it, 1), spread=1))
        for it in (source, target)
    )
    if target == "int32":  # finer steps would overflow
        y = tensor(shape, target, **some_scale(rng, target, 1e-5))
    return Layer("DEQUANTIZE" if target == "float32" else "QUANTIZE", (x,), (y,))


def softmax(rng, source, target, shape=None):
    shape = shape or [*some_shape(rng)[:-1], pick(rng, (1, 2, 10, 100))]
    bits = 8 * np.dtype(target).itemsize
    scale = {} if target == "float32" else {"scale": 2**-bits, "zero": -(2 ** (bits - 1))}
    x, y = tensor(shape, source, **some_scale(rng, source)), tensor(shape, target, **scale)
    return Layer("SOFTMAX", (x,), (y,), {"beta": pick(rng, (1.0, rng.uniform(0.05, 5)))})


def resize(rng, op, dtype, align_corners, half_pixel_centers):
    sizes = [[pick(rng, (1, 2, 3, 5, 8, 13)) for _ in "hw"] for _ in ("old", "new")]
    sizes[1] = pick(rng, (sizes[1], sizes[1], [2 * it for it in sizes[0]]))
    make, batch, depth = maker(rng, dtype), pick(rng, (1, 1, 1, 2)), pick(rng, (1, 3))
    x, y = (make([batch, *it, depth]) for it in sizes)
    options = {"align_corners": align_corners, "half_pixel_centers": half_pixel_centers}
    return Layer(op, (x, constant(sizes[1])), (y,), options)


def extreme(rng, op, dtype):
    x = maker(rng, dtype)(some_shape(rng, 2))
    axis = pick(rng, (-1, rng.integers(len(x.shape))))
    y = tensor(np.delete(x.shape, axis), "int32")
    return Layer(op, (x, constant(axis, "int32")), (y,), {"output_type": "INT32"})


def reshape(rng, make):
    shape = some_shape(rng)
    new = pick(rng, (shape[::-1], [1, int(np.prod(shape))], [*shape, 1]))
    return Layer("RESHAPE", (make(shape), constant(new)), (make(new),))


def expand_dims(rng, make):
    shape = some_shape(rng, most=3)
    axis = int(rng.integers(len(shape) + 1))
    y = make(np.insert(shape, axis, 1))
    return Layer("EXPAND_DIMS", (make(shape), constant(axis)), (y,))


def squeeze(rng, make):
    shape = [*some_shape(rng, most=3), 2]
    y = make([size for size in shape if size > 1])
    return Layer("SQUEEZE", (make(shape),), (y,), {"squeeze_dims": []})


def pad(rng, make):
    shape = some_shape(rng)
    widths = rng.integers(0, 3, (len(shape), 2)) * rng.integers(0, 2, (len(shape), 1))
    inputs = make(shape), constant(widths, "int32")
    y = make(shape + widths.sum(1))
    value = pick(rng, (None, None, make([]), make([1], data=random_array(rng, [1], y.dtype))))
    return Layer("PADV2", (*inputs, value), (y,)) if value else Layer("PAD", inputs, (y,))


def _parts(rng, make, alike=False):
    """A tensor, the parts of it along an axis, and that axis."""
    shape = some_shape(rng)
    axis, sizes = rng.integers(len(shape)), rng.integers(1, 4, rng.integers(1, 5))
    sizes = [sizes[0]] * len(sizes) if alike else sizes
    whole, *parts = (make([*shape[:axis], n, *shape[axis + 1 :]]) for n in (sum(sizes), *sizes))
    return whole, tuple(parts), either_end(rng, axis, len(shape))


def concatenation(rng, make):
    whole, parts, axis = _parts(rng, make)
    return Layer("CONCATENATION", parts, (whole,), {"axis": axis})


def split(rng, make):
    whole, parts, axis = _parts(rng, make, alike=True)
    return Layer("SPLIT", (constant(axis), whole), parts, {"num_splits": len(parts)})


def split_v(rng, make):
    whole, parts, axis = _parts(rng, make)
    sizes = [it.shape[axis] for it in parts]
    sizes[0] = pick(rng, (sizes[0], -1))
    inputs = whole, constant(sizes), constant(axis)
    return Layer("SPLIT_V", inputs, parts, {"num_splits": len(parts)})


def _slices(rng, make):
    shape = some_shape(rng)
    axis = rng.integers(len(shape))
    slices = tuple(make(np.delete(shape, axis)) for _ in range(shape[axis]))
    return make(shape), slices, either_end(rng, axis, len(shape))


def pack(rng, make):
    whole, slices, axis = _slices(rng, make)
    return Layer("PACK", slices, (whole,), {"axis": axis, "values_count": len(slices)})


def unpack(rng, make):
    whole, slices, axis = _slices(rng, make)
    return Layer("UNPACK", (whole,), slices, {"axis": axis, "num": len(slices)})


def transpose(rng, make):
    shape = some_shape(rng, 2, 5)
    order = rng.permutation(len(shape)).tolist()
    return Layer("TRANSPOSE", (make(shape), constant(order)), (make(np.take(shape, order)),))


def slice_(rng, make):
    shape = np.array(some_shape(rng, most=5))
    starts = rng.integers(shape) // 2
    sizes = np.where(rng.random(len(shape)) < 0.5, -1, rng.integers(shape - starts) + 1)
    y = make(np.where(sizes < 0, shape - starts, sizes))
    dtype = pick(rng, ("int32", "int64"))
    return Layer("SLICE", (make(shape), constant(starts, dtype), constant(sizes, dtype)), (y,))


def some_index(rng, size):
    """A number, or a slice that takes something."""
    if rng.random() < 0.15:
        return int(rng.integers(-size, size))
    while True:
        ends = [pick(rng, (None, int(rng.integers(-size - 2, size + 3)))) for _ in range(2)]
        if range(size)[found := slice(*ends, pick(rng, (1, 1, 1, 2, 3, -1, -2)))]:
            return found


def indexed(make, shape, index):
    """The STRIDED_SLICE for NumPy's `x[index]`."""
    slices = [it if isinstance(it, slice) else slice(0, 0, 1) for it in index]
    slices = [
        slice(n, n + 1, 1) if type(n) is int else it for n, it in zip(index, slices, strict=True)
    ]
    marks = {
        "begin_mask": [it.start is None for it in slices],
        "end_mask": [it.stop is None for it in slices],
        "shrink_axis_mask": [type(it) is int for it in index],
        "new_axis_mask": [it is None for it in index],
        "ellipsis_mask": [it is ... for it in index],
    }
    options = {name: sum(bit << at for at, bit in enumerate(it)) for name, it in marks.items()}
    lists = np.array([(it.start or 0, it.stop or 0, it.step or 1) for it in slices], "int32").T
    y = make(np.empty(shape)[index].shape)
    return Layer("STRIDED_SLICE", (make(shape), *map(constant, lists)), (y,), options)


def strided_slice(rng, make):
    shape = some_shape(rng)
    return indexed(make, shape, tuple(some_index(rng, size) for size in shape))


def fill(rng, make):
    shape = some_shape(rng)
    return Layer("FILL", (constant(shape), make([])), (make(shape),))


def zeros_like(rng, make):
    shape = some_shape(rng)
    return Layer("ZEROS_LIKE", (make(shape),), (make(shape),))


def shape_of(rng, make):
    x = make(some_shape(rng))
    return Layer("SHAPE", (x,), (tensor([len(x.shape)], "int32"),), {"out_type": "INT32"})


def _moving(*kinds, times):
    def layers(rng):
        dtypes = cycle(BOTH)
        return [kind(rng, maker(rng, next(dtypes))) for kind in kinds for _ in range(times)]

    return layers


def _binaries(rng):
    ops = "ADD", "SUB", "MUL", "MAXIMUM", "MINIMUM"
    kinds = [(op, it) for op in ops for it in (*BOTH, "int32")] + [("PRELU", it) for it in BOTH]
    return [binary(rng, *it) for it in kinds]


ACTIVATIONS = "RELU", "RELU6", "LEAKY_RELU", "LOGISTIC", "TANH", "HARD_SWISH"
_RESIZES = [
    (op, dtype, *modes)
    for op in ("RESIZE_NEAREST_NEIGHBOR", "RESIZE_BILINEAR")
    for dtype in BOTH
    for modes in [(0, 0), (0, 1), (1, 0), (1, 1)][: 3 if "BILINEAR" in op else 4]
]
_PAIRS = [
    *((source, target) for source, targets in CONVERSIONS.items() for target in targets),
    *((source, "float32") for source in ("int8", "uint8", "int16")),
]
_SOFTMAXES = ("int8", "int8"), ("int8", "int16"), ("float32", "float32")

# Each makes layers that do not depend on one another, and between them have every op and type.
FAMILIES = {
    "binary": _binaries,
    "activations": lambda rng: [activation(rng, op, it) for op in ACTIVATIONS for it in BOTH],
    "conversions": lambda rng: [conversion(rng, *it) for it in _PAIRS],
    "softmax": lambda rng: [softmax(rng, *it) for it in _SOFTMAXES * 2],
    "resize": lambda rng: [resize(rng, *it) for it in _RESIZES],
    "extremes": lambda rng: [extreme(rng, op, it) for op in ("ARG_MAX", "ARG_MIN") for it in BOTH],
    "views": _moving(reshape, expand_dims, squeeze, fill, zeros_like, shape_of, times=2),
    "joins": _moving(pad, concatenation, pack, times=4),
    "splits": _moving(split, split_v, unpack, times=3),
    "slices": _moving(transpose, slice_, strided_slice, times=6),
}
