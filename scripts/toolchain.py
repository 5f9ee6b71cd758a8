"""Finds and checks what setup.py builds with: the compilers, the CUDA toolkit and PyTorch."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

OLDEST_GCC, OLDEST_CLANG, OLDEST_CUDA, OLDEST_GPU = 10, 14, (12, 6), 75
STANDARD_TOOLKIT = "/usr/local/cuda"
# Jetson Orin loads no sm_80 binary, and takes the PTX.
DEFAULT_GPUS = "7.5 8.0+PTX 9.0 10.0+PTX 12.0"

# PyTorch's names for TORCH_CUDA_ARCH_LIST. A name stands for one member, whose code the rest run.
GPU_NAMES = {
    "Kepler": "3.5",
    "Kepler+Tesla": "3.7",
    "Maxwell": "5.0",
    "Maxwell+Tegra": "5.3",
    "Pascal": "6.0",
    "Volta": "7.0",
    "Volta+Tegra": "7.2",
    "Turing": "7.5",
    "Ampere": "8.0+PTX",
    "Ampere+Tegra": "8.7",
    "Ada": "8.9+PTX",
    "Hopper": "9.0+PTX",
    "Blackwell": "10.0+PTX 12.0",
    "Blackwell+Tegra": "11.0",
}


def stop(message: str) -> NoReturn:
    raise SystemExit(f"torch_pcops: {message}")


def warn(message: str) -> None:
    print(f"torch_pcops: warning: {message}", file=sys.stderr)


def output(*command: str | Path) -> str:
    return subprocess.check_output(command, text=True)


def check_system() -> None:
    if sys.platform != "linux":
        stop("it builds only on Linux; on Windows, use WSL 2")
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        stop("Python's headers are missing: install them, as with `apt install python3-dev`")


def check_compiler(variable: str, command: str, language: str) -> dict[str, str]:
    """Returns the predefined macros of a compiler that is new enough."""
    remedy = (
        f"install GCC {OLDEST_GCC} or clang {OLDEST_CLANG} or newer, as with `apt install g++`, "
        f"and name it in {variable} if it is not the default"
    )
    try:
        text = output(*shlex.split(command), "-dM", "-E", "-x", language, os.devnull)
    except (OSError, subprocess.CalledProcessError):
        stop(f"the compiler {command!r} does not run: {remedy}")
    macros = dict(re.findall(r"#define (\w+) (.*)", text))
    if "__clang_major__" in macros:
        name, version, oldest = "clang", int(macros["__clang_major__"]), OLDEST_CLANG
    else:
        name, version, oldest = "GCC", int(macros.get("__GNUC__", 0)), OLDEST_GCC
    if version < oldest:
        stop(f"the compiler {command!r} is {name} {version}: {remedy}")
    return macros


def find_torch() -> Path | None:
    """The folder of a PyTorch that has the stable headers, also outside pip's isolated build."""
    if folder := os.environ.get("PCOPS_TORCH_DIR"):
        return Path(folder).resolve()
    code = "import importlib.util as u; s = u.find_spec('torch'); print(s and s.origin)"
    for flags in [], ["-E"]:  # pip isolates through PYTHONPATH, which -E ignores
        torch = Path(output(sys.executable, *flags, "-c", code).strip()).parent
        if (torch / "include/torch/csrc/stable/c/shim.h").exists():
            return torch
    return None


@dataclass
class Cuda:
    nvcc: Path
    runtime: Path  # libcudart_static.a
    targets: list[str]  # nvcc's code names, such as sm_80 and compute_90
    host_compiler: str | None

    def flags(self) -> list[str]:
        codes = [f"-gencode=arch=compute_{code.split('_')[1]},code={code}" for code in self.targets]
        host = [f"-ccbin={self.host_compiler}"] if self.host_compiler else []
        return [*codes, f"-DPCOPS_CUDA_TARGETS={':'.join(self.targets)}", *host]


