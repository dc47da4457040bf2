"""Random networks with branches, strides and reshapes, for the passes and the scheduler."""

from dataclasses import replace

import numpy as np
from product_layers import activations, conv, dense, depthwise, pool, reduction
from tflite_files import constant, network, random_array, tensor

from snugfit.embedded.network import Layer, Tensor


def like(x, shape, name=""):
    return Tensor(name, tuple(map(int, shape)), x.dtype, x.quantization)


def reshape(x, shape):
    return Layer("RESHAPE", (x, constant(shape)), (like(x, shape),))


def add(rng, a, b, op="ADD"):
    return Layer(op, (a, b), (activations(rng, a.shape, a.dtype, zero=0),))


def random_network(seed, dtype="int8", depth=7, more_blocks=()):
    rng = np.random.default_rng(seed)
    shapes = [(1, *rng.integers(6, 18, 2), 3), (1, 1, 24, 4), (1, 20, 1, 2)]
    x = activations(rng, shapes[rng.choice(3, p=[0.8, 0.1, 0.1])], dtype, zero=0)
    layers, images, spare = [], [x], []
    blocks = (*_BLOCKS, *more_blocks)
    for _ in range(depth):
        source = images[-1] if rng.random() < 0.85 else images[rng.integers(len(images))]
        layers += blocks[rng.integers(len(blocks))](rng, source)
        images.append(layers[-1].outputs[0])
        spare += [images[-1]] * (rng.random() < 0.1)
    layers += _head(rng, images[-1])
    found = network(layers)
    return network(layers, outputs=[*dict.fromkeys([*found.outputs, *spare])])


def _window(rng, x):
    taps = [min(n, rng.choice([1, 2, 3, 3, 5])) for n in x.shape[1:3]]
    stride = [1 + (n > 6 and rng.random() < 0.3) for n in x.shape[1:3]]
    padding = "VALID" if rng.random() < 0.3 else "SAME"
    return tuple(map(int, taps)), {"stride": tuple(map(int, stride)), "padding": padding}


def _conv(rng, x):
    taps, window = _window(rng, x)
    return [conv(rng, x, int(rng.integers(2, 14)), taps, **window, zero=0, gain=3)]


def _pool(rng, x):
    taps, window = _window(rng, x)
    return [pool(str(rng.choice(["MAX_POOL_2D", "AVERAGE_POOL_2D"])), x, taps, **window)]


def _inverted_residual(rng, x):
    wide = conv(rng, x, 3 * x.shape[3], zero=0, gain=3)
    mixed = depthwise(
        rng, *wide.outputs, (3, 3), dilation=(int(rng.integers(1, 3)), 1), zero=0, gain=3
    )
    narrow = conv(rng, *mixed.outputs, x.shape[3], zero=0, gain=3)
    return [wide, mixed, narrow, add(rng, x, *narrow.outputs)]


def _downsampling_residual(rng, x):
    first = conv(rng, x, 6, (3, 3), stride=(2, 2), zero=0, gain=3)
    second = conv(rng, *first.outputs, 6, (3, 3), zero=0, gain=3)
    skip = conv(rng, x, 6, stride=(2, 2), zero=0, gain=3)
    return [first, skip, second, add(rng, *skip.outputs, *second.outputs)]


def _excitation(rng, x):
    mean = reduction(rng, "MEAN", x, [1, 2], keep=True)
    scale = x.quantization and 60 * x.quantization.scales[0] ** 2
    scaled = activations(rng, x.shape, x.dtype, scale, zero=0)
    return [mean, Layer("MUL", (x, *mean.outputs), (scaled,))]


def _u(rng, x):
    """Down, up to the same size by a ratio that may not be whole, and joined."""
    down = pool("MAX_POOL_2D", x, (2, 2), stride=(2, 2), padding="SAME")
    op, up = str(rng.choice(["RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"])), like(x, x.shape)
    resize = Layer(op, (*down.outputs, constant(x.shape[1:3])), (up,), {"align_corners": False})
    axis = 3 if x.shape[3] < 10 and rng.random() < 0.7 else int(rng.integers(1, 3))
    shape = [n * (1 + (at == axis)) for at, n in enumerate(x.shape)]
    return [down, resize, Layer("CONCATENATION", (x, up), (like(x, shape),), {"axis": axis})]


def _pad(rng, x):
    amounts = np.array([[0, 0], *rng.integers(0, 3, (2, 2)), [0, 0]], np.int32)
    return [Layer("PAD", (x, constant(amounts)), (like(x, x.shape + amounts.sum(1)),))]


