import pytest
import torch


@pytest.fixture(autouse=True)
def deterministic_cuda(pytestconfig):
    if not torch.cuda.is_available():
        (pytest.fail if pytestconfig.getoption("require_gpu") else pytest.skip)("no CUDA device")
    with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        yield


@pytest.fixture
def device():
    return "cuda"
