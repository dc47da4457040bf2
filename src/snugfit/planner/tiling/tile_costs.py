"""Dry runs of single tiles. Loops that are alike share them, whichever tensors they stream."""

from collections.abc import Mapping
from typing import NamedTuple

from snugfit.cost import Device
from snugfit.graph.access import Access, Box, Dataflow, Shape, Span, extents, volume
from snugfit.graph.loops import Call, Loop, Piece, round_of
from snugfit.planner.tiling.patterns import Patterns


class Edge(NamedTuple):
    """A piece that a tile reads from outside its loop, or makes for a sink."""

    place: int  # of its buffer among those of the loop's pattern
    nbytes: int
    shape: Shape
    last_use: int  # a call's number


class TileCost(NamedTuple):
    seconds: float  # of its kernels
    flops: int
    traffic: int
    reads: list[Edge]
    writes: list[Edge]
    levels: list[int]  # the bytes held during each call, without those of `reads`
    accumulators: int  # bytes that sum a narrow result in float32
    widest: int  # the most elements in a tensor that a kernel sees
    axes: int  # and the most axes
    is_regular: bool  # nothing reaches across a cut, so no tile is larger than the first


class TileCosts:
    def __init__(self, flow: Dataflow, device: Device) -> None:
        self._flow, self._device = flow, device
        self.patterns = Patterns(flow)
        self._known: dict[object, TileCost] = {}

    def of(self, loop: Loop, index: tuple[int, ...], scratch: Mapping[int, int]) -> TileCost:
        """`scratch` has, by op, the most that a tile was measured to take beside its results."""
        number, buffers = self.patterns.of(loop)
        if scratch:
            return self._dry_run(loop, index, buffers, scratch)
        if (key := (number, loop.grid, index)) not in self._known:
            self._known[key] = self._dry_run(loop, index, buffers, {})
        return self._known[key]

    def _dry_run(
        self,
        loop: Loop,
        index: tuple[int, ...],
        buffers: tuple[int, ...],
        measured: Mapping[int, int],
    ) -> TileCost:
        flow, places = self._flow, {buffer: place for place, buffer in enumerate(buffers)}
        pieces, calls = round_of(flow, loop, index)
        merges = {sink.op: sink.merges for sink in loop.sinks}
        last_use = {used[0]: n for n, call in enumerate(calls) for used in call.inputs if used}
        itemsizes: dict[int, int] = {}
        writes, levels, ending = [], [], [0] * len(calls)
        seconds, flops, traffic, live, accumulators, is_regular = 0.0, 0, 0, 0, 0, True

        def edge(piece: Piece, itemsize: int, unused_until: int) -> Edge:
            nbytes, until = volume(piece.box) * itemsize, last_use.get(piece, unused_until)
            return Edge(places[piece.buffer], nbytes, extents(piece.box), until)

        for number, call in enumerate(calls):
            access, op, made = flow.access[call.op], flow.graph.ops[call.op], 0
            assert access
            for operand, buffer in zip(access.operands, flow.operands[call.op], strict=True):
                itemsizes[buffer] = operand.itemsize
            for piece, result in zip(call.outputs, access.results, strict=True):
                made += (nbytes := volume(piece.box) * result.itemsize)
                ending[last_use.get(piece, number)] += nbytes
                if call.op in merges:
                    writes.append(edge(piece, result.itemsize, number))
                if merges.get(call.op) and result.itemsize < 4:
                    whole = flow.graph.buffers[piece.buffer]
                    accumulators += 2 * (whole.nbytes or whole.streamed)
            read, copied = _operand_bytes(access, call)
            work = int(op.flops * access.share(call.tile))
            moved = read + made * (3 if merges.get(call.op) else 1) + access.overhead
            seconds += self._device.estimate(op, work, moved)
            flops, traffic = flops + work, traffic + moved
            if (scratch := measured.get(call.op)) is None:
                scratch = access.scratch(call.tile, op.workspace)
            levels.append(live + made + scratch + copied)
            live += made - ending[number]
            is_regular = is_regular and _is_pointwise(access, call.tile.box)
        reads = [edge(piece, itemsizes[piece.buffer], len(calls)) for piece in pieces]
        boxes = {box for c in calls for box in (*c.tile.boxes, *(p.box for p in c.outputs))}
        largest = max(map(volume, boxes), default=0), max(map(len, boxes), default=0)
        return TileCost(
            seconds, flops, traffic, reads, writes, levels, accumulators, *largest, is_regular
        )


def _operand_bytes(access: Access, call: Call) -> tuple[int, int]:
    """Returns the bytes that a call reads, and those of them that a reshape has to copy."""
    read = copied = 0
    for operand, box, used in zip(access.operands, call.tile.boxes, call.inputs, strict=True):
        read += (nbytes := volume(used[1] if used else box) * operand.itemsize)
        if operand.view and any(len(strand.axes) > 1 for strand in operand.view):
            copied += nbytes
    return read, copied


def _is_pointwise(access: Access, part: Box) -> bool:
    """Returns whether each operand follows the axes along which `part` is cut one to one."""
    return all(
        operand.view is None and span == Span(span.axis)
        for operand in access.operands
        for span in operand.spans
        if span and part[span.axis] != (0, access.domain[span.axis])
    )
