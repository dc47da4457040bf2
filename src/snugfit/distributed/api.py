"""`parallelize`, and the checks of what it is given."""

from contextlib import AbstractContextManager, nullcontext
from typing import Literal, TypeVar

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from snugfit.api import fit
from snugfit.backends import accelerators, backend_for, supported
from snugfit.distributed.group.process_group import (
    TIMEOUT,
    ProcessGroup,
    check_timeout,
    join,
    own_gpu,
)
from snugfit.distributed.parallel.gradient_reducer import GradientReducer
from snugfit.distributed.parallel.replicas import broadcast_model, check_same_model
from snugfit.distributed.parallel.state import ParallelState, parallel_state_of
from snugfit.distributed.tables.candidates import candidates
from snugfit.distributed.tables.parallel_state import ShardedTablesState
from snugfit.engine.options import device_of, module_of
from snugfit.fitting.fitted import fitting_of

Model = TypeVar("Model", bound=nn.Module)


def parallelize(
    model: Model,
    *,
    split: Literal["batch", "space"] = "batch",
    partitions: int | Literal["auto"] = "auto",
    timeout: float = TIMEOUT,
) -> Model:
    """Makes `model` one model across the ranks of a job. Changes it, and returns it.

    Make the optimizer afterwards. In a single process, nothing changes.

    Args:
        split: "batch" if each rank passes its own samples, or "space" if all pass the same one
            and share its tiles.
        partitions: how many messages a table's rows travel in; "auto" times a few counts.
        timeout: the seconds to wait for a rank that does not answer, if this call is the one to
            join the process group.
    """
    if isinstance(model, DistributedDataParallel):
        raise TypeError(
            "parallelize takes the place of DistributedDataParallel; give it the module"
        )
    module = module_of("model", model)
    if split not in ("batch", "space"):
        raise ValueError(f'split={split!r}: it must be "batch" or "space"')
    if partitions != "auto" and (type(partitions) is not int or partitions < 1):
        raise ValueError(f'partitions={partitions!r}: it must be "auto", or a whole number from 1')
    check_timeout(timeout)
    if not (ranks := join(timeout)):
        return model
    if any(map(parallel_state_of, module.modules())):
        raise ValueError("this model, or a part of it, has been parallelized already")
    if len(set(asked := ranks.gather("their settings", (split, partitions)))) > 1:
        raise ValueError(f"the ranks ask for different values of split and partitions: {asked}")
    check_same_model(module, ranks)
    _use_own_gpu(module, ranks)
    if split == "space":
        broadcast_model(module, ranks)
        ParallelState(ranks, is_spatial=True).install(module)
        if not fitting_of(module):  # only a fitted model has tiles
            fit(module)
    else:
        _data_parallel(module, ranks, partitions)
    return model


def _data_parallel(
    model: nn.Module, ranks: ProcessGroup, partitions: int | Literal["auto"]
) -> None:
    found = candidates(model)
    everywhere = ranks.gather("their tables", set(found))
    tables = {name: it for name, it in found.items() if all(name in names for names in everywhere)}
    broadcast_model(model, ranks, but=[*tables.values()])
    if tables:
        ShardedTablesState(model, ranks, tables, partitions)
    else:
        GradientReducer(model, ranks)


def _use_own_gpu(model: nn.Module, ranks: ProcessGroup) -> None:
    """Moves a model from the first GPU to this rank's. A script for one GPU says "cuda", which is
    the first one until a rank has chosen another."""
    if (own := own_gpu()) is None:
        return
    device, first = device_of(model), accelerators()[0]
    if device == first and supported(first.type) == first:
        backend_for(own).make_current()
        model.to(own)
    elif device not in accelerators() and ranks.collectives.runs_on(own):
        backend_for(own).make_default()  # the model may move there later


def no_sync(model: nn.Module) -> AbstractContextManager[None]:
    """Returns a context in which backward passes only accumulate.

    The next one outside it averages their sum.
    """
    parallel = parallel_state_of(module_of("model", model))
    return parallel.no_sync() if parallel else nullcontext()
