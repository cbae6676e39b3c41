"""Finds this process's cluster, from TF_CONFIG, torchrun, mpiexec, srun or a resolver."""

import contextlib
import dataclasses
import functools
import os
import re
import secrets
import socket
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import psutil

from tf_crossdev.cluster import mpi_world, slurm
from tf_crossdev.cluster.ports import ReservedPort
from tf_crossdev.cluster.spec import JOB_VARIABLE, MAX_WORKERS, Address, Cluster
from tf_crossdev.cluster.tf_config import from_jobs, parse_tf_config
from tf_crossdev.errors import ClusterConfigError

Environment = Mapping[str, str]

DEFAULT_PORT = 29500
_SLURM_TASK = ["SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_PROCID"]
_SPARE_PORTS = 7


def find_cluster(resolver: Any = None, environ: Environment = os.environ) -> Cluster:
    """Returns the cluster that the `ClusterResolver` describes, or else the environment.

    Launchers nest, as torchrun does inside srun, or inside a pod that has a TF_CONFIG. The
    innermost that has started more than one process counts.
    """
    cluster = _from_resolver(resolver) if resolver is not None else _from_environment(environ)
    secret = cluster.secret or environ.get(JOB_VARIABLE, "").strip()
    return dataclasses.replace(cluster, secret=secret)


def has_launcher() -> bool:
    """Whether a launcher has started this process, if only as a lone worker."""
    return any(_launchers(os.environ))


class _Launcher(NamedTuple):
    name: str
    variables: list[str]  # Those that tell one of its processes from another.
    read: Callable[[Environment], Cluster]


def _from_environment(environ: Environment) -> Cluster:
    launchers = list(_launchers(environ))
    if len(launchers) > 1:
        launchers.sort(key=lambda launcher: _depth(environ, launcher.variables))
    for launcher in launchers:
        cluster = dataclasses.replace(launcher.read(environ), launcher=launcher.name)
        if cluster.size > 1 or launcher.name == "TF_CONFIG":  # That can ask for a lone worker.
            return cluster
    return Cluster()


def _depth(environ: Environment, names: Sequence[str]) -> int:
    """Counts the processes, from this one up, that started with these variables as they are now.

    The innermost launcher has the lowest count. It is 0 if this process has set them itself.
    """
    depth = 0
    with contextlib.suppress(psutil.Error):  # From there up, the processes are another user's.
        own = psutil.Process()
        for process in [own, *own.parents()] if environ is os.environ else ():
            theirs = process.environ()
            if any(theirs.get(name) != environ.get(name) for name in names):
                break
            depth += 1
    return depth


def _launchers(environ: Environment) -> Iterator[_Launcher]:
    """Yields the launchers whose variables are set. At equal depth, the earlier one counts."""
    has_ranks = "WORLD_SIZE" in environ and "RANK" in environ
    by_torchrun = "LOCAL_RANK" in environ or "TORCHELASTIC_RUN_ID" in environ
    in_step = "SLURM_STEP_NODELIST" in environ  # Not so in a batch script.
    ranks = _Launcher("torchrun", ["RANK", "WORLD_SIZE"], _from_torchrun)
    if has_ranks and by_torchrun:
        yield ranks
    mpi = next((names for names in mpi_world.VARIABLES if names.rank in environ), None)
    if mpi and not (in_step and mpi.local_size not in environ):  # srun sets the other two as well.
        yield _Launcher("mpiexec", list(mpi), functools.partial(_from_mpi, mpi))
    if environ.get("TF_CONFIG", "").strip():
        yield _Launcher("TF_CONFIG", ["TF_CONFIG"], lambda own: parse_tf_config(own["TF_CONFIG"]))
    if has_ranks and not by_torchrun:
        yield ranks
    if in_step:
        yield _Launcher("srun", _SLURM_TASK, _from_slurm)


def _from_resolver(resolver: Any) -> Cluster:
    if not hasattr(resolver, "cluster_spec"):
        raise TypeError(
            "cluster_resolver must be a tf.distribute.cluster_resolver.ClusterResolver, "
            f"not {type(resolver).__name__}."
        )
    try:
        return from_jobs(resolver.cluster_spec().as_dict(), resolver.task_type, resolver.task_id)
    except ClusterConfigError as error:
        raise ClusterConfigError(f"{type(resolver).__name__}: {error}") from None


def _number(environ: Environment, name: str, least: int, most: int) -> int:
    text = environ.get(name, "").strip()
    if not re.fullmatch("[0-9]{1,18}", text) or not least <= int(text) <= most:
        raise ClusterConfigError(
            f"{name} is {environ.get(name)!r:.100}, not a whole number from {least} to {most}."
        )
    return int(text)


def _rank_and_size(environ: Environment, rank: str, size: str, local_size: str) -> Cluster:
    """Returns a cluster without addresses, from the variables with these names."""
    count = _number(environ, size, 1, MAX_WORKERS)
    one_host = environ.get(local_size, "").strip() == str(count)
    return Cluster(rank=_number(environ, rank, 0, count - 1), size=count, one_host=one_host)


