"""Random layers of functions, comparisons, lookups, matrix products and ops with state.

A maker takes a generator and a type. `MICRO` and `LITERT` have the types that each of those runs.
"""

from dataclasses import replace
from functools import partial

import numpy as np
import product_layers
import simple_layers as some
from simple_layers import either_end, maker, pick, some_scale, some_shape
from tflite_files import constant, random_array, state, tensor

from snugfit.embedded.network import Layer

F32, S8, S16, S32, S64, BOOL = "float32", "int8", "int16", "int32", "int64", "bool"
REALS = F32, S8, S16
COMPARISONS = "EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL"


def scaled(rng, shape, dtype, around=0.05, spread=2, **fields):
    """`around` is a scale for int8. One for int16 is 256 times as fine."""
    options = some_scale(rng, dtype, around / 256 ** (dtype == S16), spread)
    return tensor(shape, dtype, **(options if dtype in (S8, S16) else {}) | fields)


def inputs_for(rng, model):
    """Random inputs on which the oracles do not stop. A tensor's name can say what it has to be."""
    arrays = []
    for it in model.inputs:
        array = random_array(rng, it.shape, it.dtype)
        zero = it.quantization.zero_points[0] if it.quantization else 0
        match it.name.split():
            case ["positive"]:
                array = np.abs(array) if it.dtype == F32 else np.where(array < zero, zero, array)
            case ["nonzero"]:
                array = array >> 20 if it.dtype == S32 else array
                array = np.where(array == zero, zero + 1 - 2 * (zero > 0), array)
            case ["large"] if it.quantization:
                is_small = np.abs(array.astype(int) - zero) < 16 * it.itemsize**8
                array = np.where(is_small, np.iinfo(it.dtype).max ^ -int(zero > 0), array)
            case ["few"]:
                array = rng.integers(-2, 3, it.shape)
            case ["mostly", truth]:
                array = (rng.random(it.shape) < 0.9) == (truth == "true")
            case ["wide"]:
                array = array * 100 if it.dtype == F32 else array
            case ["below", *sizes]:
                array = rng.integers(0, list(map(int, sizes)), it.shape or None)
        arrays.append(np.asarray(array, it.dtype).reshape(it.shape))
    return arrays


def function(op, rng, dtype, shape=None, **options):
    shape = shape or some_shape(rng)
    name = "positive" if op in ("SQRT", "RSQRT", "LOG") else ""
    x = scaled(rng, shape, dtype, 0.02, name=name)
    y = scaled(rng, shape, dtype, 0.1 if op == "EXP" else 0.02)
    if dtype == S16 and op in ("TANH", "LOGISTIC"):
        x, y = scaled(rng, shape, dtype, 0.08), tensor(shape, dtype, scale=2**-15)
    options |= {"alpha": rng.uniform(-0.5, 1.5)} if op == "LEAKY_RELU" else {}
    return Layer(op, (x,), (y,), options)


def along_last_axis(op, rng, dtype, shape=None):
    shape = shape or [*some_shape(rng)[:-1], pick(rng, (1, 2, 10, 100))]
    fixed = {"SOFTMAX": (2**-15, 0), "LOG_SOFTMAX": (1 / 16, 127), "L2_NORMALIZATION": (2**-7, 0)}
    scale = {} if dtype == F32 else dict(zip(("scale", "zero"), fixed[op], strict=True))
    options = {
        "SOFTMAX": {"beta": pick(rng, (1.0, rng.uniform(0.05, 5)))},
        "L2_NORMALIZATION": {"fused_activation_function": "NONE"},
    }
    x, y = scaled(rng, shape, dtype, spread=4), tensor(shape, dtype, **scale)
    return Layer(op, (x,), (y,), options.get(op, {}))


def cast(target, rng, dtype):
    shape = some_shape(rng)
    return Layer("CAST", (tensor(shape, dtype, name="wide"),), (tensor(shape, target),))


def _broadcasting(rng, count, shape=None):
    shape = shape or some_shape(rng)
    thinned = ([n if rng.random() < 0.6 else 1 for n in shape] for _ in range(count))
    return [pick(rng, (shape, shape, shape[-1:], it, it)) for it in thinned]


