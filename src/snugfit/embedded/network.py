"""A model for inference, with its weights: what passes rewrite."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from snugfit.graph import Site
from snugfit.graph.access import Shape

Array = NDArray[Any]


class Quantization(NamedTuple):
    """A stored `q` stands for `scale * (q - zero_point)`. With several scales, each position
    along `axis` has its own."""

    scales: tuple[float, ...]  # each is exactly a float32
    zero_points: tuple[int, ...]
    axis: int = 0


@dataclass(frozen=True, eq=False)
class Tensor:
    """A tensor of a network. Two are equal only if they are one object: names need not differ."""

    name: str
    shape: Shape
    dtype: str  # as NumPy names it: "int8", "float32"
    quantization: Quantization | None = None
    data: Array | None = field(default=None, repr=False)  # of a constant
    initial: Array | None = field(default=None, repr=False)  # of state, which outlives a run
    flaw: str = ""  # why no kernel can use it. Then its other fields only stand in.
    is_int4: bool = False  # of a constant that the file packs two to a byte. `data` has it as int8.

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def itemsize(self) -> int:
        return np.dtype(self.dtype).itemsize

    @property
    def nbytes(self) -> int:
        return self.size * self.itemsize

    @property
    def is_state(self) -> bool:
        return self.initial is not None

    @property
    def stored_initial(self) -> Array | None:
        """The first values of state, unless one byte fills it: then they take no flash."""
        is_varied = self.initial is not None and len(set(self.initial.tobytes())) > 1
        return self.initial if is_varied else None

    @property
    def site(self) -> Site:
        # Converters join the names of fused ops with semicolons, and nest modules with slashes.
        return Site(self.name.partition(";")[0].replace("/", "."))

    @property
    def layout(self) -> str:
        return f"{'x'.join(map(str, self.shape)) or 'scalar'} {self.dtype}"


@dataclass(frozen=True, eq=False)
class Layer:
    """One op. Only state is written more than once, and a layer that writes it has it among its
    outputs."""

    op: str  # as the schema names it, "CONV_2D"; or a custom op's code
    inputs: tuple[Tensor | None, ...]  # None where an optional one is left out
    outputs: tuple[Tensor, ...]
    # By the schema's names, with enums as text: {"padding": "SAME", "stride_h": 2}.
    options: Mapping[str, Any] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return self.outputs[0].name if self.outputs else ""

    @property
    def operands(self) -> list[Tensor]:
        return [tensor for tensor in self.inputs if tensor]

    @property
    def flaw(self) -> str:
        """The reason why it can be neither lowered nor folded, whatever its op."""
        return next((it.flaw for it in (*self.operands, *self.outputs) if it.flaw), "")


@dataclass(frozen=True)
class Network:
    layers: tuple[Layer, ...]  # in an order that they can run in
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    tensors: tuple[Tensor | None, ...] = ()  # by their numbers in the file
    # What its plan may do. A plan is made last, so passes can allow these in any order.
    works_in_place: bool = False
    streams_rows: bool = False
