"""Limits recomputation to the times at which FSDP has a unit's weights gathered."""

from collections.abc import Container, Iterable

import torch
from torch import Tensor

from snugfit._torch.autograd import sequence_of
from snugfit._torch.tensors import key_of
from snugfit.capture.guards import Guard
from snugfit.capture.kernel import Kernel
from snugfit.capture.regions import Region, WriteFlag
from snugfit.capture.tape import Tape
from snugfit.capture.tensors import Layout, storages_in
from snugfit.capture.values import Value
from snugfit.graph import Kind


def dependants(tape: Tape, weights: Container[int]) -> dict[Value, Kernel]:
    """Returns the values whose recipes read these storages, with the kernels that make them."""
    found: dict[Value, Kernel] = {}
    for kernel in tape.kernels:
        if kernel.replayable and any(it in found or it.key in weights for it in kernel.reads):
            found |= {value: kernel for value in kernel.writes if value not in tape.pinned}
    return found


def outlasting(tape: Tape, values: Container[Value], outputs: Iterable[Tensor]) -> set[Value]:
    """Returns those that may be needed while their unit is sharded: what Python still holds, and
    what autograd has saved after the last of the `outputs`, whose hook gathers the unit again."""
    found = {slot.value for slot in tape.visible()}
    if sequences := [sequence_of(it.grad_fn) for it in outputs if it.grad_fn]:
        last, saved = max(sequences), {slot.value for slot in tape.slots.values() if slot.saves}
        late = (kernel for kernel in tape.kernels if kernel.sequence > last)
        found |= saved.intersection(it for kernel in late for it in (*kernel.reads, *kernel.writes))
    return {value for value in found if value in values}


def guards_of(shards: Iterable[Tensor]) -> list[Guard]:
    """Returns guards that tell whether the next all-gather would give other weights."""
    guards = []
    for storage in (storage for shard in shards for storage in storages_in(shard)):
        if nbytes := storage.nbytes():
            layout = Layout.contiguous((nbytes,), torch.uint8, storage.device)
            value = Value(nbytes, Kind.WEIGHT, layout, key=key_of(storage))
            value.storage, region = storage, Region(0, nbytes)
            guard = Guard(value, region, storage, False, region.fingerprint(storage))
            guard.flag = None if storage.device.type == "cpu" else WriteFlag.on(storage)
            guards.append(guard)
    return guards
