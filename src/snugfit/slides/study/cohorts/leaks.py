"""Finds the slides and the patients that a model has seen, among those that are to test it."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from snugfit.slides.formats.stored import stored_bytes
from snugfit.slides.slide import Slide
from snugfit.slides.study.sheets.patients import patient_key
from snugfit.slides.study.sheets.rows import Row, folded

Record = dict[str, Any]  # of a slide: its `slide`, `patient`, `split`, `bytes` and `digests`


def record_of(row: Row, slide: Slide | None, digests: Sequence[str]) -> Record:
    """Returns what a run keeps of a slide."""
    names = "slide", "split", "patient", "mask", "mpp", "scene"
    return {
        **{name: getattr(row, name) for name in names},
        "labels": list(row.labels),
        "bytes": slide and stored_bytes(slide.header.path),
        "stated_mpp": slide and slide.header.stated_mpp,
        "digests": list(digests),
    }


def without_digests(records: Sequence[Record]) -> list[Record]:
    """Returns what all machines agree on, since a digest may differ with their decoders."""
    return [{name: it for name, it in record.items() if name != "digests"} for record in records]


def anonymous(records: Sequence[Record]) -> list[Record]:
    """Returns records that tell a slide's content and scale, and nothing of whose it is.

    They have no hash of a patient's ID either, since IDs are few enough to try them all.
    """
    names = "split", "validates_fold", "mpp", "stated_mpp", "digests"
    blank = {"slide": "", "patient": "", "bytes": None}
    kept = [blank | {name: it[name] for name in names if name in it} for it in records]
    return sorted(kept, key=repr)


def leaks(
    seen: Sequence[Record],
    rows: Sequence[Row],
    records: Sequence[Record],
    run: str,
    different_patients: bool = False,
) -> Iterator[str]:
    """Yields a problem for each of the `rows`, with its `records`, that is among those `seen`."""
    slides = {digest: it for it in seen for digest in it.get("digests", [_name_and_size(it)])}
    patients = {patient_key(it["patient"]) for it in seen if it["patient"]}
    for row, record in zip(rows, records, strict=True):
        keys = *record["digests"], _name_and_size(record)
        if same := next((slides[key] for key in keys if key in slides), None):
            named = f", as {same['slide']!r}" if same["slide"] not in ("", row.slide) else ""
            yield f"row {row.number}: {run} was trained or validated on {row.slide!r}{named}"
        elif row.patient and patient_key(row.patient) in patients and not different_patients:
            yield (
                f"row {row.number}: {run} was trained or validated on a patient {row.patient!r}. "
                "If equal IDs are other people, give --different-patients."
            )


def unchecked(seen: Sequence[Record], rows: Sequence[Row], run: str) -> Iterator[str]:
    """Yields a warning for each kind of leak that cannot be looked for."""
    if not all("digests" in it for it in seen):
        yield (
            f"{run} has no digests of its slides, so only their names and sizes were compared. "
            "`train --resume` adds them to a run's folder."
        )
    has_ids = any(it["patient"] for it in seen), any(row.patient for row in rows)
    if not all(has_ids):
        side = "the sheet" if has_ids[0] else run
        yield f"{side} has no patients' IDs, so only slides were compared with those of training"


def _name_and_size(record: Record) -> str:
    """Returns what stands for a digest in the runs of the first release."""
    return f"{folded(Path(record['slide']).name)}/{record['bytes']}"
