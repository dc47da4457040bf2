"""A placement as one HTML page that works offline."""

from collections.abc import Sequence
from html import escape
from string import Template

from snugfit.planner.placement import Block, Placement
from snugfit.reports.html.document import asset, script_json
from snugfit.terminal import printable


def buffer_map(
    title: str,
    ids: Sequence[str],
    blocks: Sequence[Block],
    placement: Placement,
    capacity: int | None,
) -> str:
    figures = {
        "Height": f"{placement.height:,} B",
        "Lower bound": f"{placement.lower_bound:,} B",
        **({} if capacity is None else {"Capacity": f"{capacity:,} B"}),
        "Optimal": placement.verdict,
        "Buffers": f"{len(blocks):,}",
    }
    rows = [
        [name, *block, at] for name, block, at in zip(ids, blocks, placement.offsets, strict=True)
    ]
    return Template(asset("buffer_map.html")).substitute(
        title=escape(printable(title)),
        figures="".join(
            f"<div><dt>{name}</dt><dd><strong>{text}</strong></dd></div>"
            for name, text in figures.items()
        ),
        style=asset("page.css"),
        data=script_json({"rows": rows, "bound": placement.lower_bound}),
        script="\n".join(asset(f"{name}.js") for name in ("format", "elements", "buffer_map")),
    )
