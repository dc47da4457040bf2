"""Ops that treat each element, or each line along some axes, by itself."""

from typing import Any

import torch
from torch import Tensor

from snugfit.capture.rules.boxes import empty_as
from snugfit.capture.rules.lowering import EITHER, FIRST, Lowering, WholeError, trailing
from snugfit.capture.rules.table import LISTS, POINTWISE, RULES, Rule, rule
from snugfit.capture.values import Ref
from snugfit.graph.access import Tile

_UNTAGGED = """
    _to_copy masked_fill floor_divide rsub fill hardswish hardtanh leaky_relu elu celu mish
    hardsigmoid threshold _prelu_kernel _prelu_kernel_backward elu_backward hardswish_backward
    hardsigmoid_backward hardtanh_backward leaky_relu_backward mish_backward softplus_backward
    hardshrink_backward softshrink_backward native_dropout_backward __and__ __or__
"""
_SHORT_INDEX = 64  # entries along the axis of a scatter, for that axis to be cut too


@rule(_UNTAGGED, "element by element, with broadcasting")
def pointwise(cut: Lowering) -> None:
    domain = tuple(cut.result.layout.shape)
    if cut.kernel.operator.random or any(r.layout.shape != domain for r in cut.results if r):
        raise WholeError
    cut.tile(
        cut.again(**({"memory_format": None} if cut.get("memory_format") else {})),
        domain,
        [(ref, trailing(ref, domain)) for ref in cut.refs],
        [(result, range(len(domain))) for result in cut.results],
        gates=_gates(cut),
        workspace=cut.kernel.prediction.workspace,
        copies=0,
        uniform=True,
    )


RULES[POINTWISE] = Rule(pointwise, "element by element, with broadcasting", is_cached=True)


@rule(LISTS, "for a list of one tensor, as the op on that tensor is")
def listed(cut: Lowering) -> None:
    name = cut.name.removeprefix(LISTS)
    if any(type(item) is tuple and len(item) > 1 for item in cut.kernel.args):
        raise WholeError
    if name == "norm":
        return RULES["linalg_vector_norm"].lower(cut)
    if name in ("max", "powsum", "copy", "mm"):
        raise WholeError
    return pointwise(cut)


def _gates(cut: Lowering) -> tuple[tuple[int, ...], ...]:
    both = len(cut.refs) == 2
    if cut.name in ("add", "sub"):
        return ((0, 1),) * both
    if cut.name == "mul" and both:
        return EITHER
    is_scaled = cut.name in ("mul", "neg", "clone", "_to_copy") or cut.name.endswith("_backward")
    return FIRST * (is_scaled and isinstance(cut.kernel.args[0], Ref))


@rule("copy", "element by element, with broadcasting")
def copy(cut: Lowering) -> None:
    domain, source = tuple(cut.result.layout.shape), cut.args.src
    if len(source.layout.shape) > len(domain):
        raise WholeError

    def compute(tile: Tile, part: Tensor) -> Tensor:
        return part.to(cut.device).expand([stop - start for start, stop in tile.box]).clone()

    operands, results = [(source, trailing(source, domain))], [(cut.result, range(len(domain)))]
    converts = (source.layout.dtype, source.layout.device) != (cut.result.layout.dtype, cut.device)
    cut.tile(compute, domain, operands, results, gates=FIRST, copies=int(converts))


@rule("log_sigmoid_forward log_sigmoid_backward", "element by element, with broadcasting")
def log_sigmoid(cut: Lowering) -> None:
    """Lowers both passes, without reading the buffer that the forward op leaves."""
    if cut.name.endswith("backward"):
        return cut.map(lambda g, x: g * (-x).sigmoid(), cut.results, *cut.refs[:2], gates=FIRST)
    cut.map(torch.nn.functional.logsigmoid, cut.results[:1], cut.args.self)
    if cut.results[1].nbytes:
        return cut.map(lambda x: (-x.abs()).exp_(), cut.results[1:], cut.args.self)
    return cut.whole(lambda: None, cut.results[1:])


