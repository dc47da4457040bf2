"""A kernel that computes any part of its work, from the parts of its operands that this needs."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from snugfit._torch import settings
from snugfit._torch.tensors import storage_key
from snugfit.capture.kernel import Kernel, describe_site
from snugfit.capture.tensors import Layout
from snugfit.graph.access import Access, Shape, Tile
from snugfit.graph.exactness import Exactness

# Merges partial results into totals, which may have a wider type. It is told the parts' share of
# the work merged so far.
Merge = Callable[[list[Tensor], list[Tensor], float], None]
# Ops that give an element the same bits wherever it lies in a tile. An optimizer's step is made
# of these. Most other functions have one routine for whole vectors, and another for the rest.
_BITWISE = frozenset(
    """add sub rsub mul div neg abs sqrt reciprocal lerp addcmul addcdiv maximum minimum clamp sign
    copy clone _to_copy fill zero zeros zeros_like full full_like embedding""".split()  # noqa: SIM905
)
# These only choose between their gradient and a multiple of it, whatever their input holds.
_CHOOSING = frozenset(("threshold_backward", "hardtanh_backward", "leaky_relu_backward"))


def exact(dtype: torch.dtype) -> torch.dtype:
    """Returns the type that torch's kernels accumulate `dtype` in."""
    return torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else dtype


def add_up(totals: list[Tensor], parts: list[Tensor], share: float) -> None:
    for total, part in zip(totals, parts, strict=True):
        total.add_(part)


@dataclass(slots=True, eq=False, kw_only=True)
class TileKernel(Kernel):
    """A kernel with an access rule. Its `op` takes a `Tile`, and a tile of each of its `args`."""

    access: Access
    merge: Merge
    selects: bool  # its first result is an element of its operand, such as the greatest
    is_dense: bool = False  # its results are hardly ever zero, whatever its operands are
    converts: bool = True  # or its tiles keep their own type until they are merged or stored
    redrawn: bool = False  # it draws other random numbers than the whole op would
    notes: Any = None  # the runtime's record of what loops have learnt of its tensors

    @property
    def identity(self) -> Hashable:
        return self.prediction.key, self.site

    @property
    def is_input(self) -> bool:
        return hasattr(self.op, "ahead")

    def must_be_finite(self, gate: tuple[int, ...]) -> list[int]:
        """Returns the operands that must be finite for zeros in `gate` to give zeros."""
        if self.operator.name in _CHOOSING:
            return []
        types = ((at, ref.layout.dtype) for at, ref in enumerate(self.args) if at not in gate)
        return [at for at, dtype in types if dtype.is_floating_point or dtype.is_complex]

    @property
    def exactness(self) -> Exactness:
        if self.redrawn or getattr(self.op, "redrawn", False):  # some learn it only as they run
            return "redrawn"
        name = self.operator.name.removeprefix("_foreach_").removesuffix("_")
        return "bitwise" if name in _BITWISE else "reordered"

    def compute(self, tile: Tile, operands: list[Tensor]) -> Sequence[Tensor]:
        try:
            with settings.applied(self.settings):
                returned = self.op(tile, *operands)
        except Exception as error:
            error.add_note(f"In a tile of {self.operator.name} of {describe_site(self.site)}.")
            raise
        taken, tiles = set(map(storage_key, operands)), []
        made = (returned,) if isinstance(returned, Tensor) else returned
        for part, value, result in zip(made, self.results, self.access.results, strict=True):
            assert value
            if part.shape != (shape := result.extents(tile.box)):
                raise RuntimeError(
                    f"the access rule of {self.operator.name} is wrong: a tile of it in "
                    f"{describe_site(self.site)} has shape {tuple(part.shape)}, not {shape}"
                )
            # A view of an operand would keep all of it alive, unknown to the plan.
            is_view = storage_key(part) in taken
            dtype = value.layout.dtype if self.converts else part.dtype
            tiles.append(part.to(dtype, copy=True) if is_view or part.dtype != dtype else part)
            taken.add(storage_key(tiles[-1]))
        return tiles

    def ahead(self, tile: Tile) -> Callable[[], Sequence[Tensor]] | None:
        start: Any = getattr(self.op, "ahead", None)
        return start and start(tile)  # type: ignore[no-any-return]

    def operand(self, position: int) -> Tensor:
        return self.args[position].tensor()  # type: ignore[no-any-return]

    def sum_type(self, position: int) -> tuple[torch.dtype, torch.device]:
        layout = self.results[position].layout  # type: ignore[union-attr]
        return exact(layout.dtype), layout.device

    def result_order(self, position: int) -> list[int]:
        return _outermost_first(self.results[position].layout.stride)  # type: ignore[union-attr]

    @property
    def adds_up(self) -> bool:
        return self.merge is add_up

    def zeros(self, position: int, shape: Shape) -> Tensor:
        return empty_tile(self.args[position].layout, shape).zero_()


def empty_tile(layout: Layout, shape: Shape) -> Tensor:
    """Returns an empty tensor with the type, the device and the order of axes of a layout."""
    order = _outermost_first(layout.stride)
    return torch.empty_permuted(shape, order, dtype=layout.dtype, device=layout.device)


def _outermost_first(stride: Sequence[int]) -> list[int]:
    return sorted(range(len(stride)), key=lambda axis: -stride[axis])
