"""A table of ops: where each runs, what can be done with it, and what blocks a model."""

from collections import Counter
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, NamedTuple

from snugfit.reports.columns import aligned, paragraphs
from snugfit.units import format_bytes

_SHOWN = 20  # of the blockers in the table; the JSON has all


class Reason(StrEnum):
    NO_RULE = "no rule"
    DECLINED = "its rule declines this call"
    HIDDEN_STATE = "may keep state of its own"
    OPAQUE = "opaque op"
    DATA = "branch on data"
    CUSTOM_FUNCTION = "custom autograd.Function"
    UNSEEN_BACKWARD = "backward pass that cannot be recorded ahead"
    NO_KERNEL = "no kernel for this device"


class OpRow(NamedTuple):
    name: str
    devices: tuple[str, ...]  # those that torch has a kernel for
    tiled: bool  # whether it has a rule; that may still decline a call
    recomputed: bool
    emitted: bool  # as C
    rule: str = ""  # how it is cut
    forward: int = 0  # calls in a model's step
    backward: int = 0


class Blocker(NamedTuple):
    """The calls of one op in one place."""

    op: str
    blocks: tuple[str, ...]  # of "tiling", "recomputation", "prediction" and "running"
    reason: Reason
    module: str
    source: str
    bytes: int  # that the largest call reads and writes
    calls: int = 1


@dataclass(frozen=True, kw_only=True, repr=False)
class OpTable:
    ops: tuple[OpRow, ...]  # by name
    model: str | None = None  # None for the table of all known ops
    device: str | None = None
    blockers: tuple[Blocker, ...] = ()  # the largest first
    complete: bool = True  # whether the whole step was seen
    notes: tuple[str, ...] = ()

    def summary(self) -> dict[str, Any]:
        """Returns what `snugfit ops --json` prints."""
        ops = [row._asdict() for row in self.ops]
        if self.model is None:
            ops = [{k: v for k, v in op.items() if k not in ("forward", "backward")} for op in ops]
            return {"device": self.device, "ops": ops, "notes": self.notes}
        return {
            "model": self.model,
            "device": self.device,
            "complete": self.complete,
            "ops": ops,
            "blockers": [blocker._asdict() for blocker in self.blockers],
            "notes": self.notes,
        }

    def __repr__(self) -> str:
        parts = [self._op_lines(), self._blocker_lines(), list(self.notes)]
        if self.model is not None:
            parts.insert(0, [f"{self.model} on {self.device}"])
        return paragraphs(parts)

    def _op_lines(self) -> list[str]:
        counted = () if self.model is None else ("forward", "backward")
        rows = [
            (
                row.name,
                *(str(getattr(row, name) or "") for name in counted),
                " ".join(row.devices) or "-",
                *("yes" if can else "no" for can in (row.tiled, row.recomputed, row.emitted)),
            )
            for row in self.ops
        ]
        head = "op", *counted, "devices", "tiled", "recomputed", "emitted as C"
        return aligned([head, *rows], right=range(1, 1 + len(counted)))

    def _blocker_lines(self) -> list[str]:
        if self.model is None:
            return []
        if not self.blockers:
            return ["Nothing blocks tiling or recomputation."]
        # The layers of a deep model repeat one line of its code.
        calls, largest = Counter[Any](), dict[Any, Blocker]()
        for blocker in self.blockers:
            key = blocker.op, blocker.reason, blocker.source
            calls[key] += blocker.calls
            largest.setdefault(key, blocker)
        rows = [
            (
                it.op,
                str(calls[key]),
                format_bytes(it.bytes),
                ", ".join(it.blocks),
                it.reason,
                it.module or "-",
                it.source,
            )
            for key, it in largest.items()
        ]
        head = "blocker", "calls", "largest", "blocks", "why", "layer", "source"
        lines = aligned([head, *rows[:_SHOWN]], right=(1, 2))
        return lines + [f"and {len(rows) - _SHOWN} smaller ones"] * (len(rows) > _SHOWN)