@rule(
    """_softmax _safe_softmax _log_softmax _softmax_backward_data _log_softmax_backward_data cumsum
    cumprod logcumsumexp sort topk glu glu_backward flip roll gather index_select index_add
    index_copy index_fill""",
    "whole along its own axes, and cut along the others",
)
def along(cut: Lowering) -> None:
    domain = tuple(cut.result.layout.shape)
    dims = cut.get("dims", [cut.get("dim")])
    if not (dims and domain):
        raise WholeError
    own, everywhere = {dim % len(domain) for dim in dims}, range(len(domain))
    operands: list[Any] = [(ref, everywhere if ref.layout.shape else ()) for ref in cut.refs]
    if cut.name.startswith("index"):
        operands[1] = cut.args.index, [None] * len(cut.args.index.layout.shape)
    elif cut.name == "gather":
        own |= {a for a in everywhere if cut.args.self.layout.shape[a] != domain[a]}
    results = [(result, everywhere) for result in cut.results]
    gates, workspace = FIRST * ("backward" in cut.name), cut.kernel.prediction.workspace
    cut.tile(cut.again(), domain, operands, results, whole=own, gates=gates, workspace=workspace)


@rule("index index_put _index_put_impl", "with one vector of indices, cut along the other axes")
def indexed(cut: Lowering) -> None:
    domain, given = tuple(cut.result.layout.shape), cut.args.indices
    vectors = [(dim, index) for dim, index in enumerate(given) if index is not None]
    (dim, index), everywhere = vectors[0], range(len(domain))
    is_vector = len(index.layout.shape) == 1 and index.layout.dtype in (torch.int32, torch.int64)
    others = cut.refs[:1] + cut.refs[2:]
    if (
        len(vectors) > 1
        or not is_vector
        or any(len(it.layout.shape) > len(domain) for it in others)
    ):
        raise WholeError
    operands: list[Any] = [(ref, trailing(ref, domain)) for ref in others]
    operands.insert(1, (index, [None]))
    cut.tile(cut.again(), domain, operands, [(cut.result, everywhere)], whole=[dim])


@rule("scatter scatter_add", "cut along the other axes, and along its own if its index is short")
def scatter(cut: Lowering) -> None:
    domain, again = tuple(cut.result.layout.shape), cut.again()
    dim, everywhere = cut.args.dim % len(domain), range(len(domain))
    shapes = [ref.layout.shape for ref in cut.refs[1:]]
    if any(len(shape) != len(domain) for shape in shapes):
        raise WholeError
    whole = {a for a in everywhere if a != dim and any(s[a] != domain[a] for s in shapes)}
    whole |= {dim} if shapes[0][dim] * _SHORT_INDEX > domain[dim] else set()

    def compute(tile: Tile, target: Tensor, index: Tensor, *rest: Tensor) -> Any:
        start, stop = tile.box[dim]
        if stop - start == domain[dim]:
            return again(tile, target, index, *rest)
        # What belongs to other tiles goes to one extra place.
        wider = empty_as(target, [n + (axis == dim) for axis, n in enumerate(target.shape)])
        wider.narrow(dim, 0, stop - start).copy_(target)
        local = torch.where((index >= start) & (index < stop), index - start, stop - start)
        return again(tile, wider, local, *rest).narrow(dim, 0, stop - start)

    others = [None if axis == dim else axis for axis in everywhere]
    operands: Any = [(cut.refs[0], everywhere), *((ref, others) for ref in cut.refs[1:])]
    cut.tile(compute, domain, operands, [(cut.result, everywhere)], whole=whole)


@rule("tril triu", "element by element, with the diagonal moved to each tile")
def triangle(cut: Lowering) -> None:
    domain, again = cut.result.layout.shape, cut.again()

    def compute(tile: Tile, part: Tensor) -> Any:
        return again(tile, part, diagonal=cut.args.diagonal + tile.box[-2][0] - tile.box[-1][0])

    everywhere = range(len(domain))
    cut.tile(compute, domain, [(cut.args.self, everywhere)], [(cut.result, everywhere)])
