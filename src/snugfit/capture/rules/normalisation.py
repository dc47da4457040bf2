"""A normalisation is a reduction and then a pointwise op, in both passes. The loop that ends at
its statistics sees the whole input, so they are those of plain PyTorch."""

from collections.abc import Callable
from itertools import starmap
from math import nan, prod
from typing import Any

import torch
from torch import Tensor

from snugfit.capture.rules.boxes import has_channels_last_strides
from snugfit.capture.rules.lowering import FIRST, Lowering, WholeError, reshaped, trailing
from snugfit.capture.rules.reductions import merge_moments
from snugfit.capture.rules.table import rule
from snugfit.capture.tile_kernel import empty_tile, exact
from snugfit.capture.values import Ref, Value
from snugfit.graph.access import Tile, extents

_LIVE = "from statistics of the whole input, merged over tiles"


class _Channels:
    """Lowers batch norm and group norm.

    Batch norm is group norm with a group for each channel, and one *set* for all samples.

    Sums and factors have a row for each set and a column for each channel.
    """

    def __init__(self, cut: Lowering) -> None:
        self._cut, self.source = cut, cut.args.input
        self.shape = shape = self.source.layout.shape
        self.per_sample = "group_norm" in cut.name
        self.sets: int = shape[0] if self.per_sample else 1
        self.groups: int = cut.args.group if self.per_sample else shape[1]
        self.width = shape[1] // self.groups  # channels in a group
        self.count = prod(shape) // (self.sets * self.groups)
        self.dtype = exact(self.source.layout.dtype)
        self.is_live = bool(cut.get("training", cut.get("train", "no_training" not in cut.name)))

    def table(self, dtype: torch.dtype = torch.float64) -> Value:
        return self._cut.temporary((self.sets, self.shape[1]), dtype)

    def by_group(self, table: Tensor) -> Tensor:
        return table.view(self.sets, self.groups, -1)

    def by_channel(self, table: Tensor) -> Tensor:
        """Repeats each group's entry for each of its channels."""
        table = table.reshape(self.sets, self.groups)
        return table if self.width == 1 else table.repeat_interleave(self.width, 1)

    def group_sums(self, table: Tensor) -> Tensor:
        """Replaces each channel's entry by the sum over its group."""
        return table if self.width == 1 else self.by_channel(self.by_group(table).sum(2))

    def reduce(
        self,
        function: Any,
        results: list[Value],
        tensors: list[Ref],
        tables: list[Value],
        **more: Any,
    ) -> None:
        """Adds a reduction. `function` takes the tiles of one set, and its rows of `tables`."""

        def compute(_: Tile, *parts: Tensor) -> list[Tensor]:
            tiles, rows = parts[: len(tensors)], parts[len(tensors) :]
            if not self.per_sample:
                return [it.unsqueeze(0) for it in function(*tiles, *[row[0] for row in rows])]
            sets = zip(*(tile.split(1) for tile in tiles), *rows, strict=True)
            return list(map(torch.stack, zip(*starmap(function, sets), strict=True)))

        operands, made = self._operands(tensors, tables), [(result, [0, 1]) for result in results]
        whole = [1] * self.per_sample
        self._cut.tile(compute, self.shape, operands, made, whole=whole, converts=False, **more)

    def apply(
        self, function: Any, result: Value, tensors: list[Ref], tables: list[Value], **more: Any
    ) -> None:
        rest = [1] * (len(self.shape) - 2)

        def compute(_: Tile, *parts: Tensor) -> Any:
            rows = [part.view(*part.shape, *rest) for part in parts[len(tensors) :]]
            return function(*parts[: len(tensors)], *rows)

        is_narrow = self.dtype != self.source.layout.dtype
        self._cut.tile(
            *(compute, self.shape, self._operands(tensors, tables)),
            [(result, range(len(self.shape)))],
            workspace=3 * self.dtype.itemsize * prod(self.shape) * is_narrow,
            copies=0,
            uniform=True,
            **more,
        )

    def _operands(self, tensors: list[Ref], tables: list[Value]) -> list[Any]:
        return [*((t, range(len(self.shape))) for t in tensors), *((t, [0, 1]) for t in tables)]


