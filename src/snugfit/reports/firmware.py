"""The analysis of a program for a microcontroller, in the terms of firmware."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from snugfit.graph import Graph, Op, Run
from snugfit.graph.occupancy import MEMORY, levels, live_ranges
from snugfit.reports.columns import aligned, paragraphs
from snugfit.reports.priced_plan import Firmware, PricedPlan
from snugfit.reports.summary import basis, duration, peak_summary, title
from snugfit.units import format_bytes

PLAIN = "layer by layer"  # what a program is compared with: whole tensors, and none in place
NOT_COUNTED = (
    "RAM is the arena, without the stack. Flash is weights and code, without the C library. Code "
    "and instructions are estimates for gcc -O2, and instructions are not cycles."
)
_LONGEST = 44  # characters of a name in a table
_SHOWN = 32  # of the stages in the table; the JSON has all


class StageSummary(NamedTuple):
    """The figures of layers that run together."""

    ops: tuple[str, ...]
    layer: str  # the name of the first
    parts: int  # the rows, or the rows of strips, that it goes through; 1 if it runs whole
    in_place: bool
    ops_recomputed: int
    ram_bytes: int
    seconds: float
    instructions: int | None  # None if the core is unknown


def stages(analysis: PricedPlan) -> list[StageSummary]:
    graph, steps = analysis.graph, analysis.steps
    held = levels(live_ranges(graph, steps), len(steps))[MEMORY]
    runs = ((graph.ops[it.op], held[at]) for at, it in enumerate(steps) if isinstance(it, Run))
    counts = iter(analysis.firmware.instructions if analysis.firmware else ())
    return [
        StageSummary(
            ops=tuple(name for name, _ in op.members) or (op.name,),
            layer=op.site.module,
            parts=op.tiles,
            in_place=_is_in_place(graph, op),
            ops_recomputed=op.replays,
            ram_bytes=nbytes,
            seconds=analysis.hardware.speeds.seconds(op),
            instructions=next(counts, None),
        )
        for op, nbytes in runs
        if op.flops  # unlike one that only gives up room
    ]


def weight_bytes(graph: Graph) -> int:
    return sum(buffer.streamed for buffer in graph.buffers if buffer.tier == "flash")


def flash_bytes(analysis: PricedPlan) -> int:
    return weight_bytes(analysis.graph) + (analysis.firmware.code_bytes if analysis.firmware else 0)


def instructions(analysis: PricedPlan) -> int | None:
    return (analysis.firmware and sum(analysis.firmware.instructions)) or None


def layout_notes(analysis: PricedPlan) -> Iterator[str]:
    """Yields a sentence for each stream, and one for an arena that is split."""
    if not (firmware := analysis.firmware):
        return
    for it in firmware.streams:
        yield f"{it.name.capitalize()} streams, in {it.rows:,} rows of {exactly(it.row_bytes)}."
    if firmware.regions:
        yield f"The arena is split into regions of {', '.join(map(exactly, firmware.regions))}."


def shortfalls(analysis: PricedPlan) -> list[str]:
    """Returns a sentence for each memory of the device that is too small."""
    device = analysis.hardware
    memories = [("RAM", analysis.planned_peak, device.memory)]
    if device.flash:  # a device file need not state it
        memories.append(("flash", flash_bytes(analysis), device.flash))
    return [
        f"It does not fit {device.name}: it needs {exactly(needed)} of {name}, and there are "
        f"{exactly(size)}."
        for name, needed, size in memories
        if needed > size
    ]


def sizes(analysis: PricedPlan) -> dict[str, Any]:
    return {
        "ram_bytes": analysis.planned_peak,
        "flash_bytes": flash_bytes(analysis),
        "weight_bytes": weight_bytes(analysis.graph),
        "instructions": instructions(analysis),
        "device_ram_bytes": analysis.hardware.memory,
        "device_flash_bytes": analysis.hardware.flash or None,
        "fits_device": not shortfalls(analysis),
    }


def stated_budget(analysis: PricedPlan) -> int | None:
    return analysis.budget if analysis.firmware and analysis.firmware.has_budget else None


def summary(analysis: PricedPlan) -> dict[str, Any]:
    firmware = analysis.firmware or Firmware((), has_budget=False)
    found = {
        "model": analysis.model,
        "inputs": list(analysis.inputs),
        "outputs": list(firmware.outputs),
        "device": analysis.hardware.name,
        "virtual": analysis.hardware.virtual,
        "estimate": True,
        "basis": firmware_basis(analysis),
        "fits": True,
        "budget": stated_budget(analysis),
        **sizes(analysis),
        "region_bytes": list(firmware.regions),
        "streams": [it._asdict() for it in firmware.streams],
        "plain_peak": analysis.plain_peak,
        "planned_peak": analysis.planned_peak,
        "plain_step_seconds": analysis.plain_step_seconds,
        "step_seconds": analysis.step_seconds,
        "flops": analysis.flops,
        "ops_recomputed": analysis.ops_recomputed,
        "stages": [stage._asdict() for stage in stages(analysis)],
        "peaks": {tier: peak_summary(peak) for tier, peak in analysis.peaks.items()},
        "at_plain_peak": peak_summary(analysis.at_plain_peak),
    }
    if analysis.sweep:
        kept = "budget", "planned_peak", "step_seconds", "ops_recomputed"
        found["sweep"] = [{key: getattr(it, key) for key in kept} for it in analysis.sweep]
    return found


def table(analysis: PricedPlan) -> str:
    device = analysis.hardware
    parts = [
        [title(analysis), f"{device.name} ({device.description}): {firmware_basis(analysis)}"],
        aligned(list(_totals(analysis)), right=(1, 2, 3)),
        _stage_lines(stages(analysis)),
        _sweep_lines(analysis),
        [*layout_notes(analysis), NOT_COUNTED, *shortfalls(analysis)],
    ]
    return paragraphs(parts)


def firmware_basis(analysis: PricedPlan) -> str:
    return f"RAM and weights are exact, and times are {basis(analysis)}"


def exactly(nbytes: int) -> str:
    return f"{nbytes:,} B"


def shortened(name: str) -> str:
    """Returns the first of the names that a converter has joined. Its end tells the most."""
    first = name.partition(";")[0]
    return first if len(first) <= _LONGEST else f"...{first[3 - _LONGEST :]}"


def _is_in_place(graph: Graph, op: Op) -> bool:
    return any(graph.buffers[buffer].overwrites is not None for buffer in op.writes)


def _totals(analysis: PricedPlan) -> Iterator[tuple[str, ...]]:
    device = analysis.hardware
    yield "", PLAIN, "snugfit", "device"
    if budget := stated_budget(analysis):
        yield "budget", "", exactly(budget), ""
    ram = exactly(analysis.plain_peak), exactly(analysis.planned_peak)
    yield "RAM", *ram, format_bytes(device.memory)
    yield "weights", *(exactly(weight_bytes(it)) for it in (analysis.plain, analysis.graph)), ""
    yield (
        "flash",
        "",
        exactly(flash_bytes(analysis)),
        format_bytes(device.flash) * bool(device.flash),
    )
    if count := instructions(analysis):
        yield "instructions", "", f"{count:,}", ""
    yield "time of a run", duration(analysis.plain_step_seconds), duration(analysis.seconds), ""
    yield "ops recomputed", "", str(analysis.ops_recomputed), ""


def _stage_lines(every: list[StageSummary]) -> list[str]:
    largest = sorted(sorted(range(len(every)), key=lambda at: -every[at].ram_bytes)[:_SHOWN])
    rows = [
        (
            *(str(at + 1), _ops_of(it := every[at]), _manner(it)),
            *(exactly(it.ram_bytes), f"{it.instructions:,}" if it.instructions else "-"),
            *(duration(it.seconds), shortened(it.layer)),
        )
        for at in largest
    ]
    head = "stage", "ops", "runs", "RAM", "instructions", "time", "from"
    lines = aligned([head, *rows], right=(0, 3, 4, 5))
    rest = len(every) - len(rows)
    return lines + [f"and {rest:,} more that take no more RAM"] * (rest > 0) if rows else []


def _ops_of(stage: StageSummary) -> str:
    first, *others = stage.ops
    return f"{first} and {len(others)} more" if len(others) > 1 else ", ".join(stage.ops)


def _manner(stage: StageSummary) -> str:
    how = "in strips" if stage.ops_recomputed else "by rows" if stage.parts > 1 else "whole"
    return f"{how}, in place" if stage.in_place else how


def _sweep_lines(analysis: PricedPlan) -> list[str]:
    plain = analysis.plain_step_seconds
    rows = [
        (
            *(exactly(it.budget), duration(it.step_seconds)),
            *(f"{it.step_seconds / plain:.2f}x" if plain else "", str(it.ops_recomputed)),
        )
        for it in analysis.sweep
    ]
    head = "budget", "time", f"of {PLAIN}", "recomputed"
    return aligned([head, *rows], right=range(4)) if rows else []
