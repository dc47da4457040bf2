"""A model that comes with an example of its call, in which shapes can be replaced."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from snugfit.analysis.inputs import Input
from snugfit.analysis.models.subject import Call, Subject, meta_tensor
from snugfit.capture.tensors import map_tensors
from snugfit.errors import InputError


class Exemplified(Subject):
    def __init__(self, name: str, module: nn.Module, example: Call, plain: Subject | None) -> None:
        """`plain` takes the inputs that do not follow the example; without one they are refused."""
        args, kwargs = self._call = example
        self._plain = plain
        # Tensors within a list or a dict have no name of their own.
        named = [(None, tensor) for tensor in _tensors(args)] + [
            (key if isinstance(item, Tensor) else None, tensor)
            for key, item in kwargs.items()
            for tensor in _tensors(item)
        ]
        stated = [
            Input(tuple(t.shape), None if t.is_floating_point() else t.dtype, key)
            for key, t in named
        ]
        super().__init__(name, module, stated)
        self._built_as = self._floating  # examples of this type follow the weights to another

    def _arguments(self, inputs: Sequence[Input], floating: torch.dtype, training: bool) -> Call:
        ordered = self._in_order(inputs)
        if ordered is None and self._plain:
            return self._plain.call(inputs, dtype=floating, training=training)
        if ordered is None:
            stated = " ".join(f"--input {item}" for item in self.defaults)
            raise InputError(
                f"--input: {self.name} takes one for each of its tensors, as in {stated}"
            )
        self._check(ordered)
        items = iter(ordered)

        def replaced(example: Tensor) -> Tensor:
            follows = example.is_floating_point() and example.dtype == self._built_as
            tensor = meta_tensor(next(items), floating if follows else example.dtype)
            return tensor.requires_grad_(example.requires_grad and tensor.is_floating_point())

        args, kwargs = self._call
        return map_tensors(replaced, args), {k: map_tensors(replaced, v) for k, v in kwargs.items()}

    def _check(self, ordered: list[Input]) -> None:
        """Any shape may be tried, unless a subclass knows better."""

    def _in_order(self, inputs: Sequence[Input]) -> list[Input] | None:
        """Returns an input for each tensor of the example, or None if they do not pair up."""
        named = {item.name: item for item in inputs if item.name}
        if len(inputs) != len(self.defaults) or named.keys() - {d.name for d in self.defaults}:
            return None
        unnamed = (item for item in inputs if not item.name)
        return [named.get(stated.name or "") or next(unnamed) for stated in self.defaults]


def _tensors(nest: Any) -> list[Tensor]:
    """Returns the tensors in the order in which `map_tensors` meets them."""
    found: list[Tensor] = []

    def note(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    map_tensors(note, nest)
    return found
