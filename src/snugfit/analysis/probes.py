"""Measures a device or a disk, and prints JSON. `calibration` runs it in a process of its own."""

import json
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, replace
from functools import partial
from itertools import count
from pathlib import Path
from statistics import median
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from snugfit.analysis.dry_run import Job, recorded
from snugfit.analysis.pricing import mapped_bytes, roofline
from snugfit.analysis.stopwatch import seconds_of
from snugfit.api import fit, release
from snugfit.capture.families import POINTWISE
from snugfit.capture.prediction import Prediction
from snugfit.capture.synthetic_inputs import runnable
from snugfit.cost import Chip, Device, Tier
from snugfit.engine.planning import Planning
from snugfit.runtime.machine import Machine, open_machine
from snugfit.runtime.transfers import Backing, allocate, as_bytes
from snugfit.units import MiB, TiB

_TYPES = ["float32", "float64", "bfloat16", "float16"]
_LONGEST_SIDE = 8192  # of a product; that is over a millisecond on an H100
_BEYOND_CACHES = {Chip.CPU: 64 * MiB, Chip.GPU: 256 * MiB}
_TRANSFER, _TRANSFERS = 32 * MiB, 8
_ROUNDS = 3  # of all probes in turn, since a shared machine's speed changes from second to second
_LONG_ENOUGH = 0.01  # seconds of one probe in one round

Prepare = Callable[[], Callable[[], Any]]


