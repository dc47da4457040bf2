"""Reads the values of options, and adds those that all commands share."""

import argparse
import math
import os
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

from snugfit.errors import InputError
from snugfit.units import parse_bytes


def add_command(parent: Any, name: str, module: str, summary: str, usage: str | None = None) -> Any:
    """Adds a subcommand that runs the function `name` of `module`, which is imported only then."""
    parser = parent.add_parser(
        name, help=summary, description=summary, usage=usage, allow_abbrev=False
    )
    parser.set_defaults(
        command=lambda options: getattr(import_module(f"snugfit.cli.{module}"), name)(options)
    )
    return parser


def positive(text: str) -> float:
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not 0 < number < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number above 0, such as 0.5")
    return number


def whole(least: int, most: int = 10**6) -> Callable[[str], int]:
    def read(text: str) -> int:
        if not (text.strip().isdecimal() and least <= int(text) <= most):
            raise argparse.ArgumentTypeError(
                f"{text!r} is not a whole number from {least} to {most}"
            )
        return int(text)

    return read


def path(text: str) -> Path:
    """Returns a path with its tilde expanded, as a shell does not in `--html=~/report.html`."""
    return Path(os.path.expanduser(text))  # noqa: PTH111 (Path's raises for an unknown user)


def size(text: str) -> int:
    try:
        return parse_bytes(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"{text!r}: {error}") from None


def budget(text: str) -> int | str:
    if (word := text.strip().lower()) in ("auto", "min"):
        return word
    if not (nbytes := size(text)):
        raise argparse.ArgumentTypeError('it must be above zero; "min" finds the least')
    return nbytes


def add_hardware(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("memory").add_argument
    add("--budget", type=budget, default="auto", help="such as 8GiB; auto (the default) or min")
    add("--device", help="cpu, cuda or cuda:N (default: cuda if there is one)")
    add("--spill-dir", metavar="FOLDER", help="on a fast disk (default: the temporary folder)")
    add("--host-budget", type=size, metavar="SIZE", help="the most pinned RAM to use beside a GPU")
    add("--disk-budget", type=size, metavar="SIZE", help="the most disk to use; 0 for none")


def hardware_of(options: argparse.Namespace) -> dict[str, Any]:
    """Checks the options for hardware, and returns them as a Runner's arguments."""
    from snugfit.backends import accelerators
    from snugfit.engine.options import read_options
    from snugfit.runner.model_context import own_device

    try:
        device = own_device(options.device or ("cuda" if accelerators() else "cpu"))
    except RuntimeError as error:
        raise InputError(f"--device {options.device}: {error}") from None
    names = "budget", "spill_dir", "host_budget", "disk_budget"
    found = {name: getattr(options, name) for name in names}
    read_options(**found)
    return found | {"device": device}
