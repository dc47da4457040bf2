"""The ways into torch that a function mode does not see, as pairs of an owner and a name."""

from typing import Any

import torch
from torch._functorch import apis, eager_transforms
from torch.utils.data.dataloader import _BaseDataLoaderIter

# Every transform of `torch.func` runs its function through one of these.
TRANSFORMS: list[tuple[Any, str]] = [
    (apis, "vmap_impl"),
    (eager_transforms, "grad_and_value_impl"),
    (eager_transforms, "_vjp_with_argnums"),
    (eager_transforms, "_jvp_with_argnums"),
]
SCRIPT_FUNCTION = torch.jit.ScriptFunction, "__call__"
NEXT_BATCH = _BaseDataLoaderIter, "__next__"
