"""Finds the layer and the source line that an op comes from."""

import sys
from functools import cached_property, lru_cache
from pathlib import Path
from types import FrameType
from typing import Protocol

import torch

from snugfit._torch.modules import CALL_CODE
from snugfit.graph import Site

_LIBRARIES = (
    str(Path(torch.__file__).parent / "_")[:-1],
    str(Path(__file__).parents[1] / "_")[:-1],
)


class Locator(Protocol):
    def here(self) -> Site: ...


class Sites:
    def __init__(self, *roots: torch.nn.Module, outer: bool = True) -> None:
        """With `outer`, the line that calls the model stands in where it has no code of its own."""
        self._roots, self._outer = roots, outer

    @cached_property
    def _paths(self) -> dict[int, str]:
        return {id(module): path for root in self._roots for path, module in root.named_modules()}

    def here(self) -> Site:
        frame: FrameType | None = sys._getframe(1)
        module = source = None
        while frame and (module is None or source is None):
            code = frame.f_code
            if code is CALL_CODE:
                if module is None:
                    module = self._paths.get(id(frame.f_locals["self"]))
                if not self._outer and self._paths.get(id(frame.f_locals["self"])) == "":
                    break
            elif source is None and _is_users(code.co_filename):
                source = f"{code.co_filename}:{frame.f_lineno}"
            frame = frame.f_back
        return Site(module or "", source or "")


@lru_cache(1024)
def _is_users(file: str) -> bool:
    return not file.startswith(_LIBRARIES) and not file.endswith("contextlib.py")


def calling_line() -> str:
    """Returns the innermost line on the stack that is neither torch's nor snugfit's."""
    frame: FrameType | None = sys._getframe(1)
    while frame and not _is_users(frame.f_code.co_filename):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else ""
