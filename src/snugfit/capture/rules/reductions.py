"""Reductions: each tile gives a partial result, and those are merged."""

from collections.abc import Callable, Sequence
from math import inf, prod
from typing import Any

import torch
from torch import Tensor

from snugfit.capture import gpu_workspace
from snugfit.capture.rules.boxes import rebased
from snugfit.capture.rules.lowering import Lowering, WholeError
from snugfit.capture.rules.table import POINTWISE, RULES, rule
from snugfit.capture.tile_kernel import exact
from snugfit.capture.values import Value
from snugfit.graph.access import Tile


class Reduction:
    def __init__(self, cut: Lowering) -> None:
        self._cut, self.source = cut, cut.refs[0]
        self.shape, self.dtype = self.source.layout.shape, self.source.layout.dtype
        dim, rank = cut.get("dim"), len(self.shape)
        if not rank:
            raise WholeError
        dims = [dim] if isinstance(dim, int) else dim or range(rank)
        self.dims, self.keepdim = sorted(d % rank for d in dims), bool(cut.get("keepdim"))
        self.count = prod(self.shape[dim] for dim in self.dims)
        self._kept = [None if a in self.dims else a for a in range(rank)]
        self._kept = [axis for axis in self._kept if self.keepdim or axis is not None]

    def add(self, compute: Callable[..., Any], results: Sequence[Value], **more: Any) -> None:
        operands = [(self.source, range(len(self.shape)))]
        more.setdefault("workspace", self._cut.kernel.prediction.workspace)
        if not self._cut.backend.shares_ram and len(self.dims) < len(self.shape):
            layout = self.source.layout
            state = gpu_workspace.state_of(self._cut.name, layout)
            more["workspace"] = max(
                more["workspace"], gpu_workspace.staging_of_tiles(layout, state)
            )
        self._cut.tile(compute, self.shape, operands, [(r, self._kept) for r in results], **more)

    def temporary(self, dtype: torch.dtype) -> Value:
        return self._cut.temporary(self._cut.result.layout.shape, dtype)


def merge_moments(totals: list[Tensor], parts: list[Tensor], share: float) -> None:
    """Merges a mean and a variance, with no difference of large squares (Chan et al., 1979)."""
    (mean, variance), (other_mean, other_variance) = totals, parts
    gap = other_mean - mean
    variance.lerp_(torch.addcmul(other_variance, gap, gap, value=1 - share), share)
    mean.add_(gap, alpha=share)


def _keep(beats: Callable[..., Tensor], among_nans: Callable[..., Tensor]) -> Callable[..., None]:
    """Returns a merge of values and indices that keeps the value that `beats` the other.

    Of equal values the first is kept, and of two NaNs the one whose index is `among_nans`.
    """

    def merge(totals: list[Tensor], parts: list[Tensor], share: float) -> None:
        (best, place), (value, index) = totals, parts
        wins = torch.where(value == best, index < place, beats(value, best) | value.isnan())
        wins = torch.where(value.isnan() & best.isnan(), among_nans(index, place), wins)
        best.copy_(torch.where(wins, value, best))
        place.copy_(torch.where(wins, index, place))

    return merge


_keep_greater, _keep_less = _keep(torch.gt, torch.lt), _keep(torch.lt, torch.lt)
keep_pooled = _keep(torch.gt, torch.gt)


@rule("sum mean", "summed over tiles")
def total(cut: Lowering) -> None:
    over, dtype = Reduction(cut), exact(cut.result.layout.dtype)

    def compute(_: Tile, part: Tensor) -> Tensor:
        summed = part.sum(over.dims, keepdim=over.keepdim, dtype=dtype)
        return summed.div_(over.count) if cut.name == "mean" else summed

    traits = {"gates": ((0,),), "copies": 0, "uniform": True}
    if dtype == cut.result.layout.dtype:
        return over.add(compute, cut.results, **traits)
    over.add(compute, [wide := over.temporary(dtype)], **traits)
    return cut.map(lambda part: part, cut.results, wide)


@rule("amax amin any all logsumexp prod", "merged over tiles")
def extreme(cut: Lowering) -> None:
    merges = {"amax": torch.maximum, "amin": torch.minimum, "any": torch.logical_or}
    merges |= {"max": torch.maximum, "min": torch.minimum, "all": torch.logical_and}
    merges |= {"logsumexp": torch.logaddexp, "prod": torch.mul}
    pair: Any = merges[cut.name]
    Reduction(cut).add(
        *(cut.again(), cut.results),
        merge=lambda totals, parts, _: totals[0].copy_(pair(totals[0], parts[0])),
        selects=pair in (torch.maximum, torch.minimum),
    )


@rule("aminmax", "merged over tiles")
def bounds(cut: Lowering) -> None:
    def merge(totals: list[Tensor], parts: list[Tensor], share: float) -> None:
        for pair, total, part in zip((torch.minimum, torch.maximum), totals, parts, strict=True):
            total.copy_(pair(total, part))

    Reduction(cut).add(cut.again(), cut.results, merge=merge, selects=True)


@rule("max min argmax argmin", "the first of the greatest or least over tiles")
def arg_extreme(cut: Lowering) -> None:
    if cut.get("other"):
        return RULES[POINTWISE].lower(cut)
    if "arg" not in cut.name and len(cut.results) == 1:
        return extreme(cut)
    over, is_max = Reduction(cut), cut.name.endswith("max")

    def compute(tile: Tile, part: Tensor) -> tuple[Tensor, Tensor]:
        is_flat = len(over.dims) > 1
        lines = (part.flatten(), 0) if is_flat else (part, over.dims[0])
        value, at = (torch.max if is_max else torch.min)(*lines, keepdim=over.keepdim)
        at = rebased(at, (*(tile.box[d] for d in over.dims),), [over.shape[d] for d in over.dims])
        shape = cut.result.layout.shape if is_flat else value.shape
        return value.view(shape), at.view(shape)

    results = [over.temporary(over.dtype), cut.result] if "arg" in cut.name else cut.results
    return over.add(compute, results, merge=_keep_greater if is_max else _keep_less, selects=True)


@rule("var std var_mean std_mean", "from the count, mean and variance of each tile")
def variance(cut: Lowering) -> None:
    over, correction = Reduction(cut), cut.get("correction")
    if over.dtype.is_complex:
        raise WholeError
    dtype, freedom = (
        exact(over.dtype),
        max(0, over.count - (1 if correction is None else correction)),
    )

    def compute(_: Tile, part: Tensor) -> tuple[Tensor, ...]:
        spread, mean = torch.var_mean(part.to(dtype), over.dims, correction=0, keepdim=over.keepdim)
        return mean, spread

    def finish(mean: Tensor, spread: Tensor) -> Any:
        spread = spread * over.count / freedom
        return (spread.sqrt() if "std" in cut.name else spread, mean)[: len(cut.results)]

    moments = [over.temporary(dtype) for _ in range(2)]
    over.add(compute, moments, merge=merge_moments, workspace=prod(over.shape) * dtype.itemsize)
    cut.map(finish, cut.results, *moments)


@rule("linalg_vector_norm", "merged over tiles")
def norm(cut: Lowering) -> None:
    order = cut.args.ord
    if not order > 0:
        raise WholeError

    def merge(totals: list[Tensor], parts: list[Tensor], share: float) -> None:
        both = torch.stack([totals[0], parts[0].to(totals[0].dtype)])
        totals[0].copy_(torch.linalg.vector_norm(both, order, 0))

    Reduction(cut).add(cut.again(), cut.results, merge=merge, selects=order == inf)
