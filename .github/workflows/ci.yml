name: CI

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 4 * * 1"

permissions:
  contents: read

# A runner guarantees 14 GB of disk. So the jobs take PyTorch's CPU build, and only the compiler
# out of the CUDA toolkit.
env:
  PIP_NO_CACHE_DIR: "1"
  PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu

jobs:
  checks:
    runs-on: ubuntu-latest
    container: nvidia/cuda:13.0.0-base-ubuntu24.04
    steps:
      - run: >
          apt-get update && apt-get install -y --no-install-recommends
          g++ git make python3-dev python3-venv cuda-nvcc-13-0
      - uses: actions/checkout@v4
      - name: Take PyTorch's nightly build
        if: github.event_name == 'schedule'
        run: |
          python3 -m venv /nightly
          /nightly/bin/pip install --pre torch --index-url https://download.pytorch.org/whl/nightly/cpu
          echo PYTHON=/nightly/bin/python >> "$GITHUB_ENV"
      - run: bash .ci/run

  aarch64:
    runs-on: ubuntu-latest
    env:
      PCOPS_CUDA: "0"
    steps:
      - run: sudo apt-get update && sudo apt-get install -y g++-aarch64-linux-gnu qemu-user
      - uses: actions/checkout@v4
      - run: make aarch64

  wheels:
    if: github.event_name != 'schedule'
    runs-on: ubuntu-latest
    # CUDA 12 and an old glibc, so that the wheels run on older drivers and systems.
    container: quay.io/pypa/manylinux_2_28_x86_64
    env:
      PYTHON: /opt/python/cp312-cp312/bin/python
    steps:
      - run: |
          dnf config-manager --add-repo \
            https://developer.download.nvidia.com/compute/cuda/repos/rhel8/x86_64/cuda-rhel8.repo
          dnf install -y cuda-nvcc-12-9 cuda-cudart-devel-12-9
      - uses: actions/checkout@v4
      - run: make dist WHEEL_PYTHONS="$(echo /opt/python/cp31[0-4]-cp31[0-4]/bin/python)"
      - run: auditwheel repair --plat manylinux_2_28_x86_64 --exclude libtorch_cpu.so dist/*.whl
      - run: rm -rf .venv && scripts/check-wheel wheelhouse/*cp312*.whl
      - uses: actions/upload-artifact@v4
        with:
          name: dist
          path: |
            wheelhouse/*.whl
            dist/*.tar.gz