def pairwise(op, rng, dtype, shapes=None):
    shapes = shapes or ([some_shape(rng)] * 2 if op == "ATAN2" else _broadcasting(rng, 2))
    # TFLite Micro shifts by more than 31 bits for a tiny quantised quotient.
    names = [
        {"POW": "positive", "DIV": "large"}.get(op, ""),
        "nonzero" * ("DIV" in op or "MOD" in op),
    ]
    is_test = op in COMPARISONS or "LOGICAL" in op
    names = ["few"] * 2 if is_test and dtype in (F32, S32, S64) else names
    a, b = (scaled(rng, it, dtype, spread=1, name=n) for it, n in zip(shapes, names, strict=True))
    if is_test and dtype == S16:  # LiteRT compares what is stored
        b = replace(b, quantization=a.quantization)
    around = 0.015 if op == "DIV" else 0.5
    y = scaled(rng, np.broadcast_shapes(*shapes), BOOL if is_test else dtype, around, 1)
    options = {"fused_activation_function": pick(rng, (*some.FUSED, "NONE", "NONE"))}
    return Layer(op, (a, b), (y,), options if op == "DIV" else {})


def select(op, rng, dtype):
    make, shapes = maker(rng, dtype), _broadcasting(rng, 3)
    if op == "SELECT":
        shapes = [pick(rng, (shape := some_shape(rng), shape[:1])), shape, shape]
    y = make(np.broadcast_shapes(*shapes[op == "SELECT" :]))
    return Layer(op, (tensor(shapes[0], BOOL), make(shapes[1]), make(shapes[2])), (y,))


def add_n(rng, dtype):
    make, shape = maker(rng, dtype), some_shape(rng)
    terms = tuple(make(shape) for _ in range(pick(rng, (2, 3, 7))))
    around = 4 * terms[0].quantization.scales[0] if dtype == S8 else 1
    return Layer("ADD_N", terms, (scaled(rng, shape, dtype, around, 1),))


def cumsum(rng, dtype):
    x = scaled(rng, some_shape(rng), dtype)
    axis = constant(either_end(rng, rng.integers(len(x.shape)), len(x.shape)))
    options = {it: bool(rng.integers(2)) for it in ("exclusive", "reverse")}
    return Layer("CUMSUM", (x, axis), (scaled(rng, x.shape, dtype, 0.2),), options)


def top(rng, dtype):
    make, shape = maker(rng, dtype), [*some_shape(rng)[:-1], pick(rng, (3, 10, 100))]
    kept = [*shape[:-1], pick(rng, (1, 3))]
    return Layer("TOPK_V2", (make(shape), constant(kept[-1])), (make(kept), tensor(kept, S32)))


def quantifier(op, rng, dtype):
    x = tensor(some_shape(rng, 2), dtype, name=f"mostly {str(op == 'REDUCE_ALL').lower()}")
    axes = rng.choice(len(x.shape), rng.integers(1, 3), replace=False).tolist()
    y = tensor(np.delete(x.shape, axes), dtype)
    return Layer(op, (x, constant(axes)), (y,), {"keep_dims": False})


def reduction(op, rng, dtype):
    x = tensor(some_shape(rng, 2), dtype, name="few" * (dtype == S32))
    return product_layers.reduction(rng, op, x, [int(rng.integers(len(x.shape)))])


def l2_pool(rng, dtype):
    sizes, taps, strides = rng.integers(4, 9, 2), rng.integers(1, 4, 2), rng.integers(1, 3, 2)
    padding = pick(rng, ("SAME", "VALID"))
    results = (sizes + strides - (1 if padding == "SAME" else taps)) // strides
    names = "filter_height", "filter_width", "stride_h", "stride_w"
    options = dict(zip(names, [*taps.tolist(), *strides.tolist()], strict=True))
    options |= {"padding": padding, "fused_activation_function": pick(rng, some.FUSED)}
    x, y = (tensor([1, *it, 3], dtype) for it in (sizes, results))
    return Layer("L2_POOL_2D", (x,), (y,), options)


def _indices(rng, shape, sizes, dtype=S32):
    if rng.random() < 0.25:
        return constant(np.reshape(rng.integers(0, sizes, shape or None), shape), dtype)
    return tensor(shape, dtype, name=f"below {' '.join(map(str, sizes))}")


def gather(rng, dtype, index_type=S32):
    make, shape = maker(rng, dtype), some_shape(rng)
    axis = int(rng.integers(len(shape)))
    batch_dims = pick(rng, (0, int(rng.integers(axis + 1))))
    listed = pick(rng, ([3], [2, 3], [1, 5], [] if len(shape) > 1 else [1]))
    indices = _indices(rng, [*shape[:batch_dims], *listed], shape[axis : axis + 1], index_type)
    y = make([*shape[:axis], *listed, *shape[axis + 1 :]])
    options = {"axis": either_end(rng, axis, len(shape)), "batch_dims": batch_dims}
    return Layer("GATHER", (make(shape), indices), (y,), options)


