"""Makes the ranks' models the same."""

from collections.abc import Collection, Iterable, Iterator
from itertools import chain, groupby

import torch
import torch.distributed as dist
from torch import Tensor, nn

from snugfit.distributed.group.process_group import ProcessGroup
from snugfit.distributed.parallel.buckets import Bucket, buckets_of


def check_same_model(model: nn.Module, ranks: ProcessGroup) -> None:
    """Raises the same `ValueError` on every rank if the ranks' models differ."""
    mine = {
        name: f"{str(tensor.dtype).removeprefix('torch.')} of shape {tuple(tensor.shape)}"
        + (", trained" if tensor.requires_grad else "")
        for name, tensor in chain(model.named_parameters(), model.named_buffers())
    }
    first, *others = ranks.gather("their models", mine)
    for rank, other in enumerate(others, 1):
        for name in first | other:
            if first.get(name) != other.get(name):
                raise ValueError(
                    f"the ranks have different models: {name!r} is {first.get(name, 'missing')} on "
                    f"rank 0, and {other.get(name, 'missing')} on rank {rank}"
                )
        for one, another in zip(first, other, strict=True):
            if one != another:
                raise ValueError(
                    f"the ranks have different models: rank 0 makes {one!r} where rank {rank} "
                    f"makes {another!r}. Build the layers in one order."
                )


def broadcast_tensors(about: str, tensors: Iterable[Tensor], ranks: ProcessGroup) -> None:
    """Gives tensors rank 0's values, a bucket at a time, so that they may be paged."""
    with torch.no_grad():
        for bucket in _by_kind(tensors):
            flat = bucket.filled(lambda tensor: tensor if ranks.rank == 0 else None)
            ranks.broadcast(about, flat.view(torch.uint8))
            for part, values in bucket.parts_of(flat) if ranks.rank else ():
                part.within(part.tensor.data).copy_(values)


def broadcast_model(model: nn.Module, ranks: ProcessGroup, but: Collection[Tensor] = ()) -> None:
    skipped = set(but)
    tensors = (it for it in chain(model.parameters(), model.buffers()) if it not in skipped)
    broadcast_tensors("the first weights", tensors, ranks)


def tables_in(model: nn.Module) -> list[nn.Embedding | nn.EmbeddingBag]:
    return [it for it in model.modules() if isinstance(it, nn.Embedding | nn.EmbeddingBag)]


def share_renormed_rows(tables: Iterable[Tensor], ranks: ProcessGroup) -> None:
    """Gives all ranks the rows that any has renormed. A lookup with `max_norm` shrinks the rows
    that it uses, and by as much on any rank."""
    with torch.no_grad():
        for bucket in _by_kind(tables):
            flat = bucket.filled(lambda table: table)
            least = flat.abs()
            ranks.collectives.wait(
                ranks.start_all_reduce("rows that were renormed", least, dist.ReduceOp.MIN)
            )
            for part, values in bucket.parts_of(least.copysign_(flat)):
                part.within(part.tensor.data).copy_(values)


def _by_kind(tensors: Iterable[Tensor]) -> Iterator[Bucket]:
    def kind(tensor: Tensor) -> str:
        return f"{tensor.dtype} {tensor.device.type}"

    for _, alike in groupby(sorted(tensors, key=kind), kind):
        yield from buckets_of(alike)
