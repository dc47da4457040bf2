"""This machine's devices, with speeds that are measured once and then cached."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from snugfit.analysis import store
from snugfit.backends import backend_for
from snugfit.cost import Device, Hardware, Tier

_found: dict[Path, dict[str, Any]] = {}


def calibrated(device: torch.device, spill_dir: Path | None, again: bool = False) -> Hardware:
    """Returns a device with its measured speeds. The disk of a `spill_dir` is one of its tiers."""
    figures = _figures("device", device, "", again)
    tiers = figures["tiers"]
    if spill_dir:
        tiers = tiers + _figures("disk", device, str(spill_dir), again)["tiers"]
    backend, threads = backend_for(device), torch.get_num_threads()
    speeds = Device(**figures["speeds"] | {"asynchronous": not backend.shares_ram})
    return Hardware(
        name=str(device),
        description=backend.name()
        + f", {threads} thread{'s' * (threads > 1)}" * backend.shares_ram,
        chip=backend.chip,
        memory=backend.total_bytes(),
        speeds=replace(speeds, tiers=tuple(Tier(**tier) for tier in tiers)),
        virtual=False,
        page_seconds=figures["page_seconds"],
        record_seconds=figures["record_seconds"],
    )


def _figures(kind: str, device: torch.device, folder: str, again: bool) -> dict[str, Any]:
    path = store.path_of(kind, device, folder, os.environ.get("THP_MEM_ALLOC_ENABLE"))
    if again or not (figures := store.load(path) or _found.get(path)):
        figures = _found[path] = _probed(kind, device, folder)
        store.save(path, figures)
    return figures


def _probed(kind: str, device: torch.device, folder: str) -> dict[str, Any]:
    """Measures in a process of its own, which leaves this one's memory and random state alone."""
    if sys.stderr and sys.stderr.isatty():
        print(f"snugfit: measuring the {kind} ({folder or device}), once", file=sys.stderr)
    arguments = kind, str(device), str(torch.get_num_threads()), folder
    done = subprocess.run(
        [sys.executable, "-P", "-m", "snugfit.analysis.probes", *arguments],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
        capture_output=True,
        text=True,
        check=False,
    )
    if done.returncode:
        reason = done.stderr.strip().rpartition("\n")[2] or f"exit status {done.returncode}"
        raise ChildProcessError(f"the {kind} ({folder or device}) could not be measured: {reason}")
    return json.loads(done.stdout.strip().rpartition("\n")[2])  # type: ignore[no-any-return]
