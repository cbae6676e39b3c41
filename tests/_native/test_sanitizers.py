"""Runs the C++ of the engines, without TensorFlow, under the sanitizers."""

import os
import platform
import subprocess
from pathlib import Path

import pytest

HERE = Path(__file__).parent
NATIVE = HERE.parents[1] / "tf_crossdev" / "_native"
HEADERS = HERE.parents[1] / "build" / "include"  # The installation leaves Gloo's source there.
CORE = [*sorted(NATIVE.glob("core/*.cc")), NATIVE / "shm" / "transport.cc"]
FUZZ_SEEDS = os.environ.get("FUZZ_SEEDS", "10000")


def compiled(output, sanitizers, *arguments):
    flags = ["-std=c++17", "-O0", "-g1", "-pthread", "-fno-sanitize-recover=all"]
    flags += [f"-fsanitize={sanitizers}", "-isystem", HEADERS, "-includecstdint", "-includearray"]
    subprocess.run(["g++", *flags, *arguments, "-o", output], check=True)
    return output


def core(folder):
    """Returns one source for the whole core, so that the standard headers are compiled once."""
    (folder / "core.cc").write_text("".join(f'#include "{path}"\n' for path in CORE))
    return folder / "core.cc"


def run(program, *arguments):
    # Older sanitizers cannot start under the address randomisation of newer kernels.
    command = ["setarch", platform.machine(), "--addr-no-randomize", program, *arguments]
    return subprocess.check_output(command, text=True, timeout=1800)


def test_the_protocol_has_no_data_race(tmp_path):
    sources = ["-include", core(tmp_path), HERE / "stress.cc"]
    assert run(compiled(tmp_path / "stress", "thread", *sources)) == "ok\n"


def test_neither_the_protocol_nor_a_peers_drawn_headers_touch_memory_outside_of_a_buffer(tmp_path):
    shared = compiled(tmp_path / "core.o", "address,undefined", "-c", core(tmp_path))
    stress, fuzz = (
        compiled(tmp_path / name, "address,undefined", HERE / f"{name}.cc", shared)
        for name in ("stress", "fuzz")
    )
    assert run(stress) == "ok\n"
    outcomes = run(fuzz, "0", "500")
    for target in ("counts", "shared memory"):
        assert f"{target}: refused as malformed" in outcomes
    assert "counts: completed" in outcomes


@pytest.mark.exhaustive
def test_a_long_run_of_the_fuzzer_with_gloo(tmp_path):
    own = [NATIVE / x for x in ("gloo/device.cc", "gloo/transport.cc", "network/messages.cc")]
    gloo = [*HEADERS.glob("gloo/transport/*.cc"), HEADERS / "gloo/common/logging.cc"]
    for name in ("address", "buffer", "context", "pair", "unbound_buffer"):
        gloo.append(HEADERS / f"gloo/transport/tcp/{name}.cc")
    sources = ["-DWITH_GLOO", HERE / "fuzz.cc", core(tmp_path), *own, *gloo]
    outcomes = run(compiled(tmp_path / "fuzz", "address,undefined", *sources), "0", FUZZ_SEEDS)
    print(outcomes)
    for target in ("counts", "gloo", "shared memory"):
        assert f"{target}: refused as malformed" in outcomes
    assert "counts: completed" in outcomes and "gloo: completed" in outcomes
