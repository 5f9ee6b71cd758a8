# Every target sets up what it needs in .venv. That takes PYTHON's own PyTorch if it is new enough,
# and otherwise the newest. TORCH, such as 'torch==2.10.*', installs that one instead.
PYTHON ?= python3
BIN := .venv/bin
WHEEL_PYTHONS ?= $(BIN)/python
SITE := $$($(BIN)/python -c 'import site; print(site.getsitepackages()[0])')
OWN_TORCH := import torch; assert torch.__version__ >= "2.10"; print(torch.__path__[0] + "/..")
NINJA := $(BIN)/ninja -f build/native/build.ninja
NATIVE = $(shell find csrc tests/c -type f)

# A development build compiles for one GPU architecture: this machine's, or else Hopper.
# On a Jetson, nvidia-smi may not know it.
GPU := $(firstword $(shell nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null | grep -E '^[0-9]+\.[0-9]$$') $(if $(wildcard /etc/nv_tegra_release),8.0+PTX,9.0))
export TORCH_CUDA_ARCH_LIST ?= $(GPU)

.PHONY: build demo test bench lint sanitize aarch64 dist

.venv/ready: pyproject.toml
	$(PYTHON) -m venv .venv
	rm -f $(SITE)/own_torch.pth
	$(BIN)/pip install 'setuptools>=77' pybind11 ninja build
	$(if $(TORCH),,$(PYTHON) -c '$(OWN_TORCH)' > $(SITE)/own_torch.pth 2> /dev/null || true)
	$(BIN)/pip install '$(or $(TORCH),torch>=2.10)'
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
	$(BIN)/python -m ruff check
	$(BIN)/python -m ruff format --check
	$(BIN)/python -m mypy
	PATH=$(BIN):$$PATH clang-format --dry-run --Werror $(NATIVE)
	PATH=$(BIN):$$PATH $(NINJA) -k 0 tidy

sanitize: build
	$(NINJA) sanitize
	build/native/c_tests

# The same tests for aarch64, under emulation. Needs g++-aarch64-linux-gnu and qemu-user.
aarch64: .venv/ready
	CC=aarch64-linux-gnu-gcc CXX=aarch64-linux-gnu-g++ PCOPS_CUDA=0 PCOPS_BUILD_DIR=build/aarch64 \
	  PCOPS_BUILD_ONLY=plain_c_tests $(BIN)/python setup.py --quiet build_ext
	qemu-aarch64 -L /usr/aarch64-linux-gnu build/aarch64/plain_c_tests

# The sdist, and from it a wheel for each of WHEEL_PYTHONS, with code for every supported GPU.
# They share one build folder and PyTorch's headers, so only _settings is compiled again.
dist: .venv/ready
	rm -rf build/dist
	$(BIN)/python -m build --no-isolation --sdist --outdir build/dist
	tar -xf build/dist/*.tar.gz -C build/dist
	mkdir -p dist && mv build/dist/*.tar.gz dist
	export PCOPS_TORCH_DIR=$$($(BIN)/python -c 'import torch; print(torch.__path__[0])') && \
	for python in $(WHEEL_PYTHONS); do \
	  env -u TORCH_CUDA_ARCH_LIST PCOPS_CUDA=1 $$python -m pip wheel --verbose --no-deps \
	    --wheel-dir dist build/dist/* || exit; \
	done
