"""Inductor's Triton kernels, recorded one by one."""

import subprocess
import sys
from pathlib import Path

import cuda_stub
import pytest

pytestmark = pytest.mark.gpu
TESTS = Path(__file__).parents[1]


@pytest.mark.slow
def test_compiled_blocks_give_their_own_results():
    pytest.importorskip("triton")
    stub = [TESTS / "cuda_stub"] * cuda_stub.ACTIVE
    subprocess.run([sys.executable, *stub, TESTS / "compiled_on_cuda.py"], check=True)
