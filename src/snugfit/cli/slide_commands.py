"""What the commands of `snugfit slides` do with their options."""

import json
import os
import sys
from argparse import Namespace
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tqdm import tqdm

from snugfit.cli.values import hardware_of
from snugfit.errors import BudgetError, InputError, SourceError
from snugfit.files import replacing
from snugfit.slides.formats import is_slide, read_header

if TYPE_CHECKING:
    from snugfit.distributed.group.world import World
    from snugfit.slides.study.results.sources import Sources
    from snugfit.slides.study.runs.run import StudyRun
    from snugfit.slides.study.settings import Reading


def info(options: Namespace) -> None:
    header = read_header(options.slide, options.scene, options.bits, options.channels)
    (width, height), mpp = header.size, header.mpp and header.mpp[0]
    levels = [level.size for level in header.levels]
    if options.json:
        found = {"width": width, "height": height, "mpp": mpp, "bits": header.bits}
        area = header.bounds or (0, 0, width, height)
        layout = {"format": header.format, "levels": levels, "bounds": area}
        print(json.dumps(found | layout | {"channels": header.labels}))
        return
    print(f"format  {header.format}\nsize    {width} x {height}")
    print(f"scale   {f'{mpp:.4g} microns per pixel' if mpp else 'not stated'}")
    print(f"levels  {', '.join(f'{width} x {height}' for width, height in levels)}")
    if header.bits != 8:
        print(f"depth   {header.bits} bits")
    if header.labels:
        print(f"channels {', '.join(header.labels)}")
    if bounds := header.bounds:
        print(f"bounds  {bounds.width} x {bounds.height}, from {bounds.x}, {bounds.y}")


def features(options: Namespace) -> None:
    from snugfit.slides.study.extraction import extract

    world = join_world(options)
    with world.sharing_errors("the end of the features"):
        where, hardware = (options.sheet, options.output), hardware_of(options)
        extract(*where, _given(options), hardware, speaker(world), world)


def train(options: Namespace) -> None:
    from snugfit.slides.augmentation import check_kinds
    from snugfit.slides.study.training import starting

    world, where = join_world(options), (options.sheet, options.output)
    with world.sharing_errors("the end of the run"):
        check_kinds(options.augment or ())
        again = options.resume, options.overwrite
        starting.train(*where, _given(options), hardware_of(options), *again, speaker(world), world)


def evaluate(options: Namespace) -> None:
    from snugfit.slides.study import evaluation
    from snugfit.slides.study.runs.run import open_run

    world = join_world(options)
    with world.sharing_errors("the end of the evaluation"):
        run, other = open_run(options.run), options.compare and open_run(options.compare)
        name = run.folder.stem if run.is_export else run.folder.resolve().name
        output = options.output or Path(f"{name}-on-{options.sheet.stem}")
        request = evaluation.Request(
            *(options.sheet, output, reading_of(options), options.features, options.by),
            *(options.split, options.patient_column, bool(options.different_patients)),
        )
        evaluation.evaluate(run, other, request, hardware_of(options), speaker(world), world)


def predict(options: Namespace) -> int:
    from snugfit.slides.study.mapping import map_over_ranks
    from snugfit.slides.study.results.predictions import predicting
    from snugfit.slides.study.results.tables import header_line, prediction_line

    def line_for(bag: list[str]) -> str | None:
        name = options.patient or bag[0]
        try:
            predictions = predictor.predict(name, list(map(sources.open, bag)))
        except (InputError, SourceError, BudgetError) as error:
            told = f"{name}: {error}" if isinstance(error, BudgetError) else error
            tqdm.write(f"snugfit: skipped {told}", file=sys.stderr)
            return None
        return prediction_line(run.task, name, [rows[0] for rows in predictions])

    world, names, done = join_world(options), options.slide, 0
    bags = [names] if options.patient else [[name] for name in names]
    with world.sharing_errors("the end of the predictions"), ExitStack() as stack:
        run = (sources := _sources(options)).run
        check_output(options.output, _inputs(run, *names, options.mask))
        _check_is_no_data(options.output)
        reads_slides = not (run.features and all(map(sources.is_of_features, names)))
        predictor = stack.enter_context(predicting(run, hardware_of(options), reads_slides))
        world.check_same(slides=names)
        path = options.output if world.is_main_rank else Path(os.devnull)
        sheet = stack.enter_context(path.open("w", encoding="utf-8", newline=""))
        sheet.write(header_line(run.task, "patient" if options.patient else "slide"))
        for line in filter(None, map_over_ranks(world, "predicting", line_for, bags)):
            sheet.write(line)
            sheet.flush()  # hours of slides are not lost to a crash
            done += len(bags[0])
    speaker(world)(f"{done} of {len(names)} slides are in {options.output}")
    return int(done < len(names))


