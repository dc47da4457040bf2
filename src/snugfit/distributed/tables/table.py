"""One table: its lookups, and the gradients that they leave to be sent."""

import weakref
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn import functional

from snugfit._torch import settings
from snugfit.capture import barriers
from snugfit.distributed.group.process_group import ProcessGroup
from snugfit.distributed.parallel import shards
from snugfit.distributed.parallel.pieces import pages_of, spans
from snugfit.distributed.parallel.shards import RowSharding, sparse_rows
from snugfit.distributed.tables import norms, resharding, serving
from snugfit.distributed.tables.gradients import GradientExchange, Part, RowGradients, add_to
from snugfit.distributed.tables.interception import RECORD, SHARDS
from snugfit.distributed.tables.lookups import Lookup
from snugfit.errors import UnsupportedError


class TableOwner(Protocol):
    ranks: ProcessGroup
    is_syncing: bool

    @property
    def partitions(self) -> int: ...
    def join_pass(self) -> None: ...
    def note_fetched(self, nbytes: int) -> None: ...
    def note_dense(self, weight: Tensor) -> None: ...


class Table:
    def __init__(self, name: str, weight: Tensor, sharding: RowSharding, owner: TableOwner) -> None:
        """Takes over a `weight` that has been cut down to its shard."""
        self.name, self.weight, self.sharding = name, weight, sharding
        self._owner, self._ranks = owner, owner.ranks
        self._stride = sharding._replace(rank=0).rows  # between the keys of two ranks
        self._number = serving.register(self)
        self.is_sharded, self.is_in_a_graph = True, False  # by a lookup since the last exchange
        self.stub = torch.empty(0, device="cpu", requires_grad=True)  # for it, in `inputs`
        self.used: RowGradients | None = None
        self.stands_for_dense = False  # its gradient is sparse, and in one process would not be
        SHARDS.give(weight)
        vars(weight)[RECORD] = self
        shards.mark(weight, sharding, self._ranks)
        self.mark_gradient()

    def look_up(self, lookup: Lookup) -> Any:
        ids = lookup.ids.to(self.weight.device)
        barriers.read(ids)
        with settings.bare():
            keys, places = self._key(self._checked(ids, lookup.wraps)).unique(return_inverse=True)
            padding, places = self._place_of(lookup.padding, keys), places.to(ids.dtype)
            wanted = keys % self._stride, self.counts(keys)
        # Before the rows are asked for, as another rank may make the table dense in that barrier.
        anchors = self._anchors(lookup.is_sparse)
        partitions = self._owner.partitions
        rows = serving.fetch(self._ranks, self._number, *wanted, partitions, lookup.renorm)
        self._owner.note_fetched(rows.nbytes)
        if anchors:
            rows = _Fetched.apply((self, rows, keys, padding, lookup.is_sparse), *anchors)
        return lookup.finish(rows, places, padding)

    def _checked(self, ids: Tensor, wraps: bool) -> Tensor:
        total, ids = self.sharding.total, ids.long()
        least, most = map(int, ids.aminmax()) if ids.numel() else (0, 0)
        if most >= total or least < -total * wraps:
            wrong = most if most >= total else least
            text = f"id {wrong} is outside the table {self.name!r}, which has {total} rows"
            self._ranks.fail(IndexError(text))
        return ids % total if least < 0 else ids

    def _key(self, ids: Any) -> Any:
        place = ids // self.sharding.size
        return (ids - place * self.sharding.size) * self._stride + place

    def _place_of(self, padding: int | None, keys: Tensor) -> int | None:
        if padding is None:
            return None
        if not -self.sharding.total <= padding < self.sharding.total:
            self._ranks.fail(
                IndexError(f"padding_idx={padding} is outside the table {self.name!r}")
            )
        place = int(torch.searchsorted(keys, key := self._key(padding % self.sharding.total)))
        return place if place < len(keys) and keys[place] == key else None

    def counts(self, keys: Tensor) -> list[int]:
        """Returns how many of the keys are in each rank's shard."""
        starts = torch.arange(self.sharding.size + 1, device=keys.device) * self._stride
        return torch.searchsorted(keys, starts).diff().tolist()

    def _anchors(self, is_sparse: bool) -> list[Tensor]:
        """Returns the tensors that fetched rows are to depend on, in autograd's graph."""
        if not (torch.is_grad_enabled() and self.weight.requires_grad):
            return []
        self.is_in_a_graph = True
        if is_sparse or pages_of(self.weight):
            return [self.stub]
        with settings.bare():  # an empty lookup, from which `fit` plans the shard's gradient
            none = self.weight.new_empty(0, dtype=torch.int64)
            return [self.stub, functional.embedding(none, self.weight)]

    def keep(self, used: RowGradients, padding: int | None) -> None:
        """Keeps a lookup's gradient until the ranks exchange theirs, at the end of a pass."""
        self._owner.join_pass()
        barriers.read(used.values)
        with settings.bare():
            keys, values, is_sparse = used
            if padding is not None:  # an optimizer of sparse gradients would count it as used
                keys, values = (torch.cat([it[:padding], it[padding + 1 :]]) for it in used[:2])
            used = RowGradients(keys, values.contiguous(), is_sparse)
            self.used = self.used.plus(used) if self.used else used
            if self.is_sharded and self.weight.grad is None:  # so that `zero_grad` is seen
                self.weight.grad = sparse_rows(keys[:0], values[:0].clone(), self.sharding.rows)
                self.stands_for_dense = not is_sparse
                self.mark_gradient()

    def send(self, counts: list[list[int]], partitions: int) -> GradientExchange:
        """Starts to send the gradients: `counts[a][b]` rows from rank `a` to rank `b`."""
        keys, values = self._taken()
        return GradientExchange(
            self._ranks, self.weight, (keys % self._stride, values), counts, partitions
        )

    def send_to_all(self, is_sparse: bool) -> None:
        """All-gathers the gradients of the lookups that were made before the table became dense."""
        weight, earlier = self.weight, self.weight.grad
        with settings.bare():
            keys, values = self._taken()
            own = keys % self._stride * self.sharding.size + keys // self._stride, values
            parts = self._ranks.gather("the gradient of a table", [part.cpu() for part in own])
            ids, rows = ([part[at].to(weight.device) for part in parts] for at in (0, 1))
            weight.grad = None
            add_to(weight, ids, rows, is_sparse)
        if earlier is not None and (new := weight.grad) is not None:  # `fit` may be recording it
            weight.grad = new.add_(earlier) if earlier.is_sparse else earlier.add_(new)

    def _taken(self) -> Part:
        used, self.used, weight = self.used, None, self.weight
        if not used:
            return weight.new_empty(0, dtype=torch.int64), weight.new_empty(0, weight.shape[1])
        return used.keys, used.values / self.sharding.size

    def receive(self, exchange: GradientExchange, is_sparse: bool) -> None:
        self.stands_for_dense |= not is_sparse
        stays_sparse = not (self.stands_for_dense and pages_of(self.weight))
        add_to(self.weight, exchange.ids(), exchange.values(), stays_sparse)
        self.mark_gradient()

    def end_pass(self) -> None:
        self.is_in_a_graph = False

    def fill_gradient(self) -> None:
        weight = self.weight
        with settings.bare(), torch.inference_mode(False), torch.no_grad():
            none = weight.new_empty(0, dtype=torch.int64)
            add_to(weight, [none], [weight.new_empty(0, weight.shape[1])], is_sparse=False)
            self.mark_gradient()

    def mark_gradient(self) -> None:
        """Marks a new gradient as a shard's, so that its norms are the whole table's."""
        if (gradient := self.weight.grad) is None:
            self.used, self.stands_for_dense = None, False
        else:
            self.stands_for_dense &= gradient.is_sparse
            share = norms.Share(self._ranks, weakref.WeakMethod(self.forget_gradient))
            norms.mark(gradient, share)

    def forget_gradient(self) -> None:
        self.used = None

    def make_dense(self) -> None:
        if self.is_sharded:
            serving.make_dense(self._ranks, self._number)

    def become_dense(self) -> None:
        weight = self.weight
        if self.stands_for_dense:
            self.fill_gradient()
        with settings.bare(), torch.inference_mode(False), torch.no_grad():
            if weight.grad is not None:
                norms.unmark(weight.grad)
            resharding.unshard_table(weight, self.sharding, self._ranks)
            SHARDS.take(weight)
            shards.unmark(weight)
            del vars(weight)[RECORD]
            self.is_sharded = False
            self._owner.note_dense(weight)

    def fetch_all(self) -> Tensor:
        """Returns the whole table on the CPU. The other ranks answer as they do a lookup."""
        weight, sharding = self.weight, self.sharding
        with settings.bare():
            whole = torch.empty(sharding.total, weight.shape[1], dtype=weight.dtype, device="cpu")
        for start, stop in spans(whole.shape, whole.dtype):
            if not self.is_sharded:
                return weight.detach()
            with settings.bare():
                keys, order = self._key(torch.arange(start, stop, device=weight.device)).sort()
                wanted = keys % self._stride, self.counts(keys)
            rows = serving.fetch(self._ranks, self._number, *wanted, 1, None)
            with settings.bare():
                whole[start:stop].index_copy_(0, order.cpu(), rows.cpu())
        return whole

    def whole_copy(self) -> Tensor:
        self._ranks.barrier("a copy of a whole table")
        weight = self.weight
        return (
            shards.whole_table(weight, weight.device)
            if self.is_sharded
            else weight.detach().clone()
        )


class _Fetched(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, fetched: tuple[Any, ...], *_: Tensor) -> Any:
        context.table, rows, context.keys, context.padding, context.is_sparse = fetched
        context.set_materialize_grads(False)
        return rows

    @staticmethod
    def backward(context: Any, gradient: Tensor | None) -> tuple[None, ...]:
        if torch.is_grad_enabled():
            raise UnsupportedError(
                f"the gradient of {context.table.name!r}, whose rows are sharded over the ranks, "
                "cannot be taken with create_graph=True"
            )
        if gradient is not None:
            context.table.keep(
                RowGradients(context.keys, gradient, context.is_sparse), context.padding
            )
        return (None,) * len(context.needs_input_grad)
