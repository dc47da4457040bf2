"""Starts the process group, also after `torchrun` has restarted the job.

`torchrun` keeps its store through a restart, so ranks can read the addresses of dead processes.
Its count of restarts cannot tell the attempts apart, since each machine keeps its own.
"""

import os
import socket
import sys
import time
from contextlib import suppress
from datetime import timedelta
from functools import cache
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from snugfit.backends import KINDS, accelerators, backend_for
from snugfit.errors import RankError

LOOPBACK = "127.0.0.1"
_PAUSE = 0.01  # seconds


def start_group(timeout: float) -> None:
    patience = timedelta(seconds=timeout)
    if is_local := _is_on_one_machine():
        keep_to_loopback()
    try:
        store, rank, size = _connect(is_local, patience)
        ours = dist.PrefixStore("snugfit", store)
        attempt = _ask(ours, rank) if rank else _answer(ours, size, timeout)
        fresh = dist.PrefixStore(f"attempt {attempt}", ours)
        dist.init_process_group(
            _libraries(), store=fresh, rank=rank, world_size=size, timeout=patience
        )
    except dist.DistError as error:
        raise RankError(f"the ranks of this job did not all join: {error}") from error


def keep_to_loopback() -> None:
    """Makes Gloo and NCCL listen on loopback, unless the user has named an interface for them."""
    for name in {"lo", "lo0"} & {name for _, name in socket.if_nameindex()}:
        for kind in KINDS:
            for variable, value in backend_for(torch.device(kind)).interface_settings(name).items():
                os.environ.setdefault(variable, value)


@cache
def loopback_store(port: int) -> dist.TCPStore:
    """Serves a store for the rest of this process's life. Port 0 stands for any free one.

    Left to bind its own socket, torch's store takes every interface, whatever address it is given.
    """
    listener = socket.create_server((LOOPBACK, port))
    return dist.TCPStore(
        LOOPBACK,
        listener.getsockname()[1],
        is_master=True,
        wait_for_workers=False,
        multi_tenant=True,
        master_listen_fd=listener.detach(),
    )


def deprioritize_gloo() -> None:
    """Makes Gloo's socket thread a batch thread.

    Gloo's thread for sockets spins while another holds a lock. With every core busy it would push
    that one off its core, for milliseconds at a time, which a batch thread never does.
    """
    for thread in Path("/proc/self/task").iterdir() if sys.platform == "linux" else ():
        with suppress(OSError):  # it has ended, or the system forbids this
            if (thread / "comm").read_text().startswith("gloo_tcp"):
                os.sched_setscheduler(int(thread.name), os.SCHED_BATCH, os.sched_param(0))


def _is_on_one_machine() -> bool:
    if local_size := os.environ.get("LOCAL_WORLD_SIZE"):
        return int(local_size) == int(os.environ["WORLD_SIZE"])
    address = os.environ.get("MASTER_ADDR", "")
    return address in ("localhost", "::1") or address.startswith("127.")


def _connect(is_local: bool, patience: timedelta) -> tuple[Any, int, int]:
    """Returns the job's store, which `torchrun` or else rank 0 serves, this rank and the size."""
    has_agent = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    if has_agent or not (is_local and os.environ.get("MASTER_PORT")):
        return next(dist.rendezvous("env://", timeout=patience))  # type: ignore[no-any-return]
    port, rank, size = (int(os.environ[name]) for name in ("MASTER_PORT", "RANK", "WORLD_SIZE"))
    if rank == 0:
        loopback_store(port)
    return dist.TCPStore(LOOPBACK, port, timeout=patience), rank, size


def _libraries() -> str:
    """Returns the `backend` argument for all kinds of device that this process has."""
    devices = torch.device("cpu"), *accelerators()
    by_kind = {device.type: backend_for(device).collective_library() for device in devices}
    if len(set(by_kind.values())) == 1:
        return by_kind["cpu"]
    return ",".join(f"{kind}:{library}" for kind, library in by_kind.items())


def _ask(store: Any, rank: int) -> int:
    """Asks rank 0 for the number of this attempt, with a new ticket, which has no old answer."""
    ticket = store.add(f"tickets of {rank}", 1)
    attempt = int(store.get(f"answer to {rank}, {ticket}"))
    store.set(f"{rank} is in {attempt}", "")
    return attempt


def _answer(store: Any, size: int, timeout: float) -> int:
    """Gives the other ranks the number of a new attempt, and returns it. Rank 0 cannot tell an old
    ticket from a new one, so it answers until it is heard."""
    attempt: int = store.add("attempts", 1)
    missing, deadline = list(range(1, size)), time.monotonic() + timeout
    while missing := [rank for rank in missing if not store.check([f"{rank} is in {attempt}"])]:
        if time.monotonic() > deadline:
            raise RankError(f"rank {missing[0]} of {size} did not join within {timeout:g} seconds")
        for rank in missing:
            store.set(f"answer to {rank}, {store.add(f'tickets of {rank}', 0)}", str(attempt))
        time.sleep(_PAUSE)
    return attempt
