"""Makes a graph of loops, and chooses which tensors between them are streamed through a tier."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from snugfit.cost import Device
from snugfit.graph import Buffer, Graph, Kind, Op, Phase
from snugfit.graph.lifetimes import live_bytes, streamed_peaks
from snugfit.graph.loops import Loop
from snugfit.planner.tiling.context import TilingContext
from snugfit.planner.tiling.pricing import Estimate, estimate, loop_seconds
from snugfit.planner.tiling.stages import Subgraph

_BLOCK = 4096  # each block may waste this much of a tier
_LEFT_FREE = 0.03  # of the budget, for small tensors


class Streaming:
    def __init__(
        self, context: TilingContext, items: Sequence[Loop | int], subgraphs: Mapping[int, Subgraph]
    ) -> None:
        self._context, self._items = context, items
        self._loops = {at: item for at, item in enumerate(items) if isinstance(item, Loop)}
        self._plain = _graph_of(context, items, subgraphs)
        self._priced: dict[object, Op] = {}  # by a loop's position and the tiers of its edges
        self._candidates = self._streamable()

    def graph(self, budget: int, loadable: int) -> Graph | None:
        """Tensors stay in memory where there is room for their whole life. Of the others, those
        of up to `loadable` bytes are loaded whole for the loops that use them, if they fit.

        None if the tiers are too small.
        """
        context = self._context
        graph = self._graph(
            dict.fromkeys(self._candidates, context.tiers[0].name if context.tiers else "")
        )
        if not self._candidates:
            return graph
        order = range(len(graph.ops))
        free = int(budget * (1 - _LEFT_FREE)) - np.array(
            live_bytes(self._settled(graph), order, evict_idle=True)
        )
        touched, traffic = self._traffic(graph)
        clock = np.cumsum([0.0, *map(context.device.seconds, graph.ops)])

        def worth(buffer: int) -> float:
            life = clock[touched[buffer][-1] + 1] - clock[touched[buffer][0]]
            return float(traffic[buffer] / context.size[buffer] / (life + 1e-9))

        def stay(buffer: int) -> slice:
            is_lasting = graph.buffers[buffer].kind.lasting
            return slice(None if is_lasting else max(touched[buffer], default=0) + 1)

        rooms = {tier.name: np.full(len(order), tier.capacity) for tier in context.tiers}
        for buffer in graph.resident:
            if (tier := graph.buffers[buffer].tier) in rooms:
                rooms[tier][stay(buffer)] -= context.size[buffer]
        for buffer, tier in graph.stored:
            if tier in rooms:
                rooms[tier][stay(buffer)] -= context.size[buffer]
        tiers = {}
        for buffer in sorted(self._candidates, key=worth, reverse=True):
            uses, nbytes = touched[buffer], context.size[buffer]
            life = slice(uses[0], uses[-1] + 1)
            if free[life].min() >= nbytes:
                free[life] -= nbytes
            elif nbytes <= loadable and free[uses].min() >= 2 * nbytes:
                free[uses] -= nbytes
            else:
                nbytes = self._candidates[buffer]
                name = next((n for n, room in rooms.items() if room[life].min() >= nbytes), None)
                if name is None:
                    return None
                rooms[name][life] -= nbytes
                tiers[buffer] = name
        return self._graph(tiers)

    def least_streamed(self, budget: int, device: Device) -> Graph | None:
        """Returns a graph that streams only what an op has no room for, and whose ops may be
        replayed. None if that is not enough for some op, or `device`'s tier is too small."""
        context, tier, tiers = self._context, self._context.tiers[0], dict[int, str]()
        while True:
            graph, chosen = self._graph(tiers), set[int]()
            uses = Counter(buffer for op in graph.ops for buffer in op.reads)
            needs = live_bytes(graph, range(len(graph.ops)), evict_idle=True)
            for op, need in zip(graph.ops, needs, strict=True):
                edges = {*op.reads, *op.writes}
                if need > budget and chosen.isdisjoint(edges):
                    sizes = {b: context.size[b] for b in edges if b in self._candidates}
                    prices = [  # the bytes moved for each byte of the excess that goes
                        ((1 + uses[b]) * nbytes / min(nbytes, need - budget), -nbytes, b)
                        for b, nbytes in sizes.items()
                        if b not in tiers
                    ]
                    if not prices:
                        return None
                    chosen.add(min(prices)[-1])
            if not chosen:
                break
            tiers |= dict.fromkeys(chosen, tier.name)
        stored = sum(context.size[buffer] for buffer, name in graph.stored if name == tier.name)
        room = next(it.capacity for it in device.tiers if it.name == tier.name)
        if tiers and stored + streamed_peaks(graph)[tier.name] > room:
            return None
        return self._with_replays(graph)

    def _with_replays(self, graph: Graph) -> Graph:
        """Lets the planner drop what ops make. The small tensors that they read stay alive."""
        context, ops = self._context, list(graph.ops)
        # Another plan may cut a recomputation elsewhere, which changes its last bits.
        exact = [context.ops[op] for op in context.flow.exacting]
        kept = {b for op in exact for b in (*op.reads, *op.writes)}
        kept.update(b for op in ops if op.phase is Phase.LATER for b in op.reads)
        small: dict[int, None] = {}
        for at, (op, item) in enumerate(zip(graph.ops, self._items, strict=True)):
            members = item.ops if isinstance(item, Loop) else (item,)
            stays = any(b in kept or graph.buffers[b].tier for b in op.writes)
            if not stays and all(context.ops[member].replayable for member in members):
                ops[at] = op._replace(replayable=True)
                if any(map(context.is_large, op.writes)):
                    small |= dict.fromkeys(b for b in op.reads if context.size[b] <= context.grain)
        last = max(at for at, op in enumerate(ops) if op.phase is Phase.RETURN)
        gone = {buffer.overwrites for buffer in graph.buffers}
        more = (b for b in small if b not in gone and graph.buffers[b].kind is Kind.ACTIVATION)
        ops[last] = ops[last]._replace(reads=tuple(dict.fromkeys((*ops[last].reads, *more))))
        return graph._replace(ops=tuple(ops))

    def _settled(self, graph: Graph) -> Graph:
        """Returns the graph with what is small, in memory or on its way to the user held there."""
        returned = (b for op in graph.ops if op.phase is Phase.RETURN for b in op.reads)
        staying = {*graph.resident, *returned}
        buffers = (
            b._replace(kind=Kind.GRADIENT)
            if b.kind is Kind.ACTIVATION
            and at not in self._context.loaded_whole
            and (at in staying or not self._context.is_large(at))
            else b
            for at, b in enumerate(graph.buffers)
        )
        return graph._replace(buffers=tuple(buffers))

    def _streamable(self) -> dict[int, int]:
        """Returns the large tensors that only loops touch, with the bytes that their blocks would
        take."""
        context, loops = self._context, self._loops.values()
        made = ((b, loop.tiles) for loop in loops for sink in loop.sinks for b in sink.buffers)
        return {
            buffer: context.size[buffer] + _BLOCK * tiles
            for buffer, tiles in made
            if context.tiers and context.is_streamable(buffer)
        }

    def _traffic(self, graph: Graph) -> tuple[dict[int, list[int]], Counter[int]]:
        touched: dict[int, list[int]] = defaultdict(list)
        traffic = Counter({buffer: self._context.size[buffer] for buffer in self._candidates})
        for at, op in enumerate(graph.ops):
            for buffer in (*op.reads, *op.writes):
                touched[buffer].append(at)
            if at in self._loops:
                traffic.update(self._estimate(self._loops[at], op, graph.buffers).read)
        return touched, traffic

    def _graph(self, tiers: Mapping[int, str]) -> Graph:
        """Returns the graph in which these buffers are streamed, with its loops priced."""
        context, buffers, ops = self._context, list(self._plain.buffers), list(self._plain.ops)
        for buffer, tier in tiers.items():
            streamed = self._candidates[buffer]
            buffers[buffer] = buffers[buffer]._replace(nbytes=0, tier=tier, streamed=streamed)
        for at, loop in self._loops.items():
            key = at, *(buffers[buffer].tier for buffer in ops[at].reads + ops[at].writes)
            if key not in self._priced:
                found = self._estimate(loop, ops[at], buffers)
                self._priced[key] = ops[at]._replace(
                    workspace=found.workspace,
                    flops=found.flops,
                    traffic=found.traffic,
                    seconds=loop_seconds(context, loop, found, buffers),
                )
            ops[at] = self._priced[key]
        return self._plain._replace(buffers=tuple(buffers), ops=tuple(ops))

    def _estimate(self, loop: Loop, op: Op, buffers: Sequence[Buffer]) -> Estimate:
        streamed = frozenset(buffer for buffer in op.reads + op.writes if buffers[buffer].tier)
        return estimate(self._context, loop, streamed.__contains__, thorough=True)


