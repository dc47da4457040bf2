"""The tier of the user's own files, against the bytes that were written."""

import os
import random
from unittest import mock

import pytest
import torch
from kernel_counters import linux_only

from snugfit.runtime.files import Files, span_of
from snugfit.runtime.weight_file import WeightFile
from snugfit.units import MiB

DATA = random.Random(0).randbytes(20 * MiB + 123)


def written(path, is_cached):
    with path.open("wb") as file:
        file.write(DATA)
        os.fsync(file.fileno())
        if not is_cached:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return WeightFile(path)


@linux_only
@pytest.mark.parametrize("way", ["cached", "direct", "portable"])
@pytest.mark.parametrize("wanted", [torch.int16, torch.int64])
def test_any_span_is_read_and_nothing_beside_it_is_touched(tmp_path, monkeypatch, way, wanted):
    monkeypatch.setattr("snugfit.system.LINUX", way != "portable")
    file, files, rng = written(tmp_path / "file", way == "cached"), Files(), random.Random(1)
    counts = [1, 2047, 2048, 4100, 70_001, 9 * MiB]
    for count in counts:
        for offset in 0, rng.randrange(9000), len(DATA) - 2 * count:
            want = torch.frombuffer(bytearray(DATA[offset : offset + 2 * count]), dtype=torch.int16)
            got = torch.full((count + 600,), 7, dtype=wanted)
            copy = span_of(file, offset, count, torch.int16, wanted)
            copy.pieces = copy.run(0, count * wanted.itemsize, 300 * wanted.itemsize)
            files.load([(got.untyped_storage(), copy)]).wait()
            assert torch.equal(got, torch.nn.functional.pad(want.to(wanted), (300, 300), value=7))
    files.close()


@linux_only
@pytest.mark.parametrize("wanted", [torch.uint8, torch.int16])
def test_only_what_the_page_cache_lacks_is_read_from_the_disk(tmp_path, wanted):
    file, files = written(tmp_path / "file", False), Files()
    with (tmp_path / "file").open("rb", buffering=0) as plain:
        os.posix_fadvise(plain.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
        plain.read(11 * MiB)
    got = torch.empty(12 * MiB, dtype=wanted)
    with mock.patch.object(file, "read", wraps=file.read) as from_disk:
        copy = span_of(file, 8, len(got), torch.uint8, wanted)
        files.load([(got.untyped_storage(), copy)]).wait()
    files.close()
    assert torch.equal(got, torch.frombuffer(bytearray(DATA), dtype=torch.uint8)[8:][: len(got)])
    assert 0 < sum(len(call.args[0]) for call in from_disk.call_args_list) < 4 * MiB


@linux_only
def test_the_page_cache_is_used_but_never_filled(tmp_path):
    file, room, files = written(tmp_path / "file", False), memoryview(bytearray(MiB)), Files()
    copy = span_of(file, 8, 4 * MiB, torch.uint8, torch.uint8)
    files.load([(torch.empty(4 * MiB, dtype=torch.uint8).untyped_storage(), copy)]).wait()
    files.close()
    assert not file.read_if_cached(room, 8)
    (tmp_path / "file").read_bytes()
    assert file.read_if_cached(room, 8)
    assert room == DATA[8 : 8 + MiB]
