"""Finds out which cluster this process belongs to."""

import dataclasses
import functools
import os
import re
import secrets
import socket
from collections.abc import Mapping
from typing import Any

from tf_crossdev.cluster import mpi_world, slurm
from tf_crossdev.cluster.model import JOB_VARIABLE, MAX_WORKERS, Address, Cluster, free_ports
from tf_crossdev.cluster.tf_config import from_jobs, parse_tf_config
from tf_crossdev.errors import ClusterConfigError

Environment = Mapping[str, str]

DEFAULT_PORT = 29500


def find_cluster(resolver: Any = None, environ: Environment = os.environ) -> Cluster:
    """From a `ClusterResolver` if there is one, else from the environment.

    Launchers nest, as torchrun or mpiexec does inside srun, so the innermost is tried first.
    """
    if resolver is not None:
        cluster = _from_resolver(resolver)
    elif environ.get("TF_CONFIG", "").strip():
        cluster = parse_tf_config(environ["TF_CONFIG"])
    else:
        cluster = _from_torchrun(environ) or _from_mpi(environ) or _from_slurm(environ) or Cluster()
    return dataclasses.replace(cluster, job=environ.get(JOB_VARIABLE) or cluster.job)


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


def _place(environ: Environment, rank: str, size: str, local_size: str) -> Cluster:
    """All but the addresses."""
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


def _from_torchrun(environ: Environment) -> Cluster | None:
    if "WORLD_SIZE" not in environ or "RANK" not in environ:
        return None
    cluster = _place(environ, "RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")
    if cluster.size == 1:
        return Cluster()
    job = environ.get("TORCHELASTIC_RUN_ID", "") + environ.get("TORCHELASTIC_RESTART_COUNT", "")
    return dataclasses.replace(cluster, addresses=(_master(environ),), job=job)


def _from_mpi(environ: Environment) -> Cluster | None:
    names = next((names for names in mpi_world.VARIABLES if names[0] in environ), None)
    by_srun = "SLURM_STEP_NODELIST" in environ and names is not None and names[2] not in environ
    if names is None or by_srun:
        return None
    cluster = _place(environ, *names)
    if cluster.size == 1:
        return Cluster()
    if environ.get("MASTER_ADDR", "").strip():
        return dataclasses.replace(cluster, addresses=(_master(environ),))
    if mpi_world.why_unavailable(environ):
        raise ClusterConfigError(
            "Under mpiexec, the workers need mpi4py to find each other (install tf_crossdev with "
            "its `mpi` extra), or else MASTER_ADDR and MASTER_PORT."
        )
    address, job = _announced_by_mpi()
    return dataclasses.replace(cluster, addresses=(address,), job=job)


@functools.cache
def _announced_by_mpi() -> tuple[Address, str]:
    own = socket.gethostname(), free_ports(1)[0], secrets.token_hex(16)
    host, port, job = mpi_world.start().COMM_WORLD.bcast(own)
    return Address(host, port), job


def _from_slurm(environ: Environment) -> Cluster | None:
    if "SLURM_STEP_NODELIST" not in environ:  # Also in a batch script, which srun did not start.
        return None
    nodes = slurm.expand_nodes(environ["SLURM_STEP_NODELIST"], "SLURM_STEP_NODELIST")
    field = "SLURM_STEP_TASKS_PER_NODE"
    counts = slurm.expand_counts(environ.get(field, ""), field)
    if len(counts) != len(nodes) or not 0 < sum(counts) <= MAX_WORKERS:
        raise ClusterConfigError(
            f"{field} has {sum(counts)} tasks on {len(counts)} nodes; it must describe the "
            f"{len(nodes)} nodes of SLURM_STEP_NODELIST, with 1 to {MAX_WORKERS} tasks in all."
        )
    rank = _number(environ, "SLURM_PROCID", 0, sum(counts) - 1)
    job = f"{environ.get('SLURM_JOB_ID', '')}.{environ.get('SLURM_STEP_ID', '')}"
    # Jobs that share a node must not share a port.
    first = _master(environ, nodes[0], 20000 + int("0" + re.sub("[^0-9]", "", job)[-9:]) % 10000)
    addresses = [
        Address(node, first.port + i)
        for node, n in zip(nodes, counts, strict=True)
        for i in range(n)
    ]
    return Cluster((first, *addresses[1:]), rank, job=job, one_host=len(nodes) == 1)
