"""Ops that only move items. Each is a list of pieces, which are lowered to C or folded alike."""

from collections.abc import Callable, Mapping, Sequence
from itertools import takewhile
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from snugfit.embedded.kernel import Kernel, Read, Struct
from snugfit.embedded.kernels.checks import common_type, constant, require
from snugfit.embedded.kernels.folding import is_foldable
from snugfit.embedded.kernels.lines import AxisStep, Walk, domain_of, loops_of, nest_of, shared_axes
from snugfit.embedded.kernels.pixels import same_bytes
from snugfit.embedded.kernels.table import register_folding, register_kernel
from snugfit.embedded.network import Array, Layer, Tensor
from snugfit.graph.access import Shape

MOST_PIECES = 1024  # of an op that has one for each repeat, since each takes flash


class Piece(NamedTuple):
    """A box of a result, and where its items come from. It may cover an earlier piece."""

    source: Walk
    target: Walk
    counts: Shape

    @staticmethod
    def whole(source: Walk, result: Tensor) -> "Piece":
        return Piece(source, Walk.straight(result), result.shape)


Cutting = Callable[[Layer], list[Piece]]


def register_pieces(
    *ops: str, reads_input: bool = True, streamed: Callable[[Layer], Kernel | None] | None = None
) -> Callable[[Cutting], Cutting]:
    """Decorates a function that checks a layer, and covers all its outputs with pieces.

    `streamed` may give another kernel for a layer that has passed, if its pieces would not stream.
    """

    def register(cut: Cutting) -> Cutting:
        def checked(layer: Layer) -> list[Piece]:
            pieces = cut(layer)
            for source, target, _ in pieces:
                common_type(source.tensor, target.tensor, among=(target.tensor.dtype,))
            return [piece for piece in pieces if prod(piece.counts)]

        @register_kernel(*ops)
        def lower(layer: Layer) -> Kernel:
            pieces = checked(layer)
            return (streamed and streamed(layer)) or _kernel(pieces, layer.outputs)

        @register_folding(*ops)
        def fold(layer: Layer) -> list[Array] | None:
            if not is_foldable(layer, reads_input=reads_input):
                return None
            return _results(checked(layer), layer.outputs)

        return cut

    return register


def _kernel(pieces: Sequence[Piece], results: tuple[Tensor, ...]) -> Kernel:
    require(all(it.size for it in results), "it has an empty output")
    if len(pieces) == 1 and _changes_nothing(pieces[0]):
        return same_bytes(pieces[0].source.tensor, *results)

    def has_no_gaps(axis: int) -> bool:
        return all(it.target.moves[axis] == AxisStep(axis) for it in pieces)

    axes = list(takewhile(has_no_gaps, shared_axes(results)))
    outs = {tensor: at for at, tensor in enumerate(results)}
    ins: dict[Read, int] = {}
    constants: dict[str, Struct] = {}
    calls = []
    for at, (source, target, counts) in enumerate(pieces):
        nest, [(read, track)] = nest_of(counts, target, [source], axes)
        constants |= {f"track{at}": track, f"nest{at}": nest}
        source_at, target_at = ins.setdefault(read, len(ins)), outs[target.tensor]
        copy = "sf_copy_across" if _has_short_lines(nest) else "sf_copy"
        calls.append(f"{copy}($in{source_at}, $track{at}, $out{target_at}, $nest{at}, $part);")
    domain = domain_of(results[0], axes)
    return Kernel("\n".join(calls), tuple(ins), results, domain, constants, is_list=True)


def _has_short_lines(nest: Struct) -> bool:
    """Returns whether it has two loops and the outer is far longer, as for an image's colours."""
    fields: Mapping[str, Any] = nest.fields
    inner, outer, *_ = fields["counts"]
    return bool(fields["depth"] == 2 and 4 * inner <= outer * (fields["right"] - fields["left"]))


def _changes_nothing(piece: Piece) -> bool:
    source, target, counts = piece
    itemsize = target.tensor.itemsize
    is_in_order = all(it.steps == (itemsize, itemsize) for it in loops_of(counts, [source, target]))
    return is_in_order and source.tensor.size == target.tensor.size


def _results(pieces: Sequence[Piece], results: Sequence[Tensor]) -> list[Array]:
    made = {tensor: np.empty(tensor.shape, tensor.dtype) for tensor in results}
    for source, target, counts in pieces:
        items = _walked(constant(source.tensor, "input"), source, counts)
        _walked(made[target.tensor], target, counts)[...] = items
    return [made[tensor] for tensor in results]


def _walked(array: Array, walk: Walk, counts: Shape) -> Array:
    rest = array.ravel()[walk.offset() // array.itemsize :]
    return as_strided(rest, counts, [walk.step(axis) for axis in range(len(counts))])
