"""Weights that FSDP gathers for one layer at a time, and frees in between.

A kernel that reads one can run, and run again, only while its layer does. So the results that
outlast the layer get no recipe, and the others are recomputed within its backward pass. Their
memory is counted with FSDP's other buffers, and not by a tape.
"""

from collections.abc import Iterable

from torch import Tensor, UntypedStorage
from torch.utils.weak import WeakIdKeyDictionary

from snugfit._torch import settings
from snugfit._torch.tensors import key_of, storage_key, storage_of
from snugfit.capture.aliases import Registry
from snugfit.capture.tensors import Layout, storages_in
from snugfit.capture.values import Saved, Slot, Value

_FREED = (
    "FSDP has freed this weight, and it is needed outside the forward and backward passes of its "
    "own module. Return from that module all tensors that the loss depends on, or pass "
    "reshard_after_forward=False to fully_shard."
)

storages = Registry()
_shards = WeakIdKeyDictionary()


def add(tensors: Iterable[Tensor], substitutes: Iterable[tuple[Tensor, Tensor]]) -> None:
    """Notes gathered tensors, and the parameters that take the place of shards in their modules."""
    for tensor in tensors:
        for storage in storages_in(tensor):
            storages.add(storage, tensor)
    _shards.update(substitutes)


def is_substitute(weight: Tensor) -> bool:
    """Returns whether FSDP has put it in a shard's place. Then its gradient does not last."""
    return bool(_shards) and weight in _shards


def as_sharded(parameters: list[Tensor]) -> list[Tensor]:
    """Returns a model's parameters as they are between steps."""
    return [_shards.get(weight, weight) for weight in parameters] if _shards else parameters


def note_freed(slot: Slot) -> None:
    """Makes a read an error. A view of the freed storage would allocate it again, with garbage."""
    value = slot.value
    if value.storage is slot.storage:
        anchor = Layout.contiguous((0,), value.layout.dtype, value.device)
        value.storage = storage_of(anchor.placeholder(value.nbytes, _FREED))
        storages.add(value.storage, value.storage)


def note_filled(slot: Slot) -> None:
    """Lets kernels read it again. They do so only if the shards have not changed meanwhile."""
    old = slot.value
    if old.gone:
        slot.value = Value(old.nbytes, old.kind, old.layout, old.site, old.key)
    slot.value.storage, slot.value.nbytes = slot.storage, slot.storage.nbytes()


def stand_in_for(saved: Saved) -> Tensor | None:
    """Returns a placeholder for a saved weight that is freed now, on which ops can be traced."""
    slot, tensor = saved.slot, saved.tensor
    if not slot or tensor is None or storage_key(tensor) not in storages:
        return None
    hollow: UntypedStorage | None = slot.value.storage
    if hollow is None or key_of(hollow) == key_of(slot.storage):
        return None
    with settings.bare():
        placeholder = Layout.of(tensor).placeholder(slot.value.nbytes, _FREED)
    storages.add(storage_of(placeholder), storage_of(placeholder))
    return placeholder
