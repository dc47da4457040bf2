"""Emitted C beside TFLite Micro's reference kernels, here and on three cores in qemu.

    python -m benchmarks.embedded [MODEL.tflite ...]

With no files, it builds models with the layers of MLPerf Tiny's. It needs gcc, arm-none-eabi-gcc
and qemu-system-arm, and fails if any output differs from TFLite Micro's. Beside each core's flash
and instructions is the error of what `snugfit plan` says. Instructions are not cycles.
"""

import ctypes
import sys
import tempfile
import time
import timeit
from collections.abc import Callable
from pathlib import Path

from tflite_micro.python.tflite_micro import runtime

from snugfit.embedded.program import Program
from snugfit.embedded.tflite import parse
from snugfit.errors import InputError, UnsupportedError
from snugfit.integrations.tflite import analysis_of

sys.path.append(str(Path(__file__).parents[1] / "tests"))

import firmware
from cortex_m import CORES, PORTABLE, run_on
from tflite_files import write
from tiny_models import MODELS

HEADINGS = (
    *("arena B", "stack B", "host ms", "TFLM ms", "faster", "M4 portable"),
    *(it for core in CORES for it in (f"{core} flash B", "plan", "instructions", "plan")),
)


def milliseconds(function: Callable[[], object]) -> float:
    """CPU time, in the best of 30 batches of about 20 ms. Python's calls add a few microseconds."""
    count = max(1, int(0.02 / timeit.timeit(function, number=1)))
    return 1000 * min(timeit.Timer(function, timer=time.process_time).repeat(30, count)) / count


def on_host(folder: Path, program: Program, inputs: list) -> float:
    """Each run is given its inputs again, since it may overwrite them."""
    firmware.run(
        folder, "gcc", "-std=c99", "-O2", "-shared", "-fPIC", "net.c", "-lm", "-o", "net.so"
    )
    net = ctypes.CDLL(str(folder / "net.so"))
    net.net_input.restype = ctypes.c_void_p
    arena = ctypes.create_string_buffer(program.arena_bytes)
    copies = [(net.net_input(arena, at), x.tobytes(), x.nbytes) for at, x in enumerate(inputs)]

    def run() -> None:
        for copy in copies:
            ctypes.memmove(*copy)
        net.net_run(arena)

    return milliseconds(run)


def on_tflite_micro(content: bytes, inputs: list) -> float:
    oracle = runtime.Interpreter.from_bytes(content, arena_size=2**25)

    def run() -> None:
        for at, x in enumerate(inputs):
            oracle.set_input(x, at)
        oracle.invoke()

    return milliseconds(run)


def measure(content: bytes, folder: Path) -> list[str]:
    network = parse(content)
    program, inputs = firmware.compiled(network, "least"), firmware.random_inputs(network, 1)
    firmware.write_c(program, folder)
    ours, theirs = on_host(folder, program, inputs[0]), on_tflite_micro(content, inputs[0])
    builds = {core: run_on(core, folder, network, inputs) for core in CORES}
    portable = run_on("m4", folder, network, inputs, ("-O2", PORTABLE))
    for build in *builds.values(), portable:
        firmware.assert_same([build.runs[0].outputs], firmware.reference(content, inputs), network)
    stack = max(build.runs[0].stack_bytes for build in builds.values())
    cells = [f"{program.arena_bytes:,}", f"{stack:,}", f"{ours:.3f}", f"{theirs:.3f}"]
    cells += [f"{theirs / ours:.1f}x", f"{portable.runs[0].instructions:,}"]
    for core, build in builds.items():
        plan = analysis_of(program, "", f"cortex-{core}").summary()
        found = {"flash_bytes": build.flash_bytes, "instructions": build.runs[0].instructions}
        for key, count in found.items():
            cells += [f"{count:,}", f"{plan[key] / count - 1:+.1%}"]
    return cells


def main(files: list[str]) -> None:
    models = {Path(file).stem: Path(file).read_bytes() for file in files}
    models = models or {model.__name__: write(model()) for model in MODELS}
    print(" " * 24, *(f"{it:>12}" for it in HEADINGS))
    for name, content in models.items():
        with tempfile.TemporaryDirectory() as folder:
            try:
                cells = measure(content, Path(folder))
            except (InputError, UnsupportedError) as error:
                cells = [f"refused: {error}"]
        print(f"{name:24}", *(f"{it:>12}" for it in cells), flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
