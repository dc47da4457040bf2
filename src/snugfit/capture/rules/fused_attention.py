"""CUDA's flash, memory-efficient and cuDNN attention. Each tile runs the same fused kernel.

The domain is the batch, the heads of the keys, the queries' heads in each such group, and the
queries. A tile with dropout draws the very numbers that the whole call would have drawn for it.
"""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from math import inf
from typing import Any

import torch
from torch import Tensor

from snugfit.capture.gpu_workspace import key_splits, split_outputs
from snugfit.capture.rules import attention_dropout
from snugfit.capture.rules.boxes import refit
from snugfit.capture.rules.lowering import FIRST, Lowering, WholeError, reshaped
from snugfit.capture.rules.shaping import concatenate
from snugfit.capture.rules.table import rule
from snugfit.capture.values import Ref, Value
from snugfit.graph.access import Tile
from snugfit.units import MiB

_BATCH, _HEADS, _GROUP, _QUERIES = range(4)
_FEW_SPLITS = 4
# A loop sums its keys' gradients in memory, and makes all of the mask again.
_MOST_MERGED, _MOST_LOOPS = 256 * MiB, 8
_KEYS = [_BATCH, _HEADS, None, None]
_ALIGNMENT = 16  # bytes, of each row that the kernels read
_LOGSUMEXP_BLOCK = 32  # of the efficient kernel
_SEEDS = "philox_seed", "philox_offset"
_NAMES = [f"_scaled_dot_product_{kind}_attention" for kind in ("flash", "efficient", "cudnn")]
_SUMMARY = "by batch and heads, and by queries under a large mask"

Named = dict[str, Tensor]


