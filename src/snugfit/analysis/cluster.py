"""Predicts how the copies of a model exchange their gradients, as `GradientReducer` has them do."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from snugfit.analysis.dry_run import Job
from snugfit.capture.derivatives import Leaf
from snugfit.capture.program import Program
from snugfit.cost import Device, Hardware, simulate
from snugfit.cost.exchange import Exchange, Message, Network, Sharded, Traffic, added_seconds, total
from snugfit.distributed.parallel.buckets import IN_FLIGHT, Bucket, buckets_of, bytes_in_flight
from snugfit.distributed.parallel.shards import is_large
from snugfit.graph import Graph, Run, Step

_ID = 8  # bytes
_PASSES = 6  # over a bucket's bytes: it is filled, divided and copied back


class Arrivals(NamedTuple):
    """When a backward pass has made each gradient, by the name of its weight."""

    seconds: Mapping[str, float]
    end: float


AFTER_THE_PASS = Arrivals({}, 0.0)


def arrivals(
    program: Program,
    weights: Mapping[str, Tensor],
    graph: Graph,
    steps: tuple[Step, ...],
    speeds: Device,
) -> Arrivals:
    """Returns when each gradient is made. `graph` has the ops of `program`, with their times."""
    clock = simulate(graph, steps, speeds).clock[1:]
    ends = {step.op: at for step, at in zip(steps, clock, strict=True) if isinstance(step, Run)}
    names, found = {id(weight): name for name, weight in weights.items()}, dict[str, float]()
    for node, op in program.derivatives.items():
        for leaf in (flow.target for flow in node.flows if isinstance(flow.target, Leaf)):
            if name := names.get(id(leaf.tensor())):
                found[name] = max(found.get(name, 0.0), ends[op])
    return Arrivals(found, max((ends[op] for op in program.derivatives.values()), default=0.0))


class Replicas:
    def __init__(self, job: Job, hardware: Hardware) -> None:
        assert hardware.cluster
        self._network, self._speeds = Network(hardware.cluster, hardware.chip), hardware.speeds
        self._model, self._ids = job.model, Counter[str]()

        def like(tensor: Tensor) -> Tensor:
            dtype = (tensor.is_floating_point() and job.dtype) or tensor.dtype
            return torch.empty(tensor.shape, dtype=dtype, device="meta")

        named = job.model.named_parameters()
        names: dict[Tensor, str] = {p: name for name, p in named if p.requires_grad}
        self._weights = {name: like(weight) for weight, name in reversed(names.items())}
        self._buffer_bytes = sum(like(buffer).nbytes for buffer in job.model.buffers())
        self._tables: dict[nn.Module, str] = {}
        self._sparse, self._large, tied = set[str](), set[str](), set[str]()
        for module in job.model.modules():
            own = [names[p] for p in module.parameters(recurse=False) if p in names]
            if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.weight in names:
                self._tables[module] = name = names[module.weight]
                self._sparse |= {name} if module.sparse else set()
                can_shard = is_large(self._weights[name]) and not module.scale_grad_by_freq
                self._large |= {name} if can_shard else set()
            else:
                tied.update(own)
        self._large -= tied

    @property
    def held(self) -> int:
        """The bytes of the buckets that a backward pass has at once."""
        return bytes_in_flight(self._buckets(but=()))

    @contextmanager
    def counting_ids(self) -> Iterator[None]:
        def count(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            self._ids[self._tables[module]] += (args[0] if args else kwargs["input"]).numel()

        with ExitStack() as stack:
            for table in self._tables:
                stack.enter_context(table.register_forward_pre_hook(count, with_kwargs=True))
            yield

    def exchange(self, planned: Arrivals, plain: Arrivals) -> tuple[float, Exchange]:
        """Returns the seconds that the exchange adds to the planned step, and the exchange."""
        seconds, traffic = self._cost(planned, ())
        sharded = Sharded((*sorted(self._large),), *self._cost(planned, self._large))
        count, plain_seconds = len(self._buckets(but=())), self._cost(plain, ())[0]
        return seconds, Exchange(count, traffic, plain_seconds, sharded if self._large else None)

    def _buckets(self, but: Collection[str]) -> list[Bucket]:
        left_out = {*self._sparse, *but}
        return buckets_of(it for name, it in self._weights.items() if name not in left_out)

    def _cost(self, made: Arrivals, sharded: Collection[str]) -> tuple[float, Traffic]:
        ready = {it: made.seconds.get(name, made.end) for name, it in self._weights.items()}
        messages, sent = [], []
        for bucket in self._buckets(but=sharded):
            sent.append(self._network.all_reduce(bucket.nbytes))
            packing = self._speeds.roofline(0, _PASSES * bucket.nbytes)
            packing += 2 * len(bucket.parts) * self._speeds.launch
            last = max(ready[part.tensor] for part in bucket.parts)
            messages.append(Message(last, packing, sent[-1].seconds))
        rest = total(self._unhidden(sharded))
        return added_seconds(messages, made.end, IN_FLIGHT) + rest.seconds, total([*sent, rest])

    def _unhidden(self, sharded: Collection[str]) -> Iterator[Traffic]:
        """Yields the traffic that no compute hides. The ids are unknown, so all may differ."""
        if self._buffer_bytes:
            yield self._network.broadcast(self._buffer_bytes)
        for name in sorted({*self._sparse, *sharded}):
            table = self._weights[name]
            rows, row = min(self._ids[name], len(table)), table.shape[1] * table.itemsize
            if name in sharded:  # ids out and rows back; and then ids and gradients out
                yield from (self._network.all_to_all(rows * size) for size in (_ID, row) * 2)
            else:
                yield self._network.all_gather(rows * (_ID + row))
