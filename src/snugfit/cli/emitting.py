"""The options of `snugfit emit`. It imports what it needs when it runs."""

import argparse
from typing import Any

from snugfit.cli.values import add_command, path, size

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
    add = parser.add_argument_group("files").add_argument
    for option, text in _SWITCHES.items():
        add(option, action=argparse.BooleanOptionalAction, help=text)
    given = "an IDX or .npy file for each input (default: random ones)"
    add("--test-inputs", metavar="FILE", type=path, nargs="+", help=given)
    add("--graphs", metavar="DIR", type=path, help="save and draw the graph after each pass")


def _budget(text: str) -> int | str:
    return "min" if text.strip().lower() == "min" else size(text)
