"""The options of `snugfit slides`. A command imports what it needs only when it runs."""

from pathlib import Path
from typing import Any

from snugfit.cli import segmenting
from snugfit.cli.slide_options import (
    add_augment,
    add_precision,
    add_reading,
    add_samples,
    add_scene,
    add_timeout,
    listed,
)
from snugfit.cli.values import add_command, add_hardware, path, positive, whole

_TASKS = "classification", "regression", "ordinal", "survival"
_RUN = "a run's folder, or an exported file"


def add_commands(parent: Any) -> None:
    parser = parent.add_parser("slides", help="train on whole-slide images")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, summary: str) -> Any:
        return add_command(commands, name, "slide_commands", summary)

    info = command("info", "print the size and the scale of a slide")
    info.add_argument("slide", metavar="FILE", type=Path)
    info.add_argument("--json", action="store_true")
    add_scene(info)
    add_samples(info)

    features = command("features", "cache the features of each slide's patches; it resumes")
    features.add_argument("sheet", metavar="SHEET", type=path, help="with the column slide")
    features.add_argument("--output", metavar="FOLDER", type=path, required=True)
    _add_encoder(features)
    _add_job(features)

    _add_training(command("train", "train a model from a sheet of slides and labels"))
    _add_evaluation(command("evaluate", "score a run on a cohort that it has not seen"))

    predict = command("predict", "predict slides with a trained run")
    _add_inference(predict, "+", "FILE.csv")
    meaning = "pool all the slides into one prediction, under this name"
    predict.add_argument("--patient", metavar="NAME", help=meaning)
    add_timeout(predict)

    heatmap = command("heatmap", "draw where a class shows in a slide, and list its hot spots")
    _add_inference(heatmap, None, "FILE.png")
    meaning = "default: the predicted one. Of several labels: COLUMN, or COLUMN=CLASS"
    heatmap.add_argument("--label", metavar="CLASS", help=meaning)

    export = command("export", "write a run as one file, with no patient's ID, name or path")
    export.add_argument("run", metavar="RUN", type=path)
    export.add_argument("--output", metavar="FILE.safetensors", type=path, required=True)

    segmenting.add_commands(commands)


def _add_training(parser: Any) -> None:
    add = parser.add_argument
    add(
        "sheet", metavar="LABELS", type=path, help=".csv or .xlsx, with the columns slide and label"
    )
    add("--output", metavar="RUN", type=path, required=True, help="a new folder")
    again = parser.add_mutually_exclusive_group().add_argument
    again("--resume", action="store_true", help="go on with the run in RUN, if there is one")
    again("--overwrite", action="store_true", help="replace the run in RUN")
    # The others have no defaults here, so that a resumed run can tell which were given.
    add(
        "--features", type=_absolute, metavar="FOLDER", help="train only a head, on cached features"
    )
    add("--from", dest="start", type=_absolute, metavar="RUN", help="start with that run's model")

    add = parser.add_argument_group("task").add_argument
    add("--task", type=str.lower, choices=_TASKS, help="default: classification")
    add("--label", action="append", metavar="COLUMN", help="may be repeated (default: label)")
    add("--positive", metavar="CLASS", help="of two classes, the one that sensitivity is of")
    add(
        "--order", type=listed, metavar="LIST", help="of grades, lowest first, such as low,mid,high"
    )
    add("--time", metavar="COLUMN", help="of survival (default: time)")
    add("--event", metavar="COLUMN", help="1 for an event, 0 if censored (default: event)")
    meaning = "what pools into one prediction (default: slide, and for survival patient)"
    add("--bag", type=str.lower, choices=["slide", "patient"], help=meaning)

    splits = parser.add_argument_group("splits")
    _add_patients(splits)
    add = splits.add_argument
    add("--site-column", metavar="NAME", help="keep each of this column's values in one split")
    add("--folds", type=whole(1, 100), metavar="K", help="cross-validate; the models then vote")
    add("--seed", type=whole(0, 2**32 - 1), metavar="N", help="default: 0")

    _add_encoder(parser)
    training = parser.add_argument_group("training")
    add, meaning = training.add_argument, "default: avg, and with --features attention"
    add("--pool", type=str.lower, choices=["max", "avg", "attention"], help=meaning)
    add("--epochs", type=whole(0), metavar="N", help="default: 10")
    meaning = "Adam's highest rate (default: 2e-5; with --lora 2e-4; with --features 5e-4)"
    add("--lr", type=positive, metavar="X", help=meaning)
    meaning = "bags in a step (default: 4, or one for each rank if that is more)"
    add("--accumulate", type=whole(1), metavar="N", help=meaning)
    add("--patience", type=whole(1), metavar="N", help="stop after N epochs that are not the best")
    add("--freeze", action="append", metavar="PATTERN", help="such as layer1 or 'blocks.[0-5]'")
    add("--lora", type=whole(1, 1024), metavar="RANK", help="train only adapters, and the head")
    add("--norm", type=str.lower, choices=["frozen", "live"], help="BatchNorm (default: frozen)")
    add_augment(training)
    _add_job(parser)


