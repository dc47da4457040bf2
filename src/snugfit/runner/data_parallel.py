"""Data parallelism for a Runner: it keeps the replicas of its model the same."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from snugfit._torch.autograd import uncompiled
from snugfit.distributed.group.process_group import ProcessGroup, join
from snugfit.distributed.group.world import World
from snugfit.distributed.parallel.buckets import buckets_of
from snugfit.distributed.parallel.gradient_reducer import GradientReducer
from snugfit.distributed.parallel.replicas import (
    broadcast_model,
    broadcast_tensors,
    check_same_model,
)
from snugfit.distributed.parallel.state import parallel_state_of
from snugfit.runner.loader import RankSampler


def wrapper_of(model: nn.Module) -> DistributedDataParallel | None:
    return found if isinstance(found := uncompiled(model), DistributedDataParallel) else None


def unwrapped(model: nn.Module) -> nn.Module:
    return wrapper.module if (wrapper := wrapper_of(model)) else model


def is_parallel(model: nn.Module) -> bool:
    return bool(wrapper_of(model) or parallel_state_of(uncompiled(model)))


class DataParallelTraining:
    """The Runner's collectives, for a model that is plain, parallelized or wrapped in DDP."""

    def __init__(self, model: nn.Module, timeout: float | None) -> None:
        """Finds the model's process group. With no `timeout`, a plain model joins no group."""
        self._wrapper, self._module = wrapper_of(model), uncompiled(unwrapped(model))
        self._parallel = None if self._wrapper else parallel_state_of(self._module)
        self._outsiders: list[Tensor] = []  # weights that the optimizer has, and the model lacks
        if self._wrapper:
            ranks: ProcessGroup | None = ProcessGroup(self._wrapper.process_group)
        elif self._parallel:
            ranks = self._parallel.ranks
        else:
            ranks = None if timeout is None else join(timeout)
            if ranks and any(map(_is_parallel_part, self._module.modules())):
                raise ValueError(
                    "only a part of this model is parallel. Give the Runner a plain model, or one "
                    "that is parallelized or wrapped as a whole."
                )
        self.world = World(ranks if ranks and ranks.size > 1 else None)
        self.is_spatial = bool(self._parallel and self._parallel.is_spatial)

    def sampler(self, batches: int | None = None) -> RankSampler:
        """Returns this rank's sampler for a step of `batches`: by default, one for each rank that
        takes its own."""
        rank, size = (0, 1) if self.is_spatial else (self.world.rank, self.world.size)
        return RankSampler(rank, size, batches or size)

    @contextmanager
    def joined(self, optimizer: Optimizer | None) -> Iterator[None]:
        """Makes the model data-parallel until the end of the block, if it is not already."""
        ranks, module, own = self.world.ranks, self._module, None
        if ranks:
            groups, inside = optimizer.param_groups if optimizer else [], set(module.parameters())
            self._outsiders = [p for group in groups for p in group["params"] if p not in inside]
            self.world.check_same(weights_outside_the_model=[(*p.shape,) for p in self._outsiders])
            is_plain = not (self._wrapper or self._parallel)
            if is_plain:
                check_same_model(module, ranks)
            with self.world.aborting_on_error():
                broadcast_tensors("the first weights", self._outsiders, ranks)
                if is_plain:
                    broadcast_model(module, ranks)
            if is_plain and optimizer:
                self._parallel = own = GradientReducer(module, ranks)
        try:
            yield
        finally:
            if own:
                own.remove()

    def before_first_call(self) -> None:
        """Waits until all ranks have a batch. DDP starts a step with a broadcast, which a rank that
        failed to load would miss."""
        if self._wrapper:
            self.world.barrier("a batch")

    def accumulating(self) -> AbstractContextManager[None]:
        if self._wrapper:
            return self._wrapper.no_sync()
        return self._parallel.no_sync() if self._parallel and not self.is_spatial else nullcontext()

    def backward(self, loss: Tensor, is_last: bool) -> None:
        """Runs the backward pass. The barrier before it is a rank's last chance to tell the others
        of an error."""
        if not (is_last or self.is_spatial):
            loss.backward()
            return
        self.world.barrier("a loss")
        with self.world.aborting_on_error():
            loss.backward()
            if is_last and self.world.ranks:
                if self._wrapper:  # DDP leaves its all-reduces in the stream
                    self.world.ranks.collectives.wait_for_stream("gradients", loss.device)
                _average_gradients(self._outsiders, self.world.ranks)

    def before_evaluation(self) -> None:
        """Broadcasts the buffers, which under DDP differ from rank to rank until its next call."""
        if self._wrapper and self.world.ranks:
            self.world.barrier("buffers")
            with self.world.aborting_on_error():
                broadcast_tensors("buffers", self._module.buffers(), self.world.ranks)

    def evaluating(self) -> AbstractContextManager[None]:
        """Returns a context in which ranks may call the model different numbers of times."""
        return self._parallel.evaluating() if self._parallel else nullcontext()

    @contextmanager
    def predicting(self) -> Iterator[None]:
        """Lets a rank predict alone, unless the model needs the others."""
        if self._parallel and self._parallel.exchanges_in_forward:
            with self.world.sharing_errors("the end of predictions"), self.evaluating():
                yield
        else:
            yield


def _is_parallel_part(module: nn.Module) -> bool:
    return isinstance(module, DistributedDataParallel) or parallel_state_of(module) is not None


@torch.no_grad()
def _average_gradients(weights: list[Tensor], ranks: ProcessGroup) -> None:
    if not weights:
        return
    had = ranks.gather("gradients", [weight.grad is not None for weight in weights])
    used = [weight for weight, *flags in zip(weights, *had, strict=True) if any(flags)]
    for weight in used:
        weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad
    for bucket in buckets_of(used):
        flat = bucket.filled(lambda weight: weight.grad).div_(ranks.size)
        ranks.all_reduce("gradients", flat)
        for part, values in bucket.parts_of(flat):
            assert part.tensor.grad is not None
            part.within(part.tensor.grad).copy_(values)
