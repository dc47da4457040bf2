"""Row-wise sharding of tables, and the way from a shard to the whole table and back."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from snugfit._torch import settings
from snugfit.distributed.group.process_group import ProcessGroup
from snugfit.distributed.parallel.pieces import assembled, pieces_of, spans
from snugfit.engine.options import module_of

_RECORD = "_snugfit_sharding"
LEAST_ROWS = 4096
LEAST_ELEMENTS = 2**17


class RowSharding(NamedTuple):
    """A round-robin sharding: a table's row `i` is row `i // size` on rank `i % size`."""

    total: int
    rank: int
    size: int

    @property
    def rows(self) -> int:
        return len(range(self.rank, self.total, self.size))

    def own(self, pieces: Iterable[Tensor]) -> Iterator[Tensor]:
        """Yields this rank's rows, from pieces of the whole table."""
        start = 0
        for piece in pieces:
            yield piece[(self.rank - start) % self.size :: self.size]
            start += len(piece)

    def own_sparse(self, whole: Tensor) -> Tensor:
        whole = whole.coalesce()
        is_mine = (ids := whole.indices()[0]) % self.size == self.rank
        return sparse_rows(ids[is_mine] // self.size, whole.values()[is_mine], self.rows)

    def spread_sparse(self, shard: Tensor) -> Tensor:
        """Returns a sparse shard's entries at their places in the whole table."""
        shard = shard.coalesce()
        return sparse_rows(shard.indices()[0] * self.size + self.rank, shard.values(), self.total)


def is_large(table: Tensor) -> bool:
    """Returns whether a table is large enough to be worth sharding."""
    return len(table) >= LEAST_ROWS and table.numel() >= LEAST_ELEMENTS


def sparse_rows(ids: Tensor, values: Tensor, rows: int) -> Tensor:
    """Returns a sparse tensor with these rows. `ids` are sorted, and none comes twice."""
    shape = rows, *values.shape[1:]
    return torch.sparse_coo_tensor(
        ids[None], values, shape, device=values.device, is_coalesced=True, check_invariants=False
    )


def mark(tensor: Tensor, sharding: RowSharding, ranks: ProcessGroup) -> None:
    vars(tensor)[_RECORD] = sharding, ranks


def unmark(tensor: Tensor) -> None:
    del vars(tensor)[_RECORD]


def sharding_of(tensor: object) -> RowSharding | None:
    record = vars(tensor).get(_RECORD) if isinstance(tensor, Tensor) else None
    return record[0] if record else None


def is_per_row(state: object, rows: int) -> bool:
    """Returns whether this part of an optimizer's state has an entry for each of a table's rows."""
    return isinstance(state, Tensor) and state.shape[:1] == (rows,)


def whole_pieces(shard: Tensor, sharding: RowSharding, ranks: ProcessGroup) -> Iterator[Tensor]:
    """All-gathers a sharded table in pieces. All ranks have to read them to the end."""
    wanted = spans((sharding._replace(rank=0).rows, *shard.shape[1:]), shard.dtype, sharding.size)
    for (start, stop), piece in zip(wanted, pieces_of(shard, wanted), strict=True):
        with settings.bare():
            rows = piece.new_zeros(sharding.size, stop - start, *piece.shape[1:])
            rows[sharding.rank, : len(piece)] = piece
            parts = list(rows.flatten(1).view(torch.uint8))
            ranks.all_gather("a whole table", parts, parts[sharding.rank].clone())
            rows = rows.transpose(0, 1).flatten(0, 1)[: sharding.total - start * sharding.size]
        yield rows


def whole_table(shard: Tensor, device: torch.device) -> Tensor:
    sharding, ranks = vars(shard)[_RECORD]
    like = torch.empty(sharding.total, *shard.shape[1:], dtype=shard.dtype, device="meta")
    return assembled(whole_pieces(shard, sharding, ranks), like, device)


def whole_sparse(shard: Tensor, sharding: RowSharding, ranks: ProcessGroup) -> Tensor:
    first, *others = ranks.gather("a whole table", sharding.spread_sparse(shard).cpu())
    return sum(others, first).coalesce().to(shard.device)


def has_shards(model: nn.Module) -> bool:
    return any(map(sharding_of, model.parameters()))


def full_state_dict(model: nn.Module) -> dict[str, Any]:
    """Returns the `state_dict` of the plain model, on every rank. All ranks have to call it.

    Sharded tables are put together, on the CPU. The rest shares memory with the model, as ever.
    """
    module = module_of("model", model)
    for ranks in {vars(p)[_RECORD][1] for p in module.parameters() if sharding_of(p)}:
        ranks.barrier("whole tables")  # until then, another rank may make one of them dense
    state, wholes = module.state_dict(), dict[Tensor, Tensor]()
    for name, shard in module.state_dict(keep_vars=True).items():
        if sharding_of(shard):
            if shard not in wholes:
                wholes[shard] = whole_table(shard, torch.device("cpu"))
            state[name] = wholes[shard]
    return state
