"""Which rank runs which tiles of a loop, and what the ranks then have to send each other."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice, product
from typing import NamedTuple

from snugfit.graph.access import Box, Dataflow, extents, overlap, volume
from snugfit.graph.loops import Loop, Sink, joined, owned_by, round_of

Shares = tuple[tuple[Box, int], ...]  # the boxes that a buffer was made in, and the rank of each
Needs = Mapping[int, Sequence[Box]]  # by buffer


class Delivery(NamedTuple):
    buffer: int
    box: Box
    sender: int
    receiver: int


def tiles_of(loop: Loop, rank: int, ranks: int) -> Iterator[tuple[int, ...]]:
    """Neighbours stay together, so that little more than halos has to be sent."""
    first, last = (-(-loop.tiles * at // ranks) for at in (rank, rank + 1))
    return islice(loop.indices(), first, last)


def parts_of(flow: Dataflow, loop: Loop, sink: Sink, ranks: int) -> list[tuple[list[Box], int]]:
    """A box of each of the sink's results, and a rank that makes those, or a part of their sum."""
    access = flow.access[sink.op]
    assert access
    found = {
        (tuple(result.made(owned) for result in access.results), rank): None
        for rank in range(ranks)
        for index in tiles_of(loop, rank, ranks)
        if (owned := owned_by(access, sink, loop.grid, index)) is not None
    }
    return [(list(boxes), rank) for boxes, rank in found]


def shares_of(flow: Dataflow, loop: Loop, ranks: int) -> dict[int, Shares]:
    """Returns which rank makes which box of each result. Merged ones are whole on every rank,
    and are left out."""
    found = {}
    for sink in (sink for sink in loop.sinks if not sink.merges):
        parts = parts_of(flow, loop, sink, ranks)
        for at, buffer in enumerate(flow.graph.ops[sink.op].writes):
            if buffer in sink.buffers:
                found[buffer] = tuple((boxes[at], rank) for boxes, rank in parts)
    return found


def needs_of(flow: Dataflow, loop: Loop, tiles: Iterable[tuple[int, ...]]) -> Needs:
    """What these tiles read, apart from buffers that they take in one piece."""
    needs: dict[int, list[Box]] = defaultdict(list)
    for index in tiles:
        for buffer, box in round_of(flow, loop, index).reads:
            needs[buffer].append(box)
    return dict(needs)


def deliveries(buffer: int, shares: Shares, needs: Sequence[Sequence[Box]]) -> Iterator[Delivery]:
    """`needs` has the boxes of each rank."""
    for (there, sender), (receiver, boxes) in product(shares, enumerate(needs)):
        if sender != receiver:
            parts = [part for box in boxes if volume(part := overlap(there, box))]
            yield from (Delivery(buffer, box, sender, receiver) for box in joined(parts))


def in_rounds(
    wanted: Iterable[Delivery], itemsize: Mapping[int, int], most: int
) -> Iterator[list[Delivery]]:
    """In a round, no rank sends and receives more than `most` bytes."""
    this: list[Delivery] = []
    load: dict[int, int] = defaultdict(int)
    for whole in wanted:
        size, ends = itemsize[whole.buffer], (whole.sender, whole.receiver)
        for box in _halved(whole.box, max(1, most // 2 // size)):
            if this and any(load[rank] + volume(box) * size > most for rank in ends):
                yield this
                this, load = [], defaultdict(int)
            this.append(whole._replace(box=box))
            for rank in ends:
                load[rank] += volume(box) * size
    yield from [this] if this else ()


def _halved(box: Box, most: int) -> Iterator[Box]:
    if volume(box) <= most:
        yield box
        return
    axis = extents(box).index(max(extents(box)))
    start, stop = box[axis]
    for half in (start, (start + stop) // 2), ((start + stop) // 2, stop):
        yield from _halved((*box[:axis], half, *box[axis + 1 :]), most)
