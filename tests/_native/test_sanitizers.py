import os
import platform
import subprocess
from pathlib import Path

import pytest

pytestmark = pytest.mark.exhaustive

HERE = Path(__file__).parent
NATIVE = HERE.parents[1] / "tf_crossdev" / "_native"
HEADERS = HERE.parents[1] / "build" / "include"  # The installation leaves Gloo's source there.
CORE = [*sorted(NATIVE.glob("core/*.cc")), NATIVE / "shm" / "lockstep.cc"]
FUZZ_SEEDS = os.environ.get("FUZZ_SEEDS", "10000")


def run(folder, sanitizers, sources, *arguments):
    flags = ["-std=c++17", "-O0", "-g1", "-pthread", "-fno-sanitize-recover=all"]
    flags += [f"-fsanitize={sanitizers}", "-isystem", HEADERS, "-includecstdint", "-includearray"]
    subprocess.run(["g++", *flags, *sources, "-o", folder / "program"], check=True)
    # Older sanitizers cannot start under the address randomisation of newer kernels.
    command = ["setarch", platform.machine(), "--addr-no-randomize", folder / "program"]
    return subprocess.check_output([*command, *arguments], text=True, timeout=1800)


@pytest.mark.parametrize("sanitizers", ["thread", "address,undefined"])
def test_the_protocol_under_a_sanitizer(sanitizers, tmp_path):
    assert run(tmp_path, sanitizers, [HERE / "stress.cc", *CORE]) == "ok\n"


def test_drawn_headers_from_a_peer_touch_no_memory_outside_of_a_buffer(tmp_path):
    own = [NATIVE / name for name in ("gloo/device.cc", "gloo/medium.cc", "network/messages.cc")]
    gloo = [*HEADERS.glob("gloo/transport/*.cc"), HEADERS / "gloo/common/logging.cc"]
    for name in ("address", "buffer", "context", "pair", "unbound_buffer"):
        gloo.append(HEADERS / f"gloo/transport/tcp/{name}.cc")
    sources = [HERE / "fuzz.cc", *CORE, *own, *gloo]
    outcomes = run(tmp_path, "address,undefined", sources, "0", FUZZ_SEEDS)
    print(outcomes)
    for target in ("counts", "gloo", "shared memory"):
        assert f"{target}: refused as malformed" in outcomes
    assert "counts: completed" in outcomes and "gloo: completed" in outcomes