def _moments(part: Tensor) -> tuple[Tensor, ...]:
    count = part.numel() // part.shape[1]
    if count == 1:
        mean, variance = part.flatten(), part.new_zeros(part.shape[1])
    else:
        mean, variance = torch.batch_norm_update_stats(
            _dense(part, exact(part.dtype)), None, None, 0
        )
    return mean, variance


def _sums(gradient: Tensor, part: Tensor, mean: Tensor, inverse: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the sums of the gradient, and of its product with the normalised input."""
    part, weight = _dense(part, mean.dtype), inverse  # neither sum depends on the weight
    if gradient.stride() != part.stride() or gradient.dtype != part.dtype:
        gradient = torch.empty_like(part).copy_(gradient)
    arguments = (gradient, part, weight, None, None, mean, inverse, True, 0.0, [False, True, True])
    _, product, total = torch.ops.aten.native_batch_norm_backward.default(*arguments)
    return total, product


def _dense(part: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns a tile in one of the two memory formats that batch norm's kernels are fast in."""
    if part.stride(1) == 1 and part.shape[1] > 1:
        if part.dtype == dtype and has_channels_last_strides(part):
            return part
        rows = part.movedim(1, -1).reshape(-1, part.shape[1])
        return rows.to(dtype).contiguous().view(*part.movedim(1, -1).shape).movedim(-1, 1)
    return part.to(dtype).contiguous()


@rule(
    """native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_no_training
    _batch_norm_with_update cudnn_batch_norm native_group_norm""",
    _LIVE,
    takes_empty=True,
)
def normalise(cut: Lowering) -> None:
    norm = _Channels(cut)
    epsilon, momentum = (
        cut.get("eps", cut.get("epsilon")),
        cut.get("momentum", cut.get("exponential_average_factor")),
    )
    moments = [norm.table() for _ in range(2)] * norm.is_live
    if norm.is_live:
        copy = norm.dtype.itemsize * prod(norm.shape) * (norm.dtype != norm.source.layout.dtype)
        norm.reduce(_moments, moments, [norm.source], [], merge=merge_moments, workspace=copy)

    def finish(weight: Any, bias: Any, running_mean: Any, running_var: Any, *live: Tensor) -> Any:
        mean, variance = live or (running_mean, running_var)
        if norm.width > 1:
            means, variances = map(norm.by_group, live)
            mean, variance = means.mean(2), variances.mean(2) + means.var(2, correction=0)
        unbiased = norm.count / (norm.count - 1) if norm.count > 1 else nan
        for running, now, factor in (running_mean, mean, 1), (running_var, variance, unbiased):
            if live and running is not None:
                torch.add(now[0] * (momentum * factor), running, alpha=1 - momentum, out=running)
        inverse = (variance.double() + epsilon).rsqrt_()
        centre, scale = norm.by_channel(mean), norm.by_channel(inverse)
        scale = scale if weight is None else scale * weight
        shift = -centre * scale if bias is None else torch.addcmul(bias, centre, scale, value=-1)
        return scale, shift, mean, inverse, None

    factors = [norm.table(norm.dtype) for _ in range(2)]
    state = map(cut.get, ("weight", "bias", "running_mean", "running_var"))
    saved = cut.results[1:]
    if saved[2:] and saved[2].nbytes:
        _unread_reserve(cut, saved.pop())
    cut.whole(finish, [*factors, *saved], *state, *moments, changes=cut.kernel.changes)
    norm.apply(
        lambda x, scale, shift: torch.addcmul(shift, x, scale), cut.result, [norm.source], factors
    )


def _unread_reserve(cut: Lowering, reserve: Value) -> None:
    """Adds a kernel for cuDNN's reserve. No backward tile reads it, so no loop has to make it."""
    layout = reserve.layout
    made = [(reserve, [0])]
    cut.tile(lambda tile: empty_tile(layout, extents(tile.box)).zero_(), layout.shape, [], made)


@rule(
    """native_batch_norm_backward batch_norm_backward cudnn_batch_norm_backward
    native_group_norm_backward""",
    _LIVE,
    takes_empty=True,
)
def normalise_backward(cut: Lowering) -> None:
    norm, (of_source, of_weight, of_bias) = _Channels(cut), cut.results
    norm.is_live = norm.is_live and cut.get("update", True)
    tensors = [cut.get("grad_out", cut.get("grad_output")), norm.source]
    inverses = (cut.get(name) for name in ("rstd", "save_invstd", "save_var"))
    saved = cut.get("mean", cut.get("save_mean")), next(filter(None, inverses), None)

    def prepare(weight: Tensor | None, mean: Tensor, spread: Tensor) -> Any:
        spread = (
            spread.to(norm.dtype) if norm.is_live else (spread.double() + cut.args.eps).rsqrt_()
        )
        inverse = norm.by_channel(spread)
        return norm.by_channel(mean), inverse, inverse if weight is None else inverse * weight

    def finish(mean: Tensor, inverse: Tensor, scale: Tensor, total: Tensor, product: Tensor) -> Any:
        gradients = [table.sum(0) if norm.sets > 1 else table for table in (product, total)]
        if not norm.is_live:
            return gradients
        factor = scale / -norm.count
        shift, slope = norm.group_sums(factor * total), norm.group_sums(factor * product)
        return *gradients, slope.mul_(inverse), shift.addcmul_(slope, mean, value=-1)

    def combine(gradient: Tensor, x: Tensor, scale: Tensor, slope: Tensor, shift: Tensor) -> Tensor:
        return torch.addcmul(shift, x, slope).addcmul_(gradient, scale)

    mean, inverse, scale, slope, shift = (norm.table(norm.dtype) for _ in range(5))
    statistics = saved if norm.is_live else (cut.args.running_mean, cut.args.running_var)
    cut.whole(prepare, [mean, inverse, scale], cut.args.weight, *statistics)
    if norm.is_live or of_weight or of_bias:
        sums = [norm.table(), norm.table()]
        copy = 2 * norm.dtype.itemsize * prod(norm.shape) * (norm.dtype != norm.source.layout.dtype)
        norm.reduce(
            _sums, sums, tensors, [mean, inverse], gates=FIRST, workspace=copy, uniform=True
        )
        made = [of_weight, of_bias, *[slope, shift] * norm.is_live]
        cut.whole(finish, made, mean, inverse, scale, *sums)
    if of_source and norm.is_live:
        # The statistics spread any gradient over all of its set.
        norm.apply(combine, of_source, tensors, [scale, slope, shift], dense=norm.sets == 1)
    elif of_source:
        norm.apply(torch.mul, of_source, tensors[:1], [scale], gates=FIRST)


_LAYER = "row by row, or from merged statistics if a row is too large"


def _layer(cut: Lowering) -> tuple[tuple[int, ...], range, bool]:
    """Returns the domain, the normalised axes, and whether a tile can hold those whole."""
    layout, inner = cut.args.input.layout, cut.args.normalized_shape
    axes = range(len(layout.shape) - len(inner), len(layout.shape))
    return tuple(layout.shape), axes, prod(inner) * layout.dtype.itemsize * 4 <= cut.grain


@rule("native_layer_norm _fused_rms_norm", _LAYER)
def layer_norm(cut: Lowering) -> None:
    (domain, axes, by_rows), source = _layer(cut), cut.args.input
    if by_rows:
        operands = [(ref, trailing(ref, domain)) for ref in cut.refs]
        results = [(result, range(len(domain))) for result in cut.results]
        return cut.tile(cut.again(), domain, operands, results, whole=axes, uniform=True)
    if "rms" in cut.name:
        return _large_rms_norm(cut, axes)
    dtype, (result, mean, inverse) = exact(source.layout.dtype), cut.results

    def measure(part: Tensor) -> tuple[Tensor, ...]:
        variance, centre = torch.var_mean(part.to(dtype), [*axes], correction=0, keepdim=True)
        return centre, variance

    def apply(part: Tensor, centre: Tensor, variance: Tensor, *affine: Tensor) -> Tensor:
        part = (part - centre).mul_((variance + cut.args.eps).rsqrt())
        part = part.mul_(affine[0]) if cut.args.weight else part
        return part.add_(affine[-1]) if cut.args.bias else part

    moments = [cut.temporary(mean.layout.shape, dtype) for _ in range(2)]
    cut.map(measure, moments, source, merge=merge_moments)
    cut.map(lambda m, v: (m, (v + cut.args.eps).rsqrt()), [mean, inverse], *moments)
    return cut.map(apply, [result], source, *moments, *cut.refs[1:])


def _large_rms_norm(cut: Lowering, axes: range) -> None:
    (result, inverse), count = cut.results, prod(cut.args.normalized_shape)
    dtype = inverse.layout.dtype
    epsilon = torch.finfo(dtype).eps if cut.args.eps is None else cut.args.eps
    costs: Any = {"workspace": 2 * result.layout.numel * dtype.itemsize}

    def measure(part: Tensor) -> Tensor:
        return part.to(dtype).square().sum([*axes], keepdim=True)

    def apply(part: Tensor, scale: Tensor, *weight: Tensor) -> Tensor:
        return (part * scale).mul_(weight[0]) if weight else part * scale

    cut.map(measure, [total := cut.temporary(inverse.layout.shape, dtype)], cut.args.input, **costs)
    cut.map(lambda squares: (squares / count + epsilon).rsqrt(), [inverse], total)
    cut.map(apply, [result], cut.args.input, inverse, *cut.refs[1:], **costs)


@rule("native_layer_norm_backward _fused_rms_norm_backward", _LAYER)
def layer_norm_backward(cut: Lowering) -> None:
    domain, axes, by_rows = _layer(cut)
    if not by_rows:
        return _large_layer_backward(cut, domain, axes)
    operands = [(ref, trailing(ref, domain)) for ref in cut.refs]
    everything = range(len(cut.results))
    for wanted in everything[:1], everything[1:]:
        if made := [at for at in wanted if cut.results[at]]:
            again = cut.again(output_mask=[at in made for at in everything])
            results = [(cut.results[at], trailing(cut.results[at], domain)) for at in made]
            cut.tile(_picking(again, made), domain, operands, results, whole=axes, gates=FIRST)
    return None


def _picking(compute: Callable[..., Any], wanted: list[int]) -> Callable[..., Any]:
    def picked(tile: Tile, *parts: Tensor) -> list[Tensor]:
        # The kernel reads its statistics as if they were contiguous.
        results = compute(tile, *(part.contiguous() for part in parts))
        return [results[at] for at in wanted]

    return picked


def _large_layer_backward(cut: Lowering, domain: tuple[int, ...], axes: range) -> None:
    """Lowers the backward op for rows larger than a tile. RMSNorm has a fixed mean of zero."""
    args, (of_source, of_weight, *of_bias) = cut.args, cut.results
    if args.rstd.layout.numel != prod(domain[: axes[0]]):
        raise WholeError
    rows, is_centred = (*domain[: axes[0]], *[1] * len(axes)), bool(of_bias)
    centre = args.mean if is_centred else cut.temporary(rows, args.rstd.layout.dtype)
    if not is_centred:
        cut.whole(lambda: None, [centre])
    operands = [args.grad_out, args.input, reshaped(centre, rows), reshaped(args.rstd, rows)]
    weight, count = [args.weight] if args.weight else [], prod(domain[axes[0] :])
    costs: Any = {"workspace": 3 * prod(domain) * exact(args.input.layout.dtype).itemsize}

    def means(gradient: Tensor, x: Tensor, mean: Tensor, inverse: Tensor, *scale: Tensor) -> Any:
        gradient = gradient * scale[0] if scale else gradient
        both = gradient, gradient * (x - mean) * inverse
        return [t.sum([*axes], keepdim=True, dtype=exact(t.dtype)) / count for t in both]

    def combine(gradient: Tensor, x: Tensor, mean: Tensor, inverse: Tensor, *rest: Tensor) -> Any:
        gradient = gradient * rest[2] if weight else gradient
        return (gradient - rest[0] * is_centred - (x - mean) * inverse * rest[1]) * inverse

    def over_rows(part: Tensor) -> Tensor:
        return part.sum_to_size(part.shape[axes[0] :])

    if of_source:
        sums = [cut.temporary(rows, exact(args.input.layout.dtype)) for _ in range(2)]
        cut.map(means, sums, *operands, *weight, **costs)
        cut.map(combine, [of_source], *operands, *sums, *weight, **costs)
    if of_weight:
        cut.map(lambda g, x, m, r: over_rows(g * (x - m) * r), [of_weight], *operands, **costs)
    if any(of_bias):
        cut.map(over_rows, of_bias, args.grad_out)
