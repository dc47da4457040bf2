PYTHON ?= python3
BIN := .venv/bin
# Or each process that a test starts would compile the source again.
unexport PYTHONDONTWRITEBYTECODE
# Two processes of one thread: the tests are mostly Python, which a second thread does not speed up.
OPTIONS := -q -n 2 --dist worksteal
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest $(OPTIONS)

ifeq ($(shell uname),Linux)
ON_STUB := OMP_NUM_THREADS=1 $(BIN)/python tests/cuda_stub
else
ON_STUB := @echo "The CUDA stub needs Linux. Skipped:"
endif
GPU_TESTS := $(ON_STUB) -m pytest $(OPTIONS) --require-gpu tests/gpu
DIFFERENTIAL := $(ON_STUB) -m pytest $(OPTIONS) --device cuda
SAMPLE := tests/training/test_meaning.py tests/tiling/test_rules.py tests/paging/test_optimizers.py \
	-k "least_budget and both and not (compiled or metadata) \
	or op_in_tiles and (norm or attention) or a_scaler_skips or accumulation_and_clipping"

.PHONY: demo test test-slow test-all test-cuda test-oldest test-litert lint bench gpu-check

demo: .venv/.ready
	$(BIN)/python examples/micrograph.py

test: .venv/.ready
	$(PYTEST) -m "not slow and not gpu"
	$(GPU_TESTS) -m "not slow"

test-slow: .venv/.ready
	$(PYTEST) -m "slow and not slowest and not gpu"
	$(GPU_TESTS) -m "slow and not slowest"
	$(DIFFERENTIAL) -m "not slow" $(SAMPLE)
	$(DIFFERENTIAL) -m "not slow and any_device" tests/training/test_architectures.py tests/warm tests/scope
	$(ON_STUB) -m benchmarks.gpu_check --quick

# Every differential and property test on the stub's `cuda`, of which `test-slow` runs a sample.
test-cuda: .venv/.ready
	$(DIFFERENTIAL) -m any_device

# The quick tests on the oldest torch that is allowed, in an environment of their own.
test-oldest: .venv-oldest/.ready
	OMP_NUM_THREADS=1 .venv-oldest/bin/python -m pytest $(OPTIONS) -m "not slow and not gpu"

# From PyTorch to C. The converter holds other packages at old versions, so it has its own too.
test-litert: .venv-litert/.ready
	OMP_NUM_THREADS=1 .venv-litert/bin/python -m pytest -q tests/embedded/test_litert.py

test-all: test test-slow test-cuda test-litert
	$(PYTEST) -m "slowest and not gpu"
	$(GPU_TESTS) -m slowest

lint: .venv/.ready
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.ready
	$(BIN)/python -m pip install --quiet --editable ".[rivals]"
	$(BIN)/python -m benchmarks.rivals
	$(BIN)/python -m benchmarks.tiling
	$(BIN)/python -m benchmarks.streaming
	$(BIN)/python -m benchmarks.overheads
	$(BIN)/python -m benchmarks.host
	$(ON_STUB) --dry -m benchmarks.host tiled
	$(BIN)/python -m benchmarks.accuracy
	$(BIN)/python -m benchmarks.paging
	$(BIN)/python -m benchmarks.programs
	$(BIN)/python -m benchmarks.language
	$(BIN)/python -m benchmarks.families
	$(BIN)/python -m benchmarks.trainers
	$(BIN)/python -m benchmarks.scaling
	$(BIN)/python -m benchmarks.fsdp
	$(BIN)/python -m benchmarks.tables
	$(BIN)/python -m benchmarks.placement
	$(BIN)/python -m benchmarks.embedded

# Installs nothing: it runs in your own Python, which needs torch with CUDA, numpy and pytest.
# It stops within 8 minutes on a GPU. With none, it runs on the stub.
gpu-check:
	$(PYTHON) -m benchmarks.gpu_check

# Installing compiles the placement solver.
.venv/.ready: pyproject.toml hatch_build.py $(wildcard src/snugfit/planner/placement/native/*)
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@

.venv-oldest/.ready: pyproject.toml
	$(PYTHON) -m venv .venv-oldest
	.venv-oldest/bin/python -m pip install --quiet --editable ".[test]" torch==2.11.0 torchvision==0.26.0
	touch $@

.venv-litert/.ready: pyproject.toml
	$(PYTHON) -m venv .venv-litert
	.venv-litert/bin/python -m pip install --quiet --editable ".[litert]" torch==2.14.1 \
		pytest scikit-learn tflite-micro
	touch $@
