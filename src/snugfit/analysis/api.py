"""The functions that `snugfit` exports to predict a step."""

from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from snugfit.analysis import limits
from snugfit.analysis.analyst import Analyst
from snugfit.analysis.calibration import calibrated
from snugfit.analysis.optimizers import choose, update_for
from snugfit.analysis.request import ModelOrName, requested
from snugfit.analysis.stopwatch import cached_stopwatch
from snugfit.analysis.target import (
    DeviceName,
    real_target,
    resolved,
    virtual_target,
    within_memory,
)
from snugfit.backends import accelerators
from snugfit.cost import Hardware
from snugfit.engine.options import Size, device_of, read_options
from snugfit.errors import InputError
from snugfit.fitting import active
from snugfit.paging.offload_policy import is_in_a_file
from snugfit.reports import Analysis
from snugfit.runtime.spill_file import spill_folder


@active.outside()
def plan(
    model: ModelOrName,
    args: Tensor | str | Iterable[Any] = (),
    kwargs: dict[str, Any] | None = None,
    *,
    budget: Size = "auto",
    device: DeviceName | None = None,
    optimizer: Optimizer | str | None = None,
    dtype: torch.dtype | str | None = None,
    inference: bool = False,
    quantization: Any = None,
    lora: Any = None,
    methods: Iterable[str] | None = None,
    host_budget: Size | None = None,
    disk_budget: Size | None = None,
    write_price: float | None = None,
    measure: bool = False,
    sweep: bool = False,
    largest: str | None = None,
) -> Analysis:
    """Plans one step of `model(*args, **kwargs)` without running it. Meta tensors will do.

    Args:
        model: a module, or its name as `snugfit plan` takes it, such as "timm:resnet50".
        args: its arguments, or their shapes as text, such as "1x3x224x224".
        device: "cpu", "cuda", a preset such as "h100", or a device file.
        optimizer: one, or the name of one of torch's, such as "adamw"; or "adamw8bit".
        dtype: plans as if the floating weights and inputs had this type.
        inference: the forward pass alone, in eval mode and with no gradients.
        quantization: plans a model of transformers as if it were quantised: "nf4", "fp4", "int8",
            a `BitsAndBytesConfig` or a `TorchAoConfig`.
        lora: plans it with only adapters trained: their rank, or a `peft.LoraConfig`.
        measure: times each kernel on a real device, in place of the roofline.
        sweep: adds plans for a range of budgets.
        largest: "batch", "context" or "side": plans the largest such input that fits, in place of
            this one.

    The other options are those of `fit`, but the slower tiers may be larger than this machine's.
    """
    if largest not in (None, "batch", "context", "side"):
        raise InputError(f'largest={largest!r}: expected "batch", "context" or "side"')
    if device is None:
        found = device_of(model) if isinstance(model, nn.Module) else None
        device = found if found and found.type != "meta" else "cpu"
    place, chosen = resolved(device), choose(optimizer)
    is_virtual = isinstance(place, Hardware)
    if measure and is_virtual:
        raise InputError(f"{device} is a virtual device, so nothing can be measured on it")
    options = read_options(
        budget, methods, None, host_budget, disk_budget, write_price, has_disk=not is_virtual
    )
    with ExitStack() as stack:
        request = requested(model, args, kwargs, dtype, inference, quantization, lora)
        name, job = stack.enter_context(request)
        if isinstance(place, Hardware):
            target, options = virtual_target(place, options), within_memory(options, place)
        else:
            machine = replace(options.open_machine(place), supposed_disk=options.disk_budget)
            if any(map(is_in_a_file, job.model.parameters())):
                machine.open_files()
            target = stack.enter_context(real_target(machine, options))
        stopwatch = stack.enter_context(cached_stopwatch(target.machine)) if measure else None
        if chosen and job.training:
            job = replace(job, update=update_for(chosen, job, target.machine), optimizer=chosen)
        analyst, outcome = Analyst(name, target, options, stopwatch), None
        if largest:
            job, outcome = limits.largest(analyst, job, largest)
        analysis = replace(analyst.analysis(job), largest=outcome)
        if sweep:
            allocator = target.machine.allocator
            margin = allocator.least_margin + allocator.overhead()
            analysis = replace(analysis, sweep=limits.sweep(analyst, job, analysis, margin))
        return analysis


def devices(*, recalibrate: bool = False) -> list[Hardware]:
    """Returns this machine's devices. The speeds of each are measured once, in a few seconds."""
    folder = spill_folder(None)
    return [
        calibrated(found, folder, recalibrate) for found in (torch.device("cpu"), *accelerators())
    ]
