"""Starts a host's workers through mpiexec, which runs this module in each of them."""

import json
import os
import secrets
import sys
from collections.abc import Sequence

from tf_crossdev.cluster import cores, mpi_world
from tf_crossdev.cluster.ports import ReservedPort
from tf_crossdev.cluster.spec import JOB_VARIABLE
from tf_crossdev.launcher.workers import WorkerSpec, inherited_environment

# mpiexec would read a ":" among the script's arguments as the start of another program.
_COMMAND_VARIABLE = "TF_CROSSDEV_COMMAND"
# Open MPI 4 and 5 would refuse more workers than cores.
_OVERSUBSCRIBE = {
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
}


def process_for(count: int, command: Sequence[str]) -> list[WorkerSpec]:
    """Returns the one process to supervise: an mpiexec whose `count` workers run `command`."""
    port = ReservedPort()
    job = {
        _COMMAND_VARIABLE: json.dumps([command, cores.shares(count)]),
        "MASTER_ADDR": "localhost",
        "MASTER_PORT": str(port.number),
        "TF_CONFIG": "",
        JOB_VARIABLE: secrets.token_hex(32),
    }
    environment = _OVERSUBSCRIBE | inherited_environment(count) | job
    return [WorkerSpec(None, environment, cores.usable_cpus(), port)]


if __name__ == "__main__":
    command, shares = json.loads(os.environ.pop(_COMMAND_VARIABLE))
    rank = next(os.environ[x.rank] for x in mpi_world.VARIABLES if x.rank in os.environ)
    if sys.platform == "linux":  # Open MPI has bound this worker to one core, and MPICH to none.
        cores.pin(shares[int(rank)])
    os.execv(command[0], command)
