"""How often the 95% intervals of `snugfit slides` hold the truth, and how wide they are.

python -m benchmarks.intervals [--cohorts 500] [--patients 20] [--paired | --speed] [SETTING ...]

The truth is the figure of one cohort of 100,000 patients. A cohort in which a figure is not defined
does not count for it. The width is the mean, over that of a standard method:

- Wilson's for a proportion, at the effective number of slides;
- with one slide for each patient, DeLong's for an AUC, Boyd's logit interval for an AUPRC, the
  classes' Wilson intervals squared and added for balanced accuracy, and Fisher's for Pearson's r;
- Wald's for a calibration's slope and intercept;
- otherwise, a percentile bootstrap over patients.

Near an AUC of 1, those of DeLong and of the bootstrap shrink to nothing. So an AUC is also held
against Newcombe's score interval.
"""

import argparse
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.special import expit, logit, ndtr

from benchmarks import cohorts
from snugfit.slides import metrics
from snugfit.slides.metrics import weighted
from snugfit.slides.metrics.bootstrap import Bootstrap, Draws, Metric

Z = 1.959964
AGAINST_NEWCOMBE = "auc, against Newcombe"
POPULATION, RESAMPLES = 100_000, 500
THRESHOLDS = {"yes": 0.4, "a": 0.3, "b": 0.3, "c": 0.3}


class Setting(NamedTuple):
    simulate: Callable[..., Iterator[metrics.Predictions]]
    quality: float
    worse: float  # that of the other model, for the power of the paired test


def setting(simulate, quality, worse, **options) -> Setting:
    return Setting(partial(simulate, **options), quality, worse)


SETTINGS = {
    "auc-0.6": setting(cohorts.binary, 0.6, 0.5),
    "auc-0.8": setting(cohorts.binary, 0.8, 0.55),
    "auc-0.9": setting(cohorts.binary, 0.9, 0.65),
    "auc-0.95": setting(cohorts.binary, 0.95, 0.7),
    "auc-0.99-missed": setting(cohorts.binary, 0.99, 0.7, missed=0.15),
    "auc-0.65-rare": setting(cohorts.binary, 0.65, 0.5, prevalence=0.25),
    "auc-0.8-rare": setting(cohorts.binary, 0.8, 0.55, prevalence=0.25),
    "auc-0.85-slides": setting(cohorts.binary, 0.85, 0.6, slides=5, prevalence=0.4, sureness=2),
    "classes-3": setting(cohorts.classes, 1.5, 0.5),
    "classes-5-slides": setting(cohorts.classes, 2, 1, slides=3, shares=(0.3, 0.3, 0.2, 0.1, 0.1)),
    "grades-5": setting(cohorts.grades, 1.5, 0.7),
    "grades-3-slides": setting(cohorts.grades, 1, 0.5, slides=5, count=3),
    "r-0.5": setting(cohorts.numbers, 0.5, 0.1),
    "r-0.9-slides": setting(cohorts.numbers, 0.9, 0.7, slides=5),
    "r-0.8-tails": setting(cohorts.numbers, 0.8, 0.5, freedom=6),
    "survival-weak": setting(cohorts.survival, 0.7, 0, effect=0.5),
    "survival-strong": setting(cohorts.survival, 1, 0.5, effect=2),
    "survival-censored-slides": setting(cohorts.survival, 0.9, 0.3, slides=5, censoring=1.5),
    "dice-0.88": setting(cohorts.masks, 2, 1.7),
    "dice-0.8-uneven-slides": setting(cohorts.masks, 1.5, 1, slides=3, spread=1, areas=1),
}


def placements(p: metrics.Classification) -> tuple[np.ndarray, np.ndarray]:
    """Returns DeLong's components: each row's share of pairs that are in the right order."""
    scores = p.logits[:, 1] - p.logits[:, 0]
    wins = (1 + np.sign(scores[p.truth == 1, None] - scores[p.truth == 0])) / 2
    return wins.mean(1), wins.mean(0)


