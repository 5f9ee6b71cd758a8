name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  checks:
    runs-on: ubuntu-latest
    container: nvidia/cuda:13.0.0-devel-ubuntu24.04
    steps:
      - run: apt-get update && apt-get install -y git python3-dev python3-venv
      - uses: actions/checkout@v4
      - run: bash .ci/run

  wheels:
    runs-on: ubuntu-latest
    # CUDA 12 and an old glibc, so that the wheels run on older drivers and systems.
    container: pytorch/manylinux2_28-builder:cuda12.8
    strategy:
      matrix:
        python: [cp310-cp310, cp311-cp311, cp312-cp312, cp313-cp313, cp314-cp314]
    env:
      PYTHON: /opt/python/${{ matrix.python }}/bin/python
      PIP_NO_CACHE_DIR: "1"
    steps:
      - uses: actions/checkout@v4
      - run: make dist
      - run: .venv/bin/pip install auditwheel patchelf
      - run: >
          PATH=.venv/bin:$PATH auditwheel repair --plat manylinux_2_28_x86_64
          --exclude libtorch_cpu.so dist/*.whl
      - run: rm -rf .venv && scripts/check-wheel wheelhouse/*.whl
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.python }}
          path: |
            wheelhouse/*.whl
            dist/*.tar.gz
