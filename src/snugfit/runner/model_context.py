"""A model and its criterion on their device, within a budget, for as long as a Runner is open."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.export.passes import move_to_device_pass
from torch.optim import Optimizer

from snugfit import api
from snugfit._torch.autograd import uncompiled
from snugfit.analysis.analyst import Analyst
from snugfit.analysis.dry_run import Job
from snugfit.analysis.optimizers import update_for
from snugfit.analysis.target import real_target
from snugfit.backends import accelerators, backend_for, supported
from snugfit.checkpoint.streaming import has_pages
from snugfit.distributed.group.process_group import own_gpu
from snugfit.distributed.parallel.state import parallel_state_of
from snugfit.engine.footprint import Footprint
from snugfit.engine.options import Options, device_of, optimizers_of
from snugfit.errors import InputError
from snugfit.fitting.fitted import Fitting, fitting_of
from snugfit.paging.offload_policy import is_in_a_file
from snugfit.planner import Plan
from snugfit.reports import Report
from snugfit.runner.arguments import as_arguments, moved
from snugfit.runner.data_parallel import is_parallel, unwrapped
from snugfit.runner.limits import limits_of, resolved, resumed
from snugfit.runtime.ranks import world_size

PRECISIONS = "float32", "bfloat16"


class ModelContext:
    def __init__(
        self,
        model: nn.Module | str | os.PathLike[str],
        criterion: Callable[[Any, Any], Tensor] | None,
        optimizer: Optimizer | None,
        options: Options,
        device: str | int | torch.device | None,
        precision: str,
    ) -> None:
        if precision not in PRECISIONS:
            raise ValueError(f"precision={precision!r} is not one of {', '.join(PRECISIONS)}")
        self.device, self._precision = own_device(device, model), precision
        self.given = model if isinstance(model, nn.Module) else _exported(Path(model), self.device)
        self.model = unwrapped(self.given)  # so that checkpoints have the plain model's keys
        self.criterion, self.optimizer, self._options = criterion, optimizer, options
        self._loss_module = criterion if isinstance(criterion, nn.Module) else None

    @property
    def limits(self) -> dict[str, Any]:
        return limits_of(self._options)

    @contextmanager
    def running(self, before: dict[str, Any] | None) -> Iterator[None]:
        """Fits the model for the length of a run. `before` is the `state` of the run that this one
        resumes. A paged model stays fitted afterwards, since it would not fit otherwise."""
        options = resumed(self._options, before, self._conditions()) if before else self._options
        if self._loss_module is not None:
            self._loss_module.to(self.device)
        self._options = resolved(options, self.device, self._footprint().persistent().present)
        module = uncompiled(self.model)
        if earlier := fitting_of(module):
            earlier.release()
        fitting = Fitting(module, self._options, optimizers_of(self.optimizer), self._loss_module)
        fitting.install()
        cudnn = torch.backends.cudnn
        try:
            fitting.move_to(self.device)
            self._session = session = fitting.session(self.device)
            if before and before["budget"] == self._options.budget:
                session.planning.repeat(session.planning.limit, before["caution"])
                with session.idle():
                    session.pager.review(trains=False)
                    if before["paged"]:  # an earlier batch may have begun that
                        session.pager.start(only_if_heavy=False)
            # Left to itself, cuDNN picks kernels by timing, and some of those sum in any order.
            with cudnn.flags(cudnn.enabled, False, deterministic=True, allow_tf32=cudnn.allow_tf32):
                yield
        finally:
            if not has_pages(module):
                fitting.release()

    def state(self) -> dict[str, Any]:
        learnt = {
            "caution": self._session.planning.extra_margin,
            "paged": self._session.pager.is_on,
        }
        return self.limits | self._conditions() | learnt

    def _conditions(self) -> dict[str, Any]:
        threads = torch.get_num_threads()
        found = {"device": self.device.type, "precision": self._precision, "threads": threads}
        return found | {"ranks": world_size()}

    def _footprint(self) -> Footprint:
        return Footprint([self.model], optimizers_of(self.optimizer), self.device)

    def _autocast(self) -> AbstractContextManager[None]:
        is_narrow = self._precision == "bfloat16"
        return torch.autocast(self.device.type, torch.bfloat16, enabled=is_narrow)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Turns off training mode and gradients. Each module gets its own mode back, so norms that
        the user froze stay frozen."""
        modes = {module: module.training for module in self.model.modules()}
        try:
            if "eval" not in vars(self.model):  # an exported program has its mode built in
                self.model.eval()
            with torch.no_grad():
                yield
        finally:
            for module, mode in modes.items():
                module.training = mode

    def call(self, inputs: Any, trains: bool = False) -> Any:
        """Calls the model. Only training goes through DDP, whose calls all ranks have to make."""
        args, kwargs = as_arguments(inputs)
        with self._autocast():
            return (self.given if trains else self.model)(*args, **kwargs)

    def loss(self, batch: Any, trains: bool = False) -> tuple[Any, Any, Tensor]:
        """Returns the output, the target and the loss."""
        if not (isinstance(batch, tuple | list) and len(batch) == 2):
            raise TypeError(f"a batch must be a pair of inputs and a target, not {batch!r:.80}")
        if self.criterion is None:
            raise ValueError("to evaluate, give the Runner a criterion")
        inputs, target = moved(tuple(batch), self.device)
        output = self.call(inputs, trains)
        with self._autocast():
            return output, target, self.criterion(output, target)

    def report(self) -> Report:
        return api.report(self.model)

    def synchronize(self) -> None:
        backend_for(self.device).synchronize()

    def plan(self, inputs: Any, accumulates: bool) -> Plan:
        """Plans a training step. A batch that adds to earlier gradients has them from its start."""
        accumulates |= any(weight.grad is not None for weight in self.model.parameters())
        persistent = self._footprint().persistent()
        machine = self._options.open_machine(self.device)
        if any(map(is_in_a_file, self.model.parameters())):
            machine.open_files()
        with real_target(machine, self._options) as target, self._autocast():
            args, kwargs = as_arguments(moved(inputs, self.device))
            job = Job(self.model, args, kwargs, accumulates=accumulates, optimizer=self.optimizer)
            if parallel := parallel_state_of(uncompiled(self.model)):
                job = replace(job, for_ranks=parallel.held_bytes + parallel.backward_bytes)
            if self.optimizer:
                job = replace(job, update=update_for(self.optimizer, job, machine))
            name = type(self.model).__name__
            return Analyst(name, target, self._options, None, persistent.present).analysis(job)


def own_device(asked: str | int | torch.device | None, model: object = None) -> torch.device:
    """Returns the device to run on. Under `torchrun`, "cuda" is this rank's GPU, and a model moves
    there from the first."""
    is_in_a_job, first = world_size() > 1, accelerators()[:1]
    if asked is None:
        asked = (device_of(model) if isinstance(model, nn.Module) else None) or "cpu"
        if is_in_a_job and asked in first and isinstance(model, nn.Module):
            asked = asked if is_parallel(model) else first[0].type
    device = supported(asked)
    if is_in_a_job:
        # With another index, the user has chosen the current device.
        if str(asked) == device.type and device in first:
            device = own_gpu() or device
        backend_for(device).make_current()
    return device


def _exported(path: Path, device: torch.device) -> nn.Module:
    if path.suffix == ".safetensors":
        raise InputError(
            f"{path} holds weights, and no program. Pass the model, and then call "
            "`runner.load` with this file."
        )
    with path.open("rb") as file:
        try:
            program = torch.export.load(file)
        except Exception as error:
            raise InputError(f"{path} is not a file from torch.export.save: {error}") from None
    return move_to_device_pass(program, device).module()
