"""The functions that `snugfit` exports."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from snugfit.backends import supported
from snugfit.capture.paged_parts import any_paged
from snugfit.capture.rules.registered import register
from snugfit.capture.sources import Writer
from snugfit.capture.stand_in import owner_of
from snugfit.engine.options import (
    Size,
    device_of,
    models_in,
    module_of,
    optimizers_of,
    read_options,
)
from snugfit.engine.profiler import Profiler
from snugfit.fitting import active
from snugfit.fitting.block import Budget
from snugfit.fitting.fitted import Fitting, fitting_of
from snugfit.reports import Report

Model = TypeVar("Model", bound=nn.Module)
DeviceName = str | int | torch.device


@active.outside()
def fit(
    model: Model,
    budget: Size = "auto",
    *,
    device: DeviceName | None = None,
    optimizer: Optimizer | Sequence[Optimizer] | None = None,
    criterion: nn.Module | None = None,
    methods: Iterable[str] | None = None,
    spill_dir: str | os.PathLike[str] | None = None,
    host_budget: Size | None = None,
    disk_budget: Size | None = None,
    write_price: float | None = None,
) -> Model:
    """Makes `model` run within `budget`, with the same results. Changes it, and returns it.

    The budget covers the model's methods and submodules, what is computed from their results, and
    the optimizers of its parameters. For several models, use `snugfit.budget`.

    Args:
        budget: bytes, text such as "8GiB", "auto" for what is free now, or "min".
        device: where to run; the model is moved there. By default, where it is.
        optimizer: one or a list, for which the first step keeps room. Any other that steps the
            model's parameters comes within the budget at its first step.
        criterion: a loss module, whose work is planned with the model's.
        methods: any of "offload", "recompute" and "tile". By default, all.
        spill_dir: a folder on a disk. By default, the temporary folder.
        host_budget: the most host memory to offload to from a GPU; 0 for none.
        disk_budget: the most disk space to offload to; 0 for none.
        write_price: the seconds worth spending to avoid writing a GiB to disk; 0.02 by default.

    Weights that do not fit are paged at once. A budget that is too small raises `BudgetError` when
    the model is called. Fitting a model again replaces its settings.
    """
    module = module_of("model", model)
    optimizers = optimizers_of(optimizer)
    loss = None if criterion is None else module_of("criterion", criterion)
    options = read_options(budget, methods, spill_dir, host_budget, disk_budget, write_price)
    supported(device_of(module) or "cpu")
    target = None if device is None else supported(device)
    earlier = fitting_of(module)
    fitting = Fitting(module, options, optimizers, loss, earlier.profiler if earlier else None)
    last_session = earlier and earlier.current
    if earlier:
        earlier.release()
    fitting.install()
    try:
        fitting.move_to(target)
        if last_session:
            fitting.session().pager.registration.take_all_from(last_session.pager.pages)
    except BaseException:
        fitting.release()
        raise
    return model


def budget(
    size: Size,
    *models: object,
    device: DeviceName | None = None,
    methods: Iterable[str] | None = None,
    spill_dir: str | os.PathLike[str] | None = None,
    host_budget: Size | None = None,
    disk_budget: Size | None = None,
    write_price: float | None = None,
) -> Budget:
    """Returns a context manager in which all of this thread's PyTorch shares one budget.

    Args:
        size: bytes, text such as "8GiB", "auto" for what is free on entry, or "min".
        models: modules, or objects that hold modules, such as a diffusers pipeline. They are moved
            or paged on entry. Any other weight joins when it is first used.
        device: where to run; `models` are moved there. By default, the first accelerator that the
            program uses, or else the CPU.

    The other options are those of `fit`.
    """
    options = read_options(size, methods, spill_dir, host_budget, disk_budget, write_price)
    modules = dict.fromkeys(module for holder in models for module in models_in(holder))
    return Budget(options, list(modules), None if device is None else supported(device))


def report(model: nn.Module | Budget, *, inference: bool = False) -> Report:
    """Returns the figures of a block of `budget`, or of a fitted model's last training step.

    With `inference`, or before any training step, they are of its last call with no backward pass.
    """
    if isinstance(model, Budget):
        return model.report()
    session = _fitting(model).current
    if not (found := session and (None if inference else session.steps.report)):
        found = session and session.steps.inference
    if not found:
        raise RuntimeError(
            "no inference call has been completed; call the model under torch.no_grad()"
            if inference
            else "no training step has been completed; run a forward and a backward pass"
        )
    return found


def profile(model: nn.Module, folder: str | os.PathLike[str], steps: Iterable[int] = (3,)) -> None:
    """Writes a Perfetto trace, and predicted beside measured, for each of these training steps.

    The next step is number 0. A later call replaces this one.
    """
    _fitting(model).profile(Profiler(Path(folder).expanduser().absolute(), steps))


def _fitting(model: nn.Module) -> Fitting:
    if not (fitting := fitting_of(module_of("model", model))):
        raise ValueError("this model is not fitted; call snugfit.fit(model, budget) first")
    return fitting


@active.outside()
def release(model: nn.Module) -> None:
    """Makes `model` plain PyTorch again, and frees snugfit's memory, threads and files.

    Paged weights, gradients and optimizer state all come back into memory.
    """
    module = module_of("model", model)
    if not fitting_of(module) and any_paged(module.parameters()):
        Fitting(module, read_options("min", ())).release(unpage=True)  # a later `fit` has failed
    elif fitting := fitting_of(module):
        fitting.release(unpage=True)


@active.outside()
def write(output: Tensor, array: Any) -> None:
    """Does `array[...] = output` box by box, so that an output may be larger than the budget.

    `array` is a `numpy.memmap`, a zarr array or the like, of the same shape.
    """
    if not isinstance(output, Tensor):
        raise TypeError(f"output must be a tensor, not {type(output).__name__}")
    if (shape := tuple(getattr(array, "shape", ()))) != tuple(output.shape):
        raise ValueError(
            f"the {type(array).__name__} has shape {shape}, and the output {tuple(output.shape)}"
        )
    if owner := owner_of(output):
        owner.write(output, array)
    else:
        Writer(array)(output)


def register_rule(op: Any, *, halo: Mapping[int, int]) -> None:
    """Lets an op of your own be tiled.

    Args:
        op: an operator, such as `torch.ops.mylib.blur`. Its backward op needs a rule too.
        halo: for each axis that may be cut, how far to each side an element of the result reads.
            Results, and the arguments that are cut, have the same sizes on these axes.
    """
    register(op, halo)
