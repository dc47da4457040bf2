"""Data parallelism in which dense gradients are all-reduced, and tables are sharded."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Literal

import torch
from torch import Tensor, nn

from snugfit._torch import autograd, settings
from snugfit.distributed.group.messages import all_gather_p2p
from snugfit.distributed.group.process_group import ProcessGroup
from snugfit.distributed.parallel.gradient_reducer import GradientReducer
from snugfit.distributed.parallel.shards import RowSharding
from snugfit.distributed.tables import resharding
from snugfit.distributed.tables.partitions import PartitionTuner
from snugfit.distributed.tables.state_dict import register_state_dict_hooks
from snugfit.distributed.tables.table import Table
from snugfit.errors import UnsupportedError
from snugfit.fitting.fitted import fitting_of

_UNUSED, _SPARSE, _DENSE = range(3)
_COPIES = 2  # of a step's rows, beside those that a plan counts: sent, and received


class ShardedTablesState(GradientReducer):
    def __init__(
        self,
        model: nn.Module,
        ranks: ProcessGroup,
        tables: Mapping[str, Tensor],
        partitions: int | Literal["auto"],
    ) -> None:
        super().__init__(model, ranks, but=[*tables.values()])
        self.exchanges_in_forward = True
        known, self._tables = resharding.optimizers(), []
        sizes = [(*weight.shape, weight.dtype) for weight in tables.values()]
        for name, weight in tables.items():
            sharding = RowSharding(len(weight), ranks.rank, ranks.size)
            with settings.bare(), torch.no_grad():
                resharding.shard_table(weight, sharding, ranks, known)
            self._tables.append(Table(name, weight, sharding, self))
        register_state_dict_hooks(model)
        device = next(iter(tables.values())).device
        self._choice = PartitionTuner(ranks, device, sizes) if partitions == "auto" else partitions
        self._fetched = 0

    @property
    def partitions(self) -> int:
        return self._choice if isinstance(self._choice, int) else self._choice.count

    @property
    def syncs_at_calls(self) -> bool:
        return self.is_syncing and torch.is_grad_enabled()

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        yield
        self.ranks.barrier("the end of an evaluation")

    def note_fetched(self, nbytes: int) -> None:
        self._fetched = self._fetched * torch.is_grad_enabled() + nbytes
        self.held_bytes = max(self.held_bytes, _COPIES * self._fetched)

    def note_dense(self, weight: Tensor) -> None:
        self.include(weight)
        for module in self._model.modules():
            if (fitting := fitting_of(module)) and fitting.current:
                fitting.current.pager.registration.on_adoption()  # a failed call must not undo it

    def _start_pass(self) -> None:
        """Waits for all ranks to begin the backward pass, and serves their last lookups."""
        for table in () if autograd.reaches_all_leaves() else self._tables:
            if table.is_in_a_graph and not table.is_sharded:
                text = f"{table.name!r} has just turned out to be read by more than lookups"
                self.ranks.fail(UnsupportedError(f"{text}, so this backward cannot take inputs"))
        with settings.bare():
            self.ranks.barrier("the start of a backward pass")

    @torch.no_grad()
    def _finish_pass(self) -> None:
        with settings.bare():
            uses = self._uses()
            used = [
                (table, kind == _SPARSE, [row[1:] for row in use])
                for table, use in zip(self._tables, uses, strict=True)
                if (kind := max(row[0] for row in use)) != _UNUSED
            ]
            started = [
                (table, is_sparse, table.send(counts, self.partitions))
                for table, is_sparse, counts in used
                if table.is_sharded
            ]
            for table, is_sparse, exchange in started:
                table.receive(exchange, is_sparse)
            if started and isinstance(self._choice, PartitionTuner):
                self._choice.after_step(sum(sum(row[1:]) for use in uses for row in use))
        for table, is_sparse, _ in used:
            if not table.is_sharded:
                table.send_to_all(is_sparse)
        self._fetched = 0
        for table in self._tables:
            table.end_pass()

    def _uses(self) -> list[list[list[int]]]:
        """Returns, by table and rank, the kind of its lookups and its rows for each rank."""
        own = [
            [_SPARSE if used.is_sparse else _DENSE, *table.counts(used.keys)]
            if (used := table.used)
            else [_UNUSED] + [0] * self.ranks.size
            for table in self._tables
        ]
        numbers = torch.tensor(own, device=self._tables[0].weight.device)
        return all_gather_p2p(self.ranks, numbers).transpose(0, 1).tolist()
