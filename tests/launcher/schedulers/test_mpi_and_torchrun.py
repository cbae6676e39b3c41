import os
import sys
import sysconfig

import pytest

from tests import workers
from tests.comm import under_mpi
from tests.launcher.schedulers.conftest import ROOT

pytestmark = pytest.mark.launchers

SCRIPT = ROOT / "tests/launcher/schedulers/job.py"
POD = workers.environments(3, [f"elsewhere:{port}" for port in (1, 2, 3)])[1]
OPEN_MPI = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "MPI4PY_LIBMPI": f"/usr/lib/{sysconfig.get_config_var('MULTIARCH')}/libmpi.so.40",
}


def test_mpich_on_two_hosts(site, reports, tmp_path):
    remote = ["-launcher", "ssh", "-launcher-exec", site.remote_shell()]
    command = [under_mpi.MPIEXEC, *remote, "-hosts", "node1:2,node2:1", "-n", 3]
    site.run("login", *command, sys.executable, SCRIPT, tmp_path, environment=under_mpi.OVER_TCP)
    assert [one["host"] for one in reports(tmp_path, 3, "shm+mpi")] == ["node1", "node1", "node2"]


def test_open_mpi_on_two_hosts_inside_a_pod_with_a_tf_config(site, reports, tmp_path):
    remote = ["--mca", "plm_rsh_agent", site.remote_shell(), "--mca", "btl", "tcp,self"]
    command = ["/usr/bin/mpiexec.openmpi", *remote, "-H", "node1:2,node2:1", "-n", 3]
    site.run("login", *command, sys.executable, SCRIPT, tmp_path, environment=OPEN_MPI | POD)
    assert [one["host"] for one in reports(tmp_path, 3, "shm+mpi")] == ["node1", "node1", "node2"]


@pytest.mark.parametrize("count", [1, 3])
def test_under_open_mpi_our_launcher_gives_each_worker_its_cores(site, reports, count, tmp_path):
    # Beside this Python there is no mpiexec, so the one on the PATH serves.
    python = [os.path.realpath(sys.executable), "-m", "tf_crossdev"]
    own = {"PATH": "/usr/bin:/usr/sbin", "PYTHONPATH": f"{ROOT}:{sysconfig.get_path('purelib')}"}
    command = [*python, "run", "--engine", "mpi", "-n", count, SCRIPT, tmp_path]
    site.run("node1", *command, environment=OPEN_MPI | own)
    cpus = os.sched_getaffinity(0)
    seen = reports(tmp_path, count, "shm" if count > 1 else "local")
    assert {len(one["cpus"]) for one in seen} <= {
        len(cpus) // count or len(cpus),
        len(cpus) // count - 1,
    }


@pytest.mark.parametrize("meeting", ["static", "c10d"])
def test_torchrun_on_two_hosts_inside_pods_with_a_tf_config(site, reports, meeting, tmp_path):
    def start(node, count):
        where = {
            "static": ["--master-addr=node1", f"--node-rank={node}"],
            "c10d": ["--rdzv-backend=c10d", "--rdzv-endpoint=node1:29400", "--rdzv-id=7"],
        }[meeting]
        command = ["torchrun", "--nnodes=2", f"--nproc-per-node={count}", *where, SCRIPT, tmp_path]
        return site.start(f"node{node + 1}", *command, environment=POD)

    launchers = [start(0, 2), start(1, 1)]
    try:
        assert [launcher.wait(300) for launcher in launchers] == [0, 0]
    finally:
        for launcher in launchers:
            launcher.terminate()
    reports(tmp_path, 3, "shm+gloo")
