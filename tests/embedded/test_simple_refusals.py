"""Layers with no weights that are damaged, or that cannot be computed exactly."""

from contextlib import suppress
from dataclasses import replace
from functools import partial

import more_layers as more
import numpy as np
import pytest
import simple_layers as some
from tflite_files import constant, random_array, tensor

from snugfit.embedded.kernels import FOLDINGS, LOWERINGS
from snugfit.embedded.network import Layer
from snugfit.errors import UnsupportedError


def q(*shape, scale=0.1, zero=0):
    return tensor(shape, "int8", scale=scale, zero=zero)


def s16(*shape, zero=0):
    return tensor(shape, "int16", scale=0.1, zero=zero)


def f(*shape):
    return tensor(shape)


def i32(*shape):
    return tensor(shape, "int32")


RELU = {"fused_activation_function": "RELU"}
REFUSED = [
    ("ADD", [f(2), f(3)], [f(3)], {}, "do not broadcast"),
    ("ADD", [f(2), f(1)], [f(3)], {}, r"the shape \(3,\), and not \(2,\)"),
    ("ADD", [f(2), q(2)], [f(2)], {}, "mixes float32 and int8"),
    ("ADD", [f(2), None], [f(2)], {}, "1 of the 2 inputs"),
    ("ADD", [q(2), q(2)], [q(2, scale=1e-8)], {}, "far too fine"),
    ("ADD", [i32(2), i32(2)], [i32(2)], RELU, "disagree"),
    ("SUB", [f(2), f(2)], [f(2)], {"fused_activation_function": "TANH"}, "fused activation TANH"),
    ("MUL", [q(2), q(2)], [tensor([2], "int8")], {}, "one scale and one zero point"),
    ("MUL", [f(*(2, 1) * 4), f(*(1, 2) * 4)], [f(*[2] * 8)], {}, "more than 5 nested loops"),
    ("RESHAPE", [f(2, 3)], [f(5)], {}, "turns 2x3 float32 into 5 float32"),
    ("SOFTMAX", [q(4)], [q(4)], {"beta": 1}, "the scale 1/256 and the zero point -128"),
    ("SOFTMAX", [q(4)], [q(4, scale=2**-8, zero=-128)], {"beta": -1}, "cannot be negative"),
    ("SOFTMAX", [f(4)], [f(4)], {"beta": np.nan}, "beta is nan"),
    ("LOGISTIC", [q(4)], [q(4)], {}, "zero point -128"),
    ("HARD_SWISH", [q(4)], [q(4, scale=1e-4)], {}, "far too fine"),
    ("HARD_SWISH", [s16(4)], [s16(4)], {}, "it is int16"),
    ("TANH", [s16(4)], [s16(4)], {}, "the scale 1/32768"),
    ("RELU", [s16(4, zero=1)], [s16(4)], {}, "the zero point 0"),
    ("LOG_SOFTMAX", [q(4)], [q(4)], {}, "the scale 1/16 and the zero point 127"),
    ("LESS", [f(2), f(2)], [f(2)], {}, "float32, not bool"),
    ("ADD_N", [q(2), q(2, zero=1)], [q(2)], {}, "one scale and zero point"),
    ("BATCH_MATMUL", [f(2, 3), f(4, 2)], [f(2, 2)], {}, "cannot multiply 2x3"),
    ("GATHER_ND", [f(4), i32(1, 2)], [f(1)], {}, "indexes 2 axes of 4 float32"),
    ("GATHER", [f(2, 3), i32(3, 1)], [f(2, 1)], {"axis": 1, "batch_dims": 1}, "batch_dims"),
    ("DYNAMIC_UPDATE_SLICE", [f(2), f(3), i32(1)], [f(2)], {}, "does not fit"),
    ("MIRROR_PAD", [f(2), constant([[2, 0]])], [f(4)], {}, "by too much"),
    ("DEPTH_TO_SPACE", [f(1, 1, 1, 6)], [f(1, 2, 2, 1)], {"block_size": 2}, "blocks of 2 cannot"),
    ("QUANTIZE", [f(4)], [i32(4)], {}, "turns float32 into int32"),
    ("DEQUANTIZE", [tensor([4], "float16")], [f(4)], {}, "float16"),
    ("CONCATENATION", [q(2), q(2, zero=1)], [q(4)], {}, "the zero point of its output"),
    ("CONCATENATION", [f(2), f(2)], [f(4)], RELU, "fused RELU"),
    ("CONCATENATION", [f(2), f(2)], [f(5)], {}, "add up to 4"),
    ("CONCATENATION", [f(2), i32(2)], [f(4)], {}, "mixes float32 and int32"),
    ("PACK", [f(2), f(2)], [f(2, 2)], {"axis": 2}, "axis 2 of 2"),
    ("PAD", [f(3), constant([[-1, 1]])], [f(3)], {}, "negative padding"),
    ("PAD", [f(3), i32(1, 2)], [f(5)], {}, "paddings must be constant"),
    ("PADV2", [f(3), constant([[1, 1]]), f(2)], [f(5)], {}, "not one number"),
    ("SPLIT", [constant(0), f(5)], [f(2), f(2)], {}, "do not add up to 5"),
    ("SPLIT_V", [f(4), constant([-1, -1]), constant(0)], [f(2), f(2)], {}, "has the shape"),
    ("UNPACK", [f(3, 2)], [f(2), f(2)], {}, "2 outputs for 3 slices"),
    ("TRANSPOSE", [f(2, 2), constant([1, 1])], [f(2, 2)], {}, "no order of its axes"),
    ("SLICE", [f(4), constant([3]), constant([2])], [f(2)], {}, "reaches outside"),
    ("SLICE", [f(4), constant([1.0]), constant([2])], [f(2)], {}, "must be int32 or int64"),
    ("STRIDED_SLICE", [f(4), *map(constant, ([0], [4], [0]))], [f(4)], {}, "stride of 0"),
    (
        "STRIDED_SLICE",
        [f(4), *map(constant, ([4], [5], [1]))],
        [f()],
        {"shrink_axis_mask": 1},
        "index 4 is outside",
    ),
    (
        "RESIZE_BILINEAR",
        [f(1, 2, 2, 1), constant([4, 4])],
        [f(1, 4, 4, 1)],
        {"align_corners": True, "half_pixel_centers": True},
        "both align_corners",
    ),
    ("RESIZE_BILINEAR", [f(1, 1, 2, 1), constant([1, 2**16])], [f(1, 1, 2**16, 1)], {}, "65535"),
    ("GATHER", [constant([1, 2]), constant(2)], [i32()], {}, "out of range"),
]


