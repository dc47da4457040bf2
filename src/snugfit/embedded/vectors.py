"""Test vectors: inputs, and what the model makes of them on this computer."""

import io
import os
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from tokenize import TokenError
from typing import NamedTuple

import numpy as np

from snugfit.cost.reading import blaming, read_bytes
from snugfit.embedded.c.files import c_files
from snugfit.embedded.c.mains import filter_main
from snugfit.embedded.idx import from_idx
from snugfit.embedded.network import Array, Network, Tensor
from snugfit.embedded.program import compile_network
from snugfit.errors import InputError
from snugfit.units import MiB

_RUNS = 3  # with random inputs
_MOST_BYTES = 16 * MiB  # of a file of inputs


class Vectors(NamedTuple):
    """An array for each tensor, with one more axis in front for the runs."""

    inputs: list[Array]
    outputs: list[Array]


def vectors_for(network: Network, files: Sequence[Path]) -> Vectors:
    """Returns the inputs and the outputs for a self-test. `files` has one for each input; with
    none, the inputs are seeded and random."""
    if not files:
        random = np.random.default_rng(0)
        inputs = [np.stack([_varied(it, random) for _ in range(_RUNS)]) for it in network.inputs]
    elif len(files) == len(network.inputs):
        inputs = list(map(_given, network.inputs, files))
    else:
        raise InputError(f"the model has {len(network.inputs)} inputs, so give that many files")
    if len(counts := {len(array) for array in inputs}) > 1:
        raise InputError(f"the files of test inputs differ in their numbers of runs: {counts}")
    return Vectors(inputs, outputs_of(network, inputs, min(counts, default=_RUNS)))


def _varied(tensor: Tensor, random: np.random.Generator) -> Array:
    """Returns noise around a level of its own, since full noise saturates most classifiers."""
    values = random.normal(random.uniform(-0.5, 0.5), random.uniform(0.1, 0.4), tensor.shape)
    if tensor.dtype == "bool":
        return np.asarray(values > 0)
    if np.dtype(tensor.dtype).kind not in "iu":
        return np.asarray(values, tensor.dtype)
    limits = np.iinfo(tensor.dtype)
    low, high = max(limits.min, -(2**15)), min(limits.max, 2**15)
    return np.asarray(np.interp(values, (-1, 1), (low, high)), tensor.dtype)


def _given(tensor: Tensor, path: Path) -> Array:
    with blaming(path):
        content = read_bytes(path, "a file of test inputs", _MOST_BYTES)
        array = _from_npy(content) if content.startswith(b"\x93NUMPY") else from_idx(content)
        sizes, wanted = ([n for n in it.shape if n != 1] for it in (array, tensor))
        if wanted not in (sizes, sizes[1:]) or not array.size:
            raise InputError(f"its shape {array.shape} is not that of runs of {tensor.layout}")
        with np.errstate(all="ignore"):
            cast = array.astype(tensor.dtype)
        if cast.dtype.kind != "f" and (cast != array).any():
            raise InputError(f"its values are not all {tensor.dtype}; quantise them first")
        return cast.reshape(-1, *tensor.shape)


def _from_npy(content: bytes) -> Array:
    try:
        array: Array = np.load(io.BytesIO(content))
    except (ValueError, SyntaxError, TokenError, MemoryError, OverflowError) as error:
        raise InputError(f"NumPy cannot read it: {error}") from None
    if array.dtype.kind not in "biuf":
        raise InputError(f"it holds {array.dtype.name}, and not numbers")
    return array


def outputs_of(network: Network, inputs: Sequence[Array], runs: int) -> list[Array]:
    """Runs whole tensors and portable C, which is the least like what they are to check."""
    program = compile_network(replace(network, works_in_place=False, streams_rows=False))
    sources = c_files("net", program) | {"main.c": filter_main("net", program, runs)}
    flags = "-std=c99", "-O1", "-DSNUGFIT_PORTABLE"
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for file, text in sources.items():
            (folder / file).write_text(text, encoding="utf-8")
        (folder / "inputs").write_bytes(
            b"".join(it[n].tobytes() for n in range(runs) for it in inputs)
        )
        _call([_compiler(), *flags, "main.c", "net.c", "-lm", "-o", "net.exe"], folder)
        _call([str(folder / "net.exe")], folder)
        fields = [(str(at), it.dtype, it.shape) for at, it in enumerate(network.outputs)]
        records = np.fromfile(folder / "outputs", fields)
    return [records[field] for field, *_ in fields]


def _compiler() -> str:
    name = os.environ.get("HOSTCC") or "cc"
    if not (found := shutil.which(name)):
        raise InputError(
            f"test vectors need a C compiler for this computer, and {name!r} was not found. "
            "Install one, or name its program in HOSTCC."
        )
    return str(Path(found).absolute())


def _call(command: list[str], folder: Path) -> None:
    try:
        subprocess.run(command, cwd=folder, check=True, capture_output=True, errors="replace")
    except subprocess.CalledProcessError as error:
        raise InputError(
            f"test vectors could not be made: {Path(command[0]).name} ended with status "
            f"{error.returncode}.\n{error.stderr[:2000]}"
        ) from None
