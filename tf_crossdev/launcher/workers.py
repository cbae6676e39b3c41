"""What a launcher gives each worker that it starts."""

import ctypes
import json
import os
import re
import secrets
import signal
import subprocess
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

from tf_crossdev.cluster import mpi_world
from tf_crossdev.cluster.control import schemas
from tf_crossdev.cluster.control.channel import Channel
from tf_crossdev.cluster.cores import cores, pin, share_of, threads_for
from tf_crossdev.cluster.ports import ReservedPort
from tf_crossdev.cluster.spec import JOB_VARIABLE, MAX_WORKERS_A_HOST, Address, Cluster
from tf_crossdev.cluster.tf_config import format_tf_config
from tf_crossdev.errors import CrossDevError

COMMAND_VARIABLE = "TF_CROSSDEV_COMMAND"
_SECONDS_TO_MEET = 600.0
_PR_SET_PDEATHSIG = 1


class Worker(NamedTuple):
    rank: int | None  # None for an mpiexec, which stands for all its workers.
    environment: dict[str, str]
    cores: list[int]
    port: ReservedPort | None = None  # Kept from other programs until the worker needs it.

    def start(self, command: Sequence[str], **options: Any) -> "subprocess.Popen[bytes]":
        """In a process group of its own, so that only the launcher's signals reach it."""
        prctl = ctypes.CDLL(None).prctl if sys.platform == "linux" else None

        def prepare() -> None:
            signal.signal(signal.SIGINT, signal.SIG_DFL)  # A background job inherits "ignore".
            if prctl is not None:
                prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)  # It must not outlive the launcher.
                pin(self.cores)

        return subprocess.Popen(
            command, env=self.environment, preexec_fn=prepare, start_new_session=True, **options
        )


def local_workers(count: int) -> list[Worker]:
    """A whole job on this host."""
    ports = [ReservedPort() for _ in range(count)]
    addresses = [Address("localhost", port.number) for port in ports]
    workers = _workers(range(count), addresses, secrets.token_hex(32))
    return [worker._replace(port=port) for worker, port in zip(workers, ports, strict=True)]


def workers_of_host(count: int, master: Address, host: int, hosts: int) -> list[Worker]:
    """Meets the other hosts' launchers at `master`, and then leaves that port to worker 0.

    Each launcher derives the workers' secret, which is new for every start, from the user's.
    """
    secret = os.environ.get(JOB_VARIABLE, "").strip()
    launchers = Cluster((master,), host, size=hosts, job="launch", secret=secret)
    try:
        channel = Channel(launchers, _SECONDS_TO_MEET)
        with channel.closed_on_error():
            counts = channel.share("workers", count, schemas.integer(1, MAX_WORKERS_A_HOST))
        channel.close(linger=_SECONDS_TO_MEET)
    except CrossDevError as error:  # To the channel, each launcher is a worker.
        raise type(error)(re.sub(r"\bworker\b", "launcher", str(error))) from None
    places = [master.host, *channel.ips[1:]]
    by_rank = [place for place, count in zip(places, counts, strict=True) for _ in range(count)]
    first, addresses = sum(counts[:host]), addresses_on(by_rank, master.port)
    return _workers(range(first, first + count), addresses, channel.key_for("workers"))


def addresses_on(hosts: Sequence[str], port: int) -> list[Address]:
    """Returns an address for each worker. Only worker 0 opens its port; the rest are labels."""
    return [Address(host, (port + rank - 1) % 65535 + 1) for rank, host in enumerate(hosts)]


def mpi_launcher(count: int, command: Sequence[str]) -> Worker:
    """For the mpiexec that starts `count` workers on this host, each as `cli/mpi_worker.py`."""
    shares = [share_of(cores(), index, count) for index in range(count)]
    port = ReservedPort()
    own = {
        # mpiexec would read a ":" among the script's arguments as the start of another program.
        COMMAND_VARIABLE: json.dumps([command, shares]),
        "MASTER_ADDR": "localhost",
        "MASTER_PORT": str(port.number),
        "TF_CONFIG": "",
        JOB_VARIABLE: secrets.token_hex(32),
    }
    # Open MPI 4 and 5 would refuse more workers than cores.
    lenient = {
        "OMPI_MCA_rmaps_base_oversubscribe": "1",
        "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    }
    return Worker(None, lenient | _inherited(count) | own, share_of(cores(), 0, 1), port)


def _workers(ranks: range, addresses: Sequence[Address], secret: str) -> list[Worker]:
    shared, all_cores = _inherited(len(ranks)) | {JOB_VARIABLE: secret}, cores()
    return [
        Worker(
            rank,
            {**shared, "TF_CONFIG": format_tf_config(addresses, rank)},
            share_of(all_cores, index, len(ranks)),
        )
        for index, rank in enumerate(ranks)
    ]


def _inherited(workers: int) -> dict[str, str]:
    """Without the rank that an outer launcher has given to this one."""
    ranks = {"RANK", *(rank for rank, _, _ in mpi_world.VARIABLES)}
    return settings_for(threads_for(workers)) | {
        name: x for name, x in os.environ.items() if name not in ranks
    }


def settings_for(threads: int) -> dict[str, str]:
    """A worker's environment, where the user has said nothing else."""
    return {
        "OMP_NUM_THREADS": str(threads),
        "TF_NUM_INTRAOP_THREADS": str(threads),
        "TF_NUM_INTEROP_THREADS": str(max(2, threads)),  # A waiting round holds one of them.
        "TF_FORCE_GPU_ALLOW_GROWTH": "true",  # Or the first to start takes every GPU's memory.
        "PYTHONUNBUFFERED": "1",
        "PYTHONHASHSEED": "0",  # A set of strings has one order on all, also after a restart.
    }