class _Layers(nn.Module):
    """One kernel of each family, or a few where sizes matter."""

    def forward(self, nbytes: int, device: torch.device) -> list[Tensor]:
        def new(*shape: int) -> Tensor:
            return torch.empty(shape, device=device, requires_grad=True)

        def image(channels: int, share: int = 1) -> Tensor:
            side = int((nbytes // share / 4 / channels) ** 0.5)
            return new(1, side, side, channels).permute(0, 3, 1, 2)

        rows, maps = new(nbytes // 4096, 1024), image(64)
        heads = new(1, nbytes // (16 * MiB), 2048, 64)
        return [
            F.conv2d(image(64, 4), new(64, 64, 3, 3), padding=1),
            F.conv2d(image(16, 4), new(16, 16, 3, 3), padding=1),
            F.conv2d(image(24, 4), new(96, 24, 1, 1)),
            F.conv2d(image(64, 4), new(256, 64, 1, 1)),
            F.conv2d(image(512, 8), new(256, 512, 1, 1)),
            F.conv2d(image(3, 8).detach(), new(32, 3, 5, 5), stride=2),
            F.conv2d(image(96, 2), new(96, 1, 3, 3), groups=96),
            F.conv2d(image(16, 64).double(), new(16, 16, 3, 3).double()),
            F.linear(new(nbytes // 65536, 768), new(2048, 768)),
            F.scaled_dot_product_attention(heads, heads, heads),
            F.batch_norm(maps, None, None, new(64), new(64), training=True),
            F.group_norm(maps, 8, new(64), new(64)),
            F.layer_norm(rows, (1024,), new(1024), new(1024)),
            F.max_pool2d(image(64, 2), 3, 2, 1),
            F.interpolate(image(64, 8), scale_factor=2.0, mode="bilinear"),
            *(F.softmax(rows, 1), F.gelu(rows), F.silu(rows), rows.mean(1), rows.relu() * rows),
            F.dropout(new(nbytes // 16), 0.1),
        ]


def of_device(machine: Machine) -> dict[str, Any]:
    device = machine.device
    elements = _BEYOND_CACHES[machine.backend.chip] // 2
    sides = {
        kind: _long_product(machine, kind)
        for kind in [*_TYPES, *["tf32"] * machine.backend.has_tf32]
    }
    kernels = [kernel for kernel in _kernels(machine) if kernel.family != POINTWISE]
    probes: dict[object, Prepare] = {
        "memory": partial(_addition, device, elements),
        "launch": partial(_addition, device, 1),
        **{kind: partial(_product, device, kind, side) for kind, side in sides.items()},
        **{kernel.key: partial(runnable, kernel) for kernel in kernels},
    }
    rounds = [{name: _seconds(machine, it) for name, it in probes.items()} for _ in range(_ROUNDS)]
    took = {name: median(seconds[name] for seconds in rounds) for name in probes}
    rates = {kind: 2 * side**3 / took[kind] for kind, side in sides.items()}
    speeds = Device(
        rates["float32"], 12 * elements / took["memory"], took["launch"], flop_rates=rates
    )
    slowdown = {
        family: sum(took[k.key] for k in kernels if k.family == family)
        / sum(roofline(k, speeds) for k in kernels if k.family == family)
        for family in sorted({kernel.family for kernel in kernels})
    }
    speeds = replace(speeds, slowdown=slowdown, most_elements=machine.backend.most_elements)
    return {
        "speeds": asdict(speeds),
        "tiers": [asdict(_tier(machine, backing)) for backing in machine.backings.values()],
        "page_seconds": _page_seconds(machine, kernels) if machine.backend.shares_ram else 0.0,
        "record_seconds": _record_seconds(machine),
    }


def _seconds(machine: Machine, prepare: Prepare) -> float:
    machine.allocator.open(TiB)
    with torch.no_grad():
        run = prepare()
        run()
        seconds = seconds_of(machine, run, fewest=1, long_enough=_LONG_ENOUGH)
    machine.allocator.close()
    torch.backends.cuda.matmul.fp32_precision = "ieee"
    return seconds


def _addition(device: torch.device, elements: int) -> Callable[[], Any]:
    return partial(torch.add, *(torch.full((elements,), 0.5, device=device) for _ in range(2)))


def _product(device: torch.device, precision: str, side: int) -> Callable[[], Any]:
    torch.backends.cuda.matmul.fp32_precision = "tf32" if precision == "tf32" else "ieee"
    matrix = torch.rand(side, side, device=device).to(getattr(torch, precision, torch.float32))
    return partial(torch.mm, matrix, matrix)


def _long_product(machine: Machine, precision: str) -> int:
    """Returns the least side that takes long enough to time: a CPU may only emulate a type."""
    side, least = 128, 0.005 if machine.backend.shares_ram else 0.001
    product = partial(_product, machine.device, precision)
    while side < _LONGEST_SIDE and _seconds(machine, partial(product, side)) < least:
        side *= 2
    return side


def _kernels(machine: Machine) -> Iterator[Prediction]:
    job = Job(_Layers(), (_BEYOND_CACHES[machine.backend.chip], machine.device))
    with recorded(job, machine, Planning(TiB, (), machine.allocator)) as recording:
        found = [kernel.prediction for kernel in recording.tape.kernels]
        found += [kernel for node in recording.call.expected for kernel, _ in node.formula.kernels]
    yield from {kernel.key: kernel for kernel in found if kernel.traffic > MiB}.values()


class _Light(nn.Sequential):
    def forward(self, rows: Tensor, label: str = "") -> Tensor:
        return super().forward(rows)  # type: ignore[no-any-return]


def _record_seconds(machine: Machine) -> float:
    """Measures Python's time to record an op, find its plan again, and carry that out."""
    layers = ((nn.Linear(64, 64), nn.LayerNorm(64), nn.GELU()) for _ in range(24))
    model = _Light(*(layer for three in layers for layer in three)).to(machine.device)
    rows, labels = torch.ones(64, 64, device=machine.device), map(str, count())

    def step() -> None:
        model.zero_grad()
        model(rows, next(labels)).sum().backward()  # a call of a new kind is always recorded

    plain = _median_seconds(machine, step)
    fit(model, "1GiB", methods=())
    planned = _median_seconds(machine, step, 9)
    release(model)
    ops = 2 * len(model) + len(model) // 3  # a linear layer's transposed weight has a node too
    return max(0.0, planned - plain) / ops


def _median_seconds(machine: Machine, run: Callable[[], Any], repeats: int = 7) -> float:
    times = []
    for _ in range(repeats):
        began = machine.clock()
        run()
        times.append(machine.clock() - began)
    return median(times)


def _page_seconds(machine: Machine, kernels: list[Prediction]) -> float:
    """Measures what kernels lose under torch's allocator, for each byte that it maps and unmaps.

    Filling a new tensor would show less: a fault in the midst of a kernel costs half as much again.
    """
    lost, nbytes = 0.0, 0
    for kernel in filter(mapped_bytes, kernels):
        in_arena = _seconds(machine, partial(runnable, kernel))
        machine.allocator.release()
        with torch.no_grad():
            lost += _median_seconds(machine, runnable(kernel), _ROUNDS) - in_arena
        nbytes += mapped_bytes(kernel)
    return max(0.0, lost) / nbytes


def _tier(machine: Machine, backing: Backing) -> Tier:
    machine.allocator.open(TiB)
    storages = [allocate(_TRANSFER, machine.device) for _ in range(2)]
    for storage in storages:
        as_bytes(storage).fill_(1)
    pairs = [(storages[n % 2], backing.reserve(_TRANSFER)) for n in range(_TRANSFERS)]
    nbytes = _TRANSFER * _TRANSFERS
    write, read = (
        _median_seconds(machine, lambda move=move: move(pairs).wait(), 3)  # type: ignore[misc]
        for move in (backing.store, backing.load)
    )
    drag = _drag(machine, backing, pairs) / (2 * nbytes) if machine.backend.shares_ram else 0.0
    machine.allocator.close()
    rates = {"write_rate": nbytes / write, "read_rate": nbytes / read}
    return replace(backing.describe(), drag=drag, **rates)  # type: ignore[arg-type]


def _drag(machine: Machine, backing: Backing, pairs: Any) -> float:
    """Returns the seconds that compute loses while the pairs go out and come back."""
    matrix = torch.rand(768, 768)
    work, losses = partial(torch.mm, matrix, matrix), []
    for _ in range(3):
        alone = sum(_median_seconds(machine, work, 1) for _ in range(16)) / 16
        began, products = time.perf_counter(), 0
        for move in backing.store, backing.load:
            transfer: Any = move(pairs)
            while not all(future.done() for future in transfer.futures):
                work()
                products += 1
        losses.append(time.perf_counter() - began - products * alone)
    return max(0.0, median(losses))


def main(kind: str, name: str, threads: str, folder: str) -> None:
    torch.set_num_threads(int(threads))
    if kind == "disk":
        machine = open_machine(torch.device(name), Path(folder), 0, None)
        figures = {"tiers": [asdict(_tier(machine, machine.backings["disk"]))]}
    else:
        figures = of_device(machine := open_machine(torch.device(name), None, None, 0))
    machine.close()
    print(json.dumps(figures))


if __name__ == "__main__":
    main(*sys.argv[1:])
