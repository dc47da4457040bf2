"""Emitted C on a Cortex-M4 in qemu: its outputs, its stack, and the instructions that it takes."""

import re
import shutil

import numpy as np
import pytest
from cortex_m import CORES, PORTABLE, run_on
from firmware import assert_same, compiled, random_inputs, reference, write_c
from product_layers import (
    RANDOM_LAYERS,
    corner_cases,
    random_conv,
    random_dense,
    random_depthwise,
)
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


def checked_runs(model, folder, way, *builds, edit=str, compiler="arm-none-eabi-gcc"):
    """For the flags of each build, its first run."""
    content, inputs = write(model), random_inputs(model, 2)
    write_c(compiled(parse(content), way), folder)
    (folder / "net.c").write_text(edit((folder / "net.c").read_text()))
    expected, found = reference(content, inputs), []
    for flags in builds:
        build = run_on("m4", folder, model, inputs, flags, compiler)
        assert_same([run.outputs for run in build.runs], expected, model, " ".join(flags))
        assert build.largest_frame <= 512
        assert 0 < build.runs[0].stack_bytes <= 1024
        found.append(build.runs[0])
    return found


@pytest.mark.parametrize("model", MODELS)
def test_the_dsp_path_takes_at_most_half_the_instructions(model, tmp_path):
    dsp, portable = checked_runs(model(), tmp_path, "least", ["-O2"], ["-O2", PORTABLE])
    assert 0 < 2 * dsp.instructions <= portable.instructions


def test_every_kind_of_layer_matches_with_few_registers_and_with_many(tmp_path):
    """-O0 keeps a frame pointer, and some platforms keep r9."""
    rng = np.random.default_rng(7)
    layers = [make(rng, dtype) for make in RANDOM_LAYERS for dtype in ("int8", "float32")]
    layers += [make(rng, "int8") for make in [random_conv, random_depthwise, random_dense] * 3]
    layers += corner_cases(rng, "int8")
    builds = ["-O0", "-ffixed-r9"], ["-Os"], ["-O2", "-mno-unaligned-access"]
    checked_runs(network(layers), tmp_path, "rows", *builds)


def test_weights_need_not_be_aligned_to_words(tmp_path):
    def misalign(source):
        shifted = (
            r"#define \1 (\1_ + 1)\nconst int16_t \1_[\2 + 1] __attribute__((aligned(4))) = {0,"
        )
        source, count = re.subn(r"static const int16_t (\w+)\[(\d+)\][^=]*= \{", shifted, source)
        assert count
        return source

    model = network(corner_cases(np.random.default_rng(8), "int8")[:8])
    checked_runs(model, tmp_path, "rows", ["-O1"], edit=misalign)


@pytest.mark.skipif(not shutil.which("clang"), reason="clang is not on PATH")
def test_clang_finds_registers_for_the_dsp_path(tmp_path):
    model = network(corner_cases(np.random.default_rng(9), "int8")[:4])
    builds = ([level, "-munaligned-access", "-ffixed-r9"] for level in ("-O0", "-O2"))
    checked_runs(model, tmp_path, "rows", *builds, compiler="clang")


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
