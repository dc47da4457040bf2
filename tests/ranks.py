"""Runs a function in several processes, which are told what `torchrun` would tell them."""

import importlib.util
import multiprocessing
import os
import pickle
import signal
import socket
import sys
import time
import traceback
import warnings
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import torch

from snugfit.errors import BudgetWarning, ExactnessWarning

# Forked from a process that has imported torch and run nothing, so a rank starts at once.
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    ["torch._dynamo", "snugfit.distributed.api", "snugfit.runner", "pytest"]
)
PATIENCE = 240  # seconds, after which a job counts as hanging


@contextmanager
def reserved_port():
    """While it is bound, the system gives it to no other test. A server can still listen on it."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


def on_ranks(size, function, *args, killed=(), **kwargs):
    """What `function(*args, **kwargs)` returns on each rank; None on those that are `killed`.

    It has to be at the top level of its file, and finds its own rank with `rank()`.
    """
    call = function.__code__.co_filename, function.__name__, pickle.dumps((args, kwargs))
    with reserved_port() as port:
        ends = _ends_of(size, call, port, killed)
    failures = [f"rank {number}: {text}" for number, (text, _) in enumerate(ends) if text]
    assert not failures, "\n".join(failures)
    return [result for _, result in ends]


def _ends_of(size, call, port, killed):
    shared = {"WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size, "MASTER_PORT": port}
    jobs = []
    for number in range(size):
        mine, theirs = _CONTEXT.Pipe(duplex=False)
        told = {**os.environ, **shared, "RANK": number, "LOCAL_RANK": number}
        process = _CONTEXT.Process(target=_run, args=(*call, told, theirs))
        process.start()
        theirs.close()
        jobs.append((process, mine))
    deadline = time.monotonic() + PATIENCE
    try:
        return [
            (None, None) if number in killed else _end_of(pipe, deadline)
            for number, (_, pipe) in enumerate(jobs)
        ]
    finally:
        for process, _ in jobs:
            process.kill()
            process.join()


def rank():
    return int(os.environ.get("RANK", "0"))


def size():
    return int(os.environ.get("WORLD_SIZE", "1"))


def _end_of(pipe, deadline):
    try:
        if pipe.poll(max(0, deadline - time.monotonic())):
            return pickle.loads(pipe.recv_bytes())
    except EOFError:
        return "it died", None
    return "it hangs", None


def _run(path, name, arguments, environment, pipe):
    os.environ.update({key: str(value) for key, value in environment.items()})
    os.environ.update(MASTER_ADDR="127.0.0.1", GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    for kind in BudgetWarning, ExactnessWarning:
        warnings.simplefilter("error", kind)
    try:
        spec = importlib.util.spec_from_file_location(Path(path).stem, path)
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        args, kwargs = pickle.loads(arguments)
        result = partial(getattr(module, name), *args, **kwargs)()
        pipe.send_bytes(pickle.dumps((None, result)))
    except BaseException:
        pipe.send_bytes(pickle.dumps((traceback.format_exc(), None)))
        os._exit(1)  # so that the others notice
    time.sleep(PATIENCE)  # rank 0 holds the store, and the others may still be receiving
