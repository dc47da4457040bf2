"""The table that describes a cohort, with a column for each split."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from snugfit.slides.report.records import Member

_MOST_VALUES = 20


class Table(NamedTuple):
    splits: list[str]
    totals: dict[str, list[str]]
    columns: dict[str, list[tuple[str, list[str]]]]  # of the sheet, each with rows of its own


def cohort_table(members: Sequence[Member]) -> Table:
    by_split = defaultdict(list)
    for member in members:
        by_split[member.split].append(member)
    usual = {name: at for at, name in enumerate(("train", "valid", "test"))}
    splits = sorted(by_split, key=lambda name: usual.get(name, len(usual)))
    groups: list[Sequence[Member]] = [by_split[name] for name in splits]
    if len(splits) > 1:
        splits, groups = [*splits, "all"], [*groups, members]
    totals = {
        "Patients": [f"{len({member.patient for member in group}):,}" for group in groups],
        "Slides": [f"{len(group):,}" for group in groups],
    }
    names = dict.fromkeys(name for member in members for name in member.values)
    return Table(splits, totals, {name: _rows(name, groups) for name in names})


def _rows(column: str, groups: Sequence[Sequence[Member]]) -> list[tuple[str, list[str]]]:
    cells = ([member.values.get(column) for member in group] for group in groups)
    known = [[it for it in group if it not in (None, "") and it == it] for group in cells]
    counts: list[tuple[str, list[int]]] = []
    rows = []
    if any(isinstance(value, str | bool) for value in known[-1]):
        tallies = [Counter(map(str, group)) for group in known]
        common = sorted(name for name, _ in tallies[-1].most_common(_MOST_VALUES))
        counts += [(name, [tally.pop(name, 0) for tally in tallies]) for name in common]
        if tallies[-1]:
            counts.append((f"{len(tallies[-1]):,} others", [it.total() for it in tallies]))
    elif known[-1]:
        rows.append(("median (quartiles)", [_quartiles(np.array(group)) for group in known]))
    missing = [len(group) - len(values) for group, values in zip(groups, known, strict=True)]
    if any(missing):
        counts.append(("missing", missing))
    return rows + [
        (name, [f"{n:,} ({n / len(group):.0%})" for n, group in zip(row, groups, strict=True)])
        for name, row in counts
    ]


def _quartiles(values: np.ndarray) -> str:
    if not len(values):
        return "\N{EN DASH}"
    quartiles = np.quantile(values, [0.25, 0.5, 0.75])
    low, median, high = (f"{it:,.0f}" if abs(it) >= 1000 else f"{it:.3g}" for it in quartiles)
    return f"{median} ({low} to {high})"
