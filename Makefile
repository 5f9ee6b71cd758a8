# Every target sets up what it needs in .venv. PyTorch is the newest, unless TORCH pins one.
PYTHON ?= python3
TORCH ?= torch
BIN := .venv/bin
NINJA := $(BIN)/ninja -f build/native/build.ninja
NATIVE = $(shell find csrc tests/c -type f)

# A development build compiles for one GPU architecture: this machine's, or else Hopper.
GPU := $(firstword $(shell nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null | grep -E '^[0-9]+\.[0-9]$$') 9.0)
export TORCH_CUDA_ARCH_LIST ?= $(GPU)

.PHONY: build demo test bench lint sanitize dist

.venv/ready: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --upgrade '$(TORCH)' 'setuptools>=77' pybind11 ninja build
	$(BIN)/pip install --verbose --no-build-isolation --editable '.[test,lint]'
	touch $@

build: .venv/ready
	$(BIN)/python setup.py --quiet build_ext --inplace

demo: build
	$(BIN)/python -m torch_pcops demo

test: build
	$(BIN)/python -m pytest -n auto --dist loadgroup $(ARGS)

bench: build
	$(BIN)/pip install --quiet scipy fpsample pykdtree
	$(BIN)/python -m benchmarks --out benchmark-results $(ARGS)

lint: build
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)
	PATH=$(BIN):$$PATH $(NINJA) -k 0 tidy

sanitize: build
	$(NINJA) sanitize
	build/native/c_tests

# The sdist, and the wheel built from it, with code for every supported GPU.
dist: .venv/ready
	env -u TORCH_CUDA_ARCH_LIST PCOPS_CUDA=1 $(BIN)/python -m build --no-isolation
