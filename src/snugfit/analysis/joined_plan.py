"""Joins the plans that a paged step runs one after another into one, for reports."""

from collections.abc import Container, Hashable, Mapping
from itertools import count

from snugfit.capture.values import Value
from snugfit.cost import Device, simulate
from snugfit.engine.peaks import peak_of
from snugfit.graph import Buffer, Discard, Free, Graph, Kind, Load, Op, Phase, Run, Step
from snugfit.graph.steps import Store, Wait
from snugfit.planner import Plan, check


class JoinedPlan:
    """Each plan numbers its buffers anew, so they are matched by the values that they stand for.

    Every run of an op, a recomputation too, becomes an op of its own, which makes new buffers.
    """

    def __init__(self, speeds: Device) -> None:
        self._speeds, self._peak, self._transfers = speeds, 0, count()
        self._buffers, self._ops, self._steps = list[Buffer](), list[Op](), list[Step]()
        self._resident, self._stored = list[int](), list[tuple[int, str]]()  # at the start
        self._in_memory: dict[Hashable, int] = {}
        self._in_tiers: dict[Hashable, tuple[int, str]] = {}

    def plan(self) -> Plan:
        graph = Graph((*self._buffers,), (*self._ops,), (*self._resident,), (*self._stored,))
        steps = tuple(self._steps)
        peak = max(self._peak, peak_of(graph, steps, {}))
        joined = Plan(graph, steps, peak, simulate(graph, steps, self._speeds).seconds)
        check(joined, peak)
        return joined

    def is_in_memory(self, value: Value) -> bool:
        return value in self._in_memory

    def place_of(self, value: Value) -> tuple[str, bool] | None:
        """Returns the slower tier that has the value, and whether a loop has streamed it there."""
        if value not in self._in_tiers:
            return None
        buffer, tier = self._in_tiers[value]
        return tier, bool(self._buffers[buffer].tier)

    def add(self, plan: Plan, values: Mapping[int, Value], last_op: int | None) -> None:
        """Adds a plan's steps up to `last_op`, where the next plan takes over, or else all."""
        graph, steps, is_first = plan.graph, plan.steps, not self._buffers
        if last_op is not None:
            steps = steps[: steps.index(Run(last_op)) + 1]
        # What no plan can move, such as an input, is counted once, as the first plan has it.
        keys: dict[int, Hashable] = {b: b for b in range(len(graph.buffers) * is_first)}
        keys |= values
        self._peak = max(self._peak, plan.planned_peak)
        self.catch_up({*values.values()})
        self._begin(graph, keys)
        ran, in_flight = set(range(graph.done)), dict[int, int]()
        for step in steps:
            match step:
                case Run(index):
                    op = graph.ops[index]
                    op = op._replace(replays=op.replays + (index in ran))
                    self._run(op._replace(writes=()) if index == last_op else op, graph, keys)
                    ran.add(index)
                case Free(buffer) if buffer in keys and not graph.buffers[buffer].tier:
                    self._free(keys[buffer])
                case Free(buffer) | Discard(buffer) if buffer in keys:
                    self._discard(keys[buffer])
                case Store(transfer, tier, buffers):
                    in_flight[transfer] = self._store([keys[b] for b in buffers], tier)
                case Load(transfer, tier, buffers):
                    in_flight[transfer] = self._load([keys[b] for b in buffers], tier)
                case Wait(transfer):
                    self._steps.append(Wait(in_flight.pop(transfer)))
        self._steps += map(Wait, in_flight.values())

    def catch_up(self, kept: Container[Value]) -> None:
        """Adds what has happened between two plans: pages are evicted, and all but the `kept`
        values are forgotten."""
        for key, buffer in list(self._in_memory.items()):
            if isinstance(key, Value) and key in kept:
                if key.copy and key not in self._in_tiers:
                    self._steps.append(Wait(self._store([key], key.copy.tier)))
                if key.storage is None:
                    self._free(key)
            elif (kind := self._buffers[buffer].kind).movable or not kind.lasting:
                self._free(key)
        for key in [key for key in self._in_tiers if key not in kept]:
            self._discard(key)

    def _begin(self, graph: Graph, keys: Mapping[int, Hashable]) -> None:
        """Gives the step, from its start, the buffers of `graph` that no earlier plan has."""
        known = {*self._in_memory, *self._in_tiers}
        resident, stored = set(graph.resident), dict(graph.stored)
        for at in (*graph.resident, *(b for b in stored if b not in resident)):
            if at in keys and keys[at] not in known:
                number = self._new(keys[at], graph.buffers[at], None)
                if at in resident:
                    self._resident.append(number)
                else:
                    del self._in_memory[keys[at]]
                if at in stored:
                    self._in_tiers[keys[at]] = number, stored[at]
                    self._stored.append((number, stored[at]))

    def _new(self, key: Hashable, like: Buffer, overwrites: int | None) -> int:
        number = len(self._buffers)
        self._buffers.append(like._replace(overwrites=overwrites))
        if like.tier:
            self._in_tiers[key] = number, like.tier
        else:
            self._in_memory[key] = number
        return number

    def _run(self, op: Op, graph: Graph, keys: Mapping[int, Hashable]) -> None:
        reads, writes, spare = list[int](), list[int](), 0
        for key in (keys[buffer] for buffer in op.reads if buffer in keys):
            if key in self._in_memory:
                reads.append(self._in_memory[key])
            elif self._buffers[copy := self._in_tiers[key][0]].tier:
                reads.append(copy)
        for key, like in ((keys[buffer], graph.buffers[buffer]) for buffer in op.writes):
            if key in (self._in_tiers if like.tier else self._in_memory):
                spare += like.nbytes  # a replay makes it again, and drops it
                continue
            old = None if like.overwrites is None else self._in_memory.pop(keys[like.overwrites])
            if old is not None and self._buffers[old].kind is Kind.PAGED:
                like = like._replace(kind=Kind.PAGED)
                self._supersede(old)
            writes.append(self._new(key, like, old))
        op = op._replace(reads=(*reads,), writes=(*writes,), workspace=op.workspace + spare)
        self._add_op(op._replace(owner=None))

    def _add_op(self, op: Op) -> None:
        has_returned = self._ops and self._ops[-1].phase is not Phase.FORWARD
        if has_returned and op.phase is Phase.FORWARD:
            op = op._replace(phase=Phase.BACKWARD)
        self._steps.append(Run(len(self._ops)))
        self._ops.append(op)

    def _store(self, keys: list[Hashable], tier: str) -> int:
        self._in_tiers.update((key, (self._in_memory[key], tier)) for key in keys)
        buffers, transfer = tuple(map(self._in_memory.__getitem__, keys)), next(self._transfers)
        self._steps.append(Store(transfer, tier, buffers))
        return transfer

    def _load(self, keys: list[Hashable], tier: str) -> int:
        """A graph cannot load what a loop has streamed, so an op of the same length does that."""
        buffers, rate = [], next(it.read_rate for it in self._speeds.tiers if it.name == tier)
        for key in keys:
            if (copy := self._buffers[number := self._in_tiers[key][0]]).tier:
                assert isinstance(key, Value)
                whole = self._new(key, Buffer(key.nbytes, copy.kind, site=copy.site), None)
                op = Op("load", (number,), (whole,), seconds=key.nbytes / rate, site=copy.site)
                self._add_op(op)
            else:
                buffers.append(self._in_memory.setdefault(key, number))
        self._steps.append(Load(transfer := next(self._transfers), tier, tuple(buffers)))
        return transfer

    def _free(self, key: Hashable) -> None:
        number = self._in_memory.pop(key)
        if key not in self._in_tiers or self._in_tiers[key][0] != number:
            self._supersede(number)
        self._steps.append(Free(number))

    def _discard(self, key: Hashable) -> None:
        self._supersede(number := self._in_tiers.pop(key)[0])
        self._steps.append(Free(number) if self._buffers[number].tier else Discard(number))

    def _supersede(self, number: int) -> None:
        if self._buffers[number].kind is Kind.PAGED:
            self._buffers[number] = self._buffers[number]._replace(kind=Kind.SUPERSEDED)
