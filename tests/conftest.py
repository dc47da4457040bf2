import gc
import os
import signal
from dataclasses import replace

import cuda_stub
import devices
import pytest
import torch
from cuda_stub.build import STARTUP
from heap import freeze_libraries

from snugfit.analysis import calibration


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail, not skip, without CUDA")
    parser.addoption("--device", default="cpu", help="of the tests marked any_device")


def pytest_configure(config):
    config.addinivalue_line("markers", "any_device: runs on the device that --device names")
    config.addinivalue_line("markers", "cpu_only(reason): an exception to its file's any_device")
    devices.DEVICE = config.getoption("device")


def pytest_collection_finish():
    gc.collect()
    freeze_libraries()


@pytest.fixture(autouse=True)
def chosen_device(request, monkeypatch):
    if devices.DEVICE == "cpu" or not request.node.get_closest_marker("any_device"):
        yield
        return
    if exception := request.node.get_closest_marker("cpu_only"):
        pytest.skip(*exception.args)
    if cuda_stub.ACTIVE:  # its speed means nothing, and takes a minute to measure
        dry = cuda_stub.configure(dry=True)
        monkeypatch.setattr(calibration, "_probed", dry(calibration._probed))
    deterministic = torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False)
    with deterministic, devices.program_on_device():
        yield


@pytest.fixture(autouse=True)
def ctrl_c_interrupts():
    """A shell has its background jobs ignore it."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def children_import_what_the_tests_do(monkeypatch, pytestconfig):
    paths = [*pytestconfig.getini("pythonpath"), *[STARTUP] * cuda_stub.ACTIVE]
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(map(str, paths)))


@pytest.fixture(autouse=True)
def no_wait_is_missing():
    yield
    if cuda_stub.ACTIVE and (faults := cuda_stub.take_faults()):
        pytest.fail("\n".join(faults))


@pytest.fixture
def earlier_garbage_stays():
    """Freezes what earlier tests left, which would hide growth if it went in mid-measurement."""
    gc.collect(), gc.collect()  # a finalizer may leave more
    freeze_libraries()


@pytest.fixture
def steady_disk(monkeypatch):
    """Plans follow the measured speed of the disk. Here it is always the same."""
    from snugfit.runtime.disk import Disk

    describe, rates = Disk.describe, {"write_rate": 2**30, "read_rate": 2**30}
    monkeypatch.setattr(Disk, "describe", lambda disk: replace(describe(disk), **rates))
