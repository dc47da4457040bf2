"""`snugfit plan` and `snugfit ops` for a `.tflite` file. Neither imports torch."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from snugfit.cost import Chip, Hardware
from snugfit.cost.catalog import virtual
from snugfit.cost.hardware import Core
from snugfit.embedded.estimates import estimate
from snugfit.embedded.kernel import Kernel
from snugfit.embedded.lowering import kernel_or_reason
from snugfit.embedded.network import Network
from snugfit.embedded.pipeline import run_passes, with_outputs
from snugfit.embedded.program import Compiler, Program
from snugfit.embedded.settings import EmitSettings, FilePath, budget_of, read_config, region_of
from snugfit.embedded.tflite import read
from snugfit.errors import InputError
from snugfit.graph import Graph
from snugfit.reports import Analysis, Firmware, Point
from snugfit.reports.firmware_ops import FirmwareOp, FirmwareOpTable, Refusal
from snugfit.reports.priced_plan import Stream

__all__ = ["analysis_of", "ops", "plan"]

_DEVICE = "cortex-m4"
_POINTS = 8  # of a sweep, besides the plan that was asked for and the one for no budget


def plan(
    path: FilePath,
    *,
    budget: int | str | None = None,
    device: FilePath = _DEVICE,
    sweep: bool = False,
    config: FilePath | None = None,
    stream_input: bool | None = None,
    stream_output: bool | None = None,
    regions: Sequence[int | str] = (),
) -> Analysis:
    """Returns the program that `snugfit emit` makes of a model, with its RAM, its flash, its
    instructions and its time.

    Args:
        budget: of the arena: bytes, text such as "32KiB", "auto" for the device's RAM, or "min".
            With none, the arena is the least that needs no recomputation.
        device: a microcontroller's preset, or a device file.
        sweep: adds plans for a range of budgets.
        config: a TOML file of `emit`'s settings.
        stream_input, stream_output, regions: as for `emit`. They override the config.
    """
    hardware, settings = _microcontroller(device), _settings(config)
    given: dict[str, Any] = {
        "budget": _limit(budget, hardware),
        "stream_input": stream_input,
        "stream_output": stream_output,
        "regions": tuple(map(region_of, regions)) or None,
    }
    settings = replace(settings, **{key: it for key, it in given.items() if it is not None})
    compiler, limit = Compiler.of(_rewritten(read(path), settings), settings), settings.limit
    stated = sum(limit) if isinstance(limit, tuple) else limit if isinstance(limit, int) else None
    analysis = analysis_of(compiler.compile(limit), Path(path).stem, hardware, stated)
    return replace(analysis, sweep=_sweep(compiler, analysis)) if sweep else analysis


def ops(
    path: FilePath, *, device: FilePath = _DEVICE, config: FilePath | None = None
) -> FirmwareOpTable:
    """Returns which ops of a model become C and stream rows, and all that blocks it."""
    hardware, name, stored = _microcontroller(device), Path(path).stem, read(path)
    network = _rewritten(stored, settings := _settings(config))
    fates: dict[str, Counter[str]] = defaultdict(Counter)
    refused: dict[tuple[str, str], list[str]] = defaultdict(list)
    for layer in network.layers:
        kernel = kernel_or_reason(layer)
        fates[layer.op][_fate(kernel)] += 1
        if isinstance(kernel, str):
            refused[layer.op, kernel].append(layer.name)
    rows = (
        FirmwareOp(op, n, n - (it := fates[op]).total(), it["view"], it["streams"], it["blocked"])
        for op, n in sorted(Counter(layer.op for layer in stored.layers).items())
    )
    program = None if refused else Compiler.of(network, settings).compile()
    return FirmwareOpTable(
        model=name,
        device=hardware.name,
        ops=tuple(rows),
        blockers=tuple(Refusal(*key, tuple(layers)) for key, layers in refused.items()),
        analysis=analysis_of(program, name, hardware) if program else None,
    )


def analysis_of(
    program: Program, name: str, device: Hardware | FilePath = _DEVICE, budget: int | None = None
) -> Analysis:
    """Prices a program on a device, so that it can be printed, drawn and saved."""
    hardware = device if isinstance(device, Hardware) else _microcontroller(device)

    def timed(graph: Graph) -> Graph:
        priced = (op._replace(seconds=hardware.speeds.seconds(op)) for op in graph.ops)
        return graph._replace(ops=tuple(priced))

    graph, network = timed(program.plan.graph), program.network
    seconds = sum(map(hardware.speeds.seconds, graph.ops), 0.0)
    return Analysis(
        **vars(replace(program.plan, graph=graph, seconds=seconds)),
        model=name,
        inputs=tuple(tensor.layout for tensor in network.inputs),
        hardware=hardware,
        budget=budget or program.arena_bytes,
        plain=timed(program.plain),
        firmware=_firmware(program, hardware, has_budget=budget is not None),
    )


def _firmware(program: Program, hardware: Hardware, *, has_budget: bool) -> Firmware:
    routine = program.routine
    flash, instructions = estimate(routine, hardware.core or Core.M4)
    ports = (
        (f"{side} {at}", port)
        for side, ports in (("input", routine.inputs), ("output", routine.outputs))
        for at, port in enumerate(ports)
    )
    return Firmware(
        outputs=tuple(tensor.layout for tensor in program.network.outputs),
        has_budget=has_budget,
        code_bytes=max(flash - program.weight_bytes, 0),
        instructions=instructions if hardware.core else (),
        regions=routine.regions,
        streams=tuple(Stream(name, it.rows, it.row_bytes) for name, it in ports if it.rows),
    )


def _settings(config: FilePath | None) -> EmitSettings:
    return EmitSettings(**read_config(Path(config))) if config else EmitSettings()


def _rewritten(network: Network, settings: EmitSettings) -> Network:
    return run_passes(with_outputs(network, settings.outputs), settings.passes)


def _microcontroller(device: FilePath) -> Hardware:
    is_real = str(device).strip().lower().partition(":")[0] in ("cpu", "cuda")
    if is_real or (hardware := virtual(device)).chip is not Chip.MCU:
        raise InputError(
            f"{device} is not a microcontroller. For a .tflite model, name {', '.join(Core)} "
            'or a device file with chip = "mcu"'
        )
    return hardware


def _limit(budget: int | str | None, hardware: Hardware) -> int | str | None:
    if str(budget).strip().lower() == "auto":
        return hardware.memory
    try:
        return None if budget is None else budget_of(budget)
    except ValueError as error:
        raise InputError(f"budget={budget!r}: {error}") from None


def _sweep(compiler: Compiler, asked: Analysis) -> tuple[Point, ...]:
    """Returns the distinct plans from the least arena to one in which each layer runs whole."""
    programs = [compiler.compile("min"), compiler.compile()]
    least = programs[0].arena_bytes
    ratio = (asked.plain_peak / least) ** (1 / (_POINTS - 1)) if least < asked.plain_peak else 1
    budgets = {round(least * ratio**step) for step in range(1, _POINTS)} - {least}
    programs += map(compiler.compile, sorted(budgets))
    found = [analysis_of(program, asked.model, asked.hardware) for program in programs]
    by_arena = {it.planned_peak: it for it in (*found, asked)}
    return tuple(
        Point(it.budget, it.planned_peak, it.seconds, 0, it.ops_recomputed, it.tiles)
        for it in sorted(by_arena.values(), key=lambda it: it.budget)
    )


def _fate(kernel: Kernel | str) -> str:
    if isinstance(kernel, str):
        return "blocked"
    if kernel.is_view:
        return "view"
    return (
        "streams" if kernel.domain[0] > 1 or (kernel.totals and kernel.totals.grid[0] > 1) else ""
    )
