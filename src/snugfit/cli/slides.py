"""The options of `snugfit slides`. A command imports what it needs only when it runs."""

import argparse
from pathlib import Path
from typing import Any

from snugfit.cli.values import add_command, add_hardware, positive, whole

_PRECISIONS = {"fp32": "float32", "32": "float32", "bf16": "bfloat16"}


def add_commands(parent: Any) -> None:
    parser = parent.add_parser("slides", help="train on whole-slide images")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, summary: str) -> Any:
        return add_command(commands, name, "slide_commands", summary)

    info = command("info", "print the size and the scale of a slide")
    info.add_argument("slide", metavar="FILE", type=Path)
    info.add_argument("--json", action="store_true")
    _add_scene(info)
    _add_bits(info)

    _add_training(command("train", "train a classifier from a sheet of slides and labels"))

    predict = command("predict", "classify slides with a trained run")
    _add_inference(predict, "+", "FILE.csv")
    _add_timeout(predict)

    heatmap = command("heatmap", "draw where a class shows in a slide, and list its hot spots")
    _add_inference(heatmap, None, "FILE.png")
    heatmap.add_argument("--label", metavar="CLASS", help="default: the predicted one")


def _add_training(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "sheet", metavar="LABELS", type=Path, help=".csv or .xlsx, with the columns slide and label"
    )
    add("--output", metavar="RUN", type=Path, required=True, help="a new folder")
    again = parser.add_mutually_exclusive_group().add_argument
    again("--resume", action="store_true", help="go on with the run in RUN, if there is one")
    again("--overwrite", action="store_true", help="replace the run in RUN")
    # These have no defaults here, so that a resumed run can tell which were given.
    add("--model", metavar="TIMM_NAME", help="default: resnet18.a1_in1k")
    add("--weights", metavar="FILE", help="or none (default: timm's pretrained ones)")
    add("--mpp", type=positive, metavar="X", help="microns per pixel to train at (default: 1)")
    _add_reading(parser)
    patients = "or none (default: one with a usual name, such as patient, case_id or subject)"
    add("--patient-column", metavar="NAME", help=f"the column that names patients, {patients}")
    add("--mask", type=str.lower, choices=["tissue", "stained", "none"], help="default: tissue")
    add("--epochs", type=whole(1), metavar="N", help="default: 10")
    add("--lr", type=positive, metavar="X", help="Adam's highest learning rate (default: 2e-5)")
    slides = "slides in a step (default: 4, or one for each rank if that is more)"
    add("--accumulate", type=whole(1), metavar="N", help=slides)
    add("--patience", type=whole(1), metavar="N", help="stop after N epochs with no better AUC")
    add("--precision", type=_precision, choices=["float32", "bfloat16"], help="default: float32")
    add("--freeze", action="append", metavar="PATTERN", help="such as layer1 or 'blocks.[0-5]'")
    add("--pool", type=str.lower, choices=["max", "avg", "attention"], help="default: avg")
    add("--norm", type=str.lower, choices=["frozen", "live"], help="BatchNorm (default: frozen)")
    kinds = "of flip,turn,rotate,shift,colour,stain, or none (default: all but rotate)"
    add("--augment", type=_kinds, metavar="LIST", help=kinds)
    add("--folds", type=whole(1, 100), metavar="K", help="cross-validate; the models then vote")
    add("--seed", type=whole(0, 2**32 - 1), metavar="N", help="default: 0")
    add_hardware(parser)
    _add_timeout(parser)


def _add_inference(parser: argparse.ArgumentParser, count: Any, output: str) -> None:
    parser.add_argument("run", metavar="RUN", type=Path)
    parser.add_argument("slide", metavar="SLIDE", nargs=count)
    parser.add_argument("--output", metavar=output, type=Path, required=True)
    parser.add_argument("--mask", help="tissue, stained, none or a file (default: as in RUN)")
    _add_reading(parser)
    _add_scene(parser)
    add_hardware(parser)


def _add_timeout(parser: argparse.ArgumentParser) -> None:
    meaning = "under torchrun, how long to wait for a rank that does not answer (default: 1800)"
    parser.add_argument("--timeout", type=positive, metavar="SECONDS", help=meaning)


def _add_reading(parser: argparse.ArgumentParser) -> None:
    meaning = "the microns per pixel of files that do not say"
    parser.add_argument("--slide-mpp", type=positive, metavar="X", help=meaning)
    meaning = "the microns per pixel of all files, whatever they say"
    parser.add_argument("--override-mpp", type=positive, metavar="X", help=meaning)
    _add_bits(parser)


def _add_bits(parser: argparse.ArgumentParser) -> None:
    meaning = "the bit depth of 16-bit files that do not say, such as 12"
    parser.add_argument("--bits", type=whole(8, 16), metavar="N", help=meaning)


def _add_scene(parser: argparse.ArgumentParser) -> None:
    meaning = "which one to read, from 1, of a file that has several"
    parser.add_argument("--scene", type=whole(1), metavar="N", help=meaning)


def _precision(text: str) -> str:
    return _PRECISIONS.get(text.lower(), text.lower())


def _kinds(text: str) -> list[str]:
    words = text.lower().replace("color", "colour").replace(",", " ").split()
    return [] if words == ["none"] else words
