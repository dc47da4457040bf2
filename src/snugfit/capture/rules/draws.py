"""Random ops. A tensor is divided into *cells* that depend on its shape alone, and each cell has a
seed of its own. So every tile, in every pass, sees the same draw for an element."""

from collections.abc import Callable
from itertools import product
from math import prod

import torch
from torch import Tensor

from snugfit.capture.rules.boxes import within
from snugfit.capture.rules.lowering import Lowering, WholeError
from snugfit.capture.rules.making import empty_tile
from snugfit.capture.rules.table import rule
from snugfit.capture.values import Value
from snugfit.graph.access import Shape, Tile, overlap

_CELL = 2**14  # elements
_FLOPS = 500  # that take as long as one draw


@rule(
    "bernoulli uniform normal rand rand_like randn randn_like",
    "drawn in fixed cells, each from a seed of its own",
)
def draw(cut: Lowering) -> None:
    if cut.name in ("bernoulli", "uniform", "normal"):
        names = {"bernoulli": ["p"], "uniform": ["from", "to"], "normal": ["mean", "std"]}[cut.name]
        numbers = [cut.get(name) for name in names]
    else:
        numbers = [0.0, 1.0]
    if not all(isinstance(number, int | float) for number in numbers):
        raise WholeError
    method = {"rand": "uniform", "randn": "normal"}.get(name := cut.name.split("_")[0], name)
    fill = getattr(Tensor, f"{method}_")
    _in_cells(cut, cut.result, lambda cell, generator: fill(cell, *numbers, generator=generator))


@rule("native_dropout", "drawn in fixed cells, each from a seed of its own")
def dropout(cut: Lowering) -> None:
    kept, (result, mask) = 1 - cut.args.p, cut.results
    if cut.args.train is False or not kept:
        raise WholeError
    _in_cells(cut, mask, lambda cell, generator: cell.bernoulli_(kept, generator=generator))
    cut.map(lambda x, keep: (x * keep).div_(kept), [result], cut.args.input, mask)


def _in_cells(cut: Lowering, result: Value, fill: Callable[..., object]) -> None:
    kernel, layout = cut.kernel, result.layout
    if kernel.done:  # its draws were plain PyTorch's, and must be again
        raise WholeError
    seed, generator = cut.temporary((), torch.int64), kernel.generator
    assert generator

    def new_seed() -> Tensor:
        return torch.randint(2**62, (), generator=generator, device=generator.device)

    cut.whole(new_seed, [seed], generator=generator, operator=kernel.operator)
    sizes = _cell_shape(layout.shape)

    def compute(tile: Tile, first_seed: Tensor) -> Tensor:
        part, own, first = (
            empty_tile(layout, tile.box),
            torch.Generator(layout.device),
            int(first_seed),
        )
        touched = (
            range(a // n, (b - 1) // n + 1) for (a, b), n in zip(tile.box, sizes, strict=True)
        )
        for index in product(*touched):
            number, box = 0, []
            for at, size, total in zip(index, sizes, layout.shape, strict=True):
                number = number * -(-total // size) + at
                box.append((at * size, min(total, (at + 1) * size)))
            cell = empty_tile(layout, (*box,))
            fill(cell, own.manual_seed(first + number))
            common = overlap(tile.box, (*box,))
            within(part, common, tile.box).copy_(within(cell, common, (*box,)))
        return part

    cut.tile(
        *(compute, layout.shape, [(seed, [])], [(result, range(len(sizes)))]),
        flops=_FLOPS * layout.numel,
        overhead=_CELL * 8,
        copies=0,
    )


def _cell_shape(shape: Shape) -> list[int]:
    """Thin along the outer axes, since those are cut first."""
    sizes = list(shape)
    while prod(sizes) > _CELL:
        axis = max(
            range(len(sizes)), key=lambda a: (sizes[a] > 1) * sizes[a] * 4 ** (len(sizes) - a)
        )
        sizes[axis] = -(-sizes[axis] // 2)
    return sizes
