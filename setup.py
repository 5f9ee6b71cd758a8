"""Builds the three native libraries with ninja.

libpcops.so        the C API: csrc/api, csrc/cpu and, with nvcc, csrc/cuda. No PyTorch, no Python
libpcops_torch.so  the raw operators, on libtorch's stable ABI. No Python
_settings.*.so     build information and kernel choice, through pybind11. No PyTorch
"""

import importlib.util
import os
import re
import shlex
import shutil
import subprocess
import sysconfig
from collections.abc import Iterator
from pathlib import Path

import ninja
import pybind11
from ninja.ninja_syntax import Writer
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

BUILD = Path(os.environ.get("PCOPS_BUILD_DIR", "build/native"))
SETTINGS = "_settings" + sysconfig.get_config_var("EXT_SUFFIX")
LIBRARIES = ["libpcops.so", "libpcops_torch.so", SETTINGS]

CC, CXX = os.environ.get("CC", "cc"), os.environ.get("CXX", "c++")
BESIDE_CORE = "-shared -Wl,-rpath,'$$ORIGIN'"
COMMON = "-Icsrc -fPIC -fvisibility=hidden -Wall -Wextra"
# Contraction is off because rounding decides indices; an intended FMA is spelled out.
C_FLAGS = f"{COMMON} -std=c11 -O3 -ffp-contract=off -fno-math-errno"
CXX_FLAGS = f"{COMMON} -std=c++20 -O2"
NVCC_FLAGS = (
    "-Icsrc -std=c++17 -O3 --expt-relaxed-constexpr -Xfatbin=-compress-all "
    "-Xcompiler=-fPIC,-fvisibility=hidden,-ffp-contract=off"
)
ISA_FLAGS = {"portable": ""}
if subprocess.check_output([*shlex.split(CC), "-dumpmachine"], text=True).startswith("x86_64"):
    ISA_FLAGS["avx2"] = "-mavx2 -mfma -mf16c -mbmi2"
    ISA_FLAGS["avx512"] = ISA_FLAGS["avx2"] + " -mavx512f -mavx512bw -mavx512dq -mavx512vl"
SANITIZE = "-O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all"
VARIANTS = re.compile(r"^// Variants: (.+)$", re.MULTILINE)


def find_nvcc() -> Path | None:
    """The toolkit decides whether CUDA is built, never a visible GPU. PCOPS_CUDA overrides it."""
    wanted = os.environ.get("PCOPS_CUDA")
    if wanted == "0":
        return None
    home = os.environ.get("CUDA_HOME")
    nvcc = shutil.which("nvcc", path=f"{home}/bin" if home else None)
    if nvcc is None and wanted == "1":
        raise SystemExit("PCOPS_CUDA=1, but there is no nvcc: set CUDA_HOME to a CUDA toolkit")
    return Path(nvcc).resolve() if nvcc else None


def cuda_targets(nvcc: Path) -> list[str]:
    """nvcc's code names, such as sm_80 and compute_90, for TORCH_CUDA_ARCH_LIST."""
    known = subprocess.check_output([nvcc, "--list-gpu-code"], text=True).split()
    default = "8.0 9.0 10.0+PTX 12.0" if "sm_120" in known else "8.0 9.0+PTX"
    targets = []
    for entry in (os.environ.get("TORCH_CUDA_ARCH_LIST") or default).replace(";", " ").split():
        match = re.fullmatch(r"(\d+)\.(\d)[af]?(\+PTX)?", entry)
        if match and int(match[1]) < 8:
            print(f"torch_pcops: skipping architecture {entry}; the kernels need 8.0 or newer")
            continue
        if not match or f"sm_{match[1]}{match[2]}" not in known:
            raise SystemExit(f"TORCH_CUDA_ARCH_LIST: {nvcc} cannot build {entry!r}; try '8.0+PTX'")
        number = match[1] + match[2]
        targets.append("sm_90a" if number == "90" else f"sm_{number}")  # wgmma needs the 'a'
        if match[3]:
            targets.append(f"compute_{number}")
    if not targets:
        raise SystemExit("TORCH_CUDA_ARCH_LIST names no architecture from 8.0 on")
    return list(dict.fromkeys(targets))


def sources(folder: str, suffix: str) -> list[Path]:
    return sorted(Path("csrc", folder).rglob(f"*{suffix}"))


def c_sources() -> list[Path]:
    return sources("api", ".c") + sources("cpu", ".c")


def variants(source: Path) -> Iterator[tuple[str, str]]:
    """The name suffix and flags of each build of a C file: see csrc/cpu/base/simd.h."""
    match = VARIANTS.search(source.read_text(encoding="utf-8"))
    if match is None:
        yield "", ""
        return
    for isa, flags in ISA_FLAGS.items():
        for dtype in match[1].split():
            name = f"_{isa}_{dtype}"
            yield name, f"{flags} -DPCOPS_SUFFIX={name} -DPCOPS_TYPE_{dtype.upper()}"


def quote(word: object) -> str:
    return shlex.quote(str(word))


