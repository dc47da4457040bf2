"""What snugfit asks of `DistributedDataParallel`."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from snugfit._torch.dispatch import no_torch_function
from snugfit._torch.distributed import wrap_broadcast
from snugfit._torch.tensors import revocable_access, storage_key
from snugfit.capture.paged import owner_of, real_copy
from snugfit.capture.tape import Tape
from snugfit.capture.tensors import guard_address, is_ordinary


@contextmanager
def comparing_addresses(weights: Iterable[Tensor], tape: Tape) -> Iterator[None]:
    """Lets DDP compare each gradient's address with its bucket's. It reads data only with ops."""

    def guard(weight: Tensor, is_guarded: bool = False) -> None:
        with no_torch_function():
            if weight.grad is not None and is_ordinary(weight.grad):
                slot = tape.slots.get(storage_key(weight.grad))
                if slot and slot.anchor is not None:
                    guard_address(weight.grad, is_guarded)

    trained = [weight for weight in weights if weight.requires_grad]
    hooks = [weight.register_post_accumulate_grad_hook(guard) for weight in trained]
    with revocable_access():
        try:
            for weight in trained:
                guard(weight)
            yield
        finally:
            for weight, hook in zip(trained, hooks, strict=True):
                hook.remove()
                guard(weight, is_guarded=True)


def let_pages_be_broadcast(owner: object) -> None:
    """Wraps the broadcast in DDP's constructor, which passes all weights to C++ past any hook."""
    wrap_broadcast(_broadcast, owner)


def _broadcast(
    plain: Callable[..., None], group: Any, tensors: list[Tensor], buffer_size: int, src: int = 0
) -> None:
    plain(group, [tensor for tensor in tensors if not owner_of(tensor)], buffer_size, src)
    for page in filter(owner_of, tensors):
        plain(group, [copy := real_copy(page)], buffer_size, src)
        if group.rank() != src:
            page.copy_(copy)
