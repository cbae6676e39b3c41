"""Starts MPI on first use, and ends it so that a failed job does not hang at exit."""

import atexit
import functools
import importlib.util
import os
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

from tf_crossdev.errors import ClusterConfigError


class MpiVariables(NamedTuple):
    """The names of the environment variables that one kind of mpiexec sets."""

    rank: str
    size: str
    local_size: str


VARIABLES = (
    MpiVariables("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    MpiVariables("PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS"),
    MpiVariables("PMIX_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"),
)


def why_unavailable(environ: Mapping[str, str] = os.environ) -> str | None:
    if not any(names.rank in environ for names in VARIABLES):
        return "It was not started by mpiexec."
    if importlib.util.find_spec("mpi4py") is None:
        return "It lacks mpi4py; install tf_crossdev with its `mpi` extra."
    return None


@functools.cache
def start() -> Any:
    """Starts MPI, and returns mpi4py's MPI module."""
    if "mpi4py.MPI" in sys.modules:  # The program has started it, and will end it.
        return sys.modules["mpi4py.MPI"]
    try:
        import mpi4py

        mpi4py.rc.finalize = False
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise ClusterConfigError(f"MPI does not load: {error}") from None
    _started.append((MPI, os.getpid()))
    return MPI


def world_of(size: int) -> Any:
    """Returns MPI's COMM_WORLD, which must have `size` processes."""
    if (world := start().COMM_WORLD).size != size:
        raise ClusterConfigError(
            f"The cluster has {size} workers, but MPI knows {world.size}. "
            "Start them all with one mpiexec, of the MPI that mpi4py uses."
        )
    return world


def skip_finalize() -> None:
    """Makes this process exit without MPI_Finalize, which waits for all. mpiexec ends the job."""
    _started.clear()


_started: list[tuple[Any, int]] = []


@atexit.register  # On import, so that it runs after the process groups have closed.
def _finalize() -> None:
    for mpi, process in _started:
        if process == os.getpid() and not hasattr(sys, "last_value") and not mpi.Is_finalized():
            mpi.Finalize()