def gather_nd(rng, dtype):
    make, shape, listed = maker(rng, dtype), some_shape(rng), pick(rng, ([4], [2, 3]))
    depth = int(rng.integers(len(shape))) + 1
    inputs = make(shape), _indices(rng, [*listed, depth], shape[:depth])
    return Layer("GATHER_ND", inputs, (make([*listed, *shape[depth:]]),))


def embedding(rng, dtype, result_type=None):
    scale, shape = {"scale": 0.02} if dtype == S8 else {}, [9, *pick(rng, ([8], [2, 3]))]
    table = constant(random_array(rng, shape, dtype), **scale)
    y = tensor([5, *shape[1:]], result_type or dtype, **({} if result_type else scale))
    return Layer("EMBEDDING_LOOKUP", (tensor([5], S32, name="below 9"), table), (y,))


def update_slice(rng, dtype):
    make, shape = maker(rng, dtype), some_shape(rng)
    inputs = make(shape), make(rng.integers(shape) + 1), tensor([len(shape)], S32, name="few")
    return Layer("DYNAMIC_UPDATE_SLICE", inputs, (make(shape),))


def broadcast_args(rng, dtype):
    inputs = constant([1, 3, 1], dtype), constant([4, 5, 1, int(rng.integers(1, 9))], dtype)
    return Layer("BROADCAST_ARGS", inputs, (tensor([4], dtype),))


def broadcast_to(rng, dtype):
    make, shape = maker(rng, dtype), some_shape(rng)
    x = make(*_broadcasting(rng, 1, shape))
    return Layer("BROADCAST_TO", (x, constant(shape)), (make(shape),))


def tile(rng, dtype):
    make, shape = maker(rng, dtype), some_shape(rng)
    times = [pick(rng, (1, 1, 2, 3)) for _ in shape]
    return Layer("TILE", (make(shape), constant(times)), (make(np.multiply(shape, times)),))


def reverse(rng, dtype):
    make, shape = maker(rng, dtype), some_shape(rng)
    first = int(rng.integers(len(shape)))
    axes = [*range(first, rng.integers(first, len(shape)) + 1)]
    return Layer("REVERSE_V2", (make(shape), constant(axes)), (make(shape),))


def mirror_pad(rng, dtype):
    make, shape, mode = maker(rng, dtype), some_shape(rng), pick(rng, ("REFLECT", "SYMMETRIC"))
    widths = rng.integers(np.minimum(shape, 3) + (mode == "SYMMETRIC"), size=(2, len(shape))).T
    widths[[0, -1]] *= len(shape) < 3 or rng.random() < 0.3
    inputs = make(shape), constant(widths, S32)
    return Layer("MIRROR_PAD", inputs, (make(shape + widths.sum(1)),), {"mode": mode})


def depth_blocks(op, rng, dtype):
    make, side, batch = maker(rng, dtype), pick(rng, (2, 2, 3)), pick(rng, (1, 1, 2))
    height, width, depth = rng.integers(1, 5, 3)
    wide = make([batch, height * side, width * side, depth])
    deep = make([batch, height, width, depth * side**2])
    x, y = (wide, deep) if op == "SPACE_TO_DEPTH" else (deep, wide)
    return Layer(op, (x,), (y,), {"block_size": side})


def batch_blocks(op, rng, dtype, has_margins=True):
    make, count, batch = maker(rng, dtype), pick(rng, (1, 2, 2)), pick(rng, (1, 1, 2))
    block, blocks = rng.integers(1, 4, count), rng.integers(3, 6, count)
    widths = rng.integers(block + 1, size=(2, count)).T * has_margins
    spread = make([batch, *(block * blocks - widths.sum(1)), 3])
    batched = make([batch * block.prod(), *blocks, 3])
    x, y = (spread, batched) if op == "SPACE_TO_BATCH_ND" else (batched, spread)
    return Layer(op, (x, constant(block, S32), constant(widths, S32)), (y,))


