"""Private parts of `DistributedDataParallel` and of process groups."""

from collections.abc import Callable
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from snugfit._torch.patches import OwnedPatches

_patches = OwnedPatches()


def running_wrapper() -> DistributedDataParallel | None:
    """Returns the wrapper whose forward pass is running, if any."""
    return DistributedDataParallel._get_active_ddp_module()  # type: ignore[no-any-return]


def is_joining(wrapper: DistributedDataParallel) -> bool:
    return bool(wrapper._join_config.enable)


def backend_of(group: Any, device: torch.device) -> Any:
    return group._get_backend(device)


def timeout_of(backend: Any) -> timedelta:
    return backend.options._timeout  # type: ignore[no-any-return]


def wrap_broadcast(wrapper: Callable[..., None], owner: object) -> None:
    """Has DDP's constructor call `wrapper`, with torch's own broadcast as its first argument.

    The patch stays until each `owner` has been given to `unwrap_broadcast`, or has been collected.
    """
    if dist.is_available():
        _patches.wrap(owner, dist, "_broadcast_coalesced", lambda plain: partial(wrapper, plain))


def unwrap_broadcast(owner: object) -> None:
    """Releases one owner's hold on the patch, which is removed after the last one."""
    _patches.let_go(owner)
