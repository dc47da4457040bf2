"""The seeded programs that the tables of costs are fitted to: single layers, and short chains."""

from dataclasses import replace
from unittest.mock import patch

import more_layers
import numpy as np
import product_layers as products
import simple_layers
from product_layers import activations
from random_networks import random_network
from simple_layers import pick
from tflite_files import network, tensor

from snugfit.embedded.network import Layer
from snugfit.embedded.pipeline import run_passes
from snugfit.embedded.program import compile_network

WEIGHTS = [("int8", {})] * 6 + [("int16", {})] * 2 + [("float32", {})] * 2
WEIGHTS += [("int8", {"int4": True}), ("int16", {"int4": True})]
WEIGHTS += [("int8", {"gain": 200}), ("int16", {"gain": 200}), ("int16", {"bias_type": "int32"})]


def samples():
    rng = np.random.default_rng(0)
    for layer in *_filters(rng), *_reductions(rng), *_others(rng):
        model = replace(network([layer]), works_in_place=bool(rng.integers(2)))
        yield compile_network(model)
    for seed in range(60):
        model = run_passes(random_network(seed, pick(rng, ["int8", "int8", "float32"])))
        yield compile_network(model, "min" if seed % 3 == 0 else None)


def _channels(rng):
    return pick(rng, (1, 3, 4, 6, 8, 12, 16, 24, 32, 40, 64, 96))


def _image(rng, dtype, channels=None):
    size = rng.integers(3, 7), pick(rng, (1, 3, 4, 5, 8, 13, 20))
    return activations(rng, (1, *size, channels or _channels(rng)), dtype)


def _filters(rng):
    for dtype, more in WEIGHTS * 3:
        yield from (make(rng, dtype, **more) for make in products.RANDOM_FILTERS)
        taps, stride = (pick(rng, (3, 3, 5)),) * 2, (pick(rng, (1, 1, 2)),) * 2
        x = _image(rng, dtype, pick(rng, (1, 3, 8, 16, 32)))
        yield products.conv(rng, x, pick(rng, (4, 8, 16, 40)), taps, stride=stride, **more)
        yield products.conv(rng, _image(rng, dtype), _channels(rng), **more)
        yield products.conv(rng, _image(rng, dtype, 24), _channels(rng), (3, 3), **more)
        yield products.depthwise(rng, _image(rng, dtype), taps, stride=stride, **more)
        x = activations(rng, (1, pick(rng, (8, 40, 128, 300))), dtype)
        yield products.dense(rng, x, _channels(rng), **more)
    for depth, filters, vectors in (1300, 3, 1), (2000, 9, 2), (1500, 4, 5), (1200, 20, 1):
        yield products.dense(rng, activations(rng, (vectors, depth), "int16"), filters)
        x = activations(rng, (vectors, depth // 20), "int8")
        yield products.dense(rng, x, filters, per_channel=False, weight_zero=5)
        x = activations(rng, (vectors, depth * 15), "int16")
        yield products.dense(rng, x, 1 + filters % 4, int4=True)


def _reductions(rng):
    for dtype in ("int8", "int16", "float32") * 6:
        for op in "AVERAGE_POOL_2D", "MAX_POOL_2D":
            taps = (pick(rng, (2, 3)),) * 2
            yield products.pool(op, _image(rng, dtype), taps, stride=(2, 2), padding="SAME")
        for op in "MEAN", "REDUCE_MAX", "REDUCE_MIN":
            yield products.reduction(rng, op, _image(rng, dtype), pick(rng, ([1, 2], [3], [2])))
        yield from (products.random_pool(rng, dtype), products.random_reduction(rng, dtype))
        op, dtype = pick(rng, [("SUM", "int32"), ("REDUCE_PROD", "float32")])
        x = tensor(_image(rng, "float32").shape, dtype)
        yield products.reduction(rng, op, x, pick(rng, ([1, 2], [3])))


def _others(rng):
    kinds = [*(it for some in more_layers.MICRO.values() for it in some), *more_layers.LITERT]
    some_shape = simple_layers.some_shape

    def longer(rng, least=1, most=4):
        shape = some_shape(rng, least, most)
        return [*shape[:-1], pick(rng, (8, 12, 21, 32))] if shape else shape

    for shapes in some_shape, longer, longer:
        with patch.object(simple_layers, "some_shape", shapes):
            with patch.object(more_layers, "some_shape", shapes):
                yield from more_layers.layers_of(kinds, rng)
            yield from (it for make in simple_layers.FAMILIES.values() for it in make(rng))
    for dtype in ("int8", "int16", "float32") * 3:  # so small that they are all overhead
        shape = 1, int(rng.integers(1, 5))
        for op in "ADD", "MUL", "MAXIMUM":
            a, b, y = (activations(rng, shape, dtype) for _ in range(3))
            yield Layer(op, (a, b), (y,))
        yield more_layers.function("RSQRT", rng, dtype, shape)
        yield products.reduction(rng, "MEAN", activations(rng, (1, _channels(rng)), dtype), [1])
    for dtype in ("int8", "int8", "int16", "float32") * 6:
        yield from (products.random_binary(rng, dtype) for _ in range(4))
        yield more_layers.matmul(rng, dtype, [_channels(rng) for _ in range(3)], [(), ()])
        yield more_layers.lstm(rng, dtype, 1, int(rng.integers(1, 4)), *rng.integers(3, 40, 2))
        yield from (more_layers.svdf(rng, dtype), simple_layers.extreme(rng, "ARG_MAX", dtype))
