"""Mutation tests: without any one wait between streams, threads or ranks, a scenario fails.

Copies on the stub, work on threads and collectives all run as late as they may, and the stub
reports races.
"""

import errno
import os
import threading
from contextlib import ExitStack, contextmanager
from functools import partial
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import rank_waits  # noqa: F401 (it adds its scenarios)
import torch
from tiles import random_tiles
from torch import nn
from waits import SCENARIOS, LateThreads, all_waits, needs, removed, wait_late

import snugfit
from snugfit.backends import backend_for
from snugfit.backends.cuda import arena, ipc
from snugfit.capture.tape import Tape
from snugfit.distributed.parallel.exchange import SharedBlocks
from snugfit.distributed.tables.partitions import PartitionTuner
from snugfit.engine import progress
from snugfit.engine.page_store import PageStore
from snugfit.graph import Store, Wait
from snugfit.graph.access import whole
from snugfit.runner.metrics import AsyncWriter
from snugfit.runner.model_context import ModelContext
from snugfit.runtime import direct_io
from snugfit.runtime.blocks import Blocks
from snugfit.runtime.disk import Disk
from snugfit.runtime.executor import Executor
from snugfit.runtime.loops import LoopRunner
from snugfit.runtime.machine import Machine
from snugfit.runtime.pinned import PinnedHost
from snugfit.runtime.spill_file import SpillFile
from snugfit.runtime.staging import HostBuffer, Workers
from snugfit.runtime.transfers import as_bytes
from snugfit.units import MiB

pytestmark = pytest.mark.gpu
CUDA = torch.device("cuda", 0)


@pytest.fixture
def tiers(stub, tmp_path, monkeypatch):
    for module in "runtime.staging", "runner.metrics":
        monkeypatch.setattr(f"snugfit.{module}.ThreadPoolExecutor", LateThreads)
    monkeypatch.setattr("snugfit.runtime.staging.wait", wait_late)
    monkeypatch.setattr(LateThreads, "waiting", [])
    streams = backend_for(CUDA).streams()
    host, disk = PinnedHost(streams, 4 * MiB, 1e10), Disk(tmp_path, None, streams)
    with ExitStack() as stack:
        yield SimpleNamespace(streams=streams, host=host, disk=disk, folder=tmp_path, stack=stack)
        torch.cuda.synchronize()
    host.close()
    disk.close()


def numbers(*shape):
    return torch.rand(shape or (64, 64), device=CUDA)


def same(got, want):
    assert torch.equal(got.cpu(), want.cpu())


def fail(*_):
    raise OSError(errno.EIO, "on purpose")


def round_trip(backing):
    source, target = numbers(), numbers()
    want, copy = source.clone(), backing.reserve(source.nbytes)
    source.neg_(), want.neg_()
    backing.store([(source.untyped_storage(), copy)]).wait()
    source.zero_()
    backing.load([(target.untyped_storage(), copy)]).wait()
    same(target, want)


@needs("backends.cuda.streams:_Event.wait", "backends.cuda.streams:CudaStreams.copy")
@needs("runtime.pinned:_Transfers.wait")
def through_pinned_memory(tiers):
    round_trip(tiers.host)


@needs("runtime.staging:Staging.transfer", "runtime.staging:Staging.transfer#2")
@needs("backends.cuda.streams:_Event.synchronize")
def through_the_disk(tiers):
    round_trip(tiers.disk)


@needs("backends.cuda.ipc:_move", "backends.cuda.ipc:_move#2", "backends.cuda.ipc:_move#3")
def shared_by_a_queues_thread(tiers):
    @contextmanager
    def while_training_goes_on():
        with arena.load(CUDA).bypassed():
            yield
        with torch.cuda.stream(training):
            torch.full((2**19,), 7.0, device=CUDA)

    with torch.cuda.stream(training := torch.cuda.Stream()):
        tiers.stack.callback(backend_for(CUDA).allocator().release)
        torch.empty(2**22, device=CUDA)  # with idle pages, no allocation waits for the copy
        tensor = torch.ones(2**19, device=CUDA)
        with torch.cuda.stream(torch.cuda.Stream()):
            ipc._move(tensor.untyped_storage(), while_training_goes_on)
        assert tensor.amin() == 1 == tensor.amax()


