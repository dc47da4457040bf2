"""Decides what an op on a shard means: a lookup, work on this rank's rows, or a use of them all."""

from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from snugfit._torch import settings
from snugfit._torch.autograd import may_be_replayed
from snugfit._torch.modules import CALL_CODE
from snugfit._torch.tensors import VERSION
from snugfit.capture.interception import Intercepted, Kind, Op, callers, module_of
from snugfit.capture.tensors import tensors_in
from snugfit.distributed.parallel.pieces import overwrite, pieces_of
from snugfit.distributed.parallel.shards import RowSharding
from snugfit.distributed.tables.lookups import Lookup, lookup_in
from snugfit.distributed.tables.sparse_readers import reader_takes_sparse
from snugfit.errors import UnsupportedError

RECORD = "_snugfit_table"
_SIZES = {"shape", "size", "__len__", "numel", "nelement"}
_READ_NO_ROW = {
    *("dtype", "device", "layout", "ndim", "dim", "ndimension", "element_size", "itemsize"),
    *("grad_fn", "requires_grad", "requires_grad_", "get_device"),
    *("__hash__", "__repr__", "__format__", VERSION),
}
_TAKE_ITS_TYPE = {"to", "type_as"}
# Even where no gradient is taken, these would give a wrong answer on some of the rows.
_NEED_ALL_ROWS = {
    *("T", "mT", "H", "mH", "t", "transpose", "permute", "linear", "mm", "mv", "addmm", "einsum"),
    *("matmul", "__matmul__", "__rmatmul__", "inner", "tensordot", "cdist", "cosine_similarity"),
    *("__getitem__", "__setitem__", "select", "narrow", "gather", "take", "index_select"),
    *("index_add_", "index_copy_", "index_fill_", "index_put_", "embedding", "embedding_bag"),
    *("normalize", "register_hook", "register_post_accumulate_grad_hook"),
}
# These need all rows, unless they give a result for each.
_REDUCTIONS = {
    *("sum", "nansum", "mean", "nanmean", "prod", "std", "var", "std_mean", "var_mean", "norm"),
    *("linalg_norm", "linalg_vector_norm", "linalg_matrix_norm", "_foreach_norm", "logsumexp"),
    *("max", "min", "amax", "amin", "aminmax", "argmax", "argmin", "median", "quantile", "histc"),
    *("all", "any", "count_nonzero"),
}
_DRAWS = {"normal_", "uniform_", "kaiming_uniform_", "bernoulli_", "exponential_", "log_normal_"}
_MIX_ROWS = {"torch.optim.lbfgs", "torch.optim._adafactor", "torch.optim._muon"}
_INIT = "torch.nn.init"


class ShardedTable(Protocol):
    name: str
    sharding: RowSharding
    stub: Tensor
    stands_for_dense: bool

    def look_up(self, lookup: Lookup) -> Any: ...
    def make_dense(self) -> None: ...
    def whole_copy(self) -> Tensor: ...
    def fetch_all(self) -> Tensor: ...
    def mark_gradient(self) -> None: ...
    def fill_gradient(self) -> None: ...


def table_of(tensor: Any) -> ShardedTable | None:
    return vars(tensor).get(RECORD) if isinstance(tensor, Shard) else None


class Shard(Intercepted, nn.Parameter):
    """A table's parameter, while it holds only this rank's rows."""

    @staticmethod
    def snugfit_intercept(op: Op) -> Any:
        if op.caller in _MIX_ROWS:
            return _on_the_whole(op)
        if op.function in (torch.autograd.backward, torch.autograd.grad):
            return _differentiate(op)
        lookup = lookup_in(op)
        # A replay would exchange rows in the backward pass, at a moment of its own on each rank.
        if lookup and (table := table_of(lookup.table)) and not may_be_replayed():
            return table.look_up(lookup)
        if _reads_no_row(op):
            return op.run()
        if _is_in_an_unknown_optimizer(op):
            return _on_the_whole(op)
        if op.name == "grad":
            return _gradient(op)
        if op.name in _SIZES and (_is_in_a_call() or _is_asked_by_a_module() or _is_for_init()):
            return _size_of_the_whole(op)
        if op.name in _NEED_ALL_ROWS or _is_in_a_call():
            return _on_the_whole(op)
        if op.name in _DRAWS and (op.caller == _INIT or not torch.is_grad_enabled()):
            return _draw_the_whole(op)
        result = op.run()
        if torch.is_grad_enabled() and any(it.grad_fn is not None for it in tensors_in(result, 1)):
            return _on_the_whole(op)  # it is a part of the loss
        if op.name in _REDUCTIONS and not _has_a_result_for_each_row(op, result):
            return _on_the_whole(op)
        return result

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """Returns a plain parameter, for libraries that make one of the same type as another."""
        return nn.Parameter(*args, **kwargs)

    def __deepcopy__(self, memo: dict[Any, Any]) -> Any:
        """Copies the whole table, since a copy of a model is this rank's alone."""
        memo[id(self)] = nn.Parameter(vars(self)[RECORD].whole_copy(), self.requires_grad)
        return memo[id(self)]

    def __reduce_ex__(self, protocol: Any) -> Any:
        raise UnsupportedError(
            f"{vars(self)[RECORD].name!r} cannot be pickled, since this rank has only some of its "
            "rows. Use snugfit.distributed.save, or full_state_dict."
        )


