"""Each figure is that of another library, and what is not defined says so."""

import json
from dataclasses import replace
from itertools import product

import numpy as np
import pytest
import torch
from scipy import optimize, stats
from scipy.special import expit, softmax
from sklearn import metrics as sk
from torchmetrics import functional as tm
from torchsurv.metrics.cindex import ConcordanceIndex
from torchsurv.stats.kaplan_meier import KaplanMeierEstimator

from benchmarks import cohorts
from snugfit.slides import metrics
from snugfit.slides.metrics import Classification, Estimate, Grading, Regression, Survival, weighted
from snugfit.slides.metrics.text import format_threshold

SIMULATED = cohorts.binary, cohorts.classes, cohorts.grades
SIMULATED += cohorts.numbers, cohorts.survival, cohorts.masks
each_kind = pytest.mark.parametrize("simulate", SIMULATED)
pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def cohort(simulate, patients=60, **options):
    return next(simulate(np.random.default_rng(0), patients, [0.8], slides=3, **options))


def binary(truth, odds, patients=None):
    logits = np.column_stack([np.zeros(len(odds)), odds])
    return Classification(patients or range(len(truth)), truth, logits, ["no", "yes"])


def assert_values(figures, **want):
    found = {key: figures[key].value for key in want}
    assert found == pytest.approx({key: float(it) for key, it in want.items()}, abs=1e-5)


def test_two_classes():
    p = cohort(cohorts.binary, sureness=1.5)
    p = replace(p, logits=p.logits.round(1) + np.array([0, 0.01]))  # with ties
    chance, truth = torch.tensor(expit(p.logits[:, 1])), torch.tensor(p.truth)
    scores, at = metrics.score(p, {"yes": 0.3}), {"task": "binary", "threshold": 0.3}

    def loss(slope, intercept):
        odds = slope * p.logits[:, 1] + intercept
        return (np.logaddexp(0, odds) - p.truth * odds).sum()

    assert_values(
        scores.figures,
        auc=tm.auroc(chance, truth, "binary"),
        auprc=tm.average_precision(chance, truth, "binary"),
        balanced_accuracy=sk.balanced_accuracy_score(truth, chance > 0.5),
        accuracy=tm.accuracy(chance, truth, "binary"),
        sensitivity=tm.recall(chance, truth, **at),
        specificity=tm.specificity(chance, truth, **at),
        ppv=tm.precision(chance, truth, **at),
        npv=tm.negative_predictive_value(chance, truth, **at),
        brier=sk.brier_score_loss(truth, chance),
        ece=tm.calibration_error(chance, truth, "binary", n_bins=10),
        calibration_slope=optimize.minimize(lambda it: loss(*it), [1, 0], tol=1e-9).x[0],
        calibration_intercept=optimize.minimize_scalar(lambda it: loss(1, it)).x,
    )
    assert scores.confusion_at_threshold == tm.confusion_matrix(chance, truth, **at).tolist()


def test_the_first_class_can_be_the_positive_one():
    p = cohort(cohorts.binary)
    mirrored = Classification(p.patients, 1 - p.truth, p.logits[:, ::-1], ["yes", "no"], positive=0)
    assert mirrored.thresholds() == p.thresholds()
    ours, theirs = (metrics.score(it, p.thresholds()) for it in (p, mirrored))
    assert_values(ours.figures, **{key: it.value for key, it in theirs.figures.items()})
    assert ours.confusion_at_threshold == np.flip(theirs.confusion_at_threshold).tolist()


def test_three_classes():
    p = cohort(cohorts.classes)
    pair = torch.tensor(softmax(p.logits, 1)), torch.tensor(p.truth)
    scores, task = metrics.score(p, {"b": 0.2}), {"task": "multiclass", "num_classes": 3}
    assert_values(
        scores.figures,
        auc=tm.auroc(*pair, **task),
        auprc=tm.average_precision(*pair, **task),
        balanced_accuracy=tm.recall(*pair, **task, average="macro"),
        accuracy=tm.accuracy(*pair, **task),
        brier=sk.brier_score_loss(p.truth, pair[0].numpy()),
        ece=tm.calibration_error(*pair, **task, n_bins=10),
    )
    assert scores.confusion == tm.confusion_matrix(*pair, **task).tolist()
    one = pair[0][:, 1], pair[1] == 1, "binary"
    assert_values(scores.per_class["b"], auc=tm.auroc(*one), sensitivity=tm.recall(*one, 0.2))
    assert scores.per_class["a"]["sensitivity"].note == "no threshold from validation"


def test_grades_of_which_one_is_absent():
    p = cohort(cohorts.grades)
    p = p.take((p.truth != 2) & (p.predicted != 2))
    pair = torch.tensor(p.predicted), torch.tensor(p.truth)
    assert_values(
        metrics.score(p).figures,
        kappa=tm.cohen_kappa(*pair, "multiclass", num_classes=5, weights="quadratic"),
        balanced_accuracy=sk.balanced_accuracy_score(p.truth, p.predicted),
        accuracy=sk.accuracy_score(p.truth, p.predicted),
        within_one=np.isclose(p.truth, p.predicted, atol=1).mean(),
        mae=sk.mean_absolute_error(p.truth, p.predicted),
    )


