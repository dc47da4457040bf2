"""The ranks of a job, behind collectives that also work in a single process."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from snugfit.distributed.group.process_group import ProcessGroup
from snugfit.errors import InputError, RankError

Item = TypeVar("Item")
_ABORTED = "_snugfit_aborted"


class World:
    def __init__(self, ranks: ProcessGroup | None = None) -> None:
        self.ranks = ranks
        self.rank: int = ranks.rank if ranks else 0
        self.size: int = ranks.size if ranks else 1
        self.is_main_rank = self.rank == 0  # it writes the files

    def barrier(self, about: str, *numbers: int) -> list[int]:
        """Waits for all, and returns the largest of each number."""
        rows = self.ranks.barrier(about, numbers) if self.ranks else [[*numbers]]
        return list(map(max, zip(*rows, strict=True)))

    def gather(self, about: str, item: Item) -> list[Item]:
        return self.ranks.gather(about, item) if self.ranks else [item]

    def check_same(self, **settings: Any) -> None:
        first, *others = self.gather("their settings", settings)
        for rank, other in enumerate(others, 1):
            for name in (name for name in first if first[name] != other[name]):
                raise InputError(
                    f"all ranks need the same {name.replace('_', ' ')}, but rank 0 has "
                    f"{first[name]!r} and rank {rank} has {other[name]!r}"
                )

    @contextmanager
    def sharing_errors(self, about: str) -> Iterator[None]:
        """Raises an exception within it on all ranks, and ends in a barrier."""
        try:
            yield
            self.barrier(about)
        except Exception as error:
            if self.ranks and not hasattr(error, _ABORTED):
                self._share(error, self.ranks)
            raise

    @contextmanager
    def aborting_on_error(self) -> Iterator[None]:
        """Aborts the group on an error, for collectives with no barrier to pass it on."""
        try:
            yield
        except Exception as error:
            if not hasattr(error, "failed_rank"):  # or else all have it already
                self._abort(error)
            raise

    def _share(self, error: Exception, ranks: ProcessGroup) -> None:
        if isinstance(error, RankError):  # another may be waiting for this one in its turn
            self._abort(error)
            return
        try:
            ranks.fail(error)
        except RankError:  # this rank's own error says more
            self._abort(error)

    def _abort(self, error: Exception) -> None:
        if self.ranks:
            self.ranks.collectives.abort()
            vars(error)[_ABORTED] = True
