"""Gives each buffer of an outline its offset in the arena.

Where a tensor is handed from one buffer to the next, the two can be *tied*, so that it stays where
it is. A run of tied buffers is placed as one block around them all, which may take more room. So
ties are made as far as the room allows, and the other tensors are moved.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from snugfit.embedded.schedule.outline import EFFORT, Handover, Outline
from snugfit.graph import Graph
from snugfit.graph.lifetimes import uses
from snugfit.planner.placement import Block, first_fault, place

_MOST_SETTLED = 32  # of the moves, the largest

Blocks = dict[int, Block]  # by buffer
Offsets = dict[int, int]


class Arena(NamedTuple):
    nbytes: int
    offsets: tuple[int, ...]  # for each buffer; 0 for one that is elsewhere
    regions: tuple[int, ...] = ()  # if it is split, the bytes of each; offsets run through them


class _Chain(NamedTuple):
    """A chain of buffers that are tied, one after another."""

    block: Block  # around them all
    first: int
    last: int
    first_offset: int = 0  # within that block
    last_offset: int = 0

    @property
    def area(self) -> int:
        return (self.block.upper - self.block.lower) * self.block.size

    def joined(self, later: "_Chain", handover: Handover) -> "_Chain":
        gap = (
            self.last_offset + handover.source.offset - later.first_offset - handover.target.offset
        )
        mine, theirs = max(0, -gap), max(0, gap)  # where the two blocks start in the new one
        size = max(mine + self.block.size, theirs + later.block.size)
        block = Block(self.block.lower, later.block.upper, size)
        offsets = mine + self.first_offset, theirs + later.last_offset
        return _Chain(block, self.first, later.last, *offsets)


def arrange(outline: Outline, capacity: int) -> Arena:
    """Places the buffers within `capacity` if it finds a way, and else in as little as it can."""
    blocks = blocks_of(outline.graph)
    offsets = offsets_for(blocks, outline.handovers, capacity)
    numbers = range(len(outline.graph.buffers))
    return Arena(height_of(blocks, offsets), tuple(offsets.get(buffer, 0) for buffer in numbers))


def offsets_for(blocks: Blocks, handovers: Sequence[Handover], capacity: int) -> Offsets:
    free = [it for it in handovers if not _waste(blocks, it)]
    tried = []
    for ties in dict.fromkeys([_affordable(blocks, handovers, capacity), tuple(free), ()]):
        tried.append(offsets := _placed(blocks, ties, capacity))
        if height_of(blocks, offsets) <= capacity:
            break
    return _settled(blocks, min(tried, key=lambda it: height_of(blocks, it)), handovers)


def blocks_of(graph: Graph) -> Blocks:
    """Returns each buffer's size and lifetime. Op `i` runs at the time `i + 1`, after a time for
    the caller to write the inputs."""
    made = {buffer: at + 1 for at, op in enumerate(graph.ops) for buffer in op.writes}
    replaced = {it.overwrites: made[b] for b, it in enumerate(graph.buffers) if b in made}
    blocks = {}
    for buffer, read_at in enumerate(uses(graph, range(len(graph.ops)))):
        it, lower = graph.buffers[buffer], made.get(buffer, 0)
        last = len(graph.ops) if it.kind.lasting else max((at + 1 for at in read_at), default=lower)
        if it.nbytes:
            blocks[buffer] = Block(lower, replaced.get(buffer, last + 1), it.nbytes)
    return blocks


def _waste(blocks: Blocks, handover: Handover) -> int:
    """Returns the bytes times the time that tying it would hold for nothing."""
    ends = handover.source, handover.target
    one, other = (_Chain(blocks[it.buffer], it.buffer, it.buffer) for it in ends)
    return one.joined(other, handover).area - one.area - other.area


def _affordable(
    blocks: Blocks, handovers: Sequence[Handover], capacity: int
) -> tuple[Handover, ...]:
    """Returns the ties that keep the bytes held at each time within the capacity, the cheapest
    first."""
    load = np.zeros(max((block.upper for block in blocks.values()), default=0), np.int64)
    for lower, upper, size, _ in blocks.values():
        load[lower:upper] += size
    by_end = {buffer: _Chain(block, buffer, buffer) for buffer, block in blocks.items()}
    ties = []
    for handover in sorted(handovers, key=lambda it: _waste(blocks, it)):
        one, other = by_end[handover.source.buffer], by_end[handover.target.buffer]
        both, after = one.joined(other, handover), load.copy()
        for lower, upper, size, _ in one.block, other.block:
            after[lower:upper] += both.block.size - size
        if after.max() <= max(capacity, load.max()):
            by_end[both.first] = by_end[both.last] = both
            load = after
            ties.append(handover)
    return tuple(sorted(ties, key=lambda it: it.target))


def _groups(blocks: Blocks, ties: Iterable[Handover]) -> list[Offsets]:
    """Returns, for each run of tied buffers, their offsets from the first. `ties` are in order of
    time."""
    by_last = {buffer: {buffer: 0} for buffer in blocks}
    for source, target, _ in ties:
        group = by_last[target.buffer] = by_last.pop(source.buffer)
        group[target.buffer] = group[source.buffer] + source.offset - target.offset
    return list(by_last.values())


def _placed(blocks: Blocks, ties: Iterable[Handover], capacity: int) -> Offsets:
    groups = _groups(blocks, ties)
    lows = [min(group.values()) for group in groups]
    around = [
        Block(blocks[min(it)].lower, blocks[max(it)].upper, height_of(blocks, it) - low)
        for it, low in zip(groups, lows, strict=True)
    ]
    bases = place(around, capacity, effort=EFFORT).offsets
    return {
        buffer: base + offset - low
        for group, low, base in zip(groups, lows, bases, strict=True)
        for buffer, offset in group.items()
    }


def height_of(blocks: Blocks, offsets: Offsets) -> int:
    return max((offset + blocks[buffer].size for buffer, offset in offsets.items()), default=0)


def _settled(blocks: Blocks, offsets: Offsets, handovers: Sequence[Handover]) -> Offsets:
    """Ties more buffers, where a hole lets one of two runs slide to meet the other."""

    def gap(it: Handover) -> int:
        source, target = (offsets[spot.buffer] + spot.offset for spot in (it.source, it.target))
        return source - target

    height = height_of(blocks, offsets)
    for handover in sorted(filter(gap, handovers), key=lambda it: -it.nbytes)[:_MOST_SETTLED]:
        groups = _groups(blocks, (it for it in handovers if not gap(it)))
        for spot, shift in (handover.target, gap(handover)), (handover.source, -gap(handover)):
            (group,) = (group for group in groups if spot.buffer in group)
            slid = offsets | {buffer: offsets[buffer] + shift for buffer in group}
            if not first_fault(list(blocks.values()), [slid[buffer] for buffer in blocks], height):
                offsets = slid
                break
    return offsets
