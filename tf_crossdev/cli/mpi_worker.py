"""What mpiexec starts for `tf-crossdev run --engine mpi`: it becomes the user's script."""

import json
import os
import sys

from tf_crossdev.cluster import mpi_world
from tf_crossdev.cluster.cores import pin
from tf_crossdev.launcher.workers import COMMAND_VARIABLE

if __name__ == "__main__":
    command, shares = json.loads(os.environ.pop(COMMAND_VARIABLE))
    rank = next(os.environ[name] for name, _, _ in mpi_world.VARIABLES if name in os.environ)
    if sys.platform == "linux":  # Open MPI has bound it to one core, and MPICH to none.
        pin(shares[int(rank)])
    os.execv(command[0], command)
