"""Inputs that are pushed row by row, and outputs that leave in the same way."""

import json
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import tiny_models
from cortex_m import CORES, GCC, compile_for, run_main
from firmware import SANITIZED, STRICT, assert_same, random_inputs, reference, run, run_all, write_c
from product_layers import activations, conv, dense, reduction
from programs import program
from random_networks import add, like, random_network, reshape
from tflite_files import constant, network, state, tensor, write

from snugfit.cli import main
from snugfit.embedded import Layer
from snugfit.embedded.pipeline import run_passes
from snugfit.embedded.program import compile_network
from snugfit.embedded.proof import prove
from snugfit.embedded.schedule.routine import Loop
from snugfit.embedded.tflite import parse
from snugfit.errors import UnsupportedError
from snugfit.planner import PlanError

BOTH = {"stream_input": True, "stream_output": True}
RNG = np.random.default_rng(0)


def streamed(model, budget=None, **options):
    return compile_network(run_passes(parse(write(model))), budget, **options)


def assert_right(model, programs, folder):
    inputs = random_inputs(model, runs=2)
    expected = reference(write(model), inputs)
    for outputs in run_all(programs, inputs, folder):
        assert_same(outputs, expected, model)


def denoiser(rows=24):
    """Its input is read again at the very end."""
    x = activations(RNG, (1, rows, 10, 2), "int8", zero=0)
    wide = conv(RNG, x, 8, (3, 3), zero=0, gain=3)
    back = conv(RNG, *wide.outputs, 2, (3, 3), zero=0, gain=3)
    return network([wide, back, add(RNG, x, *back.outputs)])


@pytest.mark.parametrize("seed", [1, 2, *(pytest.param(n, marks=pytest.mark.slow) for n in (5, 9))])
def test_random_networks_give_tflite_micros_outputs(seed, tmp_path):
    model = random_network(seed, depth=5)
    programs = [
        streamed(model, **BOTH),
        streamed(model, "min", stream_input=True, caller_buffers=True),
        streamed(model, 10**5, stream_output=True),
    ]
    assert_right(model, programs, tmp_path)


def test_the_arena_does_not_grow_with_the_rows(tmp_path):
    short, tall = denoiser(), denoiser(rows=2400)
    programs = [streamed(short, **BOTH), streamed(short, 10**6, **BOTH)]
    assert streamed(tall, **BOTH).arena_bytes == programs[0].arena_bytes
    assert streamed(tall, 10**6, stream_input=True).arena_bytes < 10**6
    assert_right(short, programs, tmp_path)


def test_inputs_with_as_many_rows_stream_together_and_others_stay_whole(tmp_path):
    left, right, late = (tensor((1, 12, 5, 3)) for _ in range(3))
    gains = dense(RNG, tensor((1, 4)), 3)
    both = add(RNG, left, right)
    scaled = add(RNG, *both.outputs, *gains.outputs, op="MUL")
    mean = reduction(RNG, "MEAN", *scaled.outputs, [1, 2], keep=True)
    layers = [both, gains, scaled, mean, add(RNG, late, *mean.outputs)]
    model = network(layers, inputs=[gains.inputs[0], left, right, late])
    programs = [streamed(model, stream_input=True), streamed(model, caller_buffers=True, **BOTH)]
    assert [port.rows for port in programs[0].routine.inputs] == [0, 12, 12, 0]
    assert_right(model, programs, tmp_path)


def test_branches_are_reordered_so_that_all_readers_take_each_row(tmp_path):
    x, layers = tensor((1, 12, 5, 3)), []
    for _ in range(2):
        layers.append(conv(RNG, x, 4, (3, 3)))
        layers.append(reduction(RNG, "MEAN", *layers[-1].outputs, [1, 2]))
        layers.append(dense(RNG, *layers[-1].outputs, 2))
    model = network(layers)
    assert_right(model, [compile_network(model, stream_input=True)], tmp_path)


def test_a_flat_input_has_the_rows_of_its_reshape_and_state_lasts(tmp_path):
    frames = reshape(tensor((1, 60)), (1, 15, 4, 1))
    wide = conv(RNG, *frames.outputs, 3, (3, 2))
    mean = reduction(RNG, "MEAN", *wide.outputs, [1, 2])
    total = state((1, 3), initial=np.ones((1, 3)))
    read = Layer("READ_VARIABLE", (total,), (tensor((1, 3)),))
    summed = add(RNG, *read.outputs, *mean.outputs)
    layers = [read, frames, wide, mean, summed, Layer("ASSIGN_VARIABLE", summed.outputs, (total,))]
    model = network(layers, outputs=summed.outputs)
    compiled = streamed(model, stream_input=True)
    assert compiled.routine.inputs[0].rows == 15
    assert_right(model, [compiled], tmp_path)


