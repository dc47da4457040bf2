"""The top of the page, and its small print. Both read without scripts."""

from collections.abc import Iterator
from html import escape

from snugfit.cost.timeline import Activity
from snugfit.graph.occupancy import MEMORY
from snugfit.reports import firmware
from snugfit.reports.html.text import counted, format_flops, format_seconds, group_numbers
from snugfit.reports.priced_plan import PricedPlan
from snugfit.reports.summary import basis
from snugfit.terminal import printable
from snugfit.units import format_bytes

# For a training step, and for a program on a microcontroller.
_WORDING = {
    "searchable": ("ops, modules, files", "ops and layers"),
    "timeline_title": ("The step over time", "One run over time"),
    "graph_hint": (
        "Lines are forward tensors, times are plain PyTorch's, and sizes are held at each peak.",
        "Lines are tensors, times are of whole layers, and sizes are held at each peak.",
    ),
    "groups_hint": ("tile by tile", "row by row"),
}


def headline(analysis: PricedPlan) -> dict[str, str]:
    """Returns the HTML for each of the template's places."""
    hardware = analysis.hardware
    setting = [*analysis.inputs, f"{hardware.name} ({hardware.description})"]
    if hardware.cluster:
        setting.append(f"one of {counted(hardware.cluster.size, 'device')}")
    figures = (
        f"<div><dt>{_text(name)}</dt><dd><strong>{_text(value)}</strong>{_text(detail)}</dd></div>"
        for name, value, detail in (_firmware_figures if analysis.firmware else _figures)(analysis)
    )
    notes = (_firmware_notes if analysis.firmware else _notes)(analysis)
    return {
        **{place: both[bool(analysis.firmware)] for place, both in _WORDING.items()},
        "model": _text(analysis.model),
        "setting": _text(" · ".join(setting)),
        "basis": _text((firmware.firmware_basis if analysis.firmware else basis)(analysis)),
        "figures": "".join(figures),
        "unseen": _text(_off_the_timeline(analysis)),
        "notes": "".join(f"<p>{_text(note)}</p>" for note in notes),
    }


def _text(text: str) -> str:
    return escape(printable(text))


def _figures(analysis: PricedPlan) -> Iterator[tuple[str, str, str]]:
    def spent(activity: Activity) -> float:
        return sum(s.end - s.start for s in analysis.timeline if s.activity is activity)

    planned, plain = analysis.planned_peak, analysis.plain_peak
    yield "Planned peak", format_bytes(planned), f"budget {format_bytes(analysis.budget)}"
    fits = plain <= analysis.budget
    yield "Plain peak", format_bytes(plain), "fits" if fits else f"{_times(plain, planned)} planned"
    seconds, plain_seconds = analysis.step_seconds, analysis.plain_step_seconds
    comparison = f"{_times(seconds, plain_seconds)} plain's {format_seconds(plain_seconds)}"
    yield "Step", format_seconds(seconds), comparison if plain_seconds else ""
    share = f"{spent(Activity.STALL) / seconds:.1%} of the step" if seconds else ""
    yield "Stalled", format_seconds(spent(Activity.STALL)), share
    slower = {tier: peak for tier, peak in analysis.peaks.items() if tier != MEMORY}
    held = ", ".join(f"{tier} peak {format_bytes(peak.nbytes)}" for tier, peak in slower.items())
    yield "Offloaded", format_bytes(analysis.bytes_offloaded), held or "all stays in memory"
    groups = len(group_numbers(analysis.graph))
    loops = f"{counted(groups, 'group')}, up to {counted(analysis.tiles, 'tile')}"
    cost = loops if groups else f"in {format_seconds(spent(Activity.RECOMPUTE))}"
    yield "Recomputed", counted(analysis.ops_recomputed, "op"), cost
    yield "Work", format_flops(analysis.flops), f"in {counted(len(analysis.plain.ops), 'op')}"
    if exchange := analysis.exchange:
        hidden = f"estimate; links busy for {format_seconds(exchange.traffic.seconds)}"
        yield "Exchange adds", format_seconds(analysis.exchange_seconds), hidden
        _, within, between = exchange.traffic
        for name, nbytes in ("Device to device", within), ("Host to host", between):
            if nbytes:
                yield name, format_bytes(nbytes), "estimate; sent by each in a step"
    if most := analysis.largest:
        yield f"Largest {most.what}", f"{most.size:,}", f"plain: {most.plain or 'none fits'}"


