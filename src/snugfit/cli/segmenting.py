"""The options of `snugfit slides segment`."""

import argparse
from typing import Any

from snugfit.cli.slide_options import (
    add_augment,
    add_precision,
    add_reading,
    add_scene,
    add_timeout,
)
from snugfit.cli.values import add_command, add_hardware, path, positive, whole

_RUN = "a run's folder, or an exported file"
_SHEET = ".csv or .xlsx, with the columns slide and annotation"


def add_commands(parent: Any) -> None:
    parser = parent.add_parser("segment", help="give each pixel of a slide a class")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, summary: str) -> Any:
        return add_command(commands, name, "segmenting_commands", summary)

    _add_training(command("train", "train from QuPath's GeoJSON, ASAP's XML or mask pictures"))

    predict = command("predict", "write each slide's classes as an OME-TIFF and as GeoJSON")
    predict.add_argument("run", metavar="RUN", type=path, help=_RUN)
    predict.add_argument("slide", metavar="SLIDE", type=path, nargs="+")
    predict.add_argument("--output", metavar="FOLDER", type=path, required=True)
    predict.add_argument("--overwrite", action="store_true", help="replace earlier results")
    predict.add_argument("--mask", help="tissue, stained, none or a file (default: as in RUN)")
    add_scene(predict)
    _add_job(predict)

    _add_evaluation(command("evaluate", "score a run on a cohort that it has not seen"))

    export = command("export", "write a run as one file, with no patient's ID, name or path")
    export.add_argument("run", metavar="RUN", type=path)
    export.add_argument("--output", metavar="FILE.safetensors", type=path, required=True)


def _add_training(parser: Any) -> None:
    add = parser.add_argument
    add("sheet", metavar="SHEET", type=path, help=_SHEET)
    add("--output", metavar="RUN", type=path, required=True, help="a new folder")
    again = parser.add_mutually_exclusive_group().add_argument
    again("--resume", action="store_true", help="go on with the run in RUN, if there is one")
    again("--overwrite", action="store_true", help="replace the run in RUN")
    # The others have no defaults here, so that a resumed run can tell which were given.
    _add_cohort(parser, "tissue")
    add = parser.add_argument_group("model").add_argument
    add("--model", metavar="NAME", help="a convolutional one of timm's (default: resnet18.a1_in1k)")
    add("--weights", metavar="FILE", help="or none (default: the pretrained ones)")
    add("--stride", type=int, choices=[8, 16, 32], help="of its coarsest map (default: 16)")
    add("--mpp", type=positive, metavar="X", help="microns per pixel to work at (default: 1)")
    training = parser.add_argument_group("training")
    add, meaning = training.add_argument, "the most pixels on a side, or whole (default: 2048)"
    add("--region", type=_region, metavar="N", help=f"of what a step sees: {meaning}")
    add("--epochs", type=whole(1), metavar="N", help="default: 10")
    add("--lr", type=positive, metavar="X", help="the decoder's highest rate (default: 3e-3)")
    add("--accumulate", type=whole(1), metavar="N", help="regions in a step (default: one a rank)")
    add("--patience", type=whole(1), metavar="N", help="stop after N epochs that are not the best")
    add("--freeze", action="append", metavar="PATTERN", help="of the encoder, such as layer1")
    add("--seed", type=whole(0, 2**32 - 1), metavar="N", help="default: 0")
    add_augment(training)
    add_precision(training)
    _add_job(parser)


def _add_evaluation(parser: Any) -> None:
    add = parser.add_argument
    add("run", metavar="RUN", type=path, help=_RUN)
    add("sheet", metavar="SHEET", type=path, help=_SHEET)
    add("--output", metavar="FOLDER", type=path, help="default: RUN-on-SHEET, by their names")
    meaning = "also give figures for each of its values, such as sites; may be repeated"
    add("--by", action="append", default=[], metavar="COLUMN", help=meaning)
    add("--compare", metavar="RUN", type=path, help="test the differences from another run")
    add("--split", type=str.lower, choices=["train", "valid", "test"], help="use only these rows")
    meaning = "IDs that training had too are other people"
    add("--different-patients", action="store_true", help=meaning)
    _add_cohort(parser, "as in RUN")
    _add_job(parser)


def _add_cohort(parser: Any, mask: str) -> None:
    add = parser.add_argument_group("annotations").add_argument
    meaning = "a class, or background, ignore, region or skip; may be repeated"
    add("--rename", action="append", type=_pair, metavar="NAME=CLASS", help=meaning)
    meaning = "what is outside all annotations (default: background)"
    add("--unannotated", type=str.lower, choices=["background", "ignore"], help=meaning)
    add("--mask", type=str.lower, choices=["tissue", "stained", "none"], help=f"default: {mask}")
    add("--patient-column", metavar="NAME", help="or none (default: one with a usual name)")


def _add_job(parser: Any) -> None:
    add_reading(parser)
    add_hardware(parser)
    add_timeout(parser)


def _pair(text: str) -> str:
    name, _, meaning = text.rpartition("=")
    if not (name.strip() and meaning.strip()):
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=CLASS, such as 255=tumour")
    return text


def _region(text: str) -> int | str:
    return "whole" if text.strip().lower() == "whole" else whole(64)(text)
