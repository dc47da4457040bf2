"""Arrays and flat vectors that share memory with weights, in a model that is paged."""

import copy
import gc

import numpy as np
import pytest
import torch
from pages import BUDGET, heavy, loss_of, same_when_paged, steps
from torch import nn, optim
from twins import state_of

import snugfit
from snugfit.checkpoint.streaming import is_paged


@pytest.fixture(autouse=True)
def quick_searches(earlier_garbage_stays):
    """The search for aliases goes through all objects that are not frozen."""


def from_numpy(weight):
    array = weight.detach().numpy().copy()
    weight.data = torch.from_numpy(array)
    return array


ALIASES = {
    "numpy": lambda weight: weight.detach().numpy(),
    "a view of a view": lambda weight: np.asarray(weight.data[3:]).T[::2],
    "dlpack": lambda weight: np.from_dlpack(weight.detach()),
    "from_numpy": from_numpy,
    "assigned data": lambda weight: setattr(weight, "data", own := weight.data * 1) or own,
}


@pytest.mark.slow
@pytest.mark.parametrize("is_before", [True, False], ids=["before paging", "afterwards"])
@pytest.mark.parametrize("alias", ALIASES)
def test_an_alias_follows_its_weight_and_writes_to_it(alias, is_before):
    def program(fit):
        model = heavy()
        optimizer = optim.SGD(model.parameters(), lr=1)
        kept = {"alias": ALIASES[alias](model[2].weight)} if is_before else {}
        fit(model, optimizer=optimizer)
        kept = kept or {"alias": ALIASES[alias](model[2].weight)}
        steps(model, optimizer, 1)
        kept["alias"][5] *= 2
        return steps(model, optimizer, 1), torch.tensor(kept["alias"].tolist())

    same_when_paged(program)


def test_a_weight_is_paged_again_when_its_array_is_gone():
    model = snugfit.fit(heavy(), BUDGET)
    layers = model[::2]
    sums = [layer.weight.detach().numpy().sum() for layer in layers]
    assert [is_paged(layer.weight) for layer in layers] == [True] * 11 + [False]
    loss_of(model).backward()
    assert is_paged(layers[-1].weight)
    assert sums == [copy.deepcopy(layer.weight).detach().numpy().sum() for layer in layers]


def test_a_weight_stays_in_memory_while_its_storage_is_kept():
    def program(fit):
        model = heavy()
        fit(model, optimizer=(optimizer := optim.SGD(model.parameters(), lr=1)))
        storages = [layer.weight.untyped_storage() for layer in model[:3:2]][1:]
        steps(model, optimizer, 1)
        seen = torch.empty(0, dtype=torch.uint8).set_(storages[0]).clone()
        paged = [is_paged(layer.weight) for layer in model[:5:2]]
        assert paged in ([False] * 3, [True, False, True])
        storages.pop().fill_(0)
        results = steps(model, optimizer, 1)
        assert is_paged(model[2].weight) == paged[0]
        return seen, results

    same_when_paged(program)


def test_a_flat_vector_goes_on_updating_its_weights():
    model, losses = heavy(), []
    for fit in lambda it: it, lambda it: snugfit.fit(it, BUDGET):
        twin = copy.deepcopy(model)
        flat = nn.utils.parameters_to_vector(twin.parameters()).detach()
        nn.utils.vector_to_parameters(flat, twin.parameters())
        fit(twin)
        torch.manual_seed(0)
        for _ in range(2):
            twin.zero_grad()
            (loss := loss_of(twin)).backward()
            flat -= torch.cat([p.grad.flatten() for p in twin.parameters()])
            losses.append(loss.item())
    assert losses[:2] == losses[2:]
    assert is_paged(twin[0].weight.grad)
    del flat
    gc.collect()
    loss_of(twin)
    assert is_paged(twin[0].weight)


def test_a_page_that_changes_between_the_passes_is_recomputed_from_as_it_was():
    def program(fit):
        model = fit(heavy())
        loss = model(torch.randn(160, 256)).square().mean()
        for weight in model.parameters():
            weight.data.mul_(0.5)
        loss.backward()
        return state_of(model)

    assert same_when_paged(program, "2.5MiB", write_price=1000).ops_recomputed
