"""Random numbers as a hash of a seed and each element's index, which any tile can compute alone.

The hash has the increment and the multipliers of SplitMix64 (Steele, Lea and Flood, 2014).
"""

from math import prod, sqrt

import torch
from torch import Tensor

from snugfit.capture.rules.random_streams import FUSED, RandomOp
from snugfit.capture.tile_kernel import exact
from snugfit.graph.access import Box, Shape

BYTES = 16  # of workspace for each real number
_INCREMENT = 0x9E3779B97F4A7C15
_ROUNDS = (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)


def hashed(op: RandomOp, seed: Tensor, box: Box) -> Tensor:
    """Returns a box of the op's numbers. The axes of both are in the order of memory."""
    dtype, shape = op.layout.dtype, op.shape_in_memory
    if op.is_mask:
        kept = 1 - op.numbers[0] if op.method == FUSED else op.numbers[0]
        return _words(seed, box, shape) < min(int(kept * 2**64), 2**64 - 1) - 2**63
    if not dtype.is_complex:
        return _real(op.method, op.numbers, _words(seed, box, shape), dtype)
    first, second = op.numbers
    numbers = first, second / sqrt(2) if op.method == "normal" else second
    words = _words(seed, (*box, (0, 2)), (*shape, 2))
    return torch.view_as_complex(_real(op.method, numbers, words, dtype.to_real()))


def _real(method: str, numbers: tuple[float, ...], words: Tensor, dtype: torch.dtype) -> Tensor:
    bits = 53 if dtype is torch.float64 else 24
    words >>= 64 - bits
    centred = words.to(exact(dtype))
    if method == "normal":
        mean, deviation = numbers
        inside = centred.add_(0.5).mul_(2.0 ** (1 - bits))  # never -1 or 1
        return inside.erfinv_().mul_(deviation * sqrt(2)).add_(mean).to(dtype)
    low, high = numbers
    drawn = centred.add_(2.0 ** (bits - 1)).mul_((high - low) * 2.0**-bits).add_(low).to(dtype)
    return drawn.masked_fill_(drawn == high, low)  # by rounding


def _words(seed: Tensor, box: Box, shape: Shape) -> Tensor:
    words = seed
    for axis, extent in enumerate(box):
        step = signed(prod(shape[axis + 1 :]) * _INCREMENT)
        words = torch.add(words[..., None], torch.arange(*extent, device=seed.device), alpha=step)
    for shift, factor in _ROUNDS:
        words.bitwise_xor_(words >> shift).mul_(signed(factor))
    return words


def signed(number: int) -> int:
    """Returns the int64 with the same low 64 bits."""
    return (number + 2**63) % 2**64 - 2**63
