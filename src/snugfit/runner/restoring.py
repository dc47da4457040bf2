"""Loads the parts of a checkpoint. Those of a paged model are never whole in memory."""

from math import prod
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from snugfit._torch.autograd import uncompiled
from snugfit.capture.tensors import Layout
from snugfit.checkpoint.reading import read_header
from snugfit.distributed.parallel.pieces import assembled, pages_of, pieces_of
from snugfit.distributed.parallel.shards import RowSharding, is_per_row, sharding_of
from snugfit.fitting.fitted import fitting_of
from snugfit.fitting.session import Session
from snugfit.graph import Site
from snugfit.paging.offload_policy import SMALLEST_PAGE
from snugfit.runner.checkpoints import Checkpoint
from snugfit.runtime.files import span_of
from snugfit.runtime.weight_file import WeightFile


def restore(part: Any, checkpoint: Checkpoint, name: str, model: nn.Module) -> None:
    """Loads one part of a checkpoint into `part`, which has a `load_state_dict`."""
    fitting = fitting_of(uncompiled(model))
    session = fitting.current if fitting else None
    if not (session and session.pager.is_on and isinstance(part, nn.Module | Optimizer)):
        part.load_state_dict(_own_rows(checkpoint[name], part))
        return
    pages = _Pages(session, checkpoint)
    # A module copies what it is given. An optimizer keeps it, and the file will be replaced.
    read = pages.in_file if isinstance(part, nn.Module) else pages.copied
    part.load_state_dict(_own_rows(checkpoint.part(name, read), part))


def _own_rows(saved: Any, part: Any) -> Any:
    """Cuts saved optimizer state down to this rank's rows. A run that had whole tables may go on
    with sharded ones, and a model cuts its own."""
    if isinstance(part, Optimizer):
        weights = (weight for group in part.param_groups for weight in group["params"])
        for at, weight in enumerate(weights):
            sharding, state = sharding_of(weight), saved["state"].get(at, {})
            for key, whole in state.items():
                if sharding and is_per_row(whole, sharding.total):
                    state[key] = _cut(whole, sharding, weight)
    return saved


def _cut(whole: Tensor, sharding: RowSharding, weight: Tensor) -> Tensor:
    like = torch.empty(sharding.rows, *whole.shape[1:], dtype=whole.dtype, device="meta")
    return assembled(sharding.own(pieces_of(whole)), like, weight.device, pages_of(weight))


class _Pages:
    def __init__(self, session: Session, checkpoint: Checkpoint) -> None:
        self._session, self._tensors = session, checkpoint.file
        self._file = WeightFile(self._tensors.path)
        self._stored = read_header(self._tensors.path).tensors
        self._tensors.check_unchanged()

    def in_file(self, name: str, order: list[int]) -> Tensor:
        """Returns a stored tensor: if it is large, as a page that is read from the checkpoint."""
        _, offset, shape, dtype = self._stored[name]
        if prod(shape) * dtype.itemsize <= SMALLEST_PAGE:
            return self._tensors.read(name, order)
        layout = Layout.of(torch.empty(shape, dtype=dtype, device="meta"))
        tensor = layout._replace(device=self._session.device).placeholder(layout.nbytes)
        copy = span_of(self._file, offset, layout.numel, dtype, dtype)
        with self._session.idle():
            self._session.pager.registration.page_from([tensor], layout.nbytes, copy, Site())
        return tensor

    def copied(self, name: str, order: list[int]) -> Tensor:
        source = self.in_file(name, order)
        if source.nbytes <= SMALLEST_PAGE:
            return source

        def copy() -> Tensor:
            place = {"dtype": source.dtype, "device": source.device}
            return torch.empty_permuted(source.shape, order, **place).copy_(source)  # type: ignore[arg-type]

        page: Tensor = self._session.pager.pages.run(copy, builds_graph=False, makes_pages=True)
        return page
