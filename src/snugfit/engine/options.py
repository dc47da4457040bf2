"""Checks what the user asked for."""

import math
import numbers
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any, Literal

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from snugfit._torch import autograd
from snugfit._torch.fsdp import compute_device
from snugfit.errors import SpillError, UnsupportedError
from snugfit.runtime.machine import Machine, open_machine
from snugfit.runtime.spill_file import spill_folder
from snugfit.units import parse_bytes

Size = int | float | str
Budget = int | Literal["auto", "min"]
_METHODS = ("offload", "recompute", "tile")
_DEEPEST = 2  # objects within objects, in which models are looked for


@dataclass(frozen=True)
class Options:
    budget: Budget
    methods: frozenset[str]
    spill_dir: Path | None  # None if there is no disk tier
    host_budget: int | None
    disk_budget: int | None
    write_price: float | None = None
    # No measurement changes a plan unless a step goes over, so each run sums in the same order.
    repeatable: bool = False

    def open_machine(self, device: torch.device) -> Machine:
        limits = self.host_budget, self.disk_budget, self.write_price
        return open_machine(device, self.spill_dir, *limits)


def read_options(
    budget: Size,
    methods: str | Iterable[str] | None = None,
    spill_dir: str | os.PathLike[str] | None = None,
    host_budget: Size | None = None,
    disk_budget: Size | None = None,
    write_price: float | None = None,
    has_disk: bool = True,
) -> Options:
    """Validates the arguments of `fit`. `has_disk` is False for a virtual device."""
    limit, allowed = _budget(budget), _methods(methods)
    host = None if host_budget is None else _size("host_budget", host_budget)
    disk = None if disk_budget is None else _size("disk_budget", disk_budget)
    if "offload" not in allowed:
        host = disk = 0
    folder = None
    if disk != 0 and has_disk:
        folder = spill_folder(
            None if spill_dir is None else Path(spill_dir).expanduser().absolute()
        )
        if folder is None:
            raise SpillError(
                "none of the usual temporary folders is both writable and on a disk. Give "
                "spill_dir one that is, or pass disk_budget=0 to use no disk."
            )
    return Options(limit, allowed, folder, host, disk, _price(write_price))


def _price(price: float | None) -> float | None:
    meaning = "It is the seconds worth spending to avoid writing a GiB."
    if price is not None and (isinstance(price, bool) or not isinstance(price, numbers.Real)):
        raise TypeError(f"write_price={price!r} is not a number. {meaning}")
    if price is not None and not 0 <= price < math.inf:
        raise ValueError(f"write_price={price!r}: it must be finite, and 0 or more. {meaning}")
    return price


def _budget(budget: Size) -> Budget:
    word = budget.strip().lower() if isinstance(budget, str) else None
    if word in ("auto", "min"):
        return "auto" if word == "auto" else "min"
    nbytes = _size("budget", budget, also=', "auto" or "min"')
    if not nbytes:
        raise ValueError(f'budget={budget!r}: it must be above zero; "min" finds the least')
    return nbytes


def _size(name: str, size: Size, also: str = "") -> int:
    accepted = f'It takes a number of bytes, text such as "8GiB"{also}.'
    if isinstance(size, str):
        try:
            return parse_bytes(size)
        except ValueError as error:
            raise ValueError(f"{name}={size[:40]!r}: {error}. {accepted}") from None
    if isinstance(size, bool) or not isinstance(size, numbers.Real):
        raise TypeError(f"{name}={size!r} is not a size. {accepted}")
    # 1.5 is far more likely to mean gigabytes than bytes, and 0.8 a share.
    if not 0 <= size < math.inf or (size % 1 and size < 1024):
        raise ValueError(f"{name}={size!r} is not a number of bytes. {accepted}")
    return int(size)


def _methods(methods: str | Iterable[str] | None) -> frozenset[str]:
    names = _METHODS if methods is None else (methods,) if isinstance(methods, str) else (*methods,)
    for name in names:
        if name not in _METHODS:
            raise ValueError(f"methods: {name!r} is not one of {', '.join(map(repr, _METHODS))}")
    return frozenset(names)


def module_of(name: str, module: nn.Module) -> nn.Module:
    if not isinstance(module, nn.Module):
        raise TypeError(f"{name} must be a torch.nn.Module, not {type(module).__name__}")
    module = autograd.uncompiled(module)
    return module_of(name, module.module) if isinstance(module, DistributedDataParallel) else module


def models_in(holder: object) -> list[nn.Module]:
    """Returns a module itself, or else those among an object's attributes or items."""

    def found(item: object, depth: int) -> Iterator[nn.Module]:
        if isinstance(item, nn.Module):
            yield module_of("model", item)
        elif depth:
            items = item if isinstance(item, list | tuple | dict) else getattr(item, "__dict__", ())
            for each in items.values() if isinstance(items, dict) else items:
                yield from found(each, depth - 1)

    if not (modules := [] if isinstance(holder, type) else list(found(holder, _DEEPEST))):
        raise TypeError(
            "models must be modules, or objects that hold some, such as a pipeline. This "
            f"{type(holder).__name__} holds no torch.nn.Module."
        )
    return modules


def optimizers_of(optimizer: Optimizer | Iterable[Optimizer] | None) -> list[Optimizer]:
    given = optimizer if isinstance(optimizer, list | tuple) else [optimizer]
    found: Any = [] if optimizer is None else given
    for each in found:
        if not isinstance(each, Optimizer):
            kind = type(each).__name__
            raise TypeError(f"optimizer must be a torch.optim.Optimizer or a list, not {kind}")
    return list(dict.fromkeys(found))


def device_of(model: nn.Module) -> torch.device | None:
    """Returns the device of a model's weights; None if it has none, or only meta ones."""
    tensors = chain(model.parameters(), model.buffers())
    found = next((tensor.device for tensor in tensors if not tensor.is_meta), None)
    return found and (compute_device(model) or found)


def refuse_meta(weights: Iterable[torch.Tensor]) -> None:
    if any(weight.is_meta for weight in weights):
        raise UnsupportedError(
            "snugfit has no runtime for a model on 'meta'. Load its weights first, with "
            "snugfit.load(model, path)."
        )