def _graph_of(
    context: TilingContext, items: Sequence[Loop | int], subgraphs: Mapping[int, Subgraph]
) -> Graph:
    """Returns a graph with an op for each item, in which loops have no costs yet."""
    graph, phase = context.flow.graph, Phase.FORWARD
    buffers, ops, ran = list(graph.buffers), [], set(range(graph.done))
    for item in items:
        if isinstance(item, Loop):
            op, replays = _loop_op(context, item), len(ran.intersection(item.ops))
            ran.update(item.ops)
        else:
            op, replays = _whole_op(context, item, subgraphs[item]), int(item in ran)
        if op.phase is Phase.RETURN:
            phase = Phase.BACKWARD
        own = op.phase if op.phase in (Phase.RETURN, Phase.LATER) else phase
        ops.append(op._replace(phase=own, replays=replays, replayable=False, ordered=True))
    last_read = {buffer: at for at, op in enumerate(ops) for buffer in op.reads}
    for at, op in enumerate(ops):
        for buffer in op.writes:
            old = buffers[buffer].overwrites
            if old is not None and last_read[old] > at:  # the user gets a copy
                buffers[buffer] = buffers[buffer]._replace(overwrites=None)
    return Graph(tuple(buffers), tuple(ops), graph.resident, graph.stored)


def _whole_op(context: TilingContext, index: int, subgraph: Subgraph) -> Op:
    """Results that are there already are made in vain, and count as workspace."""
    op = context.ops[index]
    writes = tuple(buffer for buffer in op.writes if buffer in context.writer)
    workspace = op.workspace + sum(context.size[b] for b in op.writes if b not in writes)
    reads = tuple(sorted(subgraph.sources))
    return op._replace(reads=reads, writes=writes, workspace=workspace, owner=None)


def _loop_op(context: TilingContext, loop: Loop) -> Op:
    inside, kernels = set(loop.ops), [context.ops[op] for op in loop.ops]
    operands = (buffer for kernel in kernels for buffer in kernel.reads)
    reads = tuple(dict.fromkeys(b for b in operands if context.writer.get(b) not in inside))
    writes = tuple(buffer for sink in loop.sinks for buffer in sink.buffers)
    slowest = context.ops[max(loop.ops, key=context.seconds.__getitem__)]
    members = tuple(dict.fromkeys((kernel.name, kernel.site) for kernel in kernels))
    return Op(slowest.name, reads, writes, site=slowest.site, tiles=loop.tiles, members=members)
