"""Builds the native libraries. All other metadata is in pyproject.toml."""

import os
import sys
from glob import glob

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext

NATIVE = "tf_crossdev/_native"


def library(name: str, folders: list[str], libraries: list[str]) -> Extension:
    return Extension(
        f"tf_crossdev._native.libcrossdev_{name}",
        sources=sorted(path for pattern in folders for path in glob(f"{NATIVE}/{pattern}.cc")),
        depends=sorted(glob(f"{NATIVE}/*/*.h")),
        language="c++",
        extra_compile_args=[
            *("-std=c++17", "-O3", "-g0", "-fvisibility=hidden"),
            "-ffp-contract=off",  # No fused multiply-add: every processor must round alike.
            *("-fno-math-errno", "-fno-trapping-math"),  # Or roots and choices stay scalar.
        ],
        # Each library keeps to its own copy of the code that both have.
        extra_link_args=["-Wl,-Bsymbolic"],
        libraries=["dl", "pthread", *libraries],
        # Without a compiler, or without Gloo, the package still installs and says what it lacks.
        optional=True,
    )


LIBRARIES = [
    library("shm", ["core/*", "binding/*", "shm/*", "network/*"], []),
    library("gloo", ["core/*", "binding/*", "gloo/*", "network/messages"], ["gloo"]),
]


class BuildPlainLibrary(build_ext):
    """TensorFlow and ctypes load the libraries, so their names carry no Python version."""

    def get_ext_filename(self, fullname: str) -> str:
        return os.path.join(*fullname.split(".")) + ".so"


class WheelForAnyPython(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


setup(
    ext_modules=LIBRARIES if sys.platform == "linux" else [],
    cmdclass={"build_ext": BuildPlainLibrary, "bdist_wheel": WheelForAnyPython},
)
