"""The keys of a device file, and the `Hardware` that they describe. See docs/devices.md."""

import re
from collections.abc import Callable
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, PlainValidator, StrictInt, StrictStr

from snugfit.cost.device import Device, Tier
from snugfit.cost.hardware import Chip, Cluster, Core, Hardware, Link
from snugfit.cost.reading import check_version
from snugfit.cost.schema import Checker, number, table
from snugfit.cost.typical import FAMILIES, TYPICAL
from snugfit.errors import InputError
from snugfit.units import parse_bytes, parse_flop_rate, parse_rate, parse_seconds

VERSION = 1
PRECISIONS = ("float64", "float32", "tf32", "bfloat16", "float16", "int8")
MOST_DEVICES = 1024  # in a cluster
TIERS = ("host", "disk")  # fastest first

Settings = dict[str, Any]  # the keys that a file sets, in bytes and seconds


def _measure(parse: Callable[[str], float], example: str, least: float, most: float) -> Any:
    def read(value: object) -> float:
        if not isinstance(value, str) or not re.search(r"[^\d\s.]\s*$", value):
            raise ValueError(f'expected a number and its unit in quotes, such as "{example}"')
        amount = parse(value)
        if not least <= amount <= most:
            problem = "that is too large" if amount > most else "expected more than zero"
            raise ValueError(f'{problem}; a typical value is "{example}"')
        return amount

    return Annotated[float, PlainValidator(read)]


def _size(text: str) -> int:
    if re.search(r"[MGT]i?b\s*$", text):
        raise ValueError("a small b stands for bits; give the size in bytes, as in GB or GiB")
    return parse_bytes(text)


def _share(value: object) -> float:
    if isinstance(value, str) and (percent := re.fullmatch(r"\s*(\d+\.?\d*)\s*%\s*", value)):
        value = float(percent[1]) / 100
    if isinstance(value, bool) or not isinstance(value, int | float) or not 1e-6 <= value <= 1:
        raise ValueError('expected a share of the peak above 0 and up to 1, such as 0.7 or "70%"')
    return float(value)


def _each_way(rate: float | None = None, **tier: float) -> Settings:
    # Spelled out now, so that `rate` replaces the `read_rate` and `write_rate` of a base.
    return tier if rate is None else {"read_rate": rate, "write_rate": rate, **tier}


def _removable(shape: Any) -> Any:
    """`false` takes away the table of a base."""
    return Annotated[shape | None, BeforeValidator(lambda it: None if it is False else it)]


def _with_bare_keys(data: object) -> object:
    """A family is typed as batch_norm, or as "batch norm" from a report."""
    if not isinstance(data, dict):
        return data
    return {re.sub("[ -]", "_", key): value for key, value in data.items()}


def _by_family(**factors: float) -> Settings:
    return {_FAMILY_KEYS[key]: factor for key, factor in factors.items()}


def _lower(value: object) -> object:
    return value.strip().lower() if isinstance(value, str) else value


def _one_line(text: str) -> str:
    tidy = " ".join(text.split())
    if re.search(r"[\x00-\x1f\x7f-\x9f]", tidy):  # they would steer the terminal that shows it
        raise ValueError("expected text with no control characters")
    return tidy


_TEXT = Annotated[StrictStr, AfterValidator(_one_line)]
_SIZE = _measure(_size, "80 GiB", 1, 2**62)
_RATE = _measure(parse_rate, "25 GB/s", 1, 1e24)
_FLOP_RATE = _measure(parse_flop_rate, "67 TFLOP/s", 1, 1e24)
_TIME = _measure(parse_seconds, "5 us", 0, 3600)
_SHARE = Annotated[float, PlainValidator(_share)]
_COUNT = number(int, 10**6, positive=True)
_FAMILY_KEYS = {family.replace(" ", "_"): family for family in FAMILIES}
_SLOWDOWN: Any = Annotated[
    table(dict.fromkeys(_FAMILY_KEYS, number(float, 1000, positive=True)), build=_by_family),
    BeforeValidator(_with_bare_keys),
]
_LINK = table({"rate": _RATE, "latency": _TIME})
_TIER = table(
    {"capacity": _SIZE, "rate": _RATE, "read_rate": _RATE, "write_rate": _RATE, "latency": _TIME},
    build=_each_way,
)
_CLUSTER = table(
    {"hosts": _COUNT, "devices_per_host": _COUNT, "within_host": _LINK, "between_hosts": _LINK}
)
# No key is required of one file, since its base may have it.
_check = Checker(
    table(
        {
            "version": StrictInt,
            "base": StrictStr,
            "name": _TEXT,
            "description": _TEXT,
            "sources": tuple[_TEXT, ...],
            "chip": Annotated[Chip, BeforeValidator(_lower)],
            "core": Annotated[Core, BeforeValidator(_lower)],
            "memory": _SIZE,
            "memory_rate": _RATE,
            "flash": _SIZE,
            "launch": _TIME,
            "compute": table(dict.fromkeys(PRECISIONS, _FLOP_RATE)),
            "efficiency": table({"compute": _SHARE, "memory": _SHARE}),
            "slowdown": _SLOWDOWN,
            **dict.fromkeys(TIERS, _removable(_TIER)),
            "cluster": _removable(_CLUSTER),
        }
    )
)


