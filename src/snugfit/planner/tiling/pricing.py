"""What a loop costs in time and memory, from a dry run of a few of its tiles."""

from collections import Counter
from collections.abc import Callable
from math import prod
from typing import NamedTuple

from snugfit.graph.access import volume
from snugfit.graph.loops import Call, Loop, Piece, round_of
from snugfit.planner.tiling.study import Study

_PYTHON = 1e-4  # seconds to work out and start one op on one tile


class Estimate(NamedTuple):
    seconds: float  # of compute
    workspace: int
    read: dict[int, int]  # by buffer, the bytes that all tiles together read
    calls: int  # how many were looked at


def estimate(
    study: Study, loop: Loop, is_streamed: Callable[[int], bool], thorough: bool = False
) -> Estimate:
    """By default, from one tile in the middle, which has a halo on every side."""
    uncut = {d for d in range(len(loop.grid)) for s in loop.sinks if _lacks(s.cuts, d)}
    middle = tuple(0 if d in uncut else n // 2 for d, n in enumerate(loop.grid))
    found = _of_tile(study, loop, middle, is_streamed)
    if not thorough:
        return found
    spots = {tuple(min(n - 1, at(n)) for n in loop.grid) for at in _SPOTS} - {middle}
    others = [_of_tile(study, loop, index, is_streamed).workspace for index in spots]
    return found._replace(workspace=max([found.workspace, *others]))


_SPOTS: list[Callable[[int], int]] = [
    *(lambda n: 0, lambda n: 1, lambda n: 2),
    *(lambda n: n // 3, lambda n: n // 2 + 1, lambda n: n - 1),
]


def _lacks(cuts: tuple[tuple[int, int, int], ...], dimension: int) -> bool:
    return all(cut[1] != dimension for cut in cuts)


def _of_tile(
    study: Study, loop: Loop, index: tuple[int, ...], is_streamed: Callable[[int], bool]
) -> Estimate:
    flow, tiles = study.flow, loop.tiles
    reads, calls = round_of(flow, loop, index)
    last_use = {used[0]: n for n, call in enumerate(calls) for used in call.inputs if used}
    sinks = {sink.op: sink for sink in loop.sinks}
    held: dict[Piece, int] = {}
    read: Counter[int] = Counter()
    for piece in reads:
        nbytes = volume(piece.box) * study.itemsize[piece.buffer]
        read[piece.buffer] += nbytes * tiles
        if is_streamed(piece.buffer):
            held[piece] = nbytes
    live = peak = sum(held.values())
    in_flight = live * (tiles > 1)  # the next tile's reads, and the last one's writes
    seconds = 0.0
    for number, call in enumerate(calls):
        sizes = [volume(piece.box) * study.itemsize[piece.buffer] for piece in call.outputs]
        held.update(zip(call.outputs, sizes, strict=True))
        live += sum(sizes)
        merges = call.op in sinks and sinks[call.op].merges
        took, scratch = _of_call(study, call, sum(sizes), merges)
        seconds += took
        peak = max(peak, live + scratch)
        for piece, nbytes in zip(call.outputs, sizes, strict=True):
            if merges and study.itemsize[piece.buffer] < 4:  # it is summed in float32
                in_flight += 2 * study.size[piece.buffer]
            if call.op in sinks and is_streamed(piece.buffer):
                in_flight += 2 * nbytes
        for piece in (*call.outputs, *(used[0] for used in call.inputs if used)):
            if last_use.get(piece, number) == number:
                live -= held.pop(piece, 0)
    return Estimate(seconds * tiles, peak + in_flight, read, len(calls))


def _of_call(study: Study, call: Call, made: int, merges: bool) -> tuple[float, int]:
    """Its seconds, and its workspace."""
    access, op = study.flow.access[call.op], study.ops[call.op]
    assert access
    share = volume(call.tile.box) / prod(access.domain)
    scratch = int(op.workspace * share) + access.overhead + made * (access.copies and not merges)
    traffic = made * (3 if merges else 1) + access.overhead
    for operand, box, used in zip(access.operands, call.tile.boxes, call.inputs, strict=True):
        nbytes = volume(used[1] if used else box) * operand.itemsize
        traffic += nbytes
        scratch += nbytes * (access.copies and any(operand.spans))
        scratch += nbytes * any(len(strand.axes) > 1 for strand in operand.view or ())
    return _PYTHON + study.device.roofline(int(op.flops * share), traffic), scratch
