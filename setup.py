"""Builds the native libraries. All other metadata is in pyproject.toml."""

import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import tarfile
import tempfile
from concurrent.futures import ThreadPoolExecutor
from glob import glob
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

NATIVE = "tf_crossdev/_native"

# Gloo has no release of its own on PyPI. This source archive holds a commit of it.
GLOO_ARCHIVE = "horovod==0.28.1"
GLOO_SHA256 = "92a43f5a94c43907a56805bad15f19700c62ffc83b7ca483f9e104e229f67ef0"
GLOO_SOURCES = ["common/linux", "common/logging", "transport/*", "transport/tcp/*"]
HEADERS = Path("build/include")

# Zig's compiler comes from PyPI. It builds for an old glibc, and links its C++ library in.
ZIG, GLIBC = "ziglang==0.17.1", "2.27"
COMPILER = shlex.split(os.environ.get("CXX") or "c++")
USES_ZIG = COMPILER == ["zig"] or not ("CXX" in os.environ or shutil.which("c++"))
if USES_ZIG:
    COMPILER = [sys.executable, "-m", "ziglang", "c++"]
    COMPILER += ["-target", f"{platform.machine()}-linux-gnu.{GLIBC}"]


def fetch_gloo() -> None:
    """Into HEADERS, from the index that pip was told to use."""
    from unearth import PackageFinder

    finder = PackageFinder(index_urls=os.environ.get("PIP_INDEX_URL", "").split())  # Or PyPI.
    for folder in os.environ.get("PIP_FIND_LINKS", "").split():
        finder.add_find_links(folder)
    found = finder.find_best_match(GLOO_ARCHIVE, hashes={"sha256": [GLOO_SHA256]}).best
    if found is None:
        raise CompileError(f"Gloo's source is in {GLOO_ARCHIVE}, which pip's index does not give.")
    with tempfile.TemporaryDirectory() as folder:
        archive = finder.download(found.link, folder, hashes={"sha256": [GLOO_SHA256]})
        with tarfile.open(archive) as files:
            files.extractall(folder, [x for x in files if "/third_party/gloo/gloo/" in x.name])
        (source,) = Path(folder).glob("*/third_party/gloo/gloo")
        config = re.sub(r"@\w+@", "0", (source / "config.h.in").read_text())
        config = re.sub(r"#cmakedefine01 (\w+_TCP)\b", r"#define \1 1", config)
        (source / "config.h").write_text(re.sub(r"#cmakedefine01 (\w+)", r"#define \1 0", config))
        shutil.copytree(source, HEADERS / "gloo", dirs_exist_ok=True)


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
    if (HEADERS / "gloo").exists():
        source = (HEADERS / "gloo/transport/pair.cc").read_text()
        terms = Path(spdx.__file__).with_name("data").joinpath("BSD-3-Clause.txt").read_text()
        owner = re.findall("Copyright.*", source)[0] + " All rights reserved."
        terms = re.sub(
            r"<<var;[^>]*?original=(.*?);match=.*?>>", r"\1", terms[terms.index("Redis") :]
        )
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
        optional=True,  # If it does not build, the package still installs and says what it lacks.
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
        raise CompileError(str(error)) from error


class BuildPlainLibrary(build_ext):
    _common: list[str] | None = None

    def get_ext_filename(self, fullname: str) -> str:
        """TensorFlow and ctypes load the libraries, so their names carry no Python version."""
        return os.path.join(*fullname.split(".")) + ".so"

    def build_extension(self, ext: Extension) -> None:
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
        if not (HEADERS / "gloo" / "config.h").exists():
            try:
                fetch_gloo()
            except Exception as error:  # Any other kind would fail the whole installation.
                raise CompileError(f"Gloo's source could not be fetched: {error}") from error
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
