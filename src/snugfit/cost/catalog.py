"""Finds virtual devices: the presets, and TOML files with the bases that they start from."""

import difflib
import os
import re
from pathlib import Path
from typing import Any

from snugfit.cost.hardware import Hardware
from snugfit.cost.reading import blaming, read_text
from snugfit.cost.toml_text import parse_toml
from snugfit.errors import InputError
from snugfit.units import MiB

_PRESETS = Path(__file__).with_name("presets")
_REAL = ("cpu", "cuda")
_MOST_BASES = 32


def presets() -> dict[str, Hardware]:
    return {name: virtual(name) for name in _preset_names()}


def virtual(name_or_path: str | os.PathLike[str]) -> Hardware:
    """Returns a preset, by its name, or the device that a TOML file describes."""
    from snugfit.cost.device_file import hardware_of

    path = _locate(name_or_path, Path(), _REAL)
    settings = _settings(path, ())
    with blaming(path):
        return hardware_of(settings, path.stem)


def _preset_names() -> list[str]:
    return sorted(path.stem for path in _PRESETS.glob("*.toml"))


def _locate(name_or_path: str | os.PathLike[str], folder: Path, others: tuple[str, ...]) -> Path:
    """A preset's name wins over a file of that name, which "./name" reaches."""
    typed = os.fspath(name_or_path)
    if "\0" in typed:
        raise InputError(f"{typed!r} is neither a device's name nor a path")
    names = {_bare(name): name for name in _preset_names()}
    if isinstance(name_or_path, str) and _bare(typed) in names:
        return _PRESETS / f"{names[_bare(typed)]}.toml"
    path = folder / os.path.expanduser(typed)  # noqa: PTH111 (Path's raises for an unknown user)
    looks_like_a_path = not isinstance(name_or_path, str) or re.search(r"(?i)[/\\]|\.toml$", typed)
    if looks_like_a_path or os.path.isfile(path):  # noqa: PTH113 (Path's raises for a long name)
        return path
    raise InputError(_unknown(typed, names, others))


def _bare(name: str) -> str:
    return re.sub(r"[\s_\u2010-\u2015-]", "", name.lower())


def _unknown(typed: str, names: dict[str, str], others: tuple[str, ...]) -> str:
    bare, known = _bare(typed)[:100], {**names, **{name: name for name in others}}
    listed = f"the presets are {', '.join(names.values())}, and a TOML file describes any other"
    if bare.partition(":")[0] in _REAL:
        return f"{typed!r} is a real device, and a virtual one is needed here; {listed}"
    near = [key for key in known if len(bare) > 1 and (key in bare or bare in key)]
    near = near or difflib.get_close_matches(bare, known)
    guess = f" (did you mean {' or '.join(known[key] for key in near)}?)" if near else ""
    return f"there is no device {typed[:100]!r}{guess}; {listed}"


def _settings(path: Path, children: tuple[Path, ...]) -> dict[str, Any]:
    """Returns what the file sets, over what its bases set."""
    from snugfit.cost.device_file import settings_of

    with blaming(path):
        own = settings_of(parse_toml(read_text(path, "a device file", MiB)))
        if "base" not in own:
            return own
        with blaming("base"):
            if any(map(path.samefile, children)):
                raise InputError("these files start from each other, in a cycle")
            if len(children) == _MOST_BASES:
                raise InputError(f"expected at most {_MOST_BASES} bases in a row")
            base = _settings(_locate(own["base"], path.parent, ()), (*children, path))
    base.pop("name", None)
    if base.get("description"):  # it may no longer be true
        base["description"] = f"based on {base['description'].removeprefix('based on ')}"
    sources = dict.fromkeys((*base.get("sources", ()), *own.get("sources", ())))
    return {**_merged(base, own), "sources": tuple(sources)}


def _merged(base: Any, own: Any) -> Any:
    if not (isinstance(base, dict) and isinstance(own, dict)):
        return own
    return {**base, **{key: _merged(base.get(key), value) for key, value in own.items()}}
