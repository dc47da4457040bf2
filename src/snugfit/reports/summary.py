"""An analysis as a few figures, for programs and for people."""

from typing import Any

from snugfit.cost.exchange import Exchange
from snugfit.cost.timeline import Activity
from snugfit.graph.occupancy import MEMORY, Peak
from snugfit.reports.columns import paragraphs
from snugfit.reports.priced_plan import UNKNOWN, PricedPlan
from snugfit.units import format_bytes

_LISTED = 10  # of each list in the JSON
_SHOWN = 3  # of the largest tensors in the table


def summary(analysis: PricedPlan) -> dict[str, Any]:
    hardware = analysis.hardware
    stalls = (span for span in analysis.timeline if span.activity is Activity.STALL)
    found = {
        "model": analysis.model,
        "inputs": list(analysis.inputs),
        "device": hardware.name,
        "devices": hardware.cluster.size if hardware.cluster else 1,
        "virtual": hardware.virtual,
        "estimate": True,
        "basis": basis(analysis),
        "fits": True,
        "budget": None if hardware.name == UNKNOWN else analysis.budget,
        "plain_peak": analysis.plain_peak,
        "planned_peak": analysis.planned_peak,
        "plain_step_seconds": analysis.plain_step_seconds if analysis.plain.ops else None,
        "step_seconds": analysis.step_seconds,
        "stalled_seconds": sum(span.end - span.start for span in stalls),
        "recording_seconds": analysis.recording_seconds,
        "exchange_seconds": analysis.exchange_seconds,
        "flops": analysis.flops if analysis.plain.ops else None,
        "bytes_offloaded": analysis.bytes_offloaded,
        "ops_recomputed": analysis.ops_recomputed,
        "tiles": analysis.tiles,
        "peaks": {tier: peak_summary(peak) for tier, peak in analysis.peaks.items()},
        "at_plain_peak": peak_summary(analysis.at_plain_peak),
    }
    if analysis.exchange:
        found["exchange"] = _exchange(analysis.exchange)
    if analysis.sweep:
        found["sweep"] = [point._asdict() for point in analysis.sweep]
    if analysis.largest:
        found["largest"] = analysis.largest._asdict()
    return found


def basis(analysis: PricedPlan) -> str:
    source = "from timed kernels" if analysis.measured else "from this device's measured roofline"
    if analysis.hardware.virtual:
        source = (
            "from a saved plan" if analysis.hardware.name == UNKNOWN else "for a virtual device"
        )
    doubts = {"could not be timed": analysis.untimed, "could only be guessed": analysis.guessed}
    notes = (f" ({n} op{'s' * (n > 1)} {why})" for why, n in doubts.items() if n)
    return f"estimates {source}{''.join(notes)}"


def _exchange(exchange: Exchange) -> dict[str, Any]:
    found = {"estimate": True, "buckets": exchange.buckets, **exchange.traffic._asdict()}
    if sharded := exchange.sharded:
        own = {"tables": list(sharded.tables), "exchange_seconds": sharded.exchange_seconds}
        return found | {"sharded": own | sharded.traffic._asdict()}
    return found


def peak_summary(peak: Peak) -> dict[str, Any]:
    tensors = [{"bytes": t.nbytes, "kind": t.kind, **t.site._asdict()} for t in peak.tensors]
    totals = {f"by_{key}": dict([*peak.by(key).items()][:_LISTED]) for key in ("module", "source")}
    return {
        "bytes": peak.nbytes,
        "by_kind": peak.by("kind"),
        **totals,
        "tensors": tensors[:_LISTED],
    }


def title(analysis: PricedPlan) -> str:
    return " on ".join(filter(None, (analysis.model, "; ".join(analysis.inputs))))


def table(analysis: PricedPlan) -> str:
    hardware, cluster = analysis.hardware, analysis.hardware.cluster
    copies = f"each of {cluster.size} x " if cluster else ""
    parts = [
        [title(analysis), f"{copies}{hardware.name} ({hardware.description}): {basis(analysis)}"],
        _columns(_totals(analysis)),
        _columns(_kinds(analysis)),
        _largest_tensors(analysis),
    ]
    if analysis.exchange:
        parts.insert(2, _links(analysis, analysis.exchange))
    if analysis.sweep:
        parts.append(_columns(_sweep(analysis)))
    if largest := analysis.largest:
        plain = f"{largest.plain:,}" if largest.plain else "none"
        size = f"largest {largest.what}: {largest.size:,} (plain PyTorch: {plain})"
        parts.append([size, f"limited by {largest.limit}"])
    return paragraphs(parts)