def _firmware_figures(analysis: PricedPlan) -> Iterator[tuple[str, str, str]]:
    def share(nbytes: int, size: int) -> str:
        verdict = "too much for" if nbytes > size else f"{nbytes / (size or 1):.0%} of"
        return f"{verdict} the device's {format_bytes(size)}" if size else ""

    device, exactly = analysis.hardware, firmware.exactly
    ram, flash = analysis.planned_peak, firmware.flash_bytes(analysis)
    yield "RAM", exactly(ram), share(ram, device.memory)
    if budget := firmware.stated_budget(analysis):
        yield "Budget", exactly(budget), f"{exactly(budget - ram)} to spare"
    plain = analysis.plain_peak
    yield f"RAM {firmware.PLAIN}", exactly(plain), f"{_times(plain, ram)} planned"
    yield "Flash", exactly(flash), share(flash, device.flash)
    if count := firmware.instructions(analysis):
        yield "Instructions", f"{count:,}", "estimate; not cycles"
    slowdown = _times(analysis.seconds, analysis.plain_step_seconds)
    yield "One run", format_seconds(analysis.seconds), f"estimate; {slowdown} {firmware.PLAIN}"
    groups = counted(len(group_numbers(analysis.graph)), "group")
    yield "Recomputed", counted(analysis.ops_recomputed, "op"), f"{groups} by rows"
    yield (
        "Work",
        format_flops(analysis.flops),
        f"estimate; in {counted(len(analysis.plain.ops), 'op')}",
    )


def _firmware_notes(analysis: PricedPlan) -> Iterator[str]:
    device = analysis.hardware
    yield from firmware.shortfalls(analysis)
    yield from firmware.layout_notes(analysis)
    yield firmware.NOT_COUNTED
    yield f"{firmware.PLAIN.capitalize()}, each tensor is whole and none is overwritten."
    yield f"{device.name} is a virtual device: nothing ran on it, and times are from its roofline."
    if device.sources:
        yield f"Sources: {'; '.join(device.sources)}"


def _times(value: float, base: float) -> str:
    ratio = value / base if base else 1.0
    return f"{ratio:,.{2 if ratio < 10 else 0}f}\N{MULTIPLICATION SIGN}"


def _off_the_timeline(analysis: PricedPlan) -> str:
    parts = {
        "of Python, which records the ops": analysis.recording_seconds,
        "to sum the cluster's gradients": analysis.exchange_seconds,
    }
    listed = ", and ".join(f"{format_seconds(t)} {what}" for what, t in parts.items() if t)
    return listed and f"The step also takes {listed}."


def _notes(analysis: PricedPlan) -> Iterator[str]:
    hardware = analysis.hardware
    if hardware.virtual:
        yield f"{hardware.name} is a virtual device: nothing ran on it, and these are estimates."
    yield f"The device has {format_bytes(hardware.memory)} of memory."
    kernels = "timed on it" if analysis.measured else "priced by its roofline"
    yield f"Times come from the simulator, with kernels {kernels}."
    held = analysis.peaks[MEMORY].nbytes, analysis.at_plain_peak.nbytes
    if held != (analysis.planned_peak, analysis.plain_peak):
        yield "The stated peaks include a margin, which the curves and the tables leave out."
    if cluster := hardware.cluster:
        hosts, each = counted(cluster.hosts, "host"), counted(cluster.devices_per_host, "device")
        yield f"The cluster is {hosts} of {each}, each with its own batch. This page shows one."
    if analysis.exchange and (sharded := analysis.exchange.sharded):
        _, within, between = sharded.traffic
        yield (
            f"With {', '.join(sharded.tables)} sharded by parallelize, and no id coming twice, the "
            f"exchange adds an estimated {format_seconds(sharded.exchange_seconds)}, and sends "
            f"{format_bytes(within)} from device to device and {format_bytes(between)} from host "
            "to host."
        )
    if most := analysis.largest:
        yield f"What stops a larger {most.what}: {most.limit.rstrip('.')}."
    if hardware.sources:
        yield f"Sources: {'; '.join(hardware.sources)}"
