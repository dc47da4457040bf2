"""Batches, ahead of compute. A batch and its random draws depend only on its position."""

import warnings
import zlib
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain, count, islice, tee
from typing import Any, NamedTuple

import torch
from torch.utils.data import (
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    Subset,
    default_collate,
)

from snugfit.distributed.group.world import World
from snugfit.distributed.parallel import checksums
from snugfit.runner.randomness import seeded
from snugfit.runner.signals import leave_signal_group

_SHARDED = "_snugfit_sharded"  # marks a dataset that has only one rank's samples
_ANOTHERS = object()  # in place of a batch of another rank
_OF_A_LOADER = "num_workers", "pin_memory", "timeout", "prefetch_factor", "multiprocessing_context"


class Position(NamedTuple):
    epoch: int = 0
    batch: int = 0


class RankSampler(NamedTuple):
    """Assigns the `batches` of each step to the ranks, round-robin from rank 0."""

    rank: int = 0
    size: int = 1
    batches: int = 1

    @property
    def own(self) -> int:
        return len(range(self.rank, self.batches, self.size))

    def loads(self, number: int) -> bool:
        """Returns whether this rank loads a batch. A rank that gets none borrows one, since it has
        to take part in the collectives."""
        return number % self.batches % self.size == self.rank % self.batches


class ShardingDetector:
    """Finds out whether the ranks' iterables differ, as those do that shard themselves."""

    def __init__(self, world: World) -> None:
        self._world = world
        self.differ: bool | None = None

    def see(self, first: list[Any]) -> None:
        """Takes the first batch, if there is one. All ranks have to call it together."""
        if self.differ is not None:
            return
        found = self._world.gather("their first batch", checksums.of_batch(first))
        self.differ = len(set(found)) > 1
        if self.differ and self._world.is_main_rank:
            warnings.warn(
                "the ranks' iterables give different first batches, so each rank uses all of its "
                "own, and none is sharded. If they are meant to be the same data, seed them "
                "alike.",
                RuntimeWarning,
                stacklevel=1,
            )


