"""The ops of a model for a microcontroller: which become C, which stream, and what blocks it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from snugfit.reports.analysis import Analysis
from snugfit.reports.columns import aligned, paragraphs
from snugfit.reports.firmware import NOT_COUNTED, exactly, flash_bytes, shortened, shortfalls, sizes


class FirmwareOp(NamedTuple):
    name: str
    layers: int  # in the file
    removed: int  # of those: folded, fused or not needed
    views: int  # which need no code
    streaming: int  # which can go row by row
    blocked: int

    @property
    def emitted(self) -> bool:
        return not self.blocked

    @property
    def streams(self) -> bool:
        return self.streaming > 0


class Refusal(NamedTuple):
    """The layers of one op that cannot be emitted for one reason."""

    op: str
    reason: str
    layers: tuple[str, ...]


@dataclass(frozen=True, kw_only=True, repr=False)
class FirmwareOpTable:
    model: str
    device: str
    ops: tuple[FirmwareOp, ...]  # by name
    blockers: tuple[Refusal, ...]
    analysis: Analysis | None  # with no budget; None if anything blocks it

    def summary(self) -> dict[str, Any]:
        """Returns what `snugfit ops --json` prints."""
        memories: Mapping[str, Any] = {"ram_bytes": None, "flash_bytes": None}
        return {
            "model": self.model,
            "device": self.device,
            **(sizes(self.analysis) if self.analysis else memories),
            "ops": [
                it._asdict() | {"emitted": it.emitted, "streams": it.streams} for it in self.ops
            ],
            "blockers": [blocker._asdict() for blocker in self.blockers],
        }

    def __repr__(self) -> str:
        head = "op", "layers", "emitted as C", "streams rows"
        rows = [(it.name, str(it.layers), _emitted(it), _streams(it)) for it in self.ops]
        parts = [f"{self.model} on {self.device}"], aligned([head, *rows], (1,)), self._verdict()
        return paragraphs(parts)

    def _verdict(self) -> list[str]:
        if it := self.analysis:
            ram, flash = exactly(it.planned_peak), exactly(flash_bytes(it))
            verdict = (
                f"Nothing blocks it. With no budget it takes {ram} of RAM and {flash} of flash."
            )
            return [verdict, NOT_COUNTED, *shortfalls(it)]
        rows = [
            (it.op, str(len(it.layers)), shortened(it.layers[0]), it.reason) for it in self.blockers
        ]
        lines = aligned([("blocker", "layers", "first", "why"), *rows], (1,))
        return [*lines, "", "Its RAM and flash are not known until nothing blocks it."]


class KnownOp(NamedTuple):
    name: str
    in_tflite_micro: str  # "built in", "custom" or "no"
    emitted: str  # "yes", "partly" or "no"
    note: str


@dataclass(frozen=True, repr=False)
class KnownOpTable:
    ops: tuple[KnownOp, ...]  # by name

    def summary(self) -> dict[str, Any]:
        """Returns what `snugfit ops --tflite --json` prints."""
        fates = [it.emitted for it in self.ops if it.in_tflite_micro == "built in"]
        counts = {fate: fates.count(fate) for fate in ("yes", "partly", "no")}
        return {"built_in": counts, "ops": [it._asdict() for it in self.ops]}

    def __repr__(self) -> str:
        counts = self.summary()["built_in"]
        verdict = (
            f"Of TFLite Micro's {sum(counts.values())} built-in ops, {counts['yes']} are emitted, "
            f"and {counts['partly']} more in part."
        )
        head = "op", "in TFLite Micro", "emitted as C", ""
        return paragraphs([aligned([head, *self.ops]), [verdict]])


def _emitted(op: FirmwareOp) -> str:
    if op.removed + op.views == op.layers:
        return "yes, with no code"
    return _share(op.layers - op.blocked, op.layers)


def _streams(op: FirmwareOp) -> str:
    kernels = op.layers - op.removed - op.views - op.blocked
    return _share(op.streaming, kernels) if kernels else "-"


def _share(part: int, whole: int) -> str:
    return "yes" if part == whole else f"{part} of {whole}" if part else "no"
