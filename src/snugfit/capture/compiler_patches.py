"""Hands the regions of `torch.compile` to a recorder or a block, but not their compilation."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import lru_cache, wraps
from typing import Any

from snugfit._torch import compiler, inductor, modes
from snugfit._torch.patches import Patches, SharedPatches, temporarily

Function = Callable[..., Any]

_WRAPPERS = 16  # of each kind, which are kept since each call of a model installs them


class _Thread(threading.local):
    """A block replaces these, in its own thread."""

    def as_tensor_code(self, function: Function) -> Function:
        return function

    def outside(self) -> AbstractContextManager[None]:
        return nullcontext()


thread = _Thread()


def _install(patches: Patches) -> None:
    patches.disable_compiler(lambda: any(it.is_dry for it in modes.thread.recorders))
    for (owner, name), wrap in (compiler.COMPILING, _unrecorded), (inductor.REGION_CALL, _region):
        patches.replace(owner, name, wrap(getattr(owner, name)))
    patches.replace(*inductor.FUNCTION_CALL, classmethod(_apply))


PATCHES = SharedPatches(_install)


def _apply(kind: Any, *args: Any, **kwargs: Any) -> Any:
    """A block has to record a region's autograd function too, to see what that saves."""
    apply = inductor.apply_of(kind)
    return (thread.as_tensor_code(apply) if inductor.is_compiled(kind) else apply)(*args, **kwargs)


@lru_cache(_WRAPPERS)
def _region(whole: Function) -> Function:
    def run(region: Any, inputs: list[Any]) -> Any:
        if not (recorders := modes.thread.recorders):
            return whole(region, inputs)
        return recorders[-1].run_compiled(region, inputs, whole)

    @wraps(whole)
    def call(region: Any, inputs: list[Any]) -> Any:
        return thread.as_tensor_code(run)(region, inputs)

    return call


@lru_cache(_WRAPPERS)
def _unrecorded(compiling: Function) -> Function:
    return compiler.compiling_in(_paused, compiling)


@contextmanager
def _paused() -> Iterator[None]:
    """The compiler looks at tensors' storages, and runs ops and modules of its own."""
    with (
        modes.without_modes() if modes.is_recording() else nullcontext(),
        temporarily(modes.thread, "recorders", ()),
        thread.outside(),
    ):
        yield
