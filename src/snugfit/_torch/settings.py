"""The global switches that change what a kernel computes. A kernel runs under those of its call."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial
from operator import call
from typing import Any

import torch
from torch import _C

from snugfit._torch.dispatch import no_autocast, no_dispatch_modes, no_torch_function

Settings = tuple[Any, ...]

_UNCHANGED = nullcontext()
_PRECISIONS = [("cuda", "matmul"), ("cuda", "conv"), ("mkldnn", "matmul"), ("mkldnn", "conv")]
_SWITCHES: list[tuple[Callable[[], Any], Callable[[Any], Any]]] = [
    (torch.is_grad_enabled, _C._set_grad_enabled),
    (torch.get_default_dtype, torch.set_default_dtype),
    (_C._get_mkldnn_enabled, _C._set_mkldnn_enabled),
    (_C._get_cudnn_enabled, _C._set_cudnn_enabled),
    (_C._get_cudnn_benchmark, _C._set_cudnn_benchmark),
    (_C._get_cudnn_deterministic, _C._set_cudnn_deterministic),
    *(
        (partial(_C._get_fp32_precision_getter, *op), partial(_C._set_fp32_precision_setter, *op))
        for op in _PRECISIONS
    ),
]
_GETTERS = [get for get, _ in _SWITCHES]
_INTERNED: dict[Settings, Settings] = {}  # each kernel keeps its settings


def tf32() -> tuple[bool, bool]:
    """Returns whether CUDA may use TF32 in matrix products, and in convolutions."""
    precision = _C._get_fp32_precision_getter
    return precision("cuda", "matmul") == "tf32", precision("cuda", "conv") == "tf32"


def current() -> Settings:
    now = tuple(map(call, _GETTERS))
    return _INTERNED.setdefault(now, now)


def applied(wanted: Settings) -> AbstractContextManager[None]:
    now = tuple(map(call, _GETTERS))
    return _UNCHANGED if now == wanted else _changed(now, wanted)


class _Changed:
    """Sets the switches that differ. It keeps no state, so one serves every kernel and thread."""

    def __init__(self, now: Settings, wanted: Settings) -> None:
        switches = zip(_SWITCHES, now, wanted, strict=True)
        self._changes = [(put, old, new) for (_, put), old, new in switches if old != new]

    def __enter__(self) -> None:
        try:
            for put, _, new in self._changes:
                put(new)
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *_: object) -> None:
        for put, old, _new in self._changes:
            put(old)


_changed = cache(_Changed)


class bare:
    """Sends ops straight to their kernels, past modes, subclasses and autocast."""

    __slots__ = ("_guards",)

    def __enter__(self) -> None:
        self._guards = no_dispatch_modes(), no_torch_function(), no_autocast()
        for guard in self._guards:
            guard.__enter__()

    def __exit__(self, *_: object) -> None:
        for guard in reversed(self._guards):
            guard.__exit__(None, None, None)
