"""ADD_N and CUMSUM."""

from math import prod

from snugfit.embedded.kernel import Kernel, Read, Struct, grid_of
from snugfit.embedded.kernels.checks import (
    alike,
    common_type,
    is_plain,
    one_axis,
    operands,
    require,
    require_shape,
    scale_and_zero,
    suffix_of,
)
from snugfit.embedded.kernels.lines import domain_of, shared_axes
from snugfit.embedded.kernels.pixels import map_pixels
from snugfit.embedded.kernels.quantized import quantize_multiplier
from snugfit.embedded.kernels.table import register_kernel
from snugfit.embedded.network import Layer, Tensor

_TYPES = "int8", "int32", "float32"
_TERM_BYTES = 24  # of an `sf_in`, with a pointer of 64 bits


@register_kernel("ADD_N")
def add_n(layer: Layer) -> Kernel:
    terms, (x, y) = operands(layer, max(2, len(layer.inputs))), alike(layer, _TYPES)
    require(y.size, "its output is empty")
    common_type(*terms, among=_TYPES)
    for term in terms:
        require_shape(term, y.shape, "input")
        require(term.quantization == x.quantization, "its inputs need one scale and zero point")
    grid, count = grid_of(y), len(terms)
    lines = [f"sf_list_term($scratch, {at}, $in{at});" for at in range(count)]
    return Kernel(
        "\n".join([*lines, f"sf_add_n_{suffix_of(y)}($scratch, {count}, $out0, $part, $scales);"]),
        tuple(Read.pointwise(it, grid, itemwise=True) for it in terms),
        (y,),
        grid,
        {"scales": Struct("sf_total_scales", _scales(x, y))},
        scratch=count * _TERM_BYTES,
        flops=count * y.size,
        is_list=True,
    )


@register_kernel("CUMSUM")
def cumsum(layer: Layer) -> Kernel:
    x, y = alike(layer, _TYPES)
    axis = one_axis(operands(layer, 2)[1], x)
    fields = {
        "length": x.shape[axis],
        "inner": prod(x.shape[axis + 1 :]),
        "is_exclusive": int(bool(layer.options.get("exclusive"))),
        "is_reversed": int(bool(layer.options.get("reverse"))),
    }
    params = Struct("sf_cumsum_params", {**fields, "scales": [*_scales(x, y).values()]})
    grid = domain_of(x, [it for it in shared_axes([x]) if it < axis])
    return map_pixels(f"sf_cumsum_{suffix_of(x)}", x, y, params, grid=grid, itemwise=False)


def _scales(x: Tensor, y: Tensor) -> dict[str, int]:
    """Returns the fields of an `sf_total_scales`, in order."""
    require(x.dtype != "int32" or is_plain(x, y), "its int32 tensors are quantised")
    scales = map(scale_and_zero, (x, y)) if x.dtype == "int8" else [(1.0, 0)] * 2
    (x_scale, x_zero), (scale, zero) = scales
    multiplier, shift = quantize_multiplier(x_scale / (2**19 * scale))
    return {"x_zero": x_zero, "multiplier": multiplier, "shift": shift, "zero": zero}
