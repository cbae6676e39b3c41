"""Builds the native library. All other metadata is in pyproject.toml."""

import os
import sys
from glob import glob

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext

NATIVE = "tf_crossdev/_native"

SHM = Extension(
    "tf_crossdev._native.libshm",
    sources=sorted(glob(f"{NATIVE}/*/*.cc")),
    depends=sorted(glob(f"{NATIVE}/*/*.h")),
    language="c++",
    # No fused multiply-add: every processor must round alike.
    extra_compile_args=["-std=c++17", "-O3", "-g0", "-fvisibility=hidden", "-ffp-contract=off"],
    libraries=["dl"],
)


class BuildPlainLibrary(build_ext):
    """TensorFlow and ctypes load the library, so its name carries no Python version."""

    def get_ext_filename(self, fullname: str) -> str:
        return os.path.join(*fullname.split(".")) + ".so"


class WheelForAnyPython(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


setup(
    ext_modules=[SHM] if sys.platform == "linux" else [],
    cmdclass={"build_ext": BuildPlainLibrary, "bdist_wheel": WheelForAnyPython},
)
