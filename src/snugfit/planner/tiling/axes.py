"""Finds the *directions* that run through a graph, such as batch, height or tokens, and picks
those along which each op is cut. A poor pick costs time or memory, and never changes a result."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator
from math import prod
from typing import NamedTuple

from snugfit.graph import Kind, Op
from snugfit.graph.access import Access, Dataflow, Operand, Result, bulk

_AS_GOOD = 0.9  # a direction that runs through this share of the best one's bytes is as good
_OF_WEIGHTS = 0.5  # a direction that a weight has is more likely features than data
_DEEPEST_FOLD = 3
_HEAVIER = 8  # beside a heavy tensor, one that is this many times smaller is not worth cutting


class TileAxis(NamedTuple):
    """A direction within an axis. An axis has several if a reshape has folded them together."""

    direction: int
    axis: int
    size: int
    unit: int


class TileSpec(NamedTuple):
    tile_axes: tuple[TileAxis, ...]  # those to cut along, outermost first
    merges: bool  # one of them is reduced, so its results are complete only after the loop
    follows: tuple[frozenset[int], ...]  # for each operand, the directions that cut it too
    haloed: frozenset[int]
    nbytes: int  # its bulk
    is_alone: bool = False  # a neighbour's cuts would leave it, or a heavy tensor of it, whole
    outer: TileAxis | None = None  # to cut along too, where the others achieve too little

    @property
    def directions(self) -> set[int]:
        return {tile_axis.direction for tile_axis in self.tile_axes}


def _bulk(access: Access, op: Op) -> int:
    return bulk([prod(tensor.shape) * tensor.itemsize for tensor in access.tensors], op.workspace)


def choose_tile_specs(flow: Dataflow, grain: int) -> dict[int, TileSpec]:
    """Returns how to cut each op that has a rule, and a bulk of more than `grain` bytes."""
    sizes = {op: _bulk(a, flow.graph.ops[op]) for op, a in enumerate(flow.access) if a}
    rules = {op: a for op, a in enumerate(flow.access) if a and sizes[op] > grain}
    directions = _Directions(flow, rules)
    tile_axes = {op: list(directions.tile_axes(op, access)) for op, access in rules.items()}
    score: Counter[int] = Counter()
    of_weights: set[int] = set()
    for op, access in rules.items():
        score.update(dict.fromkeys((c.direction for c in tile_axes[op]), sizes[op]))
        for operand, buffer in zip(access.operands, flow.operands[op], strict=True):
            if flow.graph.buffers[buffer].kind in (Kind.WEIGHT, Kind.PAGED):
                of_weights |= _along(operand, tile_axes[op])
    merit = {d: nbytes * (_OF_WEIGHTS if d in of_weights else 1) for d, nbytes in score.items()}
    specs = {}
    for op, access in rules.items():
        usual = [tile_axis for tile_axis in tile_axes[op] if tile_axis.axis not in access.spare]
        chosen = _by_merit(access, usual, merit, sizes[op], grain)
        heavy = _for_heavy(flow, op, access, tile_axes[op], chosen, grain)
        spec = _spec(access, heavy or chosen, sizes[op])
        if heavy and (flow.graph.ops[op].flops or access.spare):
            # Each direction makes it read an operand again, as a halo does.
            spec = spec._replace(haloed=frozenset(spec.directions), is_alone=True)
        outer = next((it for it in tile_axes[op] if it.axis == access.outer), None)
        spec = spec._replace(outer=outer)
        specs[op] = spec._replace(is_alone=True) if access.alone else spec
    return specs


def _for_heavy(
    flow: Dataflow,
    op: int,
    access: Access,
    tile_axes: list[TileAxis],
    usual: list[TileAxis],
    grain: int,
) -> list[TileAxis]:
    """Returns the axes along the rows of an op's heavy tensor, which lie in one piece. Empty with
    no such tensor.

    If those leave another large tensor whole, it adds the `usual` ones, or else the heavy tensor's
    other axes.
    """
    buffers = (*flow.operands[op], *flow.graph.ops[op].writes)
    found = [pair for pair in zip(access.tensors, buffers, strict=True) if pair[1] in flow.heavy]
    # Logits can be just as large as their weight. A result may be that weight's gradient.
    found.sort(key=lambda it: (flow.graph.buffers[it[1]].kind is Kind.PAGED, type(it[0]) is Result))
    heavy = found[-1][0] if found else None
    if not heavy or not (axes := _axes_of(heavy)):
        return []

    def is_large(tensor: Operand | Result) -> bool:
        return _HEAVIER * prod(tensor.shape) > prod(heavy.shape)

    # Parts are merged in memory, so a reduced axis is no good for a large result.
    unmerged = (a for a in axes if not any(is_large(r) and a not in r.axes for r in access.results))
    axis = next(unmerged, axes[0])
    leaves_large = any(is_large(t) and axis not in _axes_of(t) for t in access.tensors)
    more = [c for c in usual if leaves_large and c.axis not in access.reduced]
    if leaves_large and not more:  # a weight's gradient is summed over the tokens
        more = [c for c in tile_axes if c.axis in axes and c.axis not in access.reduced]
    # An activation can be as large as a weight by chance, and then a row may be a whole sample.
    rows, nbytes = [axis], prod(heavy.shape) * heavy.itemsize
    for inner in axes[axes.index(axis) + 1 : -1]:
        if prod(access.domain[it] for it in rows) * grain < nbytes and inner not in access.reduced:
            rows.append(inner)
    return [tile_axis for tile_axis in tile_axes if tile_axis.axis in rows or tile_axis in more]


def _axes_of(tensor: Operand | Result) -> list[int]:
    """Returns the axes of the domain that cut it, from the outermost in its buffer."""
    if isinstance(tensor, Result):
        return [axis for axis in tensor.axes if axis is not None]
    order: Iterable[int] = range(len(tensor.shape))
    if tensor.view:
        strands = sorted(tensor.view, key=lambda strand: strand.axes)
        order = (axis for it in strands for axis, _ in sorted(it.steps, key=lambda s: -s[1]))
    return [span.axis for at in order if (span := tensor.spans[at])]


def _along(operand: Operand, tile_axes: list[TileAxis]) -> frozenset[int]:
    axes = {span.axis for span in operand.spans if span}
    return frozenset(tile_axis.direction for tile_axis in tile_axes if tile_axis.axis in axes)


def _by_merit(
    access: Access, tile_axes: list[TileAxis], merit: dict[int, float], nbytes: int, grain: int
) -> list[TileAxis]:
    chosen: list[TileAxis] = []
    ranked = sorted(tile_axes, key=lambda tile_axis: -merit[tile_axis.direction])
    for tile_axis in ranked:
        is_short = prod(c.size for c in chosen) * grain < nbytes
        if is_short or merit[tile_axis.direction] >= _AS_GOOD * merit[ranked[0].direction]:
            chosen.append(tile_axis)
    # Parts are merged in memory, so a large result that can be cut is cut instead.
    reduced = access.reduced
    merged = [r for r in access.results if not reduced <= set(r.axes)]
    is_large = any(4 * prod(result.shape) * result.itemsize > nbytes for result in merged)
    if is_large and prod(c.size for c in chosen if c.axis not in reduced) * grain >= nbytes:
        chosen = [tile_axis for tile_axis in chosen if tile_axis.axis not in reduced]
    return [tile_axis for tile_axis in tile_axes if tile_axis in chosen]


def _spec(access: Access, chosen: list[TileAxis], nbytes: int) -> TileSpec:
    # A tile that spans a short direction whole is still a small one.
    long = [c for c in chosen if c.size >= min(8, max(other.size for other in chosen))]
    halos = {s.axis for operand in access.operands for s in operand.spans if s and s.has_halo}
    return TileSpec(
        tuple(chosen),
        merges=any(tile_axis.axis in access.reduced for tile_axis in chosen),
        follows=tuple(_along(operand, long) for operand in access.operands),
        haloed=frozenset(tile_axis.direction for tile_axis in chosen if tile_axis.axis in halos),
        nbytes=nbytes,
    )


class _Directions:
    """A union-find over the axes of domains and of buffers. The largest tensors are linked first,
    and two axes of one op never join: the queries and keys of attention stay apart."""

    def __init__(self, flow: Dataflow, rules: dict[int, Access]) -> None:
        self._numbers: dict[Hashable, int] = {}
        self._parent: list[int] = []
        self._owners: list[set[Hashable]] = []
        self._links: list[tuple[int, int, int]] = []
        self._found: list[tuple[int, int, list[tuple[int, int]]]] = []
        for op, access in rules.items():
            for result, buffer in zip(access.results, flow.graph.ops[op].writes, strict=True):
                for at, axis in enumerate(result.axes):
                    if axis is not None and result.shape[at] > 1:
                        ends = self._node(op, axis), self._node(~buffer, at)
                        self._links.append((prod(result.shape), *ends))
            for operand, buffer in zip(access.operands, flow.operands[op], strict=True):
                self._link(op, operand, buffer)
        for _, one, other in sorted(self._links, key=lambda link: -link[0]):
            self._join(one, other)
        self._folds: dict[int, list[tuple[int, int]]] = {}
        for _ in range(2):  # joining the parts of folds can bring more folds together
            self._folds = {}
            for _, node, parts in sorted(self._found, key=lambda fold: -fold[0]):
                known = self._folds.setdefault(self._root(node), parts)
                if [size for _, size in known] == [size for _, size in parts]:
                    for (one, _), (other, _) in zip(known, parts, strict=True):
                        self._join(one, other)

    def tile_axes(self, op: int, access: Access) -> Iterator[TileAxis]:
        if access.alone:  # with no neighbour to agree with, each axis is a direction of its own
            for axis in access.cuttable:
                yield TileAxis(self._node(object(), 0), axis, access.domain[axis], 1)
            return
        seen = set()
        for axis in access.cuttable:
            left = access.domain[axis]
            parts = self._unfolded(self._node(op, axis), left, _DEEPEST_FOLD)
            for direction, size in parts:
                left = max(1, left // size)
                if size > 1 and direction not in seen:
                    seen.add(direction)
                    yield TileAxis(direction, axis, size, left)

    def _unfolded(self, node: int, size: int, depth: int) -> list[tuple[int, int]]:
        parts = self._folds.get(root := self._root(node))
        inner = prod(n for _, n in parts[1:]) if parts else 1
        if not (parts and depth) or size < inner:
            return [(root, size)]
        sized = [(parts[0][0], size // inner), *parts[1:]]
        return [leaf for part, n in sized for leaf in self._unfolded(part, n, depth - 1)]

    def _link(self, op: int, operand: Operand, buffer: int) -> None:
        base, weight = operand.base, prod(operand.shape)
        if base is None:
            return
        strands: dict[tuple[int, ...], list[int]] = defaultdict(list)
        if operand.view is None:
            strands.update({(axis,): [axis] for axis in range(len(base))})
        for strand in operand.view or ():
            strands[strand.axes] = [a for a, _ in sorted(strand.steps, key=lambda s: -s[1])]

        def seen_as(axis: int) -> tuple[int, int]:
            span = operand.spans[axis]
            node = self._node(op, span.axis) if span else self._node(object(), 0)
            return node, operand.shape[axis]

        for axes, walkers in strands.items():
            below = [(self._node(~buffer, axis), base[axis]) for axis in axes if base[axis] > 1]
            above = [seen_as(axis) for axis in walkers if operand.shape[axis] > 1]
            if len(below) == 1 and len(above) > 1:
                self._found.append((weight, below[0][0], above))
            elif len(above) == 1 and len(below) > 1:
                self._found.append((weight, above[0][0], below))
            elif above and below:
                self._links.append((weight, above[0][0], below[0][0]))

    def _node(self, owner: Hashable, axis: int) -> int:
        """An op owns axes under its number, and a buffer under the complement of its number."""
        number = self._numbers.setdefault((owner, axis), len(self._parent))
        if number == len(self._parent):
            self._parent.append(number)
            self._owners.append({owner})
        return number

    def _root(self, node: int) -> int:
        parent = self._parent
        while parent[node] != node:
            parent[node] = parent[parent[node]]
            node = parent[node]
        return node

    def _join(self, one: int, other: int) -> None:
        small, large = sorted(map(self._root, (one, other)), key=lambda n: len(self._owners[n]))
        if self._owners[small].isdisjoint(self._owners[large]):
            self._parent[small] = large
            self._owners[large] |= self._owners[small]