def test_transposes_that_cancel_do_not_keep_a_signal_from_streaming(tmp_path):
    """PyTorch's converter writes these for a `Conv1d` whose input has its channels last."""

    def transpose(x, axes):
        return Layer("TRANSPOSE", (x, constant(axes)), (like(x, np.take(x.shape, axes)),))

    def model(shape, axes):
        first = transpose(tensor((1, 6, 6)), [0, 2, 1])
        image = reshape(*first.outputs, shape)
        back = transpose(*image.outputs, axes)
        return network([first, image, back, conv(RNG, *back.outputs, 2, (1, 3))])

    signal = model((1, 6, 1, 6), [0, 2, 3, 1])
    assert_right(signal, [streamed(signal, stream_input=True)], tmp_path)
    for other in model((1, 6, 1, 6), [0, 2, 1, 3]), model((1, 4, 1, 9), [0, 2, 3, 1]):
        assert [it.op for it in run_passes(other).layers] == [it.op for it in other.layers]


def _refused():
    x = tensor((1, 6, 6, 2), name="x")
    mean = reduction(RNG, "MEAN", x, [1, 2], keep=True)
    late = Layer("SUB", (x, *mean.outputs), (like(x, x.shape, "centred"),))
    yield [mean, late], None, "'x' cannot be streamed: SUB at 'centred' needs it whole"
    turned = Layer("TRANSPOSE", (x, constant([0, 2, 1, 3])), (like(x, x.shape, "turned"),))
    yield [turned], None, "TRANSPOSE at 'turned' needs it whole"
    clipped = Layer("RELU", (x,), (like(x, x.shape),))
    later = replace(turned, inputs=(*clipped.outputs, turned.inputs[1]))
    yield [clipped, later], None, "TRANSPOSE at 'turned' needs it whole"
    yield [conv(RNG, x, 2, (7, 1))], None, "CONV_2D at '.*' needs it whole"
    yield [dense(RNG, tensor((1, 8)), 2)], None, "FULLY_CONNECTED at '.*' needs it whole"
    yield [mean], [x, *mean.outputs], "it is an output too"
    chain = [Layer("RELU", (x,), (like(x, x.shape),))]
    for _ in range(50):
        chain.append(Layer("RELU", chain[-1].outputs, (like(x, x.shape),)))
    yield [*chain, add(RNG, x, *chain[-1].outputs)], None, "ADD .* at most 48 layers"


@pytest.mark.parametrize(("layers", "outputs", "message"), [*_refused()])
def test_a_model_that_cannot_stream_is_refused_with_the_layer(layers, outputs, message):
    with pytest.raises(UnsupportedError, match=message):
        compile_network(run_passes(network(layers, outputs=outputs)), stream_input=True)


def test_a_refusal_writes_nothing(tmp_path, capsys):
    (model := tmp_path / "m.tflite").write_bytes(write(network([dense(RNG, tensor((1, 8)), 2)])))
    for option, message in ("--stream-input", "needs it whole"), ("--stream-output", "no output"):
        assert main(["emit", str(model), "--output", str(tmp_path / "c"), "--name", "n", option])
        assert message in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == [model]


OUT_OF_TURN = r"""
#include <assert.h>
#include <stdlib.h>
#include <string.h>
#include "net.h"

static void *arena;
static char row[NET_INPUT0_ROW_BYTES], before[NET_ARENA_BYTES];
static int received;

static void receive(void *context, int output, int32_t y, const void *made) {
  (void)context, (void)output, (void)made;
  assert(y == received++);
  for (int32_t again = 0; again < NET_INPUT0_ROWS; ++again) {
    assert(net_push_row(arena, again, row, receive, NULL) == NET_OUT_OF_TURN);
  }
}

static void refuses_all_but(int32_t turn) {
  const int32_t far[] = {INT32_MIN, -0x736e0000, -1, NET_INPUT0_ROWS, INT32_MAX};
  memcpy(before, arena, sizeof before);
  for (int32_t i = -5; i < NET_INPUT0_ROWS; ++i) {
    const int32_t y = i < 0 ? far[i + 5] : i;
    assert(y == turn || net_push_row(arena, y, row, receive, NULL) == NET_OUT_OF_TURN);
  }
  assert(!memcmp(before, arena, sizeof before));
}

int main(void) {
  arena = calloc(1, NET_ARENA_BYTES);
  refuses_all_but(-2);
  for (int32_t rows = NET_INPUT0_ROWS - 5; rows <= NET_INPUT0_ROWS; rows += 5) {
    net_begin(arena);
    received = 0;
    for (int32_t y = 0; y < rows; ++y) {
      refuses_all_but(y);
      const int status = net_push_row(arena, y, row, receive, NULL);
      assert(status == (y == NET_INPUT0_ROWS - 1 ? NET_DONE : NET_MORE_ROWS));
    }
  }
  assert(received == NET_OUTPUT0_ROWS && !net_input(arena, 0) && !net_output(arena, 0));
  refuses_all_but(-2);
  free(arena);
  return 0;
}
"""