def heatmap(options: Namespace) -> None:
    from snugfit.runtime.ranks import own_rank
    from snugfit.slides.study.results.heatmaps import heat_map, hot_spots, picture
    from snugfit.slides.study.results.hot_spot_files import write_hot_spots
    from snugfit.slides.study.results.predictions import predicting

    if rank := own_rank():
        print(f"snugfit: rank {rank} has nothing to do: rank 0 draws the map", file=sys.stderr)
        return
    run, output = (sources := _sources(options)).run, options.output
    if output.suffix.lower() != ".png":
        raise InputError(f"--output {output}: a heat map's name ends in .png")
    check_output(output, inputs := _inputs(run, options.slide, options.mask))
    about, label = run.task.find(options.label)
    slide, source = sources.level_0(options.slide), sources.open(options.slide)
    with predicting(run, hardware_of(options), not options.features) as predictor:
        heat = heat_map(predictor, source, about, label)
    with replacing(output) as file:
        picture(heat, slide).save(file, "PNG")
    spots = hot_spots(heat, slide)
    path, usual = write_hot_spots(spots, output, inputs), output.with_suffix(".geojson")
    kept = f" ({usual} is yours, and was left alone)" * (path != usual)
    say(f"{output} shows {heat.label!r}; {path} has {len(spots['features'])} hot spots{kept}")


def export(options: Namespace) -> None:
    from snugfit.slides.study.runs import exporting
    from snugfit.slides.study.runs.run import open_run
    from snugfit.units import format_bytes

    run, output = open_run(options.run), options.output
    if output.suffix.lower() != ".safetensors":
        raise InputError(f"--output {output}: an export's name ends in .safetensors")
    check_output(output, _inputs(run))
    exporting.export(run, output)
    say(f"{output} has {format_bytes(output.stat().st_size)}, and no patient's ID, name or path")


def join_world(options: Namespace) -> "World":
    from snugfit.distributed.group.process_group import TIMEOUT, join
    from snugfit.distributed.group.world import World

    return World(join(options.timeout or TIMEOUT))


def reading_of(options: Namespace) -> "Reading":
    """Returns the options for reading slides that are new to a run."""
    from snugfit.slides.study.settings import Reading

    files = options.slide_mpp, options.override_mpp, options.bits, options.channels
    return Reading(None, *files, options.mask or "")


def check_output(path: Path, inputs: Iterable[Path]) -> None:
    if path.is_dir():
        raise InputError(f"--output {path} is a folder; name a file")
    if path.exists() and any(other.exists() and other.samefile(path) for other in inputs):
        raise InputError(f"{path} is one of the inputs. Choose another --output.")
    path.parent.mkdir(parents=True, exist_ok=True)


def speaker(world: "World") -> Callable[[str], None]:
    return say if world.is_main_rank else lambda _: None


def say(text: str) -> None:
    tqdm.write(text)
    sys.stdout.flush()


def _given(options: Namespace) -> dict[str, Any]:
    """Returns the `RunSettings` that the user named."""
    from snugfit.slides.study.settings import NAMES

    named = {name: getattr(options, name, None) for name in NAMES}
    return {k: tuple(v) if isinstance(v, list) else v for k, v in named.items() if v is not None}


def _sources(options: Namespace) -> "Sources":
    from snugfit.slides.study.results.sources import Sources
    from snugfit.slides.study.runs.run import open_run

    return Sources(open_run(options.run), reading_of(options), options.scene, options.features)


def _inputs(run: "StudyRun", *names: str | None) -> list[Path]:
    """Returns the files that a prediction reads."""
    from snugfit.slides.study.runs.loading import files_read

    return [*(Path(name).expanduser() for name in names if name), *files_read(run)]


def _check_is_no_data(output: Path) -> None:
    """Raises if a sheet of predictions would replace data, as with `--output *.svs`."""
    import h5py

    from snugfit.slides.study.results.tables import is_of_predictions
    from snugfit.slides.study.sheets.sheet import column_names

    if not output.is_file():
        return
    if (columns := column_names(output)) and not is_of_predictions(columns):
        raise InputError(f"{output} is a label sheet. Choose another --output.")
    if is_slide(output) or h5py.is_hdf5(output):
        raise InputError(f"{output} is a slide, or its features. Choose another --output.")
