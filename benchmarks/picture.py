"""Draws the points that `rivals` measured."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from matplotlib.figure import Figure


def draw(results: Mapping[str, Sequence[tuple[str, float, float]]], file: Path) -> None:
    figure = Figure((4.5 * len(results) + 2, 3.8), layout="constrained")
    row = figure.subplots(1, len(results), squeeze=False)[0]
    for axes, (name, points) in zip(row, results.items(), strict=True):
        ways = sorted({way for way, _, _ in points}, reverse=True)
        for way, marker in zip(ways, "Do^vsPX", strict=False):
            curve = sorted((mib / 1024, seconds) for other, mib, seconds in points if other == way)
            style = "-" if len(curve) > 1 else ""
            axes.plot(*zip(*curve, strict=True), marker=marker, linestyle=style, label=way)
        axes.set(title=name, xlabel="measured peak memory (GiB)", ylabel="seconds a step")
        axes.set(xlim=0, ylim=(0, 1.1 * max(seconds for _, _, seconds in points)))
        axes.grid(alpha=0.3)
    figure.legend(*row[0].get_legend_handles_labels(), loc="outside right upper", frameon=False)
    figure.savefig(file, metadata={"Date": None} if file.suffix == ".svg" else None)