def _master(environ: Environment, host: str | None = None, port: int = DEFAULT_PORT) -> Address:
    host = environ.get("MASTER_ADDR", "").strip().strip("[]") or host
    if not host:
        raise ClusterConfigError("MASTER_ADDR must name worker 0's host, as in MASTER_ADDR=node-a.")
    if environ.get("MASTER_PORT", "").strip():
        port = _number(environ, "MASTER_PORT", 1, 65535)
        if environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":  # torchrun itself listens there.
            port += 1
    return Address.parse(str(Address(host, port)), "MASTER_ADDR with MASTER_PORT")


def _from_torchrun(environ: Environment) -> Cluster:
    cluster = _rank_and_size(environ, "RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")
    if cluster.size == 1:
        return Cluster()
    # Not the count of restarts, which each node keeps for itself.
    job = environ.get("TORCHELASTIC_RUN_ID", "")
    return dataclasses.replace(cluster, addresses=(_master(environ),), job=job)


def _from_mpi(names: mpi_world.MpiVariables, environ: Environment) -> Cluster:
    if names.rank == "PMIX_RANK" and names.size not in environ:
        environ = {**environ, names.size: str(_size_by_mpi(environ))}
    cluster = _rank_and_size(environ, *names)
    if cluster.size == 1:
        return Cluster()
    if environ.get("MASTER_ADDR", "").strip():
        return dataclasses.replace(cluster, addresses=(_master(environ),))
    if not mpi_world.why_unavailable(environ):
        address, secret, _ = _broadcast_by_mpi(cluster.size)
        return dataclasses.replace(cluster, addresses=(address,), secret=secret)
    if (listed := parse_tf_config(environ.get("TF_CONFIG", ""))).size == cluster.size:
        return dataclasses.replace(cluster, addresses=listed.addresses, chief_job=listed.chief_job)
    raise ClusterConfigError(
        "Under mpiexec, the workers need mpi4py to find each other (install tf_crossdev with "
        "its `mpi` extra), or else MASTER_ADDR and MASTER_PORT."
    )


def _size_by_mpi(environ: Environment) -> int:
    """Asks MPI for the size. One that does not understand the launcher wrongly answers 1."""
    if mpi_world.why_unavailable(environ) or (size := mpi_world.start().COMM_WORLD.size) == 1:
        raise ClusterConfigError(
            "The launcher has set PMIX_RANK, but does not say how many workers there are. Set "
            "WORLD_SIZE and MASTER_ADDR, or install mpi4py for the launcher's MPI."
        )
    return int(size)


@functools.cache
def _broadcast_by_mpi(size: int) -> tuple[Address, str, ReservedPort | None]:
    """Returns worker 0's address and a new secret. The cache keeps that worker's port reserved."""
    world = mpi_world.world_of(size)
    reserved = ReservedPort() if world.rank == 0 else None
    own = reserved and (socket.gethostname(), reserved.number, secrets.token_hex(32))
    host, port, secret = world.bcast(own)
    return Address(host, port), secret, reserved


def _from_slurm(environ: Environment) -> Cluster:
    nodes = slurm.expand_nodes(environ["SLURM_STEP_NODELIST"], "SLURM_STEP_NODELIST")
    field = "SLURM_STEP_TASKS_PER_NODE"
    counts = slurm.expand_counts(environ.get(field, ""), field)
    if len(counts) != len(nodes) or not 0 < sum(counts) <= MAX_WORKERS:
        raise ClusterConfigError(
            f"{field} has {sum(counts)} tasks on {len(counts)} nodes; it must describe the "
            f"{len(nodes)} nodes of SLURM_STEP_NODELIST, with 1 to {MAX_WORKERS} tasks in all."
        )
    rank = _number(environ, "SLURM_PROCID", 0, sum(counts) - 1)
    if rank == 0 and _is_in_srun_terminal(environ):
        return Cluster()
    job = f"{environ.get('SLURM_JOB_ID', '')}.{environ.get('SLURM_STEP_ID', '')}"
    first = _master(environ, nodes[0], 20000 + zlib.crc32(job.encode()) % (10000 - _SPARE_PORTS))
    # Only worker 0 opens its port; the other ports only tell the workers apart.
    addresses = [
        Address(node, first.port + i)
        for node, n in zip(nodes, counts, strict=True)
        for i in range(n)
    ]
    layout = re.split("[:,]", environ.get("SLURM_DISTRIBUTION", "").strip().lower())[0]
    if layout == "cyclic":
        addresses.sort(key=lambda address: address.port)
    return Cluster(
        (first, *addresses[1:]) if layout in ("", "*", "block", "cyclic") else (first,),
        rank,
        job=job,
        size=sum(counts),
        one_host=len(nodes) == 1,
        spare_ports=0 if environ.get("MASTER_PORT", "").strip() else _SPARE_PORTS,
    )


def _is_in_srun_terminal(environ: Environment) -> bool:
    """Whether it was started by hand in `srun -n 8 --pty bash`, whose other tasks run nothing."""
    if "SLURM_PTY_PORT" not in environ or environ.get("SLURM_TASK_PID") == str(os.getpid()):
        return False
    # The tasks of a further srun inherit that variable, but are further in.
    return _depth(environ, ["SLURM_PTY_PORT"]) <= _depth(environ, _SLURM_TASK)
