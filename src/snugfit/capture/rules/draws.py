"""Random ops. Their tiles get plain PyTorch's numbers if there is room for one of these:

- the whole of a mask, at one bit an element;
- on a CPU, the generator's state at the start of each piece, from which a tile draws it again;
- the whole result.

Otherwise they get a hash of a seed and each element's index. Either way, every tile in every pass
sees the same number for an element.
"""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Generator, Tensor

from snugfit.backends import backend_for
from snugfit.capture import randomness
from snugfit.capture.kernel import Kernel
from snugfit.capture.prediction import Fresh
from snugfit.capture.rules import bits, hashed_draws
from snugfit.capture.rules.boxes import within
from snugfit.capture.rules.lowering import Lowering, WholeError
from snugfit.capture.rules.random_streams import FUSED, RandomOp, boxes_of, pieces_under
from snugfit.capture.rules.table import rule, rule_for
from snugfit.capture.tile_kernel import empty_tile
from snugfit.capture.values import Value
from snugfit.graph.access import Box, Span, Tile, extents, overlap, volume

_PARAMETERS = {"bernoulli": ["p"], "uniform": ["from", "to"], "normal": ["mean", "std"]}
_PIECE = 2**15  # elements, at least, of a mask that is drawn in pieces
_REDRAWN_PIECES = (2**14, 2**16, 2**18)  # elements; a tile wastes less of a short one
_STATES_IN_ROOM = 8  # each loop that reads them counts them twice among its tiles
_FLOPS = 500  # that take as long as one draw


@rule(
    "bernoulli uniform normal rand rand_like randn randn_like native_dropout",
    "from a mask or a generator's states, or else from a hash of each index",
)
def draw(cut: Lowering) -> None:
    _Draw(cut).hashed()


def is_tiled_draw(kernel: Kernel) -> bool:
    """Returns whether it is a random op that `lowered` has cut."""
    return bool(kernel.parts and (found := rule_for(kernel.op)) and found.lower is draw)


def drawn_exactly(kernel: Kernel, grain: int, room: int) -> tuple[list[Kernel], int] | None:
    """Returns parts that draw plain PyTorch's numbers, and the bytes that they need for that.

    Returns None if they need more than `room`.
    """
    cut = Lowering(kernel, grain)
    needed = _Draw(cut).exactly(room)
    parts = cut.finished()
    return (parts, needed) if needed else None


@dataclass
class _Tiles:
    """The code of a kernel for tiles. `fill` takes a tile and its box, in the order of memory."""

    value: Value
    order: list[int]
    fill: Callable[[Tensor, Box, Tensor], object]
    redrawn: bool = False

    def __call__(self, tile: Tile, operand: Tensor) -> Tensor:
        part = empty_tile(self.value.layout, extents(tile.box))
        self.fill(part.permute(self.order), tuple(tile.box[axis] for axis in self.order), operand)
        return part


