"""Finds the weights that may be sharded tables, until an op shows that one is not."""

from collections import Counter
from itertools import chain

from torch import Tensor, nn

from snugfit._torch.tensors import has_hooks
from snugfit.checkpoint.streaming import page_of
from snugfit.distributed.parallel.shards import is_large
from snugfit.distributed.tables.interception import SHARDS

_LEAST_ROWS_PER_COLUMN = 8  # of a bare parameter: a layer's matrix is seldom that tall
_CONTAINERS = nn.Module, nn.ParameterList, nn.ParameterDict, nn.Sequential, nn.ModuleList


def candidates(model: nn.Module) -> dict[str, Tensor]:
    holders: dict[Tensor, list[nn.Module]] = {}
    for module in model.modules():
        for weight in module.parameters(recurse=False):
            holders.setdefault(weight, []).append(module)
    sharers = Counter(map(page_of, chain(model.parameters(), model.buffers())))
    return {
        name: weight
        for name, weight in model.named_parameters()
        if _is_large(weight)
        and sharers[page_of(weight)] == 1
        and not has_hooks(weight)  # they expect the whole gradient
        and all(_may_look_up(module, weight) for module in holders[weight])
    }


def _is_large(weight: Tensor) -> bool:
    is_plain = SHARDS.suits(weight) and weight.is_floating_point() and not weight.is_sparse
    return is_plain and weight.dim() == 2 and is_large(weight)


def _may_look_up(module: nn.Module, weight: Tensor) -> bool:
    if isinstance(module, nn.Embedding | nn.EmbeddingBag):
        return not module.scale_grad_by_freq
    layer = next(kind for kind in type(module).__mro__ if kind.__module__.startswith("torch.nn."))
    return layer in _CONTAINERS and len(weight) >= _LEAST_ROWS_PER_COLUMN * weight.shape[1]
