"""The patches through which a block sees what its function mode does not.

They are installed while any thread is in a block, and affect only the threads that are.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any

from torch import Tensor, nn

from snugfit._torch import compiler, entry_points
from snugfit._torch.modules import APPLY, CALL
from snugfit._torch.patches import Patches, SharedPatches, temporarily
from snugfit.capture import compiler_patches
from snugfit.fitting import active
from snugfit.fitting.active import thread

Function = Callable[..., Any]


@contextmanager
def installed() -> Iterator[None]:
    with (
        _PATCHES,
        compiler_patches.PATCHES,
        temporarily(compiler_patches.thread, "as_tensor_code", _recorded),
        temporarily(compiler_patches.thread, "outside", lambda: active.in_block(None)),
    ):
        yield


def _install(patches: Patches) -> None:
    def wrap(owner: Any, name: str, wrapper: Callable[[Function], Function]) -> None:
        plain = getattr(owner, name)
        patches.replace(owner, name, wraps(plain)(wrapper(plain)))

    wrap(nn.Module, CALL, _calling)
    wrap(nn.Module, APPLY, _moving)
    wrap(*entry_points.NEXT_BATCH, active.outside())
    for owner, name in *entry_points.TRANSFORMS, entry_points.SCRIPT_FUNCTION:
        wrap(owner, name, _recorded)
    patches.replace(nn.Parameter, "__new__", staticmethod(_joining(nn.Parameter.__new__)))


_PATCHES = SharedPatches(_install)


def _calling(plain: Function) -> Function:
    @compiler.passes_through
    def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if not compiler.is_tracing() and (block := thread.block):
            return compiler.around(block.call, module, plain.__get__(module), args, kwargs)
        return plain(module, *args, **kwargs)

    return call


def _moving(plain: Function) -> Function:
    def apply(module: nn.Module, convert: Function, *args: Any, **kwargs: Any) -> Any:
        with active.suspended() as scope:
            if scope and thread.block:
                thread.block.move(module, convert)
            return plain(module, convert, *args, **kwargs)

    return apply


def _recorded(plain: Function) -> Function:
    def record(*args: Any, **kwargs: Any) -> Any:
        with active.suspended(flushes=False) as scope:
            if scope and thread.block:
                return thread.block.record(plain, args, kwargs)
            return plain(*args, **kwargs)

    return record


def _joining(plain: Function) -> Function:
    @wraps(plain)
    def new(kind: type, data: Tensor | None = None, *args: Any, **kwargs: Any) -> Any:
        with active.suspended(flushes=False) as scope:
            if scope and thread.block and isinstance(data, Tensor):
                thread.block.make_real(data)
                thread.block.add_weights([weight := plain(kind, data, *args, **kwargs)])
                return weight
            return plain(kind, data, *args, **kwargs)

    return new
