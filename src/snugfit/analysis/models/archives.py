"""Copies a .pt2 archive without its data. torch has no way to load a program and no weights."""

import io
import json
import math
import zipfile
import zlib
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from snugfit.analysis.models.failures import cause
from snugfit.errors import InputError

_TABLES = ("_weights_config.json", "_constants_config.json")
_DAMAGE = (
    zipfile.BadZipFile,
    zlib.error,
    EOFError,
    ValueError,
    LookupError,
    TypeError,
    AttributeError,
)


def weightless_archive(path: Path) -> tuple[io.BytesIO, list[tuple[str, str]]]:
    """Returns the archive as if it had been exported on the meta device, and its tied weights."""
    if not path.is_file():
        near = get_close_matches(str(path), list(map(str, path.parent.glob("*.pt2"))), 1)
        raise InputError(
            f"there is no file {path}." + (f" Did you mean {near[0]}?" if near else "")
        )
    copy, twins = io.BytesIO(), []
    try:
        with zipfile.ZipFile(path) as source, zipfile.ZipFile(copy, "w") as target:
            _check_contents(path, source.namelist())
            for name in source.namelist():
                within = name.partition("/")[2]
                if within.endswith(_TABLES):
                    table = json.loads(source.read(name))
                    twins += _hollow_out(path, table["config"])
                    target.writestr(name, json.dumps(table))
                    for entry in table["config"].values():
                        target.writestr(f"{name.rpartition('/')[0]}/{entry['path_name']}", b"")
                elif within.startswith("models/"):
                    program = json.loads(source.read(name), object_hook=_on_cpu)
                    target.writestr(name, json.dumps(program))
                elif within.startswith("data/sample_inputs/"):  # the graph has their shapes too
                    target.writestr(name, b"")
                elif not within.startswith(("data/", "extra/")):
                    target.writestr(name, source.read(name))
    except InputError:
        raise
    except _DAMAGE as error:
        raise InputError(f"{path} is not a file from torch.export.save: {cause(error)}") from None
    copy.seek(0)
    return copy, twins


def _check_contents(path: Path, names: list[str]) -> None:
    if any(name.endswith("/models/model.json") for name in names):
        if any(name.endswith(_TABLES[0]) for name in names):
            return
    elif not any("serialized_exported_program" in name for name in names):
        raise InputError(
            f"{path} holds no exported program; expected a file from torch.export.save"
        )
    raise InputError(
        f"{path} is in the format of an old torch. Load it there, and export it again."
    )


def _hollow_out(path: Path, table: dict[str, Any]) -> list[tuple[str, str]]:
    firsts: dict[str, str] = {}
    twins = []
    for number, (name, entry) in enumerate(table.items()):
        if entry["use_pickle"] or not entry["tensor_meta"]:
            raise InputError(
                f"{path}: {name} is a pickled object, such as a quantized weight; expected a "
                "plain tensor"
            )
        layout = entry["tensor_meta"]
        first = firsts.setdefault(json.dumps([entry["path_name"], layout]), name)
        twins += [(name, first)] * (first != name)
        # Each gets a storage of its own, so a view of another becomes dense.
        sizes = [size["as_int"] for size in layout["sizes"]]
        old = zip(sizes, layout["strides"], strict=True)
        if sum((size - 1) * step["as_int"] for size, step in old) >= math.prod(sizes):
            layout["strides"] = [{"as_int": math.prod(sizes[at + 1 :])} for at in range(len(sizes))]
        layout |= {"storage_offset": {"as_int": 0}, "device": {"type": "meta", "index": None}}
        entry["path_name"] = f"{entry['path_name'].rpartition('_')[0]}_{number}"
    return twins


def _on_cpu(item: dict[str, Any]) -> dict[str, Any]:
    """A program that was exported on a GPU can be planned where there is none."""
    return {"type": "cpu", "index": None} if item.keys() == {"type", "index"} else item
