"""Access rules: which part of its operands a part of an op's work needs.

An op's work is a *domain*, with one axis for each way to cut it. A *box* is a half-open range on
each axis of a domain or of a tensor.
"""

from math import prod
from operator import add
from typing import NamedTuple

from snugfit.graph.graph import Graph

Shape = tuple[int, ...]
Range = tuple[int, int]
Box = tuple[Range, ...]


def whole(shape: Shape) -> Box:
    return tuple([(0, size) for size in shape])


def extents(box: Box) -> Shape:
    return tuple([stop - start for start, stop in box])


def volume(box: Box) -> int:
    count = 1
    for start, stop in box:
        count *= stop - start
    return count


def overlap(one: Box, other: Box) -> Box:
    pairs = zip(one, other, strict=True)
    return tuple([(max(a, c), max(a, c, min(b, d))) for (a, b), (c, d) in pairs])


def hull(one: Box, other: Box) -> Box:
    """Returns the least box that holds both."""
    if one == other:
        return one
    return tuple([(min(a, c), max(b, d)) for (a, b), (c, d) in zip(one, other, strict=True)])


def bulk(tensors: list[int], workspace: int) -> int:
    """Returns the bytes by which an op counts as large. Workspace can dwarf its tensors."""
    return max([*tensors, workspace // 4])


class Span(NamedTuple):
    """An affine map from one axis of the domain to one axis of an operand.

    Position `i` on an axis of the domain needs the positions from `(i * step + low) // per` to
    `(i * step + high) // per` of an operand, as far as those exist.

    The defaults are a pointwise op. `step` is the stride of a window, `per` of an inverse one.
    """

    axis: int
    step: int = 1
    per: int = 1
    low: int = 0
    high: int = 0

    def of(self, part: Range, size: int) -> Range:
        """Returns the range of an operand of this `size` that a range of the domain needs."""
        _, step, per, low, high = self
        start, stop = (part[0] * step + low) // per, ((part[1] - 1) * step + high) // per + 1
        if 0 <= start <= stop <= size:
            return start, stop
        start = min(size, max(0, start))
        return start, max(start, min(size, stop))

    def is_inside(self, part: Range, size: int) -> bool:
        """Returns whether all that a range of the domain needs exists, with no padding."""
        last = ((part[1] - 1) * self.step + self.high) // self.per
        return part[0] * self.step + self.low >= 0 and last < size

    @property
    def has_halo(self) -> bool:
        return self.high - self.low >= self.step


class Strand(NamedTuple):
    """Axes of a buffer that are laid end to end, and the axes of a view that walk along them.

    A strided view is a few of these.
    """

    axes: tuple[int, ...]  # outermost first
    offset: int
    steps: tuple[tuple[int, int], ...]  # an axis of the view, and its step

    def first(self, box: Box) -> int:
        return self.offset + sum([box[axis][0] * step for axis, step in self.steps])

    def last(self, box: Box) -> int:
        return self.offset + sum([(box[axis][1] - 1) * step for axis, step in self.steps])


class Operand(NamedTuple):
    shape: Shape
    itemsize: int
    spans: tuple[Span | None, ...]  # None for an axis that is needed whole
    base: Shape | None  # of its buffer; None if that has to be in memory in one piece
    view: tuple[Strand, ...] | None = None  # None if it is the buffer as it is

    def needed(self, part: Box) -> Box:
        pairs = zip(self.spans, self.shape, strict=True)
        return tuple([span.of(part[span.axis], n) if span else (0, n) for span, n in pairs])

    def with_remainder(self, box: Box) -> Box:
        """Returns a needed box, with any last positions that are too few for another stride."""
        triples = zip(box, self.spans, self.shape, strict=True)
        return tuple([(a, n if s and (n - b) * s.per < s.step else b) for (a, b), s, n in triples])

    def in_buffer(self, box: Box) -> Box:
        """Returns the least box of the buffer that holds a box of the view."""
        if self.view is None or self.base is None:
            return box
        found = list(whole(self.base))
        for strand in self.view:
            first, last = strand.first(box), strand.last(box)
            inner = prod([self.base[axis] for axis in strand.axes])
            for axis in strand.axes:
                inner //= self.base[axis]
                (low, first), (high, last) = divmod(first, inner), divmod(last, inner)
                found[axis] = low, high + 1
                if low != high:
                    break
        return tuple(found)


class Result(NamedTuple):
    shape: Shape
    itemsize: int
    axes: tuple[int | None, ...]  # of the domain; None for an axis that is made whole

    def made(self, part: Box) -> Box:
        pairs = zip(self.axes, self.shape, strict=True)
        return tuple([(0, size) if axis is None else part[axis] for axis, size in pairs])

    def extents(self, part: Box) -> Shape:
        pairs = zip(self.axes, self.shape, strict=True)
        return tuple([n if at is None else part[at][1] - part[at][0] for at, n in pairs])


class Tile(NamedTuple):
    """The part of its work that an op is asked for, and the boxes of its operands for that."""

    box: Box  # of the domain
    boxes: tuple[Box, ...]  # of each operand


class Access(NamedTuple):
    """An op's access rule: its domain, and how each operand and result maps to that.

    An axis of the domain that a result lacks is reduced: if it is cut, parts are merged.
    """

    domain: Shape
    cuttable: tuple[int, ...]
    operands: tuple[Operand, ...]
    results: tuple[Result, ...]
    gates: tuple[tuple[int, ...], ...] = ()  # where one of these sets of operands is zero, so is it
    copies: int = 1  # how often its kernel may copy tiles into a layout that it likes
    overhead: int = 0  # workspace that does not shrink with the tile
    # Axes on which it treats every position alike, and adds up the parts if it reduces them.
    uniform: tuple[int, ...] = ()
    unfolds: int | None = None  # an operand whose halo takes workspace as the rest of it does
    spare: tuple[int, ...] = ()  # axes that are worth cutting only for the sake of a heavy tensor
    # If its workspace holds one sample of `unfolds`: the padding on the last axes of that.
    margins: Shape = ()
    alone: bool = False  # it needs a loop of its own: its neighbours cut an axis that it cannot
    outer: int | None = None  # an axis to cut as well, if what the others leave whole does not fit

    @property
    def reduced(self) -> set[int]:
        return {a for a in self.cuttable if any(a not in result.axes for result in self.results)}

    @property
    def tensors(self) -> list[Operand | Result]:
        return [*self.operands, *self.results]

    def share(self, tile: Tile) -> float:
        return volume(tile.box) / prod(self.domain)

    def made(self, tile: Tile) -> int:
        """Returns the bytes of a tile's results."""
        return sum([volume(result.made(tile.box)) * result.itemsize for result in self.results])

    def scratch(self, tile: Tile, workspace: int) -> int:
        """Returns the workspace of a tile, given that of the whole op."""
        share = self.share(tile)
        if (at := self.unfolds) is not None:
            sizes = extents(tile.boxes[at]), self.operands[at].shape
            share = max(share, self._held(sizes[0]) / self._held(sizes[1]))
        nbytes = int(workspace * share) + self.overhead
        if not self.copies:
            return nbytes
        pairs = zip(self.operands, tile.boxes, strict=True)
        read = sum([volume(box) * operand.itemsize for operand, box in pairs if any(operand.spans)])
        return nbytes + self.copies * (read + self.made(tile))

    def _held(self, shape: Shape) -> int:
        return prod(map(add, shape[-len(self.margins) :], self.margins) if self.margins else shape)


class Dataflow(NamedTuple):
    """A graph with no ops in place, and the access rules of its ops. An op with none runs whole."""

    graph: Graph
    access: tuple[Access | None, ...]
    operands: tuple[tuple[int, ...], ...]  # for each op, the buffer of each operand
    exacting: frozenset[int] = frozenset()  # ops that must read the very bits that later ops do
    # Pages that are streamed, and what is as large as one of them, such as its gradient.
    heavy: frozenset[int] = frozenset()
    ranks: int = 1  # that share the tiles of each loop
    is_partial: bool = False  # ops that have room were not given their rules