@needs("backends.cuda.streams:CudaStreams.unpin")
def closing_during_a_copy(tiers):
    tiers.kept = numbers(), tiers.host.reserve(2**14)
    tiers.host.store([(tiers.kept[0].untyped_storage(), tiers.kept[1])])
    tiers.host.close()


@needs("runtime.staging:Pending.wait", "runtime.staging:Pending.wait#2")
def one_of_two_workers_fails(_):
    work = iter([fail, id])
    with pytest.raises(OSError, match="on purpose"):
        Workers("test", None, 4096, 2).start(lambda buffer: next(work)(buffer), 2).wait()
    assert not LateThreads.waiting


@needs("runtime.staging:Workers.close")
def closing_during_a_write(tiers):
    tiers.disk.store([(numbers().untyped_storage(), tiers.disk.reserve(2**14))])
    tiers.disk.close()
    assert not LateThreads.waiting


@needs("runtime.executor:Executor._wait")
def a_plan_that_stores_a_buffer(tiers):
    source = numbers()
    cell = SimpleNamespace(storage=source.untyped_storage(), nbytes=source.nbytes)
    plan = SimpleNamespace(steps=[Store(transfer=0, buffers=(0,), tier="host"), Wait(0)])
    executor = Executor(plan, {0: cell}, {"host": tiers.host}, print)
    executor._step(), executor._step()
    tiers.kept = cell, source.zero_()


def blocks_of(tiers, kind=Blocks):
    return kind("host", tiers.host, (64, 64), torch.float32, CUDA)


def halves(tiers, axis):
    """Returns blocks whose second tile is still being written, both tiles, and their values."""
    blocks, want = blocks_of(tiers), numbers()
    tiles = [half.clone(memory_format=torch.contiguous_format) for half in want.chunk(2, axis)]
    for at, tile in enumerate(tiles):
        box = [(0, 64), (0, 64)]
        box[axis] = 32 * at, 32 * at + 32
        blocks.write(tuple(box), tile)
    tiers.kept = blocks, tiles
    return blocks, tiles, want


@needs("runtime.blocks:Blocks.write")
def a_tile_is_freed_when_the_next_is_written(tiers):
    halves(tiers, 0)[1][0].zero_()


@needs("runtime.blocks:Blocks.flush", "runtime.blocks:Blocks._read_direct")
def reading_strips(tiers):
    blocks, _, want = halves(tiers, 0)
    blocks.flush()
    same(blocks.fetch(whole((64, 64)))(), want)


@needs("runtime.blocks:Blocks._stage")
def reading_short_runs(tiers):
    blocks, _, want = halves(tiers, 1)
    blocks.flush()
    same(blocks.fetch(((8, 40), (20, 50)))(), want[8:40, 20:50])


@needs("runtime.blocks:Blocks.as_copy", "runtime.blocks:Blocks.as_copy#2")
def columns_become_a_page(tiers):
    blocks, _, want = halves(tiers, 1)
    target, copy = numbers(), blocks.as_copy([0, 1])
    tiers.host.load([(target.untyped_storage(), copy)]).wait()
    same(target, want)


@needs("distributed.parallel.exchange:SharedBlocks.patch")
def a_halo_from_another_rank(tiers):
    tiers.kept = blocks_of(tiers, SharedBlocks), numbers()
    tiers.kept[0].patch(whole((64, 64)), tiers.kept[1])
    tiers.kept[1].zero_()


def tiled_step(tiers):
    layers = (layer for _ in range(4) for layer in (nn.Conv2d(2, 2, 3), nn.Tanh()))
    model = snugfit.fit(nn.Sequential(*layers), "64MiB", spill_dir=tiers.folder)
    tiers.stack.callback(snugfit.release, model)
    with random_tiles(1, in_memory=False):
        model(torch.rand(1, 2, 24, 24)).sum().backward()


@needs("runtime.loops:LoopRunner.run")
def a_loop_fails_during_a_transfer(tiers):
    compute, run, left = LoopRunner._compute, LoopRunner.run, []

    def failing(*args):
        fail() if LateThreads.waiting else compute(*args)

    def watched(loop):
        try:
            run(loop)
        finally:
            left.extend(LateThreads.waiting)

    patch = mock.patch.multiple(LoopRunner, _compute=failing, run=watched)
    with patch, pytest.raises(OSError, match="on purpose"):
        tiled_step(tiers)
    assert not left


