"""Lets a sparse gradient update a page that is too large to be in memory.

No sparse op can be recorded or tiled, so the two that optimizers use are turned into lookups.
"""

from typing import Any

import torch

from snugfit._torch.dispatch import Args, Kwargs, OpOverload
from snugfit._torch.tensors import sparse_indices, sparse_values, storage_key
from snugfit.capture.operators import Operator
from snugfit.capture.recorder import UpdateRecorder
from snugfit.capture.tensors import is_ordinary

aten = torch.ops.aten
_WHOLE = 4  # an op on a whole page needs as much again, and tiled ones need the rest


class RowRecorder(UpdateRecorder):
    def __init__(self, capacity: int, *args: Any) -> None:
        super().__init__(*args)
        self._room = capacity // _WHOLE  # for pages that stay in memory until the end of the step

    def _dispatch(self, op: OpOverload, operator: Operator, args: Args, kwargs: Kwargs) -> Any:
        if not (op in (aten.add_.Tensor, aten.sparse_mask.default) and self._is_too_large(*args)):
            return super()._dispatch(op, operator, args, kwargs)
        page, sparse = args
        ids, values = sparse_indices(sparse), sparse_values(sparse)
        if op is aten.add_.Tensor:
            with self:
                dense = aten.embedding_dense_backward(values, ids[0], len(page), -1, False)
                return op(page, dense, **kwargs)
        with self:
            rows = aten.embedding(page, ids[0])
        self._settle(operator.name, [rows])
        options = {"is_coalesced": sparse.is_coalesced(), "check_invariants": False}
        return torch.sparse_coo_tensor(ids, rows, page.shape, device=page.device, **options)

    def _is_too_large(self, page: Any, other: Any) -> bool:
        if not (getattr(other, "is_sparse", False) and is_ordinary(page)):
            return False
        slot = self._tape.slots.get(storage_key(page))  # new state is not a page yet
        is_by_row = page.dim() == 2 and other.sparse_dim() == 1 and other.shape == page.shape
        if not (slot and slot.anchor is not None and is_by_row):
            return False
        if slot.value.nbytes > self._room:
            return True
        self._room -= slot.value.nbytes
        return False
