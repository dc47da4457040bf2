"""What `snugfit emit` does with its options."""

from argparse import Namespace
from collections.abc import Iterator
from dataclasses import fields
from pathlib import Path

from snugfit.embedded.emitting import Build, build, warn_of_leftovers
from snugfit.embedded.lowering import sketch
from snugfit.embedded.program import Compiler, Program
from snugfit.embedded.replacing import check_replaceable
from snugfit.embedded.settings import EmitSettings, read_config, region_of
from snugfit.errors import InputError
from snugfit.files import write_together
from snugfit.terminal import printable


def emit(options: Namespace) -> None:
    for option, folder in {"--output": options.output, "--graphs": options.graphs}.items():
        if folder and folder.exists() and not folder.is_dir():
            raise InputError(f"{option} {folder} is a file; name a folder")
    given = {it.name: getattr(options, it.name, None) for it in fields(EmitSettings)}
    given["regions"] = options.regions and tuple(map(region_of, options.regions))
    configured = read_config(options.config) if options.config else {}
    settings = EmitSettings(
        **configured | {k: value for k, value in given.items() if value is not None}
    )
    built = build(options.model, options.name, settings)
    files = {options.output / file: content for file, content in built.files.items()}
    if options.graphs:
        graphs = _graphs(built, options.name, settings)
        files |= {options.graphs / file: text.encode() for file, text in graphs}
    check_replaceable(files, [options.model, *map(Path, settings.test_inputs)])
    write_together(files)
    warn_of_leftovers(options.output, options.name, built)
    print("\n".join(map(printable, _summary(built.program, list(files)))))


def _graphs(built: Build, name: str, settings: EmitSettings) -> Iterator[tuple[str, str]]:
    """Yields, after each pass, the plan that there would be if it were the last."""
    from snugfit.integrations.tflite import analysis_of
    from snugfit.reports.dot import dot
    from snugfit.reports.saved import to_json

    *earlier, _ = (network for _, network in built.history)
    programs = [Compiler(it, sketch(it, settings.caller_buffers)).compile() for it in earlier]
    for number, program in enumerate([*programs, built.program]):
        step, _ = built.history[number]
        analysis = analysis_of(program, f"{name} after {step}")
        yield f"{number}_{step}.json", to_json(analysis)
        yield f"{number}_{step}.dot", dot(analysis)


def _summary(program: Program, files: list[Path]) -> Iterator[str]:
    whole = f"layer by layer, it would take {program.plan.plain_peak:,}"
    yield f"RAM   {program.arena_bytes:>10,} bytes of arena; {whole}"
    for at, nbytes in enumerate(program.routine.regions):
        yield f"      {nbytes:>10,} of them in region {at}"
    for side, ports in ("input", program.routine.inputs), ("output", program.routine.outputs):
        for at, port in enumerate(ports):
            if port.rows:
                yield f"      {side} {at} streams: {port.rows:,} rows of {port.row_bytes:,} bytes"
    yield f"flash {program.weight_bytes:>10,} bytes of weights and tables, besides the code"
    if program.plan.ops_recomputed:
        plain, flops = (
            sum(op.flops for op in it.ops) for it in (program.plain, program.plan.graph)
        )
        yield f"To fit, it computes some pixels twice: an estimated {flops / plain:.2f}x the work."
    for folder in dict.fromkeys(path.parent for path in files):
        names = [path.name for path in files if path.parent == folder]
        yield f"wrote {', '.join(names) if len(names) <= 5 else f'{len(names)} files'} in {folder}"
