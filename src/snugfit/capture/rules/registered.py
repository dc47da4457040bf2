"""Rules that users give for ops of their own."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from snugfit._torch.dispatch import OpOverload, autocasting, overload_of, schema_of
from snugfit.capture.kernel import wrong_dtype
from snugfit.capture.operators import leaves
from snugfit.capture.rules.boxes import refit
from snugfit.capture.rules.lowering import Lowering, WholeError
from snugfit.capture.rules.table import RULES, Rule
from snugfit.graph.access import Span, Tile


def register(op: Any, halo: Mapping[int, int]) -> None:
    op = overload_of(op)
    op = getattr(op, "default", op)
    if not isinstance(op, OpOverload):
        raise TypeError(
            f"op must be an operator, such as torch.ops.mylib.blur, not {type(op).__name__}. "
            "Make a function into one with torch.library.custom_op."
        )
    if schema_of(op).is_mutable or torch.Tag.nondeterministic_seeded in op.tags:
        raise ValueError(f"{op} changes its arguments or draws random numbers, so it has no tiles")
    reaches = dict(halo) if isinstance(halo, Mapping) else {}
    if not reaches or not all(type(a) is type(n) is int and n >= 0 for a, n in reaches.items()):
        raise ValueError(
            f"halo={halo!r}: it maps each axis that may be cut to a reach of 0 or more"
        )
    name = schema_of(op).name.removeprefix("aten::")
    RULES[name] = Rule(lambda cut: _lower(cut, reaches), f"registered, with halo={reaches}")


def _lower(cut: Lowering, halo: dict[int, int]) -> None:
    domain, again = tuple(cut.result.layout.shape), cut.again()
    rank = len(domain)
    reaches = {axis % rank: reach for axis, reach in halo.items() if -rank <= axis < rank}

    def is_cut(shape: tuple[int, ...]) -> bool:
        return len(shape) == rank and all(shape[axis] == domain[axis] for axis in reaches)

    cut_operands = [is_cut(ref.layout.shape) for ref in cut.refs]
    if not (any(cut_operands) and all(r and is_cut(r.layout.shape) for r in cut.results)):
        raise WholeError
    op, site, autocast = cut.kernel.op, cut.kernel.site, cut.kernel.autocast
    dtypes = [result.layout.dtype for result in cut.results]

    def compute(tile: Tile, *parts: Tensor) -> list[Tensor]:
        seen, tiles = tile.boxes[cut_operands.index(True)], []
        with autocasting(autocast):
            made = leaves(again(tile, *(part.contiguous() for part in parts)))
        for part, dtype in zip(made, dtypes, strict=True):
            if autocast and part.dtype != dtype:
                raise wrong_dtype(op, site, part.dtype, dtype)
            have = tuple(seen[a] if a in reaches else (0, n) for a, n in enumerate(part.shape))
            want = tuple(tile.box[a] if a in reaches else have[a] for a in range(rank))
            tiles.append(refit(part, have, want))
        return tiles

    spans = [
        Span(a, low=-reaches[a], high=reaches[a]) if a in reaches else None for a in range(rank)
    ]
    operands: Any = [
        (ref, spans if follows else [None] * len(ref.layout.shape))
        for ref, follows in zip(cut.refs, cut_operands, strict=True)
    ]
    results = [(result, range(rank)) for result in cut.results]
    whole = set(range(rank)) - set(reaches)
    cut.tile(
        compute, domain, operands, results, whole=whole, workspace=cut.kernel.prediction.traffic
    )
