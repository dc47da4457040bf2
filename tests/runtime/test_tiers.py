import os
import random
import stat
from pathlib import Path

import pytest
import torch
from kernel_counters import linux_only
from twins import batch, same_when_fitted, stack, train

from snugfit import system
from snugfit.runtime.disk import Disk
from snugfit.runtime.extents import BLOCK, Extents, Piece, cut, whole_blocks
from snugfit.runtime.transfers import allocate, as_bytes


@pytest.mark.parametrize("seed", range(5))
def test_copies_never_overlap_and_a_tier_never_fragments(seed):
    rng, extents, copies, most = random.Random(seed), Extents("disk"), [], 0
    for _ in range(200):
        if copies and rng.random() < 0.45:
            copies.pop(rng.randrange(len(copies)))
        else:
            copies.append(extents.take(nbytes := rng.randint(1, 20 * BLOCK)))
            assert sum(piece.nbytes for piece in copies[-1].pieces) == nbytes
        pieces = [piece for copy in copies for piece in copy.pieces]
        blocks = [b for _, at, n in pieces for b in range(at, at + whole_blocks(n), BLOCK)]
        assert len(set(blocks)) == len(blocks)
        most = max(most, len(blocks))
        assert extents.end == most * BLOCK


def test_neighbours_in_both_the_buffer_and_the_tier_are_moved_at_once():
    pieces = [Piece(0, 10, 5), Piece(5, 15, 10), Piece(15, 30, 2), Piece(18, 32, 2)]
    assert list(cut(pieces, 20)) == [(0, 10, 10), (10, 20, 5), (15, 30, 2), (18, 32, 2)]


@pytest.fixture(params=["tuned", "portable"])
def platform(request, monkeypatch):
    if request.param == "portable":
        monkeypatch.setattr(system, "LINUX", False)


def test_any_size_comes_back_from_the_disk(tmp_path, platform):
    disk, sizes = Disk(tmp_path, None), (0, 1, 4095, 4096, 70_001, 3 * 2**20 + 5, 65 * 2**20)
    tensors = [torch.randint(256, (size,), dtype=torch.uint8) for size in sizes]
    copies = [disk.reserve(size) for size in sizes]
    disk.store(
        [(t.untyped_storage(), copy) for t, copy in zip(tensors, copies, strict=True)]
    ).wait()
    loaded = [allocate(size, torch.device("cpu")) for size in sizes]
    disk.load(list(zip(loaded, copies, strict=True))).wait()
    disk.close()
    assert all(map(torch.equal, map(as_bytes, loaded), tensors))


@linux_only
def test_a_spill_file_is_private_nameless_and_not_cached(tmp_path):
    disk, data = Disk(tmp_path, None), torch.ones(2**20)
    disk.store([(data.untyped_storage(), disk.reserve(data.nbytes))]).wait()
    links = Path("/proc/self/fd").iterdir()
    (link,) = (link for link in links if link.exists() and link.resolve().parent == tmp_path)
    flags = Path("/proc/self/fdinfo", link.name).read_text().split("flags:")[1].split()[0]
    assert int(flags, 8) & os.O_DIRECT
    assert (link.stat().st_nlink, stat.S_IMODE(link.stat().st_mode)) == (0, 0o600)
    assert link.stat().st_size == data.nbytes
    disk.close()


@pytest.mark.parametrize("budget", ["min", "auto"])
def test_training_is_exact_on_every_platform(platform, budget):
    def program(fit):
        model = fit(stack())
        return [train(model, batch()) for _ in range(2)]

    report = same_when_fitted(program, budget, methods="offload")
    assert bool(report.bytes_offloaded) == (budget == "min")
