"""What a launcher gives each worker that it starts."""

import ctypes
import os
import secrets
import signal
import subprocess
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

from tf_crossdev.cluster.model import JOB_VARIABLE, Address, free_ports
from tf_crossdev.cluster.tf_config import format_tf_config

MAX_WORKERS_A_HOST = 64
_PR_SET_PDEATHSIG = 1


class Worker(NamedTuple):
    rank: int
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
    job = {JOB_VARIABLE: secrets.token_hex(16)}
    return [
        _worker(rank, rank, count, {**job, "TF_CONFIG": format_tf_config(addresses, rank)})
        for rank in range(count)
    ]


def _worker(rank: int, index: int, count: int, cluster: dict[str, str]) -> Worker:
    if sys.platform == "linux":
        cores = sorted(os.sched_getaffinity(0))
    else:
        cores = list(range(os.cpu_count() or 1))
    threads = max(1, len(cores) // count)
    defaults = {
        "OMP_NUM_THREADS": str(threads),
        "TF_NUM_INTRAOP_THREADS": str(threads),
        "TF_NUM_INTEROP_THREADS": str(max(2, threads)),  # A waiting round holds one of them.
        "PYTHONUNBUFFERED": "1",
    }
    return Worker(rank, {**defaults, **os.environ, **cluster}, share_of(cores, index, count))
