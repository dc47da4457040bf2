"""The budget against the kernel's own counters, in processes that have done nothing else."""

import gc
import json
import threading

import numpy as np
import pytest
import torch
from kernel_counters import in_a_new_process, linux_only, open_files, status
from torch import nn
from twins import stack

import snugfit
from snugfit.units import MiB

pytestmark = linux_only

JOB = """
    import json, numpy, torch, snugfit
    from kernel_counters import reset_high_water_mark, status
    from torch import nn

    def model():
        def block(stride):
            return nn.Conv2d(24, 24, 3, stride, 1), nn.BatchNorm2d(24), nn.SiLU(), nn.Dropout(0.1)
        up = nn.ConvTranspose2d(24, 24, 2, 2)
        return nn.Sequential(*block(1), *block(1), *block(2), up, *block(1), *block(1), *block(2))

    toy = snugfit.fit(model(), "min")  # loads the libraries
    toy(torch.randn(1, 24, 64, 64)).sum().backward()
    snugfit.release(toy)
    before = status("VmRSS")
    reset_high_water_mark()
    net = snugfit.fit(model(), {budget!r}, **{options!r})
    for _ in range(2):
        net({source}).sum().backward()
    print(json.dumps([status("VmHWM") - before, vars(snugfit.report(net))]))
"""
LIBRARIES = 24 * MiB  # for code that the larger sizes page in, and for Python's objects


def run(budget, methods=None, source="torch.randn(4, 24, 256, 256)", disk_budget=None, **variables):
    options = {"methods": methods, "disk_budget": disk_budget}
    done = in_a_new_process(JOB.format(budget=budget, source=source, options=options), **variables)
    return *json.loads(done.stdout), done.stderr


@pytest.mark.parametrize("methods", [None, "recompute"])
@pytest.mark.slow
def test_resident_memory_stays_within_the_budget(methods):
    peak, report, stderr = run("200MiB", methods, OMP_NUM_THREADS="2")
    assert peak <= 200 * MiB + LIBRARIES < report["plain_peak"] / 2
    assert report["measured_peak"] == pytest.approx(peak, rel=0.2)
    assert not stderr


@pytest.mark.slow
@pytest.mark.parametrize(("side", "disk_budget"), [(704, None), (512, 0)])
def test_tiles_of_a_mapped_file_stay_within_the_budget(side, disk_budget, tmp_path):
    np.save(file := tmp_path / "image.npy", np.ones((1, 24, side, side), np.float32))
    source = f"numpy.load({str(file)!r}, mmap_mode='r')"
    peak, report, stderr = run("40MiB", source=source, disk_budget=disk_budget)
    assert peak <= 40 * MiB + LIBRARIES < report["plain_peak"] / 4
    assert not stderr


@pytest.mark.slow
def test_the_least_budget_is_real():
    peak, report, _ = run("min")
    assert peak <= report["budget"] + LIBRARIES


@pytest.mark.slow
def test_with_no_compiler_it_warns_once_and_keeps_the_budget(tmp_path):
    peak, _, stderr = run("200MiB", CXX="no-such-compiler", TORCH_HOME=str(tmp_path))
    assert peak <= 200 * MiB + LIBRARIES
    assert stderr.count("Warning:") == stderr.count("install g++") == 1


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_memory_threads_and_files_stay_flat_over_200_steps():
    model = stack(nn.LayerNorm(32), nn.Dropout(0.1))
    optimizer = torch.optim.AdamW(model.parameters())
    snugfit.fit(model, "3MiB", optimizer=optimizer, methods="offload")
    loader = torch.utils.data.DataLoader(torch.randn(20, 2048, 32), None, num_workers=2)
    seen, others = [], set(threading.enumerate())
    for _ in range(10):
        for x in loader:
            optimizer.zero_grad()
            model(x).var().backward()
            optimizer.step()
        for thread in set(threading.enumerate()) - others:
            if thread.name == "QueueFeederThread":  # the loader's, which end in their own time
                thread.join()
        gc.collect()
        threads = set(threading.enumerate()) - others
        seen.append((status("VmRSS"), len(threads), len(open_files())))
    assert snugfit.report(model).bytes_offloaded
    assert seen[-1][0] - seen[1][0] < 8 * MiB
    assert seen[-1][1:] == seen[1][1:]


@pytest.mark.slow
def test_onednns_caches_do_not_grow_with_each_new_shape():
    done = in_a_new_process(
        """
        import torch, snugfit
        from kernel_counters import status
        from torch import nn

        model = nn.Sequential(nn.Conv2d(8, 32, 3), nn.Conv2d(32, 64, 3), nn.Conv2d(64, 8, 1))
        model(torch.randn(2, 8, 9, 9))  # the caches exist before `fit`
        snugfit.fit(model, "32MiB")
        for step in range(180):
            model(torch.randn(2, 8, 12, 200 - step)).sum().backward()
            if step == 2:
                warm = status("VmHWM")
        print(status("VmHWM") - warm)
        """
    )
    assert int(done.stdout) < 12 * MiB  # left alone, they take over 30
