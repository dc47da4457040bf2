"""Spreads an arena over several regions of RAM. Each buffer lies in one of them.

Buffers are shared out by the bytes that each region holds at each time, and then each region is
placed like an arena of its own.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cache

from snugfit.embedded.lowering import Work
from snugfit.embedded.schedule.arena import Arena, Blocks, blocks_of, height_of, offsets_for
from snugfit.embedded.schedule.outline import Outline
from snugfit.embedded.schedule.search import Option
from snugfit.embedded.schedule.stage import Stage
from snugfit.planner.placement import Block, peak_load

_MOST_SETBACKS = 2000  # of a search for each buffer's region
_TRIES = 4  # at sharing out again, when holes take a region over its size

_Held = tuple[tuple[int, int], ...]  # in one region: times, each with the bytes that it frees


def has_room(work: Work, among: Sequence[Option], regions: Sequence[int]) -> list[Option]:
    """Returns the options whose buffers can be shared out among the regions."""

    @cache
    def alive(start: int) -> list[int]:
        lives = work.lives.items()
        return [work.room_for(tensor) for tensor, (made, last) in lives if made < start <= last]

    @cache
    def fits(sizes: tuple[int, ...]) -> bool:
        blocks = {at: Block(0, 1, size) for at, size in enumerate(sizes)}
        return homes_of(blocks, regions, {}) is not None

    return [
        it
        for it in among
        if it.peak <= max(regions)
        or (it.peak <= sum(regions) and fits(_sizes(work, it.stage, alive(it.stage.start))))
    ]


def _sizes(work: Work, stage: Stage, alive: Sequence[int]) -> tuple[int, ...]:
    """Returns the sizes of the buffers that exist while a stage runs."""
    made = (tensor for task in stage.tasks for tensor in task.writes if not tensor.is_state)
    sizes = [*alive, *(work.room_for(tensor) for tensor in made if tensor not in stage.rings)]
    if overlay := stage.overlay:
        sizes.remove(work.room_for(overlay.old))
        sizes.remove(work.room_for(overlay.new))
        sizes.append(overlay.nbytes)
    sizes += *stage.lasting.values(), peak_load(stage.fleeting.values())
    return tuple(sorted(filter(None, sizes)))


def spread(outline: Outline, regions: Sequence[int]) -> Arena | None:
    """Returns an arena whose parts fit these sizes, if it finds one."""
    blocks, limits = blocks_of(outline.graph), list(regions)
    sources = {it.target.buffer: it.source.buffer for it in outline.handovers}
    for _ in range(_TRIES):
        if (homes := homes_of(blocks, limits, sources)) is None:
            break
        offsets, used = [0] * len(outline.graph.buffers), list[int]()
        for at, size in enumerate(regions):
            own = {buffer: block for buffer, block in blocks.items() if homes[buffer] == at}
            inner = [it for it in outline.handovers if {it.source[0], it.target[0]} <= own.keys()]
            placed = offsets_for(own, inner, size)
            if (height := height_of(own, placed)) > size:
                limits[at] = peak_load(own.values()) - 1
                break
            for buffer, offset in placed.items():
                offsets[buffer] = sum(used) + offset
            used.append(height)
        else:
            return Arena(sum(used), tuple(offsets), tuple(used))
    return None


def homes_of(
    blocks: Blocks, limits: Sequence[int], sources: Mapping[int, int]
) -> dict[int, int] | None:
    """Returns a region for each buffer, such that none ever holds more than its limit.

    It searches depth first, in order of time. A buffer tries the region of the source that it
    overwrites, which may save a move, and then the others in their order.
    """
    order = sorted(blocks, key=lambda it: (blocks[it].lower, -blocks[it].size))
    homes: dict[int, int] = {}
    seen: set[tuple[int, tuple[_Held, ...]]] = set()
    pending: list[tuple[int, int, tuple[_Held, ...]]] = [(0, 0, ((),) * len(limits))]
    while pending and len(seen) < len(order) + _MOST_SETBACKS:
        done, home, held = pending.pop()
        if done:
            homes[order[done - 1]] = home
        if done == len(order):
            return homes
        lower, upper, size, _ = blocks[order[done]]
        held = tuple(tuple(it for it in region if it[0] > lower) for region in held)
        if (done, held) in seen:
            continue
        seen.add((done, held))
        preferred = homes.get(sources.get(order[done], -1))
        for at in sorted(range(len(limits)), key=lambda at: (at == preferred, -at)):
            freed = Counter(dict(held[at])) + Counter({upper: size})
            if freed.total() <= limits[at]:
                after = *held[:at], tuple(sorted(freed.items())), *held[at + 1 :]
                pending.append((done + 1, at, after))
    return None