@dataclass(frozen=True)
class BatchLoader(Dataset[Any]):
    """Loads this rank's batches of `data`: by index if it can, and otherwise by iterating."""

    data: Any
    seed: int
    shuffle: bool = False
    batch_size: int | None = None
    workers: int = 0
    pinned: bool = False
    sampler: RankSampler = RankSampler()  # noqa: RUF009 (a tuple)
    is_in_a_job: bool = False
    detector: ShardingDetector | None = None  # for an iterable that is sharded here

    @property
    def is_per_rank(self) -> bool:
        """Whether each rank has an iterable of its own, and so a position of its own."""
        return bool(self.detector and self.detector.differ)

    @property
    def is_iterated(self) -> bool:
        return not (_is_indexed(self.data) or self._takes_loader_apart)

    def __post_init__(self) -> None:
        if self.batch_size is not None and not _is_indexed(self.data):
            raise ValueError("batch_size needs a dataset with a length; an iterable gives batches")
        owners = self.data, getattr(self.data, "batch_sampler", None)
        samplers = (getattr(owner, "sampler", None) for owner in owners)
        is_sharded = any(isinstance(sampler, DistributedSampler) for sampler in samplers)
        if self.is_in_a_job and (is_sharded or hasattr(self._items, _SHARDED)):
            raise ValueError(
                "the Runner shards batches over the ranks itself, so with a DistributedSampler or "
                "`shard` most would be lost. Give every rank all the data."
            )

    @property
    def _items(self) -> Any:
        return self.data.dataset if isinstance(self.data, DataLoader) else self.data

    @property
    def fingerprint(self) -> dict[str, Any]:
        """What ranks can compare of their data, without reading it."""
        loader = self.data if isinstance(self.data, DataLoader) else None
        generator = None if loader is None else loader.generator
        return {
            "length_of_the_data": len(self._items) if _is_indexed(self._items) else None,
            "choice_of_samples": _choice(self._items),
            "batch_size": self.batch_size if loader is None else loader.batch_size,
            "seed": self.seed,
            "seed_of_the_DataLoader": generator and generator.initial_seed(),
        }

    @property
    def _takes_loader_apart(self) -> bool:
        """Whether this indexes a `DataLoader`'s dataset itself, so that a rank loads only its own
        batches. A subclass may do more than torch's does."""
        is_plain = type(self.data) is DataLoader and _is_indexed(self.data.dataset)
        return is_plain and self.sampler.size > 1

    def once(self) -> Generator[Any]:
        return _one_ahead(filter(lambda it: it is not _ANOTHERS, self._epoch(Position(), 0)))

    def forever(self, start: Position) -> Generator[tuple[Any, Position]]:
        """Yields each of this rank's batches, with the position after it."""
        return _one_ahead(self._epochs(start))

    def _epochs(self, start: Position) -> Iterator[tuple[Any, Position]]:
        offset = 0
        for epoch in count(start.epoch):
            done = start.batch if epoch == start.epoch else 0
            for batch in self._epoch(Position(epoch, done), offset):
                done, offset = done + 1, offset + 1
                if batch is not _ANOTHERS:
                    yield batch, Position(epoch, done)
            if not done:
                raise ValueError(
                    f"the data gave no batch in epoch {epoch + 1}. It must not be empty, and a "
                    "generator can be read only once: pass a dataset or a DataLoader."
                )

    def _epoch(self, start: Position, offset: int) -> Iterator[Any]:
        """Yields an epoch's batches from `start`, which `offset` batches have come before."""
        loads = map(self.sampler.loads, count(offset))
        if self.is_iterated:
            batches = self._iterated(lambda: self.data, start.epoch)
            if self.detector:
                self.detector.see(first := list(islice(batches, 1)))
                batches = chain((first.pop() for _ in range(len(first))), batches)
            batches = islice(batches, start.batch, None)
            if self.is_per_rank:
                return batches
            return map(lambda batch, is_mine: batch if is_mine else _ANOTHERS, batches, loads)
        lists = islice(enumerate(self._indices(start.epoch)), start.batch, None)
        ahead, behind = tee(zip(lists, loads, strict=False))
        keys = ((Position(start.epoch, at), indices) for (at, indices), is_mine in ahead if is_mine)
        loaded = iter(self._loader(keys))
        return (next(loaded) if is_mine else _ANOTHERS for _, is_mine in behind)

    def _indices(self, epoch: int) -> Iterator[list[Any]]:
        if self._takes_loader_apart:
            return self._iterated(partial(_indices_of, self.data), epoch)
        with seeded(self.seed, epoch, 0):
            order = (torch.randperm if self.shuffle else torch.arange)(len(self.data))
        size = self.batch_size or 1
        return (order[at : at + size].tolist() for at in range(0, len(order), size))

    def _loader(self, keys: Iterable[tuple[Position, list[Any]]]) -> DataLoader[Any]:
        options: dict[str, Any] = {"num_workers": self.workers, "pin_memory": self.pinned}
        if self._takes_loader_apart:
            options = {name: getattr(self.data, name) for name in _OF_A_LOADER}
        return DataLoader(
            self,
            batch_size=None,
            sampler=keys,
            collate_fn=_as_it_is,
            worker_init_fn=self._start_worker,
            generator=torch.Generator(),  # or it would draw from the model's
            **options,
        )

    def _start_worker(self, number: int) -> None:
        if self.is_in_a_job:
            leave_signal_group()
        if self._takes_loader_apart and self.data.worker_init_fn:
            self.data.worker_init_fn(number)

    def __getitem__(self, key: tuple[Position, list[Any]]) -> Any:
        (epoch, batch), indices = key
        with seeded(self.seed, epoch, batch + 1):
            if self._takes_loader_apart:
                return _batch_of(self.data, indices)
            items = [self.data[index] for index in indices]
        return items[0] if self.batch_size is None else default_collate(items)

    def _iterated(self, source: Callable[[], Iterable[Any]], epoch: int) -> Iterator[Any]:
        with seeded(self.seed, epoch, 0):
            batches = iter(source())
        for number in count(1):
            with seeded(self.seed, epoch, number):
                found = list(islice(batches, 1))
            if not found:
                return
            yield found.pop()


def _is_indexed(data: Any) -> bool:
    has_both = hasattr(data, "__getitem__") and hasattr(data, "__len__")
    return has_both and not isinstance(data, IterableDataset)


def _choice(data: Any) -> str | None:
    """Describes the indices of a `Subset`, since `random_split` with no seed chooses others on each
    rank."""
    if not isinstance(data, Subset):
        return None
    indices = data.indices.tolist() if hasattr(data.indices, "tolist") else list(data.indices)
    return f"a Subset with checksum {zlib.crc32(repr(indices).encode()):x}"


class _Keys(Dataset[Any]):
    def __getitem__(self, key: Any) -> Any:
        return key


def _indices_of(loader: DataLoader[Any]) -> Iterable[list[Any]]:
    """Returns the indices of each batch, with the draws that the loader itself would make: if it
    has workers, it shuffles at once."""
    lists = loader.batch_sampler
    if lists is None:
        lists = ([key] for key in loader.sampler)
    twin = DataLoader(_Keys(), batch_sampler=lists, collate_fn=list, generator=loader.generator)
    found = iter(twin)
    return chain(list(islice(found, bool(loader.num_workers))), found)


def _batch_of(loader: DataLoader[Any], indices: list[Any]) -> Any:
    if loader.batch_sampler is None:
        return loader.collate_fn(loader.dataset[indices[0]])
    at_once = getattr(loader.dataset, "__getitems__", None)
    return loader.collate_fn(at_once(indices) if at_once else [loader.dataset[i] for i in indices])


def _as_it_is(batch: Any) -> Any:
    return batch


def _one_ahead(items: Iterable[Any]) -> Generator[Any]:
    """Yields each item once the next has been asked for, so that it loads in the background."""
    held: list[Any] = []
    try:
        for item in items:
            held.append(item)
            del item
            if len(held) > 1:
                yield held.pop(0)
    except Exception:  # it is the next item's, which may never be wanted
        yield from held
        raise
    yield from held
