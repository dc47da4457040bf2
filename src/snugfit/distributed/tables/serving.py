"""Fetches rows from other ranks, which answer in whichever barrier they are waiting in.

So ranks need not make the same lookups, nor as many.
"""

import weakref
from itertools import count
from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn import functional

from snugfit._torch import settings
from snugfit.distributed.group.messages import P2PBatch
from snugfit.distributed.group.process_group import ProcessGroup, Requests
from snugfit.distributed.parallel.pieces import pages_of, read_rows
from snugfit.distributed.tables.messages import as_float, as_int, by_rank, partitioned
from snugfit.errors import RankError

Renorm = tuple[float, float] | None


class Served(Protocol):
    weight: Tensor

    def become_dense(self) -> None:
        """Makes the table whole on every rank. All ranks call it together."""


class _Request(NamedTuple):
    table: int
    partitions: int  # none, if the table is to be dense from now on
    renorm: Renorm
    counts: list[int]  # of the rows wanted from each rank

    def numbers(self) -> list[int]:
        renorm = map(as_int, self.renorm or (0, 0))
        return [self.table, self.partitions, bool(self.renorm), *renorm, *self.counts]

    @staticmethod
    def of(numbers: list[int], size: int) -> "_Request":
        table, partitions, renorms, most, order, *counts = numbers
        renorm = (as_float(most), as_float(order)) if renorms else None
        return _Request(table, partitions, renorm, counts[:size])


_numbers = count()
_tables: weakref.WeakValueDictionary[int, Served] = weakref.WeakValueDictionary()


def register(table: Served) -> int:
    """Returns its number, which is the same on all ranks."""
    ProcessGroup.serve_with(_serve)
    _tables[number := next(_numbers)] = table
    return number


def make_dense(ranks: ProcessGroup, table: int) -> None:
    with settings.bare():
        requests = ranks.request("a whole table", _Request(table, 0, None, []).numbers())
    _serve(ranks, requests)


def fetch(
    ranks: ProcessGroup, table: int, ids: Tensor, counts: list[int], partitions: int, renorm: Renorm
) -> Tensor:
    """Returns rows of a sharded table. `ids` are places in the shards: `counts` of them in each
    rank's, in the ranks' order."""
    with settings.bare():
        weight = _tables[table].weight
        rows = weight.new_empty(len(ids), weight.shape[1])
        request = _Request(table, partitions, renorm, counts)
        requests = ranks.request("the rows of a table", request.numbers())
    _serve(ranks, requests, (by_rank(ids, counts), by_rank(rows, counts)))
    return rows


@torch.no_grad()
def _serve(
    ranks: ProcessGroup,
    numbers: Requests,
    own: tuple[dict[int, Tensor], dict[int, Tensor]] = ({}, {}),
) -> None:
    """Answers the requests of all ranks. `own` are the ids that this rank wants from each, and
    where their rows go."""
    requests = {rank: _Request.of(row, ranks.size) for rank, row in numbers.items()}
    if any(request.table not in _tables for request in requests.values()):
        raise RankError("another rank is calling a model that this one has deleted")
    lookups = {rank: request for rank, request in requests.items() if request.partitions}
    weights = {rank: _tables[request.table].weight for rank, request in lookups.items()}
    with settings.bare():
        wanted = {
            rank: torch.empty(it.counts[ranks.rank], dtype=torch.int64, device=weights[rank].device)
            for rank, it in lookups.items()
        }
        P2PBatch(ranks, own[0], wanted).wait()
    if own[0]:
        wanted[ranks.rank] = own[0][ranks.rank]
    for rank, request in lookups.items():
        if request.renorm and len(wanted[rank]):
            functional.embedding(wanted[rank], weights[rank], None, *request.renorm)
    with settings.bare():
        partitions = max((request.partitions for request in lookups.values()), default=0)
        _send_rows(ranks, weights, wanted, own[1], partitions)
    for table in sorted({it.table for it in requests.values() if not it.partitions}):
        _tables[table].become_dense()


def _send_rows(
    ranks: ProcessGroup,
    weights: dict[int, Tensor],
    wanted: dict[int, Tensor],
    places: dict[int, Tensor],
    partitions: int,
) -> None:
    """Exchanges the rows that were asked for. One partition travels while the next is read, and
    this rank's own rows are read last."""
    ready: dict[int, Tensor] = {}
    for weight in {weight for weight in weights.values() if pages_of(weight)}:  # in one sweep
        askers = [rank for rank in wanted if weights[rank] is weight]
        ready |= dict(zip(askers, read_rows(weight, [wanted[it] for it in askers]), strict=True))
    others = {rank: ready.get(rank, ids) for rank, ids in wanted.items() if rank != ranks.rank}
    rounds = []
    for part, arriving in zip(
        *(partitioned(it, partitions) for it in (others, places)), strict=True
    ):
        rows = {r: it if r in ready else weights[r].index_select(0, it) for r, it in part.items()}
        rounds.append(P2PBatch(ranks, rows, arriving))
    if places and ranks.rank in ready:
        places[ranks.rank].copy_(ready[ranks.rank])
    elif places:
        torch.index_select(weights[ranks.rank], 0, wanted[ranks.rank], out=places[ranks.rank])
    for started in rounds:
        started.wait()
