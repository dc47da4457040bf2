"""Puts the C of a program into its files."""

from collections.abc import Iterable, Iterator, Sequence

from snugfit.embedded.c.header import arena_declarator, header
from snugfit.embedded.c.library import definitions_for
from snugfit.embedded.c.source import Source
from snugfit.embedded.c.text import declarator, definition, guarded, in_section
from snugfit.embedded.program import Program
from snugfit.embedded.schedule.routine import Routine
from snugfit.version import version


def c_files(
    name: str,
    program: Program,
    separate_weights: bool = False,
    weights_section: str | None = None,
    arena_sections: Sequence[str | None] = (),
) -> dict[str, str]:
    """Returns the text of a program's C files, by their names. With a section or None for each
    part of the arena, one of them defines an arena."""
    routine = program.routine
    source = Source(name, routine)
    functions = ["\n".join(lines) for lines in source.functions]
    own = [*dict.fromkeys(call.task.kernel.definitions.strip() for call in routine.calls)]
    library = [*definitions_for("\n".join([*own, *functions])), *own]
    arrays = source.constants.arrays.items()
    weights = [definition(*item, weights_section) for item in arrays]
    lines = header(name, program.network, routine, bool(arena_sections))
    files = {f"{name}.h": file_text(["\n".join(lines)])}
    if arena_sections:
        files[f"{name}_arena.c"] = file_text(_arena(name, routine, arena_sections))
    if separate_weights:
        declared = (f"extern {declarator(*item)};" for item in arrays)
        lines = guarded(f"{name}_weights", declared, ["math.h", "stdint.h"])
        include = f'#include "{name}_weights.h"'
        files[f"{name}_weights.h"] = file_text(["\n".join(lines)])
        files[f"{name}_weights.c"] = file_text([include, *weights])
        parts = [f'#include "{name}.h"\n{include}', *library]
    else:
        parts = [f'#include "{name}.h"', *library, *(f"static {it}" for it in weights)]
    return files | {f"{name}.c": file_text([*parts, *functions])}


def _arena(name: str, routine: Routine, sections: Sequence[str | None]) -> Iterator[str]:
    yield f'#include "{name}.h"'
    if not routine.regions:
        yield f"{arena_declarator(name, routine)}{in_section(sections[0])};"
        return
    parts = [f"{name}_region{at}" if nbytes else "0" for at, nbytes in enumerate(routine.regions)]
    yield "\n".join(
        f"static uint32_t {part}[{part.upper()}_BYTES / 4]{in_section(section)};"
        for part, section in zip(parts, sections, strict=True)
        if part != "0"
    )
    yield f"{arena_declarator(name, routine)} = {{{{{', '.join(parts)}}}}};"


def notice(subject: str = "") -> str:
    """Returns the first words of each file, by which a later run knows that it may replace it."""
    return f"Written by snugfit {version()}{subject}. Emit it again; do not edit it."


def file_text(parts: Iterable[str]) -> str:
    return "\n\n".join([f"/* {notice()} */", *filter(None, parts)]) + "\n"
