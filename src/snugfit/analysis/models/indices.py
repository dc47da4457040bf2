"""Finds the inputs that are token ids, so that nobody has to type `:int64`."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from snugfit.analysis.inputs import Input
from snugfit.capture.weightless import meta_copy


def index_inputs(module: nn.Module, inputs: Sequence[Input], floating: torch.dtype) -> set[int]:
    """Returns the positions of the inputs without a type that are looked up in an embedding."""
    found: set[int] = set()
    untyped = {at for at, item in enumerate(inputs) if item.dtype is None}
    if not any(isinstance(m, nn.Embedding | nn.EmbeddingBag) for m in module.modules()):
        return found
    while untyped - found:
        types = [
            item.dtype or (torch.int64 if at in found else floating)
            for at, item in enumerate(inputs)
        ]
        tensors = [
            torch.empty(i.shape, dtype=t, device="meta") for i, t in zip(inputs, types, strict=True)
        ]
        watch = _Watch({at: tensors[at] for at in untyped - found})
        pairs = list(zip(inputs, tensors, strict=True))
        # Any failure comes again when the step is recorded, and is explained then.
        with suppress(Exception), torch.no_grad():
            trial = meta_copy(module)  # a call may leave caches in a module
            with torch.device("meta"), watch:
                trial(
                    *(t for i, t in pairs if not i.name), **{i.name: t for i, t in pairs if i.name}
                )
        if watch.culprit is None:
            break
        found.add(watch.culprit)
    return found


class _Watch(TorchFunctionMode):
    """Ends the call when an embedding gets one of `suspects`, or a view of one."""

    def __init__(self, suspects: dict[int, Tensor]) -> None:
        super().__init__()
        self._suspects = suspects
        self.culprit: int | None = None

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if func in (functional.embedding, functional.embedding_bag):
            for at, tensor in self._suspects.items():
                if args[0].untyped_storage() is tensor.untyped_storage():
                    self.culprit = at
                    raise LookupError
        return func(*args, **(kwargs or {}))
