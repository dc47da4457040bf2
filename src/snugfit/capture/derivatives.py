"""Describes what an autograd node will need and make, as data that does not keep the node alive."""

import weakref
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from snugfit.capture import gathered
from snugfit.capture.formulas import Formula
from snugfit.capture.values import Saved
from snugfit.graph import Site

_UNKNOWN = Formula(0)


@dataclass(eq=False)
class Leaf:
    """A tensor whose `.grad` accumulates."""

    tensor: "weakref.ref[Tensor]"

    @property
    def has_gradient(self) -> bool:
        tensor = self.tensor()
        return tensor is None or tensor.grad is not None or gathered.is_substitute(tensor)


@dataclass(eq=False)
class Elsewhere:
    """A node of the user's own, upstream of the model."""

    sequence: int


class Flow(NamedTuple):
    """A gradient on its way to one input, or port, of another node."""

    target: "Target"
    port: int
    edge: int  # its position among the edges of the node that sends it
    nbytes: int  # of a dense copy
    made: int | None  # which of the node's new storages it is in
    passed: int | None  # or else, the port whose gradient it shares memory with
    is_view: bool
    fits_leaf: bool  # it has the strides that let it become `.grad` without a copy


class Seed(NamedTuple):
    nbytes: int
    scalar: bool


@dataclass(eq=False)
class Derivative:
    name: str
    sequence: int
    site: Site = field(default_factory=Site)
    formula: Formula = _UNKNOWN
    saves: list["weakref.ref[Saved]"] = field(default_factory=list)
    flows: list[Flow] = field(default_factory=list)
    exposed: dict[int, Seed] = field(default_factory=dict)  # ports that the user can send to
    backward_capture: Any = None  # if its pass has to be recorded
    runs_python: bool = False  # of the user's: a custom function's, or a saved-tensor hook
    is_compiled: bool = False  # it is many kernels, which read its saves in turn
    spent: bool = False  # no later backward pass is expected to run it

    def saved(self) -> list[Saved]:
        return [saved for ref in self.saves if (saved := ref())]


Target = Derivative | Leaf | Elsewhere
Port = tuple[Derivative, int]
