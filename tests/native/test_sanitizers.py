import platform
import subprocess
from pathlib import Path

import pytest

HERE = Path(__file__).parent
NATIVE = HERE.parents[1] / "tf_crossdev" / "_native"
SOURCES = [HERE / "stress.cc", *sorted(NATIVE.glob("core/*.cc")), NATIVE / "shm" / "lockstep.cc"]
SANITIZERS = ["thread", "address,undefined"]


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stress")
    flags = ["-std=c++17", "-O0", "-g1", "-pthread", "-fno-sanitize-recover=all"]
    builds = [
        subprocess.Popen(["g++", *flags, f"-fsanitize={name}", *SOURCES, "-o", folder / name])
        for name in SANITIZERS
    ]
    assert [build.wait() for build in builds] == [0, 0]
    return folder


@pytest.mark.parametrize("sanitizer", SANITIZERS)
@pytest.mark.exhaustive
def test_the_protocol_under_a_sanitizer(programs, sanitizer):
    # Older sanitizers cannot start under the address randomisation of newer kernels.
    command = ["setarch", platform.machine(), "--addr-no-randomize", programs / sanitizer]
    assert subprocess.check_output(command, text=True, timeout=200) == "ok\n"
