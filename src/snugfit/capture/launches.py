"""One op that stands for the launch of any generated kernel, so that it is recorded like others."""

from collections.abc import Callable, Sequence
from itertools import count
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch
from torch import Tensor

NAME = "snugfit::launch"
_READ, _WRITTEN, _NUMBER = range(3)

_numbers = count()
_launchers: "WeakValueDictionary[int, Launcher]" = WeakValueDictionary()


class Routine(NamedTuple):
    """A kernel that has no hidden state, and writes only to some of its arguments."""

    run: Callable[..., Any]
    written: frozenset[int]  # by position
    workspace: Callable[[Sequence[Any]], int] = lambda _: 0  # of the layouts that it writes to


class Launcher:
    """Is called in place of a kernel. Each serves one line of code, with one kind of arguments."""

    def __init__(self, routine: Routine) -> None:
        self.routine, self._number = routine, next(_numbers)
        self._roles: list[int] = []
        _launchers[self._number] = self

    def __call__(self, *args: Any) -> None:
        self._roles = self._roles or [self._role(at, item) for at, item in enumerate(args)]
        groups: tuple[list[Any], ...] = [], [], []
        for role, item in zip(self._roles, args, strict=True):
            groups[role].append(item)
        _launch(self._number, *groups)

    def _role(self, position: int, item: Any) -> int:
        if not isinstance(item, Tensor):
            return _NUMBER
        return _WRITTEN if position in self.routine.written else _READ

    def run(self, *groups: Sequence[Any]) -> None:
        items = list(map(iter, groups))
        self.routine.run(*[next(items[role]) for role in self._roles])


def workspace(arguments: Any) -> int:
    return _launchers[arguments.launcher].routine.workspace(arguments.written)


_library = torch.library.Library("snugfit", "FRAGMENT")
_library.define("launch(int launcher, Tensor[] read, Tensor(a!)[] written, Scalar[] numbers) -> ()")
_library.impl(
    "launch", lambda at, *groups: _launchers[at].run(*groups), "CompositeExplicitAutograd"
)
torch.library.register_fake(NAME, lambda *_: None, lib=_library)
_launch = torch.ops.snugfit.launch.default
