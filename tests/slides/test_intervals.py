"""Intervals hold the truth, and are no wider than they need be. `benchmarks/intervals.py` has the
whole simulation, of which this is a sample."""

import numpy as np
import pytest
from scipy import stats

from benchmarks import cohorts, intervals
from snugfit.slides import metrics
from snugfit.slides.metrics.bootstrap import Bootstrap
from snugfit.slides.metrics.means import proportion


def auc_of(truth, odds):
    p = metrics.Classification(range(len(truth)), truth, np.c_[0 * odds, odds], "ab")
    return Bootstrap(p.patients).estimate(p.metrics({})["auc"])


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    ["auc-0.85-slides", "grades-5", "r-0.9-slides", "survival-censored-slides", "dice-0.88"],
)
def test_a_sample_of_the_simulation(name):
    setting = intervals.SETTINGS[name]
    results = intervals.coverage(setting, 30, 20, intervals.true_values(setting, 10_000)).values()
    # Of 30 intervals that each hold the truth in 95%, fewer than 25 do so once in 300 times.
    assert min(it.coverage for it in results) >= 25 / 30
    assert np.mean([it.coverage for it in results]) >= 0.9
    assert max(it.width for it in results) <= 1.5


@pytest.mark.parametrize("each", [1, 4, 20])
def test_perfect_tied_and_reversed_scores_leave_doubt(each):
    truth = np.arange(2 * each) % 2
    perfect, reverse, tied = (auc_of(truth, sign * truth) for sign in (1, -1, 0))
    # A model that is right on only this share of one class looks perfect in a fifth of studies.
    assert perfect.low < 0.2 ** (1 / each) < perfect.high == 1
    assert reverse.low == 0 < 1 - 0.2 ** (1 / each) < reverse.high
    assert tied.low < 0.48 < 0.52 < tied.high


def test_in_a_large_cohort_a_proportion_has_wilsons_interval():
    found = Bootstrap(np.arange(400)).estimate(proportion(np.arange(400) < 320))
    want = stats.binomtest(320, 400).proportion_ci(method="wilson")
    assert (found.low, found.high) == pytest.approx(want, abs=0.004)


def test_in_a_large_cohort_an_auc_and_its_paired_test_are_delongs():
    first, second = cohorts.binary(np.random.default_rng(0), 500, [0.8, 0.76])
    ours, theirs = intervals.placements(first), intervals.placements(second)
    auc, margin = auc_of(first.truth, first.logits[:, 1]), 1.96 * intervals.delong_error(*ours)
    assert (auc.low, auc.high) == pytest.approx([auc.value - margin, auc.value + margin], abs=0.005)
    difference = metrics.compare(first, second)["auc"]
    assert difference.value == pytest.approx(ours[0].mean() - theirs[0].mean())
    z = difference.value / intervals.delong_error(*map(np.subtract, ours, theirs))
    assert stats.norm.isf(difference.p_value / 2) == pytest.approx(abs(z), rel=0.06)


def test_the_paired_test_of_a_mean_is_students():
    first, second = cohorts.numbers(np.random.default_rng(0), 15, [0.9, 0.7])
    want = stats.ttest_rel(*(abs(it.truth - it.predicted) for it in (first, second)))
    found = metrics.compare(first, second)["mae"]
    assert stats.t.isf(found.p_value / 2, 14) == pytest.approx(abs(want.statistic), rel=0.05)


def test_two_positives_are_too_few_to_tell_two_models_apart():
    truth, odds = np.arange(40) < 2, np.c_[np.zeros(40), np.arange(40)]
    pair = (metrics.Classification(range(40), truth, sign * odds, "ab") for sign in (-1, 1))
    found = metrics.compare(*pair)["auc"]
    assert (found.value, found.p_value) == (1, None)


@pytest.mark.parametrize("simulate", [cohorts.binary, cohorts.numbers, cohorts.survival])
def test_copies_of_a_slide_do_not_narrow_an_interval(simulate):
    (p,) = simulate(np.random.default_rng(0), 30, [0.75])
    once, thrice = (
        metrics.score(it, p.thresholds()).figures for it in (p, p.take([*range(30)] * 3))
    )
    for key, it in once.items():
        is_wald = key.startswith("calibration")  # then the larger of two variances changes
        assert thrice[key].high - thrice[key].low == pytest.approx(
            it.high - it.low, 0.25 if is_wald else 0.01
        )
