"""An accelerator's tiers, played on a CPU: transfers finish late and out of order, and memory is
poisoned when it is freed or not yet filled."""

import random
import threading
import time
from collections import defaultdict, deque
from types import SimpleNamespace

import pytest
import torch
from tiles import close_when_tiled
from torch import nn
from twins import batch, same_when_fitted, stack, train

from snugfit.backends import backend_for
from snugfit.graph import Free
from snugfit.runtime import executor
from snugfit.runtime.blocks import Blocks
from snugfit.runtime.disk import Disk
from snugfit.runtime.loops import LoopRunner
from snugfit.runtime.machine import Machine
from snugfit.runtime.pinned import PinnedHost
from snugfit.runtime.transfers import allocate, as_bytes
from snugfit.units import KiB, MiB

POISON = 0xFF  # NaN in every float type


class LateStreams:
    """Each queue keeps its order, and runs only when it is forced to or by chance."""

    def __init__(self, seed):
        self.random, self.lock = random.Random(seed), threading.Lock()
        self.queues, self.used, self.pinned = defaultdict(deque), set(), 0

    def mark(self):
        return SimpleNamespace(synchronize=lambda: None)

    def make_current(self):
        pass

    def copy(self, queue, after, pairs):
        job = list(pairs)
        with self.lock:
            self.queues[queue].append(job)
            self.used.add(queue)

        def finish():
            with self.lock:
                while any(job is other for other in self.queues[queue]):
                    self._run_next(queue)

        def synchronize():
            time.sleep(self.random.random() / 500)
            finish()

        return SimpleNamespace(wait=finish, synchronize=synchronize)

    def tick(self):
        with self.lock:
            for queue in list(self.queues):
                if self.queues[queue] and self.random.random() < 0.03:
                    self._run_next(queue)

    def _run_next(self, queue):
        job = self.queues[queue].popleft()
        while job:
            target, source = job.pop()
            target.copy_(source)

    def pin(self, memory):
        self.pinned += memory.nbytes
        return True

    def unpin(self, memory):
        self.pinned -= memory.nbytes


@pytest.fixture(params=range(4))
def streams(request, monkeypatch, tmp_path):
    streams, step = LateStreams(request.param), executor.Executor._step

    def open_machine(device, *_):
        host = PinnedHost(streams, 4 * MiB, rate=1e10, chunk=384 * KiB)
        backend, disk = backend_for(device), Disk(tmp_path, None, streams)
        return Machine(backend, backend.allocator(), {"host": host, "disk": disk})

    def poisoning_step(self):
        now = self.plan.steps[self.cursor]
        cell = self._cells.get(now.buffer) if isinstance(now, Free) else None
        if cell and cell.storage is not None:
            as_bytes(cell.storage).fill_(POISON)
        streams.tick()
        step(self)

    monkeypatch.setattr("snugfit.engine.options.open_machine", open_machine)
    monkeypatch.setattr(executor.Executor, "_step", poisoning_step)
    monkeypatch.setattr(executor, "allocate", lambda *args: allocate(*args).fill_(POISON))
    return streams


def program(fit):
    model = fit(stack(nn.BatchNorm1d(32), nn.ReLU(inplace=True), nn.Dropout(0.1), depth=8))
    return [train(model, model(batch(rows))) for rows in (2048, 1531)]


@pytest.mark.slow
@pytest.mark.parametrize("methods", [["offload"], ["offload", "recompute"]])
@pytest.mark.parametrize("budget", ["min", "5MiB"])
def test_results_hold_in_any_order_that_the_plan_allows(streams, budget, methods):
    same_when_fitted(program, budget, methods=methods)
    assert streams.used >= {"to host", "from host"}
    assert "recompute" in methods or streams.used >= {"to disk", "from disk"}
    assert not any(streams.queues.values())
    assert streams.pinned == 0


def test_tiles_hold_in_any_order_too(streams, monkeypatch):
    def convolving(fit):
        layers = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Conv2d(4, 4, 3), nn.Tanh()
        model = fit(nn.Sequential(*layers, nn.Conv2d(4, 4, 3), nn.AdaptiveAvgPool2d(1)))
        return train(model, torch.randn(1, 3, 270, 250))

    results = LoopRunner._results
    monkeypatch.setattr(LoopRunner, "_results", lambda *args: streams.tick() or results(*args))
    monkeypatch.setattr(Blocks, "_empty", lambda self, *shape: torch.full(shape, torch.nan))
    close_when_tiled(convolving, seed=streams.random.randrange(99), in_memory=False)
    assert streams.used == {"to host", "from host", "to disk", "from disk"}
    assert not any(streams.queues.values())


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::snugfit.BudgetWarning")
@pytest.mark.parametrize("direction", ["store", "load"])
def test_a_missing_wait_would_be_noticed(streams, monkeypatch, direction):
    start = getattr(PinnedHost, direction)
    careless = SimpleNamespace(wait=lambda: None)
    monkeypatch.setattr(PinnedHost, direction, lambda *args: start(*args) and careless)
    with pytest.raises(AssertionError, match="not equal"):
        same_when_fitted(program, methods=["offload"])
