"""The flash and the instructions that `plan` gives, beside those of gcc and qemu."""

import re

import pytest
from cortex_m import CORES, run_on
from firmware import random_inputs, write_c
from programs import program
from random_networks import MORE_BLOCKS, random_network
from tiny_models import keywords

from snugfit.cost.hardware import Core
from snugfit.embedded.c.library import definitions_for, names
from snugfit.embedded.estimates import costs_on
from snugfit.embedded.pipeline import run_passes
from snugfit.embedded.program import compile_network
from snugfit.integrations.tflite import analysis_of

# The tables were fitted to none of these.
MODELS = {
    "keywords in strips": lambda: (keywords(), "min"),
    "int8": lambda: (random_network(1001, "int8", 12, MORE_BLOCKS * 3), None),
    "int16": lambda: (random_network(1002, "int16", 12, MORE_BLOCKS * 3), None),
    "float32": lambda: (random_network(1003, "float32", 12, MORE_BLOCKS * 3), None),
}


@pytest.mark.parametrize("core", Core)
def test_each_function_of_the_library_is_in_the_table(core):
    library = "\n".join(definitions_for(" ".join(names())))
    functions = set(re.findall(r"^SF_FUNCTION [^(]*?(sf_\w+)\(", library, re.MULTILINE))
    assert functions - set(costs_on(core)) == set(), "run python -m benchmarks.firmware_costs"


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_flash_is_within_5_percent_and_instructions_within_15(name, tmp_path):
    program("arm-none-eabi-gcc")
    program("qemu-system-arm")
    model, budget = MODELS[name]()
    compiled = compile_network(run_passes(model), budget)
    write_c(compiled, tmp_path)
    for core in CORES if budget else ("m4", "m55"):
        build = run_on(core, tmp_path, model, random_inputs(model, 1))
        found = analysis_of(compiled, name, f"cortex-{core}").summary()
        assert found["flash_bytes"] == pytest.approx(build.flash_bytes, rel=0.05)
        assert found["instructions"] == pytest.approx(build.runs[0].instructions, rel=0.15)