def delong_error(*components: np.ndarray) -> float:
    return sum(it.var(ddof=1) / len(it) for it in components if len(it) > 1) ** 0.5


def wilson(share: float, count: int) -> tuple[float, float]:
    margin = Z * (share * (1 - share) * count + Z**2 / 4) ** 0.5
    return tuple((share * count + Z**2 / 2 + it) / (count + Z**2) for it in (-margin, margin))


def boyd(area: float, positives: int) -> tuple[float, float]:
    if area > 1 - 1e-9:  # which has no logit
        return wilson(1, positives)
    return expit(logit(area) + np.array([-Z, Z]) / (positives * area * (1 - area)) ** 0.5)


def newcombe(p: metrics.Classification, area: float) -> tuple[float, float]:
    """Returns the AUCs from which `area` is at most `Z` of their own standard errors away."""
    inside = np.bincount(p.per_patient().truth)
    inside, true = inside[inside > 0], np.linspace(0, 1, 2001)
    spread = 1 + (inside.sum() / 2 - 1) * ((1 - true) / (2 - true) + true / (1 + true))
    # The areas of two classes are one and the same, so a mean of K has K - 1 to average.
    pairs = np.mean(1 / (inside * (inside.sum() - inside))) / (len(inside) - 1)
    near = true[(true - area) ** 2 <= Z**2 * true * (1 - true) * spread * pairs]
    return near[0], near[-1]


def proportions(p: metrics.Predictions, values: dict, draws: dict) -> dict[str, tuple]:
    """Returns Wilson's intervals. Slides of one patient count less, by the design effect."""
    counts = {"accuracy": len(p), "within_one": len(p)}
    if "sensitivity" in values or "specificity" in values:
        called = (expit(p.logits[:, 1]) >= THRESHOLDS["yes"]).sum()
        counts |= {"sensitivity": p.truth.sum(), "specificity": len(p) - p.truth.sum()}
        counts |= {"ppv": called, "npv": len(p) - called}
    ends = {}
    for name in counts.keys() & values.keys():
        share, count = values[name], counts[name]
        if len(set(p.patients)) < len(p) and (variance := np.nanvar(draws[name])) > 1e-12:
            count = min(count, share * (1 - share) / variance)
        ends[name] = wilson(share, count)
    return ends


def closed_forms(p: metrics.Predictions, values: dict[str, float]) -> dict[str, tuple]:
    """Returns the textbook intervals that hold only if the rows are independent."""
    ends = {}
    if "auc" in values and len(p.classes) == 2:
        margin = Z * delong_error(*placements(p))
        ends["auc"] = max(0, values["auc"] - margin), min(1, values["auc"] + margin)
        ends["auprc"] = boyd(values["auprc"], p.truth.sum())
    if "balanced_accuracy" in values:
        predicted = p.predicted if isinstance(p, metrics.Grading) else p.logits.argmax(1)
        hits = [predicted[p.truth == label] == label for label in set(p.truth)]
        margins = [np.subtract(wilson(it.mean(), len(it)), it.mean()) / len(hits) for it in hits]
        margins = np.linalg.norm(margins, axis=0) * [-1, 1]
        ends["balanced_accuracy"] = values["balanced_accuracy"] + margins
    if "pearson" in values:
        margins = np.array([-Z, Z]) / (len(p) - 3) ** 0.5
        ends["pearson"] = np.tanh(np.arctanh(values["pearson"]) + margins)
    return ends


def calibration_models(odds: np.ndarray) -> dict[str, tuple]:
    """Returns the design and the offset of each logistic regression."""
    design = np.column_stack([odds, np.ones_like(odds)])
    return {"calibration_slope": (design, 0), "calibration_intercept": (design[:, 1:], odds)}


def logistic_fit(design, offset, happened, start: float) -> tuple[np.ndarray, ...]:
    """Returns the coefficients, their covariance and the fitted values, by Newton's method."""
    estimate = np.array([start, 0.0])[: design.shape[1]]
    for _ in range(50):
        fitted = expit(design @ estimate + offset)
        covariance = np.linalg.inv(design.T * (fitted * (1 - fitted)) @ design)
        step = covariance @ design.T @ (happened - fitted)
        estimate += step.clip(-1, 1)
        if np.abs(step).max() < 1e-8:
            break
    return estimate, covariance, fitted


