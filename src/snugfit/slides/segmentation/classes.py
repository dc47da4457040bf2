"""What the names in annotations stand for."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from snugfit.errors import InputError
from snugfit.slides.segmentation.label_image import BACKGROUND, IGNORED, Labels
from snugfit.slides.study.sheets.rows import folded, tidy

UNCLASSIFIED = "unclassified"  # the name of polygons that have none
UNANNOTATED, REGION, SKIP = "", "region", "skip"
MOST_CLASSES = 64

_LABELS = {"background": BACKGROUND, REGION: BACKGROUND, "ignore": IGNORED}
_USUAL = {UNCLASSIFIED: "foreground", UNANNOTATED: SKIP, "region*": REGION}
_COLOURS = {
    "red": (200, 0, 0),
    "green": (0, 150, 60),
    "blue": (30, 90, 255),
    "orange": (255, 170, 0),
    "cyan": (0, 190, 200),
    "purple": (150, 0, 200),
    "brown": (120, 80, 30),
    "pink": (255, 90, 180),
    "lime": (150, 200, 0),
    "navy": (0, 50, 120),
}


class ClassRules:
    """The options that say what annotations mean.

    Args:
        renamed: pairs as in `--rename NAME=CLASS`. Of two for one name, the later counts.
        unannotated: "background" or "ignore".
    """

    def __init__(self, renamed: Iterable[str], unannotated: str) -> None:
        pairs = (pair.rpartition("=") for pair in renamed)
        self.renamed: Mapping[str, str] = {folded(name): tidy(to) for name, _, to in pairs}
        self._unannotated = _LABELS[unannotated]

    def meaning(self, name: str) -> str:
        """Returns the class of a name, or "background", "ignore", "region" or "skip"."""
        key = folded(name)
        # QuPath leaves the classes that end in a star out of its measurements.
        usual = _USUAL.get(key, "ignore" if key.endswith("*") else tidy(name))
        found = self.renamed.get(key, usual)
        return folded(found) if folded(found) in (*_LABELS, SKIP) else found

    def classes(self, names: Iterable[str]) -> list[str]:
        """Returns the classes among the names, apart from the background."""
        return [it for it in map(self.meaning, names) if it not in (*_LABELS, SKIP)]

    def lookup(self, names: Sequence[str], classes: Sequence[str]) -> Labels:
        """Returns the label of each of one annotation's names: its index in `classes`, or
        `IGNORED`."""
        meanings = [folded(self.meaning(name)) for name in names]
        labels = {folded(name): at for at, name in enumerate(classes)} | _LABELS
        labels[SKIP] = IGNORED if REGION in meanings else self._unannotated
        if unknown := [name for name, it in zip(names, meanings, strict=True) if it not in labels]:
            raise InputError(
                f"it has {', '.join(map(repr, unknown))}, which training never saw. The classes "
                f"are {', '.join(map(repr, classes))}; say which it is with --rename NAME=CLASS."
            )
        return np.array([labels[it] for it in meanings], np.uint8)


def colour_name(label: int) -> str:
    return list(_COLOURS)[(label - 1) % len(_COLOURS)]


def colour_of(label: int) -> tuple[int, int, int]:
    return _COLOURS[colour_name(label)]