def settings_of(document: dict[str, Any]) -> Settings:
    check_version(document.get("version", 1), VERSION)  # first: a newer file has unknown keys
    settings: Settings = _check(document)
    return settings


def hardware_of(settings: Settings, name: str) -> Hardware:
    chip = _needed(settings, "chip", '"gpu", "tpu", "cpu" or "mcu", or else a base = "h100"')
    memory = _needed(settings, "memory", 'a size, such as "80 GiB"')
    memory_rate = _needed(settings, "memory_rate", 'a rate, such as "3.35 TB/s"')
    _needed(settings, "compute.float32", 'a rate, such as "67 TFLOP/s"')
    typical, efficiency = TYPICAL[chip], settings.get("efficiency", {})
    compute_share = efficiency.get("compute", typical.compute_efficiency)
    flop_rates = {key: peak * compute_share for key, peak in settings["compute"].items()}
    speeds = Device(
        flop_rate=flop_rates["float32"],
        memory_rate=memory_rate * efficiency.get("memory", typical.memory_efficiency),
        launch=settings.get("launch", typical.launch),
        tiers=tuple(_tier(settings, tier) for tier in TIERS if settings.get(tier) is not None),
        slowdown={**typical.slowdown, **settings.get("slowdown", {})},
        most_elements=typical.most_elements,
        flop_rates=flop_rates,
        asynchronous=chip in (Chip.GPU, Chip.TPU),
    )
    return Hardware(
        name=settings.get("name") or name,
        description=settings.get("description") or f"a virtual {chip.upper()}",
        chip=chip,
        memory=memory,
        speeds=speeds,
        sources=settings.get("sources", ()),
        cluster=_cluster(settings),
        record_seconds=typical.record_seconds,
        flash=settings.get("flash", 0),
        core=settings.get("core"),
    )


def _tier(settings: Settings, name: str) -> Tier:
    rate = f'a rate such as "25 GB/s", or {name}.rate for both ways'
    return Tier(
        name,
        capacity=_needed(settings, f"{name}.capacity", 'a size, such as "256 GiB"'),
        read_rate=_needed(settings, f"{name}.read_rate", rate),
        write_rate=_needed(settings, f"{name}.write_rate", rate),
        latency=settings[name].get("latency", 0.0),
    )


def _cluster(settings: Settings) -> Cluster | None:
    cluster = settings.get("cluster") or {}
    hosts, devices = cluster.get("hosts", 1), cluster.get("devices_per_host", 1)
    if hosts * devices > MOST_DEVICES:
        raise InputError(
            f"cluster has {hosts * devices:,} devices: expected at most {MOST_DEVICES:,}. Beyond "
            "that, the layout of the network decides the time, and a device file cannot state it."
        )

    def link(name: str, members: int) -> Link | None:
        if members == 1:
            return None
        rate = _needed(settings, f"cluster.{name}.rate", 'a rate each way, such as "400 Gb/s"')
        return Link(rate, cluster[name].get("latency", 0.0))

    if hosts * devices == 1:
        return None
    return Cluster(hosts, devices, link("within_host", devices), link("between_hosts", hosts))


def _needed(settings: Settings, field: str, expected: str) -> Any:
    value: Any = settings
    for key in field.split("."):
        if key not in value:
            raise InputError(f"{field} is missing: expected {expected}")
        value = value[key]
    return value
