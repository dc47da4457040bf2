"""Batches, ahead of compute. A batch and its random draws depend only on its position."""

from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass
from itertools import count, islice
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, default_collate

from snugfit.training.runner.randomness import seeded


class Position(NamedTuple):
    epoch: int = 0
    batch: int = 0


@dataclass(frozen=True)
class Feed(Dataset[Any]):
    """`data` is indexed by this feed, if it can be. Otherwise it is iterated over."""

    data: Any
    seed: int
    shuffle: bool = False
    batch_size: int | None = None
    workers: int = 0
    pinned: bool = False

    def __post_init__(self) -> None:
        if self.batch_size is not None and not self._is_indexed:
            raise ValueError("batch_size needs a dataset with a length; an iterable gives batches")

    @property
    def _is_indexed(self) -> bool:
        has_both = hasattr(self.data, "__getitem__") and hasattr(self.data, "__len__")
        return has_both and not isinstance(self.data, IterableDataset)

    def once(self) -> Generator[Any]:
        return _one_ahead(self._epoch(Position()))

    def forever(self, start: Position) -> Generator[tuple[Any, Position]]:
        """Each batch, with the position after it."""
        return _one_ahead(self._epochs(start))

    def _epochs(self, start: Position) -> Iterator[tuple[Any, Position]]:
        for epoch in count(start.epoch):
            done = start.batch if epoch == start.epoch else 0
            for batch in self._epoch(Position(epoch, done)):
                yield batch, Position(epoch, done := done + 1)
            if not done:
                raise ValueError(
                    f"the data gave no batch in epoch {epoch + 1}. It must not be empty, and a "
                    "generator can be read only once: pass a dataset or a DataLoader."
                )

    def _epoch(self, start: Position) -> Iterator[Any]:
        if not self._is_indexed:
            return islice(self._iterated(start.epoch), start.batch, None)
        with seeded(self.seed, start.epoch, 0):
            order = (torch.randperm if self.shuffle else torch.arange)(len(self.data))
        size = self.batch_size or 1
        keys = (
            (Position(start.epoch, at), order[at * size :][:size].tolist())
            for at in range(start.batch, -(-len(order) // size))
        )
        loader = DataLoader(
            self,
            batch_size=None,
            sampler=keys,
            num_workers=self.workers,
            collate_fn=_as_it_is,
            pin_memory=self.pinned,
            generator=torch.Generator(),  # or it would draw from the model's
        )
        return iter(loader)

    def __getitem__(self, key: tuple[Position, list[int]]) -> Any:
        (epoch, batch), indices = key
        with seeded(self.seed, epoch, batch + 1):
            items = [self.data[index] for index in indices]
        return items[0] if self.batch_size is None else default_collate(items)

    def _iterated(self, epoch: int) -> Iterator[Any]:
        with seeded(self.seed, epoch, 0):
            batches = iter(self.data)
        for number in count(1):
            with seeded(self.seed, epoch, number):
                found = list(islice(batches, 1))
            if not found:
                return
            yield found.pop()


def _as_it_is(batch: Any) -> Any:
    return batch


def _one_ahead(items: Iterable[Any]) -> Generator[Any]:
    """Asks for the next item before this one is used: a slide then decodes in the background."""
    held: list[Any] = []
    for item in items:
        held.append(item)
        del item
        if len(held) > 1:
            yield held.pop(0)
    yield from held
