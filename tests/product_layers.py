"""Random convolutions, fully connected layers and reductions, scaled so that few results clip."""

from dataclasses import replace
from math import prod, sqrt

import numpy as np
from tflite_files import constant, network, random_array, tensor

from snugfit.embedded.network import Layer

ACTIVATIONS = "NONE", "RELU", "RELU6", "RELU_N1_TO_1"


def activations(rng, shape, dtype, scale=None, zero=None):
    if dtype == "float32":
        return tensor(shape)
    if dtype == "int16":
        return tensor(shape, dtype, scale=scale or rng.uniform(1e-4, 2e-4))
    if zero is None:
        zero = rng.choice([-128, 127, *rng.integers(-40, 40, 4)])
    return tensor(shape, dtype, scale=scale or rng.uniform(0.02, 0.05), zero=zero)


def conv(
    rng,
    x,
    filters,
    taps=(1, 1),
    *,
    groups=1,
    stride=(1, 1),
    dilation=(1, 1),
    padding="SAME",
    **more,
):
    size, options = _window(x, taps, stride, dilation, padding)
    shape = filters, *taps, x.shape[3] // groups
    return _product(rng, "CONV_2D", x, shape, (*size, filters), options, **more)


def depthwise(
    rng, x, taps, *, multiplier=1, stride=(1, 1), dilation=(1, 1), padding="SAME", **more
):
    size, options = _window(x, taps, stride, dilation, padding)
    filters, options = x.shape[3] * multiplier, {**options, "depth_multiplier": multiplier}
    shapes = (1, *taps, filters), (*size, filters)
    return _product(rng, "DEPTHWISE_CONV_2D", x, *shapes, options, axis=3, **more)


def transpose_conv(rng, x, filters, taps, *, stride, padding="SAME", spare=0, **more):
    """`spare` pixels, fewer than a stride, make another size of output that gives the input's."""
    size = [
        (n - 1) * step + (1 if padding == "SAME" else k) + spare % step
        for n, k, step in zip(x.shape[1:3], taps, stride, strict=True)
    ]
    options = {"padding": padding, "stride_h": stride[0], "stride_w": stride[1]}
    shapes = (filters, *taps, x.shape[3]), (x.shape[0], *size, filters)
    made = _product(rng, "TRANSPOSE_CONV", x, *shapes, options, **more)
    _, weights, *bias = made.inputs
    return Layer(made.op, (constant(shapes[1]), weights, x, *bias), made.outputs, made.options)