class _Draw:
    """Lowers a random op to a whole kernel that advances the generator, and kernels for tiles."""

    def __init__(self, cut: Lowering) -> None:
        if cut.kernel.done:  # its draws were plain PyTorch's, and must be again
            raise WholeError
        assert cut.kernel.generator
        self._cut, self._generator = cut, cut.kernel.generator
        self._result: Value = cut.results[-1]
        self._backend = backend_for(cut.device)
        self._op = op = self._dropout() if cut.name == FUSED else self._filling()
        if not (op.layout.shape and all(isinstance(n, int | float) for n in op.numbers)):
            raise WholeError
        block = self._backend.random_block()
        self._piece = -(-_PIECE // block) * block
        # On an accelerator the test takes memory that only a plan can give, so it is put off.
        self._splits = self._backend.shares_ram and op.may_split and op.splits(self._generator)

    def _dropout(self) -> RandomOp:
        args = self._cut.args
        if args.train is False or args.p == 1:
            raise WholeError
        if self._backend.shares_ram:
            return RandomOp("bernoulli", (1 - args.p,), self._result.layout)
        return RandomOp(FUSED, (args.p,), args.input.layout)

    def _filling(self) -> RandomOp:
        cut = self._cut
        layout = cut.refs[0].layout if cut.kernel.changes else self._result.layout
        if cut.name in _PARAMETERS:
            return RandomOp(cut.name, tuple(map(cut.get, _PARAMETERS[cut.name])), layout)
        return RandomOp("normal" if cut.name.startswith("randn") else "uniform", (0.0, 1.0), layout)

    def exactly(self, room: int) -> int:
        """Adds the first way that fits. Returns the bytes that it needs, or 0 if none fits."""
        if not self._op.is_mask:
            sizes = _REDRAWN_PIECES if self._splits else ()
            found = (self._from_states(size, room) for size in sizes)
            return next(filter(None, found), 0) or self._whole(room)
        if self._splits:
            return self._packed(self._piece, room)
        return self._packed(None, room) or (self._op.may_split and self._packed(self._piece, room))

    def hashed(self) -> None:
        op, generator, size, walks = self._op, self._generator, self._piece, self._splits

        def new_seed() -> Tensor:
            own = generator.clone_state() if walks else generator
            if walks:  # later ops then draw what they would in plain PyTorch
                deque(op.pieces(size, generator), maxlen=0)
            return torch.randint(2**62, (), generator=own, device=op.layout.device)

        def fill(part: Tensor, box: Box, seed: Tensor) -> None:
            part.copy_(hashed_draws.hashed(op, seed, box))

        seed = self._cut.temporary((), torch.int64)
        self._first(new_seed, seed, 2 * op.bytes_to_draw(size) * walks)
        numbers = op.layout.numel * (1 + op.layout.dtype.is_complex)
        tiles = _Tiles(self._result, op.order, fill, redrawn=True)
        self._then(tiles, seed, [], flops=_FLOPS * numbers, workspace=hashed_draws.BYTES * numbers)

    def _packed(self, size: int | None, room: int) -> int:
        """Adds a mask of one bit an element, drawn in pieces of `size`, or else whole."""
        op, generator, shape = self._op, self._generator, self._op.shape_in_memory
        mask = self._cut.temporary(bits.packed_shape(shape), torch.uint8)
        count = op.layout.numel if size is None else size
        drawing, packing = op.bytes_to_draw(size), bits.bytes_to_pack(count, shape)
        workspace = drawing + packing if size or op.method != FUSED else max(drawing, packing)
        workspace += drawing // 2 if size else 0  # the test of pieces keeps a sample beside one
        if mask.nbytes + workspace > room:
            return 0

        def fill(part: Tensor, box: Box, lines: Tensor) -> None:
            part.copy_(bits.unpacked(lines, box[-1]))

        def pack() -> Tensor:
            if size is None:
                pieces: Any = (op.whole(generator).permute(op.order).reshape(-1) for _ in [0])
            else:
                tiles.redrawn, pieces = not op.splits(generator), op.pieces(size, generator)
            return bits.packed(pieces, shape, op.layout.device)

        tiles = _Tiles(self._result, op.order, fill)
        self._first(pack, mask, workspace)
        spans: list[int | Span] = [*op.order[:-1], Span(op.order[-1], per=8)]
        self._then(tiles, mask, spans, workspace=16 * mask.nbytes)
        return mask.nbytes + workspace

    def _from_states(self, size: int, room: int) -> int:
        op, generator, shape = self._op, self._generator, self._op.shape_in_memory
        cuts, workspace = op.cuts(size), 2 * op.bytes_to_draw(size)
        saved_shape = len(cuts) - 1, len(randomness.get_state(generator))
        states = self._cut.temporary(saved_shape, torch.uint8)
        if (needed := _STATES_IN_ROOM * states.nbytes + workspace) > room:
            return 0

        def save() -> Tensor:
            saved = torch.empty(saved_shape, dtype=torch.uint8, device=op.layout.device)
            for number, (start, stop) in enumerate(pairwise(cuts)):
                saved[number] = randomness.get_state(generator)
                op.piece(stop - start, generator)
            return saved

        def fill(part: Tensor, box: Box, saved: Tensor) -> None:
            own = Generator(op.layout.device)
            for number in {min(n, len(saved) - 1) for n in pieces_under(box, shape, size)}:
                start, stop = cuts[number : number + 2]
                randomness.set_state(own, saved[number].clone())  # it takes no view
                piece = op.piece(stop - start, own)
                for first, there in boxes_of(start, stop, shape):
                    if volume(common := overlap(there, box)):
                        drawn = piece.narrow(0, first - start, volume(there)).view(extents(there))
                        within(part, common, box).copy_(within(drawn, common, there))

        self._first(save, states, workspace)
        tiles, flops = _Tiles(self._result, op.order, fill), _FLOPS * op.layout.numel
        self._then(tiles, states, [None, None], flops=flops, overhead=workspace)
        return needed

    def _whole(self, room: int) -> int:
        op, generator, result = self._op, self._generator, self._result
        is_same = op.layout._replace(offset=0).same_addresses(result.layout)
        workspace = 0 if is_same else op.bytes_to_draw()
        if result.nbytes + workspace > room:
            return 0

        def fill() -> Tensor:
            return op.whole(generator) if is_same else op.whole(generator).contiguous()

        self._first(fill, result, workspace)
        return result.nbytes + workspace

    def _first(self, function: Callable[[], Tensor], result: Value, workspace: int) -> None:
        kernel = self._cut.kernel
        prediction = replace(
            kernel.prediction,
            key=hash((kernel.prediction.key, result.nbytes, workspace)),
            results=[Fresh(result.layout, result.nbytes)],
            nesting=None,
            workspace=workspace,
            part=0,
        )
        # Its result is kept for as long as it is needed, and is not copied.
        fields = {"op": function, "prediction": prediction, "replayable": False}
        self._cut.whole(
            function, [result], generator=self._generator, operator=kernel.operator, **fields
        )

    def _then(
        self, tiles: _Tiles, source: Value, axes: Sequence[int | Span | None], **costs: Any
    ) -> None:
        cut, shape = self._cut, self._result.layout.shape
        cut.tile(
            tiles, shape, [(source, axes)], [(self._result, range(len(shape)))], copies=0, **costs
        )
        if cut.name == FUSED:
            scale = 1 / (1 - cut.args.p)
            masked = partial(torch.ops.aten.native_dropout_backward.default, scale=scale)
            cut.map(masked, [cut.result], cut.args.input, self._result)
