"""What the commands of `snugfit slides` do with their options."""

import json
import sys
from argparse import Namespace
from collections.abc import Iterable
from dataclasses import fields
from pathlib import Path

from tqdm import tqdm

from snugfit.cli.values import hardware_of
from snugfit.errors import BudgetError, InputError, SourceError
from snugfit.files import replacing, write_text
from snugfit.slides.formats import open_pyramid


def info(options: Namespace) -> None:
    header = open_pyramid(options.slide).header
    (width, height), mpp = header.size, header.mpp and header.mpp[0]
    levels = [level.size for level in header.levels]
    if options.json:
        found = {"width": width, "height": height, "mpp": mpp}
        print(json.dumps(found | {"format": header.format, "levels": levels}))
        return
    print(f"format  {header.format}\nsize    {width} x {height}")
    print(f"scale   {f'{mpp:.4g} microns per pixel' if mpp else 'not stated'}")
    print(f"levels  {', '.join(f'{width} x {height}' for width, height in levels)}")


def train(options: Namespace) -> None:
    from snugfit.slides.augmentation import check_kinds
    from snugfit.slides.study import starting
    from snugfit.slides.study.settings import Settings

    check_kinds(options.augment or ())
    named = {field.name: getattr(options, field.name) for field in fields(Settings)}
    given = {k: tuple(v) if isinstance(v, list) else v for k, v in named.items() if v is not None}
    where = options.sheet, options.output
    starting.train(*where, given, hardware_of(options), options.resume, options.overwrite, _say)


def predict(options: Namespace) -> int:
    from snugfit.slides.study.predictions import header_line, predicting, prediction_line
    from snugfit.slides.study.run import open_run
    from snugfit.slides.study.sheet import is_label_sheet

    run, failures = open_run(options.run), 0
    _check_output(options.output, [*options.slide, options.mask])
    if is_label_sheet(options.output):
        raise InputError(f"{options.output} is a label sheet. Choose another --output.")
    with (
        predicting(run, hardware_of(options)) as predictor,
        options.output.open("w", encoding="utf-8", newline="") as sheet,
    ):
        sheet.write(header_line(run.classes))
        for name in tqdm(options.slide, unit="slide", leave=False, disable=None):
            try:
                logits = predictor.logits(
                    predictor.open(Path(name), options.slide_mpp, options.mask)
                )
            except (InputError, SourceError, BudgetError) as error:
                failures += 1
                told = f"{name}: {error}" if isinstance(error, BudgetError) else error
                tqdm.write(f"snugfit: skipped {told}", file=sys.stderr)
                continue
            sheet.write(prediction_line(name, logits, run.classes))
            sheet.flush()  # hours of slides are not lost to a crash
    _say(f"{len(options.slide) - failures} of {len(options.slide)} slides are in {options.output}")
    return int(bool(failures))


def heatmap(options: Namespace) -> None:
    from snugfit.slides.study.heatmaps import heat_map, hot_spots, picture
    from snugfit.slides.study.predictions import predicting
    from snugfit.slides.study.run import open_run
    from snugfit.slides.study.sheet import folded

    run, output = open_run(options.run), options.output
    if output.suffix.lower() != ".png":
        raise InputError(f"--output {output}: a heat map's name ends in .png")
    for path in output, output.with_suffix(".geojson"):
        _check_output(path, [options.slide, options.mask])
    label = options.label and {folded(name): name for name in run.classes}.get(
        folded(options.label)
    )
    if options.label and not label:
        classes = ", ".join(map(repr, run.classes))
        raise InputError(f"--label {options.label}: the classes of this run are {classes}")
    with predicting(run, hardware_of(options)) as predictor:
        slide = predictor.open(Path(options.slide), options.slide_mpp, options.mask)
        heat = heat_map(predictor, slide, label)
    with replacing(output) as file:
        picture(heat, slide).save(file, "PNG")
    spots = hot_spots(heat, slide)
    write_text(output.with_suffix(".geojson"), json.dumps(spots))
    _say(f"{output} shows {heat.label!r}; its .geojson has {len(spots['features'])} hot spots")


def _check_output(path: Path, inputs: Iterable[str | None]) -> None:
    if path.is_dir():
        raise InputError(f"--output {path} is a folder; name a file")
    if any(name and Path(name).resolve() == path.resolve() for name in inputs):
        raise InputError(f"{path} is one of the inputs. Choose another --output.")
    path.parent.mkdir(parents=True, exist_ok=True)


def _say(text: str) -> None:
    tqdm.write(text)
    sys.stdout.flush()
