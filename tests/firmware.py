"""Builds emitted C, runs it, and compares it with TFLite Micro."""

import ctypes
import subprocess
from dataclasses import replace

import numpy as np
from programs import program
from tflite_files import random_array, write
from tflite_micro.python.tflite_micro import runtime

from snugfit.embedded.c.files import c_files
from snugfit.embedded.c.header import header
from snugfit.embedded.c.interface import Interface
from snugfit.embedded.c.library import definitions_for
from snugfit.embedded.c.source import Source
from snugfit.embedded.c.text import block, definition
from snugfit.embedded.kernel import WHOLE, Kernel, Read
from snugfit.embedded.lowering import Task, lower
from snugfit.embedded.network import Layer
from snugfit.embedded.pipeline import run_passes
from snugfit.embedded.program import assemble, compile_network, lay_out
from snugfit.embedded.schedule.rhythm import periods
from snugfit.embedded.schedule.stage import (
    Stage,
    best_overlay,
    connect,
    streamed,
    strips_of,
    timings,
)
from snugfit.embedded.tflite import parse

STRICT = "-std=c99", "-Wall", "-Wextra", "-Wpedantic", "-Werror"
SANITIZED = "-fsanitize=address,undefined", "-fno-sanitize-recover=all"
WAYS = "whole", "in place", "rows", "strips"


def assert_matches(
    network, folder, runs=3, *, inputs=None, expected=None, ways=WAYS, flags=("-O0",)
):
    """`inputs` and `expected` have a list of arrays for each run. By default the inputs are random,
    and TFLite Micro gives what is expected. Returns the outputs, in that form."""
    content = write(network)
    inputs = inputs or random_inputs(network, runs)
    expected = expected or reference(content, inputs)
    programs = [compiled(parse(content), way) for way in ways]
    found = run_all(programs, inputs, folder, flags)
    for way, outputs in zip(ways, found, strict=True):
        assert_same(outputs, expected, network, way)
    return found[0]


def random_inputs(network, runs, seed=0):
    rng = np.random.default_rng(seed)
    return [[random_array(rng, it.shape, it.dtype) for it in network.inputs] for _ in range(runs)]


def tflite_micro(content, arena_size=2**25):
    """An interpreter whose arena starts full of large numbers. It never clears its arena, so a test
    that relies on memory that it leaves unset would otherwise pass or fail by chance."""
    mallopt, m_perturb = ctypes.CDLL(None).mallopt, -6
    mallopt(m_perturb, 0x80)
    try:
        return runtime.Interpreter.from_bytes(content, arena_size=arena_size)
    finally:
        mallopt(m_perturb, 0)


def reference(content, inputs):
    """TFLite Micro's outputs, with state kept from run to run."""
    oracle, found = tflite_micro(content), []
    for arrays in inputs:
        for at, array in enumerate(arrays):
            oracle.set_input(array, at)
        oracle.invoke()
        found.append([oracle.get_output(at).copy() for at in range(len(parse(content).outputs))])
    return found


def assert_same(found, expected, network, way=""):
    makers = {tensor: layer for layer in network.layers for tensor in layer.outputs}
    for run, pair in enumerate(zip(found, expected, strict=True)):
        for at, (ours, theirs) in enumerate(zip(*pair, strict=True)):
            where = f"{way}, run {run}, output {at}: {makers.get(network.outputs[at])}"
            theirs = np.reshape(theirs, ours.shape)
            if ours.dtype.kind == "f":
                np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-5, err_msg=where)
            else:
                np.testing.assert_array_equal(ours, theirs, err_msg=where)


def compiled(network, way):
    """The "least" way is `emit`'s own. The others force each kernel, whatever it costs."""
    if way == "least":
        return compile_network(run_passes(network))
    work = lower(network)
    groups = [[task] if way == "whole" else _isolated(task) for task in work.tasks]
    work = replace(work, tasks=tuple(task for group in groups for task in group))
    stages = []
    for group in groups:
        stages += _forced(work, stages[-1].stop if stages else 0, group, way)
    return assemble(network, work, lay_out(work, stages, capacity=2**31))


def _isolated(task):
    """Between copies of its operands and of its results, which can then be rings."""
    seen = task.gathering() if task.kernel.totals else task
    before, reads = [], []
    for tensor, read in zip(task.reads, seen.kernel.reads, strict=True):
        if (read.rows and read.grid[0] > 1) or read.itemwise:
            copy = replace(tensor, data=None, initial=None)
            before.append(_copy(tensor, copy, read.grid))
            tensor = copy
        reads.append(tensor)
    writes = [it if it.is_state else replace(it) for it in task.writes]
    pairs = ((new, old) for new, old in zip(writes, task.writes, strict=True) if new is not old)
    grid = WHOLE if task.kernel.totals else task.kernel.domain
    after = [_copy(*pair, grid) for pair in pairs]
    return [*before, task._replace(reads=tuple(reads), writes=tuple(writes)), *after]


def _copy(source, target, grid):
    code = "sf_map_pixels($in0, $out0, $part, sf_keep_bytes, NULL);"
    kernel = Kernel(code, (Read.pointwise(source, grid),), (target,), grid)
    return Task(Layer("COPY", (source,), (target,)), kernel, (source,), (target,))