def _totals(analysis: PricedPlan) -> list[tuple[str, ...]]:
    slower = (peak for tier, peak in analysis.peaks.items() if tier != MEMORY)
    rows: list[tuple[str, ...]] = [
        ("", "plain", "snugfit"),
        ("peak", format_bytes(analysis.plain_peak), format_bytes(analysis.planned_peak)),
        (
            "step",
            duration(analysis.plain_step_seconds) if analysis.plain.ops else "",
            duration(analysis.step_seconds),
        ),
        *((f"{peak.tier} peak", "", format_bytes(peak.nbytes)) for peak in slower),
        ("written in a step", "", format_bytes(analysis.bytes_offloaded)),
        ("ops recomputed", "", str(analysis.ops_recomputed)),
        ("tiles", "", str(analysis.tiles)),
    ]
    if exchange := analysis.exchange_seconds:
        plain = duration(analysis.plain_exchange_seconds)
        rows.insert(3, ("  of it, exchange", plain, duration(exchange)))
    if analysis.hardware.name != UNKNOWN:
        rows.insert(1, ("budget", "", format_bytes(analysis.budget)))
    return rows


def _links(analysis: PricedPlan, exchange: Exchange) -> list[str]:
    ways, note = {"averaged": (analysis.exchange_seconds, exchange.traffic)}, []
    if sharded := exchange.sharded:
        ways["sharded"] = sharded.exchange_seconds, sharded.traffic
        note = [f"sharded, by parallelize: {', '.join(sharded.tables)}; if no id comes twice"]
    rest = analysis.step_seconds - analysis.exchange_seconds
    columns = [
        (
            *(name, duration(rest + added), duration(traffic.seconds)),
            *map(format_bytes, (traffic.within_host_bytes, traffic.between_hosts_bytes)),
        )
        for name, (added, traffic) in ways.items()
    ]
    names = "links (estimates)", "step", "busy for", "device to device", "host to host"
    return [*_columns(list(zip(names, *columns, strict=True))), *note]


def _kinds(analysis: PricedPlan) -> list[tuple[str, ...]]:
    both = analysis.at_plain_peak.by("kind"), analysis.peaks[MEMORY].by("kind")
    rows = [
        (kind, *(format_bytes(sizes[kind]) if kind in sizes else "" for sizes in both))
        for kind in {**both[0], **both[1]}
    ]
    return [("at the peak", "plain", "snugfit"), *rows]


def _largest_tensors(analysis: PricedPlan) -> list[str]:
    peak = analysis.at_plain_peak if analysis.plain.ops else analysis.peaks[MEMORY]
    tensors = peak.tensors[:_SHOWN]
    return [
        f"largest at the {'plain' if analysis.plain.ops else 'planned'} peak",
        *(
            f"{format_bytes(t.nbytes):>12}  {'  '.join(filter(None, (t.kind, *t.site)))}"
            for t in tensors
        ),
    ]


def _sweep(analysis: PricedPlan) -> list[tuple[str, ...]]:
    plain = analysis.plain_step_seconds
    rows = [
        (
            *(format_bytes(p.budget), duration(p.step_seconds)),
            f"{p.step_seconds / plain:.2f}x" if plain else "",
            *(format_bytes(p.bytes_offloaded), str(p.ops_recomputed), str(p.tiles)),
        )
        for p in analysis.sweep
    ]
    return [("budget", "step", "of plain", "written", "recomputed", "tiles"), *rows]


def _columns(rows: list[tuple[str, ...]]) -> list[str]:
    return [f"{first:<20}{''.join(f'{c:>12}' for c in cells)}".rstrip() for first, *cells in rows]


def duration(seconds: float) -> str:
    for unit, length in ("h", 3600), ("s", 1), ("ms", 1e-3):
        if seconds >= length:
            return f"{seconds / length:.{3 if seconds < 999 * length else 4}g} {unit}"
    return f"{seconds * 1e6:.3g} us"
