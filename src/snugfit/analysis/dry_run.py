"""Records and plans a step without running it, or having its tensors."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from itertools import filterfalse
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from snugfit._torch import settings
from snugfit._torch.dispatch import no_torch_function
from snugfit.analysis import quantised_twins
from snugfit.analysis.bookkeeping import flush
from snugfit.analysis.null_driver import NullDriver
from snugfit.analysis.paged_step import PagedStep
from snugfit.capture import cuda_emulation, paged
from snugfit.capture.call import capture
from snugfit.capture.model_state import ModelState
from snugfit.capture.program import PlanRequest
from snugfit.capture.quantised import is_packed, is_wrapper, scales_of, with_parts
from snugfit.capture.rollback import Rollback
from snugfit.capture.saving import Saver
from snugfit.capture.sites import Sites
from snugfit.capture.sources import is_source, read_lazily, resident_bytes
from snugfit.capture.tape import SMALL, SyncPoint, Tape
from snugfit.capture.tensors import Layout, bytes_by_storage, map_tensors
from snugfit.capture.values import Slot, Value
from snugfit.engine import outputs
from snugfit.engine.driver import Driver
from snugfit.engine.footprint import PersistentMemory, Update
from snugfit.engine.planning import Planning
from snugfit.errors import BudgetError
from snugfit.graph import Site
from snugfit.paging.twin_optimizer import like
from snugfit.runtime.machine import Machine
from snugfit.units import KiB, MiB

_TINY = 4 * KiB  # a model may look at a parameter this small, such as a temperature
_MOST_TOKENS = 64 * MiB  # and at its masks and its tokens


@dataclass(frozen=True)
class Job:
    """One step of a model."""

    model: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)
    dtype: torch.dtype | None = None  # of its floating weights and inputs, if not their own
    update: Update | None = None  # of its optimizer
    training: bool = True
    accumulates: bool = False  # into gradients that are there from its start
    optimizer: Optimizer | None = None
    for_ranks: int = 0  # bytes of buffers for averaging its gradients


class Recording(NamedTuple):
    driver: Driver
    saver: Saver
    call: outputs.Call
    last_seen: dict[Value, int]  # the last kernel during which the model's code refers to it
    pager: PagedStep
    weights: dict[str, Tensor]  # that stand in for the model's, by name
    results: list[Any]  # what the model has returned, until a backward pass takes it

    @property
    def tape(self) -> Tape:
        return self.driver.tape

    @property
    def request(self) -> PlanRequest:
        """The request in which every output is handed to the user, as in plain PyTorch."""
        return PlanRequest(
            SyncPoint("the return", materialize=self.tape.visible()), self.call.expected
        )

    def plan(self) -> None:
        """Leaves a plan in the driver, or raises `BudgetError`."""
        self.pager.review()
        try:
            outputs.start(self.driver, self.saver, self.call)
        except BudgetError as error:
            error.args = (f"{error}{self.pager.obstacles()}",)
            raise

    def has_plan(self) -> bool:
        try:
            self.pager.review()
        except BudgetError:  # the optimizer needs all weights at once
            return False
        return isinstance(outputs.attempt(self.driver, self.saver, self.call), tuple)


def is_lazy(item: Any, planning: Planning) -> bool:
    """A meta tensor that would fill the budget can only stand for a region source."""
    is_meta = isinstance(item, Tensor) and item.is_meta and not item.requires_grad
    budget = planning.limit if "tile" in planning.methods else None
    return is_source(item) or bool(is_meta and budget and 2 * item.nbytes > budget)


@contextmanager
def recorded(job: Job, machine: Machine, planning: Planning) -> Iterator[Recording]:
    """Records a call of the model. Afterwards the model and the random state are as before."""
    model, device = job.model, machine.device

    hollowed: dict[Tensor, Tensor] = {}  # one tensor may be passed twice

    def prepared(item: Any) -> Any:
        converted = _converted(item, job.dtype) if isinstance(item, Tensor) else item
        return converted if is_lazy(converted, planning) else map_tensors(hollow, item)

    def hollow(tensor: Tensor, least: int = SMALL) -> Tensor:
        if tensor not in hollowed:
            hollowed[tensor] = _hollow(_converted(tensor, job.dtype), device, least)
        return hollowed[tensor]

    def part(tensor: Tensor) -> Tensor:
        with no_torch_function():  # so the twin is a plain tensor
            return _hollow(tensor, device, _TINY, _TINY).detach()

    def weight(parameter: Tensor) -> Tensor:
        if is_wrapper(parameter) or is_packed(type(parameter)):
            return with_parts(parameter, part).requires_grad_(parameter.requires_grad)
        there = hollow(parameter, _TINY)
        # The recorder would let an update change a single number at once.
        twin = there.detach().clone() if there.numel() == 1 else there.detach()
        twin.requires_grad_(there.requires_grad)
        if job.accumulates and twin.requires_grad:
            twin.grad = like(twin)
        return twin

    def forward(*args: Any, **kwargs: Any) -> Any:
        def read(item: Any) -> Any:
            return read_lazily(tape, item) if is_lazy(item, planning) else item

        named = {name: read(item) for name, item in kwargs.items()}
        return torch.func.functional_call(model, weights, tuple(map(read, args)), named)

    weights = {name: weight(tensor) for name, tensor in model.named_parameters()}
    quantised_twins.add_scales(model, weights, part)
    scales = scales_of(weights.values(), list)
    weights |= {name: hollow(t) for name, t in (*model.named_buffers(), *_meta_attributes(model))}
    args, kwargs = tuple(map(prepared, job.args)), {k: prepared(v) for k, v in job.kwargs.items()}
    inputs = [*args, *kwargs.values()]
    persistent = _count(job, weights, scales, device)
    driver = NullDriver(
        machine, planning, lambda it: pager.footprint.persistent(it) if pager.is_on else persistent
    )
    pager: PagedStep = PagedStep(driver, model, weights, scales, job.optimizer, job.training)
    pager.footprint.count_buckets(lambda _: (0, job.for_ranks))
    driver.free_memory_with(pager.start)
    if machine.backend.shares_ram:
        driver.reserve(sum(map(resident_bytes, inputs)))
    tape = driver.tape
    tape.note_weights(persistent.weights)
    rollback = Rollback(ModelState([model]), device)
    tape.begin_call(*filterfalse(lambda item: is_lazy(item, planning), inputs))
    is_emulated = machine.backend.is_virtual and not machine.backend.shares_ram
    try:
        quantised_twins.prepare_layers(model, machine.backend.is_virtual)
        with (
            cuda_emulation.as_accelerator() if is_emulated else nullcontext(),
            nullcontext() if job.training else torch.no_grad(),
        ):
            saver, sites = Saver(tape, lambda value: None, lambda: None), _Watch(model, tape)
            result, nodes = capture(forward, args, kwargs, saver, sites, partial(flush, tape))
            call = outputs.Call(nodes, tape.derivatives())
            results = [result]
            del result
            yield Recording(driver, saver, call, sites.last_seen, pager, weights, results)
    finally:
        pager.close()
        with settings.bare():
            tape.undo_call()
        rollback.restore()


def _meta_attributes(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    for path, module in model.named_modules():
        for name, item in vars(module).items():
            if isinstance(item, Tensor) and item.is_meta:
                yield f"{path}.{name}".removeprefix("."), item


def _converted(tensor: Tensor, dtype: torch.dtype | None) -> Tensor:
    if dtype in (None, tensor.dtype) or not tensor.is_floating_point():
        return tensor
    shape = tensor.detach()
    if paged.owner_of(tensor):  # an op would read it
        shape = torch.empty_strided(tensor.shape, tensor.stride(), device="meta")
    elif tensor.nbytes > _TINY:
        shape = shape.to("meta")
    return shape.to(dtype).requires_grad_(tensor.requires_grad)


def _hollow(
    tensor: Tensor, device: torch.device, least: int, of_integers: int = _MOST_TOKENS
) -> Tensor:
    """Returns the tensor if it is on the device and not paged, or else a placeholder for it. A
    tensor of up to `least` bytes is real, or of up to so many bytes `of_integers`."""
    if tensor.device == device and not paged.owner_of(tensor):
        return tensor
    layout = Layout.of(tensor)._replace(device=device)
    if paged.owner_of(tensor) or layout.span > (
        least if tensor.is_floating_point() else of_integers
    ):
        return layout.placeholder(layout.span).requires_grad_(tensor.requires_grad)
    small = torch.ones_like(tensor, device=device) if tensor.is_meta else tensor.to(device)
    return small.detach().requires_grad_(tensor.requires_grad)


def _count(
    job: Job, weights: dict[str, Tensor], scales: list[Tensor], device: torch.device
) -> PersistentMemory:
    """Gradients that are there already stay in memory; the plan counts new ones itself."""
    kept = (weights[name].grad for name, _ in job.model.named_parameters())
    gradients = bytes_by_storage((grad for grad in kept if grad is not None), device)
    state, workspace = job.update[:2] if job.update else (0, None)
    sizes = bytes_by_storage((*weights.values(), *scales), device)
    return PersistentMemory(sizes, sum(gradients.values()), state + job.for_ranks, workspace)


class _Watch(Sites):
    """Notes how long the model's variables refer to each tensor: plain PyTorch keeps it so long."""

    def __init__(self, model: nn.Module, tape: Tape) -> None:
        super().__init__(model, outer=False)
        self._tape, self._visible, self._known = tape, list[Slot](), 0
        self.last_seen: dict[Value, int] = {}

    def here(self) -> Site:
        fresh = self._tape.new_slots[self._known :]
        self._known += len(fresh)
        self._visible = [slot for slot in (*self._visible, *fresh) if slot.visible]
        self.last_seen.update((slot.value, len(self._tape.kernels)) for slot in self._visible)
        return super().here()
