"""Makes the slides of a study agree on their channels."""

from collections import Counter
from collections.abc import Iterable, Sequence

from snugfit.errors import InputError
from snugfit.slides.formats.pyramid import Header


def commonest(headers: Iterable[Header]) -> tuple[str, ...]:
    """Returns the channels that most slides have. Colour pictures have none."""
    counts = Counter(header.labels for header in headers)
    return max(sorted(counts), key=counts.__getitem__, default=())


def matched(header: Header, labels: Sequence[str], by_name: bool = True) -> Header:
    """Returns the header with its channels in the order of `labels`, or raises if they are others.

    Without `by_name`, the user has chosen them, and only their number has to agree.
    """
    own, wanted = ([label.casefold() for label in it] for it in (header.labels, labels))
    if own == wanted or (not by_name and len(own) == len(wanted)):
        return header
    if by_name and sorted(own) == sorted(wanted) and len(set(own)) == len(own):
        return header._replace(channels=tuple(header.channels[own.index(it)] for it in wanted))
    raise InputError(
        f"{header.path}: it is read as {_told(header.labels)}, but the study's slides as "
        f"{_told(labels)}. Choose the same with --channels."
    )


def _told(labels: Sequence[str]) -> str:
    return f"the channels {', '.join(map(repr, labels))}" if labels else "a colour picture"
