"""When buffers are needed, and how much memory that takes if nothing is moved."""

from collections.abc import Sequence
from itertools import accumulate

from snugfit.graph.graph import Graph, Kind, Phase

_SCALAR = 8  # bytes


def uses(graph: Graph, order: Sequence[int]) -> list[list[int]]:
    """Returns, for each buffer, the positions in `order` at which it is read."""
    positions: list[list[int]] = [[] for _ in graph.buffers]
    for position, op in enumerate(order):
        for buffer in graph.ops[op].reads:
            positions[buffer].append(position)
    return positions


def live_bytes(graph: Graph, order: Sequence[int], *, evict_idle: bool = False) -> list[int]:
    """Bytes in memory while each op of `order` runs, if buffers live until their last use.

    With `evict_idle`, a movable buffer counts only at the ops that touch it: no plan needs less.
    """
    born = {b: position for position, op in enumerate(order) for b in graph.ops[op].writes}
    change = [0] * (len(order) + 1)
    for index, (buffer, read_at) in enumerate(zip(graph.buffers, uses(graph, order), strict=True)):
        nbytes, kind, start = buffer.nbytes, buffer.kind, born.get(index)
        if evict_idle and kind.movable:
            is_allocated = start is not None and buffer.overwrites is None
            for position in [born[index], *read_at] if is_allocated else read_at:
                change[position] += nbytes
                change[position + 1] -= nbytes
        elif (is_lasting := kind.lasting) or read_at or start is not None:
            last = read_at[-1] if read_at else start or 0
            # Until its op ends, an overwriting buffer is counted as the one that it overwrites.
            change[0 if start is None else start + (buffer.overwrites is not None)] += nbytes
            change[len(order) if is_lasting else last + 1] -= nbytes
    totals = accumulate(change)
    return [total + graph.ops[op].workspace for op, total in zip(order, totals, strict=False)]


def plain_peak(graph: Graph) -> int:
    """Returns the most memory that the ops still to run would take in plain PyTorch."""
    return max(live_bytes(graph, graph.pending), default=0)


def least_peak(graph: Graph, order: Sequence[int]) -> int:
    """Returns the memory that ops in this order need with all that can move out of their way."""
    at_start = sum(graph.buffers[buffer].nbytes for buffer in graph.resident)
    return max([at_start, *live_bytes(graph, order, evict_idle=True)])


def without_spare_outputs(graph: Graph) -> Graph:
    """Beside a scalar loss, a training loop does not keep outputs such as logits."""
    seeds = (b for op in graph.ops if op.phase is Phase.RETURN for b in op.writes)
    sizes = [graph.buffers[b].nbytes for b in seeds if graph.buffers[b].kind is Kind.GRADIENT]
    if not sizes or max(sizes) > _SCALAR:
        return graph
    spare = (
        b._replace(kind=Kind.ACTIVATION) if b.kind is Kind.OUTPUT else b for b in graph.buffers
    )
    return graph._replace(buffers=tuple(spare))


def streamed_peaks(graph: Graph) -> dict[str, int]:
    """Returns, for each tier, the most bytes that buffers in blocks take there at once."""
    peaks = {}
    for tier in {buffer.tier for buffer in graph.buffers if buffer.tier}:
        sizes = tuple(b._replace(nbytes=b.streamed * (b.tier == tier)) for b in graph.buffers)
        bare = graph._replace(buffers=sizes, ops=tuple(o._replace(workspace=0) for o in graph.ops))
        peaks[tier] = max(plain_peak(bare), sum(sizes[b].nbytes for b in graph.resident))
    return peaks


def peak_without_evictions(graph: Graph) -> int:
    """Returns the peak if nothing leaves memory, and only the pages that ops read are loaded."""
    read = {buffer for op in graph.pending for buffer in graph.ops[op].reads}
    away = {buffer for buffer, _ in graph.stored} - read - {*graph.resident}
    buffers = list(graph.buffers)
    for at in (at for at in away if buffers[at].kind is Kind.PAGED):
        buffers[at] = buffers[at]._replace(nbytes=0)
    return plain_peak(graph._replace(buffers=tuple(buffers)))