def _forced(work, start, group, way):
    stop = start + len(group)
    while start < stop:
        rest = work.tasks[start : start + 1 if way in ("whole", "in place") else stop]
        stage, runs = Stage(start, rest[:1]), [*connect(rest)]
        if runs and way != "whole":
            tasks, edges = runs[-1]
            stage = streamed(work, start, tasks, edges, next(timings(tasks, edges, periods(tasks))))
        if runs and way == "strips":
            stage = replace(stage, strips=strips_of(stage, edges, 3))
        if way == "in place" and stage.tasks[0].layer.op != "COPY":
            stage = replace(stage, overlay=best_overlay(work, stage))
        yield stage
        start = stage.stop


# Each part of the arena, each buffer and each pushed row has an allocation of just its size.
_HELPERS = """
static inline void *taken(size_t nbytes) {
  void *buffer = malloc(nbytes);
  if (!fread(buffer, nbytes, 1, stdin)) abort();
  return buffer;
}

static inline void *filled(size_t nbytes) { return memset(malloc(nbytes), 0x5a, nbytes); }

typedef struct { char *whole; size_t row_bytes; int32_t next; } collected;

static inline void collect(void *context, int output, int32_t y, const void *row) {
  collected *it = (collected *)context + output;
  if (y != it->next++) abort();
  memcpy(it->whole + y * it->row_bytes, row, it->row_bytes);
}
"""


def run_all(programs, inputs, folder, flags=("-O0",)):
    """For each program and each run, its outputs. They share one file, which compiles faster."""
    parts = []
    for number, it in enumerate(programs):
        name, source = f"net{number}", Source(f"net{number}", it.routine)
        parts += header(name, it.network, it.routine)
        parts += [f"static {definition(*item)}" for item in source.constants.arrays.items()]
        parts += [line for lines in source.functions for line in lines]
        parts.append(_driver(name, it, len(inputs)))
    own = dict.fromkeys(
        call.task.kernel.definitions for it in programs for call in it.routine.calls
    )
    library = [*definitions_for("\n".join([*own, *parts])), *own]
    main = " ".join(f"drive_net{number}();" for number in range(len(programs)))
    text = ["#include <stdio.h>", "#include <stdlib.h>", *library, _HELPERS, *parts]
    (folder / "all.c").write_text("\n".join([*text, f"int main(void) {{ {main} return 0; }}\n"]))
    run(folder, program("gcc"), *STRICT, *SANITIZED, *flags, "all.c", "-lm", "-o", "all")
    given = b"".join(array.tobytes() for arrays in inputs for array in arrays)
    written = memoryview(run(folder, "./all", stdin=given * len(programs)))

    def take(tensor):
        nonlocal written
        array, written = np.frombuffer(written, tensor.dtype, tensor.size), written[tensor.nbytes :]
        return array.reshape(tensor.shape)

    return [[list(map(take, it.network.outputs)) for _ in inputs] for it in programs]


def _driver(name, it, runs):
    routine = it.routine
    parts = [f"filled({n})" if n else "NULL" for n in routine.regions]
    start = f"void *arena = filled({name.upper()}_ARENA_BYTES);"
    if parts:
        start = f"{name}_regions arena = {{{{{', '.join(parts)}}}}};"
    lines = [
        start,
        f"{name}_reset(arena);" * bool(routine.states),
        *block(f"for (int run = 0; run < {runs}; ++run)", _one_run(name, routine)),
        *([f"free(arena.region[{at}]);" for at in range(len(parts))] or ["free(arena);"]),
    ]
    return "\n".join(block(f"static void drive_{name}(void)", lines))


def _one_run(name, routine):
    inputs, outputs = [*enumerate(routine.inputs)], [*enumerate(routine.outputs)]
    for at, (tensor, offset, _) in inputs:
        yield f"void *input{at} = taken({tensor.nbytes});"
        if offset is not None:
            yield f"memcpy({name}_input(arena, {at}), input{at}, {tensor.nbytes});"
    yield from (f"void *output{at} = filled({port.tensor.nbytes});" for at, port in outputs)
    places = (f"{{output{at}, {it.rows and it.row_bytes}, 0}}" for at, it in outputs)
    yield f"collected context[] = {{{', '.join(places)}}};"
    yield "(void)context;"
    pushed = [(at, port) for at, port in inputs if port.rows]
    values = {"receive": "collect"} | {f"input{at}": f"row{at}" for at, _ in pushed}
    names = Interface(name, routine).arguments
    arguments = ", ".join(["arena", *(values.get(it, it) for it in names)])
    if pushed:
        rows, push = pushed[0][1].rows, []
        for at, port in pushed:
            n = port.row_bytes
            push.append(f"void *row{at} = memcpy(malloc({n}), (char *)input{at} + y * {n}, {n});")
        push.append(f"if ({name}_push_row({arguments}) != (y == {rows - 1})) abort();")
        push += [f"free(row{at});" for at, _ in pushed]
        yield f"{name}_begin(arena);"
        yield from block(f"for (int32_t y = 0; y < {rows}; ++y)", push)
    else:
        yield f"{name}_run({arguments});"
    for at, (tensor, offset, _) in outputs:
        place = f"output{at}" if offset is None else f"{name}_output(arena, {at})"
        yield f"fwrite({place}, {tensor.nbytes}, 1, stdout);"
    yield from (f"free(input{at});" for at, _ in inputs)
    yield from (f"free(output{at});" for at, _ in outputs)


def write_c(compiled_program, folder, name="net"):
    for file, text in c_files(name, compiled_program).items():
        (folder / file).write_text(text)


def run(folder, *command, stdin=b""):
    done = subprocess.run(list(map(str, command)), cwd=folder, input=stdin, capture_output=True)
    assert done.returncode == 0, (done.stdout[-1000:] + done.stderr[:4000]).decode(errors="replace")
    return done.stdout
