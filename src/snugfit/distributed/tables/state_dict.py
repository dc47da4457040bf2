"""Makes a saved `state_dict` hold whole tables, and lets `load_state_dict` take them."""

import sys
import weakref
from functools import partial
from typing import Any

from torch import Tensor, nn

from snugfit.capture.interception import module_of
from snugfit.distributed.parallel.pieces import assembled, pages_of, pieces_of
from snugfit.distributed.parallel.shards import RowSharding, sharding_of
from snugfit.distributed.tables.interception import ShardedTable, table_of
from snugfit.errors import RankError

_NOTE = "snugfit_shards"


def register_state_dict_hooks(model: nn.Module) -> None:
    for module in model.modules():
        if _shardings(module):
            module.register_state_dict_post_hook(_note_shardings)
            module.register_load_state_dict_pre_hook(_take_own_rows)


def _shardings(module: nn.Module) -> dict[str, RowSharding]:
    named = module.named_parameters(recurse=False, remove_duplicate=False)
    return {name: sharding for name, weight in named if (sharding := sharding_of(weight))}


def _note_shardings(
    module: nn.Module, state: dict[str, Any], prefix: str, metadata: dict[str, Any]
) -> None:
    if shardings := _shardings(module):
        metadata[_NOTE] = {name: tuple(sharding) for name, sharding in shardings.items()}
    for name in shardings:
        weight, entry = module.get_parameter(name), state[prefix + name]
        if entry is not weight and (table := table_of(weight)):
            # `pickle` and `copy` look these up on the instance. A copy is of the shard alone.
            vars(entry)["__reduce_ex__"] = partial(_reduce_whole, table)
            vars(entry)["__deepcopy__"] = partial(_copy_of, weakref.ref(entry))
            vars(entry)["is_contiguous"] = partial(_is_contiguous, weakref.ref(entry), table)


def _reduce_whole(table: ShardedTable, protocol: int) -> Any:
    return _whole(table).__reduce_ex__(protocol)


def _is_contiguous(
    entry: "weakref.ref[Any]", table: ShardedTable, *args: Any, **kwargs: Any
) -> bool:
    """Puts the whole table in a shard's place if safetensors is the caller. safetensors has no
    hook, but asks this of each tensor before it reads one."""
    tensor: Any = entry()
    if (
        module_of(sys._getframe(1)).startswith("safetensors.")
        and len(tensor) < table.sharding.total
    ):
        tensor.data = _whole(table).to(tensor.device)
    return Tensor.is_contiguous(tensor, *args, **kwargs)


def _whole(table: ShardedTable) -> Tensor:
    """Fetches the whole table. Scripts save rank 0's `state_dict`, which would else lose the rows
    of all other ranks."""
    try:
        return table.fetch_all()
    except RankError as error:
        error.add_note(
            f"Saving {table.name!r} takes the rows of all ranks. Call "
            "snugfit.distributed.full_state_dict(model) on all of them, and save that."
        )
        raise


def _copy_of(entry: "weakref.ref[Any]", _: Any) -> Any:
    return entry().clone()  # type: ignore[union-attr]


def _take_own_rows(
    module: nn.Module, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *more: Any
) -> None:
    errors = more[-1]
    for name, sharding in _shardings(module).items():
        given, shard = state.get(prefix + name), module.get_parameter(name)
        if not isinstance(given, Tensor):
            continue
        if given.shape == (sharding.total, shard.shape[1]):
            pieces = sharding.own(pieces_of(given))
            state[prefix + name] = assembled(pieces, shard, shard.device, pages_of(shard))
        elif (found := RowSharding(*metadata.get(_NOTE, {}).get(name, sharding))) != sharding:
            state[prefix + name] = shard.detach()
            errors.append(
                f"{prefix + name} has only the rows of rank {found.rank} of {found.size}, and this "
                f"is rank {sharding.rank} of {sharding.size}. Save full_state_dict(model) instead."
            )
