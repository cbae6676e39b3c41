"""What a launcher gives each worker that it starts."""

import contextlib
import ctypes
import os
import re
import secrets
import signal
import subprocess
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

from tf_crossdev.cluster.control import Channel
from tf_crossdev.cluster.model import JOB_VARIABLE, Address, Cluster, free_ports
from tf_crossdev.cluster.tf_config import format_tf_config
from tf_crossdev.errors import CrossDevError

MAX_WORKERS_A_HOST = 64
COMMAND_VARIABLE = "TF_CROSSDEV_COMMAND"
_SECONDS_TO_MEET = 600.0
_PR_SET_PDEATHSIG = 1


class Worker(NamedTuple):
    rank: int | None  # None for an mpiexec, which stands for all its workers.
    environment: dict[str, str]
    cores: list[int]

    def start(self, command: Sequence[str], **options: Any) -> "subprocess.Popen[bytes]":
        """In a process group of its own, so that only the launcher's signals reach it."""
        prctl = ctypes.CDLL(None).prctl if sys.platform == "linux" else None

        def prepare() -> None:
            signal.signal(signal.SIGINT, signal.SIG_DFL)  # A background job inherits "ignore".
            if prctl is not None:
                prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)  # It must not outlive the launcher.
                os.sched_setaffinity(0, self.cores)

        return subprocess.Popen(
            command, env=self.environment, preexec_fn=prepare, start_new_session=True, **options
        )


def share_of(cores: Sequence[int], index: int, count: int) -> list[int]:
    """Equal shares: in step with the others, a worker gains nothing from a spare core."""
    each = len(cores) // count
    return list(cores[index * each : (index + 1) * each] if each else cores)


def local_workers(count: int) -> list[Worker]:
    """A whole job on this host."""
    addresses = [Address("localhost", port) for port in free_ports(count)]
    return _workers(range(count), addresses, secrets.token_hex(16))


def workers_of_host(count: int, master: Address, host: int, hosts: int) -> list[Worker]:
    """Meets the other hosts' launchers at `master`, and then leaves that port to worker 0."""
    launchers = Cluster(
        (master,), host, size=hosts, job=f"launch {os.environ.get(JOB_VARIABLE, '')}"
    )
    try:
        with contextlib.closing(Channel(launchers, _SECONDS_TO_MEET)) as channel:
            offers = channel.share("workers", [count, secrets.token_hex(16)])
            channel.linger()
    except CrossDevError as error:  # To the channel, each launcher is a worker.
        raise type(error)(re.sub(r"\bworker\b", "launcher", str(error))) from None
    counts, places = [count for count, _ in offers], [master.host, *channel.hosts[1:]]
    by_rank = [place for place, count in zip(places, counts, strict=True) for _ in range(count)]
    # Only worker 0 opens its port; the others' just tell them apart.
    addresses = [
        Address(place, (master.port + r - 1) % 65535 + 1) for r, place in enumerate(by_rank)
    ]
    first = sum(counts[:host])
    return _workers(range(first, first + count), addresses, offers[0][1])


def mpi_launcher(count: int) -> Worker:
    """For the mpiexec that starts `count` workers on this host."""
    master = {"MASTER_ADDR": "localhost", "MASTER_PORT": str(free_ports(1)[0])}
    cluster = {**master, "TF_CONFIG": "", JOB_VARIABLE: secrets.token_hex(16)}
    return Worker(None, {**_defaults(count), **os.environ, **cluster}, _cores())


def _workers(ranks: range, addresses: Sequence[Address], job: str) -> list[Worker]:
    shared = {**_defaults(len(ranks)), **os.environ, JOB_VARIABLE: job}
    return [
        Worker(
            rank,
            {**shared, "TF_CONFIG": format_tf_config(addresses, rank)},
            share_of(_cores(), index, len(ranks)),
        )
        for index, rank in enumerate(ranks)
    ]


def _cores() -> list[int]:
    if sys.platform == "linux":
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def _defaults(workers: int) -> dict[str, str]:
    threads = max(1, len(_cores()) // workers)
    return {
        "OMP_NUM_THREADS": str(threads),
        "TF_NUM_INTRAOP_THREADS": str(threads),
        "TF_NUM_INTEROP_THREADS": str(max(2, threads)),  # A waiting round holds one of them.
        "PYTHONUNBUFFERED": "1",
        "PYTHONHASHSEED": "0",  # A set of strings has one order on all, also after a restart.
    }