def matmul(rng, dtype, sizes=None, batches=None, adjoints=None):
    rows, depth, columns = sizes or [pick(rng, it) for it in ((1, 3, 6), *[(1, 7, 12, 70)] * 2)]
    adj_x, adj_y = adjoints or (rng.random() < 0.3, rng.random() < 0.5)
    # TFLite Micro mistakes a broadcast along the last batch axis if the left side is adjoint.
    shared = [([], []), ([3], [3]), ([1, 2], [1, 2]), ([2, 1], [1, 3]), ([1], [2])]
    batches = batches or pick(rng, shared + [([3], []), ([2, 3], [2, 1])] * (not adj_x))
    a = scaled(rng, [*batches[0], *(rows, depth)[:: 1 - 2 * adj_x]], dtype)
    b = scaled(rng, [*batches[1], *(depth, columns)[:: 1 - 2 * adj_y]], dtype)
    y = tensor([*np.broadcast_shapes(*batches), rows, columns], dtype)
    if dtype != F32:
        product = a.quantization.scales[0] * b.quantization.scales[0] * depth**0.5
        y = scaled(rng, y.shape, dtype, product * (300 if dtype == S8 else 2**23), 1)
    return Layer("BATCH_MATMUL", (a, b), (y,), {"adj_x": adj_x, "adj_y": adj_y})


def svdf(rng, dtype):
    """`dtype` is that of its state."""
    batch, rank, memory = pick(rng, (1, 1, 2)), pick(rng, (1, 2, 3)), pick(rng, (1, 3, 8))
    units, depth = pick(rng, (3, 16, 37)), pick(rng, (5, 16, 70))
    kind, finer = (F32, 0) if dtype == F32 else (S8, 256 ** (dtype == S16))

    def scale(value, zero=0):
        return {"scale": value, "zero": zero * int(rng.integers(-40, 40))} if finer else {}

    def weights(shape, dtype, size):
        data = random_array(rng, shape, dtype)
        data = data * size if dtype == F32 else data >> 4 * (dtype == S16)
        return constant(data, dtype, **scale(size / 64 / (finer or 1) ** (dtype == S16)))

    x, filters = tensor([batch, depth], kind, **scale(0.02, 1)), units * rank
    features = weights([filters, depth], kind, depth**-0.5)
    times = weights([filters, memory], dtype, 16 ** (dtype == S16) * (rank * memory) ** -0.5)
    kept = state([batch, filters * memory], dtype, **scale(0.04 / (finer or 1), dtype == S8))
    bias = constant(random_array(rng, units))
    if finer:
        step = kept.quantization.scales[0] * times.quantization.scales[0]
        bias = constant(bias.data / step, S32, scale=step)
    y = tensor([batch, units], kind, **scale(0.05, 1))
    options = {"rank": rank, "fused_activation_function": pick(rng, some.FUSED)}
    return Layer("SVDF", (x, features, times, bias, kept), (y, kept), options)


def lstm(rng, dtype, batch=1, steps=5, depth=3, units=4, cell_bits=12, gain=1, **options):
    """With a `gain` of 1, the gates are mostly where their curves are steep."""
    finer = {F32: 0, S8: 1, S16: 256}[dtype]

    def scale(value):
        zero = rng.integers(-40, 40) * (dtype == S8)
        return {"scale": value / finer * rng.uniform(0.8, 1.2), "zero": zero} if finer else {}

    def weights(count):
        data, size = random_array(rng, (units, count), S8 if finer else F32), gain / count**0.5
        if finer:
            return constant(data, scale=size * rng.uniform(0.01, 0.03))
        return constant(data * size, dtype)

    def bias():
        if finer:
            data = rng.integers(-5000, 5000, units) * finer
            return constant(data, S32 if dtype == S8 else S64, scale=1e-4 / finer)
        return constant(random_array(rng, units))

    outer = (steps, batch) if options.get("time_major") else (batch, steps)
    x, shown = tensor((*outer, depth), dtype, **scale(1 / 64)), scale(1 / 128)
    hidden, y = state((batch, units), dtype, **shown), tensor((*outer, units), dtype, **shown)
    cell = state(hidden.shape, S16, scale=2**-cell_bits) if finer else state(hidden.shape)
    matrices = [weights(count) for count in (depth, units) for _ in range(4)]
    biases = [bias() for _ in range(4)]
    inputs = x, *matrices, *[None] * 3, *biases, None, None, hidden, cell, *[None] * 4
    options = {"fused_activation_function": "TANH", **options}
    return Layer("UNIDIRECTIONAL_SEQUENCE_LSTM", inputs, (y, hidden, cell), options)