@needs("runtime.loops:LoopRunner._finish")
def the_last_write_of_a_loop_fails(tiers):
    run, write, finish = LoopRunner.run, SpillFile.write, LoopRunner._finish
    state = SimpleNamespace(is_finishing=False, has_failed=False)

    def writing(*args):
        state.has_failed |= state.is_finishing
        fail() if state.is_finishing else write(*args)

    def finishing(loop):
        state.is_finishing = True
        finish(loop)

    def watched(loop):
        run(loop)
        state.is_finishing = False
        assert not state.has_failed, "the loop has hidden the error"

    with (
        mock.patch.multiple(LoopRunner, _finish=finishing, run=watched),
        mock.patch.object(SpillFile, "write", writing),
        pytest.raises(OSError, match="on purpose"),
    ):
        tiled_step(tiers)


def moving_a_page(is_evict, tiers):
    machine = Machine(backend_for(CUDA), None, {"host": tiers.host})
    page_store, want = (
        PageStore(Tape(CUDA), machine),
        numbers().view(-1).view(torch.uint8),
    )
    storage = want.clone().untyped_storage() if is_evict else None
    tiers.kept = page = SimpleNamespace(storage=storage, copy=None, nbytes=len(want), device=CUDA)
    page_store.evict(pages=[page]) if is_evict else page_store.write(page, [want])
    same(as_bytes(page_store.read_part(page, 0, len(want))), want)


for _method in "_store", "write", "read_part":
    needs(f"engine.page_store:PageStore.{_method}")(partial(moving_a_page, _method == "_store"))


@needs("engine.page_store:_read_parts")
def reading_some_experts(tiers):
    tape, want = Tape(CUDA), numbers()
    PageStore(tape, Machine(backend_for(CUDA), None, {"host": tiers.host}))
    tiers.kept = copy = tiers.host.reserve(want.nbytes)
    tiers.host.store([(want.untyped_storage(), copy)]).wait()
    same(as_bytes(tape.read_parts(copy, [8192], 4096)), want[32:48].view(-1).view(torch.uint8))


@needs("checkpoint.streaming:fill")
def loading_small_weights(tiers):
    snugfit.save(saved := nn.Linear(8, 8), tiers.folder / "saved")
    tiers.stack.callback(snugfit.release, model := nn.Linear(8, 8))
    same(snugfit.load(model, tiers.folder / "saved").weight, saved.weight)


@needs("runtime.direct_io:_before_fork")
def a_fork_during_direct_io(_):
    has_begun, may_end, ended = threading.Event(), threading.Event(), []

    def read():
        with direct_io.without_forks():
            has_begun.set()
            may_end.wait()
            ended.append(True)

    (reader := threading.Thread(target=read)).start()
    has_begun.wait()
    (done,) = direct_io._under_way
    done.wait = lambda wait=done.wait: may_end.set() or wait()
    if not (child := os.fork()):
        os._exit(not ended)
    may_end.set()
    reader.join()
    assert os.waitpid(child, 0)[1] == 0


def lagging(tiers):
    """Queues a copy on the current stream, and returns an event that follows it."""
    tiers.kept = HostBuffer(2**14), numbers().view(-1).view(torch.uint8)
    tiers.kept[0].pin(tiers.streams)
    tiers.stack.callback(tiers.kept[0].unpin)
    tiers.kept[0].tensor.copy_(tiers.kept[1], non_blocking=True)
    return torch.cuda.current_stream().record_event()


def catches_up(action, tiers):
    event = lagging(tiers)
    action()
    assert event.query()


for _wait, _action in {
    "backends.cuda:CudaBackend.synchronize": lambda: backend_for(CUDA).synchronize(),
    "backends.cuda.log:EventLog.__init__": lambda: backend_for(CUDA).log(),
    "runtime.machine:Machine.clock": lambda: Machine(backend_for(CUDA), None).clock(),
    "runner.model_context:ModelContext.synchronize": lambda: ModelContext.synchronize(
        SimpleNamespace(device=CUDA)
    ),
    "distributed.tables.partitions:PartitionTuner._now": lambda: PartitionTuner(
        None, CUDA, ()
    )._now(),
}.items():
    needs(_wait)(partial(catches_up, _action))


