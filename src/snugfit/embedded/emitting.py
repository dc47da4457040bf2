"""`emit`: from a file to a folder of C."""

import re
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from snugfit.embedded.c.files import c_files
from snugfit.embedded.c.mains import self_test_source
from snugfit.embedded.c.packages import packaged
from snugfit.embedded.c.text import check_name
from snugfit.embedded.idx import to_idx
from snugfit.embedded.network import Network
from snugfit.embedded.pipeline import DEFAULT_PASSES, after_each, with_outputs
from snugfit.embedded.program import Compiler, Program
from snugfit.embedded.replacing import check_replaceable
from snugfit.embedded.settings import EmitSettings, FilePath, budget_of, region_of
from snugfit.embedded.tflite import read
from snugfit.embedded.vectors import vectors_for
from snugfit.errors import InputError
from snugfit.files import write_together


class Emitted(NamedTuple):
    arena_bytes: int
    weight_bytes: int  # of constants in flash; code comes on top of that
    files: tuple[Path, ...]


def emit(
    model: FilePath,
    output: FilePath,
    name: str,
    *,
    budget: int | str | None = None,
    outputs: Sequence[str | int] = (),
    passes: Sequence[str] = DEFAULT_PASSES,
    caller_buffers: bool = False,
    stream_input: bool = False,
    stream_output: bool = False,
    regions: Sequence[int | str] = (),
    arena_section: str | None = None,
    weights_section: str | None = None,
    package: str | None = None,
    separate_weights: bool = False,
    self_test: bool = False,
    idx_weights: bool = False,
    idx_vectors: bool = False,
    test_inputs: Sequence[FilePath] = (),
) -> Emitted:
    """Writes NAME.h and NAME.c into the folder `output`, or else raises and writes nothing.

    With no `budget`, the arena is the least that computes nothing twice. With one, the code is the
    fastest that fits. docs/microcontrollers.md describes the other options.
    """
    lists = {"outputs": outputs, "passes": passes, "regions": regions, "test_inputs": test_inputs}
    for option, value in lists.items():
        if isinstance(value, str) or not isinstance(value, Sequence):
            raise TypeError(f"{option} takes a list, as in [{value!r}]")
    settings = EmitSettings(
        budget=None if budget is None else budget_of(budget),
        outputs=outputs,
        passes=passes,
        caller_buffers=caller_buffers,
        stream_input=stream_input,
        stream_output=stream_output,
        regions=tuple(map(region_of, regions)),
        arena_section=arena_section,
        weights_section=weights_section,
        package=package,
        separate_weights=separate_weights,
        self_test=self_test,
        idx_weights=idx_weights,
        idx_vectors=idx_vectors,
        test_inputs=test_inputs,
    )
    built = build(Path(model), name, settings)
    files = {Path(output, file): content for file, content in built.files.items()}
    check_replaceable(files, [Path(model), *map(Path, test_inputs)])
    write_together(files)
    warn_of_leftovers(Path(output), name, built)
    return Emitted(built.program.arena_bytes, built.program.weight_bytes, tuple(files))


class Build(NamedTuple):
    history: list[tuple[str, Network]]  # the network as it was read, and after each pass
    program: Program
    files: dict[str, bytes]  # by their paths within the folder


def build(model: Path, name: str, settings: EmitSettings) -> Build:
    check_name(name)
    if settings.test_inputs and not (settings.self_test or settings.idx_vectors):
        raise InputError("test inputs are for a self-test or for IDX vectors; ask for one of them")
    network = with_outputs(read(model), settings.outputs)
    history = [("read", network), *after_each(network, settings.passes)]
    _, network = history[-1]
    program = Compiler.of(network, settings).compile(settings.limit)
    sections = settings.weights_section, settings.arena_sections
    texts = c_files(name, program, settings.separate_weights, *sections)
    data = dict(_weights(network)) if settings.idx_weights else {}
    if settings.self_test or settings.idx_vectors:
        vectors = vectors_for(network, list(map(Path, settings.test_inputs)))
        if settings.self_test:
            texts[f"{name}_test.c"] = self_test_source(
                name,
                program,
                *vectors,
                has_arena=bool(settings.arena_sections),
                has_main=settings.package != "arduino",  # a sketch has its core's
            )
        for side, arrays in zip(("input", "output"), vectors, strict=True):
            if settings.idx_vectors:
                data |= {f"{side}{at}": to_idx(array) for at, array in enumerate(arrays)}
    if settings.package:
        texts = packaged(settings.package, name, texts)
    files = {file: text.encode() for file, text in texts.items()}
    files |= {f"{name}_idx/{stem}.idx": content for stem, content in data.items()}
    return Build(history, program, files)


def warn_of_leftovers(folder: Path, name: str, built: Build) -> None:
    sources = f"{name}_weights.[ch]", f"{name}_arena.c", f"{name}_test.c"
    places = "", "src/", "examples/self_test/"  # the last two are Arduino's
    patterns = *(place + it for place in places for it in sources), f"{name}_idx/*.idx"
    found = (it.relative_to(folder).as_posix() for glob in patterns for it in folder.glob(glob))
    if old := sorted(set(found) - set(built.files)):
        listed = ", ".join(old[:3]) + f" and {len(old) - 3} more" * (len(old) > 3)
        warnings.warn(f"{folder} still has {listed} from an earlier run", stacklevel=3)


def _weights(network: Network) -> Iterator[tuple[str, bytes]]:
    """Yields the weights as the model lays them out, and not as the kernels do."""
    operands = dict.fromkeys(tensor for layer in network.layers for tensor in layer.operands)
    constants = ((tensor.name, tensor.data) for tensor in operands if tensor.data is not None)
    for number, (name, data) in enumerate(constants):
        plain = re.sub(r"\W+", "_", name.partition(";")[0], flags=re.ASCII)[-60:]
        yield f"weight{number}_{plain}", to_idx(data)
