"""What mpiexec starts for `tf-crossdev run --engine mpi`: it becomes the user's script."""

import json
import os

from tf_crossdev.cluster.launching import COMMAND_VARIABLE

if __name__ == "__main__":
    command = json.loads(os.environ.pop(COMMAND_VARIABLE))
    os.execv(command[0], command)
