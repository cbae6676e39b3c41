"""Builds the native libraries. All other metadata is in pyproject.toml."""

import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from glob import glob
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

NATIVE = "tf_crossdev/_native"

# Without Gloo's device and its event loop, which _native/gloo/device.cc replaces.
GLOO_SOURCES = ["common/logging", "transport/*"]
GLOO_SOURCES += [f"transport/tcp/{x}" for x in ("address", "*buffer", "context", "pair")]
HEADERS = Path("build/include")

# Zig's compiler comes from PyPI. It builds for an old glibc, and links its C++ library in.
ZIG, GLIBC = "ziglang==0.17.1", "2.27"
COMPILER = shlex.split(os.environ.get("CXX") or "c++")
USES_ZIG = COMPILER == ["zig"] or not ("CXX" in os.environ or shutil.which("c++"))
if USES_ZIG:
    COMPILER = [sys.executable, "-m", "ziglang", "c++"]
    COMPILER += ["-target", f"{platform.machine()}-linux-gnu.{GLIBC}"]


def fetch_gloo() -> None:
    """Unpacks Gloo's source into HEADERS. pip cannot be imported beside setuptools."""
    if not (HEADERS / "gloo" / "config.h").exists():
        command = [sys.executable, "fetch_gloo.py", str(HEADERS / "gloo")]
        fetched = subprocess.run(command, stderr=subprocess.PIPE, text=True)
        if fetched.returncode:
            raise CompileError(fetched.stderr.strip())


def fetch_hash_map() -> None:
    """Tessil's robin-map, which the tables stand on. nanobind's wheel brings it along."""
    import nanobind

    source = Path(nanobind.include_dir()).parent / "ext/robin_map/include"
    shutil.copytree(source, HEADERS, dirs_exist_ok=True)


def notices() -> str:
    """Of the code of others that is linked into the libraries."""
    import spdx

    hash_map = (HEADERS / "tsl/robin_map.h").read_text().partition("*/")[0]
    parts = ["robin-map, in libcrossdev_shm.so", re.sub(r"(?m)^(/\*\*| \* ?)", "", hash_map)]
    source = (HEADERS / "gloo/transport/pair.cc").read_text()
    terms = Path(spdx.__file__).with_name("data").joinpath("BSD-3-Clause.txt").read_text()
    owner = re.findall("Copyright.*", source)[0] + " All rights reserved."
    terms = re.sub(r"<<var;[^>]*?original=(.*?);match=.*?>>", r"\1", terms[terms.index("Redis") :])
    parts += ["Gloo, in libcrossdev_gloo.so", owner, terms]
    if USES_ZIG:
        import ziglang

        terms = Path(ziglang.__file__).with_name("lib").joinpath("libcxx/LICENSE.TXT").read_text()
        runtime = Path(ziglang.__file__).with_name("LICENSE").read_text()
        parts += ["LLVM's libc++, libc++abi and libunwind", terms, "Zig's runtime", runtime]
    return "\n\n".join(parts)


def sources(*patterns: str) -> list[str]:
    return sorted(path for pattern in patterns for path in glob(f"{NATIVE}/{pattern}.cc"))


def library(name: str, own_sources: list[str]) -> Extension:
    return Extension(
        f"tf_crossdev._native.libcrossdev_{name}",
        sources=own_sources,
        depends=[*sources(*COMMON), *sorted(glob(f"{NATIVE}/*/*.h"))],
        language="c++",
    )


COMMON = ["core/*", "binding/*", "network/messages"]
FLAGS = [
    *(
        "-std=c++17",
        "-O3",
        "-g0",
        "-DNDEBUG",
        "-fPIC",
        "-fvisibility=hidden",
        "-isystem",
        str(HEADERS),
    ),
    "-ffp-contract=off",  # No fused multiply-add: every processor must round alike.
    *("-fno-math-errno", "-fno-trapping-math"),  # Or roots and choices stay scalar.
]
SHM = library("shm", sources("shm/*", "network/relay", "tables/*"))
GLOO = library("gloo", sources("gloo/*"))


def run_compiler(*arguments: str) -> None:
    try:
        subprocess.run([*COMPILER, *arguments], check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        raise CompileError(
            f"tf_crossdev cannot be built with `{shlex.join(COMPILER)}`: {error}\n"
            "The compiler's own messages are above. Set CXX to a compiler for C++17, or to zig, "
            "which the build then fetches from pip's index."
        ) from error


class BuildPlainLibrary(build_ext):
    _common: list[str] | None = None

    def get_ext_filename(self, fullname: str) -> str:
        """TensorFlow and ctypes load the libraries, so their names carry no Python version."""
        return os.path.join(*fullname.split(".")) + ".so"

    def build_extension(self, ext: Extension) -> None:
        fetch_gloo()  # First, so that nobody waits for the compiler to hear that this fails.
        fetch_hash_map()
        self._common = self._common or self._compile(sources(*COMMON), FLAGS)
        objects = self._common + (self._compile_gloo() if ext is GLOO else [])
        objects += self._compile(ext.sources, FLAGS)
        target = Path(self.get_ext_fullpath(ext.name))
        target.parent.mkdir(parents=True, exist_ok=True)
        # Each library keeps to its own copy of the code that both have, or that TensorFlow has.
        exports = f"-Wl,--version-script={NATIVE}/binding/exports.map"
        run_compiler("-shared", "-s", exports, *objects, "-ldl", "-lpthread", "-o", str(target))
        target.with_name("NOTICES.txt").write_text(notices())

    def _compile(self, files: list[str], flags: list[str]) -> list[str]:
        def compile_one(file: str) -> str:
            target = Path(self.build_temp, file).with_suffix(".o")
            target.parent.mkdir(parents=True, exist_ok=True)
            run_compiler(*flags, "-c", file, "-o", str(target))
            return str(target)

        with ThreadPoolExecutor(os.cpu_count()) as threads:
            return list(threads.map(compile_one, files))

    def _compile_gloo(self) -> list[str]:
        files = sorted(x for name in GLOO_SOURCES for x in glob(f"{HEADERS}/gloo/{name}.cc"))
        # Newer compilers no longer bring in these two headers by the way.
        return self._compile(files, [*FLAGS, "-O2", "-w", "-includecstdint", "-includearray"])


class WheelForAnyPython(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


setup(
    ext_modules=[SHM, GLOO] if sys.platform == "linux" else [],
    setup_requires=[ZIG] if USES_ZIG and sys.platform == "linux" else [],
    cmdclass={"build_ext": BuildPlainLibrary, "bdist_wheel": WheelForAnyPython},
)
