"""Builds and loads the C++ that follows a trace. Without it, every planned step is recorded."""

import logging
import shutil
import sysconfig
from importlib.machinery import ExtensionFileLoader
from importlib.util import module_from_spec, spec_from_loader
from pathlib import Path
from threading import Lock
from typing import Any

from snugfit import system
from snugfit.backends.build import cached_path, compiler, load_built
from snugfit.units import GiB

SOURCE = Path(__file__).parent / "native/warm.cpp"
_NAME = "snugfit_warm"
_FLAGS = (
    *("-fvisibility=hidden", f"-I{sysconfig.get_path('include')}"),
    *("-ltorch_cpu", "-ltorch_python"),
)
_FOR_THE_COMPILER = 2 * GiB

_log = logging.getLogger("snugfit")
_lock = Lock()
_loaded: list[Any] = []  # the module or None, once that is known


def is_missing() -> bool:
    """Whether it is already known that it cannot be had."""
    return _loaded == [None]


def load() -> Any:
    """Returns the module, or None if it cannot be had. The first call on a machine compiles it."""
    with _lock:
        if not _loaded:
            try:
                _loaded.append(_built())
            except (OSError, ImportError) as error:
                # As text, since a handler that kept the error would keep this step's tensors.
                why = str(error)
                _log.warning("Each step has to be recorded, which takes the host longer: %s", why)
                _loaded.append(None)
    return _loaded[0]


def _built() -> Any:
    if not system.LINUX:
        raise OSError("warm steps need Linux")
    if not cached_path(SOURCE, _FLAGS).exists():
        if not shutil.which(compiler()[0]):
            raise OSError("there is no C++ compiler")
        if system.available_bytes() < _FOR_THE_COMPILER:
            raise OSError("there is too little free memory to compile the code for warm steps")
        _log.warning("snugfit is compiling its code for warm steps. That takes a minute, once.")
    return load_built(SOURCE, _FLAGS, _imported)


def _imported(path: str) -> Any:
    loader = ExtensionFileLoader(_NAME, path)
    spec = spec_from_loader(_NAME, loader)
    assert spec
    loader.exec_module(module := module_from_spec(spec))
    return module
