"""The data-parallel or spatial-parallel state that is attached to a model."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import nn

from snugfit._torch.patches import temporarily
from snugfit.distributed.group.process_group import ProcessGroup

_RECORD = "_snugfit_parallel"


class ParallelState:
    def __init__(self, ranks: ProcessGroup, is_spatial: bool = False) -> None:
        self.ranks, self.is_spatial = ranks, is_spatial
        self.exchanges_in_forward = is_spatial  # so no rank can call the model alone
        self.is_syncing = True  # false while gradients only accumulate
        # Bytes that count in a budget: of buffers that it has, and that a backward pass makes.
        self.held_bytes = self.backward_bytes = 0

    @property
    def syncs_at_calls(self) -> bool:
        """Whether all ranks are sure to be making the call that this one is making."""
        return self.exchanges_in_forward or (self.is_syncing and torch.is_grad_enabled())

    @property
    def syncs_in_step(self) -> bool:
        """Whether the others will wait for this rank, in this call or a later one of its step."""
        return self.exchanges_in_forward or torch.is_grad_enabled()

    def after_failure(self) -> None:
        """Recovers after all ranks have left a call with an error."""

    def no_sync(self) -> AbstractContextManager[None]:
        return temporarily(self, "is_syncing", False)

    def evaluating(self) -> AbstractContextManager[None]:
        """Returns a context in which the ranks may call the model different numbers of times."""
        return nullcontext()

    def install(self, model: nn.Module) -> None:
        vars(model)[_RECORD] = self

    def uninstall(self, model: nn.Module) -> None:
        del vars(model)[_RECORD]

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles as False, so that a copy of the model is this rank's alone."""
        return bool, ()


def parallel_state_of(model: nn.Module) -> ParallelState | None:
    return vars(model).get(_RECORD) or None
