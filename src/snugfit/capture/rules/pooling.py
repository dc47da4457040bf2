"""Pooling. The op itself runs on a tile as if that were a little image, which starts at a multiple
of the stride. It pads where it likes; the windows that it gets wrong by that are cropped off."""

from collections.abc import Sequence
from itertools import product
from math import inf, prod
from typing import Any

import torch
from torch import Tensor

from snugfit.capture.rules.boxes import channels_last, each, empty_as, refit, within
from snugfit.capture.rules.lowering import FIRST, Lowering, WholeError
from snugfit.capture.rules.reductions import keep_greater, rebased
from snugfit.capture.rules.table import rule
from snugfit.graph.access import Box, Span, Tile, extents, overlap, volume

_MOST_CELLS = 256  # of an adaptive max pool, which are taken one by one


class _Pool:
    def __init__(self, cut: Lowering) -> None:
        args, count = cut.args, 3 if "3d" in cut.name else 2
        self.shape = args.self.layout.shape
        self.lead = len(self.shape) - count
        self.is_max = cut.name.startswith("max")
        self._op = getattr(torch.ops.aten, cut.name.removesuffix("_backward")).default
        self._options = [cut.get(a.name) for a in self._op._schema.arguments[1:]]
        self._strides = each(args.stride or args.kernel_size, count)
        sizes = (each(s, count) for s in (args.kernel_size, cut.get("dilation", [1]), args.padding))
        self.forward: list[Any] = list(range(self.lead))  # spans from windows to the image
        self.inverse: list[Any] = list(range(self.lead))
        self.around: list[Any] = list(range(self.lead))  # from the image, by its windows, to itself
        for at, (stride, size, step, pad) in enumerate(
            zip(self._strides, *sizes, strict=True), self.lead
        ):
            reach = (size - 1) * step
            # Some kernels want a whole window of real data.
            before = -(-reach // stride) * stride if pad or args.ceil_mode else 0
            after = max(reach, stride - 1)
            self.forward.append(Span(at, stride, 1, -before, after))
            self.inverse.append(Span(at, 1, stride, pad - reach + stride - 1, pad))
            self.around.append(Span(at, 1, 1, pad - reach - before, pad + after))

    def run(self, part: Tensor, have: Box) -> tuple[Tensor, Tensor | None, Box]:
        """Also returns the box of the windows that the little image has."""
        returned = self._op(self.formatted(part), *self._options)
        pooled, indices = returned if self.is_max else (returned, None)
        firsts = [*(a for a, _ in have[: self.lead])]
        firsts += [a // s for (a, _), s in zip(have[self.lead :], self._strides, strict=True)]
        return pooled, indices, tuple((a, a + n) for a, n in zip(firsts, pooled.shape, strict=True))

    def formatted(self, part: Tensor) -> Tensor:
        return channels_last(part) if self.lead == 2 else part.contiguous()

    def image_of(self, windows: Box) -> Box:
        spans = zip(
            self.forward[self.lead :], windows[self.lead :], self.shape[self.lead :], strict=True
        )
        return (*windows[: self.lead], *(span.of(part, size) for span, part, size in spans))


_WINDOWS = "by windows, with a halo"


@rule("max_pool2d_with_indices max_pool3d_with_indices avg_pool2d avg_pool3d", _WINDOWS)
def pool(cut: Lowering) -> None:
    geometry, domain = _Pool(cut), cut.result.layout.shape

    def values(tile: Tile, part: Tensor) -> Tensor:
        pooled, _, have = geometry.run(part, tile.boxes[0])
        return refit(pooled, have, tile.box)

    def indices(tile: Tile, part: Tensor) -> Tensor:
        _, local, have = geometry.run(part, tile.boxes[0])
        assert local is not None
        lead = geometry.lead
        return rebased(refit(local, have, tile.box), tile.boxes[0][lead:], geometry.shape[lead:])

    workspace = 16 * cut.result.layout.numel
    for compute, result in zip((values, indices), cut.results, strict=False):
        operands, results = [(cut.args.self, geometry.forward)], [(result, range(len(domain)))]
        cut.tile(
            compute, domain, operands, results, workspace=workspace * (1 + (compute is indices))
        )


@rule(
    """max_pool2d_with_indices_backward max_pool3d_with_indices_backward avg_pool2d_backward
    avg_pool3d_backward""",
    _WINDOWS,
)
def unpool(cut: Lowering) -> None:
    """A maximum's indices are found again, which is faster than reading them back."""
    geometry, again = _Pool(cut), cut.again()

    def compute(tile: Tile, gradient: Tensor, source: Tensor | None = None) -> Tensor:
        if not gradient.numel():
            return empty_as(gradient, extents(tile.box)).zero_()
        have = geometry.image_of(tile.boxes[0])
        if source is None:
            source = empty_as(gradient, extents(have)).zero_()
        else:
            source = within(source, have, tile.boxes[1])
        source = geometry.formatted(source)
        _, indices, windows = geometry.run(source, have)
        gradient = geometry.formatted(refit(gradient, tile.boxes[0], windows))
        return refit(again(tile, gradient, source, indices), have, tile.box)  # type: ignore[arg-type]

    operands = [(cut.args.grad_output, geometry.inverse), (cut.args.self, geometry.around)]
    cut.tile(
        *(compute, geometry.shape, operands[: 1 + geometry.is_max]),
        [(cut.result, range(len(geometry.shape)))],
        gates=FIRST,
        workspace=20 * cut.args.grad_output.layout.numel + 2 * cut.result.nbytes,
    )


_MAXIMUM = f"a maximum over tiles, for up to {_MOST_CELLS} cells"


def _cells(cut: Lowering, pooled: Sequence[int]) -> tuple[int, list[int | None]]:
    lead = len(pooled) - (3 if "3d" in cut.name else 2)
    if prod(pooled[lead:]) > _MOST_CELLS:
        raise WholeError
    return lead, [axis if axis < lead else None for axis in range(len(pooled))]


@rule("adaptive_max_pool2d adaptive_max_pool3d", _MAXIMUM)
def adaptive_max(cut: Lowering) -> None:
    shape, pooled, again = cut.args.self.layout.shape, cut.result.layout.shape, cut.again()
    lead, kept = _cells(cut, pooled)

    def compute(tile: Tile, part: Tensor) -> tuple[Tensor, Tensor]:
        values = part.new_full((*part.shape[:lead], *pooled[lead:]), -inf)
        indices = torch.full_like(values, prod(shape[lead:]), dtype=torch.int64)
        for cell in product(*map(range, pooled[lead:])):
            sizes = zip(cell, shape[lead:], pooled[lead:], strict=True)
            window = (*tile.box[:lead], *((i * n // m, -(-(i + 1) * n // m)) for i, n, m in sizes))
            if volume(common := overlap(window, tile.box)):
                value, at = again(tile, within(part, common, tile.box), output_size=[1] * len(cell))
                values[..., *cell] = value.view(part.shape[:lead])
                indices[..., *cell] = rebased(at, common[lead:], shape[lead:]).view(
                    part.shape[:lead]
                )
        return values, indices

    operands, results = [(cut.args.self, range(len(shape)))], [(r, kept) for r in cut.results]
    cut.tile(compute, shape, operands, results, merge=keep_greater)


@rule("adaptive_max_pool2d_backward adaptive_max_pool3d_backward", _MAXIMUM)
def adaptive_max_backward(cut: Lowering) -> None:
    layout, gradient = cut.result.layout, cut.args.grad_output
    lead, kept = _cells(cut, gradient.layout.shape)

    def compute(tile: Tile, part: Tensor, indices: Tensor) -> Tensor:
        order = [0, *range(2, part.dim()), 1] if lead == 2 else list(range(part.dim()))
        result = torch.empty_permuted(
            extents(tile.box), order, dtype=part.dtype, device=part.device
        )
        places = [*torch.unravel_index(indices, layout.shape[lead:])]
        inside = torch.ones_like(indices, dtype=torch.bool)
        for place, (start, stop) in zip(places, tile.box[lead:], strict=True):
            inside &= (place >= start) & (place < stop)
        where = inside.nonzero(as_tuple=True)
        local = (
            place[where] - start for place, (start, _) in zip(places, tile.box[lead:], strict=True)
        )
        return result.zero_().index_put_((*where[:lead], *local), part[where], accumulate=True)

    operands = [(gradient, kept), (cut.args.indices, kept)]
    cut.tile(compute, layout.shape, operands, [(cut.result, range(len(kept)))], copies=False)
