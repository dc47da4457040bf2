"""Charts, as SVG. Their legends are the page's, so no text of the user's goes through Matplotlib,
which would read a `$` as mathematics and may lack the glyphs."""

import io
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import cycle
from typing import Any, NamedTuple

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler
from matplotlib.ticker import MaxNLocator

from snugfit.slides.metrics import Scores
from snugfit.slides.metrics.records import Curve
from snugfit.slides.metrics.text import format_p, format_threshold
from snugfit.slides.report.pictures import data_url
from snugfit.slides.report.records import Series

# Okabe and Ito's, which colour-blind readers can tell apart, and three more.
COLOURS = (
    *("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00"),
    *("#56b4e9", "#222222", "#7b4fc9", "#8c6d31", "#8a94a3"),
)
_GUIDE: dict[str, Any] = {"color": "#9aa3b0", "linewidth": 0.8, "linestyle": (0, (4, 3))}
_MOST_POINTS = 1000
_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "snugfit",  # for the same file every time
    "font.size": 9.5,
    "font.sans-serif": ["Helvetica", "Arial", "Liberation Sans", "DejaVu Sans"],
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#5f6b7c",
    "xtick.color": "#5f6b7c",
    "ytick.color": "#5f6b7c",
    "axes.prop_cycle": cycler(color=COLOURS),
    "lines.linewidth": 1.7,
    "lines.markersize": 4,
}


class Chart(NamedTuple):
    title: str
    url: str
    legend: list[tuple[str, str]]  # colours and names
    caption: str
    is_wide: bool


def result_charts(scores: Scores) -> list[Chart]:
    kinds = _roc, _precision_recall, _calibration, _kaplan_meier, _scatter, _dice
    with matplotlib.style.context(["default", _STYLE]):
        return [chart for draw in kinds for chart in draw(scores)]


def learning_charts(series: Sequence[Series]) -> list[Chart]:
    by_chart = defaultdict(list)
    for line in series:
        by_chart[line.chart].append(line)
    colours = dict(zip(dict.fromkeys(line.name for line in series), cycle(COLOURS)))
    with matplotlib.style.context(["default", _STYLE]):
        return [_learning(title, lines, colours) for title, lines in by_chart.items()]


def _learning(title: str, lines: Sequence[Series], colours: Mapping[str, str]) -> Chart:
    axes = _axes("Epoch", "")
    for line in lines:
        epochs, values = np.array(line.epochs, float), np.array(line.values, float)
        marker = "o" if len(epochs) <= 30 else ""
        axes.plot(epochs, values, color=colours[line.name], marker=marker, markersize=3)
        if line.best is not None:
            kept = epochs == line.best
            _ring(axes, epochs[kept], values[kept], colours[line.name])
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
    is_marked = any(line.best is not None for line in lines)
    caption = "The ring marks the epoch that was kept." if is_marked else ""
    legend = [(colours[line.name], line.name) for line in lines]
    return _chart(title, axes, [], caption)._replace(legend=legend)


def _roc(scores: Scores) -> Iterator[Chart]:
    if not (curves := _shown(scores, scores.roc)):
        return
    axes = _square("1 \N{MINUS SIGN} specificity", "Sensitivity")
    axes.plot([0, 1], [0, 1], **_GUIDE)
    names, caption = [], ""
    for name, curve in curves.items():
        figures = scores.per_class.get(name, scores.figures)
        (line,) = axes.plot(curve.x, curve.y)
        names.append(f"{name}: AUC {figures['auc']}")
        sensitivity, specificity = figures["sensitivity"].value, figures["specificity"].value
        if sensitivity is not None and specificity is not None:
            _ring(axes, 1 - specificity, sensitivity, line.get_color())
            at = f", {format_threshold(scores.thresholds[name])}" if scores.positive else ""
            caption = f"The ring marks the threshold from validation{at}. "
    yield _chart("ROC curve", axes, names, caption + _left_out(scores.roc))


def _precision_recall(scores: Scores) -> Iterator[Chart]:
    if not (curves := _shown(scores, scores.precision_recall)):
        return
    axes, names = _square("Recall (sensitivity)", "Precision (PPV)"), []
    for name, curve in curves.items():
        axes.plot(curve.x, curve.y, drawstyle="steps-post")
        names.append(f"{name}: AUPRC {scores.per_class.get(name, scores.figures)['auprc']}")
    caption = _left_out(scores.precision_recall)
    if scores.positive is not None:
        axes.axhline(scores.counts[scores.positive] / scores.rows, **_GUIDE)
        caption = "The dashed line is the prevalence, which guessing would reach."
    yield _chart("Precision and recall", axes, names, caption)


def _calibration(scores: Scores) -> Iterator[Chart]:
    if not (curves := _shown(scores, scores.calibration)):
        return
    axes = _square("Predicted probability", "Observed share")
    axes.plot([0, 1], [0, 1], **_GUIDE)
    for curve in curves.values():
        (line,) = axes.plot(curve.x, curve.y, marker="o", linewidth=1)
        if len(curves) == 1 and curve.low is not None and curve.high is not None:
            axes.vlines(curve.x, curve.low, curve.high, line.get_color(), linewidth=1, alpha=0.6)
    caption = "A calibrated model follows the dashed line. " + _left_out(scores.calibration)
    yield _chart("Calibration", axes, [*curves], caption)


