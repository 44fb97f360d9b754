# Every target sets up what it needs: the virtual environment, the dependencies and the build.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
TOOLS := $(VENV)/.tools
INSTALLED := $(VENV)/.installed
BUILT := $(VENV)/.built
NATIVE := $(shell find csrc kernels/cuda tests/native tests/cuda_shim -type f ! -name '*.txt')

# pip compiles no bytecode here, so Python must keep what it compiles. Otherwise each process that
# the tests start spends seconds on torch's sources.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: setup demo test test-all test-oldest-triton test-torch lint format bench bench-full clean

demo: setup
	$(BIN)/subgd demo

# pip works on one core, so the compiler runs beside it.
setup:
	@$(MAKE) --no-print-directory --jobs=2 $(INSTALLED) $(BUILT)

# Two processes share the cores, so their idle threads must not spin. Each takes whole files, in
# the order that tests/conftest.py gives them.
PYTEST := OMP_WAIT_POLICY=passive $(BIN)/python -m pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

test: setup
	$(PYTEST) -m 'not slow'

test-all: setup
	$(PYTEST)

# The interpreter of Triton 3.6 needs an older NumPy.
test-oldest-triton: setup
	$(BIN)/pip install --upgrade --no-deps --target build/oldest 'triton==3.6.*' 'numpy<2.4'
	PYTHONPATH=$(CURDIR)/build/oldest $(BIN)/python -m pytest -k triton

# Installs the last commit from its URL beside another torch, and tests it away from the sources.
# Older pips want the URL's host. For example: make test-torch TORCH=2.6.0 PYTHON=python3.10
test-torch: TRIAL = build/torch-$(or $(TORCH),$(error Name a version, as in TORCH=2.6.0))
test-torch:
	$(PYTHON) -m venv $(TRIAL)/venv
	$(TRIAL)/venv/bin/pip uninstall --quiet --yes subgd_fast
	$(TRIAL)/venv/bin/pip install --no-compile 'torch==$(TORCH)' hypothesis pytest \
		'subgd_fast[tables] @ git+file://localhost$(CURDIR)'
	rm -rf $(TRIAL)/tests
	git archive HEAD tests pyproject.toml | tar -x -C $(TRIAL)
	cd $(TRIAL) && venv/bin/subgd info && venv/bin/subgd demo
	cd $(TRIAL) && venv/bin/pytest \
		$(filter-out tests/on_ranks/%,$(wildcard $(TORCH_TESTS:%=tests/*/test_%.py)))
TORCH_TESTS ?= extension optimizers drop_in compile subspace checkpoints released_formats fleet \
	fleet_models recognition meta solve fit_heads estimator commands

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy --explicit-package-bases kernels
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)

format: $(INSTALLED)
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(NATIVE)

bench: setup
	$(BIN)/python -m pytest benchmarks

bench-full: setup
	$(BIN)/python -m pytest benchmarks --full

clean:
	rm -rf $(VENV) build *.egg-info subgd_fast/*.so

$(TOOLS):
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --no-compile --upgrade cmake pybind11 setuptools
	touch $@

# The Python sources and the dependencies. The next rule adds the extensions.
$(INSTALLED): pyproject.toml setup.py constraints.txt | $(TOOLS)
	SUBGD_REFERENCE_ONLY=1 $(BIN)/pip install --no-compile --no-build-isolation \
		--constraint constraints.txt --editable '.[dev]'
	touch $@

# The objects stay in build/release, so a change recompiles only what it touches.
$(BUILT): setup.py CMakeLists.txt kernels/cuda/CMakeLists.txt $(filter csrc/% kernels/%,$(NATIVE)) | $(TOOLS)
	MAKEFLAGS= MAKELEVEL= PATH="$(abspath $(BIN)):$$PATH" \
		$(BIN)/python setup.py --quiet build_ext --inplace --build-temp build/release
	touch $@
