"""Builds the three native libraries with ninja.

libpcops.so        the C API: csrc/api, csrc/cpu and, with nvcc, csrc/cuda. No PyTorch, no Python
libpcops_torch.so  the raw operators, on libtorch's stable ABI. No Python
_settings.*.so     build information, kernel choice and direct calls, through pybind11
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

import ninja
import pybind11
from ninja.ninja_syntax import Writer
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

sys.path.insert(0, "scripts")
import toolchain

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
toolchain.check_system()
ISA_FLAGS = {"portable": ""}
toolchain.check_compiler("CXX", CXX, "c++")
if "__x86_64__" in toolchain.check_compiler("CC", CC, "c"):
    ISA_FLAGS["avx2"] = "-mavx2 -mfma -mf16c -mbmi2"
    ISA_FLAGS["avx512"] = ISA_FLAGS["avx2"] + " -mavx512f -mavx512bw -mavx512dq -mavx512vl"
SANITIZE = "-O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all"
VARIANTS = re.compile(r"^// Variants: (.+)$", re.MULTILINE)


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

    @cached_property
    def cpu_objects(self) -> list[str]:
        return self.compile_c(sources("cpu", ".c"))

    def core(self) -> str:
        objects, links = [], "-shared -lm -Wl,-soname,libpcops.so,-z,defs,--exclude-libs,ALL"
        cuda = toolchain.find_cuda(CC)
        if cuda:
            flags = f"{NVCC_FLAGS} {shlex.join(cuda.flags())}"
            objects = [self.compile(cu, quote(cuda.nvcc), flags) for cu in sources("cuda", ".cu")]
            links = f"{quote(cuda.runtime)} -ldl -lrt -lpthread {links}"
        objects += self.compile_c(sources("api", ".c"), "-DPCOPS_WITH_CUDA" if cuda else "")
        objects += self.cpu_objects
        return self.step("link", LIBRARIES[0], objects, flags=links)

    def binding(self, core: str) -> str:
        torch = toolchain.find_torch()
        if torch is None:
            toolchain.stop("PyTorch 2.10 or newer is needed: pip install --upgrade torch")
        flags = f"-isystem {quote(torch / 'include')} -DTORCH_TARGET_VERSION=0x020a000000000000"
        objects = [*self.compile_cxx("binding", flags), core]
        links = f"{BESIDE_CORE},-soname,{LIBRARIES[1]} -L{quote(torch / 'lib')} -ltorch_cpu -ldl"
        return self.step("link", LIBRARIES[1], objects, flags=links)

    def settings(self, *libraries: str) -> str:
        includes = pybind11.get_include(), sysconfig.get_path("include")
        objects = self.compile_cxx("python", " ".join(f"-isystem {quote(i)}" for i in includes))
        return self.step("link", LIBRARIES[2], [*objects, *libraries], flags=BESIDE_CORE)

    def checks(self) -> None:
        """tests/c, as it ships and under ASan and UBSan, and clang-tidy."""
        tests = sorted(Path("tests/c").glob("*.c"))
        names = quote("".join(f"TEST({test.stem})" for test in tests if test.stem != "harness"))
        objects = self.compile_c([*sources("api", ".c"), *tests], f"-DTESTS={names}", ".plain")
        self.step("link", "plain_c_tests", [*objects, *self.cpu_objects], flags="-pthread")
        objects = self.compile_c(c_sources(), SANITIZE, ".sanitize")
        objects += self.compile_c(tests, f"{SANITIZE} -DTESTS={names}")
        program = self.step("link", "c_tests", objects, flags=f"{SANITIZE} -pthread")
        for source in c_sources():
            self.tidy(source, f"{C_FLAGS} {next(variants(source))[1]}")
        self.writer.build("sanitize", "phony", program)
        self.writer.build("tidy", "phony", self.tidy_targets)

    def write(self) -> None:
        core = self.core()
        self.writer.default(self.settings(self.binding(core), core))
        self.checks()


class BuildNative(build_ext):
    def run(self) -> None:
        BUILD.mkdir(parents=True, exist_ok=True)
        with (BUILD / "build.ninja").open("w", encoding="utf-8") as file:
            Plan(Writer(file)).write()
        jobs = os.environ.get("MAX_JOBS", str(len(os.sched_getaffinity(0))))
        command = [str(Path(ninja.BIN_DIR, "ninja")), "-f", file.name, "-j", jobs]
        if only := os.environ.get("PCOPS_BUILD_ONLY"):  # one file, for another machine
            subprocess.check_call([*command, BUILD / only])
            return
        subprocess.check_call(command)
        package = Path(self.get_ext_fullpath("torch_pcops._settings")).parent
        package.mkdir(parents=True, exist_ok=True)
        for name in LIBRARIES:
            (package / name).unlink(missing_ok=True)  # a running process may have it mapped
            shutil.copy(BUILD / name, package)


# An isolated build downloads PyTorch, for its headers, only if the user has none.
setup(
    ext_modules=[Extension("torch_pcops._settings", [])],
    cmdclass={"build_ext": BuildNative},
    setup_requires=[] if toolchain.find_torch() else ["torch>=2.10"],
)
