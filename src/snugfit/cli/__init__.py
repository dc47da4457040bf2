"""The `snugfit` command."""

import argparse
import io
import sys
import warnings
from collections.abc import Sequence
from importlib.metadata import version

from snugfit.cli import slides
from snugfit.errors import BudgetError, InputError, SourceError, UnsupportedError

_EXPECTED = InputError, BudgetError, SourceError, UnsupportedError, OSError, FloatingPointError


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("snugfit", description="Train within a hard memory budget.")
    parser.add_argument("--version", action="version", version=f"snugfit {version('snugfit')}")
    slides.add_commands(parser.add_subparsers(required=True, metavar="COMMAND"))
    options = parser.parse_args(arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):  # a label that cannot be shown must not end a run
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: _complain(f"warning: {message}")
            return options.command(options) or 0
    except _EXPECTED as error:
        _complain(str(error))
    except ModuleNotFoundError as error:
        _complain(f'{error.name} is missing. In a clone of snugfit, run: pip install ".[slides]"')
    except KeyboardInterrupt:
        _complain("interrupted")
        return 130
    return 1


def _complain(text: str) -> None:
    print(f"snugfit: {text}", file=sys.stderr)
