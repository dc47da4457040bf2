"""Lays rows of text out in columns that are as wide as what they hold."""

from collections.abc import Collection, Iterable, Sequence

from snugfit.terminal import printable


def paragraphs(parts: Iterable[Sequence[str]]) -> str:
    """Joins groups of lines into printable text, and leaves out those that are empty."""
    return "\n\n".join("\n".join(map(printable, lines)) for lines in parts if lines)


def aligned(rows: Sequence[Sequence[str]], right: Collection[int] = ()) -> list[str]:
    """Returns the rows as aligned lines. The columns in `right` hold numbers."""
    cells = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return [
        "  ".join(
            cell.rjust(width) if at in right else cell.ljust(width)
            for at, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in cells
    ]
