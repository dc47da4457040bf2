"""The slower tiers of a GPU: pinned and pageable memory, the disk, and files of weights."""

import copy
import gc
import re
import subprocess
import sys

import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from twins import assert_same, same_when_fitted, stack, train

import snugfit
from snugfit.backends import backend_for
from snugfit.checkpoint.streaming import is_paged
from snugfit.runtime.disk import Disk
from snugfit.runtime.files import Files, span_of
from snugfit.runtime.pinned import PinnedHost
from snugfit.runtime.weight_file import WeightFile
from snugfit.units import KiB, MiB

pytestmark = pytest.mark.gpu
CUDA = torch.device("cuda", 0)


@pytest.fixture
def pinned(stub, earlier_garbage_stays):
    """Returns the bytes that have been pinned since the test began."""
    for dtype in torch.bool, torch.half, torch.float, torch.double:
        torch.ones(1, dtype=dtype, device=CUDA).item()  # torch keeps a pinned block of each size
    before = stub.pinned_bytes()
    return lambda: stub.pinned_bytes() - before


@pytest.fixture
def limit_pins(stub, configure, pinned):
    return lambda nbytes: configure(pin_limit=stub.pinned_bytes() + nbytes)


def stored(backing, count=6):
    tensors = [torch.rand(5 * MiB // 4 + 3, device=CUDA) for _ in range(count)]
    copies = []
    for tensor in tensors:
        copies.append(backing.reserve(tensor.nbytes))
        backing.store([(tensor.untyped_storage(), copies[-1])]).wait()
    return tensors, copies


def assert_loads(backing, tensors, copies):
    loaded = [torch.zeros_like(tensor) for tensor in tensors]
    backing.load([(t.untyped_storage(), c) for t, c in zip(loaded, copies, strict=True)]).wait()
    assert all(map(torch.equal, loaded, tensors))


@pytest.mark.parametrize("chunk", [256 * KiB, 6 * MiB])
@pytest.mark.parametrize("limit", [0, 28 * MiB])
def test_the_host_tier_goes_on_when_a_pin_is_refused(limit, chunk, limit_pins, pinned):
    limit_pins(limit)
    host = PinnedHost(backend_for(CUDA).streams(), 36 * MiB, 1e11, chunk)
    tensors, copies = stored(host)
    assert bool(pinned()) == bool(limit)
    assert pinned() <= limit * 0.95  # the rest of the program needs some too
    assert_loads(host, tensors, copies)
    assert max(host.describe().write_rate, host.describe().read_rate) < 0.5e11
    host.close()
    assert_loads(host, tensors, copies)
    assert not pinned()


@pytest.mark.parametrize("tier", ["pinned", "pageable", "disk"])
def test_a_tier_that_began_in_inference_mode_works_outside_it(tier, limit_pins, tmp_path):
    limit_pins(0 if tier == "pageable" else 64 * MiB)
    streams = backend_for(CUDA).streams()
    backing = Disk(tmp_path, None, streams) if tier == "disk" else PinnedHost(streams, 8 * MiB, 1e9)
    for is_on in True, False:
        with torch.inference_mode(is_on):
            assert_loads(backing, *stored(backing, 1))
    backing.close()


def test_memory_is_safe_on_its_own_stream_when_another_has_waited(stub):
    host, own = PinnedHost(backend_for(CUDA).streams(), MiB, 1e9), torch.cuda.Stream()
    with torch.cuda.stream(own):
        tensor = torch.ones(1024, device=CUDA)
        transfer = host.store([(tensor.untyped_storage(), copy := host.reserve(tensor.nbytes))])
    transfer.wait()
    with torch.cuda.stream(own):
        tensor.zero_()
        assert_loads(host, [torch.ones_like(tensor)], [copy])
    host.close()


@pytest.mark.parametrize("tiers", [{"disk_budget": 0}, {"host_budget": 0}])
def test_training_is_exact_with_nothing_pinned(tiers, limit_pins):
    def program(fit):
        model = fit(stack(nn.Dropout(0.1)).cuda())
        return [train(model, torch.randn(2048, 32, device=CUDA)) for _ in range(2)]

    limit_pins(0)
    assert same_when_fitted(program, methods="offload", **tiers).bytes_offloaded


@pytest.mark.parametrize("end", ["dropped", "released"])
def test_no_page_stays_pinned_after_a_paged_model(end, dry, pinned):
    with torch.device("meta"):
        model = stack(depth=48, width=1024)
    snugfit.fit(model.to_empty(device="cpu"), "176MiB", device="cuda", host_budget="96MiB")
    assert is_paged(model[0].weight)
    assert pinned() >= 96 * MiB
    if end == "released":
        snugfit.release(model)
    else:
        del model
        gc.collect()
    assert not pinned()


def test_a_graph_that_outlasts_release_needs_no_pinned_page(pinned):
    x, plain = torch.randn(2048, 32, device=CUDA), stack().cuda()
    (model := stack().cuda()).load_state_dict(plain.state_dict())
    loss = snugfit.fit(model, "min", methods="offload")(x).sum()
    assert pinned()
    snugfit.release(model)
    assert not pinned()
    (loss + plain(x).sum()).backward()
    assert_same([p.grad for p in model.parameters()], [p.grad for p in plain.parameters()])
    assert not pinned()


@pytest.mark.parametrize("wanted", [torch.float16, torch.bfloat16, torch.float64])
def test_weights_are_converted_with_no_memory_of_the_device(wanted, tmp_path):
    save_file({"w": (weights := torch.randn(MiB + 5).half())}, path := tmp_path / "file")
    offset, files = path.stat().st_size - weights.nbytes, Files(backend_for(CUDA).streams())
    copy = span_of(WeightFile(path), offset, len(weights), weights.dtype, wanted)
    loaded = torch.empty(len(weights), dtype=wanted, device=CUDA)
    before = torch.cuda.memory_stats()["allocation.all.allocated"]
    files.load([(loaded.untyped_storage(), copy)]).wait()
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == before
    files.close()
    assert_same(loaded.cpu(), weights.to(wanted))


ON_THE_SECOND_CARD = """
import sys, cuda_stub, snugfit, torch
from twins import stack

snugfit.save(stack(width=128), sys.argv[1])
for tiers, limit in ({"host_budget": 0}, 2**30), ({}, 2**30), ({}, 2**20):
    with cuda_stub.configure(pin_limit=cuda_stub.pinned_bytes() + limit):
        model = snugfit.fit(stack(width=128), "min", device="cuda:1", methods="offload", **tiers)
        snugfit.load(model, sys.argv[1])(torch.ones(512, 128, device="cuda:1")).sum().backward()
        assert snugfit.report(model).bytes_offloaded
        snugfit.release(model)
    assert cuda_stub.contexts() == {1}, (tiers, limit)
"""


@pytest.mark.slow
def test_no_thread_selects_another_card(stub, tmp_path):
    program = "import torch; torch.cuda.set_device(1)" + ON_THE_SECOND_CARD
    subprocess.run([sys.executable, "-c", program, tmp_path], check=True)


@pytest.mark.slow
def test_a_host_budget_that_is_too_small_gets_one_that_works(dry):
    def step(host_budget):
        layer = nn.TransformerEncoderLayer(512, 8, 1024, 0.0, batch_first=True)
        model = nn.Sequential(nn.Embedding(8, 512), *(copy.deepcopy(layer) for _ in range(4)))
        snugfit.fit(model.cuda().half(), "768MiB", host_budget=host_budget, disk_budget=0)
        model(torch.ones(1, 2**17, dtype=torch.long, device=CUDA)).mean().backward()
        return snugfit.report(model)

    with pytest.raises(snugfit.BudgetError, match="host_budget=") as caught:
        step("8MiB")
    report = step(int(re.search(r"host_budget=(\d+)", str(caught.value))[1]))
    assert report.measured_peak <= report.budget
