"""Fits the tables from which `snugfit plan` estimates a microcontroller's flash and instructions.

    python -m benchmarks.firmware_costs

Run it after a change to the kernels' C. It builds seeded random layers and short chains with
arm-none-eabi-gcc at -O2, runs them in qemu, and takes a few minutes. No real model is among them:
`benchmarks.embedded` checks the tables on those.
"""

import json
import sys
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from scipy.optimize import nnls

from snugfit.cost.hardware import Core
from snugfit.embedded import estimates
from snugfit.embedded.c.header import header
from snugfit.embedded.c.library import definitions_for, names
from snugfit.embedded.c.source import Source
from snugfit.embedded.c.text import definition
from snugfit.embedded.estimates.code import pieces_of
from snugfit.embedded.estimates.steps import turns_of
from snugfit.embedded.estimates.tally import Tally
from snugfit.embedded.program import Program

sys.path.append(str(Path(__file__).parents[1] / "tests"))

from cortex_m import call, compile_for, instructions_in, run_main
from cost_samples import samples
from more_layers import inputs_for

BATCH = 250  # programs in one image
MAIN = """
typedef void function(void *arena);
{declarations}
static function *const runs[] = {{{runs}}}, *const resets[] = {{{resets}}};
static uint32_t arena[1 << 19];

int main(void) {{
  for (uint32_t i = 0, nbytes; take(&nbytes, 4) && take(arena, nbytes); i++) {{
    if (resets[i]) resets[i](arena);
    uint32_t ticks = TICKS;
    runs[i](arena);
    ticks = TICKS - ticks;
    give(&ticks, 4);
  }}
  return 0;
}}
"""
Measured = list[tuple[Tally, int]]


def sizes_in(folder: Path) -> dict[str, int]:
    lines = map(str.split, call(folder, "arm-none-eabi-nm", "-S", "net.o").splitlines())
    return {it[3]: int(it[1], 16) for it in lines if len(it) == 4 and it[2] in "tT"}


def library_sizes(core: str, folder: Path) -> dict[str, int]:
    text = "\n\n".join(definitions_for(" ".join(names())))
    (folder / "net.c").write_text(text.replace("define SF_FUNCTION static", "define SF_FUNCTION"))
    compile_for(core, folder, ["-O2", "-Wno-error"])
    return sizes_in(folder)


def arena_of(program: Program) -> bytes:
    arena = bytearray(max(program.arena_bytes, 4))
    inputs = inputs_for(np.random.default_rng(0), program.network)
    for port, array in zip(program.routine.inputs, inputs, strict=True):
        arena[port.offset : port.offset + array.nbytes] = array.tobytes()
    return len(arena).to_bytes(4, "little") + arena


def measure(programs: Sequence[Program], core: str, folder: Path) -> tuple[list[int], Measured]:
    """Returns the instructions of each program, and the pieces and bytes of each function."""
    parts, functions = [], []
    for at, it in enumerate(programs):
        source = Source(f"net{at}", it.routine)
        parts += header(f"net{at}", it.network, it.routine)
        parts += [f"static {definition(*item)}" for item in source.constants.arrays.items()]
        functions += ["\n".join(lines) for lines in source.functions]
        parts += functions[-len(source.functions) :]
    library = definitions_for("\n".join(functions))
    (folder / "net.c").write_text("\n".join([*library, *parts, ""]))
    compile_for(core, folder, ["-O2", "-fno-ipa-icf"])
    runs = [f"net{at}_run" for at in range(len(programs))]
    resets = [f"net{at}_reset" if it.routine.states else "0" for at, it in enumerate(programs)]
    declared = f"function {', '.join(it for it in (*runs, *resets) if it != '0')};"
    main = MAIN.format(declarations=declared, runs=", ".join(runs), resets=", ".join(resets))
    ticks = run_main(core, folder, main, b"".join(map(arena_of, programs)), "net.o")
    sizes = sizes_in(folder)
    heads = (text.partition(" {\n")[0].rpartition("(")[0].split()[-1] for text in functions)
    code = [
        (pieces_of(it), sizes[head.lstrip("*")]) for it, head in zip(functions, heads, strict=True)
    ]
    return [instructions_in(core, it) for it in np.frombuffer(ticks, "u4")], code


def fitted(measured: Measured, *, is_relative: bool) -> dict[tuple[str, str], float]:
    """Returns the costs, none below 0, with the least squares of errors."""
    keys = sorted({key for tally, _ in measured for key in +tally})
    rows = np.array([[tally[key] for key in keys] for tally, _ in measured], float)
    totals = np.array([total for _, total in measured], float)
    weights = 1 / totals if is_relative else np.ones_like(totals)
    scales = np.linalg.norm(weighted := rows * weights[:, None], axis=0)
    costs = nnls(weighted / scales, totals * weights, maxiter=50 * len(keys))[0] / scales
    print(f"  {len(rows)} samples, median error {np.median(np.abs(rows @ costs / totals - 1)):.1%}")
    return dict(zip(keys, costs.tolist(), strict=True))


def write_table(name: str, sizes: dict[str, int], runs: Measured, code: Measured) -> None:
    table = defaultdict(dict, {function: {"bytes": size} for function, size in sizes.items()})
    costs = fitted(runs, is_relative=True) | fitted(code, is_relative=False)
    for (function, what), cost in costs.items():
        table[function] |= {what: float(f"{cost:.3g}")} if cost > 1e-3 else {}
    lines = (f"{json.dumps(key)}: {json.dumps(table[key])}" for key in sorted(table))
    Path(estimates.__file__).with_name(f"{name}.json").write_text(
        "{\n" + ",\n".join(lines) + "\n}\n"
    )


def main() -> None:
    programs = list(samples())
    for name in Core:
        print(name, flush=True)
        core, totals, code = name.removeprefix("cortex-"), [], []
        with tempfile.TemporaryDirectory() as folder:
            for at in range(0, len(programs), BATCH):
                instructions, functions = measure(programs[at : at + BATCH], core, Path(folder))
                totals, code = totals + instructions, code + functions
            sizes = library_sizes(core, Path(folder))
        turns = (sum(turns_of(it.routine, has_helium=name is Core.M55), Tally()) for it in programs)
        write_table(name, sizes, list(zip(turns, totals, strict=True)), code)


if __name__ == "__main__":
    main()
