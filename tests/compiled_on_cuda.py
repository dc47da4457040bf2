"""Trains compiled blocks on `cuda`, with and without snugfit. It fails if their results differ.

On the stub, Triton's interpreter runs the kernels that Inductor writes. That has to be chosen
before Triton is imported, so this is a program of its own.
"""

import os
import sys
from types import SimpleNamespace

import torch
from torch import nn

ON_STUB = "cuda_stub" in sys.modules
if ON_STUB:
    os.environ |= {"TRITON_INTERPRET": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1"}

import snugfit  # noqa: E402


def without_tritons_driver():
    import triton
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner
    from triton.backends.compiler import GPUTarget
    from triton.backends.nvidia import driver
    from triton.runtime.interpreter import GridExecutor

    card = {"max_shared_mem": 2**17, "multiprocessor_count": 132, "max_num_regs": 2**16}
    utils = SimpleNamespace(get_device_properties=lambda _: card)
    fake = SimpleNamespace(
        utils=utils, get_current_target=lambda: GPUTarget("cuda", 90, 32), get_current_device=int
    )
    triton.runtime.driver.set_active(fake)
    driver.CudaUtils = lambda: utils
    CachingAutotuner.precompile = lambda *_, **__: None
    copy_back = GridExecutor._restore_args_dev

    def copy_results_back(self, on_device, on_host, *rest):
        """The interpreter would write to operands too, while a transfer may be reading them."""
        places = [at for at, name in enumerate(self.arg_names) if "out_ptr" in name]
        copy_back(self, [on_device[at] for at in places], [on_host[at] for at in places], *rest)

    GridExecutor._restore_args_dev = copy_results_back


class Block(nn.Module):
    """The interpreter has none of libdevice's functions."""

    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(64, 128), nn.Linear(128, 64)

    def forward(self, x):
        hidden = self.up(x - x.mean(1, keepdim=True)).relu()
        return x + self.down(hidden * hidden) / 4


def trained(**options):
    torch.manual_seed(0)
    model = nn.Sequential(*(Block() for _ in range(4))).cuda()
    for block in model:
        block.compile()
    if options:
        snugfit.fit(model, "min", **options)
    for _ in range(2):
        (output := model(torch.randn(65, 64).cuda()[1:])).sum().backward()
    results = [it.cpu() for it in (output, *(weight.grad for weight in model.parameters()))]
    return results, options and snugfit.report(model)


if ON_STUB:
    without_tritons_driver()
plain, _ = trained()
for method in "recompute", "offload":
    found, report = trained(methods=[method])
    assert all(map(torch.equal, found, plain))
    assert report.split_regions == 4
    assert report.ops_recomputed if method == "recompute" else report.bytes_offloaded
