"""Messages from rank to rank, which travel while the sender goes on."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from snugfit.distributed.group.process_group import ProcessGroup

_ABOUT = "parts of tensors"
ByRank = Mapping[int, Tensor]


class P2PBatch:
    """A batch of point-to-point messages, with at most one each way between two ranks. Both ranks
    have to start their batches in the same order. The tensors are contiguous."""

    def __init__(self, ranks: ProcessGroup, sent: ByRank, received: ByRank) -> None:
        self._ranks, self._sent = ranks, sent  # which have to live until they have gone
        self._staged: list[tuple[Tensor, Tensor]] = []
        messages = [
            (is_received, peer, self._reachable(tensor, is_received).view(torch.uint8))
            for is_received, tensors in ((True, received), (False, sent))
            for peer, tensor in tensors.items()
            if peer != ranks.rank and tensor.numel()
        ]
        self._pending = None
        if messages:
            launch = partial(_start_batch, ranks.group, messages)
            self._pending = ranks.collectives.start(_ABOUT, messages[0][2].device, launch)

    def _reachable(self, tensor: Tensor, is_received: bool) -> Tensor:
        """Returns the tensor, or a copy on the CPU for Gloo, which sends only from there."""
        if tensor.is_cpu or self._ranks.collectives.runs_on(tensor.device):
            return tensor
        copy = torch.empty_like(tensor, device="cpu") if is_received else tensor.cpu()
        self._staged += [(tensor, copy)] * is_received
        return copy

    def wait(self) -> None:
        if self._pending:
            self._ranks.collectives.wait(self._pending)
        for tensor, copy in self._staged:
            tensor.copy_(copy)
        self._pending, self._staged, self._sent = None, [], {}


def _start_batch(group: Any, messages: list[tuple[bool, int, Tensor]]) -> list[Any]:
    """Starts the messages: one by one on Gloo, which is quicker, and as a batch on NCCL."""
    if all(raw.is_cpu for *_, raw in messages):
        return [(group.recv if comes else group.send)([raw], to, 0) for comes, to, raw in messages]
    return dist.batch_isend_irecv(
        [
            dist.P2POp(dist.irecv if comes else dist.isend, raw, group=group, group_peer=peer)
            for comes, peer, raw in messages
        ]
    )


def all_gather_p2p(ranks: ProcessGroup, own: Tensor) -> Tensor:
    """Returns the stacked tensors of all ranks. Gloo's own all-gather takes several times as long,
    by way of another thread."""
    stack = own.expand(ranks.size, *own.shape).contiguous()
    P2PBatch(ranks, dict.fromkeys(range(ranks.size), own), dict(enumerate(stack))).wait()
    return stack
