"""Scripts that know nothing of this package, on two workers and in a plain process."""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests import workers
from tests.keras import parity
from tests.marks import exhaustive
from tf_crossdev.cluster import free_ports
from tf_crossdev.launcher.unchanged import script, seeds

SCRIPTS = Path(__file__).parent / "scripts"
READ_WHOLE = ("contrastive", "text")  # Their input pipelines cannot be divided.
RUN = ["-m", "tf_crossdev", "run"]
NAMES = [
    "checkpoint",
    "keras_2",
    *map(exhaustive, ["contrastive", "gan", "k_fold", "text", "transfer_learning", "vae"]),
    pytest.param("tuner", marks=pytest.mark.integrations),
    pytest.param("hub_fine_tuning", marks=pytest.mark.keras_hub),
]


def result_in(output):
    (line,) = re.findall("result: (.*)", output)
    return np.array(line.split(), float)


def warnings_in(output, name):
    found = re.findall("tf_crossdev: (.*)", output)
    return [x for x in found if not (name in READ_WHOLE and "the whole input pipeline" in x)]


def folders_in(tmp_path):
    for name in ("plain", "workers"):
        (tmp_path / name).mkdir()
    return tmp_path / "plain", tmp_path / "workers"


def files_in(folder):
    return sorted(path.relative_to(folder) for path in folder.rglob("*"))


@pytest.mark.parametrize("name", NAMES)
def test_a_script_equals_plain_python_and_is_divided(name, tmp_path):
    path, (alone, shared) = str(SCRIPTS / f"{name}.py"), folders_in(tmp_path)

    def plain():
        os.chdir(alone)
        runpy.run_path(path, run_name="__main__")

    def work(_):
        os.chdir(shared)
        with parity.explanations() as found:
            script.run([path])
        return [x.divided for x in found if "fewer rows" not in x.reason]

    with workers.ended([workers.Process(plain)]) as (one,), workers.started(work, 2) as several:
        divided, _ = workers.results(several, 300)
        one.result(300)
        expected, (chief, other) = one.output(), (x.output() for x in several)
    np.testing.assert_allclose(result_in(chief), result_in(expected), 2e-4, 1e-6)
    assert "result" not in other and not warnings_in(chief, name)
    assert min(divided) >= 0.9 and files_in(shared) == files_in(alone)


def result_of(name, folder, *command):
    environment = {**os.environ, seeds.VARIABLE: ""}
    command = [*command, SCRIPTS / f"{name}.py"]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0 and not warnings_in(done.stderr, name), done.stderr
    return result_in(done.stdout)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", NAMES)
def test_it_does_so_through_the_command_too(name, tmp_path):
    alone, shared = folders_in(tmp_path)
    ours = result_of(name, shared, sys.executable, *RUN, "-n", "2")
    np.testing.assert_allclose(ours, result_of(name, alone, sys.executable), 2e-4, 1e-6)


@pytest.mark.launchers
@pytest.mark.parametrize("launcher", ["mpiexec", "torchrun"])
def test_it_does_so_under_another_launcher(launcher, tmp_path):
    (alone, shared), (port,) = folders_in(tmp_path), free_ports(1)
    command = {
        "mpiexec": [Path(sys.executable).with_name("mpiexec"), "-n", "2", sys.executable],
        "torchrun": [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"],
    }[launcher]
    if launcher == "torchrun":
        command += ["--master-addr", "127.0.0.1", "--master-port", str(port)]
    ours = result_of("checkpoint", shared, *command, *RUN)
    np.testing.assert_allclose(ours, result_of("checkpoint", alone, sys.executable), 2e-4, 1e-6)
