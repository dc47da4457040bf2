"""Temporary changes to torch and to attributes, which are taken back in reverse order."""

import ctypes
import gc
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch.utils import _python_dispatch


@contextmanager
def temporarily(owner: object, name: str, value: object) -> Iterator[None]:
    """Gives an attribute another value until the end of a block."""
    old = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, old)


class Patches:
    def __init__(self) -> None:
        self._undo: list[Callable[[], None]] = []

    def uninstall(self) -> None:
        while self._undo:
            self._undo.pop()()

    def replace(self, owner: Any, name: str, new: Any) -> None:
        old = vars(owner).get(name)
        setattr(owner, name, new)
        self._undo.append(
            lambda: delattr(owner, name) if old is None else setattr(owner, name, old)
        )

    def replace_generator_methods(self, methods: dict[str, Any]) -> None:
        originals = {name: vars(torch.Generator)[name] for name in methods}
        _set_generator_methods(methods)
        self._undo.append(partial(_set_generator_methods, originals))

    def report_dispatch_mode(self, is_on: Callable[[], bool]) -> None:
        """Makes torch see a `ThreadMode`, which sets none of its flags, wherever `is_on`."""
        plain = _python_dispatch.is_in_torch_dispatch_mode
        self.replace(_python_dispatch, plain.__name__, lambda *a, **k: is_on() or plain(*a, **k))

    def disable_compiler(self, is_off: Callable[[], bool]) -> None:
        """Turns `torch.compile` off in threads where `is_off`. `set_stance` would do so in all."""
        from torch._dynamo import eval_frame  # importing it takes a second

        others = eval_frame._stance
        stance: Any = _Stance(others, is_off)

        def undo() -> None:
            if eval_frame._stance is stance:
                eval_frame._stance = others

        eval_frame._stance = stance
        self._undo.append(undo)


class SharedPatches:
    """Patches that are installed for as long as any thread needs them."""

    def __init__(self, install: Callable[[Patches], None]) -> None:
        self._install, self._patches = install, Patches()
        self._lock, self._users = threading.Lock(), 0

    def __enter__(self) -> None:
        with self._lock:
            self._users += 1
            if self._users == 1:
                self._install(self._patches)

    def __exit__(self, *_: Any) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._patches.uninstall()


class OwnedPatches:
    """Patches that stay until each of their owners has let go, or has been collected."""

    def __init__(self) -> None:
        self._patches, self._patched = Patches(), set[tuple[Any, str]]()
        self._finalizers: dict[int, Callable[[], object]] = {}  # by the id of an owner

    def wrap(self, owner: object, target: Any, name: str, wrap: Callable[[Any], Any]) -> None:
        """Replaces an attribute with what `wrap` makes of it, unless that has been done."""
        if id(owner) not in self._finalizers:
            self._finalizers[id(owner)] = weakref.finalize(owner, self._forget, id(owner))
        if (target, name) not in self._patched:
            self._patched.add((target, name))
            self._patches.replace(target, name, wrap(getattr(target, name)))

    def let_go(self, owner: object) -> None:
        if finalizer := self._finalizers.get(id(owner)):
            finalizer()

    def _forget(self, key: int) -> None:
        del self._finalizers[key]
        if not self._finalizers:
            self._patches.uninstall()
            self._patched.clear()


def _set_generator_methods(methods: dict[str, Any]) -> None:
    """Replaces methods in the type dictionary of `torch.Generator`, which refuses `setattr`. A
    proxy would not do, since a model may hold the default generator itself."""
    (attributes,) = gc.get_referents(vars(torch.Generator))
    attributes.update(methods)
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(torch.Generator))


class _Stance:
    def __init__(self, others: Any, is_off: Callable[[], bool]) -> None:
        self._others, self._is_off = others, is_off

    def __getattr__(self, name: str) -> Any:
        return "force_eager" if name == "stance" and self._is_off() else getattr(self._others, name)
