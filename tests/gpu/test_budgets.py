"""A budget holds in reserved bytes, and the card is the user's again afterwards."""

import gc
import subprocess
import sys
import threading
from pathlib import Path

import gpu_jobs
import pytest
import torch
from heap import freeze_libraries
from torch import nn
from twins import Net, assert_same, stack, state_of

import snugfit
from snugfit.fitting.fitted import fitting_of
from snugfit.units import GiB, MiB

pytestmark = pytest.mark.gpu
NO_DISK = {"disk_budget": 0}


@pytest.fixture(autouse=True)
def nothing_is_left_of_earlier_tests():
    gpu_jobs.clear()
    freeze_libraries()
    yield
    gc.unfreeze()


def wide(depth=12, width=512):
    return stack(depth=depth, width=width).cuda()


def rows(count=16384, width=512):
    return torch.ones(count, width, device="cuda")  # 32 MiB


def is_uncapped():
    return torch.empty(2 * GiB, dtype=torch.uint8, device="cuda").is_cuda


def in_a_new_process(*arguments, **environment):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in environment.items():
            patch.setenv(name, value)
        done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True)
    assert not done.returncode, done.stdout + done.stderr
    return done


@pytest.mark.slow
def test_random_jobs_stay_within_their_budgets(configure):
    configure(dry=True, blas_workspace=32 * MiB)
    assert in_a_new_process(gpu_jobs.__file__, "2", "7").stdout.count('"holds": true') == 5


@pytest.mark.slow
def test_they_do_so_with_no_compiler(configure, tmp_path):
    configure(dry=True, blas_workspace=32 * MiB)
    arguments = gpu_jobs.__file__, "3", "6", "--allow-retries"
    done = in_a_new_process(*arguments, CXX="no-compiler", TORCH_HOME=str(tmp_path))
    assert "cannot use its own allocator" in done.stderr
    assert done.stdout.count('"holds": true') == 3


@pytest.mark.slow
def test_large_parts_in_half_precision_are_summed_within_the_budget(configure):
    configure(dry=True, blas_workspace=32 * MiB)
    budget = 1_030_000_000  # no room for a float32 copy of a part, which is 149 MiB
    program = f"import gpu_jobs; print(gpu_jobs.Job(190).run({budget})['reserved'])"
    folder = str(Path(gpu_jobs.__file__).parent)
    done = in_a_new_process("-c", f"import sys; sys.path.append({folder!r}); {program}")
    assert int(done.stdout) <= budget


def test_the_measured_peak_is_the_cards_high_water_mark_with_cublas(configure, stub):
    configure(dry=True, blas_workspace=32 * MiB)
    gpu_jobs.clear()
    others = stub.used_bytes()
    model = wide()
    model(rows()).sum().backward()  # autograd's thread gets a workspace too
    model.zero_grad()
    snugfit.fit(model, "448MiB", **NO_DISK)
    for _ in range(3):
        gpu_jobs.clear()
        model(rows()).sum().backward()
        assert stub.peak_bytes() - others <= 448 * MiB
        assert snugfit.report(model).measured_peak == pytest.approx(
            stub.peak_bytes() - others, 0.02
        )
    snugfit.release(model)


def test_holes_beside_the_weights_count(dry):
    def least(spoil):
        model, spoilers = nn.Sequential(), []
        for _ in range(8):  # torch puts blocks of 1 to 10 MiB into segments of 20
            model.append(nn.Linear(1024, 1024, device="cuda"))
            spoilers += [
                torch.empty(8 * MiB, dtype=torch.uint8, device="cuda") for _ in range(2 * spoil)
            ]
        spoilers.clear()
        snugfit.fit(model, MiB, methods="recompute")
        with pytest.raises(snugfit.BudgetError) as caught:
            model(rows(width=1024))
        snugfit.release(model)
        return caught.value.needed

    packed = least(spoil=False)
    gpu_jobs.clear()
    assert least(spoil=True) >= packed + 80 * MiB


