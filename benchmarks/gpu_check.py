"""All that a GPU can tell about snugfit, in under 8 minutes. With no GPU, it runs on the stub.

Usage: python -m benchmarks.gpu_check [--quick]

It needs only torch, numpy and pytest, and no network. Each result goes to the terminal and to
gpu-check.txt as it comes. That file is in $OUT if that is set, and otherwise in build/.
"""

import argparse
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
CARD_LIMIT, STUB_LIMIT = 460, 3600  # seconds; the stub's kernels run on the CPU
OUT_OF_TIME = "OUT OF TIME"
MOST_TELLING = ("test_cuda.py", "test_budgets.py", "test_allocator.py", "test_paging.py")
QUICK_TESTS = "tests/gpu/test_cuda.py::test_an_impossible_budget_names_one_that_works"


class Stage(NamedTuple):
    name: str
    command: list[str]
    estimate: float  # seconds on an H100
    must_finish: bool = True


def stages(on_stub: bool, quick: bool) -> list[Stage]:
    def python(*stub_options: str) -> list[str]:
        return [sys.executable, *(["tests/cuda_stub", *stub_options] if on_stub else [])]

    files = sorted(path.name for path in (ROOT / "tests/gpu").glob("test_*.py"))
    in_order = [name for name in dict.fromkeys([*MOST_TELLING, *files]) if name in files]
    tests = [QUICK_TESTS] if quick else [f"tests/gpu/{name}" for name in in_order]
    pytest = ["-m", "pytest", "-v", "--tb=short", "-p", "no:cacheprovider", "--require-gpu"]
    jobs = {"gpt2": 15, "adamw": 15} if quick else {"resnet50": 60, "gpt2": 60, "adamw": 35}
    jobs |= {} if quick else {"compiled": 45, "triton": 20, "qlora": 20}
    measure = [*python("--dry", "--blas-mib", "32"), "-m", "benchmarks.gpu", *["--quick"] * quick]
    # These get what time is left. A failure ends them, so that the time limit cannot hide it.
    slow = Stage("slow tests", [*python(), *pytest, *tests, "-xm", "slow"], 0, must_finish=False)
    return [
        Stage("tests/gpu", [*python(), *pytest, *tests, "-m", "not slow"], 30 if quick else 200),
        *(Stage(job, [*measure, job], estimate) for job, estimate in jobs.items()),
        *[slow] * (not quick),
    ]


def run(command: list[str], seconds: float, write: Callable[[bytes], None]) -> str:
    """Passes on its output as it comes, and stops it and its children when the time is up."""
    path = os.pathsep.join(filter(None, [str(ROOT / "src"), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": path, "PYTHONUNBUFFERED": "1"}
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    child = subprocess.Popen(command, cwd=ROOT, env=environment, process_group=0, **output)

    def relay() -> None:
        while chunk := child.stdout.read1():
            write(chunk)

    with child:
        (reader := threading.Thread(target=relay)).start()
        try:
            status = child.wait(seconds)
        except subprocess.TimeoutExpired:
            return OUT_OF_TIME
        finally:
            with suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
            reader.join()
    return f"FAILED with status {status}" if status else "ok"


def run_all(todo: list[Stage], limit: float, write: Callable[[bytes], None]) -> bool:
    """A stage may take all the time that the later ones are not expected to need."""
    deadline, verdicts = time.monotonic() + limit, {}
    for number, stage in enumerate(todo):
        began = time.monotonic()
        allowed = deadline - began - sum(later.estimate for later in todo[number + 1 :])
        write(f"\n== {stage.name}\n".encode())
        verdict = run(stage.command, max(allowed, 0), write)
        if verdict == OUT_OF_TIME and not stage.must_finish:
            verdict = "ok as far as time allowed"
        verdicts[stage.name] = verdict, time.monotonic() - began
        write(f"\n== {stage.name}: {verdict}\n".encode())
    rows = (f"{name:<12}{took:5.0f} s  {verdict}\n" for name, (verdict, took) in verdicts.items())
    write(f"\n{''.join(rows)}".encode())
    return all(verdict.startswith("ok") for verdict, _ in verdicts.values())


def tee(files: list, chunk: bytes) -> None:
    for file in files:
        file.write(chunk)
        file.flush()


def main() -> None:
    began = time.monotonic()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that a stage is stopped too
    parser = argparse.ArgumentParser("python -m benchmarks.gpu_check", description=__doc__)
    parser.add_argument("--quick", action="store_true", help="one test, and small jobs")
    quick = parser.parse_args().quick
    import torch

    on_stub = "cuda_stub" in sys.modules or not torch.cuda.is_available()
    todo, limit = stages(on_stub, quick), STUB_LIMIT if on_stub else CARD_LIMIT
    where = (
        "On the CUDA stub, and not on a GPU. Its times say nothing about a GPU."
        if on_stub
        else f"On {torch.cuda.get_device_name()}."
    )
    estimate = sum(stage.estimate for stage in todo)
    path = Path(os.environ.get("OUT") or ROOT / "build", "gpu-check.txt")
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        write = partial(tee, [sys.stdout.buffer, file])
        write(f"{where}\nEstimate for an H100: {estimate} s. Limit here: {limit} s.\n".encode())
        held = run_all(todo, limit - (time.monotonic() - began), write)
        write(f"{where}\nWritten to {path}\n".encode())
    sys.exit(not held)


if __name__ == "__main__":
    main()