def dense(rng, x, filters, *, depth=None, keep=False, **more):
    depth = depth or x.shape[-1]
    shape = (*x.shape[:-1], filters) if keep else (x.size // depth, filters)
    options = {"keep_num_dims": keep}
    return _product(rng, "FULLY_CONNECTED", x, (filters, depth), shape, options, **more)


def pool(op, x, taps, *, stride=(1, 1), padding="VALID", activation="NONE"):
    size, _ = _window(x, taps, stride, (1, 1), padding)
    options = {"padding": padding, "stride_h": stride[0], "stride_w": stride[1]}
    options |= {"filter_height": taps[0], "filter_width": taps[1]}
    options |= {"fused_activation_function": activation}
    return Layer(op, (x,), (_like(x, (*size, x.shape[3])),), options)


def reduction(rng, op, x, axes, *, keep=False, rescales=False):
    gone = {axis % len(x.shape) for axis in np.ravel(axes)}
    shape = [1 if at in gone else n for at, n in enumerate(x.shape) if keep or at not in gone]
    output = _like(x, shape)
    if rescales and x.quantization:
        gain = sqrt(x.size / output.size) if op == "SUM" else 1
        output = activations(
            rng, shape, x.dtype, gain * x.quantization.scales[0] * rng.uniform(0.4, 2)
        )
    return Layer(op, (x, constant(axes, "int32")), (output,), {"keep_dims": keep})


def _like(x, shape):
    (scale,), (zero,), _ = x.quantization or ((None,), (0,), 0)
    return tensor(shape, x.dtype, scale=scale, zero=zero)


def _window(x, taps, stride, dilation, padding):
    reaches = [
        1 if padding == "SAME" else (k - 1) * d + 1 for k, d in zip(taps, dilation, strict=True)
    ]
    size = [(n - r) // step + 1 for n, r, step in zip(x.shape[1:3], reaches, stride, strict=True)]
    options = {"padding": padding, "stride_h": stride[0], "stride_w": stride[1]}
    options |= {"dilation_h_factor": dilation[0], "dilation_w_factor": dilation[1]}
    return (x.shape[0], *size), options


def _product(
    rng, op, x, shape, output_shape, options, *,
    axis=0, bias=True, per_channel=True, activation="NONE", weight_zero=0, gain=1, zero=None,
    int4=False, bias_type=None,
):  # fmt: skip
    count = shape[axis]
    spread = 1 / sqrt(prod(shape) // count)
    output = activations(rng, output_shape, x.dtype, zero=zero)
    weight_type = "float32" if x.dtype == "float32" else "int4" if int4 else "int8"
    weights = random_array(rng, shape, weight_type)
    if x.dtype == "float32":
        operands = constant(weights * np.float32(spread)), constant(random_array(rng, count))
    else:
        gain *= output.quantization.scales[0] / x.quantization.scales[0]
        scales = np.float32(
            rng.uniform(0.3, 1.2, count if per_channel else 1)
            * gain
            * spread
            / (9 if int4 else 150)
        )
        size = 2000 * (256 if x.dtype == "int16" else 1) / (16 if int4 else 1)
        bias_type = bias_type or ("int64" if x.dtype == "int16" else "int32")
        added = (rng.normal(0, size, count) / spread).astype(bias_type)
        operands = (
            constant(weights, weight_type, scale=scales, zero=weight_zero, axis=axis),
            constant(added, scale=scales * np.float32(x.quantization.scales[0])),
        )
    options = {**options, "fused_activation_function": activation}
    return Layer(op, (x, *operands[: 1 + bias]), (output,), options)


def _pair(rng, most):
    return tuple(rng.integers(1, most, 2, endpoint=True).tolist())


def _image(rng, dtype, channels, least=(1, 1)):
    """Some are one row or one column, and some are a batch."""
    size = [n + rng.choice([0, 0, 1, 2, 4, 7]) for n in least]
    return activations(rng, (rng.choice([1, 1, 1, 1, 2]), *size, channels), dtype)


def _sliding(rng, dtype, channels, most_dilation=3):
    taps, dilation, padding = (
        _pair(rng, 4),
        _pair(rng, most_dilation),
        rng.choice(["SAME", "VALID"]),
    )
    if rng.random() < 0.5:
        dilation = 1, 1
    reaches = [(k - 1) * d + 1 for k, d in zip(taps, dilation, strict=True)]
    x = _image(rng, dtype, channels, reaches if padding == "VALID" else (1, 1))
    return x, {"taps": taps, "stride": _pair(rng, 3), "dilation": dilation, "padding": str(padding)}


def _extras(rng):
    return {
        "bias": bool(rng.random() < 0.8),
        "per_channel": rng.random() < 0.7,
        "activation": str(rng.choice(["NONE", "NONE", *ACTIVATIONS])),
    }


def _count(rng):
    """On both sides of each width at which the kernels take channels."""
    return int(rng.choice([1, 2, 3, 4, 5, 7, 8, 10, 16, 19, 33, 38, 67]))


def random_conv(rng, dtype, **more):
    groups = int(rng.choice([1, 1, 1, 2, 3]))
    x, window = _sliding(rng, dtype, groups * _count(rng))
    return conv(rng, x, groups * _count(rng), groups=groups, **window, **_extras(rng) | more)


def random_depthwise(rng, dtype, **more):
    x, window = _sliding(rng, dtype, _count(rng))
    multiplier = int(rng.choice([1, 1, 1, 1, 2, 3, 8]))
    return depthwise(rng, x, multiplier=multiplier, **window, **_extras(rng) | more)


def random_transpose_conv(rng, dtype, **more):
    x, padding = _image(rng, dtype, _count(rng)), str(rng.choice(["SAME", "VALID"]))
    window = {"stride": _pair(rng, 3), "padding": padding, "spare": int(rng.integers(3))}
    return transpose_conv(rng, x, _count(rng), _pair(rng, 4), **window, **_extras(rng) | more)


def random_dense(rng, dtype, **more):
    outer = rng.integers(1, 5, rng.integers(1, 4)).tolist()
    x = activations(rng, (*outer, rng.choice([_count(rng), 130])), dtype)
    form = [{}, {"keep": True}, {"depth": x.size}, {"depth": prod(x.shape[-2:])}][rng.integers(4)]
    return dense(rng, x, _count(rng), **form, **_extras(rng) | more)


def random_pool(rng, dtype):
    x, window = _sliding(rng, dtype, _count(rng), most_dilation=1)
    del window["dilation"]
    if rng.random() < 0.3:  # one pixel of results
        window["stride"] = x.shape[1:3]
    op = str(rng.choice(["AVERAGE_POOL_2D", "MAX_POOL_2D"]))
    return pool(op, x, **window, activation=_extras(rng)["activation"])


def random_reduction(rng, dtype):
    shape = *rng.integers(1, 6, rng.integers(1, 4)).tolist(), _count(rng)
    rank = len(shape)
    axes = rng.integers(-rank, rank, rng.integers(1, rank + 1)).tolist()
    if rng.random() < 0.3:
        axes = list(range(rank - 1))
    extremes = ["REDUCE_MAX", "REDUCE_MIN"] * (dtype != "int16")  # which TFLite Micro lacks
    op = str(rng.choice(["MEAN", "MEAN", "MEAN", "SUM", *extremes]))
    options = {"keep": bool(rng.integers(2)), "rescales": "REDUCE" not in op and rng.random() < 0.6}
    return reduction(rng, op, activations(rng, shape, dtype), axes, **options)


def random_binary(rng, dtype):
    op = str(rng.choice(["ADD", "ADD", "SUB", "MUL", "MAXIMUM", "MINIMUM", "PRELU"]))
    a = _image(rng, dtype, _count(rng))
    shape = [a.shape, a.shape, a.shape[-1:], (*a.shape[:-1], 1), (1,)][rng.integers(5)]
    if op in ("MAXIMUM", "MINIMUM"):
        return Layer(op, (a, _like(a, shape)), (_like(a, a.shape),))
    b = activations(rng, shape, "int8" if (op, dtype) == ("PRELU", "int16") else dtype)
    gain = 1.5 if op in ("ADD", "SUB") else 4
    y = activations(rng, a.shape, dtype, a.quantization and gain * a.quantization.scales[0])
    if op == "PRELU":
        return Layer(op, (a, b), (y,))
    options = {"fused_activation_function": _extras(rng)["activation"]}
    return Layer(op, (a, b) if rng.random() < 0.7 else (b, a), (y,), options)


RANDOM_FILTERS = random_conv, random_depthwise, random_transpose_conv, random_dense
RANDOM_LAYERS = *RANDOM_FILTERS, random_pool, random_reduction, random_binary


def other_weights(rng, dtype):
    """Filters with int4 weights, and for int16 with a bias of 32 bits."""
    layers = [make(rng, dtype, int4=True) for make in RANDOM_FILTERS * 2]
    if dtype == "int16":
        layers += [make(rng, dtype, bias=True, bias_type="int32") for make in RANDOM_FILTERS]
    return layers


def widened(model):
    """The same model in types that TFLite Micro takes. It has int4 for only some layers, and it
    misreads a bias of 32 bits for int16 where it always sums in 64."""

    def operand(layer, it):
        is_bias = it.dtype == "int32" and it.quantization and layer.outputs[0].dtype == "int16"
        if is_bias and layer.op in ("DEPTHWISE_CONV_2D", "TRANSPOSE_CONV"):
            return replace(it, dtype="int64")
        return replace(it, is_int4=False) if it.is_int4 else it

    layers = [replace(it, inputs=tuple(operand(it, x) for x in it.inputs)) for it in model.layers]
    return network(layers, model.inputs, model.outputs)


def corner_cases(rng, dtype):
    """What random layers seldom are."""

    def x(*shape):
        return activations(rng, shape, dtype)

    layers = [
        conv(rng, x(1, 2, 2, 3), 5, (2, 2), dilation=(3, 3)),  # some windows meet only padding
        conv(rng, x(1, 3, 3, 9), 70, (2, 3)),  # one chunk serves three blocks of filters
        depthwise(rng, x(1, 2, 2, 6), (2, 2), dilation=(3, 3)),
        depthwise(rng, x(1, 6, 7, 37), (5, 5), activation="RELU_N1_TO_1"),  # several lists of taps
        depthwise(rng, x(1, 9, 8, 1), (6, 4), multiplier=8, stride=(2, 2)),
        transpose_conv(rng, x(1, 3, 2, 5), 3, (1, 2), stride=(3, 3)),  # some results have no taps
        dense(rng, x(1, 5, 3, 7), 37, depth=105),
        dense(rng, x(1, 9, 1), 1, depth=9),
        pool("AVERAGE_POOL_2D", x(1, 5, 7, 18), (4, 4), stride=(4, 4)),  # it leaves pixels out
        pool("AVERAGE_POOL_2D", x(1, 3, 3, 2), (7, 7), stride=(3, 3), padding="SAME"),
        reduction(rng, "MEAN", x(1, 4, 5, 19), [2, 1], keep=True),
        reduction(rng, "MEAN", x(1, 4, 5, 3), 1, rescales=True),
        reduction(rng, "MEAN", x(2, 3, 4, 5), [0, 2], rescales=True),
        reduction(rng, "REDUCE_MAX", x(2, 3, 2, 3, 2), [0, 2, 4]),
    ]
    if dtype != "float32":
        layers += [
            conv(rng, x(1, 4, 19, 9), 7, (3, 3)),  # many pixels to a tile, and runs at odd items
            conv(rng, x(1, 3, 11, 24), 18, (2, 3), stride=(1, 2), padding="VALID"),  # no scratch
            conv(rng, x(1, 2, 13, 3), 6, gain=150),  # its totals grow, so most results clip
            conv(rng, x(1, 2, 2, 21), 5, (2, 2), dilation=(3, 3)),  # a bias for no taps at all
            conv(rng, x(2, 3, 4, 17), 35, (5, 6)),  # windows are clipped at both ends
            conv(rng, x(1, 5, 12, 42), 6, (3, 3), groups=2, stride=(2, 3)),
            conv(rng, x(1, 1, 9, 30), 5, (1, 3), dilation=(1, 2)),
            transpose_conv(rng, x(1, 3, 9, 21), 5, (3, 4), stride=(2, 2)),
            depthwise(rng, x(1, 3, 14, 83), (3, 3), stride=(1, 2)),
            pool("MAX_POOL_2D", x(1, 3, 41, 7), (3, 3), stride=(2, 2), padding="SAME"),
            pool("MAX_POOL_2D", x(1, 2, 3, 270), (2, 2), activation="RELU6"),
        ]
    if dtype == "int16":  # sums that need 64 bits
        layers += [
            dense(rng, x(3, 1201), 19),
            dense(rng, x(1, 3, 700), 35, depth=2100),
            conv(rng, x(1, 3, 5, 150), 5, (3, 3)),
            dense(rng, x(2, 18000), 3, int4=True),
        ]
    if dtype == "int8":
        layers += [
            dense(rng, x(2, 70), 9, per_channel=False, weight_zero=-77),
            dense(rng, x(1, 3, 30), 6, depth=90, per_channel=False, weight_zero=127),
            _with_factors(
                depthwise(rng, x(1, 9, 9, 6), (1, 1), zero=0), [0, 1e-12, 0.3, 0.6, 1, 2.5]
            ),
            _with_factors(conv(rng, x(1, 9, 9, 1), 6, zero=0), [0, 1e-12, 0.25, 0.125, 0.4, 0.01]),
        ]
    return layers


def _with_factors(layer, factors):
    """Its weights are 1, and its filters rescale by these. The first two have the largest bias."""
    (x, weights, _), (y,) = layer.inputs, layer.outputs
    x, y = (tensor(it.shape, "int8", scale=1) for it in (x, y))
    weights = constant(np.ones_like(weights.data), scale=factors, axis=weights.quantization.axis)
    bias = constant([2**31 - 200, 200 - 2**31, 0, 1, 2, 3], scale=factors)
    return Layer(layer.op, (x, weights, bias), (y,), layer.options)
