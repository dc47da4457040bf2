"""REDUCE_ALL and REDUCE_ANY, which are the least and the greatest of bools."""

from dataclasses import replace

from snugfit.embedded.kernel import Kernel
from snugfit.embedded.kernels.checks import common_type, operands, result
from snugfit.embedded.kernels.reductions import reduce
from snugfit.embedded.kernels.table import register_kernel
from snugfit.embedded.network import Layer, Quantization, Tensor

_EXTREMES = {"REDUCE_ALL": "REDUCE_MIN", "REDUCE_ANY": "REDUCE_MAX"}


@register_kernel(*_EXTREMES)
def quantifier(layer: Layer) -> Kernel:
    (x, axes), y = operands(layer, 2), result(layer)
    common_type(x, y, among=("bool",))
    source, target = (
        Tensor(it.name, it.shape, "int8", Quantization((1.0,), (0,))) for it in (x, y)
    )
    kernel = reduce(Layer(_EXTREMES[layer.op], (source, axes), (target,)))
    return replace(kernel, reads=(kernel.reads[0]._replace(tensor=x),), writes=(y,))