@pytest.mark.parametrize(
    ("op", "inputs", "outputs", "options", "reason"), REFUSED, ids=[it[0] for it in REFUSED]
)
def test_a_refusal_gives_its_reason(op, inputs, outputs, options, reason):
    with pytest.raises(UnsupportedError, match=reason):
        (FOLDINGS | LOWERINGS)[op](Layer(op, tuple(inputs), tuple(outputs), options))


def damaged(rng, layer):
    """With one thing changed, in a way that the reader lets through."""
    odd = some.pick(rng, (-(2**31), -3, -1, 0, 1, 2, 5, 2**31 - 1))
    side = some.pick(rng, ("inputs", "inputs", "outputs"))
    tensors = list(getattr(layer, side))
    at = some.pick(rng, [at for at, it in enumerate(tensors) if it])
    shape, dtype, data = tensors[at].shape, tensors[at].dtype, tensors[at].data
    scale = {"scale": some.pick(rng, (1e-44, 1e-9, 1e4, 3e38))} if rng.random() < 0.8 else {}
    match rng.integers(7):
        case 0:
            return replace(
                layer, options={**layer.options, some.pick(rng, [*layer.options, ""]): odd}
            )
        case 1:
            return replace(layer, op=some.pick(rng, [*FOLDINGS, *some.ACTIVATIONS, "SOFTMAX"]))
        case 2:
            tensors[at:] = some.pick(rng, ([], [None] * (side == "inputs"), [*tensors[at:], f(2)]))
            return replace(layer, **{side: tuple(tensors)})
        case 3:
            shape = some.pick(rng, (some.some_shape(rng, 0), shape[1:], (*shape, 2), (0,)))
            data = np.zeros(shape, dtype) if data is not None or shape == (0,) else None
        case 4:
            dtype = some.pick(rng, ("int8", "uint8", "int16", "int32", "int64", "float32", "bool"))
            data = None if data is None else np.ones(shape, dtype)
        case 5 if side == "inputs" and dtype != "bool":
            data = random_array(rng, shape, dtype) if data is None else data.copy()
            data.flat[rng.integers(data.size)] = np.array(odd).astype(dtype)
    scale = scale if "int" in dtype else {}
    tensors[at] = tensor(shape, dtype, data=data, **scale)
    return replace(layer, **{side: tuple(tensors)})


def is_refused(function, layer):
    with suppress(UnsupportedError):
        function(layer)
        return False
    return True


KINDS = {**more.MICRO, "LiteRT": more.LITERT}
FAMILIES = some.FAMILIES | {name: partial(more.layers_of, it) for name, it in KINDS.items()}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("family", FAMILIES)
def test_a_damaged_layer_raises_nothing_but_a_refusal(family):
    rng, refusals = np.random.default_rng(0), []
    for sound in FAMILIES[family](rng) * 20:
        layer = damaged(rng, sound)
        if layer.op in FOLDINGS:
            is_refused(FOLDINGS[layer.op], layer)
        if layer.op in LOWERINGS:
            refusals.append(is_refused(LOWERINGS[layer.op], layer))
    assert 0.2 < np.mean(refusals) < 0.95