def _add_encoder(parser: Any) -> None:
    group = parser.add_argument_group("encoder")
    add, meaning = group.add_argument, "a timm name, hf-hub:OWNER/NAME or a folder"
    add("--model", metavar="NAME", help=f"{meaning} (default: resnet18.a1_in1k)")
    add("--weights", metavar="FILE", help="or none (default: the pretrained ones)")
    add("--mpp", type=positive, metavar="X", help="microns per pixel (default: the model's, or 1)")
    add("--patch-size", type=whole(8, 4096), metavar="N", help="in pixels (default: the model's)")
    add("--mask", type=str.lower, choices=["tissue", "stained", "none"], help="default: tissue")
    add_precision(group)


def _add_evaluation(parser: Any) -> None:
    add = parser.add_argument
    add("run", metavar="RUN", type=path, help=_RUN)
    add("sheet", metavar="SHEET", type=path, help="with the run's columns of labels")
    add("--output", metavar="FOLDER", type=path, help="default: RUN-on-SHEET, by their names")
    meaning = "also give figures for each of its values, such as sites; may be repeated"
    add("--by", action="append", default=[], metavar="COLUMN", help=meaning)
    add("--compare", metavar="RUN", type=path, help="test the differences from another run")
    add("--split", type=str.lower, choices=["train", "valid", "test"], help="use only these rows")
    _add_patients(parser)
    _add_source(parser)
    _add_job(parser)


def _add_inference(parser: Any, count: Any, output: str) -> None:
    parser.add_argument("run", metavar="RUN", type=path, help=_RUN)
    parser.add_argument("slide", metavar="SLIDE", nargs=count)
    parser.add_argument("--output", metavar=output, type=path, required=True)
    _add_source(parser)
    add_scene(parser)
    add_reading(parser)
    add_hardware(parser)


def _add_source(parser: Any) -> None:
    meaning = "for a run on features: read the slides' from there, and run no encoder"
    parser.add_argument("--features", type=path, metavar="FOLDER", help=meaning)
    parser.add_argument("--mask", help="tissue, stained, none or a file (default: as in RUN)")


def _add_patients(parser: Any) -> None:
    usual = "or none (default: one with a usual name, such as patient, case_id or subject)"
    meaning = f"the column that names patients, {usual}"
    parser.add_argument("--patient-column", metavar="NAME", help=meaning)
    meaning = "IDs that equal those of the trained run's patients are of other people"
    parser.add_argument("--different-patients", action="store_true", default=None, help=meaning)


def _add_job(parser: Any) -> None:
    add_reading(parser)
    add_hardware(parser)
    add_timeout(parser)


def _absolute(text: str) -> str:
    """Returns a path that a run can be resumed with from another folder."""
    return str(path(text).absolute())
