"""The other processes of a job, as `torch.distributed` reaches them."""

import atexit
import math
import os
import sys
import zlib
from collections.abc import Callable, Sequence
from functools import partial
from numbers import Real
from typing import Any, ClassVar, NoReturn, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from snugfit._torch.tensors import tensor_users
from snugfit.backends import accelerators
from snugfit.distributed.group.collectives import Collectives, PendingWork
from snugfit.distributed.group.rendezvous import deprioritize_gloo, start_group
from snugfit.distributed.group.serialization import describe_error, dumps, loads, rebuild_error
from snugfit.errors import BudgetError, RankError
from snugfit.runtime.ranks import own_rank, world_size

Item = TypeVar("Item")
Requests = dict[int, list[int]]  # by rank
TIMEOUT = 1800.0  # seconds; one step on a whole slide can take half of that
_SPARE_NUMBERS = 8  # in a barrier, beside one for each rank
_FAILED, _REQUEST = -1, -2


def own_gpu() -> torch.device | None:
    """Returns this rank's accelerator. A launcher may show each rank only its own, as number 0."""
    cards = accelerators()
    return cards[int(os.environ.get("LOCAL_RANK", own_rank())) % len(cards)] if cards else None


def check_timeout(timeout: float) -> None:
    if isinstance(timeout, bool) or not (isinstance(timeout, Real) and 0 < timeout < math.inf):
        raise ValueError(f"timeout={timeout!r}: it must be a number of seconds above zero")


def join(timeout: float = TIMEOUT) -> "ProcessGroup | None":
    """Returns the job's process group, or None in a single process. A group that the user has made
    keeps its own time-out."""
    if world_size() == 1:
        return None
    if not dist.is_initialized():
        start_group(timeout)
        atexit.register(_leave)
    deprioritize_gloo()
    return ProcessGroup(dist.group.WORLD)


def _leave() -> None:
    if dist.is_initialized():
        if hasattr(sys, "last_value"):  # an uncaught exception may have left a collective half done
            Collectives(dist.group.WORLD).abort()
        dist.destroy_process_group()


class ProcessGroup:
    """A process group whose ranks share their errors. Every rank has to make the same calls, in the
    same order."""

    _serve: ClassVar[Callable[["ProcessGroup", Requests], object] | None] = None

    def __init__(self, group: Any) -> None:
        self.group, self.rank, self.size = group, group.rank(), group.size()
        self.collectives = Collectives(group)

    @classmethod
    def serve_with(cls, serve: Callable[["ProcessGroup", Requests], object]) -> None:
        """Sets the function with which a rank in a barrier answers another's `request`."""
        cls._serve = serve

    def barrier(self, about: str, numbers: Sequence[int] = ()) -> list[list[int]]:
        """Waits for all ranks, and returns the numbers of each: an all-gather of a few integers.

        It raises what any rank has given to `fail`, so it has to come before each collective that
        a failing rank could miss.
        """
        subject = zlib.crc32(about.encode())
        rows = self._checked_numbers(about, subject, numbers)
        while requests := _requests_in(rows):
            assert ProcessGroup._serve
            ProcessGroup._serve(self, requests)
            rows = self._checked_numbers(about, subject, numbers)
        if any(row[0] != subject for row in rows):
            subjects = enumerate(self._gather(about, dumps(about)))
            raise RankError(
                "the ranks are out of step, and all have to make the same calls in the same order: "
                + "; ".join(f"rank {rank} is exchanging {it}" for rank, it in subjects)
            )
        return [row[1 : 1 + len(numbers)] for row in rows]

    def request(self, about: str, numbers: Sequence[int]) -> Requests:
        """Joins whichever barrier the others are in, and returns the requests of all ranks, padded
        with zeros. The ranks in a barrier serve those, and then go on waiting."""
        return _requests_in(self._checked_numbers(about, _REQUEST, numbers))

    def fail(self, error: Exception) -> NoReturn:
        """Raises `error` here, and on the other ranks at their next `barrier`."""
        if not hasattr(error, "failed_rank"):
            self._all_gather_numbers("an error", _FAILED, ())
            self._raise_failure(error)
        raise error

    def gather(self, about: str, item: Item) -> list[Item]:
        """Returns the item of each rank. It may hold whatever `serialization` can send."""
        try:
            message = dumps(item)
        except Exception as error:
            self.fail(error)
        longest = max(length for (length,) in self.barrier(about, [len(message)]))
        return self._gather(about, message, longest)

    def all_gather(self, about: str, parts: list[Tensor], own: Tensor) -> None:
        launch = partial(dist.all_gather, parts, own, self.group, async_op=True)
        self.collectives.wait(self.collectives.start(about, own.device, launch))

    def broadcast(self, about: str, tensor: Tensor) -> None:
        """Gives every rank the values of rank 0's tensor."""
        launch = partial(dist.broadcast, tensor, group=self.group, group_src=0, async_op=True)
        self.collectives.wait(self.collectives.start(about, tensor.device, launch))

    def start_all_reduce(
        self, about: str, tensor: Tensor, op: Any = dist.ReduceOp.SUM
    ) -> PendingWork:
        launch = partial(dist.all_reduce, tensor, op, self.group, async_op=True)
        if self.collectives.runs_on(tensor.device):
            return self.collectives.start(about, tensor.device, launch)
        users, pending = tensor_users(tensor), self.collectives.start(about, tensor.device, launch)
        return pending._replace(is_released=lambda: tensor_users(tensor) <= users)

    def all_reduce(self, about: str, tensor: Tensor) -> None:
        self.collectives.wait(self.start_all_reduce(about, tensor))

    def _checked_numbers(self, about: str, subject: int, numbers: Sequence[int]) -> list[list[int]]:
        rows = self._all_gather_numbers(about, subject, numbers)
        if any(row[0] == _FAILED for row in rows):
            self._raise_failure(None)
        return rows

    def _all_gather_numbers(
        self, about: str, subject: int, numbers: Sequence[int]
    ) -> list[list[int]]:
        # All barriers have one size, so that any two of them match.
        padding = [0] * (self.size + _SPARE_NUMBERS - len(numbers))
        mine = torch.tensor([subject, *numbers, *padding], device=self.collectives.message_device)
        rows = [torch.empty_like(mine) for _ in range(self.size)]
        self.all_gather(about, rows, mine)
        return torch.stack(rows).tolist()

    def _gather(self, about: str, message: bytearray, longest: int | None = None) -> list[Any]:
        if longest is None:
            longest = max(row[1] for row in self._all_gather_numbers(about, 0, [len(message)]))
        message += bytes(longest - len(message))
        mine = torch.frombuffer(message, dtype=torch.uint8).to(self.collectives.message_device)
        parts = [torch.empty_like(mine) for _ in range(self.size)]
        self.all_gather(about, parts, mine)
        del mine
        return [loads(parts.pop(0).cpu().numpy()) for _ in range(self.size)]

    def _raise_failure(self, own: Exception | None) -> NoReturn:
        described = self._gather("an error", dumps(None if own is None else describe_error(own)))
        failed = {
            rank: rebuild_error(it, f"on rank {rank}: ") for rank, it in enumerate(described) if it
        }
        # So that one budget works for all.
        rank = max(failed, key=lambda rank: getattr(failed[rank], "needed", 0))
        error = failed[rank] if own is None else own
        if isinstance(error, BudgetError):
            error.needed = getattr(failed[rank], "needed", error.needed)
        vars(error)["failed_rank"] = rank
        raise error


def _requests_in(rows: list[list[int]]) -> Requests:
    return {rank: row[1:] for rank, row in enumerate(rows) if row[0] == _REQUEST}