def _of(make, ops, *dtypes):
    return [(partial(make, op), dtype) for op in ops.split() for dtype in dtypes]


def _each(makers, *dtypes):
    return [(make, dtype) for make in makers for dtype in dtypes]


def _moving(*kinds):
    return [lambda rng, dtype, kind=kind: kind(rng, maker(rng, dtype)) for kind in kinds]


def _resize(op):
    return lambda rng, dtype: some.resize(rng, op, dtype, *pick(rng, [(0, 0), (0, 1), (1, 0)]))


# By family, each maker with a type.
MICRO = {
    "functions": [
        *_of(function, "NEG FLOOR CEIL ROUND SQUARE SQRT EXP LOG SIN COS", F32),
        *_of(function, "ABS RSQRT", *REALS),
        *_of(function, "ELU", F32, S8),
        *_of(function, "RELU RELU6 LEAKY_RELU LOGISTIC TANH", S16),
        *_of(function, "LOGICAL_NOT", BOOL),
        *_of(cast, "int8 int32 bool", F32),
        *_of(cast, "float32 int8 uint32 bool", S32),
        *_of(cast, "float32 int16", S8, BOOL),
    ],
    "pairs": [
        *_of(pairwise, "DIV", F32, S8, S32),
        *_of(pairwise, "FLOOR_DIV FLOOR_MOD", F32),
        *_of(pairwise, "SQUARED_DIFFERENCE", *REALS, S32),
        *_of(pairwise, " ".join(COMPARISONS), F32, S8),
        *_of(pairwise, "GREATER", S32, S64),
        *_of(pairwise, "EQUAL NOT_EQUAL LOGICAL_AND LOGICAL_OR", BOOL),
    ],
    "totals": [
        *_of(along_last_axis, "LOG_SOFTMAX L2_NORMALIZATION", F32, S8),
        *_of(along_last_axis, "SOFTMAX", S16),
        *_of(quantifier, "REDUCE_ALL", BOOL),
        *_each([add_n, cumsum], F32, S8),
        (l2_pool, F32),
    ],
    "lookups": [
        *_each([gather, gather, gather_nd, embedding], F32, S8),
        *_of(select, "SELECT_V2", *REALS),
        *_each([update_slice], *REALS),
        (partial(embedding, result_type=F32), S8),
        (broadcast_args, S32),
    ],
    "moves": [
        *_each([broadcast_to, reverse, mirror_pad, mirror_pad], F32, S8),
        *_of(depth_blocks, "SPACE_TO_DEPTH DEPTH_TO_SPACE", F32, S8),
        # TFLite Micro pads with a value that it never sets, so padding is checked against LiteRT.
        *_of(partial(batch_blocks, has_margins=False), "SPACE_TO_BATCH_ND", F32, S8),
        *_of(batch_blocks, "BATCH_TO_SPACE_ND", F32, S8),
        *_each(_moving(some.pad, some.concatenation, some.transpose, some.strided_slice), S16),
        (_resize("RESIZE_NEAREST_NEIGHBOR"), S16),
    ],
    "matrices": [*_each([matmul, svdf, lstm], *REALS), *_each([matmul] * 3, S8)],
}
LITERT = [
    *_of(function, "GELU", *REALS),
    *_of(partial(function, approximate=True), "GELU", *REALS),
    *_of(function, "EXP LOG SQRT", S8, S16),
    *_of(function, "SIGN", F32, S32),
    *_of(function, "ABS NEG", S32),
    *_of(cast, "int64 uint8", F32, S32),
    *_of(cast, "float32 int32", S64),
    *_of(pairwise, "POW ATAN2", F32),
    *_of(pairwise, "FLOOR_DIV FLOOR_MOD", S32),
    *_of(pairwise, "DIV LESS GREATER", S16),
    *_of(select, "SELECT", F32, S8),
    *_of(select, "SELECT_V2", S64, BOOL),
    *_of(quantifier, "REDUCE_ANY", BOOL),
    *_of(reduction, "REDUCE_PROD", F32),
    *_of(reduction, "SUM", S32),
    *_each([add_n, cumsum], S32),
    *_each([top], *REALS),
    *_each([partial(gather, index_type=S64), tile], F32, S16),
    *_of(batch_blocks, "SPACE_TO_BATCH_ND", *REALS),
    (_resize("RESIZE_BILINEAR"), S16),
]


def layers_of(kinds, rng):
    return [make(rng, dtype) for make, dtype in kinds]
