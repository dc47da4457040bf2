"""The figures of a set of predictions: on the terminal, and in `results.json`."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from snugfit.slides import metrics, report
from snugfit.slides.study.results.tables import PATIENTS, SLIDES, Tables
from snugfit.slides.study.runs.run import Thresholds


class Rival(NamedTuple):
    """Another run's predictions for the same slides."""

    name: str
    tables: Tables
    thresholds: Thresholds


def thresholds_of(valid: Tables) -> Thresholds:
    targets = valid[SLIDES].task.targets
    return {
        target.name: {unit: table.record(at).thresholds() for unit, table in valid.items()}
        for at, target in enumerate(targets)
    }


def results_of(
    split: str,
    tables: Tables,
    thresholds: Thresholds,
    *,
    by: Mapping[str, Sequence[str]] = {},
    rival: Rival | None = None,
    caveat: str = "",
) -> Iterator[report.Result]:
    """Yields the figures of each label, for slides and then, if they differ, for patients."""
    for at, target in enumerate(tables[SLIDES].task.targets):
        own = thresholds.get(target.name, {})
        is_alike = len(tables[SLIDES].members) == len(tables[PATIENTS].members)
        for unit in [SLIDES] if is_alike and own.get(SLIDES) == own.get(PATIENTS) else tables:
            record, fixed = tables[unit].record(at), own.get(unit)
            parts = {
                name: metrics.score_by(record, tables[unit].values(column), fixed)
                for name, column in by.items()
            }
            compared: dict[str, Any] = {}
            if rival:
                name = rival.tables[unit].task.targets[at].name
                theirs = rival.thresholds.get(name, {}).get(unit)
                found = metrics.compare(record, rival.tables[unit].record(at), fixed, theirs)
                compared = {"comparison": found, "other": rival.name}
            scores = metrics.score(record, fixed)
            yield report.Result(target.name, split, unit, scores, parts, caveat=caveat, **compared)


def describe(results: Sequence[report.Result]) -> Iterator[str]:
    for result in results:
        label = "" if result.label == "label" else f", {result.label}"
        scores = result.scores
        of = f" of {scores.patients} patients" * (scores.patients < scores.rows)
        yield f"\n{result.split}{label}: {scores.rows} {result.unit}{of}, with 95% intervals"
        yield metrics.describe(scores)
        for column, parts in result.by.items():
            for value, scores in parts.items():
                main, *_ = figures = scores.figures
                keys = [key for key in figures if key in (main, "sensitivity", "specificity")]
                told = ", ".join(f"{metrics.NAMES[key]} {figures[key]}" for key in keys)
                part = f"{column} {value!r}, {scores.rows} {result.unit}"
                yield f"  {part}: {told}"
        if result.comparison:
            yield f"against {result.other}, paired:"
            yield metrics.describe_comparison(result.comparison)
    yield from dict.fromkeys(result.caveat for result in results if result.caveat)


def as_json(results: Sequence[report.Result], thresholds: Thresholds) -> dict[str, Any]:
    """Returns the figures of one split. At the top is the first label's main one, for slides."""
    first = results[0].scores
    key, main = next(iter(first.figures.items()))
    found: dict[str, Any] = {key: main.value, f"{key}_95": [main.low, main.high]}
    found |= {SLIDES: first.rows, PATIENTS: first.patients, "labels": {}}
    for result in results:
        figures = metrics.as_json(result.scores)
        figures["thresholds"] = thresholds.get(result.label, {}).get(result.unit)
        if result.by:
            figures["by"] = metrics.as_json(result.by)
        if result.comparison:
            figures["comparison"] = metrics.as_json(result.comparison)
        units = found["labels"].setdefault(result.label, {PATIENTS: figures})
        units[result.unit] = figures
    return found
