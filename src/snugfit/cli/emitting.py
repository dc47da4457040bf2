"""The options of `snugfit emit`. It imports what it needs when it runs."""

import argparse
from typing import Any

from snugfit.cli.values import add_command, path, size

_STREAMS = {
    "--stream-input": "the caller pushes the input row by row, so that it is never whole in RAM",
    "--stream-output": "outputs leave row by row, through a function of the caller's",
}
_SWITCHES = {
    "--caller-buffers": "NAME_run takes the inputs and outputs, which are then not in the arena",
    "--separate-weights": "put the weights in NAME_weights.c",
    "--self-test": "write NAME_test.c, a main that checks the outputs on the target",
    "--idx-weights": "write the weights as IDX files",
    "--idx-vectors": "write test inputs and their outputs as IDX files",
}


def add_commands(parent: Any) -> None:
    summary = "write a .tflite model as C for a microcontroller, in the least RAM"
    usage = "snugfit emit MODEL.tflite --output DIR --name NAME [options]"
    parser = add_command(parent, "emit", "emitting_command", summary, usage)
    add = parser.add_argument
    add("model", metavar="MODEL.tflite", type=path)
    add("--output", metavar="DIR", type=path, required=True, help="the folder for the files")
    add("--name", required=True, help="of the files, and what their functions start with")
    fastest = "the fastest code whose arena fits, such as 32KiB; or min (default: the least arena "
    add("--budget", type=_budget, help=f"{fastest}that computes nothing twice)")
    tensors = "tensors to return in place of the model's own, by name or by number"
    add("--outputs", metavar="TENSOR", action="extend", nargs="+", help=tensors)
    add("--config", metavar="FILE.toml", type=path, help="passes, plugins and these options")
    add = add_memory_options(parser).add_argument
    add("--arena-section", metavar="SECTION", help="define an arena in this section of the linker")
    add("--weights-section", metavar="SECTION", help="put the weights in this section")
    add = parser.add_argument_group("files").add_argument
    kinds = ["cmake", "zephyr", "arduino"]
    add("--package", type=str.lower, choices=kinds, help="add what that build system needs")
    for option, text in _SWITCHES.items():
        add(option, action=argparse.BooleanOptionalAction, help=text)
    given = "an IDX or .npy file for each input (default: random ones)"
    add("--test-inputs", metavar="FILE", type=path, nargs="+", help=given)
    add("--graphs", metavar="DIR", type=path, help="save and draw the graph after each pass")


def add_memory_options(parser: argparse.ArgumentParser, title: str = "memory") -> Any:
    """Adds the options that `plan` shares, and returns their group."""
    group = parser.add_argument_group(title)
    for option, text in _STREAMS.items():
        group.add_argument(option, action=argparse.BooleanOptionalAction, help=text)
    group.add_argument(
        "--region",
        dest="regions",
        metavar="SIZE[:SECTION]",
        action="append",
        type=_region,
        help="a region of RAM for a part of the arena, such as 64KiB:.dtcm; one for each",
    )
    return group


def _region(text: str) -> str:
    size(text.partition(":")[0])
    return text


def _budget(text: str) -> int | str:
    return "min" if text.strip().lower() == "min" else size(text)
