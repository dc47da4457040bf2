"""A model to plan, and how it is called."""

import inspect
from collections.abc import Sequence
from difflib import get_close_matches
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from snugfit.analysis.inputs import Input
from snugfit.analysis.models.failures import explain_call
from snugfit.analysis.models.indices import index_inputs
from snugfit.errors import InputError

Call = tuple[tuple[Any, ...], dict[str, Any]]


class Subject:
    def __init__(self, name: str, module: nn.Module, defaults: Sequence[Input] = ()) -> None:
        self.name, self.module = name, module
        self.defaults = tuple(defaults)  # the inputs that the model states, if any
        self._indices: dict[tuple[Any, ...], set[int]] = {}

    def call(self, inputs: Sequence[Input], *, dtype: torch.dtype | None, training: bool) -> Call:
        """Arguments of meta tensors. Floating ones are of `dtype`, or else of the weights' type."""
        inputs = self.or_defaults(inputs)
        names = [item.name for item in inputs if item.name]
        if twice := [name for name in names if names.count(name) > 1]:
            raise InputError(f"--input: {twice[0]} is given twice")
        return self._arguments(inputs, dtype or self._floating, training)

    def or_defaults(self, inputs: Sequence[Input]) -> tuple[Input, ...]:
        if not (inputs or self.defaults):
            raise InputError(
                f"{self.name} states no size for its input, so --input is needed, as in "
                f"--input {self._example}"
            )
        return tuple(inputs or self.defaults)

    def explain(self, error: BaseException, inputs: Sequence[Input]) -> InputError:
        """Returns what to tell the user when the model has raised `error`."""
        if isinstance(error, InputError):
            return error
        return explain_call(error, self.name, self.module, inputs, self.defaults)

    def _arguments(self, inputs: Sequence[Input], floating: torch.dtype, training: bool) -> Call:
        self._check_signature(inputs)
        key = tuple((item.name, item.dtype, len(item.shape)) for item in inputs)
        if key not in self._indices:
            self._indices[key] = index_inputs(self.module, inputs, self._floating)
        tensors = [
            meta_tensor(item, torch.int64 if at in self._indices[key] else floating)
            for at, item in enumerate(inputs)
        ]
        pairs = list(zip(inputs, tensors, strict=True))
        return tuple(t for i, t in pairs if not i.name), {i.name: t for i, t in pairs if i.name}

    def _check_signature(self, inputs: Sequence[Input]) -> None:
        if self._signature is None:
            return
        named = {item.name: item for item in inputs if item.name}
        try:
            self._signature.bind(*(item for item in inputs if not item.name), **named)
        except TypeError as error:
            known = list(self._signature.parameters)
            near = [n for name in named.keys() - set(known) for n in get_close_matches(name, known)]
            guess = f" Did you mean {near[0]}?" if near else ""
            raise InputError(
                f"--input: {error}.{guess} {self.name} takes {', '.join(known) or 'nothing'}; "
                "give one --input for each tensor, in order or as NAME=SHAPE."
            ) from None

    @cached_property
    def _signature(self) -> inspect.Signature | None:
        try:
            return inspect.signature(self.module.forward)
        except ValueError:  # it is not written in Python
            return None

    @property
    def _floating(self) -> torch.dtype:
        kinds = (p.dtype for p in self.module.parameters() if p.is_floating_point())
        return next(kinds, torch.get_default_dtype())

    @property
    def _example(self) -> str:
        first = next((m for m in self.module.modules() if list(m.parameters(recurse=False))), None)
        if isinstance(first, nn.Conv1d | nn.Conv2d | nn.Conv3d):
            sides = {1: (16000,), 2: (224, 224), 3: (96, 96, 96)}[len(first.kernel_size)]
            return str(Input((8, first.in_channels, *sides)))
        return f"8x{first.in_features}" if isinstance(first, nn.Linear) else "8x512"


def meta_tensor(item: Input, otherwise: torch.dtype) -> Tensor:
    return torch.empty(item.shape, dtype=item.dtype or otherwise, device="meta")


def least_batch(module: nn.Module) -> int:
    """A BatchNorm after the last pooling cannot train on one sample."""
    is_pooled = False
    for path, layer in module.named_modules():
        if isinstance(layer, nn.BatchNorm1d) or (is_pooled and isinstance(layer, nn.BatchNorm2d)):
            return 2
        is_pooled |= path.endswith("global_pool")
    return 1
