"""Keeps a fitted model's calls in step with those on the other ranks."""

from collections.abc import Container, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

from torch import nn

from snugfit._torch import autograd, settings
from snugfit._torch.distributed import running_wrapper
from snugfit.capture.replication import comparing_addresses
from snugfit.capture.tape import Tape
from snugfit.distributed.parallel.ddp import DdpState
from snugfit.distributed.parallel.fsdp import Sharding
from snugfit.distributed.parallel.spatial_op_runner import SpatialOpRunner
from snugfit.distributed.parallel.spatial_planning import SpatialPlanning
from snugfit.distributed.parallel.state import ParallelState, parallel_state_of
from snugfit.engine.driver import Driver
from snugfit.engine.footprint import Footprint
from snugfit.errors import BudgetError, UnsupportedError
from snugfit.units import format_bytes


class RankCoordinator:
    """Keeps one fitted model in step with the other ranks. `fit` may come before `parallelize`, so
    the model's parallel state is looked up at each call."""

    def __init__(self, footprint: Footprint, driver: Driver) -> None:
        self._footprint, self._driver, self._tape = footprint, driver, driver.tape
        self._spatial: SpatialPlanning | None = None
        self.parallel: ParallelState | None = None
        self._owes_barrier = False
        self.sharding = Sharding(footprint, driver)

    @property
    def exchanges_in_forward(self) -> bool:
        return bool(self.sharding or (self.parallel and self.parallel.exchanges_in_forward))

    @contextmanager
    def calling(self, model: nn.Module, root: nn.Module, inputs: Sequence[Any]) -> Iterator[None]:
        """Wraps one call of `root`, which is the model or its criterion. A `BudgetError` in it is
        raised on all ranks."""
        parallel = self._find_parallel_state(model, root)
        with self._sharing_budget_errors():
            if not (parallel and parallel.is_spatial):
                yield
                return
            if not self._spatial:
                self._spatial = SpatialPlanning(parallel.ranks, self._driver.planning)
                self._driver.share_plans(self._spatial, partial(SpatialOpRunner, self._spatial))
            self._spatial.begin_call(inputs, self._tape.device)
            with self._spatial.on_a_sample() if root is model else nullcontext():
                yield

    def _find_parallel_state(self, model: nn.Module, root: nn.Module) -> ParallelState | None:
        if (wrapper := running_wrapper()) and root is model:
            self.parallel = DdpState(wrapper, model)
        elif root is model or not (isinstance(self.parallel, DdpState) and self.parallel.is_alive):
            self.parallel = parallel_state_of(model)
        if self.parallel:
            self._footprint.count_buckets(partial(_uncounted, self.parallel, self._tape))
        return self.parallel

    @contextmanager
    def _sharing_budget_errors(self) -> Iterator[None]:
        # The replay of a checkpointed region comes at another moment on each rank.
        parallel = self.parallel if autograd.current_pass() == -1 else None
        self._owes_barrier = bool(parallel and parallel.syncs_at_calls)
        try:
            yield
        except BudgetError as error:
            nbytes = parallel.held_bytes + parallel.backward_bytes if parallel else 0
            if nbytes and not hasattr(error, "failed_rank"):
                share = f"take {format_bytes(nbytes)} of the budget"
                error.args = (f"{error} Buffers for averaging gradients {share}.",)
            if parallel and parallel.syncs_in_step:
                parallel.after_failure()
                parallel.ranks.fail(error)
            raise
        finally:
            self._owes_barrier = False

    def recording_backward(self) -> AbstractContextManager[None]:
        if not isinstance(self.parallel, DdpState):
            return nullcontext()
        weights = (weight for root in self._footprint.roots for weight in root.parameters())
        return comparing_addresses(weights, self._tape)

    def agree(self) -> None:
        """Waits until all ranks know that their call fits, or raises another's `BudgetError`."""
        self.sharding.agree()
        parallel = self.parallel
        if self._tape.is_paging and isinstance(parallel, DdpState) and parallel.has_bucket_views:
            error = UnsupportedError(
                "this model's gradients have to be paged, and gradient_as_bucket_view=True keeps "
                "them in memory. Use snugfit.distributed.parallelize, which needs no copy of them."
            )
            if self._owes_barrier:
                with settings.bare():
                    parallel.ranks.fail(error)
            raise error
        if self._owes_barrier and parallel:
            self._owes_barrier = False
            with settings.bare():
                parallel.ranks.barrier("whether a call fits")


def _uncounted(parallel: ParallelState, tape: Tape, gradients: Container[int]) -> tuple[int, int]:
    """Returns the bytes of the reducer's buffers that no plan counts: those held, and those that a
    backward pass makes.

    A recorded backward pass counts the buckets that it touches, and sharded tables change both
    figures within a call.
    """
    touched = (key for key in tape.collectors if key in tape.slots and key not in gradients)
    counted = sum(tape.slots[key].value.nbytes for key in touched)
    return max(0, parallel.held_bytes - counted), max(0, parallel.backward_bytes - counted)
