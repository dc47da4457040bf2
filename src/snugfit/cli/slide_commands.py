"""What the commands of `snugfit slides` do with their options."""

import json
import os
import sys
from argparse import Namespace
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING

from tqdm import tqdm

from snugfit.cli.values import hardware_of
from snugfit.errors import BudgetError, InputError, SourceError
from snugfit.files import replacing
from snugfit.slides.formats import is_slide, read_header

if TYPE_CHECKING:
    from snugfit.distributed.group.world import World
    from snugfit.slides.study.results.predictions import SlideOptions
    from snugfit.slides.study.runs.run import StudyRun


def info(options: Namespace) -> None:
    header = read_header(options.slide, options.scene, options.bits)
    (width, height), mpp = header.size, header.mpp and header.mpp[0]
    levels = [level.size for level in header.levels]
    if options.json:
        found = {"width": width, "height": height, "mpp": mpp, "bits": header.bits}
        area = header.bounds or (0, 0, width, height)
        print(json.dumps(found | {"format": header.format, "levels": levels, "bounds": area}))
        return
    print(f"format  {header.format}\nsize    {width} x {height}")
    print(f"scale   {f'{mpp:.4g} microns per pixel' if mpp else 'not stated'}")
    print(f"levels  {', '.join(f'{width} x {height}' for width, height in levels)}")
    if header.bits != 8:
        print(f"depth   {header.bits} bits")
    if bounds := header.bounds:
        print(f"bounds  {bounds.width} x {bounds.height}, from {bounds.x}, {bounds.y}")


def train(options: Namespace) -> None:
    from snugfit.slides.augmentation import check_kinds
    from snugfit.slides.study.settings import RunSettings
    from snugfit.slides.study.training import starting

    named = {field.name: getattr(options, field.name) for field in fields(RunSettings)}
    given = {k: tuple(v) if isinstance(v, list) else v for k, v in named.items() if v is not None}
    world, where = _world(options), (options.sheet, options.output)
    with world.sharing_errors("the end of the run"):
        check_kinds(options.augment or ())
        again = options.resume, options.overwrite
        say = _say if world.is_main_rank else lambda _: None
        starting.train(*where, given, hardware_of(options), *again, say, world)


def predict(options: Namespace) -> int:
    from snugfit.slides.study.mapping import map_over_ranks
    from snugfit.slides.study.results.predictions import header_line, predicting, prediction_line
    from snugfit.slides.study.runs.run import open_run
    from snugfit.slides.study.sheets.sheet import is_label_sheet

    def line_for(name: str) -> str | None:
        try:
            logits = predictor.logits(predictor.open(Path(name), _slide_options(options)))
        except (InputError, SourceError, BudgetError) as error:
            told = f"{name}: {error}" if isinstance(error, BudgetError) else error
            tqdm.write(f"snugfit: skipped {told}", file=sys.stderr)
            return None
        return prediction_line(name, logits, run.classes)

    world, names, done = _world(options), options.slide, 0
    with world.sharing_errors("the end of the predictions"), ExitStack() as stack:
        run = open_run(options.run)
        _check_output(options.output, _inputs(run, *names, options.mask))
        if options.output.is_file() and is_label_sheet(options.output):
            raise InputError(f"{options.output} is a label sheet. Choose another --output.")
        if options.output.is_file() and is_slide(options.output):  # as in `--output *.svs`
            raise InputError(f"{options.output} is a slide. Choose another --output.")
        predictor = stack.enter_context(predicting(run, hardware_of(options)))
        world.check_same(slides=names)
        path = options.output if world.is_main_rank else Path(os.devnull)
        sheet = stack.enter_context(path.open("w", encoding="utf-8", newline=""))
        sheet.write(header_line(run.classes))
        for line in filter(None, map_over_ranks(world, "predicting", line_for, names)):
            sheet.write(line)
            sheet.flush()  # hours of slides are not lost to a crash
            done += 1
    if world.is_main_rank:
        _say(f"{done} of {len(names)} slides are in {options.output}")
    return int(done < len(names))


def heatmap(options: Namespace) -> None:
    from snugfit.runtime.ranks import own_rank
    from snugfit.slides.study.results.heatmaps import heat_map, hot_spots, picture
    from snugfit.slides.study.results.hot_spot_files import write_hot_spots
    from snugfit.slides.study.results.predictions import predicting
    from snugfit.slides.study.runs.run import open_run
    from snugfit.slides.study.sheets.rows import folded

    if rank := own_rank():
        print(f"snugfit: rank {rank} has nothing to do: rank 0 draws the map", file=sys.stderr)
        return
    run, output = open_run(options.run), options.output
    if output.suffix.lower() != ".png":
        raise InputError(f"--output {output}: a heat map's name ends in .png")
    _check_output(output, inputs := _inputs(run, options.slide, options.mask))
    by_folded = {folded(name): name for name in run.classes}
    label = options.label and by_folded.get(folded(options.label))
    if options.label and not label:
        classes = ", ".join(map(repr, run.classes))
        raise InputError(f"--label {options.label}: the classes of this run are {classes}")
    with predicting(run, hardware_of(options)) as predictor:
        slide = predictor.open(Path(options.slide), _slide_options(options))
        heat = heat_map(predictor, slide, label)
    with replacing(output) as file:
        picture(heat, slide).save(file, "PNG")
    spots = hot_spots(heat, slide)
    path, usual = write_hot_spots(spots, output, inputs), output.with_suffix(".geojson")
    kept = f" ({usual} is yours, and was left alone)" * (path != usual)
    _say(f"{output} shows {heat.label!r}; {path} has {len(spots['features'])} hot spots{kept}")


def _world(options: Namespace) -> "World":
    from snugfit.distributed.group.process_group import TIMEOUT, join
    from snugfit.distributed.group.world import World

    return World(join(options.timeout or TIMEOUT))


def _slide_options(options: Namespace) -> "SlideOptions":
    from snugfit.slides.study.results.predictions import SlideOptions

    return SlideOptions(*(getattr(options, name) for name in SlideOptions._fields))


def _inputs(run: "StudyRun", *names: str | None) -> list[Path]:
    """Returns the files that a prediction reads."""
    from snugfit.slides.study.runs.run import RECORD

    checkpoints = (path for folder in run.model_folders for path in folder.glob("checkpoints/*"))
    return [*(Path(name).expanduser() for name in names if name), run.folder / RECORD, *checkpoints]


def _check_output(path: Path, inputs: Iterable[Path]) -> None:
    if path.is_dir():
        raise InputError(f"--output {path} is a folder; name a file")
    if path.exists() and any(other.exists() and other.samefile(path) for other in inputs):
        raise InputError(f"{path} is one of the inputs. Choose another --output.")
    path.parent.mkdir(parents=True, exist_ok=True)


def _say(text: str) -> None:
    tqdm.write(text)
    sys.stdout.flush()
