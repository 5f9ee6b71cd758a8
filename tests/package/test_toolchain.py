"""What the build makes of the machines that people have. Shell scripts stand in for their tools."""

import importlib.util
import subprocess
import sys
from pathlib import Path

import pytest
import torch

SOURCE = Path(__file__).parents[2] / "scripts/toolchain.py"
spec = importlib.util.spec_from_file_location("toolchain", SOURCE)
toolchain = importlib.util.module_from_spec(spec)
spec.loader.exec_module(toolchain)

KNOWN = dict.fromkeys(["12.1", "12.6"], "75 80 86 87 89 90") | {"13.0": "75 80 86 87 89 90 100 120"}


def program(file, body):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(f"#!/bin/sh\n{body}\n")
    file.chmod(0o755)
    return file


def toolkit(home, release="13.0", libraries="lib64"):
    (home / libraries).mkdir(parents=True)
    (home / libraries / "libcudart_static.a").touch()
    codes = " ".join(f"sm_{number}" for number in KNOWN[release].split())
    body = f'[ "$1" = --version ] && echo "tools, release {release}, V1" || echo {codes}'
    return program(home / "bin/nvcc", body)


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """A machine with nothing but `cc`. Returns the standard place for a toolkit."""
    monkeypatch.delenv("CC", raising=False)
    for name in "CUDA_HOME", "CUDA_PATH", "PCOPS_CUDA", "PCOPS_TORCH_DIR", "TORCH_CUDA_ARCH_LIST":
        monkeypatch.delenv(name, raising=False)
    program(tmp_path / "usr/bin/cc", f"echo {tmp_path}/usr/lib/x86_64-linux-gnu/libcudart_static.a")
    monkeypatch.setenv("PATH", str(tmp_path / "usr/bin"))
    monkeypatch.setattr(toolchain, "STANDARD_TOOLKIT", str(tmp_path / "usr/local/cuda"))
    return tmp_path / "usr/local/cuda"


def test_the_toolkit_is_found_in_pytorchs_order(home, tmp_path, monkeypatch):
    assert toolkit(home) == toolchain.find_cuda("cc").nvcc
    assert toolkit(tmp_path / "usr") == toolchain.find_cuda("cc").nvcc
    for variable in "CUDA_PATH", "CUDA_HOME":
        monkeypatch.setenv(variable, str(tmp_path / variable))
        assert toolkit(tmp_path / variable) == toolchain.find_cuda("cc").nvcc


@pytest.mark.parametrize("folder", ["lib64", "lib/x86_64-linux-gnu", "targets/x86_64-linux/lib"])
def test_the_layouts_of_nvidia_debian_and_conda(folder, tmp_path):
    toolkit(tmp_path / "usr", libraries=folder)
    assert toolchain.find_cuda("cc").runtime.parent == tmp_path / "usr" / folder


def test_a_toolkit_without_its_runtime(home):
    toolkit(home, libraries="elsewhere")
    with pytest.raises(SystemExit, match=r"has no libcudart_static\.a"):
        toolchain.find_cuda("cc")


def test_cuda_home_without_nvcc_is_an_error(home, tmp_path, monkeypatch):
    toolkit(home)
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    with pytest.raises(SystemExit, match=r"CUDA_HOME is .* no bin/nvcc"):
        toolchain.find_cuda("cc")
    monkeypatch.setenv("PCOPS_CUDA", "0")
    assert toolchain.find_cuda("cc") is None


def test_an_old_toolkit_is_refused_before_compiling(home):
    toolkit(home, "12.1")
    with pytest.raises(SystemExit, match=r"release 12\.1: install the CUDA toolkit 12\.6"):
        toolchain.find_cuda("cc")


@pytest.mark.parametrize(("gpu", "cause"), [("", "no nvcc"), ("7.0", "every GPU is too old")])
def test_a_build_for_the_cpu_says_why(gpu, cause, home, monkeypatch, capsys):
    if gpu:
        toolkit(home, "12.1")
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", gpu)
    assert toolchain.find_cuda("cc") is None
    assert cause in capsys.readouterr().err
    monkeypatch.setenv("PCOPS_CUDA", "1")
    with pytest.raises(SystemExit, match=cause):
        toolchain.find_cuda("cc")


@pytest.mark.parametrize(
    ("release", "gpus", "targets"),
    [
        ("13.0", "", "sm_75 sm_80 compute_80 sm_90a sm_100 compute_100 sm_120"),
        ("12.6", "", "sm_75 sm_80 compute_80 sm_90a compute_90"),
        ("13.0", "7.0;7.5;8.6+PTX", "sm_75 sm_86 compute_86"),
        ("13.0", "Turing;Ampere 8.0 9.0a", "sm_75 sm_80 compute_80 sm_90a"),
        ("12.6", "12.0", "compute_90"),
    ],
)
def test_architectures(release, gpus, targets, home, monkeypatch):
    toolkit(home, release)
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", gpus)
    assert toolchain.find_cuda("cc").targets == targets.split()


def test_a_misspelt_architecture(monkeypatch):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "sm_86")
    with pytest.raises(SystemExit, match="holds 'sm_86'"):
        toolchain.find_cuda("cc")


def test_cc_reaches_nvcc(home, tmp_path, monkeypatch):
    toolkit(home)
    assert not any("ccbin" in flag for flag in toolchain.find_cuda("cc").flags())
    program(tmp_path / "usr/bin/ccache", "")
    program(tmp_path / "usr/bin/gcc-12", "")
    monkeypatch.setenv("CC", "ccache gcc-12 -pthread")
    assert "-ccbin=gcc-12" in toolchain.find_cuda("cc").flags()


@pytest.mark.parametrize(
    ("macros", "refusal"),
    [
        ("#define __GNUC__ 9", "is GCC 9: install GCC 10"),
        ("#define __GNUC__ 10", None),
        ("#define __GNUC__ 4\n#define __clang_major__ 11", "is clang 11"),
        ("#define __GNUC__ 4\n#define __clang_major__ 14", None),
    ],
)
def test_compiler_versions(macros, refusal, tmp_path):
    program(tmp_path / "usr/bin/c++", f"echo '{macros}'")
    if refusal:
        with pytest.raises(SystemExit, match=refusal):
            toolchain.check_compiler("CXX", "c++", "c++")
    else:
        assert "__GNUC__" in toolchain.check_compiler("CXX", "c++", "c++")


def test_a_missing_compiler():
    with pytest.raises(SystemExit, match=r"'c\+\+' does not run.*name it in CXX"):
        toolchain.check_compiler("CXX", "c++", "c++")


@pytest.mark.parametrize("platform", ["darwin", "win32"])
def test_other_systems_are_told(platform, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="only on Linux"):
        patch.setattr(sys, "platform", platform)
        toolchain.check_system()


def test_an_isolated_build_finds_the_users_pytorch(tmp_path, monkeypatch):
    hide = "import sys; sys.path[:] = [p for p in sys.path if 'site-packages' not in p]"
    (tmp_path / "sitecustomize.py").write_text(hide)  # as pip does
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    assert subprocess.run([sys.executable, "-c", "import torch"], capture_output=True).returncode
    assert toolchain.find_torch().samefile(torch.__path__[0])
