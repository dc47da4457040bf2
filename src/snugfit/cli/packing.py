"""The options of `snugfit pack`. It imports what it needs when it runs."""

from typing import Any

from snugfit.cli.values import add_command, path, positive, size

SECONDS_TO_LOWER, SECONDS_TO_FIT = 2, 30


def add_commands(parent: Any) -> None:
    summary = "find offsets for buffers with known lifetimes, or check some"
    usage = (
        "snugfit pack PROBLEM.csv --output SOLUTION.csv [options]\n"
        "       snugfit pack [PROBLEM.csv] --check SOLUTION.csv [--capacity N] [--html FILE]"
    )
    add = add_command(parent, "pack", "packing_command", summary, usage).add_argument
    columns = "with the columns id, lower, upper and size, and perhaps alignment"
    add("problem", metavar="PROBLEM.csv", type=path, nargs="?", help=columns)
    add("--output", metavar="SOLUTION.csv", type=path, help="the same rows, each with an offset")
    add("--capacity", metavar="N", type=size, help="bytes, or such as 1MiB (default: the least)")
    limit = f"seconds of search (default: {SECONDS_TO_LOWER}, or {SECONDS_TO_FIT} with a capacity)"
    add("--time-limit", metavar="S", type=positive, help=limit)
    add("--html", metavar="FILE", type=path, help="a map of the buffers that works offline")
    checks = "check the offsets in this file, or else in the first"
    add("--check", metavar="SOLUTION.csv", type=path, nargs="?", const=True, help=checks)
