"""Sends boxes of tensors from the ranks that made them to those that read them."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from snugfit.distributed.group.messages import P2PBatch
from snugfit.distributed.group.process_group import ProcessGroup
from snugfit.graph.access import Box, extents, overlap, volume, whole
from snugfit.graph.shares import Delivery, in_rounds
from snugfit.runtime.blocks import Blocks
from snugfit.runtime.edges import Edge, cropped


class SharedBlocks(Blocks):
    """Offloaded blocks in which other ranks' are zeros, overlaid with the boxes they sent."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._patches: list[tuple[Box, Blocks]] = []

    def patch(self, box: Box, tile: Tensor) -> None:
        there = Blocks(self.tier, self._backing, extents(box), self._dtype, self._device)
        there.write(whole(extents(box)), tile)
        there.flush()
        self._patches.append((box, there))

    def clear_patches(self) -> None:
        self._patches = []

    def fetch(self, box: Box) -> Callable[[], Tensor | None]:
        own = super().fetch(box)
        patches = [patch for patch in self._patches if volume(overlap(patch[0], box))]

        def patched() -> Tensor:
            tile = own()
            tile = self._empty(*extents(box)).zero_() if tile is None else tile
            for there, blocks in patches:
                common = overlap(there, box)
                pairs = zip(common, there, strict=True)
                part = blocks.fetch(tuple((a - first, b - first) for (a, b), (first, _) in pairs))()
                assert part is not None
                cropped(tile, common, box).copy_(part)
            return tile

        return patched if patches else own


def exchange(
    wanted: Iterable[Delivery],
    edges: Mapping[int, Edge],
    kinds: Mapping[int, tuple[torch.dtype, torch.device]],
    ranks: ProcessGroup,
    most: int,
) -> None:
    """Sends and receives this rank's part of the deliveries.

    All ranks pass the same deliveries. No more than `most` bytes are under way here.
    """
    for edge in edges.values():
        if isinstance(edge, SharedBlocks):
            edge.clear_patches()
    for batch in in_rounds(wanted, {b: dtype.itemsize for b, (dtype, _) in kinds.items()}, most):
        messages, arriving = [], []
        for buffer, box, sender, receiver in batch:
            if ranks.rank not in (sender, receiver):
                continue
            tile = torch.empty(extents(box), dtype=kinds[buffer][0], device=kinds[buffer][1])
            if ranks.rank == sender:
                found = edges[buffer].fetch(box)()
                tile.zero_() if found is None else tile.copy_(found)
                del found
                messages.append(P2PBatch(ranks, {receiver: tile.view(-1)}, {}))
            else:
                arriving.append((edges[buffer], box, tile))
                messages.append(P2PBatch(ranks, {}, {sender: tile.view(-1)}))
        for message in messages:
            message.wait()
        for edge, box, tile in arriving:
            edge.patch(box, tile) if isinstance(edge, SharedBlocks) else edge.write(box, tile)