SHARDS = Kind(Shard)


def _tables_in(op: Op) -> list[ShardedTable]:
    return [*dict.fromkeys(filter(None, map(table_of, tensors_in((op.args, op.kwargs), depth=3))))]


def _on_the_whole(op: Op) -> Any:
    for table in _tables_in(op):
        table.make_dense()
    return op.function(*op.args, **op.kwargs)


def _size_of_the_whole(op: Op) -> Any:
    shard, *rest = op.args
    whole = torch.empty(_tables_in(op)[0].sharding.total, shard.shape[1], device="meta")
    return op.function(whole, *rest, **op.kwargs)


def _draw_the_whole(op: Op) -> Any:
    """Keeps this rank's rows of one process's draws. Ranks with one seed would else repeat rows."""
    shard = op.args[0] if op.args else op.kwargs["tensor"]
    if not (table := table_of(shard)):
        return op.run()
    with torch.no_grad():
        with settings.bare():
            shape = table.sharding.total, shard.shape[1]
            whole = torch.empty(shape, dtype=shard.dtype, device=shard.device)
            others = {name: it for name, it in op.kwargs.items() if name != "tensor"}
            op.function(whole, *op.args[1:], **others)
        overwrite(shard, table.sharding.own(pieces_of(whole)))
    return shard


def _has_a_result_for_each_row(op: Op, result: Any) -> bool:
    rows = {(table.sharding.rows,) for table in _tables_in(op)}
    return all(it.shape[:1] in rows for it in tensors_in(result, 1))


def _gradient(op: Op) -> Any:
    table = table_of(op.args[0])
    if table and table.stands_for_dense and not (op.is_assignment or reader_takes_sparse()):
        table.fill_gradient()
    result = op.run()
    if table and op.is_assignment:
        table.mark_gradient()
    return result


def _differentiate(op: Op) -> Any:
    """Runs `backward` with a shard among its `inputs`, and refuses `torch.autograd.grad`."""
    if op.function is torch.autograd.grad:
        raise UnsupportedError(
            f"torch.autograd.grad cannot give the gradient of {_tables_in(op)[0].name!r}, whose "
            "rows are sharded over the ranks. Call backward(), and read its .grad."
        )
    inputs = [table.stub if (table := table_of(it)) else it for it in op.kwargs["inputs"]]
    return op.function(*op.args, **op.kwargs | {"inputs": inputs})


def _reads_no_row(op: Op) -> bool:
    if op.name in _TAKE_ITS_TYPE:
        return not table_of(op.args[0])
    return op.name in _READ_NO_ROW or op.name.startswith(("is_", "new_"))


def _is_in_a_call() -> bool:
    """Returns whether a module's call is running. There the parameter stands for the table;
    elsewhere, for this rank's rows."""
    for frame in callers():
        if module_of(frame).startswith("torch.optim."):
            return False
        if frame.f_code.co_name in ("forward", CALL_CODE.co_name):
            return True
    return False


def _is_asked_by_a_module() -> bool:
    """Returns whether the caller is a module's method other than `forward`, such as `encode`."""
    frame = next(callers())
    is_of_torch = module_of(frame).startswith("torch.")
    return not is_of_torch and isinstance(frame.f_locals.get("self"), nn.Module)


def _is_for_init() -> bool:
    """Returns whether `nn.init` is asking for the sizes that scale its draws."""
    return next(callers()).f_code.co_name == "_calculate_fan_in_and_fan_out"


def _is_in_an_unknown_optimizer(op: Op) -> bool:
    """Returns whether code that is not torch's is taking a step. It may mix rows, as LAMB does."""
    if op.caller.startswith("torch."):
        return False
    steps = (frame for frame in callers() if frame.f_code.co_name == "step")
    frame = next((it for it in steps if isinstance(it.f_locals.get("self"), Optimizer)), None)
    return frame is not None and not module_of(frame).startswith("torch.")