def find_nvcc() -> Path | None:
    """Looks where PyTorch does, in the same order."""
    for variable in "CUDA_HOME", "CUDA_PATH":
        if home := os.environ.get(variable):
            if nvcc := shutil.which("nvcc", path=f"{home}/bin"):
                return Path(nvcc).resolve()
            stop(
                f"{variable} is {home}, which has no bin/nvcc: set it to a CUDA toolkit, "
                "or set PCOPS_CUDA=0 to build for the CPU alone"
            )
    nvcc = shutil.which("nvcc") or shutil.which("nvcc", path=f"{STANDARD_TOOLKIT}/bin")
    return Path(nvcc).resolve() if nvcc else None


def check_nvcc(nvcc: Path) -> None:
    release = re.search(r"release (\d+)\.(\d+)", output(nvcc, "--version"))
    if not release or (int(release[1]), int(release[2])) < OLDEST_CUDA:
        stop(
            f"{nvcc} is {release[0] if release else 'of an unknown release'}: install the CUDA "
            f"toolkit {OLDEST_CUDA[0]}.{OLDEST_CUDA[1]} or newer and set CUDA_HOME to it, "
            "or set PCOPS_CUDA=0 to build for the CPU alone"
        )


def find_runtime(nvcc: Path, cc: str) -> Path:
    """In the toolkit, or among the system's libraries, where Debian and Ubuntu keep it."""
    name, toolkit = "libcudart_static.a", nvcc.parents[1]
    system = Path(output(*shlex.split(cc), f"-print-file-name={name}").strip())
    for file in [*toolkit.glob(f"lib*/{name}"), *toolkit.glob(f"targets/*/lib/{name}"), system]:
        if file.exists():
            return file
    stop(f"the toolkit in {toolkit} has no {name}; with conda, install cuda-cudart-static")


def wanted_gpus() -> list[tuple[int, bool]]:
    """Each supported entry of TORCH_CUDA_ARCH_LIST: its capability, as 86, and if it wants PTX."""
    words = (os.environ.get("TORCH_CUDA_ARCH_LIST") or DEFAULT_GPUS).replace(";", " ").split()
    gpus = []
    for entry in " ".join(GPU_NAMES.get(word, word) for word in words).split():
        match = re.fullmatch(r"(\d+)\.(\d)[af]?(\+PTX)?", entry)
        if not match:
            stop(f"TORCH_CUDA_ARCH_LIST holds {entry!r}; write it as '8.6', '8.0+PTX' or 'Ampere'")
        if (number := int(match[1] + match[2])) >= OLDEST_GPU:
            gpus.append((number, bool(match[3])))
        else:
            warn(f"skipping compute capability {entry}: the kernels need 7.5 or newer")
    return gpus


def cuda_targets(nvcc: Path, gpus: list[tuple[int, bool]]) -> list[str]:
    known = [int(number) for number in re.findall(r"sm_(\d+)", output(nvcc, "--list-gpu-code"))]
    targets = []
    for number, ptx in gpus:
        if number in known:
            targets.append("sm_90a" if number == 90 else f"sm_{number}")  # wgmma needs the 'a'
            targets += [f"compute_{number}"] if ptx else []
        else:
            targets.append(f"compute_{max(older for older in known if older < number)}")
            warn(f"{nvcc} does not know sm_{number}, which gets {targets[-1]} PTX")
    return list(dict.fromkeys(targets))


def find_cuda(cc: str) -> Cuda | None:
    """The toolkit decides whether CUDA is built, never a visible GPU. PCOPS_CUDA overrides it."""
    wanted = os.environ.get("PCOPS_CUDA")
    if wanted == "0":
        return None
    if (gpus := wanted_gpus()) and (nvcc := find_nvcc()):
        check_nvcc(nvcc)
        # CC may hold a launcher before the compiler, and flags after it.
        host = [word for word in shlex.split(os.environ.get("CC", "")) if shutil.which(word)]
        targets = cuda_targets(nvcc, gpus)
        return Cuda(nvcc, find_runtime(nvcc, cc), targets, host[-1] if host else None)
    lack = "there is no nvcc; set CUDA_HOME to a CUDA toolkit" if gpus else "every GPU is too old"
    if wanted == "1":
        stop(f"PCOPS_CUDA=1, but {lack}")
    warn(f"building for the CPU only, since {lack}")
    return None
