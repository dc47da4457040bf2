"""Prints the table of rules for docs/tiling.md."""

from collections import defaultdict

from snugfit.capture.rules.table import POINTWISE, RULES


def as_markdown() -> str:
    names: dict[str, list[str]] = defaultdict(list)
    for name in sorted(RULES, key=lambda name: (name != POINTWISE, name.strip("_"))):
        names[RULES[name].summary].append(name if name == POINTWISE else f"`{name}`")
    rows = (f"| {', '.join(ops)} | {summary} |" for summary, ops in names.items())
    return "\n".join(["| ops, by their names in ATen | how they are cut |", "|---|---|", *rows])


if __name__ == "__main__":
    print(as_markdown())
