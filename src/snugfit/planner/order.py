"""Reorders forward ops to shorten lifetimes."""

import heapq
from collections.abc import Iterable
from itertools import pairwise

from snugfit.graph import Graph, Phase
from snugfit.graph.lifetimes import live_bytes, uses

_SEARCH_EFFORT = 10**6  # ops that are tried, over all the sets that are kept


def choose_order(graph: Graph) -> list[int]:
    """Returns the ops still to run: in eager's order, unless another lowers the forward pass's
    peak."""
    eager = list(graph.pending)
    count = next((n for n, op in enumerate(eager) if graph.ops[op].phase != Phase.FORWARD), None)
    forward = eager[:count]
    other = _lean_order(graph, forward) + eager[len(forward) :]
    if other == eager:
        return eager
    return min(eager, other, key=lambda order: max(live_bytes(graph, order)[:count]))


def searched_order(graph: Graph) -> list[int]:
    """For a small graph of forward ops: the order with the lowest peak, or eager's if that ties.

    Memory depends only on the set of ops that have run, so each set keeps the best way to it. That
    is exact unless there are too many sets of one size, and then only the leanest go on.
    """
    ops = list(range(len(graph.ops)))
    readers, width = uses(graph, ops), 1 + _SEARCH_EFFORT // (20 + len(ops)) ** 2
    needs = {op: _bits(earlier) for op, earlier in _dependencies(graph, ops, readers).items()}
    read_by = [_bits(it) for it in readers]
    start = sum(graph.buffers[buffer].nbytes for buffer in graph.resident)
    # By the set of ops that have run, as bits: the peak so far, the bytes held, and the order.
    ways: dict[int, tuple[int, int, tuple[int, ...]]] = {0: (start, start, ())}
    for _ in ops:
        onward: dict[int, tuple[int, int, tuple[int, ...]]] = {}
        for done, (peak, held, order) in ways.items():
            for op in (op for op in ops if not (done >> op & 1 or needs[op] & ~done)):
                it, now = graph.ops[op], done | 1 << op
                during = held + sum(graph.buffers[buffer].nbytes for buffer in it.writes)
                ended = (graph.buffers[b] for b in {*it.reads, *it.writes} if not read_by[b] & ~now)
                after = during - sum(buffer.nbytes for buffer in ended if not buffer.kind.lasting)
                way = max(peak, during + it.workspace), after, (*order, op)
                onward[now] = min(way, onward.get(now, way))
        ways = dict(heapq.nsmallest(width, onward.items(), key=lambda item: item[1]))
    ((_, _, best),) = ways.values()
    return min(ops, list(best), key=lambda order: max(live_bytes(graph, order), default=0))


def _bits(ops: Iterable[int]) -> int:
    return sum({1 << op for op in ops})


def _lean_order(graph: Graph, ops: list[int]) -> list[int]:
    """Ops that free more than they allocate go as early as they can; ops that only allocate
    wait until another needs them."""
    readers = uses(graph, range(len(graph.ops)))
    unread = [sum(op >= graph.done for op in ops_reading) for ops_reading in readers]
    needs = _dependencies(graph, ops, readers)
    followers: dict[int, list[int]] = {op: [] for op in ops}
    for op in ops:
        for earlier in needs[op]:
            followers[earlier].append(op)
    blockers = {op: len(needs[op]) for op in ops}

    def growth(op: int) -> int:
        made = (graph.buffers[b] for b in graph.ops[op].writes)
        ended = (graph.buffers[b] for b in graph.ops[op].reads if unread[b] == 1)
        return sum(b.nbytes for b in made) - sum(b.nbytes for b in ended if not b.kind.lasting)

    order: list[int] = []
    placed: set[int] = set()

    def place(first: int) -> None:
        ready = [first]
        while ready:
            op = heapq.heappop(ready)
            order.append(op)
            placed.add(op)
            for buffer in graph.ops[op].reads:
                unread[buffer] -= 1
            for follower in followers[op]:
                blockers[follower] -= 1
                if not blockers[follower] and growth(follower) < 0:
                    heapq.heappush(ready, follower)

    for goal in ops:
        only_allocates = all(graph.buffers[b].kind.lasting for b in graph.ops[goal].reads)
        if only_allocates and followers[goal]:
            continue
        stack = [goal]
        while stack:
            if stack[-1] in placed:
                stack.pop()
            elif blockers[stack[-1]]:
                stack += sorted(needs[stack[-1]] - placed, reverse=True)
            else:
                place(stack.pop())
    return order


def _dependencies(graph: Graph, ops: list[int], readers: list[list[int]]) -> dict[int, set[int]]:
    writer = {buffer: op for op in ops for buffer in graph.ops[op].writes}
    needs = {op: {writer[b] for b in graph.ops[op].reads if b in writer} for op in ops}
    for buffer, op in writer.items():
        if (old := graph.buffers[buffer].overwrites) is not None:
            needs[op].update(reader for reader in readers[old] if graph.done <= reader < op)
    for earlier, later in pairwise(op for op in ops if graph.ops[op].ordered):
        needs[later].add(earlier)
    return needs
