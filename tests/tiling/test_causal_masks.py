"""Attention without its square mask, against plain PyTorch with it."""

from math import inf

import pytest
import torch
import torch.nn.functional as F
from devices import fixed_bytes
from torch import nn
from twins import Net, assert_same, same_when_fitted

from snugfit.capture import causal_masks

pytestmark = pytest.mark.any_device
UNTILED = {"methods": ("offload", "recompute")}


def changed(keys, _):
    keys[5:] -= 3
    return keys


# Each takes the positions of keys and of queries, and a key padding mask.
CAUSAL = {
    "alone": lambda k, q, _: k <= q,
    "the other way round": lambda k, q, _: q >= k,
    "padded on the right": lambda k, q, pad: (k <= q) & pad,
    "padded on the left": lambda k, q, pad: pad.flip(-1).logical_and(k <= q),
    "from a later start": lambda k, q, pad: (k[0] + 7 <= (q[:, 0] + 7)[:, None]) * pad,
    "expanded": lambda k, q, pad: ((k <= q) & pad).expand(-1, 2, -1, -1),
}
OTHERS = {
    "a sliding window": lambda k, q, _: (k <= q) & (k > q - 9),
    "shifted": lambda k, q, _: k <= (q[:, 0] + 1)[:, None],
    "transposed": lambda k, q, _: (k <= q).mT.contiguous(),
    "reversed": lambda k, q, _: q <= k,
    "padded queries": lambda k, q, pad: (k <= q) & pad.mT,
    "one column": lambda k, q, pad: (k <= q)[:, 1:2] & pad,
    "changed positions": lambda k, q, _: changed(k[0].clone(), q) <= q,
    "positions changed in place": lambda k, q, _: changed(k[0], q) <= q,
    "a finite bias": lambda k, q, _: torch.where(k <= q, 0.0, -1.0),
    "a bias as a truth": lambda k, q, pad: torch.where(k <= q, 0.0, -inf).logical_and(pad),
}


@pytest.fixture
def replaced(monkeypatch):
    """Whether each call of attention has lost its mask."""
    found, original = [], causal_masks.without_square_mask

    def watched(*args):
        found.append(bool(result := original(*args)))
        return result

    monkeypatch.setattr(causal_masks, "LEAST_TOKENS", 16)
    monkeypatch.setattr(causal_masks, "without_square_mask", watched)
    return found


def program_with(mask_of, tokens):
    def run(net, x, pad):
        keys, queries = torch.arange(tokens), torch.arange(tokens)
        mask = mask_of(keys[None], queries[:, None], pad[:, None, None])
        for _ in range(2):
            heads = net.mix(x).unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4)
            x = F.scaled_dot_product_attention(*heads, mask).transpose(1, 2).flatten(2)
        return x.square().mean()

    def program(fit):
        model, seen = fit(Net(run, mix=nn.Linear(16, 48))), []
        for length in tokens - 20, tokens // 2:
            pad = torch.arange(tokens) < torch.tensor([[tokens], [length]])
            (loss := model(torch.randn(2, tokens, 16), pad)).backward()
            seen.append(loss.detach())
        return seen, model.mix.weight.grad

    return program


@pytest.mark.parametrize("name", CAUSAL | OTHERS)
def test_only_a_causal_mask_is_replaced_and_the_bits_stay(name, replaced):
    same_when_fitted(program_with((CAUSAL | OTHERS)[name], 60), compare=assert_same, **UNTILED)
    assert set(replaced) == {name in CAUSAL}


@pytest.mark.parametrize("name", ["padded on the right", "padded on the left"])
def test_neither_pass_makes_the_mask(name, replaced):
    report = same_when_fitted(program_with(CAUSAL[name], 1100), compare=torch.testing.assert_close)
    assert report.measured_peak - fixed_bytes() < 2 * 1100 * 1100 * 4
    assert set(replaced) == {True}
