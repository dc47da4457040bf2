"""Estimates the state that an optimizer will make, before its first step."""

from collections import defaultdict
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from snugfit._torch import settings
from snugfit.backends import Backend
from snugfit.capture.tensors import tensors_in

Group = dict[str, Any]

_GUESSED_STATES = 2  # Adam's, for an optimizer that cannot be tried out
_FLOAT32 = 4
# Float32 temporaries of a weight's shape, for optimizers that have more of those than state.
_TEMPORARIES = {"Adafactor": 3, "Muon": 3}
_OF_BITSANDBYTES_ON_A_CPU = {8: 7, 32: 5}  # by bits. On a GPU its updates are fused.
_OF_TORCHAO = 2
_BITSANDBYTES_BLOCK, _LEAST_FOR_TORCHAO = 256, 4096


class Blocks(NamedTuple):
    """State that is quantised, with a float32 scale for each block."""

    bits: int
    size: int
    least: int  # a weight with fewer elements gets floats
    exempt: frozenset[int] = frozenset()  # as do those with these ids


class State(NamedTuple):
    """What an optimizer keeps for each weight of a group."""

    copies: int  # tensors of the weight's shape
    itemsize: int | None = None  # of those that are floats, if it is not the weight's
    blocks: Blocks | None = None
    temporaries: int | None = None  # bytes for each element, if it updates one weight at a time

    def nbytes(self, weight: Tensor, dtype: torch.dtype | None = None) -> int:
        count, blocks = _own_elements(weight), self.blocks
        if blocks and count >= blocks.least and id(weight) not in blocks.exempt:
            return self.copies * (count * blocks.bits // 8 + _FLOAT32 * -(-count // blocks.size))
        return self.copies * count * (self.itemsize or (dtype or weight.dtype).itemsize)


def _own_elements(weight: Tensor) -> int:
    """Returns the elements on this rank, which has only its shard of a `DTensor`."""
    if not hasattr(weight, "to_local"):
        return weight.numel()
    with torch.no_grad():
        return int(weight.to_local().numel())


def state_of(optimizer: Optimizer, group: Group, backend: Backend) -> State:
    """Quantised optimizers cannot be tried out, since they treat a tiny weight differently."""
    while isinstance(inner := vars(optimizer).get("optimizer"), Optimizer) and is_low_bit(inner):
        optimizer = inner  # of accelerate's wrapper
    kinds = _kinds(optimizer)
    if ("bitsandbytes", "Optimizer8bit") in kinds:
        return _of_bitsandbytes(optimizer, {name for _, name in kinds}, backend)
    if ("torchao", "_AdamBase") in kinds:
        return _of_torchao(optimizer, group)
    copies = states_per_weight(optimizer, group, backend.device)
    known = [_TEMPORARIES[name] for _, name in kinds if name in _TEMPORARIES]
    is_one_by_one = known and not group.get("foreach")
    return State(copies, temporaries=_FLOAT32 * known[0] if is_one_by_one else None)


def states_per_weight(optimizer: Optimizer, group: Group, device: torch.device) -> int:
    """Returns an optimizer's state tensors per weight, from one step of a copy on a tiny one."""
    try:
        with settings.bare(), torch.inference_mode(False), torch.random.fork_rng(devices=[]):
            weight = torch.ones(3, 5, device=device, requires_grad=True)
            weight.grad = torch.ones_like(weight)
            twin = object.__new__(type(optimizer))
            groups = [{**group, "params": [weight]}]
            twin.__setstate__(
                {
                    "defaults": {**optimizer.defaults},
                    "state": defaultdict(dict),
                    "param_groups": groups,
                }
            )
            step = type(optimizer).step
            getattr(step, "__wrapped__", step)(twin)  # past the user's hooks
    except Exception:
        return _GUESSED_STATES
    return sum(tensor.shape == weight.shape for tensor in tensors_in(twin.state[weight]))


def _kinds(optimizer: Optimizer) -> set[tuple[str, str]]:
    return {(kind.__module__.partition(".")[0], kind.__name__) for kind in type(optimizer).__mro__}


def is_low_bit(optimizer: Optimizer) -> bool:
    """Returns whether an optimizer is one of bitsandbytes' or torchao's."""
    return any(library in ("bitsandbytes", "torchao") for library, _ in _kinds(optimizer))


def _of_bitsandbytes(optimizer: Any, names: set[str], backend: Backend) -> State:
    copies = 3 if "AdEMAMix" in names else 1 if "Optimizer1State" in names else 2
    manager, bits = optimizer.mng, optimizer.args.optim_bits
    # Trainer asks for 32 bits for embeddings in this way.
    of_modules = manager.module_weight_config_triple
    overrides = {id(getattr(module, name)): config for module, name, config in of_modules}
    exempt = (k for k, it in (overrides | manager.pid2config).items() if it.get("optim_bits") == 32)
    blocks = Blocks(8, _BITSANDBYTES_BLOCK, optimizer.args.min_8bit_size, frozenset(exempt))
    temporaries = _FLOAT32 * _OF_BITSANDBYTES_ON_A_CPU.get(bits, 0) * backend.shares_ram
    return State(copies, _FLOAT32, blocks if bits == 8 else None, temporaries)


def _of_torchao(optimizer: Any, group: Group) -> State:
    size, names = optimizer.block_size, "".join(name for _, name in _kinds(optimizer))
    blocks = Blocks(4 if "4bit" in names else 8, size, _LEAST_FOR_TORCHAO)
    if is_quantised := size != float("inf"):
        uneven = (id(weight) for weight in group["params"] if weight.numel() % size)
        blocks = blocks._replace(exempt=frozenset(uneven))
    copies = 2 + bool(group.get("amsgrad"))
    return State(copies, None, blocks if is_quantised else None, _FLOAT32 * _OF_TORCHAO)
