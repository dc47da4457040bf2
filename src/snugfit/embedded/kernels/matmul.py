"""BATCH_MATMUL, which walks its operands as a broadcast does."""

from dataclasses import replace

from snugfit.embedded.kernel import Kernel, Struct
from snugfit.embedded.kernels.checks import (
    REALS,
    common_type,
    operands,
    require,
    require_shape,
    require_symmetric,
    result,
    scale_and_zero,
    suffix_of,
)
from snugfit.embedded.kernels.lines import AxisStep, Walk, broadcast_shape, map_lines
from snugfit.embedded.kernels.quantized import quantize_multiplier
from snugfit.embedded.kernels.table import register_kernel
from snugfit.embedded.network import Layer, Tensor


@register_kernel("BATCH_MATMUL")
def batch_matmul(layer: Layer) -> Kernel:
    (a, b), y = operands(layer, 2), result(layer)
    common_type(a, b, y, among=REALS)
    require(min(len(a.shape), len(b.shape)) >= 2, "its inputs need at least 2 axes")
    adj_x, adj_y = (bool(layer.options.get(it)) for it in ("adj_x", "adj_y"))
    row_axis, column_axis = len(a.shape) - 2 + adj_x, len(b.shape) - 1 - adj_y
    rows, columns, depth = a.shape[row_axis], b.shape[column_axis], a.shape[-1 - adj_x]
    require(depth == b.shape[adj_y - 2], f"it cannot multiply {a.layout} by {b.layout}")
    require_shape(y, (*broadcast_shape(a.shape[:-2], b.shape[:-2]), rows, columns))

    def walk(x: Tensor, *moves: AxisStep | None) -> Walk:
        whole = Walk.broadcast(x, len(y.shape))
        return whole._replace(moves=(*whole.moves[:-2], *moves))

    walks = walk(a, AxisStep(row_axis), None), walk(b, None, AxisStep(column_axis))
    factor, zeros = (0, 0), (0, 0, 0)
    if y.dtype != "float32":
        require_symmetric(a, b, y)
        scales, zeros = zip(*map(scale_and_zero, (a, b, y)), strict=True)
        factor = quantize_multiplier(scales[0] * scales[1] / scales[2])
    x_step, item_step = rows if adj_x else 1, 1 if adj_y else columns
    dots = depth, x_step, zeros[0], item_step, b.shape[-1], zeros[1]
    fields = {"multiplier": factor[0], "shift": factor[1], "zero": zeros[2]}
    params = Struct("sf_matmul_params", {"dots": dots, **fields})
    kernel = map_lines(f"sf_matmul_{suffix_of(y)}", *walks, y, params, itemwise=False)
    return replace(kernel, flops=2 * depth * y.size)
