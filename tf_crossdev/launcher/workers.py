"""Gives each worker its rank, environment and CPUs, for a job on one host or on several."""

import ctypes
import json
import os
import re
import secrets
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from tf_crossdev.cluster import cores, mpi_world
from tf_crossdev.cluster.control import schemas
from tf_crossdev.cluster.control.channel import Channel
from tf_crossdev.cluster.control.listening import INTERFACE_VARIABLE
from tf_crossdev.cluster.elastic import tickets
from tf_crossdev.cluster.ports import ReservedPort
from tf_crossdev.cluster.spec import (
    JOB_OPTIONS,
    JOB_VARIABLE,
    MAX_WORKERS_PER_HOST,
    Address,
    Cluster,
)
from tf_crossdev.cluster.tf_config import format_tf_config, parse_tf_config
from tf_crossdev.errors import CrossDevError, WorkerTimeoutError
from tf_crossdev.launcher import door
from tf_crossdev.launcher.unchanged import seeds

_RENDEZVOUS_SECONDS = 600.0
_PR_SET_PDEATHSIG = 1


class WorkerSpec(NamedTuple):
    rank: int | None  # None for an mpiexec, which stands for all its workers.
    environment: dict[str, str]
    cpus: list[int]
    port: ReservedPort | None = None  # Kept from other programs until the worker needs it.
    host: str = ""  # With `nonce`, where and how a further host can join it.
    nonce: str = ""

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
    workers = _workers(range(first, first + count), addresses, door.workers_secret(channel.token))
    more = {seeds.VARIABLE: str(seed)}
    if hosts == 1 and INTERFACE_VARIABLE not in os.environ:  # Or they would open no port.
        more[INTERFACE_VARIABLE] = str(socket.getaddrinfo(master.host, None)[0][4][0])
    place = names[host], channel.token
    return [WorkerSpec(x.rank, x.environment | more, x.cpus, None, *place) for x in workers]


def joining_workers(
    count: int, hosts: Sequence[str], master_port: int, *, must_join: bool
) -> list[WorkerSpec] | None:
    """Returns this host's newcomers to the job that runs on one of the `hosts`, if there is one."""
    deadline = time.monotonic() + _RENDEZVOUS_SECONDS
    while True:
        answer = next(filter(None, (door.knock(host, master_port) for host in hosts)), None)
        if answer is None and not must_join:
            return None
        if answer is not None and answer[0]["ticket"]:
            break
        if time.monotonic() > deadline:
            raise WorkerTimeoutError(
                f"In {_RENDEZVOUS_SECONDS:g} s, no job on {hosts[0]} has offered a fit to join. It "
                "needs --min-workers, the same --master-port and the same key, and the port after "
                "that one must be open."
            )
        time.sleep(0.5)
    welcome, own_ip = answer
    environment = {
        "TF_CONFIG": welcome["config"],
        JOB_VARIABLE: door.workers_secret(welcome["nonce"]),
        seeds.VARIABLE: str(welcome["seed"]),
    }
    like = WorkerSpec(0, environment, [], None, own_ip, welcome["nonce"])
    first, ticket = len(welcome["ticket"]["roster"]), welcome["ticket"]
    return [
        newcomer(first + i, like, ticket | {"local_rank": i}, own_ip, count) for i in range(count)
    ]


def newcomer(number: int, like: WorkerSpec, ticket: Any, ip: str | None, count: int) -> WorkerSpec:
    """Returns a worker that joins the job of `like`, as one of `count` on this host."""
    kept = (JOB_VARIABLE, seeds.VARIABLE)
    addresses = [*parse_tf_config(like.environment["TF_CONFIG"]).addresses]
    if len(addresses) == 1:  # The script must not take it for worker 0.
        addresses.append(Address(addresses[0].host, addresses[0].port % 65535 + 1))
    environment = ({INTERFACE_VARIABLE: ip} if ip else {}) | inherited_environment(count)
    environment |= {name: x for name, x in like.environment.items() if name in kept}
    environment["TF_CONFIG"] = format_tf_config(addresses, len(addresses) - 1)
    environment[tickets.TICKET_VARIABLE] = json.dumps(ticket)
    return WorkerSpec(number, environment, cores.usable_cpus(), None, like.host, like.nonce)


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
    """Returns the environment of `count` workers, without what an outer launcher has set."""
    outer = {"RANK", tickets.TICKET_VARIABLE, *(names.rank for names in mpi_world.VARIABLES)}
    outer.update(JOB_OPTIONS if tickets.LAUNCHER_VARIABLE in os.environ else ())
    inherited = {name: value for name, value in os.environ.items() if name not in outer}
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