def test_numbers():
    p = cohort(cohorts.numbers)
    pair = torch.tensor(p.predicted), torch.tensor(p.truth)
    assert_values(
        metrics.score(p).figures,
        mae=tm.mean_absolute_error(*pair),
        rmse=tm.mean_squared_error(*pair, squared=False),
        r2=tm.r2_score(*pair),
        pearson=tm.pearson_corrcoef(*pair),
        spearman=tm.spearman_corrcoef(*pair),
    )


def test_survival_with_tied_times_and_risks():
    p = cohort(cohorts.survival, 300).per_patient()
    p = replace(p, time=p.time.round(1), risk=p.risk.round(1))
    risk, event, time = map(torch.tensor, (p.risk, p.event, p.time))
    scores = metrics.score(p, {"risk": 0.0})
    assert_values(scores.figures, c_index=ConcordanceIndex()(risk, event, time))
    (estimator := KaplanMeierEstimator())(event[risk > 0], time[risk > 0])
    assert scores.risk_groups["high risk"].survival.y[1:] == pytest.approx(
        estimator.km_est.numpy(), abs=1e-5
    )


def test_the_log_rank_test_of_the_leukaemia_trial_counts_each_patient_once():
    """Freireich et al. (1963), whose chi-squared is 16.79. A negative time is censored."""
    treated = [6, 6, 6, -6, 7, -9, 10, -10, -11, 13, 16, -17, -19, -20, 22, 23, -25, -32, -32]
    placebo = [1, 1, 2, 2, 3, 4, 4, 5, 5, 8, 8, 8, 8, 11, 11, 12, 12, 15, 17, 22, 23]
    weeks = np.array([*treated, -34, -35, *placebo])
    p = Survival(range(42), abs(weeks), weeks > 0, np.arange(42) >= 21)
    scores = metrics.score(p.take(np.arange(84) // 2), p.thresholds())
    assert stats.chi2.isf(scores.log_rank_p, 1) == pytest.approx(16.79, abs=0.005)


def test_dice_and_iou():
    rng = np.random.default_rng(0)
    truths = [rng.integers(3, size=size) for size in (50, 400, 90, 10, 300, 70)]
    pairs = [(it, np.where(rng.random(len(it)) < 0.3, 1, it)) for it in truths]
    counts = [sk.confusion_matrix(*pair, labels=range(4)) for pair in pairs]
    scores = metrics.score(metrics.Segmentation(range(6), counts, [*"_abc"]))
    pooled, scored = np.concatenate(pairs, 1), {"labels": [1, 2], "average": "macro"}
    assert_values(
        scores.figures,
        dice=sk.f1_score(*pooled, **scored),
        iou=sk.jaccard_score(*pooled, **scored),
        slide_dice=np.mean([sk.f1_score(*pair, **scored) for pair in pairs]),
    )
    assert_values(scores.per_class["b"], dice=sk.f1_score(*(pooled == 2)))
    assert scores.per_class["c"]["dice"].value is None


def test_a_weight_counts_as_that_many_copies_of_its_row():
    rng = np.random.default_rng(0)
    x, y, event = rng.integers(9, size=600), rng.integers(30, size=600), rng.random(600) < 0.6
    weights = rng.integers(3, size=(600, 2)).astype(float)
    a, b, flags = (it.repeat(weights[:, 1].astype(int)) for it in (x, y, event))
    ranks = (weighted.ranks(it, weights) for it in (x, y))
    first = flags[:, None] & ((b[:, None] < b) | (b[:, None] == b) & ~flags)
    pairs = [
        (weighted.auc(event, y, weights), sk.roc_auc_score(flags, b)),
        (weighted.average_precision(event, y, weights), sk.average_precision_score(flags, b)),
        (weighted.correlation(x[:, None], y[:, None], weights), stats.pearsonr(a, b)[0]),
        (weighted.correlation(*ranks, weights), stats.spearmanr(a, b)[0]),
        (weighted.quadratic_kappa(x, y, weights), sk.cohen_kappa_score(a, b, weights="quadratic")),
        (
            np.divide(*weighted.concordance(y, event, x, weights)),
            (np.sign(a[:, None] - a)[first].mean() + 1) / 2,
        ),
    ]
    assert [ours[1] for ours, _ in pairs] == pytest.approx([theirs for _, theirs in pairs])


def test_the_threshold_is_youdens_and_lies_between_two_scores():
    assert binary([0, 0, 1, 1], [-3, 1, 2, 5]).thresholds() == {"yes": pytest.approx(expit(1.5))}
    p = cohort(cohorts.binary)
    figures = metrics.score(p, p.thresholds()).figures
    best = stats.ks_2samp(*(p.logits[p.truth == it, 1] for it in (0, 1))).statistic
    assert figures["sensitivity"].value + figures["specificity"].value - 1 == pytest.approx(best)
    assert binary([1, 1], [1, 2]).thresholds() == {}


def test_scores_that_round_to_a_probability_of_one_keep_their_order():
    p = binary([0, 0, 1, 1], [50, 60, 70, 80], ["a", "a", "b", "b"])
    assert p.headline() == p.per_patient().headline() == 1


def test_a_patient_gets_the_mean_probability_unless_their_labels_disagree():
    chances = np.array([0.2, 0.6, 0.9, 0.3, 0.1, 0.5, 0.4])
    p = binary([1, 1, -1, 0, 1, -1, 0], np.log(chances / (1 - chances)), [*"aaabbcd"])
    pooled = p.per_patient()
    assert (pooled.patients.tolist(), pooled.truth.tolist()) == (["a", "d"], [1, 0])
    assert np.exp(pooled.logits[:, 1]) == pytest.approx([0.4, 0.4])
    scores = metrics.score(p)
    assert (scores.rows, scores.patients, scores.unlabelled) == (5, 3, 2)


def test_the_worst_rows_are_errors():
    assert binary([1, 0, -1, 1, 0], [-1, 4, 9, 2, -2]).worst(9) == [1, 0]
    assert Regression(range(3), [1, np.nan, 5], [2, 9, 1]).worst(1) == [2]
    assert Grading(range(3), [0, 2, 1], [1, 0, 1], "abc").worst(9) == [1, 0]
    # The first dies soonest at the lowest risk. The last is lost too soon to be an error.
    p = Survival(range(5), [1, 2, 3, 4, 0.5], [1, 1, 1, 1, 0], [0, 4, 3, 2, 1])
    assert p.worst(9)[0] == 0
    assert 4 not in p.worst(9)


@each_kind
def test_each_group_is_scored_as_if_alone_and_in_any_order(simulate):
    p = cohort(simulate, 24)
    sites = np.where(p.patients.astype(int) < 23, "a", "b")
    groups = metrics.score_by(p, sites, cuts := p.thresholds())
    alone = metrics.score(p.take(np.flatnonzero(sites == "a")[::-1]), cuts)
    assert metrics.describe(groups["a"]) == metrics.describe(alone)
    assert not any(it.interval for it in groups["b"].figures.values())  # of one patient


def degenerate(simulate):
    """Yields tiny cohorts, some with one label, and with a constant, perfect or broken model."""
    p = cohort(simulate)
    output, label = p.OUTPUT[0], next(iter(p.LABELS), p.OUTPUT[0])
    values, labels = getattr(p, output), getattr(p, label)
    models = [p, replace(p, **{output: values[[0] * len(p)]})]
    if isinstance(p, Grading | Regression):
        models.append(replace(p, predicted=p.truth))
    if values.dtype == float:
        models.append(replace(p, **{output: values * np.nan}))
    models.append(replace(p, **{label: labels[[0] * len(p)]}))
    if isinstance(p, Survival):
        models.append(replace(p, event=0 * p.event))
    yield from (p.take([]), p.take([0]))
    for model, rows in product(models, ([0, -1], range(0, 24, 3))):
        yield model.take(rows)


@pytest.mark.slow
@each_kind
def test_no_cohort_gives_an_error_or_an_interval_of_no_width(simulate):
    for p in degenerate(simulate):
        scores, differences = metrics.score(p, p.thresholds()), metrics.compare(p, p)
        json.dumps(metrics.as_json([scores, differences]), allow_nan=False)
        assert metrics.describe(scores) and metrics.describe_comparison(differences)  # noqa: PT018
        assert p.headline() == scores.figures[p.HEADLINE].value
        assert max(len(p.worst(3)), len(p.per_patient())) <= len(p)
        for figures in scores.figures, differences, *scores.per_class.values():
            for it in figures.values():
                assert bool(it.note) != bool(it.interval)
                if it.interval:
                    assert it.low <= it.value <= it.high
                    assert it.format(it.low) != it.format(it.high)


def test_one_class_has_no_auc_but_a_sensitivity():
    scores = metrics.score(binary([1, 1, 1, -1], [1, 2, -1, 0]), {"yes": 0.5})
    assert str(scores.figures["auc"]) == "not defined: only one class"
    assert str(scores.figures["specificity"]) == "not defined: no negative case"
    assert str(scores.figures["sensitivity"]).startswith("0.667 (0.")


def test_a_paired_test_refuses_other_rows():
    p = binary([0, 1, 1], [1, 2, 3])
    for other in p.take([0, 2, 1]), replace(p, truth=[1, 0, 1]), cohort(cohorts.classes):
        with pytest.raises(ValueError, match=r"same rows|different tasks"):
            metrics.compare(p, other)


def test_rounding_keeps_ends_apart_and_a_threshold_usable():
    assert str(Estimate(1.0, 0.99992, 1.0)) == "1.00000 (0.99992 to 1.00000)"
    assert str(Estimate(1234.56, 1100.1, 1400.9)) == "1235 (1100 to 1401)"
    assert str(Estimate(-1e-9, -0.1, 0.1)) == "0.000 (-0.100 to 0.100)"
    assert [*map(format_threshold, (0.41234, 0.99987654))] == ["0.412", "0.999877"]
