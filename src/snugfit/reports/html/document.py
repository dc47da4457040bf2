"""Puts the template, the styles, the scripts and the data into one file."""

import json
from importlib.resources import files
from string import Template

from snugfit.reports.html.data import page_data
from snugfit.reports.html.headline import headline
from snugfit.reports.priced_plan import PricedPlan

# They are joined into one module, so each sees the names of those before it.
_SCRIPTS = (
    "format",
    "elements",
    "model",
    "search",
    "tooltips",
    "lanes",
    "curves",
    "timeline",
    "peak",
    "tree",
    "graph",
    "sweep",
    "main",
)


def page(analysis: PricedPlan) -> str:
    from plotly.offline import get_plotlyjs  # type: ignore[import-untyped]

    return Template(asset("page.html")).substitute(
        headline(analysis),
        style=asset("page.css"),
        data=script_json(page_data(analysis)),
        plotly=get_plotlyjs(),
        script="\n".join(asset(f"{name}.js") for name in _SCRIPTS),
    )


def embedded(analysis: PricedPlan) -> str:
    """Returns the page in a frame, which shares no style, id or global with a notebook."""
    # The data is full of double quotes, so single ones make the shorter attribute.
    source = page(analysis).replace("&", "&amp;").replace("'", "&#39;")
    style = "width:100%;height:860px;border:1px solid #d0d5dd;box-sizing:border-box;resize:vertical"
    return (
        f'<iframe title="snugfit report" sandbox="allow-scripts" style="{style}" '
        f"srcdoc='{source}'></iframe>"
    )


def script_json(data: object) -> str:
    """Returns JSON in which no name can end the `script` element that holds it."""
    return json.dumps(data, separators=(",", ":"), allow_nan=False).replace("<", r"\u003c")


def asset(name: str) -> str:
    return (files("snugfit.reports.html") / "assets" / name).read_text(encoding="utf-8")