def test_rows_out_of_turn_get_an_error_and_change_nothing(tmp_path):
    """Before a frame, within one, after one that was given up, after the last, and from within."""
    write_c(streamed(denoiser(), **BOTH), tmp_path)
    (tmp_path / "main.c").write_text(OUT_OF_TURN)
    run(tmp_path, program("gcc"), *STRICT, *SANITIZED, "main.c", "net.c", "-lm", "-o", "main")
    run(tmp_path, "./main")


def _with_call(routine, op, change):
    def changed(loop):
        return Loop(tuple(change(it) if it.task.layer.op == op else it for it in loop.calls))

    return routine._replace(steps=tuple(map(changed, routine.steps)))


def _shorter(call):
    return call._replace(beat=call.beat._replace(rows=call.beat.rows - 1))


def _twice(routine):
    return routine._replace(steps=routine.steps * 2)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda it: _with_call(it, "INPUT", _shorter), "does not find"),
        (lambda it: _with_call(it, "OUTPUT", _shorter), "do not cross once each"),
        (_twice, "do not cross once each"),
        (lambda it: _with_call(it, "INPUT", lambda c: c._replace(beat=None)), "more than the row"),
        (lambda it: it._replace(turn=it.turn._replace(offset=it.turn.offset ^ 4)), "find|inside"),
    ],
)
def test_the_proof_catches_damaged_streams(damage, message):
    with pytest.raises(PlanError, match=message):
        prove(damage(streamed(denoiser(), **BOTH).routine))


def test_the_self_test_checks_each_row_that_leaves(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "m.tflite").write_bytes(write(denoiser()))
    options = "--stream-input", "--stream-output", "--self-test"
    assert main(["emit", "m.tflite", "--output", ".", "--name", "net", *options]) == 0
    assert "input 0 streams: 24 rows of 20 bytes" in capsys.readouterr().out
    build = program("g++"), "-std=c++11", *STRICT[1:], "net.c", "net_test.c", "-o", "test"
    run(".", *build)
    assert run(".", "./test") == b"net: passed 3 runs\n"
    source = tmp_path / "net.c"
    source.write_text(source.read_text().replace("sf_read(&in0, row, 0)", "sf_read(&in0, 0, 1)"))
    run(".", *build)
    with pytest.raises(AssertionError, match="net: FAILED"):
        run(".", "./test")


def test_plan_gives_the_arena_of_the_manuals_example(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("m.tflite").write_bytes(write(denoiser()))
    Path("c.toml").write_text("stream_input = true")

    def planned(*options):
        capsys.readouterr()
        assert main(["plan", "m.tflite", "--json", *options]) == 0
        return json.loads(capsys.readouterr().out)["ram_bytes"]

    assert main(["emit", "m.tflite", "--output", ".", "--name", "net", "--config", "c.toml"]) == 0
    emitted = int(re.search(r"NET_ARENA_BYTES (\d+)", Path("net.h").read_text())[1])
    assert planned("--stream-input") == planned("--config", "c.toml") == emitted
    assert planned("--config", "c.toml", "--no-stream-input") == planned() != emitted
    assert main(["plan", "timm:resnet18", "--stream-input"]) == 1
    manual = (Path(__file__).parents[2] / "docs/firmware.md").read_text()
    Path("example.c").write_text(re.search(r"```c\n(.*?)```", manual, re.DOTALL)[1])
    run(".", program("gcc"), *STRICT, "-c", "example.c")


# Gives the outputs, and then the bytes of stack that were touched.
CAMERA = """
#include "net.h"

enum { PAINTED = 1024 };
static uint32_t arena[NET_ARENA_BYTES / 4];
static uint8_t row[NET_INPUT0_ROW_BYTES];

int main(void) {
  volatile uint32_t *stack;
  uint32_t depth = PAINTED;
  __asm__ volatile("mov %0, sp" : "=r"(stack));
  for (int i = 1; i <= PAINTED; i++) stack[-i] = 0xDEADBEEF;
  net_begin(arena);
  for (int32_t y = 0; take(row, sizeof row); y++) {
    if (net_push_row(arena, y, row) == NET_DONE) give(net_output(arena, 0), NET_OUTPUT0_BYTES);
  }
  while (stack[-(int)depth] == 0xDEADBEEF) depth--;
  depth *= 4;
  give(&depth, sizeof depth);
  return 0;
}
"""


@pytest.mark.slow
@pytest.mark.parametrize("core", CORES)
def test_wake_words_take_16_kib_with_the_stack_and_a_row(core, tmp_path):
    program(GCC), program("qemu-system-arm")
    model = tiny_models.wake_words()
    write_c(compiled := streamed(model, stream_input=True), tmp_path)
    compile_for(core, tmp_path)
    inputs = random_inputs(model, runs=1)
    written = run_main(core, tmp_path, CAMERA, inputs[0][0].tobytes(), "net.o")
    assert written[:-4] == reference(write(model), inputs)[0][0].tobytes()
    stack, row = int.from_bytes(written[-4:], "little"), compiled.routine.inputs[0].row_bytes
    assert compiled.arena_bytes + stack + row <= 16 * 1024