def calibration_intervals(p: metrics.Classification, values: dict, counts: np.ndarray) -> dict:
    odds = metrics.log_odds(p.logits)
    is_binary = len(p.classes) == 2
    happened, odds = (
        (p.truth, odds[:, 1]) if is_binary else (odds.argmax(1) == p.truth, odds.max(1))
    )
    bins = np.minimum(expit(odds) * 10, 9).astype(int)
    gaps = weighted.totals(bins, 10, counts, happened - expit(odds)) / counts.sum(0)
    ends = {"ece": np.percentile(np.abs(gaps).sum(0), [2.5, 97.5])}
    owner = np.unique(p.patients, return_inverse=True)[1]
    for name, (design, offset) in calibration_models(odds).items():
        if name not in values:
            continue
        estimate, covariance, fitted = logistic_fit(design, offset, happened, values[name])
        variance = covariance[0, 0]
        if owner.max() + 1 < len(p):
            variance = (np.bincount(owner, design @ covariance[0] * (happened - fitted)) ** 2).sum()
        ends[name] = estimate[0] + np.array([-Z, Z]) * variance**0.5
    return ends


def defined_metrics(p: metrics.Predictions) -> dict[str, Metric]:
    return {name: it for name, it in p.metrics(THRESHOLDS).items() if not isinstance(it, str)}


def resampled(defined: dict[str, Metric], counts: np.ndarray) -> dict[str, np.ndarray]:
    """Returns each metric of a plain bootstrap's resamples, which have no prior."""
    draws = Draws(counts, 1, np.random.default_rng(0), prior_share=0)
    with np.errstate(all="ignore"):  # a resample may lack a class
        found = {name: metric.resampled(draws) for name, metric in defined.items()}
    return {name: np.where(np.isfinite(values), values, np.nan) for name, values in found.items()}


def resample_counts(p: metrics.Predictions, rng: np.random.Generator) -> np.ndarray:
    names, owner = np.unique(p.patients, return_inverse=True)
    shares = np.full(len(names), 1 / len(names))
    return rng.multinomial(len(names), shares, RESAMPLES).T[owner].astype(float)


def standard_intervals(p: metrics.Predictions, defined: dict, values: dict, rng) -> dict:
    counts = resample_counts(p, rng)
    draws = resampled(defined, counts)
    ends = {name: np.nanpercentile(it, [2.5, 97.5]) for name, it in draws.items()}
    ends |= proportions(p, values, draws)
    if len(set(p.patients)) == len(p):
        ends |= closed_forms(p, values)
    if isinstance(p, metrics.Classification):
        ends |= calibration_intervals(p, values, counts)
    return ends


def true_values(setting: Setting, patients: int = POPULATION) -> dict[str, float]:
    (p,) = setting.simulate(np.random.default_rng(0), patients, [setting.quality])
    values = {name: metric.value for name, metric in p.metrics(THRESHOLDS).items()}
    if isinstance(p, metrics.Classification):
        odds = metrics.log_odds(p.logits)
        is_binary = len(p.classes) == 2
        happened = p.truth == (1 if is_binary else odds.argmax(1))
        odds = odds[:, 1] if is_binary else odds.max(1)
        bins = np.minimum(expit(odds) * 10, 9).astype(int)
        values["ece"] = np.abs(np.bincount(bins, happened - expit(odds))).sum() / len(p)
        if is_binary:
            for name, (design, offset) in calibration_models(odds).items():
                values[name] = logistic_fit(design, offset, happened, 0.0)[0][0]
    return values


class Result(NamedTuple):
    truth: float
    cohorts: int
    coverage: float
    width: float  # over the standard method's
    standard_coverage: float


