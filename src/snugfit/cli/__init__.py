"""The `snugfit` command."""

import argparse
import io
import os
import sys
import warnings
from collections.abc import Sequence

from snugfit.cli import emitting, packing, predicting, slides
from snugfit.cli.shapes import shielded
from snugfit.errors import BudgetError, InputError, RankError, SourceError, UnsupportedError
from snugfit.version import version

_EXPECTED = (
    *(InputError, BudgetError, SourceError, UnsupportedError, RankError),
    *(OSError, FloatingPointError),
)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("snugfit", description="Train within a hard memory budget.")
    parser.add_argument("--version", action="version", version=f"snugfit {version()}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    predicting.add_commands(commands)
    emitting.add_commands(commands)
    packing.add_commands(commands)
    slides.add_commands(commands)
    words = shielded(sys.argv[1:] if arguments is None else arguments)
    options = parser.parse_args(words)
    if isinstance(sys.stdout, io.TextIOWrapper):  # a label that cannot be shown must not end a run
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: _complain(f"warning: {message}")
            status: int = options.command(options) or 0
            sys.stdout.flush()
            return status
    except BrokenPipeError:  # as in `snugfit ops | head`; Python would complain again at its exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except _EXPECTED as error:
        # All ranks have an error that names one, and once on each machine is enough.
        if not hasattr(error, "failed_rank") or os.getenv("LOCAL_RANK", "0") == "0":
            _complain(str(error))
    except ModuleNotFoundError as error:
        extra = "[slides]" if words[0] == "slides" else "[models]" * (error.name != "torch")
        _complain(f'{error.name} is missing. In a clone of snugfit, run: pip install ".{extra}"')
    except KeyboardInterrupt:
        _complain("interrupted")
        return 130
    return 1


def _complain(text: str) -> None:
    print(f"snugfit: {text}\n", end="", file=sys.stderr)  # in one piece, among other ranks' lines
