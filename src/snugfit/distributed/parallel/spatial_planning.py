"""Spatial parallelism: the ranks that share a sample agree on a plan, and fetch their halos."""

import warnings
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from snugfit._torch import settings
from snugfit.backends import backend_for
from snugfit.capture.kernel import Kernel
from snugfit.capture.sources import is_source
from snugfit.capture.tensors import is_ordinary, tensors_in
from snugfit.capture.values import Value
from snugfit.cost import Device
from snugfit.distributed.group.process_group import ProcessGroup
from snugfit.distributed.parallel import checksums
from snugfit.distributed.parallel.exchange import exchange
from snugfit.engine.planning import Planning
from snugfit.errors import RankError, SharingWarning, SourceError
from snugfit.graph import Buffer, Kind
from snugfit.graph.access import Dataflow, whole
from snugfit.graph.shares import Needs, deliveries
from snugfit.runtime.edges import Edge
from snugfit.units import KiB, MiB, format_bytes

_LEAST_SHARE = 16 * KiB  # of the largest tensor, for each rank
_FINEST, _GRAINS_IN_LARGEST = 4 * KiB, 32
_MESSAGES = 64 * KiB, 8 * MiB  # the least and the most bytes under way, by the budget


class SpatialPlanning:
    def __init__(self, ranks: ProcessGroup, planning: Planning) -> None:
        self.ranks, self._planning = ranks, planning
        self._largest = 0  # the bytes of a tensor that was made from this sample

    @property
    def message_bytes(self) -> int:
        return min(max((self._planning.limit or 0) // 128, _MESSAGES[0]), _MESSAGES[1])

    def begin_call(self, inputs: Iterable[Any], device: torch.device) -> None:
        """Gives all ranks the least of their budgets and rank 0's random state, and checks that
        they have the same sample."""
        planning = self._planning
        if "tile" not in planning.methods:
            raise ValueError('split="space" shares tiles, so "tile" has to be among the methods')
        generators = [
            backend_for(it).generator() for it in dict.fromkeys((torch.device("cpu"), device))
        ]
        with settings.bare():
            states = [generator.get_state().numpy() for generator in generators]
            try:
                described = [*_described(inputs)]
            except SourceError as error:
                self.ranks.fail(error)
            mine = described, planning.limit, planning.extra_margin, states
            samples, limits, margins, all_states = zip(
                *self.ranks.gather("their sample", mine), strict=True
            )
            _check_same(samples)
            if None in limits and any(limits):
                raise ValueError(f'split="space" takes "min" on all ranks or on none: {limits}')
            planning.repeat(limits[0] and min(limits), max(margins))
            for generator, state in zip(generators, all_states[0], strict=True):
                generator.set_state(torch.from_numpy(state))

    def grain_for(self, kernels: Iterable[Kernel]) -> int:
        """Returns the size in bytes below which these kernels' tensors are not worth cutting."""
        self._largest = max([self._largest, *(v.nbytes for it in kernels for v in it.writes)])
        return max(_FINEST, self._largest // _GRAINS_IN_LARGEST)

    @contextmanager
    def on_a_sample(self) -> Iterator[None]:
        self._largest = 0
        yield
        if self._largest < self.ranks.size * _LEAST_SHARE:
            warnings.warn(
                f"This sample is too small to share among {self.ranks.size} ranks: the largest "
                f"tensor that is made from it has {format_bytes(self._largest)}. The result is "
                'right, and no faster than in one process. Use split="batch" for samples like it.',
                SharingWarning,
                stacklevel=1,
            )

    def levelled(self, flow: Dataflow, device: Device) -> tuple[Dataflow, Device]:
        """Returns the planning problem of the rank with the least room, on all ranks."""
        graph = flow.graph
        standing = (graph.buffers[buffer] for buffer in graph.resident)
        fixed = sum(buffer.nbytes for buffer in standing if not buffer.kind.movable)
        shape = [(op.name, op.reads, op.writes, op.flops) for op in graph.ops], graph.stored
        mine = _digest(shape), fixed, [op.workspace for op in graph.ops], device
        with settings.bare():
            shapes, all_fixed, workspaces, devices = zip(
                *self.ranks.gather("a plan for tiles", mine), strict=True
            )
        if len(set(shapes)) > 1 or len({len(it.tiers) for it in devices}) > 1:
            raise RankError(
                'with split="space", all ranks have to run the same code on the model, keep the '
                "same of its tensors, and have the same tiers. Look for a hook, or a use of an "
                "output, that only some ranks have."
            )
        most = map(max, zip(*workspaces, strict=True))
        ops = tuple(op._replace(workspace=n) for op, n in zip(graph.ops, most, strict=True))
        reserve = Buffer(max(all_fixed) - fixed + 2 * self.message_bytes, Kind.RESERVE)
        graph = graph._replace(
            ops=ops,
            buffers=(*graph.buffers, reserve),
            resident=(*graph.resident, len(graph.buffers)),
        )
        tiers = tuple(
            replace(alike[0], capacity=min(tier.capacity for tier in alike))
            for alike in zip(*(it.tiers for it in devices), strict=True)
        )
        return flow._replace(graph=graph, ranks=self.ranks.size), replace(devices[0], tiers=tiers)

    def check_plan(self, plan: object) -> None:
        with settings.bare():
            digests = self.ranks.barrier("their plans", [_digest(plan)])
        if any(digest != digests[0] for digest in digests):
            raise RankError("the ranks have made different plans; do all run the same snugfit?")

    def fetch(
        self, values: Mapping[int, Value], edges: Mapping[int, Edge], needs: list[Needs] | None
    ) -> None:
        """Brings each rank its `needs` of values that are split over the ranks, or all of them."""
        wanted = []
        for buffer, value in values.items():
            of_ranks = needs or [{buffer: [whole(value.layout.shape)]}] * self.ranks.size
            boxes = tuple(tuple(need.get(buffer, ())) for need in of_ranks)
            wanted += _deliveries(buffer, value.shares, boxes)
        kinds = {buffer: (it.layout.dtype, it.layout.device) for buffer, it in values.items()}
        exchange(wanted, {b: edges[b] for b in values}, kinds, self.ranks, self.message_bytes)


@lru_cache(maxsize=4096)
def _deliveries(*args: Any) -> list[Any]:
    return list(deliveries(*args))


def _digest(plain: object) -> int:
    return zlib.crc32(repr(plain).encode())


def _described(inputs: Iterable[Any]) -> Iterable[tuple[str, int]]:
    for item in inputs:
        if is_source(item):
            yield f"a source of shape {tuple(item.shape)}", checksums.of_source(item)
        for tensor in () if is_source(item) else tensors_in(item):
            yield f"{tensor.dtype} of shape {tuple(tensor.shape)}", _checksum(tensor)


def _checksum(tensor: Tensor) -> int:
    if type(tensor) is not Tensor or not is_ordinary(tensor):
        return 0
    return checksums.of_tensor(tensor)


def _check_same(samples: tuple[list[tuple[str, int]], ...]) -> None:
    for rank, sample in enumerate(samples):
        if sample != samples[0]:
            first, other = ([kind for kind, _ in it] for it in (samples[0], sample))
            how = "other values" if first == other else f"{other}, where rank 0 has {first}"
            raise ValueError(
                f'with split="space", all ranks have to pass the same sample, but rank {rank} has '
                f"{how}. Seed their data and their augmentation alike."
            )
