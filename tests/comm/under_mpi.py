"""Runs a function in workers that mpiexec starts, on the hosts of tests/hosts.py."""

import os
import subprocess
import sys
from pathlib import Path

import cloudpickle

MPIEXEC = str(Path(sys.executable).with_name("mpiexec"))
# MPICH would see through the namespaces and use shared memory.
OVER_TCP = {"MPIR_CVAR_NOLOCAL": "1", "FI_PROVIDER": "tcp", "UCX_TLS": "tcp"}


def command(hosts, placement, *program):
    parts = [["-n", "1", *hosts.command_on(host, *program), ":"] for host in placement]
    return [MPIEXEC, *(word for part in parts for word in part)][:-1]


def environment(hosts):
    threads = {"TF_NUM_INTRAOP_THREADS": "1", "TF_NUM_INTEROP_THREADS": "2"}
    # mpiexec believes that all are on one host, and would say so.
    master = {"MASTER_ADDR": hosts.addresses[0], "MASTER_PORT": "2000"}
    return {**os.environ, **OVER_TCP, **threads, **master}


def run(hosts, placement, function, folder, ranks=None):
    """With `ranks`, only those need to finish."""
    (folder / "function").write_bytes(cloudpickle.dumps(function))
    program = ["env", "-u", "MPI_LOCALNRANKS", sys.executable, "-m", __name__, folder]
    subprocess.run(
        command(hosts, placement, *program), env=environment(hosts), check=not ranks, timeout=120
    )
    return [
        cloudpickle.loads((folder / str(rank)).read_bytes())
        for rank in ranks or range(len(placement))
    ]


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    result = cloudpickle.loads((folder / "function").read_bytes())()
    (folder / os.environ["PMI_RANK"]).write_bytes(cloudpickle.dumps(result))
