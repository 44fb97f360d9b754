# Every target sets up what it needs: the virtual environment, the dependencies and the build.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
NATIVE := $(shell find csrc kernels/cuda tests/native tests/cuda_shim -type f ! -name '*.txt')

.PHONY: demo test test-oldest-triton lint format bench clean

demo: $(INSTALLED)
	$(BIN)/subgd demo

# Two processes share the cores, so their idle threads must not spin.
test: $(INSTALLED)
	OMP_WAIT_POLICY=passive $(BIN)/python -m pytest --numprocesses 2 --dist worksteal

# The interpreter of Triton 3.6 needs an older NumPy.
test-oldest-triton: $(INSTALLED)
	$(BIN)/pip install --upgrade --no-deps --target build/oldest 'triton==3.6.*' 'numpy<2.4'
	PYTHONPATH=$(CURDIR)/build/oldest $(BIN)/python -m pytest -k triton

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

bench: $(INSTALLED)
	mkdir -p build
	$(BIN)/python -m pytest benchmarks --benchmark-columns=median,iqr,rounds --benchmark-json=build/benchmarks.json

clean:
	rm -rf $(VENV) build *.egg-info subgd_fast/*.so

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(INSTALLED): pyproject.toml setup.py constraints.txt CMakeLists.txt kernels/cuda/CMakeLists.txt $(filter csrc/% kernels/%,$(NATIVE)) | $(BIN)/pip
	$(BIN)/pip install --no-compile --constraint constraints.txt --editable '.[dev]'
	touch $@
