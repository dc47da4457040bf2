"""Lets a fitted model run under `DistributedDataParallel`."""

import weakref
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from snugfit._torch.distributed import is_joining
from snugfit.distributed.group.process_group import ProcessGroup
from snugfit.distributed.parallel.replicas import tables_in
from snugfit.distributed.parallel.state import ParallelState


class DdpState(ParallelState):
    """The parallel state of a model under `DistributedDataParallel`, for one call."""

    def __init__(self, wrapper: DistributedDataParallel, model: nn.Module) -> None:
        super().__init__(ProcessGroup(wrapper.process_group))
        self._wrapper = weakref.ref(wrapper)
        self.has_bucket_views = wrapper.gradient_as_bucket_view
        self.is_syncing = wrapper.require_backward_grad_sync
        # A part of a model may be called any number of times, and `join` mimics only DDP's own.
        self._is_in_step = wrapper.module is model and not is_joining(wrapper)
        self.held_bytes = sum(weight.nbytes for weight in self._bucketed(wrapper, model))

    def _bucketed(self, wrapper: DistributedDataParallel, model: nn.Module) -> Iterator[Tensor]:
        ignored = {
            p for n, p in wrapper.module.named_parameters() if n in wrapper.parameters_to_ignore
        }
        ignored |= {table.weight for table in tables_in(model) if table.sparse}
        for weight in model.parameters():
            is_counted = self.has_bucket_views and weight.grad is not None
            if weight.requires_grad and weight not in ignored and not is_counted:
                yield weight

    @property
    def is_alive(self) -> bool:
        return self._wrapper() is not None

    @property
    def syncs_at_calls(self) -> bool:
        return self.syncs_in_step and self.is_syncing

    @property
    def syncs_in_step(self) -> bool:
        return self._is_in_step and self.ranks.size > 1 and torch.is_grad_enabled()

    def after_failure(self) -> None:
        """Makes DDP broadcast its buffers again: its forward pass was cut short, at different calls
        on different ranks."""
        if wrapper := self._wrapper():
            wrapper.require_forward_param_sync = True
