"""All-reduces gradients, bucket by bucket, while the backward pass still runs."""

import weakref
from collections import deque
from collections.abc import Callable, Collection
from functools import partial, reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from snugfit._torch import autograd
from snugfit.capture.tensors import tensors_in
from snugfit.distributed.group.collectives import PendingWork
from snugfit.distributed.group.process_group import ProcessGroup
from snugfit.distributed.parallel.buckets import IN_FLIGHT, Bucket, buckets_of, bytes_in_flight
from snugfit.distributed.parallel.replicas import broadcast_tensors, share_renormed_rows, tables_in
from snugfit.distributed.parallel.state import ParallelState

_ABOUT = "gradients"


class _Sent(NamedTuple):
    bucket: Bucket
    flat: Tensor  # it ends in a number for each part, which is above zero if any rank had it
    pending: PendingWork


class GradientReducer(ParallelState):
    """All-reduces a model's gradients in buckets.

    Unlike `DistributedDataParallel` it keeps no copy of the gradients, so they may be paged.

    Buckets go in one order on all ranks, from the last weight to the first. One with a weight
    that this rank has not used waits for the end of the pass.
    """

    def __init__(self, model: nn.Module, ranks: ProcessGroup, but: Collection[Tensor] = ()) -> None:
        super().__init__(ranks)
        self._model, self._skipped = model, set(but)
        self._layout: list[object] = []
        self._hooks: list[RemovableHandle] = []
        self._weights: list[Tensor] = []
        self._buckets: list[Bucket] = []
        self._unbucketed: set[Tensor] = set()
        self._in_flight: deque[_Sent] = deque()
        self._reset()
        self._watch_weights()
        self._call_hooks = [
            model.register_forward_pre_hook(_Hook(self._before_call)),
            model.register_forward_hook(_Hook(self._after_call)),
        ]
        self.install(model)

    def remove(self) -> None:
        """Removes the hooks, which leaves a model that is this rank's alone."""
        _remove_all(self._hooks + self._call_hooks)
        self.uninstall(self._model)

    def _reset(self) -> None:
        self._is_in_pass, self._next = False, 0
        self._accumulates = False  # unlike `torch.autograd.grad`
        self._ready: set[Tensor] = set()
        self._sent: set[Tensor] = set()
        self._stale: set[Tensor] = set()  # more was added after they had been sent
        self._sparse: dict[Tensor, Tensor] = {}
        self._in_flight.clear()

    def _watch_weights(self) -> None:
        """Rebuilds the buckets and hooks if the trained weights have changed. Layers may be
        unfrozen, or moved, at any step."""
        trained = [p for p in self._model.parameters() if p.requires_grad]
        weights = [p for p in reversed(trained) if p not in self._skipped]
        if (layout := [(id(p), p.dtype, p.device, p.shape) for p in weights]) == self._layout:
            return
        _remove_all(self._hooks)
        sparse = {table.weight for table in tables_in(self._model) if table.sparse}
        self._layout, self._weights = [*layout], [*weights]
        self._buckets = buckets_of(p for p in weights if p not in sparse)
        self._unbucketed = sparse
        self.backward_bytes = bytes_in_flight(self._buckets)
        # The garbage collector cannot follow a tensor's hooks.
        me = weakref.proxy(self)
        self._hooks = [
            p.register_post_accumulate_grad_hook(partial(GradientReducer._on_accumulated, me))
            for p in weights
        ]
        self._hooks += [
            p.register_hook(partial(GradientReducer._on_gradient, me, at))
            for at, p in enumerate(weights)
        ]
        weakref.finalize(self, _remove_all, self._hooks)

    def _renormed(self) -> list[Tensor]:
        limited = (table.weight for table in tables_in(self._model) if table.max_norm is not None)
        return [weight for weight in dict.fromkeys(limited) if weight not in self._skipped]

    def _before_call(self, *_: Any) -> None:
        if autograd.current_pass() == -1:
            self._reset()  # autograd tells nobody when an exception ends a pass
            self._watch_weights()

    def _after_call(self, _: nn.Module, __: Any, output: Any) -> None:
        """Hooks the outputs, since a rank has to take part even if no weight gets a gradient."""
        for node in {tensor.grad_fn for tensor in tensors_in(output)}:
            if node:
                node.register_prehook(self._before_output)

    def _before_output(self, _: Any) -> None:
        self._begin()
        if autograd.reaches_all_leaves():
            self.join_pass()

    def join_pass(self) -> None:
        """Joins the all-reduces of a backward pass that is known to add to some gradient."""
        self._begin()
        if self._is_in_pass and not self._accumulates:
            self._accumulates = True
            self._start_pass()

    def _start_pass(self) -> None:
        """Lets a subclass run collectives of its own before the first bucket."""

    def _finish_pass(self) -> None:
        """Lets a subclass run collectives of its own after the last bucket."""

    def include(self, weight: Tensor) -> None:
        """Starts to all-reduce a weight that was left out. No bucket may be in flight."""
        self._skipped.discard(weight)
        self._watch_weights()

    def _begin(self) -> None:
        if self.is_syncing and not self._is_in_pass:
            self._is_in_pass = True
            autograd.after_this_pass(self._end)

    def _on_gradient(self, number: int, _: Tensor) -> None:
        """Notes a gradient that grows after it was sent. Reentrant checkpoints can add to one
        gradient several times in a pass."""
        if (weight := self._weights[number]) in self._sent:
            self._receive()
            self._stale.add(weight)

    def _on_accumulated(self, weight: Tensor) -> None:
        if self.is_syncing:
            self.join_pass()
            self._ready.add(weight)
            while self._next < len(self._buckets) and all(
                part.tensor in self._ready for part in self._buckets[self._next].parts
            ):
                self._send(self._buckets[self._next])
                self._next += 1

    def _end(self) -> None:
        try:
            if self._accumulates:
                for bucket in self._buckets[self._next :]:
                    self._send(bucket)
                self._receive()
                self._reduce_unbucketed()
                broadcast_tensors("buffers", self._model.buffers(), self.ranks)
                share_renormed_rows(self._renormed(), self.ranks)
                self._finish_pass()
        finally:
            self._reset()

    @torch.no_grad()
    def _send(self, bucket: Bucket) -> None:
        self._receive(but=IN_FLIGHT - 1)
        weights = [part.tensor for part in bucket.parts]
        self._set_sparse_aside(weights)
        flat = bucket.filled(lambda weight: weight.grad, spare=len(weights))
        flat[bucket.numel :] = torch.tensor([p.grad is not None for p in weights], device="cpu")
        flat.div_(self.ranks.size)  # before the sum, which could overflow in half precision
        self._sent.update(weights)
        self._in_flight.append(_Sent(bucket, flat, self.ranks.start_all_reduce(_ABOUT, flat)))

    @torch.no_grad()
    def _receive(self, but: int = 0) -> None:
        while len(self._in_flight) > but:
            bucket, flat, pending = self._in_flight.popleft()
            self.ranks.collectives.wait(pending)
            for at, (part, values) in enumerate(bucket.parts_of(flat), bucket.numel):
                if part.tensor.grad is None and flat[at]:
                    part.tensor.grad = torch.zeros_like(part.tensor)
                if part.tensor.grad is not None:
                    part.within(part.tensor.grad).copy_(values)

    def _set_sparse_aside(self, weights: list[Tensor]) -> None:
        for weight in weights:
            if (gradient := weight.grad) is not None and gradient.is_sparse:
                earlier, weight.grad = self._sparse.get(weight), None
                self._sparse[weight] = gradient if earlier is None else earlier + gradient

    @torch.no_grad()
    def _reduce_unbucketed(self) -> None:
        """Averages the gradients that are sparse on some rank, or that the buckets have missed."""
        weights, missed = self._weights, self._stale | self._unbucketed
        self._set_sparse_aside(weights)
        dense = [at for at, p in enumerate(weights) if p in missed and p.grad is not None]
        sparse = [at for at, p in enumerate(weights) if p in self._sparse]
        if not any(count for (count,) in self.ranks.barrier(_ABOUT, [len(dense) + len(sparse)])):
            return
        lists = zip(*self.ranks.gather(_ABOUT, (dense, sparse)), strict=True)
        dense, sparse = (sorted(set().union(*numbers)) for numbers in lists)
        for bucket in buckets_of(weights[at] for at in dense):
            self._send(bucket)
        self._receive()
        for weight in (weights[at] for at in sparse):
            mean = _sparse_mean(self._sparse.get(weight), self.ranks).to(weight.device)
            weight.grad = mean if weight.grad is None else weight.grad.add_(mean)


def _remove_all(hooks: list[RemovableHandle]) -> None:
    for hook in hooks:
        hook.remove()


def _sparse_mean(gradient: Tensor | None, ranks: ProcessGroup) -> Tensor:
    mine = None if gradient is None else gradient.coalesce().cpu() / ranks.size
    parts = [part for part in ranks.gather("sparse gradients", mine) if part is not None]
    return reduce(torch.add, parts).coalesce()  # type: ignore[no-any-return]


class _Hook:
    """A module hook that does nothing in a copy of the model, which is one rank's alone."""

    def __init__(self, function: Callable[..., None] | None = None) -> None:
        self._function = function

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(self, *args: Any) -> None:
        if self._function:
            self._function(*args)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Hook, ()
