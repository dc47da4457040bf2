"""Emitted C on a Cortex-M4 and M55 in qemu: its outputs, its memory and its instructions."""

import re
import shutil

import numpy as np
import pytest
from cortex_m import CORES, GCC, PORTABLE, call, run_on
from firmware import assert_same, compiled, random_inputs, reference, write_c
from product_layers import RANDOM_LAYERS, corner_cases, other_weights, widened
from programs import program
from tflite_files import network, tensor, write
from tiny_models import MODELS

from snugfit.embedded.network import Layer
from snugfit.embedded.tflite import parse

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _programs():
    program("arm-none-eabi-gcc")
    program("qemu-system-arm")


# Copies each array that a layer names to just before a forbidden page, for the time of one call.
GUARD = """
void forbid(const void *page);
static const void *guarded(int slot, const void *array, size_t nbytes) {
  static uint8_t pages[3][1 << 17] __attribute__((aligned(4096)));
  static const void *held[3];
  uint8_t *const end = pages[slot] + sizeof pages[slot] - 4096;
  if (!held[slot]) forbid(end);
  if (held[slot] != array) memcpy(end - nbytes, held[slot] = array, nbytes);
  return end - nbytes;
}
"""


def with_guarded_constants(source):
    def guarded(match):
        slot = ["weights", "bias", "factors"].index(match[1])
        return f"guarded({slot}, {match[0]}, sizeof {match[0]})"

    source, count = re.subn(r"net_layer\d+\w*_(weights|bias|factors)(?=[,)])", guarded, source)
    assert count
    return source.replace("#include <string.h>", f"#include <string.h>{GUARD}", 1)


def checked_runs(model, folder, way, *builds, edit=str, compiler=GCC):
    """A build is a core and its flags. Returns the first run of each."""
    inputs = random_inputs(model, 2)
    write_c(compiled(parse(write(model)), way), folder)
    (folder / "net.c").write_text(edit((folder / "net.c").read_text()))
    expected, found = reference(write(widened(model)), inputs), []
    for core, *flags in map(str.split, builds):
        build = run_on(core, folder, model, inputs, flags, compiler)
        assert_same([run.outputs for run in build.runs], expected, model, f"{core} {flags}")
        assert build.largest_frame <= 512
        assert 0 < build.runs[0].stack_bytes <= (2048 if "-O0" in flags else 1280)
        found.append(build.runs[0])
    return found


def every_kind_of_layer(seed, dtype, repeats=2):
    rng = np.random.default_rng(seed)
    layers = [make(rng, dtype) for make in RANDOM_LAYERS * repeats]
    layers += [*corner_cases(rng, dtype), *other_weights(rng, dtype)]
    return network([it for it in layers if (it.op, dtype) != ("REDUCE_MAX", "int16")])


# The instructions of CMSIS-NN for MLPerf Tiny's models, on a Cortex-M4 and on a Cortex-M55.
CMSIS_NN = (
    (7_841_284, 1_781_089),
    (24_711_407, 6_424_022),
    (29_872_219, 4_808_273),
    (579_466, 147_078),
)


@pytest.mark.parametrize(("model", "theirs"), list(zip(MODELS, CMSIS_NN, strict=True)))
def test_models_take_fewer_instructions_than_with_cmsis_nn(model, theirs, tmp_path):
    m4, m55 = checked_runs(model(), tmp_path, "least", "m4 -O2", "m55 -O2")
    assert 0 < m4.instructions <= 0.7 * theirs[0]
    assert 0 < m55.instructions <= theirs[1]


@pytest.mark.parametrize("dtype", ["int8", "int16"])
def test_every_kind_of_layer_matches_with_few_registers_and_with_many(dtype, tmp_path):
    """-O0 keeps a frame pointer, and some platforms keep r9."""
    builds = "m4 -O0 -ffixed-r9", "m55 -O0 -ffixed-r9", "m4 -O2 -mno-unaligned-access", "m55 -O2"
    checked_runs(every_kind_of_layer(7, dtype), tmp_path, "rows", *builds)


@pytest.mark.parametrize("dtype", ["int8", "int16"])
def test_no_layer_reads_past_its_constants(dtype, tmp_path):
    model, builds = every_kind_of_layer(8, dtype), ("m4 -Os", "m55 -Os")
    checked_runs(model, tmp_path, "whole", *builds, edit=with_guarded_constants)


def test_floats_match_and_so_does_plain_c(tmp_path):
    rng = np.random.default_rng(7)
    model = network([make(rng, dtype) for make in RANDOM_LAYERS for dtype in ("int8", "float32")])
    checked_runs(model, tmp_path, "rows", "m4 -O2", f"m55 -O2 {PORTABLE}")


def test_weights_need_not_be_aligned_to_words(tmp_path):
    def misalign(source):
        shifted = (
            r"#define \1 (\1_ + 1)\nconst int16_t \1_[\2 + 1] __attribute__((aligned(4))) = {0,"
        )
        source, count = re.subn(r"static const int16_t (\w+)\[(\d+)\][^=]*= \{", shifted, source)
        assert count
        return source

    model = network(corner_cases(np.random.default_rng(8), "int8")[:8])
    checked_runs(model, tmp_path, "rows", "m4 -O1", edit=misalign)


@pytest.mark.skipif(not shutil.which("clang"), reason="clang is not on PATH")
@pytest.mark.parametrize("dtype", ["int8", pytest.param("int16", marks=pytest.mark.slowest)])
def test_clang_finds_registers_and_gives_no_warning(dtype, tmp_path):
    levels = "m4 -O0", "m55 -O0", "m4 -O1", "m55 -O2"
    builds = (f"{it} -munaligned-access -ffixed-r9" for it in levels)
    checked_runs(every_kind_of_layer(9, dtype, 1), tmp_path, "whole", *builds, compiler="clang")


@pytest.mark.parametrize("core", ["m4", "m55"])
def test_it_is_also_cpp(core, tmp_path):
    rng = np.random.default_rng(10)
    layers = [make(rng, dtype) for make in RANDOM_LAYERS * 2 for dtype in ("int8", "int16")]
    write_c(compiled(network(layers), "whole"), tmp_path)
    strict = "-x", "c++", "-std=c++11", "-Wall", "-Wextra", "-Wpedantic", "-Werror"
    call(tmp_path, GCC, *CORES[core].flags, *strict, "-fsyntax-only", "net.c")


def run_with(core, folder, statement):
    """Runs a tiny model twice, with one more statement in `net_run`."""
    model = network([Layer("RELU", (tensor([1]),), (tensor([1]),))])
    write_c(compiled(model, "whole"), folder)
    source = (folder / "net.c").read_text()
    start = source.index("{", source.index("void net_run(")) + 1
    (folder / "net.c").write_text(source[:start] + statement + source[start:])
    return run_on(core, folder, model, random_inputs(model, 2)).runs[0]


@pytest.mark.parametrize("core", CORES)
def test_instructions_are_counted_exactly(core, tmp_path):
    idle = (f'__asm__ volatile(".rept {count}\\nnop\\n.endr");' for count in (1, 10001))
    few, many = (run_with(core, tmp_path, it).instructions for it in idle)
    assert many - few == 10000


@pytest.mark.parametrize("core", CORES)
@pytest.mark.parametrize("offset", ["-1", "NET_ARENA_BYTES"])
def test_a_read_next_to_the_arena_is_noticed(core, offset, tmp_path):
    with pytest.raises(AssertionError, match="qemu-system-arm failed"):
        run_with(core, tmp_path, f"(void)((volatile uint8_t *)memory)[{offset}];")