def coverage(setting: Setting, count: int, patients: int, truth: dict) -> dict[str, Result]:
    rng, found = np.random.default_rng(1), defaultdict(list)
    for _ in range(count):
        (p,) = setting.simulate(rng, patients, [setting.quality])
        defined, bootstrap = defined_metrics(p), Bootstrap(p.patients)
        figures = {name: bootstrap.estimate(it) for name, it in defined.items()}
        figures |= p.other_estimates(bootstrap)  # as `score` has them, which also draws curves
        values = {name: it.value for name, it in figures.items() if it.value is not None}
        standard = standard_intervals(p, defined, values, rng)
        for name in values:
            if figures[name].interval:
                found[name].append([(figures[name].low, figures[name].high), standard[name]])
        if "auc" in values:
            ours = figures["auc"].low, figures["auc"].high
            found[AGAINST_NEWCOMBE].append([ours, newcombe(p, values["auc"])])
    results, truth = {}, truth | {AGAINST_NEWCOMBE: truth.get("auc")}
    for name, ends in found.items():
        low, high = np.transpose(ends, (2, 0, 1))
        covered, widths = (
            ((low <= truth[name]) & (truth[name] <= high)).mean(0),
            (high - low).mean(0),
        )
        results[name] = Result(
            truth[name], len(ends), covered[0], widths[0] / widths[1], covered[1]
        )
    return results


def rejections(setting: Setting, other: float, count: int, patients: int) -> dict[str, np.ndarray]:
    """Returns how often the paired test finds a difference at 5%, and how often a standard one
    does: DeLong's for an AUC of independent slides, and otherwise a percentile bootstrap."""
    rng, found = np.random.default_rng(2), defaultdict(list)
    for _ in range(count):
        first, second = setting.simulate(rng, patients, [setting.quality, other])
        counts, bootstrap = resample_counts(first, rng), Bootstrap(first.patients)
        pair = defined_metrics(first), defined_metrics(second)
        ours, theirs = (resampled(defined, counts) for defined in pair)
        for name in (name for name in ours if name in theirs):
            it = bootstrap.difference(pair[0][name], pair[1][name])
            if it.p_value is None:
                continue
            if name == "auc" and len(first.classes) == 2 and len(first) == patients:
                error = delong_error(*map(np.subtract, placements(first), placements(second)))
                is_found = error > 0 and 2 * ndtr(-abs(it.value) / error) < 0.05
            else:
                gaps = ours[name] - theirs[name]
                is_found = np.nanpercentile(gaps, [2.5, 97.5]).prod() > 0
            found[name].append([it.p_value < 0.05, is_found])
    return {name: np.mean(flags, 0) for name, flags in found.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("settings", nargs="*", default=[*SETTINGS], metavar="SETTING")
    parser.add_argument("--cohorts", type=int, default=500)
    parser.add_argument("--patients", type=int, default=20)
    parser.add_argument("--paired", action="store_true", help="the paired test's size and power")
    parser.add_argument("--speed", action="store_true", help="the seconds that one cohort takes")
    args = parser.parse_args()
    for name in args.settings:
        chosen, sizes = SETTINGS[name], (args.cohorts, args.patients)
        if args.speed:
            (p,) = chosen.simulate(np.random.default_rng(0), args.patients, [chosen.quality])
            began = time.process_time()
            metrics.score(p, THRESHOLDS)
            print(f"{name:26}{len(p):7,} slides {time.process_time() - began:6.2f} s")
        elif args.paired:
            size, power = (rejections(chosen, it, *sizes) for it in (chosen.quality, chosen.worse))
            for key in (key for key in size if key in power):
                print(
                    f"{name:26}{key:23}size {size[key][0]:5.1%} (standard {size[key][1]:5.1%})  "
                    f"power {power[key][0]:6.1%} (standard {power[key][1]:6.1%})"
                )
        else:
            for key, it in coverage(chosen, *sizes, true_values(chosen)).items():
                print(
                    f"{name:26}{key:23}{it.truth:7.3f} in {it.coverage:6.1%} of {it.cohorts:4}  "
                    f"{it.width:4.2f}x as wide as the standard ({it.standard_coverage:.1%})",
                    flush=True,
                )


if __name__ == "__main__":
    main()