class Plan:
    """The ninja file. Its default targets are LIBRARIES; the Makefile uses the others."""

    def __init__(self, writer: Writer) -> None:
        self.writer = writer
        self.tidy_targets: list[str] = []
        launcher = os.environ.get("PCOPS_COMPILER_LAUNCHER", "")
        command = f"{launcher} $compiler $flags -MD -MF $out.d -c $in -o $out"
        writer.variable("builddir", str(BUILD))
        writer.rule("compile", command, description="$out", depfile="$out.d", deps="gcc")
        writer.rule("link", f"{CXX} $in $flags -o $out", description="$out")
        writer.rule("tidy", "clang-tidy --quiet $in -- $flags", description="clang-tidy $in")

    def step(self, rule: str, name: str, inputs: list[str], **variables: str) -> str:
        self.writer.build(str(BUILD / name), rule, inputs, variables=dict(variables))
        return str(BUILD / name)

    def compile(self, source: Path, compiler: str, flags: str, variant: str = "") -> str:
        name = f"{source}{variant}.o"
        return self.step("compile", name, [str(source)], compiler=compiler, flags=flags)

    def tidy(self, source: Path, flags: str) -> None:
        self.tidy_targets.append(self.step("tidy", f"{source}.tidy", [str(source)], flags=flags))

    def compile_c(self, files: list[Path], extra: str = "", tag: str = "") -> list[str]:
        return [
            self.compile(source, CC, f"{C_FLAGS} {flags} {extra}", name + tag)
            for source in files
            for name, flags in variants(source)
        ]

    def compile_cxx(self, folder: str, extra: str) -> list[str]:
        for source in sources(folder, ".cpp"):
            self.tidy(source, f"{CXX_FLAGS} {extra}")
        return [self.compile(file, CXX, f"{CXX_FLAGS} {extra}") for file in sources(folder, ".cpp")]

    def core(self) -> str:
        objects, links = [], "-shared -lm -Wl,-soname,libpcops.so,-z,defs,--exclude-libs,ALL"
        nvcc = find_nvcc()
        if nvcc:
            targets = cuda_targets(nvcc)
            codes = [f"-gencode=arch=compute_{code.split('_')[1]},code={code}" for code in targets]
            flags = f"{NVCC_FLAGS} {' '.join(codes)} -DPCOPS_CUDA_TARGETS={':'.join(targets)}"
            objects = [self.compile(file, quote(nvcc), flags) for file in sources("cuda", ".cu")]
            cudart = next(nvcc.parents[1].glob("lib*/libcudart_static.a"))
            links = f"{quote(cudart)} -ldl -lrt -lpthread {links}"
        else:
            print("torch_pcops: building for the CPU only")
        objects += self.compile_c(sources("api", ".c"), "-DPCOPS_WITH_CUDA" if nvcc else "")
        objects += self.compile_c(sources("cpu", ".c"))
        return self.step("link", LIBRARIES[0], objects, flags=links)

    def binding(self, core: str) -> str:
        spec = importlib.util.find_spec("torch")
        if spec is None or spec.origin is None:
            raise SystemExit("install PyTorch 2.10 or newer first, or build with isolation")
        torch = Path(spec.origin).parent
        if not (torch / "include/torch/csrc/stable/c/shim.h").exists():
            raise SystemExit("torch_pcops needs PyTorch 2.10 or newer: pip install --upgrade torch")
        flags = f"-isystem {quote(torch / 'include')} -DTORCH_TARGET_VERSION=0x020a000000000000"
        objects = [*self.compile_cxx("binding", flags), core]
        links = f"{BESIDE_CORE} -L{quote(torch / 'lib')} -ltorch_cpu -ldl"
        return self.step("link", LIBRARIES[1], objects, flags=links)

    def settings(self, core: str) -> str:
        includes = pybind11.get_include(), sysconfig.get_path("include")
        objects = self.compile_cxx("python", " ".join(f"-isystem {quote(i)}" for i in includes))
        return self.step("link", LIBRARIES[2], [*objects, core], flags=BESIDE_CORE)

    def checks(self) -> None:
        """`sanitize` builds tests/c with the C core under ASan and UBSan; `tidy` lints."""
        tests = sorted(Path("tests/c").glob("*.c"))
        names = quote("".join(f"TEST({test.stem})" for test in tests if test.stem != "harness"))
        objects = self.compile_c(c_sources(), SANITIZE, ".sanitize")
        objects += self.compile_c(tests, f"{SANITIZE} -DTESTS={names}")
        program = self.step("link", "c_tests", objects, flags=f"{SANITIZE} -pthread")
        for source in c_sources():
            self.tidy(source, f"{C_FLAGS} {next(variants(source))[1]}")
        self.writer.build("sanitize", "phony", program)
        self.writer.build("tidy", "phony", self.tidy_targets)

    def write(self) -> None:
        core = self.core()
        self.writer.default([self.binding(core), self.settings(core)])
        self.checks()


class BuildNative(build_ext):
    def run(self) -> None:
        BUILD.mkdir(parents=True, exist_ok=True)
        with (BUILD / "build.ninja").open("w", encoding="utf-8") as file:
            Plan(Writer(file)).write()
        jobs = os.environ.get("MAX_JOBS", str(len(os.sched_getaffinity(0))))
        subprocess.check_call([Path(ninja.BIN_DIR, "ninja"), "-f", file.name, "-j", jobs])
        package = Path(self.get_ext_fullpath("torch_pcops._settings")).parent
        package.mkdir(parents=True, exist_ok=True)
        for name in LIBRARIES:
            (package / name).unlink(missing_ok=True)  # a running process may have it mapped
            shutil.copy(BUILD / name, package)


setup(ext_modules=[Extension("torch_pcops._settings", [])], cmdclass={"build_ext": BuildNative})
