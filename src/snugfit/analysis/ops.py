"""`snugfit.ops`."""

from collections.abc import Iterable
from contextlib import closing
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from snugfit.analysis.blockers import ops_of
from snugfit.analysis.dry_run import Job
from snugfit.analysis.known_ops import known_ops
from snugfit.analysis.request import ModelOrName, requested
from snugfit.analysis.target import DeviceName, resolved, virtual_target
from snugfit.cost import Chip, Hardware
from snugfit.engine.options import read_options
from snugfit.engine.planning import planning_for
from snugfit.errors import InputError
from snugfit.fitting import active
from snugfit.reports.ops import OpTable

_RUNS_ON = {Chip.CPU: "cpu", Chip.GPU: "cuda"}


@active.outside()
def ops(
    model: ModelOrName | None = None,
    args: Tensor | str | Iterable[Any] = (),
    kwargs: dict[str, Any] | None = None,
    *,
    device: DeviceName | None = None,
    dtype: torch.dtype | str | None = None,
    inference: bool = False,
) -> OpTable:
    """Lists the ops of one step of a model, and what blocks it; with no model, all known ops.

    The arguments are those of `plan`, and nothing runs here either. With no model, `device`
    leaves out the ops that have no kernel for it.
    """
    place = resolved("cpu" if device is None else device)
    name = place.name if isinstance(place, Hardware) else str(place)
    runs_on = _RUNS_ON.get(place.chip) if isinstance(place, Hardware) else place.type
    notes = []
    if not runs_on:
        notes.append(f"snugfit can plan for {name}, but has no runtime for it.")
    if not torch.backends.cuda.is_built():
        notes.append("This build of torch lacks CUDA, so some kernels for it are not listed.")
        runs_on = None if runs_on == "cuda" else runs_on
    if model is not None:
        with requested(model, args, kwargs, dtype, inference) as (called, job):
            table = _of_job(job, place, runs_on)
        return replace(table, model=called, device=name, notes=(*table.notes, *notes))
    if kwargs or not (isinstance(args, list | tuple) and not args):
        raise InputError("inputs are given, but no model")
    rows = (row for row in known_ops() if device is None or not runs_on or runs_on in row.devices)
    return OpTable(ops=tuple(rows), device=None if device is None else name, notes=tuple(notes))


def _of_job(job: Job, place: torch.device | Hardware, runs_on: str | None) -> OpTable:
    options = read_options("min", methods=())  # nothing is planned, so no tier is opened
    if isinstance(place, Hardware):
        machine = virtual_target(place, options).machine
    else:
        machine = options.open_machine(place)
    with closing(machine):
        return ops_of(job, machine, planning_for(options, machine, 0), runs_on)
