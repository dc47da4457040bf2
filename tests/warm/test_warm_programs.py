"""The seeded programs of `warm_programs`. Its command line runs any other range."""

from collections import Counter

import pytest
from warm_programs import WAYS, check


@pytest.mark.parametrize(
    "seeds", [range(20), pytest.param(range(20, 220), marks=pytest.mark.slow)], ids=str
)
def test_warm_programs_that_change_see_what_plain_pytorch_does(seeds, earlier_garbage_stays):
    counts = sum(map(check, seeds), Counter())
    assert not counts["over the budget"]
    assert 20 * counts["refused"] <= len(seeds)
    assert min(counts["followed"], 2 * counts["left"]) >= len(seeds)


@pytest.mark.parametrize("seed", [402, 982], ids=["a scattered copy", "a copy beside a gradient"])
def test_the_copies_of_guards_stay_within_a_full_budget(seed, earlier_garbage_stays):
    counts = check(seed)
    assert counts["left"]
    assert not counts["over the budget"]
    assert not counts["refused"]


@pytest.mark.slow
@pytest.mark.parametrize("seed", [46, 101], ids=["dead at the start", "a second pass"])
def test_many_calls_stay_within_a_full_budget(seed, earlier_garbage_stays):
    counts = check(seed, "many calls")
    assert not counts["over the budget"]
    assert not counts["refused"]


@pytest.mark.parametrize("way", WAYS[1:])
@pytest.mark.parametrize(
    "seeds", [range(4, 7), pytest.param(range(7, 27), marks=pytest.mark.slow)], ids=str
)
def test_so_do_programs_that_run_on_cached_plans(seeds, way, earlier_garbage_stays):
    counts = sum((check(seed, way) for seed in seeds), Counter())
    assert not counts["over the budget"]
    assert 10 * counts["refused"] <= len(seeds)
    assert 3 * min(counts["confirmed"], counts["squashed"]) >= len(seeds)
