"""Figures as lines for a terminal."""

from collections.abc import Mapping

from snugfit.slides.metrics.records import Difference, Estimate, Scores

NAMES = {
    "auc": "AUC",
    "auprc": "AUPRC",
    "balanced_accuracy": "balanced accuracy",
    "accuracy": "accuracy",
    "sensitivity": "sensitivity",
    "specificity": "specificity",
    "ppv": "PPV",
    "npv": "NPV",
    "brier": "Brier score",
    "ece": "calibration error (ECE)",
    "calibration_slope": "calibration slope",
    "calibration_intercept": "calibration intercept",
    "kappa": "quadratic weighted kappa",
    "within_one": "within one grade",
    "mae": "MAE",
    "rmse": "RMSE",
    "r2": "R2",
    "pearson": "Pearson's r",
    "spearman": "Spearman's rho",
    "c_index": "C-index",
    "dice": "Dice",
    "iou": "IoU",
    "slide_dice": "mean Dice",
}
AT_THRESHOLD = "sensitivity", "specificity", "ppv", "npv"


def format_p(p_value: float) -> str:
    return "p < 0.001" if p_value < 0.001 else f"p = {p_value:.3f}"


def format_threshold(probability: float) -> str:
    """Keeps three digits of the distance from 0 or from 1, whichever is nearer."""
    places = next(
        (n for n in range(3, 16) if min(probability, 1 - probability) >= 10 ** (2 - n)), 16
    )
    return f"{probability:.{places}f}"


def describe(scores: Scores) -> str:
    """Returns an indented line for each figure, with its 95% interval."""
    lines = _lines(scores.figures, scores, scores.positive)
    for name, figures in scores.per_class.items():
        lines += [(f"{name!r}: {key}", text) for key, text in _lines(figures, scores, name)]
    if scores.log_rank_p is not None:
        lines.append(("log-rank test", f"{format_p(scores.log_rank_p)}, high against low risk"))
    return _aligned(lines)


def describe_comparison(differences: Mapping[str, Difference]) -> str:
    lines = []
    for key, it in differences.items():
        text = str(it)
        if it.first is not None and it.second is not None:
            text = f"{it.format(it.first)} against {it.format(it.second)}, a difference of {text}"
        lines.append(
            (NAMES[key], text if it.p_value is None else f"{text}, {format_p(it.p_value)}")
        )
    return _aligned(lines)


def _lines(
    figures: Mapping[str, Estimate], scores: Scores, of: str | None
) -> list[tuple[str, str]]:
    texts = {key: str(estimate) for key, estimate in figures.items()}
    if of in scores.thresholds and "sensitivity" in texts:
        texts["sensitivity"] += f" for {of!r}, from a probability of "
        texts["sensitivity"] += format_threshold(scores.thresholds[of])
    return [(NAMES[key], text) for key, text in texts.items()]


def _aligned(lines: list[tuple[str, str]]) -> str:
    width = max(len(name) for name, _ in lines)
    return "\n".join(f"  {name:{width}}  {text}" for name, text in lines)
