"""Gives each worker its rank, environment and CPUs, for a job on one host or on several."""

import ctypes
import os
import re
import secrets
import signal
import subprocess
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

from tf_crossdev.cluster import cores, mpi_world
from tf_crossdev.cluster.control import schemas
from tf_crossdev.cluster.control.channel import Channel
from tf_crossdev.cluster.ports import ReservedPort
from tf_crossdev.cluster.spec import JOB_VARIABLE, MAX_WORKERS_PER_HOST, Address, Cluster
from tf_crossdev.cluster.tf_config import format_tf_config
from tf_crossdev.errors import CrossDevError
from tf_crossdev.launcher.unchanged import seeds

_RENDEZVOUS_SECONDS = 600.0
_PR_SET_PDEATHSIG = 1


class WorkerSpec(NamedTuple):
    rank: int | None  # None for an mpiexec, which stands for all its workers.
    environment: dict[str, str]
    cpus: list[int]
    port: ReservedPort | None = None  # Kept from other programs until the worker needs it.

    def start(self, command: Sequence[str], **options: Any) -> "subprocess.Popen[bytes]":
        """Starts the worker in a new session, so that only the launcher's signals reach it."""
        prctl = ctypes.CDLL(None).prctl if sys.platform == "linux" else None

        def prepare() -> None:
            signal.signal(signal.SIGINT, signal.SIG_DFL)  # A background job inherits "ignore".
            if prctl is not None:
                prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)  # It must not outlive the launcher.
                cores.pin(self.cpus)

        return subprocess.Popen(
            command, env=self.environment, preexec_fn=prepare, start_new_session=True, **options
        )


def local_workers(count: int) -> list[WorkerSpec]:
    """Returns the workers of a job that runs on this host only."""
    ports = [ReservedPort() for _ in range(count)]
    addresses = [Address("localhost", port.number) for port in ports]
    workers = _workers(range(count), addresses, secrets.token_hex(32))
    return [worker._replace(port=port) for worker, port in zip(workers, ports, strict=True)]


def workers_of_host(count: int, master: Address, host: int, hosts: int) -> list[WorkerSpec]:
    """Returns this host's workers, after a rendezvous with the other hosts' launchers at `master`.

    Worker 0 then takes over that port. The workers' secret is new for every start; each launcher
    derives it from the user's secret. Their seed is host 0's.
    """
    secret = os.environ.get(JOB_VARIABLE, "").strip()
    launchers = Cluster((master,), host, size=hosts, job="launch", secret=secret)
    try:
        channel = Channel(launchers, _RENDEZVOUS_SECONDS)
        with channel.closed_on_error():
            counts = channel.share("workers", count, schemas.integer(1, MAX_WORKERS_PER_HOST))
            seed = channel.share("seed", seeds.for_new_job(), seeds.SCHEMA)[0]
        channel.close(linger=_RENDEZVOUS_SECONDS)
    except CrossDevError as error:  # To the channel, each launcher is a worker.
        raise type(error)(re.sub(r"\bworker\b", "launcher", str(error))) from None
    names = [master.host, *channel.ips[1:]]
    by_rank = [name for name, count in zip(names, counts, strict=True) for _ in range(count)]
    # Only worker 0 opens its port. The other ports only tell the workers apart.
    addresses = [Address(x, (master.port + rank - 1) % 65535 + 1) for rank, x in enumerate(by_rank)]
    first = sum(counts[:host])
    workers = _workers(range(first, first + count), addresses, channel.key_for("workers"))
    return [x._replace(environment=x.environment | {seeds.VARIABLE: str(seed)}) for x in workers]


def _workers(ranks: range, addresses: Sequence[Address], secret: str) -> list[WorkerSpec]:
    shared = inherited_environment(len(ranks))
    return [
        WorkerSpec(rank, shared | cluster_environment(addresses, rank, secret), cpus)
        for rank, cpus in zip(ranks, cores.shares(len(ranks)), strict=True)
    ]


def cluster_environment(addresses: Sequence[Address], rank: int, secret: str) -> dict[str, str]:
    """Returns the variables from which a worker learns its rank and its cluster."""
    return {"TF_CONFIG": format_tf_config(addresses, rank), JOB_VARIABLE: secret}


def inherited_environment(count: int) -> dict[str, str]:
    """Returns the environment of `count` workers, without an outer launcher's rank variables."""
    ranks = {"RANK", *(names.rank for names in mpi_world.VARIABLES)}
    inherited = {name: value for name, value in os.environ.items() if name not in ranks}
    return default_environment(cores.threads_for(count)) | inherited


def default_environment(threads: int) -> dict[str, str]:
    """Returns the variables that a worker gets unless the user has set them."""
    return {
        "OMP_NUM_THREADS": str(threads),
        "TF_NUM_INTRAOP_THREADS": str(threads),
        "TF_NUM_INTEROP_THREADS": str(max(2, threads)),  # A waiting collective blocks one of them.
        "TF_FORCE_GPU_ALLOW_GROWTH": "true",  # Or the first to start takes every GPU's memory.
        "PYTHONUNBUFFERED": "1",
        "PYTHONHASHSEED": "0",  # All workers order a set of strings alike, also after a restart.
    }
