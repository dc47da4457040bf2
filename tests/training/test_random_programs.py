"""The seeded programs of `random_programs`. Its command line runs any other range."""

import pytest
from random_programs import check


@pytest.mark.parametrize(
    "seeds",
    [
        range(30),
        pytest.param(range(30, 165), marks=pytest.mark.slow),
        pytest.param(range(165, 300), marks=[pytest.mark.slow, pytest.mark.slowest]),
    ],
    ids=str,
)
def test_random_programs_see_what_plain_pytorch_does(seeds, earlier_garbage_stays):
    outcomes = list(map(check, seeds))
    assert 20 * sum(bool(outcome.refusal) for outcome in outcomes) <= len(seeds)
    assert 3 * sum(outcome.was_planned for outcome in outcomes) >= 2 * len(seeds)


@pytest.mark.parametrize(
    "seeds", [range(20), pytest.param(range(20, 120), marks=pytest.mark.slow)], ids=str
)
def test_so_does_their_tensor_code_in_a_block(seeds, earlier_garbage_stays):
    outcomes = [check(seed, in_a_block=True) for seed in seeds]
    assert 20 * sum(bool(outcome.refusal) for outcome in outcomes) <= len(seeds)
    assert 2 * sum(outcome.was_planned for outcome in outcomes) >= len(seeds)
