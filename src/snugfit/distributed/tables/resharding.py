"""Turns a table into a shard, or back, with its gradient and its optimizers' state."""

import gc
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from snugfit import system
from snugfit.distributed.group.process_group import ProcessGroup
from snugfit.distributed.parallel.pieces import pieces_of, resize, spans
from snugfit.distributed.parallel.shards import RowSharding, is_per_row, whole_pieces, whole_sparse
from snugfit.errors import RankError
from snugfit.garbage_collector import all_objects

State = dict[str, Any]
_ABOUT = "a whole table"


def optimizers() -> list[Optimizer]:
    """Returns every live optimizer. Nothing tells a parameter of its optimizer, and Adagrad makes
    its state before any step."""
    return [item for item in all_objects() if issubclass(type(item), Optimizer)]


def shard_table(
    weight: Tensor, sharding: RowSharding, ranks: ProcessGroup, known: list[Optimizer]
) -> None:
    """Shards a weight with rank 0's values, and its gradient and optimizer state with it."""
    gradient, weight.grad = weight.grad, None
    resize(weight, sharding.rows, sharding.own(_broadcast_pieces(weight, ranks)))

    def own(tensor: Tensor) -> Tensor:
        if tensor.is_sparse:
            return sharding.own_sparse(tensor)
        resize(tensor, sharding.rows, sharding.own(pieces_of(tensor)))
        return tensor

    weight.grad = None if gradient is None else own(gradient)
    for _, state, key in _states(weight, sharding.total, known):
        state[key] = own(state[key])
    system.trim_heap()


def unshard_table(weight: Tensor, sharding: RowSharding, ranks: ProcessGroup) -> None:
    """All-gathers a sharded weight, with its gradient and optimizer state, on all ranks."""

    def whole(tensor: Tensor) -> Tensor:
        if tensor.is_sparse:
            return whole_sparse(tensor, sharding, ranks)
        resize(tensor, sharding.total, whole_pieces(tensor, sharding, ranks))
        return tensor

    gradient, weight.grad = weight.grad, None
    states = _shared_states(weight, sharding, ranks)
    had = ranks.gather(_ABOUT, gradient is not None)
    whole(weight)
    # One that only some ranks have is empty: it stands for rows that have yet to be sent.
    if gradient is not None and all(had):
        weight.grad = whole(gradient)
    for _, state, key in states:
        state[key] = whole(state[key])


def _shared_states(
    weight: Tensor, sharding: RowSharding, ranks: ProcessGroup
) -> list[tuple[str, State, str]]:
    for is_collected in False, True:
        states = _states(weight, sharding.rows, optimizers())
        first, *others = names = ranks.gather(_ABOUT, [name for name, *_ in states])
        if others == [first] * len(others) and (is_collected or len({*first}) == len(first)):
            return states
        del states
        gc.collect()  # it is slow, but an old optimizer may be left on only some ranks
    raise RankError(f"the ranks have different optimizer state for a table: {names}")


def _states(weight: Tensor, rows: int, known: list[Optimizer]) -> list[tuple[str, State, str]]:
    """Returns a weight's per-row optimizer states, in the same order on all ranks."""
    found, seen = [], set[int]()
    for optimizer in known:
        state = vars(optimizer).get("state", {}).get(weight, {})
        if id(state) not in seen:  # a wrapper shares its optimizer's
            keys = (key for key, item in state.items() if is_per_row(item, rows))
            found += [(f"{type(optimizer).__name__} {key}", state, key) for key in keys]
            seen.add(id(state))
    return sorted(found, key=lambda entry: entry[0])


def _broadcast_pieces(weight: Tensor, ranks: ProcessGroup) -> Iterator[Tensor]:
    shapes = ((stop - start, weight.shape[1]) for start, stop in spans(weight.shape, weight.dtype))
    for piece in map(weight.new_empty, shapes) if ranks.rank else pieces_of(weight):
        piece = piece.clone(memory_format=torch.contiguous_format)  # Gloo may keep it for long
        ranks.broadcast("the first weights", piece.view(torch.uint8))
        yield piece