def _kaplan_meier(scores: Scores) -> Iterator[Chart]:
    if not (groups := scores.risk_groups):
        return
    axes = _axes("Time", "Share without the event", (6.4, 3.9), (0.15, 0.32, 0.81, 0.65))
    end = max(group.time.max() for group in groups.values()) or 1
    ticks = [it for it in MaxNLocator(7, steps=[1, 2, 5, 10]).tick_values(0, end) if it <= end]
    axes.set(xlim=(0, end * 1.02), ylim=(-0.02, 1.02), xticks=ticks)
    below: dict[str, Any] = {"transform": axes.get_xaxis_transform(), "va": "center"}
    axes.text(-0.17 * end, -0.24, "At risk", weight="bold", **below)
    for at, (name, group) in enumerate(groups.items()):
        curve, colour = group.survival, COLOURS[at]
        axes.plot(curve.x, curve.y, drawstyle="steps-post")
        if curve.low is not None and curve.high is not None:
            x, low, high = (_thinned(it) for it in (curve.x, curve.low, curve.high))
            axes.fill_between(x, low, high, step="post", color=colour, alpha=0.13, linewidth=0)
        censored = _thinned(np.unique(group.time[~group.event]), 150)
        heights = curve.y[np.searchsorted(curve.x, censored, "right") - 1]
        axes.plot(censored, heights, "|", color=colour, markersize=6, markeredgewidth=0.8)
        axes.text(-0.17 * end, row := -0.32 - 0.08 * at, name, color=colour, **below)
        for tick in ticks:
            axes.text(tick, row, f"{(group.time >= tick).sum():,}", ha="center", **below)
    names = [
        f"{name}: {it.event.sum():,} of {len(it.time):,} had the event"
        for name, it in groups.items()
    ]
    caption = "Each patient counts once. Ticks are censored times, and bands are 95% intervals."
    if scores.thresholds:
        caption += " The groups are split at the median risk of validation."
    if scores.log_rank_p is not None:
        caption += f" Log-rank test: {format_p(scores.log_rank_p)}."
    yield _chart("Kaplan-Meier curves", axes, names, caption)


def _scatter(scores: Scores) -> Iterator[Chart]:
    if not (points := scores.scatter):
        return
    truth, predicted = _thinned(points.x), _thinned(points.y)
    dots: dict[str, Any] = {"alpha": 0.7 if len(truth) < 200 else 0.3, "markeredgewidth": 0}
    sample = f" {len(truth):,} of {len(points.x):,} are drawn." * (len(truth) < len(points.x))
    axes = _axes("True", "Predicted")
    axes.plot(truth, predicted, "o", **dots)
    ends = np.sort([*axes.get_xlim(), *axes.get_ylim()])[[0, -1]]
    axes.plot(ends, ends, **_GUIDE)
    axes.set(xlim=ends, ylim=ends)
    yield _chart("Predicted against true", axes, [], f"The dashed line is no error.{sample}")
    axes = _axes("Predicted", "Predicted \N{MINUS SIGN} true")
    axes.plot(predicted, predicted - truth, "o", **dots)
    axes.axhline(0, **_GUIDE)
    yield _chart("Residuals", axes, [], sample)


def _dice(scores: Scores) -> Iterator[Chart]:
    found = [(name, values) for name, values in scores.row_dice.items() if len(values)]
    if not (shown := dict(found[: len(COLOURS)])):
        return
    axes = _axes("Dice", "Number")
    axes.hist([*shown.values()], bins=20, range=(0, 1), stacked=True, edgecolor="white")
    axes.yaxis.set_major_locator(MaxNLocator(6, integer=True))
    yield _chart("Spread of Dice", axes, [*shown], "A class counts where either mask has it.")


def _shown(scores: Scores, curves: Mapping[str, Curve]) -> dict[str, Curve]:
    """Returns the curves of the commonest classes, if the truth has more than one."""
    common = sorted(scores.roc, key=lambda name: -scores.counts[name])[: len(COLOURS)]
    return {name: curve for name, curve in curves.items() if name in common}


def _left_out(curves: Mapping[str, Curve]) -> str:
    return f"The {len(COLOURS)} commonest classes are drawn." * (len(curves) > len(COLOURS))


def _thinned(values: np.ndarray, most: int = _MOST_POINTS) -> np.ndarray:
    places = np.linspace(0, len(values) - 1, min(most, len(values)))
    return np.asarray(values[places.round().astype(int)])


def _ring(axes: Axes, x: Any, y: Any, colour: Any) -> None:
    axes.plot(x, y, "o", color=colour, fillstyle="none", markersize=10, clip_on=False)


def _axes(
    x: str,
    y: str,
    inches: tuple[float, float] = (3.3, 3.1),
    box: tuple[float, float, float, float] = (0.19, 0.15, 0.77, 0.8),
) -> Axes:
    return Figure(inches).add_axes(box, xlabel=x, ylabel=y)


def _square(x: str, y: str) -> Axes:
    axes = _axes(x, y)
    axes.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))
    return axes


def _chart(title: str, axes: Axes, names: Sequence[str], caption: str) -> Chart:
    figure, file = axes.figure, io.BytesIO()
    assert isinstance(figure, Figure)
    figure.savefig(
        file, format="svg", metadata=dict.fromkeys(["Date", "Creator", "Format", "Type"])
    )
    legend = [*zip(COLOURS, names, strict=False)]
    url = data_url(file.getvalue(), "svg+xml")
    return Chart(title, url, legend, caption.strip(), figure.get_figwidth() > 4)
