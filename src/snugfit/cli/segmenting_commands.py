"""What the commands of `snugfit slides segment` do with their options."""

import os
import re
import sys
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

from tqdm import tqdm

from snugfit.cli.outputs import check_outputs
from snugfit.cli.slide_commands import join_world, reading_of, say, speaker
from snugfit.cli.values import hardware_of
from snugfit.errors import BudgetError, InputError, SourceError
from snugfit.runner import Runner
from snugfit.slides.augmentation import check_kinds
from snugfit.slides.segmentation import evaluation, label_files, starting
from snugfit.slides.segmentation.prediction import segmented
from snugfit.slides.segmentation.run import open_run, settings_among
from snugfit.slides.study.cohorts.checking import refuse
from snugfit.slides.study.evaluation import Request
from snugfit.slides.study.mapping import map_over_ranks
from snugfit.units import format_bytes

_WRITERS = {".ome.tif": label_files.write_ome_tiff, ".geojson": label_files.write_geojson}


def train(options: Namespace) -> None:
    world, given = join_world(options), settings_among(vars(options))
    with world.sharing_errors("the end of the run"):
        check_kinds(options.augment or ())
        where, again = (options.sheet, options.output), (options.resume, options.overwrite)
        starting.train(*where, given, hardware_of(options), *again, speaker(world), world)


def evaluate(options: Namespace) -> None:
    world = join_world(options)
    with world.sharing_errors("the end of the evaluation"):
        run = open_run(options.run)
        name = run.path.stem if run.path.is_file() else run.path.resolve().name
        output = options.output or Path(f"{name}-on-{options.sheet.stem}")
        request = Request(
            *(options.sheet, output, reading_of(options), None, options.by),
            *(options.split, options.patient_column, options.different_patients),
        )
        runs = [run, open_run(options.compare)] if options.compare else [run]
        meanings = options.rename or (), options.unannotated
        evaluation.evaluate(runs, request, *meanings, hardware_of(options), speaker(world), world)


def predict(options: Namespace) -> int:
    def written(path: Path) -> str | None:
        try:
            slide = trained.open(path, reading_of(options), options.scene)
            with segmented(model, slide, run.settings.precision, options.spill_dir) as image:
                options.output.mkdir(parents=True, exist_ok=True)
                for suffix, write in _WRITERS.items():
                    write(_output(path, options, suffix), image, slide, run.classes)
                areas = label_files.describe_areas(image, slide, run.classes)
        except (InputError, SourceError, BudgetError) as error:
            told = f"{path}: {error}" if isinstance(error, BudgetError) else error
            tqdm.write(f"snugfit: skipped {told}", file=sys.stderr)
            return None
        return f"{path}: {areas}"

    world, paths, done = join_world(options), options.slide, 0
    with world.sharing_errors("the end of the predictions"):
        run, hardware = open_run(options.run), hardware_of(options)
        _check_free(paths, options)
        trained, model = run.trained(), run.best_model()
        world.check_same(slides=list(map(str, paths)))
        with Runner(model, **hardware):
            for line in filter(None, map_over_ranks(world, "segmenting", written, paths)):
                speaker(world)(line)
                done += 1
    speaker(world)(f"{done} of {len(paths)} slides are in {options.output}")
    return int(done < len(paths))


def export(options: Namespace) -> None:
    run, output = open_run(options.run), options.output
    if output.suffix.lower() != ".safetensors":
        raise InputError(f"--output {output}: an export's name ends in .safetensors")
    check_outputs({"--output": output}, [run.path, *run.path.glob("checkpoints/*")])
    output.parent.mkdir(parents=True, exist_ok=True)
    run.export(output)
    say(f"{output} has {format_bytes(output.stat().st_size)}, and no patient's ID, name or path")


def _output(slide: Path, options: Namespace, suffix: str) -> Path:
    stem = re.sub(r"\.ome$", "", slide.absolute().stem, flags=re.IGNORECASE)
    scene = f".scene-{options.scene}" if options.scene else ""
    return Path(options.output, f"{stem}{scene}.labels{suffix}")


def _check_free(slides: Sequence[Path], options: Namespace) -> None:
    """Raises if a result would replace an input, another result, or a file that may be edited."""
    if options.output.is_file():
        raise InputError(f"{options.output} is a file; --output names a folder")
    check_outputs({"--output": _output(slides[0], options, ".geojson")}, ())
    inputs = {os.path.realpath(path) for path in (*slides, options.mask or options.run)}
    problems, owners = [], dict[str, int]()
    for at, slide in enumerate(slides):
        paths = [_output(slide, options, suffix) for suffix in _WRITERS]
        if (first := owners.setdefault(paths[0].name.casefold(), at)) != at:
            problems.append(f"{slides[first]} and {slide} would both be {paths[0]}")
        for path in paths:
            if os.path.realpath(path) in inputs:
                problems.append(f"{path} is one of the inputs")
            elif os.path.lexists(path) and not options.overwrite:
                problems.append(f"{path} exists. Replace it with --overwrite.")
    refuse(f"the results cannot go to {options.output}", problems)