def _crop(rng, x):
    begin = [int(rng.integers(0, (n + 2) // 3)) for n in x.shape]
    size = [
        int(rng.integers((n - b + 1) // 2, n - b + 1)) for n, b in zip(x.shape, begin, strict=True)
    ]
    return [Layer("SLICE", (x, constant(begin), constant(size)), (like(x, size),))]


def _activation(rng, x):
    return [Layer(str(rng.choice(["RELU", "RELU6", "HARD_SWISH"])), (x,), (like(x, x.shape),))]


def _regrid(rng, x):
    _, rows, columns, depth = x.shape
    shapes = (1, columns, rows, depth), (1, rows, depth, columns), (1, rows, 1, columns * depth)
    return [reshape(x, shapes[rng.integers(2 + (columns * depth < 40))])]


def _rescaled(x, shape, scale=None, zero=0):
    """A result whose scale, if it has one, is given as for int8."""
    if not x.quantization:
        return like(x, shape)
    if x.dtype == "int16":
        return tensor(shape, x.dtype, scale=scale / 256)
    return tensor(shape, x.dtype, scale=scale, zero=zero)


def _layer_norm(rng, x):
    mean = reduction(rng, "MEAN", x, [3], keep=True)
    squares = Layer("SQUARED_DIFFERENCE", (x, *mean.outputs), (_rescaled(x, x.shape, 0.1, -128),))
    variance = _rescaled(x, mean.outputs[0].shape, 0.02, -128)
    least = np.array(0.1 if x.dtype == "float32" else 5, x.dtype)
    least = replace(_rescaled(x, (), 0.02), data=least)
    padded, inverse = like(variance, variance.shape), _rescaled(x, variance.shape, 0.02, -128)
    return [
        mean,
        squares,
        Layer("MEAN", (*squares.outputs, constant([3])), (variance,), {"keep_dims": True}),
        Layer("ADD", (variance, least), (padded,)),
        Layer("RSQRT", (padded,), (inverse,)),
        Layer("MUL", (x, inverse), (_rescaled(x, x.shape, 0.04),)),
    ]


def _attention(rng, x):
    """Within each row."""
    shape = (*x.shape[:3], x.shape[2])
    scores, weights = _rescaled(x, shape, 0.2), _rescaled(x, shape, 2**-8, -128)
    weights = _rescaled(x, shape, 2**-7) if x.dtype == "int16" else weights
    return [
        Layer("BATCH_MATMUL", (x, x), (scores,), {"adj_y": True}),
        Layer("SOFTMAX", (scores,), (weights,), {"beta": 0.3}),
        Layer("BATCH_MATMUL", (weights, x), (like(x, x.shape),), {"adj_y": False}),
    ]


def _masked(rng, x):
    size, mask = like(x, x.shape), constant(random_array(rng, x.shape[2:], "bool"))
    layers = [Layer("ABS", (x,), (size,))]
    if x.dtype == "int8":  # a float near the other could fall on either side
        mask, level = tensor(x.shape, "bool"), replace(like(x, ()), data=np.array(20, x.dtype))
        layers.append(Layer("GREATER", (size, level), (mask,)))
    return [*layers, Layer("SELECT_V2", (mask, size, x), (like(x, x.shape),))]


def _shuffled(rng, x):
    """Pixels are spread out, their channels are reordered, and they are packed again."""
    _, rows, columns, _ = x.shape
    deep, order = conv(rng, x, 8, zero=0, gain=3), constant([1, 0])
    (y,), options = deep.outputs, {"block_size": 2}
    wide, mixed = (like(y, (1, 2 * rows, 2 * columns, 2)) for _ in range(2))
    return [
        deep,
        Layer("DEPTH_TO_SPACE", (y,), (wide,), options),
        Layer("GATHER", (wide, order), (mixed,), {"axis": 3}),
        Layer("SPACE_TO_DEPTH", (mixed,), (like(y, y.shape),), options),
    ]


def _mirrored(rng, x):
    amounts = np.array([[0, 0], *rng.integers(np.minimum(x.shape[1:3], 3), size=(2, 2)).T, [0, 0]])
    y = like(x, x.shape + amounts.sum(1))
    return [Layer("MIRROR_PAD", (x, constant(amounts, "int32")), (y,), {"mode": "REFLECT"})]


def _tripled(rng, x):
    other = Layer("ELU", (x,), (like(x, x.shape),))
    return [other, Layer("ADD_N", (x, *other.outputs, x), (_rescaled(x, x.shape, 0.1),))]


def _head(rng, x):
    flat = reshape(x, (1, x.size))
    heads = (
        [],
        [reduction(rng, "MEAN", x, [1, 2])],
        [flat, dense(rng, *flat.outputs, 5, zero=0, gain=3, per_channel=False)],
    )
    return heads[rng.integers(3)]


_BLOCKS = (
    *(_conv, _conv, _conv, _pool, _inverted_residual, _downsampling_residual, _excitation),
    *(_u, _pad, _crop, _activation, _regrid),
)
# What transformers and their kin add. TFLite Micro runs the first three in int16 too.
MORE_BLOCKS = _layer_norm, _attention, _masked, _shuffled, _mirrored, _tripled
