"""What `snugfit plan`, `ops` and `devices` do with their options."""

import json
import os
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import snugfit
from snugfit.cli import device_table, values
from snugfit.cli.outputs import check_outputs, prints_diverted
from snugfit.cli.shapes import model_and_shapes
from snugfit.cost.catalog import presets
from snugfit.errors import BudgetError, InputError
from snugfit.reports import Analysis

_OF_A_STEP = "device", "dtype", "inference"
_OF_A_PLAN = (
    *_OF_A_STEP,
    *("optimizer", "budget", "methods", "host_budget", "disk_budget"),
    *("sweep", "largest", "measure", "lora", "quantization"),
)
_OF_A_TFLITE = "budget", "device", "sweep", "config"
_OF_FIRMWARE = "stream_input", "stream_output", "regions"
_WRITERS = {"save": Analysis.save, "html": Analysis.save_html, "dot": Analysis.save_dot}


def plan(options: Namespace) -> None:
    model, shapes = model_and_shapes(options.model, options.input)
    if model is None:
        raise InputError("name a model, as in: snugfit plan timm:resnet50 --input 8x3x224x224")
    _check_config(model, options)
    files = _given(options, *_WRITERS)
    inputs = [*_read(model, options.device), *filter(None, [options.config])]
    check_outputs({f"--{name}": path for name, path in files.items()}, inputs)
    if _is_saved_plan(model):
        analysis = _saved(Path(model), options)
    else:
        try:
            with _working():
                analysis = _planned(model, shapes, options)
        except BudgetError as error:
            if options.json:
                _print_json(_refusal(error))
            raise
    for name, path in files.items():
        _WRITERS[name](analysis, path)
        print(f"wrote {path}", file=sys.stderr)
    _show(analysis, options)


def ops(options: Namespace) -> None:
    model, shapes = model_and_shapes(options.model, options.input)
    if model is None and (given := _given(options, "input", "dtype", "inference")):
        raise InputError(f"{_option(next(iter(given)))} needs a model, such as timm:resnet50")
    if model and _is_saved_plan(model):
        raise InputError(f"{model}: a saved plan does not tell what blocks an op; name its model")
    _check_config(model, options)
    with _working():
        table = _ops(model, shapes, options)
    _show(table, options)


def devices(options: Namespace) -> None:
    with _working():
        real = snugfit.devices(recalibrate=options.recalibrate)
    virtual = list(presets().values())
    if options.json:
        _print_json(device_table.summary(real, virtual))
    else:
        print(device_table.table(real, virtual))


def _planned(model: str, shapes: list[str], options: Namespace) -> Analysis:
    if not _is_tflite(model):
        return snugfit.plan(model, _inputs(shapes), **_given(options, *_OF_A_PLAN))
    from snugfit.integrations import tflite

    given = _for_tflite(options, *_OF_A_PLAN) | _of_firmware(options)
    return tflite.plan(values.path(model), **given)


def _ops(model: str | None, shapes: list[str], options: Namespace) -> object:
    if options.tflite:
        if model or options.device:
            raise InputError("--tflite lists all ops, so it takes no model and no device")
        from snugfit.integrations.tflite_ops import known_ops

        return known_ops()
    if not (model and _is_tflite(model)):
        return snugfit.ops(model, _inputs(shapes), **_given(options, *_OF_A_STEP))
    from snugfit.integrations import tflite

    return tflite.ops(values.path(model), **_for_tflite(options, *_OF_A_STEP))


def _check_config(model: str | None, options: Namespace) -> None:
    if options.config and not (model and _is_tflite(model)):
        raise InputError("--config has the settings of `snugfit emit`, so it needs a .tflite model")
    if _of_firmware(options) and not (model and _is_tflite(model)):
        raise InputError("--stream-input, --stream-output and --region need a .tflite model")


def _of_firmware(options: Namespace) -> dict[str, Any]:
    """Returns the options that override a config, so a switch that is turned off counts too."""
    return {name: it for name in _OF_FIRMWARE if (it := getattr(options, name, None)) is not None}


def _for_tflite(options: Namespace, *names: str) -> dict[str, Any]:
    given = _given(options, "input", "config", *names)
    given.pop("inference", None)  # it is always so
    if refused := [_option(name) for name in given if name not in _OF_A_TFLITE]:
        raise InputError(
            f"a .tflite model takes no {' or '.join(refused)}: its file fixes its shapes and "
            "types, and it is planned for inference in a microcontroller's RAM"
        )
    return given


@contextmanager
def _working() -> Iterator[None]:
    """Turns the exception with which a function refuses an option into a plain message."""
    try:
        with prints_diverted():
            yield
    except (ValueError, TypeError) as error:
        raise InputError("\n".join([str(error), *getattr(error, "__notes__", ())])) from error


def _inputs(shapes: list[str]) -> list[Any]:
    from snugfit.analysis.inputs import parse_input

    return list(map(parse_input, shapes))


def _given(options: Namespace, *names: str) -> dict[str, Any]:
    found = {name: getattr(options, name) for name in names}
    return {name: it for name, it in found.items() if it is not None and it is not False}


def _option(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _read(model: str, device: str | None) -> list[Path]:
    """Returns the files that these names may stand for."""
    code, folder = model.rpartition(":")[0], model.partition(":")[2]
    names = model, code, f"{code.replace('.', os.sep)}.py", folder, f"{folder}/config.json", device
    return list(filter(os.path.isfile, (values.path(name) for name in names if name)))


def _is_tflite(model: str) -> bool:
    if model.lower().startswith(("hf:", "timm:")):
        return False
    return model.lower().endswith((".tflite", ".lite")) or _head(model)[4:] == b"TFL3"


def _is_saved_plan(model: str) -> bool:
    if model.lower().startswith("hf:") or Path(model).name == "config.json":
        return False
    if model.lower().endswith(".json"):
        return True
    return not _is_tflite(model) and _head(model).startswith(b"{")  # `--save` takes any name


def _head(name: str) -> bytes:
    if not os.path.isfile(name):  # noqa: PTH113 (Path's raises for a long name)
        return b""
    with Path(name).open("rb") as file:
        return file.read(8)


def _saved(path: Path, options: Namespace) -> Analysis:
    if given := _given(options, "input", *_OF_A_PLAN):
        raise InputError(
            f"{path} is a saved plan, which {_option(next(iter(given)))} cannot change. To plan "
            "again, name its model."
        )
    return Analysis.load(path)


def _refusal(error: BudgetError) -> dict[str, Any]:
    found = {"fits": False, "needed": error.needed, "lower_bound": error.lower_bound}
    return found | {"plain_peak": error.plain_peak, "message": str(error)}


def _show(result: Any, options: Namespace) -> None:
    if options.json:
        _print_json(result.summary())
    else:
        print(repr(result))


def _print_json(document: dict[str, Any]) -> None:
    print(json.dumps(document, indent=2))
