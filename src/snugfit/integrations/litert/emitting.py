"""`emit` for a module: converts it, quantises it, measures what that costs, and writes the C."""

import inspect
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch

from snugfit import embedded
from snugfit.embedded.c.text import check_name
from snugfit.embedded.network import Array, Tensor
from snugfit.embedded.pipeline import run_passes
from snugfit.embedded.settings import FilePath
from snugfit.embedded.tflite import parse
from snugfit.embedded.vectors import outputs_of
from snugfit.errors import InputError
from snugfit.integrations.litert.errors import Error, Targets, errors_of, table
from snugfit.integrations.litert.layouts import Deployed
from snugfit.integrations.litert.samples import Samples, samples_of, tensor_of

# The bits of activations and of weights.
_PRECISIONS = {"int8": (8, 8), "int16": (16, 8), "int4": (8, 4), "float32": None}
_SELF_TESTS = 3  # the samples in a self-test


@dataclass(frozen=True)
class Converted:
    arena_bytes: int
    weight_bytes: int
    files: tuple[Path, ...]
    errors: Mapping[str, tuple[Error, ...]]  # of "PyTorch", "LiteRT" and "C", for each output
    tflite: bytes = field(repr=False)  # the file that the C was made from


def emit(
    module: torch.nn.Module,
    calibration: Any,
    output: FilePath,
    name: str,
    *,
    test: Any = None,
    targets: Any = None,
    precision: str = "int8",
    channels_last: bool = False,
    **options: Any,
) -> Converted:
    """Writes a module as C into the folder `output`, and prints its errors beside the float ones.

    Args:
        calibration: inputs like those that it will meet. It is a batch or an iterable of batches,
            and a batch is a tensor, an array, or a tuple with one of those for each input.
        test: the inputs to measure the errors on, in the same form; by default `calibration`.
        targets: for the first output and each test sample, its class or its float values.
        precision: "int8", "int16" for activations, "int4" for weights, or "float32".
        channels_last: has the C take and give images and signals with their channels last.
        options: those of `snugfit.embedded.emit`.
    """
    _check(module, name, precision, options)
    deployed = Deployed(module, channels_last)
    known = deployed.runs_of(samples_of(calibration, module, "the calibration data"))
    runs = known if test is None else deployed.runs_of(samples_of(test, module, "the test data"))
    if len(shapes := {tuple(tuple(x.shape) for x in it[0]) for it in (known, runs)}) > 1:
        raise InputError(f"the test data and the calibration data differ in shape: {shapes}")
    expected = [np.stack(each) for each in zip(*(deployed(*it) for it in runs), strict=True)]
    truth = None if targets is None else _targets(targets, expected[0], deployed)

    from snugfit.integrations.litert import converter  # takes seconds, so mistakes come first

    content = floats = converter.converted(deployed, known[0])
    if bits := _PRECISIONS[precision]:
        content = converter.quantized(floats, known, *bits)
    inputs, made = _in_c(content, runs, options.get("passes", embedded.DEFAULT_PASSES))
    outputs = {"PyTorch": expected, "LiteRT": converter.interpreted(floats, runs), "C": made}
    errors = {model: errors_of(it, expected, truth) for model, it in outputs.items()}
    emitted = _written(content, inputs, output, name, options)

    columns = {f"{it} {precision if it == 'C' else 'float32'}": errors[it] for it in errors}
    print(
        f"{name}: {emitted.arena_bytes:,} bytes of arena and {emitted.weight_bytes:,} of weights, "
        f"in {output}. On {len(runs):,} {'calibration' if test is None else 'test'} samples:",
        *table(columns, expected, truth),
        sep="\n",
    )
    return Converted(*emitted, errors, content)


def _check(module: object, name: str, precision: str, options: Mapping[str, Any]) -> None:
    if not isinstance(module, torch.nn.Module):
        raise TypeError(f"expected a torch.nn.Module, and not a {type(module).__name__}")
    check_name(name)
    if precision not in _PRECISIONS:
        raise InputError(f"the precision {precision!r} is none of {', '.join(_PRECISIONS)}")
    if "outputs" in options:
        raise TypeError("a module's outputs are what it returns, so there is no option for them")
    inspect.signature(embedded.emit).bind("", "", name, **options)


def _targets(given: Any, outputs: Array, deployed: Deployed) -> Targets:
    """Returns targets that are given as to torch's losses, where classes are the second axis."""
    targets, rank = tensor_of(given), outputs.ndim - 1
    if targets.is_floating_point() and targets.ndim == rank:
        targets = deployed.laid_out(targets)
    class_axis = rank if deployed.moves_channels(rank) else min(2, rank)
    return Targets(targets.numpy(), outputs, class_axis)


def _in_c(
    content: bytes, runs: Sequence[Samples], passes: Sequence[str]
) -> tuple[list[Array], list[Array]]:
    """Runs a file's C on this computer. Returns its inputs, and what its outputs stand for."""
    network = run_passes(parse(content), passes)
    columns = map(np.stack, zip(*runs, strict=True))
    inputs = [_stored(*pair) for pair in zip(columns, network.inputs, strict=True)]
    made = outputs_of(network, inputs, len(runs))
    return inputs, [_meant(*pair) for pair in zip(made, network.outputs, strict=True)]


def _stored(values: Array, tensor: Tensor) -> Array:
    if it := tensor.quantization:
        limits = np.iinfo(tensor.dtype)
        values = np.clip(np.rint(values / it.scales[0]) + it.zero_points[0], limits.min, limits.max)
    return values.astype(tensor.dtype)


def _meant(stored: Array, tensor: Tensor) -> Array:
    it = tensor.quantization
    return (stored.astype(np.float64) - it.zero_points[0]) * it.scales[0] if it else stored


def _written(
    content: bytes, inputs: Sequence[Array], output: FilePath, name: str, options: Mapping[str, Any]
) -> embedded.Emitted:
    """Emits a file. Its test vectors are the first test samples, unless the options name others."""
    with tempfile.TemporaryDirectory() as folder:
        (model := Path(folder, f"{name}.tflite")).write_bytes(content)
        if options.get("self_test") or options.get("idx_vectors"):
            files = [Path(folder, f"{at}.npy") for at in range(len(inputs))]
            for file, array in zip(files, inputs, strict=True):
                np.save(file, array[:_SELF_TESTS])
            options = {"test_inputs": files, **options}
        return embedded.emit(model, output, name, **options)
