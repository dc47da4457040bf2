"""Makes clipping and `GradScaler` see a shard's gradient as that of the whole table."""

import math
from collections.abc import Callable
from copy import deepcopy
from typing import Any, NamedTuple
from weakref import WeakMethod

import torch
from torch import Tensor
from torch.nn import functional

from snugfit._torch.tensors import SPARSE_VALUES
from snugfit.capture.interception import Intercepted, Kind, Op
from snugfit.distributed.group.process_group import ProcessGroup
from snugfit.distributed.tables.messages import as_float, as_int

_RECORD = "_snugfit_share"
_NORMS = {"norm": "p", "linalg_norm": "ord", "linalg_vector_norm": "ord"}
_SAME_VALUES = {"data", "detach", "float", "double", "flatten", "coalesce", "values", SPARSE_VALUES}


class Share(NamedTuple):
    ranks: ProcessGroup
    on_zero: WeakMethod[Callable[[], None]]  # the garbage collector cannot follow a gradient


class ShardGradient(Intercepted):
    @staticmethod
    def snugfit_intercept(op: Op) -> Any:
        first: Any = op.args[0] if op.args else None
        if op.name == "_foreach_norm":
            order = op.args[1] if len(op.args) > 1 else op.kwargs.get("ord", 2)
            dtype = op.args[2] if len(op.args) > 2 else op.kwargs.get("dtype")
            return tuple(_norm(gradient, order, dtype) for gradient in first)
        if op.name == "linalg_vector_norm" and len(op.args) == 2 and not op.kwargs:
            return _norm(*op.args)
        result = op.run()
        if op.name == "_amp_foreach_non_finite_check_and_unscale_":
            ranks, found = next(filter(None, map(_share_of, first))).ranks, op.args[1]
            found.fill_(max(ranks.barrier("whether gradients are finite", [int(found.item())]))[0])
        elif op.name in ("zero_", "_foreach_zero_"):
            for share in filter(None, map(_share_of, [first] if op.name == "zero_" else first)):
                if forget := share.on_zero():
                    forget()
        elif op.name in _NORMS and result.numel() == 1:
            order = op.args[1] if len(op.args) > 1 else op.kwargs.get(_NORMS[op.name])
            return _of_all(first, result, 2 if order in (None, "fro") else order)
        elif op.name in _SAME_VALUES and result is not None and (own := _share_of(first)):
            return result if op.caller.startswith("torch.optim.") else mark(result, own)
        return result

    def __deepcopy__(self, memo: dict[Any, Any]) -> Any:
        return deepcopy(self.detach(), memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().__reduce_ex__(protocol)


_GRADIENTS = Kind(ShardGradient)


def mark(gradient: Tensor, share: Share) -> Tensor:
    _GRADIENTS.give(gradient)
    vars(gradient)[_RECORD] = share
    return gradient


def unmark(gradient: Tensor) -> None:
    _GRADIENTS.take(gradient)
    vars(gradient).pop(_RECORD, None)


def _share_of(tensor: Any) -> Share | None:
    return vars(tensor).get(_RECORD) if isinstance(tensor, ShardGradient) else None


def _norm(gradient: Tensor, order: float, dtype: torch.dtype | None = None) -> Tensor:
    values = gradient
    if gradient.is_sparse:  # one of its zeros stands for all
        values = functional.pad(gradient.coalesce().values().flatten(), (0, 1))
    return _of_all(gradient, torch.linalg.vector_norm(values, order, dtype=dtype), order)


def _of_all(gradient: Any, norm: Tensor, order: float) -> Tensor:
    if not (share := _share_of(gradient)):
        return norm
    found = share.ranks.barrier("the norm of a table's gradient", [as_int(norm.item())])
    norms = [as_float(number) for (number,) in found]
    if order == 0:
        return torch.full_like(norm, math.fsum(norms))
    exact = torch.linalg.vector_norm(torch.tensor(norms, dtype=torch.float64, device="cpu"), order)
    return torch.full_like(norm, exact.item())
