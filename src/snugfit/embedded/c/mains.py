"""Programs around an emitted model."""

from collections.abc import Iterator, Sequence

from snugfit.embedded.c.files import file_text
from snugfit.embedded.c.interface import Interface
from snugfit.embedded.c.text import block, definition, type_of
from snugfit.embedded.network import Array
from snugfit.embedded.program import Program
from snugfit.embedded.schedule.routine import Port

_CLOSE = """\
/* Compilers differ in the order of sums, and in where they fuse a product into one. */
static int is_close(double found, double expected) {
  if (found == expected || (found != found && expected != expected)) return 1;
  return fabs(expected) < HUGE_VAL && fabs(found - expected) <= 1e-5 * (1 + fabs(expected));
}"""


def self_test_source(
    name: str,
    program: Program,
    inputs: Sequence[Array],
    outputs: Sequence[Array],
    *,
    has_arena: bool = False,
    has_main: bool = True,
) -> str:
    """Returns C with a function `NAME_self_test`, which runs the model on these inputs and counts
    what differs from those outputs. `has_arena` is whether NAME_arena.c defines an arena."""
    interface, runs = Interface(name, program.routine), len(outputs[0])
    ports, arena = program.routine.outputs, f"{name}_arena" if has_arena else "arena"
    parts = [
        _includes(name),
        _arena(name) * (not has_arena),
        "static long run, wrong;",
        *(f"static {definition(f'inputs{at}', it)}" for at, it in enumerate(inputs)),
        *(f"static {definition(f'expected{at}', it)}" for at, it in enumerate(outputs)),
        *(
            f"static {type_of(port.tensor.dtype)} output{at}[{port.tensor.size}];"
            for at, port in enumerate(ports)
            if port.tensor in interface.buffers
        ),
        _CLOSE * any(it.dtype.kind == "f" for it in outputs),
        *(_comparison(at, port) for at, port in enumerate(ports)),
        _receiver(ports) * interface.receives,
    ]
    body = [
        "wrong = 0;",
        *_reset(name, program, arena),
        *block(f"for (run = 0; run < {runs}; ++run)", _tested_run(interface, arena)),
        "return wrong;",
    ]
    head = f"long {name}_self_test(void)"
    parts.append("\n".join([f"{head};", *block(head, body)]))
    verdict = [
        f'if ({name}_self_test()) printf("{name}: FAILED, with %ld wrong values\\n", wrong);',
        f'else printf("{name}: passed {runs} runs\\n");',
        "return wrong != 0;",
    ]
    return file_text([*parts, "\n".join(block("int main(void)", verdict)) * has_main])


def _tested_run(interface: Interface, arena: str) -> Iterator[str]:
    name, prefix, routine = interface.name, interface.name.upper(), interface.routine
    values = {"context": "received"}  # of the arguments that are not passed under their own names
    if interface.receives:
        yield f"int32_t received[{len(routine.outputs)}] = {{0}};"
    for at, port in enumerate(routine.inputs):
        values[f"input{at}"] = given = f"inputs{at} + run * {port.tensor.size}"
        if port.rows:
            values[f"input{at}"] += f" + y * {port.tensor.size // port.rows}"
        elif port.offset is not None:
            yield f"memcpy({name}_input({arena}, {at}), {given}, {prefix}_INPUT{at}_BYTES);"

    def arguments(**others: str) -> str:
        return ", ".join([arena, *((values | others).get(it, it) for it in interface.arguments)])

    if rows := max((port.rows for port in routine.inputs), default=0):
        yield f"{name}_begin({arena});"
        pushes = [
            f"const int status = y < {rows - 1} ? {prefix}_MORE_ROWS : {prefix}_DONE;",
            f"wrong += {name}_push_row({arguments(y='y + 1')}) != {prefix}_OUT_OF_TURN;",
            f"wrong += {name}_push_row({arguments()}) != status;",
        ]
        yield from block(f"for (int32_t y = 0; y < {rows}; ++y)", pushes)
    else:
        yield f"{name}_run({arguments()});"
    for at, port in enumerate(routine.outputs):
        if port.rows:
            yield f"wrong += received[{at}] != {port.rows};"
        else:
            found = f"output{at}" if port.offset is None else f"{name}_output({arena}, {at})"
            yield f"compare{at}({found}, 0, {port.tensor.size});"


def _comparison(at: int, port: Port) -> str:
    ours = f"((const {type_of(port.tensor.dtype)} *)found)[i]"
    theirs = f"expected{at}[run * {port.tensor.size} + first + i]"
    is_float = port.tensor.dtype.startswith("float")
    differs = f"!is_close({ours}, {theirs})" if is_float else f"{ours} != {theirs}"
    loop = block("for (long i = 0; i < count; ++i)", [f"wrong += {differs};"])
    head = f"static void compare{at}(const void *found, long first, long count)"
    return "\n".join(block(head, loop))


def _receiver(ports: Sequence[Port]) -> str:
    lines = ["wrong += y != ((int32_t *)context)[output]++;"]
    for at, port in enumerate(ports):
        if port.rows:
            items = port.tensor.size // port.rows
            lines.append(f"if (output == {at}) compare{at}(row, y * {items}, {items});")
    head = "static void receive(void *context, int output, int32_t y, const void *row)"
    return "\n".join(block(head, lines))


def filter_main(name: str, program: Program, runs: int) -> str:
    """Reads the file `inputs` and writes the file `outputs`, a run at a time."""
    reads = (
        f"if (!fread({name}_input(arena, {at}), {it.nbytes}, 1, in)) return 1;"
        for at, it in enumerate(program.network.inputs)
    )
    writes = (
        f"if (!fwrite({name}_output(arena, {at}), {it.nbytes}, 1, out)) return 1;"
        for at, it in enumerate(program.network.outputs)
    )
    body = [
        'FILE *in = fopen("inputs", "rb"), *out = fopen("outputs", "wb");',
        "if (!in || !out) return 1;",
        *_reset(name, program, "arena"),
        *block(
            f"for (long run = 0; run < {runs}; ++run)", [*reads, f"{name}_run(arena);", *writes]
        ),
        "return fclose(out) != 0;",
    ]
    return file_text([_includes(name), _arena(name), "\n".join(block("int main(void)", body))])


def _includes(name: str) -> str:
    return "\n".join(
        f"#include {it}" for it in ("<math.h>", "<stdio.h>", "<string.h>", f'"{name}.h"')
    )


def _arena(name: str) -> str:
    return f"static uint32_t arena[{name.upper()}_ARENA_BYTES / 4];"


def _reset(name: str, program: Program, arena: str) -> list[str]:
    return [f"{name}_reset({arena});"] if program.routine.states else []
