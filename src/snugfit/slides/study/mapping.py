"""Work on many slides, which threads or the ranks of a job share."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from tqdm import tqdm

from snugfit.distributed.group.world import World
from snugfit.runtime.ranks import own_rank
from snugfit.slides.cells import THREADS

Item = TypeVar("Item")
Result = TypeVar("Result")


def map_over_ranks(
    world: World, doing: str, work: Callable[[Item], Result], items: Sequence[Item]
) -> Iterator[Result]:
    """Yields the result for each item, in order and on all ranks, which share the work. They
    all-gather after each round, so that none waits for longer than one slide takes."""
    for start in counted(
        range(0, len(items), world.size), doing, "round" if world.ranks else "slide"
    ):
        mine = list(map(work, items[start + world.rank :][:1]))
        yield from (result for part in world.gather(doing, mine) for result in part)


def counted(items: Any, doing: str, unit: str = "slide", total: int | None = None) -> Any:
    """Wraps items in a progress bar, on rank 0's terminal."""
    return tqdm(items, doing, total, unit=unit, leave=False, disable=True if own_rank() else None)


def in_threads(
    work: Callable[[Item], Result], items: Iterable[Item], threads: int = THREADS
) -> Generator[Result]:
    """Yields the result for each item, in order. No more than `threads` are worked on or waiting,
    so an error or an interrupt ends it soon."""
    with ThreadPoolExecutor(threads, "snugfit-slides") as pool:
        pending: deque[Future[Result]] = deque()
        for item in items:
            pending.append(pool.submit(work, item))
            if len(pending) > threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def map_in_threads(
    doing: str, work: Callable[[Item], Result], items: Sequence[Item], threads: int = THREADS
) -> list[Result]:
    return list(counted(in_threads(work, items, threads), doing, total=len(items)))
