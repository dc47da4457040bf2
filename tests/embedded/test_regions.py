"""An arena in several regions of RAM, and sections for the linker."""

import re
from itertools import product
from pathlib import Path

import numpy as np
import pytest
import tiny_models
from firmware import STRICT, assert_same, random_inputs, reference, run, run_all
from programs import program
from random_networks import random_network
from tflite_files import write

from snugfit import BudgetError
from snugfit.cli import main
from snugfit.embedded.pipeline import run_passes
from snugfit.embedded.program import Compiler, compile_network
from snugfit.embedded.proof import prove
from snugfit.embedded.schedule.regions import homes_of
from snugfit.embedded.tflite import parse
from snugfit.planner import PlanError
from snugfit.planner.placement import Block, peak_load


def least_sizes(compiler, regions):
    with pytest.raises(BudgetError) as refusal:
        compiler.compile(regions)
    return list(map(int, re.findall(r"(\d+) bytes for region", str(refusal.value))))


@pytest.mark.parametrize("seed", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_no_region_is_overrun_and_the_outputs_are_tflite_micros(seed, tmp_path):
    """Each region is an allocation of its own, under the address sanitiser."""
    content = write(model := random_network(seed, depth=5))
    rewritten = run_passes(parse(content))
    least = compile_network(rewritten, "min").arena_bytes
    sizes = least * 3 // 4, 0, least // 2, least // 2
    programs = [
        compile_network(rewritten, sizes),
        compile_network(rewritten, sizes, stream_input=True, stream_output=True),
    ]
    for it in programs:
        assert all(used <= size for used, size in zip(it.routine.regions, sizes, strict=True))
    assert np.count_nonzero(programs[0].routine.regions) > 1
    inputs = random_inputs(model, runs=2)
    for outputs in run_all(programs, inputs, tmp_path):
        assert_same(outputs, reference(content, inputs), model)


@pytest.mark.parametrize("seed", range(6, 10))
def test_a_region_that_is_too_small_gets_the_least_size_that_works(seed):
    compiler = Compiler(run_passes(random_network(seed, depth=4)))
    least = compiler.compile("min").arena_bytes
    sizes = least // 2 + 1, least // 4
    first, second = least_sizes(compiler, sizes)
    for enough, short in [((first, sizes[1]), (1, 0)), ((sizes[0], second), (0, 1))]:
        used = compiler.compile(enough).routine.regions
        assert all(np.less_equal(used, enough))
        with pytest.raises(BudgetError):
            compiler.compile(tuple(np.subtract(enough, short).tolist()))
    assert least_sizes(compiler, (8,)) == [least]


def test_the_first_region_is_filled_first_and_more_room_is_used_for_speed():
    compiler = Compiler(run_passes(tiny_models.resnet()))
    assert compiler.compile((10**6, 10**6)).routine.regions[1] == 0
    tight, roomy = compiler.compile((8000, 8000)), compiler.compile((17000, 17000, 17000))
    assert sum(op.flops for op in roomy.plan.graph.ops) < sum(
        op.flops for op in tight.plan.graph.ops
    )


@pytest.mark.parametrize("seed", range(30))
def test_buffers_are_shared_out_whenever_they_can_be(seed):
    rng = np.random.default_rng(seed)
    drawn = rng.integers((0, 1, 1), (5, 4, 9), (7, 3)).tolist()
    blocks = [Block(start, start + length, size) for start, length, size in drawn]
    limits = peak_load(blocks) // 2, peak_load(blocks) // 2 + 1

    def fits(homes):
        shares = ([b for at, b in enumerate(blocks) if homes[at] == k] for k in range(2))
        return all(peak_load(share) <= limit for share, limit in zip(shares, limits, strict=True))

    found = homes_of(dict(enumerate(blocks)), limits, {})
    assert fits(found) if found else not any(map(fits, product(range(2), repeat=len(blocks))))


def test_the_proof_catches_a_buffer_across_a_border():
    routine = compile_network(run_passes(tiny_models.keywords()), (4000, 4000)).routine
    border = routine.inputs[0].offset + 4
    with pytest.raises(PlanError, match="not in one region"):
        prove(routine._replace(regions=(border, routine.arena_bytes - border)))


@pytest.fixture
def emit(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("m.tflite").write_bytes(write(random_network(1, depth=3)))
    return lambda *options: main(["emit", "m.tflite", "--output", "c", "--name", "net", *options])


def sections(file):
    listed = run(".", "size", "-A", file).decode()
    return {name: int(size) for name, size in re.findall(r"^(\.\S+) +(\d+)", listed, re.MULTILINE)}


def defined(name):
    return int(re.search(rf"#define {name} (.*)", Path("c/net.h").read_text())[1])


def built():
    """Returns the sections of the self-test, which has to pass."""
    run(".", program("gcc"), *STRICT, *Path("c").glob("*.c"), "-lm", "-o", "test")
    assert run(".", "./test") == b"net: passed 3 runs\n"
    return sections("test")


def test_the_arena_and_the_weights_are_in_their_sections(emit, capsys):
    assert not emit("--self-test", "--arena-section", ".dtcm", "--weights-section", ".qspi")
    weights = int(re.search(r"flash +([\d,]+)", capsys.readouterr().out)[1].replace(",", ""))
    found = built()
    assert found[".dtcm"] == defined("NET_ARENA_BYTES")
    assert found[".qspi"] >= weights


def test_each_region_of_a_config_is_in_its_section(emit, capsys):
    assert not emit("--budget", "min")
    size = defined("NET_ARENA_BYTES") - 4
    text = f'regions = ["{size} B : .dtcm", 0, "{size:#x}:.sram2"]\nseparate_weights = true'
    Path("c.toml").write_text(f'{text}\nweights_section = ".qspi"')
    assert not emit("--self-test", "--config", "c.toml")
    found = built()
    assert [found[".dtcm"], 0, found[".sram2"]] == [defined(f"NET_REGION{k}_BYTES") for k in "012"]
    assert ".qspi" in found


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--region 40 --region 40", r"least that works is \d+ bytes for region 0, or \d+ bytes"),
        ("--region 1MiB --budget 1MiB", "only one of the two"),
        ("--region 1MiB --arena-section .a", "a section of its own"),
        ("--region 1MiB:", "cannot name a section"),
        ('--weights-section a")))x', "cannot name a section"),
        ("--region 1MiB:.a --weights-section .a", "cannot share"),
        ("--region 1MiB " * 9, "the limit is 8"),
    ],
)
def test_bad_regions_and_sections_are_explained_and_write_nothing(emit, capsys, options, message):
    assert emit(*options.split()) == 1
    assert re.search(message, capsys.readouterr().err)
    assert not Path("c").exists()
