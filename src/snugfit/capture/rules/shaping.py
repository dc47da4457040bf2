"""Ops that only move elements. Views need no rule: they are read from their strides."""

from typing import Any

from torch import Tensor

from snugfit.capture.rules.boxes import empty_as, refit, shifted
from snugfit.capture.rules.lowering import FIRST, Lowering, WholeError, reshaped
from snugfit.capture.rules.table import rule
from snugfit.capture.values import Ref, Value
from snugfit.graph.access import Span, Tile, extents

_PLACED = "each tile takes the parts of its operands that fall in it"


@rule("cat stack", _PLACED, takes_empty=True)
def cat(cut: Lowering) -> None:
    shape, refs = cut.result.layout.shape, [ref for ref in cut.refs if ref.layout.numel]
    dim = cut.args.dim % len(shape)
    if cut.name == "stack":
        refs = [reshaped(ref, (*shape[:dim], 1, *shape[dim + 1 :])) for ref in refs]
    concatenate(cut, refs, dim, cut.result)


def concatenate(cut: Lowering, refs: list[Ref], dim: int, joined: Value) -> None:
    domain = joined.layout.shape
    operands, start, everywhere = [], 0, range(len(domain))
    for ref in refs:
        operands.append((ref, [shifted(a, start) if a == dim else a for a in everywhere]))
        start += ref.layout.shape[dim]

    def compute(tile: Tile, *parts: Tensor) -> Tensor:
        present = [part.to(joined.layout.dtype) for part in parts if part.numel()]
        # Where the parts are laid out differently, `cat` would fall back to the default format.
        result = empty_as(min(present, key=lambda part: part.stride(dim)), extents(tile.box))
        for there, part in zip(
            result.split([p.shape[dim] for p in present], dim), present, strict=True
        ):
            there.copy_(part)
        return result

    cut.tile(compute, domain, operands, [(joined, everywhere)], copies=0)


@rule("constant_pad_nd", _PLACED)
def pad(cut: Lowering) -> None:
    domain = cut.result.layout.shape
    before = [*cut.args.pad[::2], *[0] * len(domain)][: len(domain)][::-1]

    def compute(tile: Tile, part: Tensor) -> Tensor:
        have = tuple((a + by, b + by) for (a, b), by in zip(tile.boxes[0], before, strict=True))
        return refit(part, have, tile.box, cut.args.value)

    operands = [(cut.args.self, [shifted(axis, by) for axis, by in enumerate(before)])]
    cut.tile(compute, domain, operands, [(cut.result, range(len(domain)))], copies=0)


@rule("slice_backward select_backward", _PLACED, takes_empty=True)
def unslice(cut: Lowering) -> None:
    domain, gradient = cut.result.layout.shape, cut.args.grad_output
    dim, step, everywhere = cut.args.dim % len(domain), cut.get("step", 1), range(len(domain))
    start = slice(cut.get("start", cut.get("index")), None).indices(domain[dim])[0]
    if cut.name == "select_backward":
        gradient = reshaped(gradient, (*domain[:dim], 1, *domain[dim + 1 :]))

    def compute(tile: Tile, part: Tensor) -> Tensor:
        result = empty_as(part, extents(tile.box)).zero_()
        if part.numel():
            first = start + tile.boxes[0][dim][0] * step - tile.box[dim][0]
            result.movedim(dim, 0)[first::step][: part.shape[dim]].copy_(part.movedim(dim, 0))
        return result

    span = Span(dim, per=step, low=step - 1 - start, high=-start)
    operands = [(gradient, [span if axis == dim else axis for axis in everywhere])]
    cut.tile(compute, domain, operands, [(cut.result, everywhere)], gates=FIRST, copies=0)


@rule("pixel_shuffle pixel_unshuffle", "by whole groups of pixels")
def shuffle(cut: Lowering) -> None:
    domain, again = cut.result.layout.shape, cut.again()
    rank, grows = len(domain), cut.name == "pixel_shuffle"
    factor = cut.args.upscale_factor if grows else cut.args.downscale_factor

    def compute(tile: Tile, part: Tensor) -> Any:
        if not grows:
            return again(tile, part)
        have = (*tile.box[:-2], *((a * factor, b * factor) for a, b in tile.boxes[0][-2:]))
        return refit(again(tile, part), have, tile.box)

    spans: list[Any] = [*range(rank - 2)]
    for axis in rank - 2, rank - 1:
        spans.append(Span(axis, per=factor) if grows else Span(axis, factor, high=factor - 1))
    results = [(cut.result, range(rank))]
    cut.tile(compute, domain, [(cut.args.self, spans)], results, whole=[rank - 3], gates=FIRST)


@rule("repeat channel_shuffle", "cut along the axes that it leaves as they are")
def rearrange(cut: Lowering) -> None:
    domain, source = cut.result.layout.shape, cut.args.self
    if len(source.layout.shape) != len(domain):
        raise WholeError
    everywhere = range(len(domain))
    whole = (
        [a for a in everywhere if source.layout.shape[a] != domain[a]]
        if cut.name == "repeat"
        else [1]
    )
    cut.tile(cut.again(), domain, [(source, everywhere)], [(cut.result, everywhere)], whole=whole)