@pytest.mark.parametrize("budget", ["448MiB", "4GiB"], ids=["planned", "left alone"])
@pytest.mark.parametrize("where", ["forward", "backward"])
def test_the_cap_is_gone_after_an_error(dry, budget, where):
    model = snugfit.fit(wide(), budget, **NO_DISK)
    model(rows()).sum().backward()
    register = (
        model[8].register_forward_hook if where == "forward" else model[8].weight.register_hook
    )
    with register(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        model(rows()).sum().backward()
    assert is_uncapped()
    model(rows()).sum().backward()
    snugfit.release(model)


def test_an_unfitted_neighbour_is_neither_capped_nor_counted(dry):
    small, large = snugfit.fit(wide(2, 64), "256MiB"), wide(6, 4096)
    for _ in range(3):  # planned at first, and then left alone
        large.zero_grad()
        (large(rows(8, 4096)).sum() + small(rows(64, 64)).sum()).backward()
        assert snugfit.report(small).measured_peak < 128 * MiB
    snugfit.release(small)


def test_nothing_outlasts_release(dry):
    engine, model = torch.autograd.Variable._execution_engine, wide()
    loss = snugfit.fit(model, "448MiB", **NO_DISK)(rows()).sum()
    loss.backward()
    snugfit.release(model)
    assert torch.autograd.Variable._execution_engine is engine
    assert torch.cuda.get_per_process_memory_fraction() == 1
    assert not any(segment["is_expandable"] for segment in torch.cuda.memory_snapshot())
    assert is_uncapped()


def test_a_budget_above_what_is_free_is_lowered(configure, stub):
    configure(dry=True, card_bytes=stub.used_bytes() + 512 * MiB)
    model = wide()
    with pytest.warns(snugfit.BudgetWarning, match=r"has room for 5\d\d.* MiB.*budget of 8.* GiB"):
        snugfit.fit(model, "8GiB", methods=["offload"], **NO_DISK)
    model(rows()).sum().backward()
    assert snugfit.report(model).budget <= 512 * MiB
    with pytest.raises(snugfit.BudgetError, match=r"(?s)free .* more of the device.*was lowered"):
        model(rows(4 * 16384))
    model(rows()).sum().backward()
    snugfit.release(model)


def test_a_device_that_does_not_exist():
    count = torch.cuda.device_count()
    with pytest.raises(NotImplementedError, match=f"does not exist: torch finds {count} CUDA"):
        snugfit.fit(stack(), "1GiB", device=f"cuda:{count}")


def test_weights_that_cannot_be_paged_are_not_half_moved(configure, stub):
    configure(dry=True, card_bytes=stub.used_bytes() + 48 * MiB)
    model = stack(depth=4, width=2048)
    with pytest.raises(snugfit.BudgetError, match=r"64.* MiB of weights cannot be paged"):
        snugfit.fit(model, "auto", device="cuda", methods="recompute")
    assert all(weight.is_cpu for weight in model.parameters())


@pytest.mark.parametrize("kernel", ["gelu", "gelu_backward"])
def test_a_workspace_that_the_cap_refused_is_planned_for_next_time(stub, dry, kernel):
    model = snugfit.fit(wide(), "640MiB", methods="offload", **NO_DISK)
    with stub.before_kernel(kernel, lambda *_: torch.empty(80 * MiB, device="cuda")):
        with pytest.raises(torch.OutOfMemoryError, match="snugfit's budget"):
            model(rows()).sum().backward()
        assert is_uncapped()
        model.zero_grad()
        model(rows()).sum().backward()
    assert snugfit.report(model).exactness == "bitwise"
    snugfit.release(model)


def convolving(depth=10):
    layers = (layer for _ in range(depth) for layer in (nn.Conv2d(8, 8, 3, 1, 1), nn.Tanh()))
    return nn.Sequential(*layers).cuda()


def images():
    return torch.ones(16, 8, 256, 256, device="cuda")  # 32 MiB


class Cudnn:
    """Chooses engines as Conv_v8.cpp does: the first whose workspace can be had, kept for each
    thread until its workspace is refused."""

    def __init__(self, *workspaces):
        self.workspaces, self.cache, self.used = workspaces, {}, []

    def __call__(self, *_):
        thread = threading.get_ident()
        for engine in *self.cache.get(thread, ()), *range(len(self.workspaces)):
            try:
                workspace = torch.empty(self.workspaces[engine], dtype=torch.uint8, device="cuda")
            except torch.OutOfMemoryError:
                continue
            self.cache[thread] = (engine,)
            self.used.append(engine)
            return workspace
        raise AssertionError("the last engine needs none")


@pytest.mark.parametrize("on_another_thread", [False, True])
def test_a_recomputed_convolution_has_the_engine_of_its_first_run(stub, dry, on_another_thread):
    """The best engine has room in the first layers, and not later."""
    model, cudnn = snugfit.fit(convolving(), "448MiB", methods="recompute"), Cudnn(200 * MiB, 0)
    with stub.before_kernel("convolution", cudnn):
        for _ in range(3):
            backward = threading.Thread(target=model(images()).sum().backward)
            (backward.start(), backward.join()) if on_another_thread else backward.run()
    assert len(cudnn.used) > 3 * 10
    assert set(cudnn.used) == {1}
    assert snugfit.report(model).exactness == "reordered"  # plain PyTorch would take the other
    snugfit.release(model)


def test_with_room_a_convolution_has_the_engine_of_plain_pytorch(stub, dry):
    model, cudnn = snugfit.fit(convolving(), "448MiB", methods="recompute"), Cudnn(64 * MiB, 0)
    with stub.before_kernel("convolution", cudnn):
        for _ in range(3):
            model(images()).sum().backward()
    assert set(cudnn.used) == {0}
    assert snugfit.report(model).ops_recomputed
    assert snugfit.report(model).exactness == "bitwise"
    snugfit.release(model)


def test_the_search_of_cudnn_benchmark_is_not_taken_for_a_workspace(stub, dry):
    def planned_peak(search):
        sizes = iter([search])
        model = snugfit.fit(convolving(), "2GiB", methods="recompute")
        search = stub.before_kernel(
            "convolution", lambda *_: torch.empty(next(sizes, 0), device="cuda")
        )
        with search, torch.backends.cudnn.flags(enabled=True, benchmark=True):
            model(images()).sum().backward()
            model(images()[1:]).sum().backward()
            model.eval()(images()).sum().backward()  # a new kind of call, so it is planned
        peak = snugfit.report(model).planned_peak
        snugfit.release(model)
        return peak

    assert planned_peak(search=200 * MiB) == planned_peak(search=0)


def test_branches_on_both_devices_run_on_the_calling_thread():
    def run(net, x):
        return net.last(net.first(x.cuda()) + net.side(x).cuda())

    def train(fit):
        torch.manual_seed(0)
        model = fit(Net(run, first=stack().cuda(), last=stack(depth=1).cuda(), side=stack()))
        threads = set()
        for weight in model.parameters():
            weight.register_hook(lambda _: threads.add(threading.get_ident()))
        for x in torch.randn(2, 1024, 32):
            model(x).square().mean().backward()
        state = state_of(model)
        snugfit.release(model)
        return state, threads

    want, plain_threads = train(lambda model: model)
    got, threads = train(lambda model: snugfit.fit(model, "min", methods=["offload", "recompute"]))
    assert_same(got, want)
    assert len(plain_threads) == 2
    assert threads == {threading.get_ident()}


def test_small_tensors_pack_as_well_in_warm_steps(dry):
    model = nn.Sequential(nn.Linear(768, 768), *(nn.Tanh() for _ in range(400))).cuda()
    snugfit.fit(model, "360MiB", methods="offload", **NO_DISK)
    for _ in range(3):
        model(rows(256, 768)).sum().backward()
    assert snugfit.report(model).bytes_offloaded
    snugfit.release(model)


def test_holes_within_pages_are_closed_before_a_large_op(dry, monkeypatch):
    def run(net, x):
        chain = [x := net.first(x)] + [x := x.neg() for _ in range(320)]  # 1 MiB each
        for tensor in chain[::2]:
            x = x + tensor
        x = x.expand(150, *x.shape).contiguous().amax(0).detach()
        for tensor in chain[1::2]:
            x = x + tensor
        return x

    def step():
        model = snugfit.fit(Net(run, first=nn.Linear(512, 512).cuda()), "448MiB", methods=())
        try:
            model(rows(512)).sum().backward()
        finally:
            snugfit.release(model)

    step()
    monkeypatch.setattr("snugfit.runtime.executor.Executor.movable", lambda _: [])
    with pytest.raises(torch.OutOfMemoryError):
        step()


def test_a_loss_that_runs_out_of_memory_does_not_shrink_the_budget(dry):
    model = snugfit.fit(wide(), "448MiB", **NO_DISK)
    for _ in range(5):
        loss = model(rows()).sum()
        loss.register_hook(lambda _: torch.empty(2**38, device="cuda"))
        with pytest.raises(torch.OutOfMemoryError):
            loss.backward()
    del loss
    model(rows()).sum().backward()
    assert not fitting_of(model).current.planning.extra_margin
    snugfit.release(model)
