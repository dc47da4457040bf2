"""Gives addresses to the live ranges of one tier. A plan holds none: its allocator picks them."""

from collections.abc import Sequence

from snugfit.graph import Buffer
from snugfit.graph.occupancy import LiveRange
from snugfit.planner.placement import Block, place


def addresses_for(held: Sequence[LiveRange], buffers: Sequence[Buffer]) -> list[int]:
    """Returns an address for each, such that no two that are held at once overlap."""
    slots = _slots(held, buffers)
    blocks = [
        Block(held[s[0]].start, held[s[-1]].end, max(held[i].nbytes for i in s)) for s in slots
    ]
    offsets = place(blocks, effort=0).offsets
    addresses = {index: at for slot, at in zip(slots, offsets, strict=True) for index in slot}
    return [addresses[index] for index in range(len(held))]


def _slots(held: Sequence[LiveRange], buffers: Sequence[Buffer]) -> list[list[int]]:
    """Returns runs of live ranges that share an address, as the versions of a tensor do."""
    slots: list[list[int]] = []
    ending: dict[tuple[int, int], list[int]] = {}  # by its last buffer, and when that ends
    for index in sorted(range(len(held)), key=lambda index: held[index].start):
        live_range = held[index]
        old = None if live_range.buffer is None else buffers[live_range.buffer].overwrites
        slot = [] if old is None else ending.pop((old, live_range.start), [])
        if not slot:
            slots.append(slot)
        slot.append(index)
        if live_range.buffer is not None:
            ending[live_range.buffer, live_range.end] = slot
    return slots
