"""Fused attention, by blocks of queries. Each block sees all the keys that it may attend to."""

from math import inf, prod
from typing import Any

import torch
from torch import Tensor

from snugfit.capture.rules.lowering import FIRST, Lowering, WholeError
from snugfit.capture.rules.table import rule
from snugfit.graph.access import Tile

_QUERIES, _KEYS = [0, 1, 2, None], [0, 1, None, None]
_AXES: dict[str, Any] = {"key": _KEYS, "value": _KEYS, "logsumexp": [0, 1, 2]}
_ATTENTION = "_scaled_dot_product_flash_attention_for_cpu"


@rule(f"{_ATTENTION} {_ATTENTION}_backward", "by batch, heads and blocks of queries")
def attention(cut: Lowering) -> None:
    args, again, is_backward = cut.args, cut.again(), cut.name.endswith("backward")
    domain, keys = args.query.layout.shape[:3], args.key.layout.shape
    if args.dropout_p or keys[0] != domain[0]:
        raise WholeError
    names = [name for name, item in vars(args).items() if any(item is ref for ref in cut.refs)]

    def compute(tile: Tile, *parts: Tensor) -> Any:
        start, stop = tile.box[2]
        named = {
            n: p if p.stride(-1) == 1 else p.contiguous() for n, p in zip(names, parts, strict=True)
        }
        if not (args.is_causal and start):
            return again(tile, *named.values())
        for name in "key", "value":
            named[name] = named[name][:, :, :stop]
        seen = named["key"].shape[2]
        mask = named["query"].new_full((stop - start, seen), -inf).triu_(start + 1)
        if args.attn_mask:
            mask = mask + named["attn_mask"][..., :seen]
        results = again(tile, *named.values(), is_causal=False, attn_mask=mask)
        if not is_backward:
            return results
        return results[0], *(
            torch.nn.functional.pad(r, (0, 0, 0, keys[2] - seen)) for r in results[1:]
        )

    operands = [(cut.get(name), _AXES.get(name, _QUERIES)) for name in names]
    if args.attn_mask:
        operands[-1] = args.attn_mask, _QUERIES[4 - len(args.attn_mask.layout.shape) :]
    masks = args.is_causal * (1 + prod(args.attn_mask.layout.shape[:-2]) if args.attn_mask else 1)
    places = [_QUERIES, _KEYS, _KEYS] if is_backward else [_QUERIES, _QUERIES[:3]]
    cut.tile(
        *(compute, domain, operands, zip(cut.results, places, strict=True)),
        whole=[1] * (keys[1] != domain[1]),
        outer=1,
        gates=FIRST * is_backward,
        flops=cut.kernel.prediction.flops,
        workspace=domain[2] * keys[2] * args.query.layout.dtype.itemsize * masks,
    )
