"""NAME.h: what firmware sees of a model."""

from collections.abc import Iterator, Sequence

from snugfit.embedded.c.interface import Interface
from snugfit.embedded.c.text import braced, guarded, literal, remark, type_of
from snugfit.embedded.lowering import ALIGNMENT
from snugfit.embedded.network import Network, Tensor
from snugfit.embedded.schedule.routine import Port, Routine


def header(name: str, network: Network, routine: Routine, has_arena: bool = False) -> list[str]:
    """Returns the lines of NAME.h. `has_arena` is whether NAME_arena.c defines an arena."""
    prefix, interface = name.upper(), Interface(name, routine)
    lines = [
        *_arena(name, routine, has_arena),
        *_described(f"{prefix}_INPUT", network.inputs, routine.inputs),
        *_described(f"{prefix}_OUTPUT", network.outputs, routine.outputs),
        "",
    ]
    if interface.has_finders:
        lines += [
            "/* Where input or output `i` is, or NULL if there is none. They may share memory. */",
            f"void *{name}_input({interface.arena_type}arena, int i);",
            f"void *{name}_output({interface.arena_type}arena, int i);",
            "",
        ]
    if interface.receives:
        lines += [
            "/* Is given row `y` of an output that has ROWS. `row` lasts until this returns. */",
            f"typedef void (*{name}_receiver)(void *context, int output, int32_t y, "
            "const void *row);",
            "",
        ]
    lines += [*_about_a_run(interface), f"{interface.run_signature()};"]
    if routine.states:
        lines += [
            "",
            "/* Gives the state in the arena its first values. Call it before the first run. */",
            f"void {name}_reset({interface.arena_type}arena);",
        ]
    return guarded(name, lines)


def _arena(name: str, routine: Routine, has_arena: bool) -> Iterator[str]:
    prefix = name.upper()
    yield "/* All the memory that the model writes to. Use one arena for each copy that runs. */"
    yield f"#define {prefix}_ARENA_BYTES {max(routine.arena_bytes, ALIGNMENT)}"
    yield f"#define {prefix}_ARENA_ALIGNMENT {ALIGNMENT}"
    if routine.regions:
        yield from ("", "/* The arena is in these parts, each with that alignment. */")
        yield f"#define {prefix}_REGIONS {len(routine.regions)}"
        yield from (f"#define {prefix}_REGION{k}_BYTES {n}" for k, n in enumerate(routine.regions))
        yield from ("typedef struct {", f"  void *region[{prefix}_REGIONS];", f"}} {name}_regions;")
    if has_arena:
        yield from ("", f"/* An arena, which {name}_arena.c defines. */")
        yield f"extern {arena_declarator(name, routine)};"


def arena_declarator(name: str, routine: Routine) -> str:
    if routine.regions:
        return f"const {name}_regions {name}_arena"
    return f"uint32_t {name}_arena[{name.upper()}_ARENA_BYTES / 4]"


def _about_a_run(interface: Interface) -> list[str]:
    name, prefix = interface.name, interface.name.upper()
    if not interface.routine.turn:
        rule = "No buffer may overlap another, or the arena"
        if interface.has_finders:
            rule = "That uses its inputs up, so write all of them before each run"
        return [f"/* Runs the model. {rule}. */"]
    return [
        "/* Starts a frame, and gives up any that is unfinished. Call it before each row 0. */",
        f"void {name}_begin({interface.arena_type}arena);",
        "",
        f"#define {prefix}_MORE_ROWS 0 /* the row was taken, and the next is in turn */",
        f"#define {prefix}_DONE 1 /* that was the last row, and the outputs are ready */",
        f"#define {prefix}_OUT_OF_TURN (-1) /* the row was refused, and nothing has changed */",
        "",
        "/* Takes row `y` of each input that has ROWS, and computes all that it allows. The row is",
        "   not needed afterwards. Other inputs have to be there from row 0 on. */",
    ]


def _described(prefix: str, tensors: Sequence[Tensor], ports: Sequence[Port]) -> Iterator[str]:
    yield from ("", f"#define {prefix}S {len(tensors)}")
    for at, (tensor, port) in enumerate(zip(tensors, ports, strict=True)):
        facts = {
            "TYPE": type_of(tensor.dtype),
            "RANK": str(len(tensor.shape)),
            "SHAPE": braced(tensor.shape or (1,)),
            "ITEMS": str(tensor.size),
            "BYTES": str(tensor.nbytes),
        }
        if port.rows:
            facts |= {"ROWS": str(port.rows), "ROW_BYTES": str(port.row_bytes)}
        meaning = ""
        if it := tensor.quantization:
            meaning = "; an item q stands for SCALE * (q - ZERO_POINT)"
            if len(it.scales) == 1:
                facts |= {"SCALE": literal(it.scales[0]), "ZERO_POINT": f"({it.zero_points[0]})"}
            else:
                facts |= {"SCALES": braced(it.scales), "ZERO_POINTS": braced(it.zero_points)}
                facts |= {"QUANTIZED_AXIS": str(it.axis)}
        yield from ("", f"/* {remark(tensor.name)}{meaning} */")
        yield from (f"#define {prefix}{at}_{fact} {value}" for fact, value in facts.items())