@needs("backends.cuda.log:EventLog.reached")
def reading_a_log(tiers):
    log = backend_for(CUDA).log()
    catches_up(lambda: log.reached()(), tiers)


def readings_of_a_clock(module, look):
    """Replaces a module's clock by one that notes what `look` returns."""
    seen = []
    clock = SimpleNamespace(perf_counter=lambda: seen.append(look()) or len(seen))
    return mock.patch(f"snugfit.{module}.time", clock), seen


@needs("backends.cuda.streams:CudaStreams.link_rate")
def timing_the_link(tiers):
    def is_idle():
        return all(stream.query() for stream in tiers.streams._queues.values())

    patch, seen = readings_of_a_clock("backends.cuda.streams", is_idle)
    with patch:
        tiers.streams.link_rate()
    assert all(seen)


@needs("analysis.probes:_tier")
def timing_a_tier(tiers):
    from snugfit.analysis import probes

    machine = Machine(backend_for(CUDA), mock.Mock())
    with mock.patch.object(probes, "_TRANSFER", 2**14):
        probes._tier(machine, tiers.disk)
    assert not LateThreads.waiting


@needs("runner.runner:Runner.predict")
def timing_a_prediction(tiers):
    model, events, done = nn.Linear(64, 64), [], torch.cuda.Event.query
    patch, seen = readings_of_a_clock("runner.runner", lambda: all(map(done, events)))

    def copied(output):
        events.append(lagging(tiers))
        return output

    with (
        snugfit.Runner(model, budget="256MiB", device=CUDA) as runner,
        mock.patch("snugfit.runner.runner.copied", copied),
        patch,
    ):
        runner.predict(torch.ones(2, 64))
    assert events
    assert all(seen)


@needs(*(f"runner.metrics:AsyncWriter.{name}" for name in ("submit", "flush", "close")))
def logging_fails_in_the_background(_):
    writer = AsyncWriter()
    writer.submit(fail)
    with pytest.raises(OSError, match="on purpose"):
        writer.flush()
    writer.submit(fail)
    with pytest.raises(OSError, match="on purpose"):
        [writer.submit(int) for _ in range(20)]
    writer.close()
    assert not LateThreads.waiting


@needs("slides.cells:Cells.read_into", "slides.cells:Cells.read_into#2")
def decoding_fails_in_one_cell(_):
    cells = pytest.importorskip("snugfit.slides.cells")
    reader = cells.Cells(cells.Level((16, 8), (8, 8)), fail)
    late = mock.patch.multiple(cells, _decoders=lambda _, t=LateThreads(): t, wait=wait_late)  # noqa: B008
    with late, pytest.raises(OSError, match="on purpose"):
        reader.read_into(np.empty((8, 16, 3), np.uint8), cells.Rect(0, 0, 16, 8), np.copyto)
    assert not LateThreads.waiting


@needs("engine.progress:Progress.planning", "engine.progress:Progress.planning#2")
def a_search_lasts_for_one_tick(_):
    threads = SimpleNamespace(
        Event=lambda: mock.Mock(**{"wait.side_effect": [False, True]}),
        Thread=lambda target, **_: SimpleNamespace(start=int, join=target),
    )
    line, printed = progress.Progress(), mock.Mock(side_effect=[None, AssertionError])
    line._due, line._print = 0.0, printed
    with mock.patch.object(progress, "threading", threads), line.planning():
        pass
    assert printed.call_count == 1


def test_every_wait_has_a_scenario():
    assert set(all_waits()) == SCENARIOS.keys()


@pytest.mark.parametrize("wait", {scenario: wait for wait, scenario in SCENARIOS.items()}.values())
def test_a_scenario_holds(wait, tiers):
    SCENARIOS[wait](tiers)


@pytest.mark.parametrize("wait", SCENARIOS)
def test_a_scenario_fails_without_its_wait(wait, tiers, stub):
    with removed(wait):
        try:
            SCENARIOS[wait](tiers)
        except (Exception, pytest.fail.Exception) as error:
            print(seen := repr(error))
        else:
            seen = None
    torch.cuda.synchronize()
    assert stub.take_faults() or seen
