"""The settings of `emit`, and the TOML file that can hold them."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from snugfit.cost.reading import blaming, check_version, read_text
from snugfit.cost.toml_text import parse_toml
from snugfit.embedded.pipeline import DEFAULT_PASSES
from snugfit.embedded.plugins import run_plugin
from snugfit.errors import InputError
from snugfit.units import MiB, parse_bytes

VERSION = 1
SWITCHES = (
    *("caller_buffers", "stream_input", "stream_output"),
    *("separate_weights", "self_test", "idx_weights", "idx_vectors"),
)
PACKAGES = "cmake", "zephyr", "arduino"
_MOST_REGIONS = 8

FilePath = str | os.PathLike[str]
Budget = int | str | tuple[int, ...] | None  # bytes, "min", or the bytes of each region


class Region(NamedTuple):
    """A stretch of RAM that a part of the arena may take."""

    nbytes: int
    section: str | None = None  # for the linker


@dataclass(frozen=True, kw_only=True)
class EmitSettings:
    budget: int | str | None = None  # bytes, or "min"
    outputs: Sequence[str | int] = ()
    passes: Sequence[str] = DEFAULT_PASSES
    caller_buffers: bool = False
    stream_input: bool = False
    stream_output: bool = False
    regions: Sequence[Region] = ()
    arena_section: str | None = None
    weights_section: str | None = None
    package: str | None = None
    separate_weights: bool = False
    self_test: bool = False
    idx_weights: bool = False
    idx_vectors: bool = False
    test_inputs: Sequence[FilePath] = ()

    def __post_init__(self) -> None:
        if self.regions and self.budget is not None:
            raise InputError("the sizes of regions are the budget, so give only one of the two")
        if self.regions and self.arena_section is not None:
            raise InputError("each region takes a section of its own, as in 64KiB:.sram2")
        if len(self.regions) > _MOST_REGIONS:
            raise InputError(f"there are {len(self.regions)} regions; the limit is {_MOST_REGIONS}")
        if self.package not in (None, *PACKAGES):
            raise InputError(f"the package {self.package!r} is none of {', '.join(PACKAGES)}")
        for section in (self.weights_section, *self.arena_sections):
            if section is not None and not re.fullmatch(r"[\w.$]{1,100}", section, re.ASCII):
                raise InputError(
                    f"{section!r} cannot name a section: use letters, digits, dots and underscores"
                )
        if self.weights_section and self.weights_section in self.arena_sections:
            raise InputError("weights are constant, so they cannot share the arena's section")

    @property
    def limit(self) -> Budget:
        return tuple(region.nbytes for region in self.regions) or self.budget

    @property
    def arena_sections(self) -> list[str | None]:
        """The section of each part of the arena, or no parts if the caller defines the arena."""
        whole = [] if self.arena_section is None else [self.arena_section]
        return [region.section for region in self.regions] or [*whole]


def region_of(value: object) -> Region:
    """Parses a region: bytes, or text such as "64 KiB" or "64KiB:.sram2"."""
    if isinstance(value, str):
        size, colon, section = value.partition(":")
        return Region(parse_bytes(size), section.strip() if colon else None)
    if type(value) is int and value >= 0:
        return Region(value)
    raise ValueError('expected a number of bytes, or text such as "64 KiB" or "64KiB:.sram2"')


def budget_of(value: object) -> int | str:
    """Parses a budget: bytes, or "min"."""
    if isinstance(value, str):
        value = "min" if value.strip().lower() == "min" else parse_bytes(value)
    if value == "min" or (isinstance(value, int) and not isinstance(value, bool) and value >= 0):
        return value
    raise ValueError('expected a number of bytes, text such as "32 KiB", or "min"')


def read_config(path: Path) -> dict[str, Any]:
    """Returns the settings in a TOML file, and runs the plugins that it names."""
    with blaming(path):
        document = parse_toml(read_text(path, "a TOML file of settings", MiB))
        check_version(document.get("version", VERSION), VERSION)
        found: dict[str, Any] = _checked(document)
        found.pop("version", None)
        for plugin in found.pop("plugins", ()):
            run_plugin(path.parent / plugin)
    if "test_inputs" in found:
        found["test_inputs"] = [path.parent / name for name in found["test_inputs"]]
    return found


def _checked(document: dict[str, Any]) -> Any:
    from pydantic import AfterValidator, BeforeValidator, PlainValidator, StrictInt

    from snugfit.cost.schema import FLAG, TEXT, Checker, table

    def listed(item: Any) -> Any:
        """Returns the type of a list for which one item may stand."""
        return Annotated[
            tuple[item, ...], BeforeValidator(lambda it: it if isinstance(it, list) else [it])
        ]

    tensor = Annotated[TEXT, BeforeValidator(lambda it: str(it) if type(it) is int else it)]
    fields = {
        "version": StrictInt,
        "budget": Annotated[Any, PlainValidator(budget_of)],
        "outputs": listed(tensor),
        "regions": listed(Annotated[Any, PlainValidator(region_of)]),
        **dict.fromkeys(["arena_section", "weights_section"], TEXT),
        "package": Annotated[TEXT, AfterValidator(str.lower)],
        **dict.fromkeys(["passes", "plugins", "test_inputs"], listed(TEXT)),
        **dict.fromkeys(SWITCHES, FLAG),
    }
    return Checker(table(fields))(document)
