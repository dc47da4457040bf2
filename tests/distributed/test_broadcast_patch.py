"""The patch that lets `DistributedDataParallel` broadcast paged weights ends with them."""

import pytest
import torch.distributed as dist
from pages import BUDGET, heavy
from torch import nn

import snugfit
from snugfit._torch import distributed
from snugfit._torch.distributed import unwrap_broadcast, wrap_broadcast
from snugfit._torch.patches import OwnedPatches


@pytest.fixture
def plain(monkeypatch):
    """Stands for torch's function, whatever the paged models of other tests have left alive."""
    monkeypatch.setattr(distributed, "_patches", OwnedPatches())
    monkeypatch.setattr(dist, "_broadcast_coalesced", function := lambda *_: None)
    return function


def test_the_patch_ends_when_its_last_owner_is_released_or_collected(plain):
    calls, released, collected = [], nn.Module(), nn.Module()
    for owner in released, released, collected:
        wrap_broadcast(lambda *args: calls.append(args), owner)
    unwrap_broadcast(released)
    unwrap_broadcast(released)
    dist._broadcast_coalesced("group")
    assert calls == [(plain, "group")]
    del owner, collected
    assert dist._broadcast_coalesced is plain


def test_release_takes_the_patch_back(plain):
    model = snugfit.fit(heavy(), BUDGET)
    assert dist._broadcast_coalesced is not plain
    snugfit.release(model)
    assert dist._broadcast_coalesced is plain