class _Attention:
    def __init__(self, cut: Lowering, part: int = 0, parts: int = 1) -> None:
        """Takes only one of several equal `parts` of the heads."""
        self._cut, args, self.kind = cut, cut.args, cut.name.split("_")[4]
        self._parts, own = parts, partial(_some_heads, part=part, parts=parts)
        query, key, value = (own(ref).layout.shape for ref in (args.query, args.key, args.value))
        is_dense = len(query) == 4 and not (cut.get("cum_seq_q") or cut.get("return_debug_mask"))
        if not is_dense or key[:2] != value[:2] or key[0] != query[0] or query[1] % key[1]:
            raise WholeError
        self.rows, self.keys, self._group = query[:3], key[2], query[1] // key[1]
        self.domain = query[0], key[1], self._group, query[2]
        self.draws = attention_dropout.draws_per_head(cut, self.kind) if args.dropout_p else 0
        self.operands: dict[str, tuple[Ref, Any]] = {
            name: (own(ref), _KEYS) if name in ("key", "value") else self._by_queries(own(ref))
            for name in ("grad_out", "grad_out_", "query", "key", "value", "out")
            if (ref := cut.get(name))
        }
        if bias := cut.get("attn_bias"):
            self.operands["attn_bias"] = self._by_queries(own(_unexpanded(bias)))
        if sums := cut.get("logsumexp"):
            sums = own(sums)
            layout = sums.layout._replace(shape=self.rows, stride=sums.layout.stride[:3])
            self.operands["logsumexp"] = self._by_queries(Ref(sums.value, layout))
        self._whole, self._gates = self._whole_axes(), FIRST * cut.name.endswith("backward")
        self._idling = nullcontext if self.draws else attention_dropout.idling(cut, self.kind)
        self._again = cut.again(**dict.fromkeys([*self.operands, *filter(cut.get, _SEEDS)]))

    def _whole_axes(self) -> list[int]:
        """Returns the axes of the domain that are not cut.

        A tile of queries needs all keys, and their gradients are then merged in memory. So the
        queries, and the heads of a group, are cut only where the other axes achieve too little.
        """
        args, bias = self._cut.args, self.operands.get("attn_bias")
        largest = max(args.query.layout.nbytes, bias[0].layout.nbytes if bias else 0)
        by_queries = largest > 4 * self._group * args.key.layout.nbytes and not args.is_causal
        by_group = self.domain[_BATCH] * self.domain[_HEADS] < self._group
        if not self.draws:
            return [_QUERIES] * (not by_queries) + [_GROUP] * (not by_group)
        if self.draws * self.rows[1] % attention_dropout.STEP:
            raise WholeError
        return [
            _QUERIES,
            _GROUP,
            *[_HEADS] * bool(self.draws * self._group % attention_dropout.STEP),
        ]

    def loops_for_gradients(self) -> int:
        """Returns into how many parts to divide the heads, each with a loop of its own."""
        if _QUERIES in self._whole or self.draws or any(self._cut.results[3:]):
            return 1
        heads, nbytes = self.domain[_HEADS], self._cut.args.key.layout.nbytes
        counts = [count for count in range(1, _MOST_LOOPS + 1) if not heads % count]
        return next((count for count in counts if nbytes <= count * _MOST_MERGED), counts[-1])

    def _by_queries(self, ref: Ref) -> tuple[Ref, list[int | None]]:
        batch, heads, *rest = ref.layout.shape
        if self._group > 1:
            groups = self.domain[1:3] if heads > 1 else (1, 1)
            ref = reshaped(ref, (batch, *groups, *rest))
        return ref, self._axes(len(rest))

    def _axes(self, inner: int) -> list[int | None]:
        return [_BATCH, _HEADS, *[_GROUP] * (self._group > 1), _QUERIES, *[None] * (inner - 1)]

    def target(self, result: Value, *inner: int) -> tuple[Value, list[int | None]]:
        """Returns what tiles write a result by queries to: itself, if it has the domain's axes."""
        shape = (*self.domain[: 2 + (self._group > 1)], self.rows[2], *inner)
        if shape != tuple(result.layout.shape):
            result = self._cut.temporary(shape, result.layout.dtype)
        return result, self._axes(1 + len(inner))

    def deliver(self, result: Value, target: Value) -> None:
        """Joins the axes of the heads, and pads a logsumexp as its kernel does."""
        if target is not result:
            shape = result.layout.shape
            source, axes = reshaped(target, (*self.rows, *shape[3:])), range(len(shape))
            self._cut.tile(
                lambda tile, part: refit(part, tile.boxes[0], tile.box, inf),
                *(shape, [(source, axes)], [(result, axes)]),
                gates=self._gates,
                copies=0,
            )

    def add(
        self,
        run: Callable[[Named, int, list[Tensor]], Any],
        seeds: list[Ref | Value],
        results: dict[int, tuple[Value, list[int | None]]],
        **costs: Any,
    ) -> None:
        """Adds the kernel for tiles, whose `results` are those of `run` at these positions.

        `run` takes the operands of one call, the number of its first head, and the `seeds`.
        """
        count = len(self.operands)

        def compute(tile: Tile, *parts: Tensor) -> list[Tensor]:
            named = dict(zip(self.operands, parts, strict=False))
            calls = [run(*call, list(parts[count:])) for call in self._calls(tile, named)]
            made = (_joined([call[at] for call in calls]) for at in results)
            pairs = zip(made, results.values(), strict=True)
            return [self._split(tile, part) if axes != _KEYS else part for part, (_, axes) in pairs]

        seeded = [(seed, [None] * len(seed.layout.shape)) for seed in seeds]
        prediction = self._cut.kernel.prediction
        self._cut.tile(
            *(compute, self.domain, [*self.operands.values(), *seeded], results.values()),
            whole=self._whole,
            alone=_QUERIES in self._whole,
            outer=_HEADS,
            gates=self._gates,
            flops=prediction.flops // self._parts,
            **{"workspace": prediction.workspace // self._parts, **costs},
        )

    def _calls(self, tile: Tile, named: Named) -> Iterator[tuple[Named, int]]:
        """Yields the operands of each call of the op on a tile, and the number of its first head.

        With dropout, the heads of one call must follow each other in the whole op.
        """
        if self._group > 1:
            named = {n: t if n in ("key", "value") else t.flatten(1, 2) for n, t in named.items()}
        (first, stop), (head, last) = tile.box[:2]
        if not self.draws or last - head == self.domain[_HEADS]:
            yield named, first * self.rows[1]
            return
        for at in range(stop - first):
            one = {name: t[at : at + 1] if len(t) > 1 else t for name, t in named.items()}
            yield one, (first + at) * self.rows[1] + head * self._group

    def _split(self, tile: Tile, part: Tensor) -> Tensor:
        start, stop = tile.box[_GROUP]
        return part.unflatten(1, (-1, stop - start)) if self._group > 1 else part

    def call(self, named: Named, **more: Any) -> Any:
        """Runs the op on tiles, which may come in any layout."""
        rows = named["query"].shape[:3]
        given = {name: self._prepared(name, tensor, rows) for name, tensor in named.items()}
        if self._cut.get("max_q"):
            more["max_q"] = rows[2]
        with self._idling():
            return self._again(None, **given, **more)

    def _prepared(self, name: str, tensor: Tensor, rows: torch.Size) -> Tensor:
        if name == "logsumexp" and self.kind == "efficient":
            padded = tensor.new_full((*rows[:2], rows[2] + -rows[2] % _LOGSUMEXP_BLOCK), inf)
            padded[..., : rows[2]] = tensor
            return padded
        if name == "logsumexp":
            return tensor.contiguous().view(*rows, *self._cut.args.logsumexp.layout.shape[3:])
        if name == "out":  # the efficient kernel assumes this layout, and does not check it
            tensor = tensor.transpose(1, 2).contiguous().transpose(1, 2)
        tensor = _aligned(tensor)
        if name == "attn_bias":
            return tensor.expand(*rows, self.keys)
        return tensor


# Neither pass is cached: both depend on a trial of how the device draws, and must agree.
@rule(" ".join(_NAMES), _SUMMARY, is_cached=False)
def forward(cut: Lowering) -> None:
    attention, (output, sums, *rest) = _Attention(cut), cut.results
    made, args = {0: output}, cut.args
    targets = {0: attention.target(output, output.layout.shape[3])}
    if sums and sums.nbytes:
        made[1], targets[1] = sums, attention.target(sums)
    else:
        rest.append(sums)
    seeds, drawing = list[Any](), None
    if attention.draws:
        seeds, rest = [*filter(None, rest)][:2], [*filter(None, rest)][2:]
        drawing = attention_dropout.reserve(cut, seeds, attention.draws)
    if any(rest):
        cut.whole(lambda: [None] * len(rest), rest)

    def run(named: Named, head: int, state: list[Tensor]) -> Any:
        if drawing:
            with drawing(state, head):
                output, sums, *_ = attention.call(named)
        else:
            output, sums, *_ = attention.call(named)
        return output, sums.flatten(2)[..., : output.shape[2]] if 1 in made else None

    if attention.kind == "flash" and not attention.draws:
        layouts = args.query.layout, args.key.layout
        is_fixed = key_splits(*layouts) > _FEW_SPLITS  # or else it shrinks with the tile
        splits = split_outputs(*layouts, is_bounded=is_fixed)
        attention.add(
            run, seeds, targets, workspace=splits * (not is_fixed), overhead=splits * is_fixed
        )
    else:
        attention.add(run, seeds, targets)
    for at, result in made.items():
        attention.deliver(result, targets[at][0])


@rule(" ".join(f"{name}_backward" for name in _NAMES), _SUMMARY, is_cached=False)
def backward(cut: Lowering) -> None:
    attention = _Attention(cut)
    made = {at: result for at, result in enumerate(cut.results) if result}
    if (parts := attention.loops_for_gradients()) == 1:
        _add_gradients(cut, attention, made)
        return
    pieces: dict[int, list[Value]] = {at: [] for at in made}
    for part in range(parts):
        for at, result in made.items():
            batch, heads, *rest = result.layout.shape
            pieces[at].append(cut.temporary((batch, heads // parts, *rest), result.layout.dtype))
        _add_gradients(cut, _Attention(cut, part, parts), {at: pieces[at][-1] for at in made})
    for at, result in made.items():
        concatenate(cut, [Ref(it, it.layout) for it in pieces[at]], _HEADS, result)


def _add_gradients(cut: Lowering, attention: _Attention, made: dict[int, Value]) -> None:
    targets: dict[int, Any] = {
        at: (result, _KEYS) if at in (1, 2) else attention.target(result, result.layout.shape[3])
        for at, result in made.items()
    }

    def run(named: Named, head: int, state: list[Tensor]) -> Any:
        moved = attention_dropout.advanced(state, head * attention.draws)
        return attention.call(named, **dict(zip(_SEEDS, moved, strict=True)))

    attention.add(run, [cut.get(name) for name in _SEEDS], targets)
    for at, result in made.items():
        attention.deliver(result, targets[at][0])


def _some_heads(ref: Ref, part: int, parts: int) -> Ref:
    if parts == 1 or (layout := ref.layout).shape[_HEADS] == 1:
        return ref
    batch, heads, *rest = layout.shape
    offset = layout.offset + part * (heads // parts) * layout.stride[_HEADS]
    shape = torch.Size((batch, heads // parts, *rest))
    return Ref(ref.value, layout._replace(shape=shape, offset=offset))


def _unexpanded(bias: Ref) -> Ref:
    """Returns a bias of four axes, with a size of one wherever it only repeats."""
    shape, stride = bias.layout.shape, bias.layout.stride
    if len(shape) == 2:
        shape, stride = (1, 1, *shape), (0, 0, *stride)
    if len(shape) != 4:
        raise WholeError
    sizes = [size if step else 1 for size, step in zip(shape[:3], stride, strict=False)]
    return Ref(
        bias.value, bias.layout._replace(shape=torch.Size((*sizes, shape[3])), stride=stride)
    )


def _aligned(tensor: Tensor) -> Tensor:
    """Returns it with dense rows that each start at an aligned address."""
    unit, (*steps, inner) = _ALIGNMENT // tensor.itemsize, tensor.stride()
    if inner == 1 and not any(step % unit for step in (*steps, tensor.storage_offset())):
        return tensor
    *outer, width = tensor.shape
    return tensor.new_empty((*outer, width + -width % unit))[..., :width].copy_(tensor)


def _joined(parts: list[Tensor]) -> Tensor:
    return torch.cat(parts) if len(parts) > 1 else parts[0]
